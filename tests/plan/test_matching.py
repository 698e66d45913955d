import fnmatch

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from qbench_quantizers.planning.matching import Location, parse_pattern

UP = Location(
    "layers.10.mlp.up_proj.weight",
    (("Net", "Module"), ("ModuleList", "Module"), ("Block", "Module"), ("MLP", "Module"), ("MyLinear", "Linear")),
)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("layers.10.mlp.up_proj.weight", True),
        ("layers.10", True),
        ("layers.1", False),
        ("up_proj", False),
        ("*.up_proj", True),
        ("*.UP_PROJ", False),
        ("layers*weight", True),
        ("layers.1?", True),
        ("layers.[!1]*", False),
        ("*.{up,down}_proj", True),
        ("*.{gate,down}_proj", False),
        ("layers.{2,1{0,1}}.{attn,mlp}", True),
        ("layers.1{,0}", True),
        ("*[{]*", False),
        (r"re:layers\.\d{2}", True),
        (r"re:layers\.1|mlp", False),
        ("re:up_proj", False),
        ("class:MLP", True),
        ("class:Linear", True),
        ("class:{Net,Other}", True),
        ("class:Bl*", True),
        ("class:Lin", False),
    ],
)
def test_a_pattern_and_its_negation(text, expected):
    assert parse_pattern(text).holds([UP]) is expected
    assert parse_pattern(f"!{text}").holds([UP]) is not expected


def test_any_name_of_a_tied_parameter_counts():
    tied = [Location("embed.weight"), Location("lm_head.weight")]
    assert parse_pattern("lm_head").holds(tied)
    assert not parse_pattern("!lm_head").holds(tied)


GLOBS = st.text("ab*?.", max_size=3)


@settings(derandomize=True, database=None, deadline=None)
@given(before=GLOBS, choices=st.lists(GLOBS, min_size=1, max_size=3), after=GLOBS, name=st.text("ab", min_size=1))
def test_braces_mean_any_of_the_plain_globs(before, choices, after, name):
    expected = any(fnmatch.fnmatchcase(name, before + choice + after) for choice in choices)
    assert parse_pattern(f"{before}{{{','.join(choices)}}}{after}").holds([Location(name)]) == expected
