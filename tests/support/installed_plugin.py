"""pytest in a process of its own, finding qbench through its entry point whether or not the project is installed."""

import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[2]
SOURCE_ROOTS = (ROOT, ROOT / "quantizers", ROOT / "kernels")


def install_metadata(site: Path) -> Path:
    """Writes what a wheel's install would: the entry points, and the list of files by which pytest finds packages."""
    points = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"]["pytest11"]
    info = site / "qbench_harness-0.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: qbench-harness\nVersion: 0\n")
    (info / "entry_points.txt").write_text("\n".join(["[pytest11]", *map(" = ".join, points.items())]))
    files = [file.relative_to(root) for root in SOURCE_ROOTS for file in root.glob("qbench*/**/*.py")]
    (info / "RECORD").write_text("".join(f"{file},,\n" for file in files))
    for package in (package for root in SOURCE_ROOTS for package in root.glob("qbench*/")):
        (site / package.name).symlink_to(package)
    return site


def install_example(name: str, folder: Path) -> Path:
    """Installs one of examples/ with pip, and returns the folder to put on the path."""
    # Building leaves files beside the source.
    source, site = shutil.copytree(ROOT / "examples" / name, folder / "source"), folder / "site"
    offline = ["--no-index", "--no-deps", "--no-build-isolation", "--disable-pip-version-check", "--no-cache-dir"]
    command = [sys.executable, "-m", "pip", "install", *offline, "--target", site, source]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return site


def start_pytest(folder: Path, site: Path, *arguments, **environment) -> subprocess.Popen:
    paths = os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")]))
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    return subprocess.Popen(
        [sys.executable, "-m", "pytest", *map(str, arguments)],
        cwd=folder,
        env=inherited | {"PYTHONPATH": paths} | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
