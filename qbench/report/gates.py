"""Gate outcomes in a terminal, and cells as JUnit XML."""

from contextlib import suppress
from pathlib import Path
from xml.etree import ElementTree

from rich.console import Console
from rich.text import Text

from qbench.report.next_steps import INDENT, NextSteps
from qbench.report.text import listed, visible, xml_safe
from qbench.store.results import RANDOM, Cell
from qbench_quantizers.common.atomic import write_text

STATUS_STYLES = {"passed": "green", "failed": "red", "error": "red", "inconclusive": "yellow", "skipped": "yellow"}


def explain_cell(cell: Cell) -> list[str]:
    """Why a cell did not pass, a line for each cause."""
    causes = [cell.reason] if cell.status in ("error", "skipped") else [cell.failure]
    causes += [gate.message for gate in cell.gates if gate.status in ("failed", "inconclusive")]
    return [visible(cause) for cause in causes if cause]


def unconfirmed(cells: list[Cell]) -> str | None:
    """A warning if any verdict is about a copy that may be out of date."""
    copies = dict.fromkeys(copy for cell in cells for copy in cell.unconfirmed)
    words = "The hub gave no answer, so what was measured is an earlier download, which may be out of date"
    return visible(f"{words}: {listed(copies)}.") if copies else None


def print_gates(cells: list[Cell], console: Console, steps: NextSteps, *, passed: bool = True) -> None:
    """Each verdict, and after a cell's what to do about them. Without `passed`, only those that went against it."""
    for cell in cells:
        gates = [gate for gate in cell.gates if passed or gate.status in ("failed", "inconclusive")]
        lines: list[tuple[str, str]] = [(gate.status, gate.message) for gate in gates]
        has_own_reason = cell.status in ("error", "skipped") or not (cell.gates or cell.failure)
        if cause := cell.reason if has_own_reason else cell.failure:
            lines.insert(0, (cell.status, cause))
        for status, message in lines:
            label = (f"{status.upper():<12} ", STATUS_STYLES[status])
            console.print(Text.assemble(label, visible(f"{cell.id}: {message}")), soft_wrap=True)
        for line in steps.lines(cell):
            console.print(Text(INDENT + visible(line)), soft_wrap=True)


def write_junit(path: Path, cells: list[Cell], unreached: list[str], steps: NextSteps) -> None:
    suite = steps.name
    root = ElementTree.Element("testsuites")
    group = ElementTree.SubElement(root, "testsuite", name=xml_safe(suite), tests=str(len(cells) + len(unreached)))
    for cell in cells:
        case = ElementTree.SubElement(group, "testcase", classname=xml_safe(suite), name=xml_safe(cell.id))
        properties = ElementTree.SubElement(case, "properties")
        if cell.random_weights:
            ElementTree.SubElement(properties, "property", name="weights", value=RANDOM)
        for name, metric in cell.metrics.items():
            if metric.value is not None:
                ElementTree.SubElement(properties, "property", name=xml_safe(name), value=repr(metric.value))
        if not cell.accepted:
            causes = [xml_safe(line) for line in explain_cell(cell)] or [cell.status]
            causes += map(xml_safe, steps.lines(cell))
            tag = "error" if cell.status == "error" else "failure"
            ElementTree.SubElement(case, tag, message=causes[0], type=cell.status).text = "\n".join(causes)
        verdicts = (f"{gate.status}: {gate.message}" for gate in cell.gates)
        if output := [*verdicts, *filter(None, [unconfirmed([cell])])]:
            ElementTree.SubElement(case, "system-out").text = "\n".join(map(xml_safe, output))
    for cell_id in unreached:
        case = ElementTree.SubElement(group, "testcase", classname=xml_safe(suite), name=xml_safe(cell_id))
        ElementTree.SubElement(case, "skipped", message="the run ended before this cell")
    for count, tag in (("failures", "failure"), ("errors", "error"), ("skipped", "skipped")):
        group.set(count, str(len(group.findall(f"testcase/{tag}"))))
    ElementTree.indent(root)
    write_text(path, ElementTree.tostring(root, encoding="utf-8", xml_declaration=True).decode() + "\n")


def remove_junit(path: Path) -> None:
    """Removes an earlier run's file, and no other kind."""
    with suppress(OSError):  # the check of the path reports it
        if path.is_file():
            with path.open("rb") as file:
                if b"<testsuite" in file.read(1024):
                    path.unlink()
