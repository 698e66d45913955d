"""`qbench.testing`, as the author of a format uses it."""

import sys
from pathlib import Path

import pytest

from qbench import QbenchError
from qbench.testing import format_conformance

MANUAL = (Path(__file__).parents[2] / "docs" / "extending.md").read_text(encoding="utf-8")
COARSE = next(block.split("```")[0] for block in MANUAL.split("```python\n") if "class Coarse" in block)

# Each fault, and a check that must find it.
FAULTS = {
    "nbytes_is_the_stored_size": "def nbytes(self, rows, cols): return rows * cols",
    "decoding_resembles_the_weight": "def decode(self, planes, cols): return -super().decode(planes, cols)",
    "zeros_stay_zeros": "def decode(self, planes, cols): return super().decode(planes, cols) + np.float32(1e-3)",
    "importance_is_used_as_declared": "uses_importance = True",
    "a_missing_importance_is_refused_only_as_declared": "uses_importance = needs_importance = True",
    "description": "summary = 'two\\nlines'",
    "rows_are_independent": (
        "def encode(self, weight, importance=None): return super().encode(weight - weight.mean() / 100)"
    ),
}


@pytest.fixture
def outcomes(tmp_path, monkeypatch, run_pytest):
    def of(source, *arguments):
        monkeypatch.chdir(tmp_path)
        header = "from qbench.testing import format_conformance\n"
        (tmp_path / "test_own.py").write_text(header + COARSE + source)
        return run_pytest(*arguments).outcomes

    return of


def test_a_sound_format_passes_before_it_is_registered_and_without_hypothesis(outcomes, monkeypatch):
    monkeypatch.setitem(sys.modules, "hypothesis", None)
    monkeypatch.delitem(sys.modules, "qbench.testing._format_checks", raising=False)
    monkeypatch.delattr("qbench.testing._format_checks", raising=False)
    found = outcomes("test_coarse = format_conformance(Coarse(), Coarse(levels=15))")
    assert set(found.values()) == {"passed"}
    assert "test_own.py::test_coarse[coarse:levels=15-zeros_stay_zeros]" in found


@pytest.mark.parametrize("check", FAULTS)
def test_a_wrong_format_fails(outcomes, check):
    source = f"class Wrong(Coarse):\n    {FAULTS[check]}\ntest_wrong = format_conformance(Wrong())"
    assert outcomes(source, "-k", check, "--tb=line") == {f"test_own.py::test_wrong[coarse-{check}]": "failed"}


def test_an_unknown_name_fails_every_check(outcomes):
    assert set(outcomes("test_typo = format_conformance('coars')", "--tb=no").values()) == {"failed"}


def test_no_format_is_an_error_and_not_a_skip():
    with pytest.raises(QbenchError, match="nothing would be tested"):
        format_conformance()
