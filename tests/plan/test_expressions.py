"""Users' regular expressions end, and mean what Python's do."""

import pickle
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from qbench_quantizers.common.errors import QbenchError
from qbench_quantizers.gguf.quantizing.request import parse_pattern as parse_tensor_type
from qbench_quantizers.planning import matching
from qbench_quantizers.planning.matching import Location, parse_pattern

NAME = "model.layers.0.self_attn.q_proj.weight.and.more.than.that"
ENDLESS = r"(.|.|..)*\d\d\d\d\d"


@pytest.fixture
def _impatient(monkeypatch):
    monkeypatch.setattr(matching, "_SECONDS", 0.1)


@pytest.mark.usefixtures("_impatient")
def test_endless_backtracking_is_refused_by_name():
    with pytest.raises(QbenchError, match=re.escape(ENDLESS)):
        parse_pattern(f"re:{ENDLESS}").holds([Location(NAME)])
    with pytest.raises(QbenchError, match="takes too long"):
        parse_tensor_type(f"{ENDLESS}=q8_0")[0].search(NAME)


@pytest.mark.usefixtures("_impatient")
def test_many_slow_matches_share_one_limit():
    expression = matching.Expression(ENDLESS)
    with pytest.raises(QbenchError, match="takes too long"):
        list(map(expression.fullmatch, [NAME[:13]] * 200))


@pytest.mark.parametrize("body", ["a{999999999}", "(){1000000}", "((a{99}){99}){99}", "(" * 30 + "a" + "+)" * 30])
def test_what_would_not_finish_compiling_is_refused(body):
    with pytest.raises(QbenchError, match="repeats come to over"):
        parse_pattern(f"re:{body}")


@settings(max_examples=200, derandomize=True, deadline=None)
@given(
    st.lists(st.sampled_from(["a", ".*", r"\.", r"\d+", "(a|b)+", "[ab]{1,2}", "(?!b)", "b?", "$"]), max_size=5),
    st.text("ab.1", max_size=6),
)
def test_matches_are_pythons(parts, name):
    expression = pickle.loads(pickle.dumps(matching.Expression(pattern := "".join(parts))))
    assert expression.fullmatch(name) == bool(re.fullmatch(pattern, name))
    assert expression.search(name) == bool(re.search(pattern, name))
