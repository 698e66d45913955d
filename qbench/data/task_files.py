"""Which files a user's own lm-eval tasks are made of."""

from pathlib import Path

from qbench.data.sources import files_under

# A shared YAML fragment often has no extension. The data that a task loads is identified apart.
_DEFINITIONS = ("", ".yaml", ".yml", ".py")


def definition_files(folder: Path) -> list[Path]:
    """The folder's task files and code, and what they `include` from elsewhere with the code beside that."""
    own = [file for file in files_under(folder) if file.suffix in _DEFINITIONS]
    others = included_files(*own)[len(own) :]
    return list(dict.fromkeys([*own, *(file for one in others for file in (one, *one.parent.glob("*.py")))]))


def included_files(*files: Path) -> list[Path]:
    """The files, then all that they `include` at any depth."""
    found, waiting = dict.fromkeys(files), list(files)
    while waiting:
        new = [included for included in _includes(waiting.pop()) if included not in found]
        found |= dict.fromkeys(new)
        waiting += new
    return list(found)


def side_files(folder: Path) -> list[Path]:
    """Other files that the tasks' code names, alone or by a folder above them, and so may read while scoring."""
    files = files_under(folder)
    code = "".join(file.read_text(errors="replace") for file in files if file.suffix == ".py")

    def named(part: str) -> bool:
        return any(f"{before}{part}{after}" in code for before in "\"'/" for after in "\"'/")

    return [file for file in files if any(map(named, file.relative_to(folder).parts))]


def syntax_error(folder: Path) -> str | None:
    """lm-eval passes over a file that it cannot parse, so its task would just be unknown."""
    import yaml

    for file in definition_files(folder):
        if file.suffix == ".yaml":
            try:
                yaml.compose(file.read_bytes(), yaml.SafeLoader)
            except yaml.YAMLError as error:
                return f"{file} is not valid YAML: {' '.join(str(error).split())}"
    return None


def _includes(file: Path) -> list[Path]:
    if file.suffix == ".py" or file.stat().st_size > 1 << 20 or b"include" not in (source := file.read_bytes()):
        return []
    import yaml

    try:
        root = yaml.compose(source, yaml.SafeLoader)  # the tree alone, so `!function` imports nothing
    except yaml.YAMLError:
        return []
    names = []
    for key, value in root.value if isinstance(root, yaml.MappingNode) else ():
        if key.value == "include":
            names += [node.value for node in (value.value if isinstance(value, yaml.SequenceNode) else [value])]
    return [path for name in names if isinstance(name, str) and (path := (file.parent / name).resolve()).is_file()]
