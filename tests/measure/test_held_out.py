"""Calibration never sees the text that is scored."""

import random
from types import SimpleNamespace

import pytest

from qbench.data import python_docs
from qbench.data.held_out import CalibrationText, ScoredText, hold_out, shared_passages, without_passages
from qbench.store.suite_schema import Calibration
from qbench.workloads.text.windows import calibration_windows, text_windows
from qbench_kernels.errors import QbenchError
from suite_files import VOCABULARY, tiny_tokenizer

MODEL = SimpleNamespace(get_input_embeddings=lambda: SimpleNamespace(num_embeddings=VOCABULARY))


def numbered(start, stop):
    """No word comes twice, so a word tells where in the text it is from."""
    return " ".join(f"w{number}" for number in range(start, stop))


def calibrate(text, tokens=256):
    tokenizer = tiny_tokenizer("added")
    windows = calibration_windows(tokenizer, text, Calibration(tokens=tokens, context=32), MODEL)
    return windows, [tokenizer.decode(list(ids[1:])) for ids in windows.ids]


@pytest.mark.parametrize("seed", range(20))
def test_exactly_the_scored_words_go_whatever_their_case_and_spacing(seed):
    draw = random.Random(seed)
    ranges = [(start := draw.randrange(380), start + draw.randrange(8, 40)) for _ in range(draw.randrange(1, 6))]
    scored = ["  \n".join(numbered(*one).upper().split()) for one in ranges]
    expected = [f"w{number}" for number in range(420) if not any(start <= number < stop for start, stop in ranges)]
    assert without_passages(numbered(0, 420), scored).split() == expected
    assert without_passages(numbered(0, 420), shared_passages(numbered(0, 420), scored)).split() == expected


def test_a_stock_phrase_is_no_overlap():
    text = f"{numbered(0, 30)} on the other hand it is {numbered(30, 60)}"
    assert without_passages(text, [f"{numbered(100, 130)} on the other hand it is", "on the other hand"]) == text


@pytest.mark.parametrize("protocol", ["prefixed-windows", "consecutive-windows", "llama-perplexity"])
@pytest.mark.parametrize("tokens", [16, 128])
def test_one_file_for_both_calibrates_on_what_follows_the_scored_windows(protocol, tokens):
    text, tokenizer = numbered(1000, 1400), tiny_tokenizer("added")
    scored = tokenizer.decode(list(text_windows(tokenizer, text, tokens, 16, protocol, MODEL).ids[-1]))
    windows, seen = calibrate(hold_out(text, ScoredText(text, tokens), {}))
    assert text.index(seen[0]) >= text.index(scored[-10:]) + 10
    assert (len(seen), "overlaps the fidelity text" in windows.notices[0]) == (8, True)


def test_an_overlap_beyond_the_windows_changes_nothing():
    text = numbered(0, 2000)
    assert calibrate(hold_out(text, ScoredText(numbered(1500, 1600), 128), {}))[0] == calibrate(text)[0]


def test_a_text_that_is_all_scored_is_refused():
    with pytest.raises(QbenchError, match=r"calibration\.text: it overlaps the task quiz, .* another split"):
        calibrate(CalibrationText(numbered(0, 60), None, {"quiz": [numbered(0, 58)]}))


def test_the_built_in_parts_share_nothing():
    text, items = python_docs.calibration_text(), python_docs.cloze_items()
    passages = shared_passages(text, [f"{item['passage']} {item['word']}" for item in items])
    assert hold_out(text, ScoredText(python_docs.evaluation_text(), 4096), {"cloze": passages}) == (text, None, {})
