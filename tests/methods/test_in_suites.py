import pytest

import qbench
from runtime_suites import scheme_table

METHODS = {"nearest": "rtn", "gptq": "gptq", "smoothed": "smoothquant+gptq", "rotated": "hadamard"}


@pytest.mark.slow
def test_a_suite_calibrates_each_method_and_measures_error_against_the_same_weights(project):
    tables = [scheme_table(name, weights="int4", method=method) for name, method in METHODS.items()]
    head = f'models = ["./tiny"]\nschemes = {list(METHODS)}\n[calibration]\ntokens = 512\ncontext = 64\n'
    (project / "suite.toml").write_text("\n".join([head, *tables]))
    results = qbench.run(project / "suite.toml")
    assert results.passed
    cells = {cell.scheme: cell for cell in results.cells}
    signal = {
        name: cells[name].value("weight_mse") * 10 ** (cells[name].value("weight_sqnr_db") / 10) for name in METHODS
    }
    assert signal == pytest.approx(dict.fromkeys(METHODS, signal["nearest"]))
    assert cells["nearest"].value("weight_mse") < cells["gptq"].value("weight_mse")
    assert cells["nearest"].value("weight_bytes") == cells["gptq"].value("weight_bytes")
    assert cells["nearest"].value("weight_bytes") < cells["rotated"].value("weight_bytes")
