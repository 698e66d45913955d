"""What installing qbench adds to a pytest run of one empty test. The target is under 50 ms."""

import statistics
import time

import pytest

from installed_plugin import install_metadata, start_pytest

ROUNDS = 31


@pytest.mark.parametrize("plugins", [["qbench"], ["qbench", "benchmark"]], ids=" and ".join)
def test_pytest_startup(benchmark, against_peer, tmp_path, capsys, plugins):
    """The second case also counts pytest-benchmark, for a project that gets it only through qbench."""
    site, project = install_metadata(tmp_path / "site"), tmp_path / "project"
    project.mkdir()
    (project / "test_own.py").write_text("def test_own(): pass")
    (project / "settings.toml").write_text("debug = true")
    seconds = {"with": [], "without": []}

    def run(side, *options):
        start = time.perf_counter()
        process = start_pytest(project, site, "-q", *options)
        output, _ = process.communicate()
        seconds[side].append(time.perf_counter() - start)
        assert process.returncode == 0, output

    blocked = [f"-pno:{name}" for name in plugins]
    if against_peer(lambda: run("with"), lambda: run("without", *blocked), "pytest without it", rounds=ROUNDS):
        pairs = zip(seconds["with"][-ROUNDS:], seconds["without"][-ROUNDS:], strict=True)
        benchmark.extra_info["added_ms"] = added = 1000 * statistics.median(ours - theirs for ours, theirs in pairs)
        with capsys.disabled():
            print(f"\n{' and '.join(plugins)}: {added:+.0f} ms")
