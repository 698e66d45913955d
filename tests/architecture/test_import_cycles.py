"""No module imports itself, however indirectly, and whether or not the import is in a function or only for types."""

import graphlib

import grimp
import pytest


@pytest.mark.parametrize(
    "package",
    ["qbench", "qbench_quantizers", "qbench_kernels"],
)
def test_no_import_cycle(package):
    graph = grimp.build_graph(package, cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert any(imports.values())
    graphlib.TopologicalSorter(imports).prepare()  # raises CycleError, with the modules of one cycle
