"""The mistakes of a plug-in's author are named as theirs."""

import pytest

from qbench.backends import Logits
from qbench.backends.fake import FakeBackend, FakeModel
from qbench.measurements import Measurement, MetricSpec
from qbench.measurements.registry import MEASUREMENTS
from suite_files import FIDELITY, SPEED, write_fake_suite

SPEC = MetricSpec("one", "lower", "single")


def said(cli, *sections):
    result = cli("run", write_fake_suite(".", *sections, FIDELITY, SPEED))
    return result.code, " ".join(result.output.split())


@pytest.mark.parametrize(
    ("owner", "name", "value", "code", "expected"),
    [
        (FakeBackend, "capabilities", {"Logits"}, 4, "not a set of classes such as {Logits, Timing}"),
        (FakeBackend, "load", lambda *_: None, 1, "`load` returned a NoneType"),
        (FakeBackend, "load", lambda *_: FakeModel.__new__(FakeModel), 1, "super().__init__(options)"),
        (FakeModel, "time_round", None, 1, "its model lacks `time_round`, for Timing"),
        (FakeModel, "time_round", lambda *_: (1, 1, 1), 1, "must return a qbench.backends.Round"),
        (FakeModel, "logits", lambda self, *_: self._table, 1, "must yield arrays of [positions, vocabulary]"),
    ],
)
def test_in_a_backend(project, cli, monkeypatch, owner, name, value, code, expected):
    monkeypatch.delattr(owner, name) if value is None else monkeypatch.setattr(owner, name, value)
    found, output = said(cli)
    assert (found, expected in output) == (code, True), output


@pytest.mark.parametrize(
    ("members", "code", "expected"),
    [
        ({"measure": lambda *_: 1 / 0}, 1, "ZeroDivisionError"),
        ({}, 4, "has no `measure` method"),
        ({"needs": Logits}, 4, "as tuples"),
        ({"metrics": SPEC}, 4, "as tuples"),
    ],
)
def test_in_a_measurement(project, cli, monkeypatch, members, code, expected):
    kind = type("Mine", (Measurement,), {"metrics": (SPEC,), **members})
    monkeypatch.setattr(MEASUREMENTS, "entry", lambda _: kind)
    found, output = said(cli, 'measurements = ["mine"]')
    assert (found, expected in output, "internal error" in output) == (code, True, False), output
