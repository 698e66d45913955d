"""Reading conversations and documents from files, and sampling them."""

import csv
import json
import random
from pathlib import Path

import pandas as pd
import pytest

from chat_models import conversations, turns, write_records
from qbench import QbenchError
from qbench.data.conversations import as_file, file_rows, sample
from qbench.data.text import read_source

PLAIN = turns("Où?", "Ici.", system="Be brief.")
CALLED = {"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("QBENCH_CACHE", str(tmp_path / "cache"))


def read(*rows):
    return read_source(write_records("rows.jsonl", rows), Path())


@pytest.mark.parametrize(
    "row",
    [
        {"messages": PLAIN, "text": "ignored"},
        {"Messages": [{"Role": one["role"].upper(), "Content": one["content"]} for one in PLAIN]},
        {"messages": [one | {"content": [{"type": "text", "text": one["content"]}]} for one in PLAIN]},
        {"messages": [PLAIN[0] | {"role": "developer"}, *PLAIN[1:]]},
        {"system": "Be brief.", "conversations": [{"from": "human", "value": "Où?"}, {"from": "gpt", "value": "Ici."}]},
        {"prompt": PLAIN[:2], "completion": PLAIN[2:]},
        {"system": "Be brief.", "prompt": "Où?", "completion": "Ici."},
        {"system": "Be brief.", "instruction": "Où?", "input": "", "output": "Ici."},
    ],
)
def test_every_form_gives_the_same_turns(row):
    assert [one.messages for one in read(row)] == [PLAIN]


@pytest.mark.parametrize(
    "turn",
    [
        {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "add", "arguments": '{"a": 1}'}}]},
        {"role": "assistant", "function_call": {"name": "add", "arguments": '{"a": 1}'}},
        {"from": "function_call", "value": '{"name": "add", "arguments": {"a": 1}}'},
    ],
)
def test_tool_calls(turn):
    assert read({"messages": [*turns("q"), turn]})[0].messages[1] == {
        "role": "assistant",
        "content": "",
        "tool_calls": [CALLED],
    }


@pytest.mark.parametrize(
    "keys",
    [
        {"content": "a", "reasoning": "r"},
        {"content": [{"type": "thinking", "thinking": "r"}, {"type": "text", "text": "a"}]},
    ],
)
def test_reasoning(keys):
    [record] = read({"messages": [*turns("q"), {"role": "assistant", **keys}]})
    assert record.messages[1] == {"role": "assistant", "content": "a", "reasoning_content": "r"}


def test_every_kind_of_file_gives_the_same_records():
    rows = conversations(6)
    rows[0]["messages"][1] |= {"tool_calls": [CALLED]}
    expected = [one[:4] for one in read(*rows)]
    Path("a.json").write_text(json.dumps(rows, indent=2), encoding="utf-16")
    Path("b.JSONL").write_bytes(b"\xef\xbb\xbf" + Path("rows.jsonl").read_bytes().replace(b"\n", b"\r\n\r\n"))
    pd.DataFrame(rows).to_parquet("c.parquet")
    with Path("d.csv").open("w", newline="") as file:
        csv.writer(file).writerows(
            [["messages", "category"], *([json.dumps(one["messages"]), one["category"]] for one in rows)]
        )
    Path("e.jsonl").write_text(as_file(read(*rows))[1])
    for name in ("a.json", "b.JSONL", "c.parquet", "d.csv", "e.jsonl"):
        assert [one[:4] for one in read_source(name, Path())] == expected, name


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"body": "x"}, "line 2: it has only body"),
        ({"messages": "hello"}, "line 2: its conversation is no list"),
        ({"messages": [{"role": "narrator", "content": "x"}]}, 'line 2: turn 1: unknown role "narrator"'),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, 'a part of type "image_url"'),
        ({"messages": [{"role": "assistant", "tool_calls": [{}]}]}, "a tool call has no name"),
        ({"text": 3}, "its text is no string"),
        ({"prompt": "", "completion": "x"}, "line 2: its `completion` has no prompt"),
    ],
)
def test_a_bad_record_is_named(row, expected):
    with pytest.raises(QbenchError, match=expected):
        read({"text": "fine"}, row)


def test_a_sample_is_spread_over_the_file_whatever_its_order_and_repeats():
    rows = [{"text": f"document {number:04}"} for number in range(2000)]

    def taken(rows, **how):
        found = sample(file_rows(Path(write_records("rows.jsonl", rows))), 13 * 200, None, **how)
        return [int(one.text[-4:]) for one in found]

    scored = taken(rows, calibration=False)
    assert len(set(scored)) == 200
    assert 850 < sum(scored) / 200 < 1150
    assert taken(random.Random(0).sample(rows * 2, 4000), calibration=False) == scored
    assert not set(scored) & set(taken(rows, calibration=True))


def test_a_title_above_a_tables_header_is_passed_over():
    Path("rows.csv").write_text("Exported chats\n\nprompt;completion\nOù?;Ici.\n", encoding="utf-8")
    assert [one.messages for one in read_source("rows.csv", Path())] == [turns("Où?", "Ici.")]


def test_categories_that_differ_in_letter_case_are_one():
    rows = [{"text": f"document {number}", "category": name} for number, name in enumerate(["SQL", "sql", "SQL"])]
    assert {one.category for one in read(*rows)} == {"SQL"}
