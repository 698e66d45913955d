import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from qbench import QbenchError
from qbench.suite.keyword import compile_keyword

WORDS = ["gpt2", "int8", "fp8", "smol"]


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.lists(st.sampled_from([*WORDS, "and", "or", "not", "(", ")"]), min_size=1, max_size=7))
def test_expressions_mean_what_python_makes_of_them(tokens):
    try:
        predicate = compile_keyword(" ".join(tokens))
    except QbenchError:
        return
    for cell_id in ("gpt2::int8", "gpt2::fp8", "SmolLM2::int8"):
        assert predicate(cell_id) == eval(" ".join(tokens), {word: word in cell_id.lower() for word in WORDS})


@pytest.mark.parametrize(
    ("expression", "selected"),
    [("", True), ("GPT2::int4:group=64", True), ("not (a or fp8) and gpt", True), ("fp8 or gpt2 and not int4", False)],
)
def test_a_word_is_any_part_of_an_id(expression, selected):
    assert compile_keyword(expression)("gpt2::int4:group=64") is selected


@pytest.mark.parametrize("expression", ["a b", "a and", "(a", "a)", "or", "not", "(" * 5000])
def test_a_broken_expression_is_refused(expression):
    with pytest.raises(QbenchError, match="-k"):
        compile_keyword(expression)
