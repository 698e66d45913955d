"""The one way in which formats, methods, estimators and the rest are looked up."""

from fractions import Fraction

import pytest

from qbench import QbenchError
from qbench_quantizers.common.plug_ins import Registry


class Ruler:
    def __init__(self, length=30, metric=False):
        if length < 0:
            raise ValueError("the length is negative")
        self.length, self.metric = length, metric


def test_options_are_read_by_their_defaults_and_spelt_canonically():
    name, ruler = Registry("backend", {"ruler": Ruler}).parse(" Ruler: metric, length=30")
    assert (name, ruler.length, ruler.metric) == ("ruler:metric=true", 30, True)


def test_a_built_in_string_is_imported_only_when_it_is_asked_for():
    registry = Registry("backend", {"absent": "no_such_module:thing", "zero": "fractions:Fraction"})
    assert registry.names()[:2] == ["absent", "zero"]
    assert registry.entry("zero") is Fraction


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("rular", 'unknown backend "rular". Did you mean "ruler"\\? Use one of: ruler, needy, bare'),
        ("ruler:length=-1", "ruler: the length is negative"),
        ("needy", '"needy" cannot be made: .*width'),
        ("bare", '"bare" lacks length'),
    ],
)
def test_faults_are_explained(text, words):
    with pytest.raises(QbenchError, match=words):
        Registry("backend", {"ruler": Ruler, "needy": lambda width: None, "bare": object()}, ["length"]).get(text)


def test_a_plug_in_is_found_once_it_is_installed_and_takes_no_built_in_name(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    registry = Registry("backend", {"ruler": Ruler})
    with pytest.raises(QbenchError, match="unknown backend"):
        registry.get("late")
    (info := tmp_path / "late-1.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: late\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[qbench.backends]\nLate = math:pi\nruler = math:e\n")
    assert registry.get("late") == pytest.approx(3.14159)
    assert isinstance(registry.get("ruler"), Ruler)
