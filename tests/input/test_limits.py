"""Input past the limits in docs/running.md is refused at once, by the real command, under caps on memory and time."""

import json
import resource
import struct
import subprocess
import sys

import pytest

MEMORY_BYTES, CPU_SECONDS = 1 << 30, 20
START = 'models = ["a/b"]\nschemes = ["mine"]\n'
MINE = START + '[scheme.mine]\nweights = "int8"\n'


def rule(pattern):
    return f'{MINE}rules = [{{ match = {json.dumps(pattern)}, weights = "int4" }}]'


def gguf(tensors, keys, rest=b""):
    return b"GGUF" + struct.pack("<IQQ", 3, tensors, keys) + rest


def array_of_strings(count):
    return struct.pack("<Q", 1) + b"a" + struct.pack("<IIQ", 9, 8, count)


def delimited(number, payload):
    length, size = bytearray(), len(payload)
    while size >= 0x80:
        length.append(size & 0x7F | 0x80)
        size >>= 7
    return bytes([number << 3 | 2, *length, size]) + payload


def nested_graphs(depth):
    graph = b""
    for _ in range(depth):
        graph = delimited(1, delimited(5, delimited(6, graph)))
    return b"\x08\x08" + delimited(7, graph)


RUN, GGUF_INFO, ONNX_INFO = ("run", "--collect-only"), ("gguf", "info"), ("onnx", "info")
# A function gives the content, and a number makes the file that long, with a hole.
CASES = {
    "a suite of 100 GiB": (RUN, lambda: MINE, 100 << 30, "over 4 MiB"),
    "a million cells": (RUN, lambda: f"models = {['a'] * 1000}\nschemes = {['int8'] * 1000}", 0, "10,000 cells"),
    "many gates": (RUN, lambda: MINE + '[[gates]]\nmetric = "kl"\nmax = 1\n' * 50_000, 0, "1,000 gates"),
    "many rules": (RUN, lambda: MINE + "rules = [" + '{match="*",weights="int4"},' * 50_000 + "]", 0, "over 10,000"),
    "a deep key": (RUN, lambda: START + "a." * 500_000 + "a = 1", 0, "line 3 has a key of over 32 parts"),
    "a deep quoted key": (RUN, lambda: START + "\"a\" . 'b' ." * 200_000 + "a = 1", 0, "over 32 parts"),
    "deep arrays": (RUN, lambda: "a = " + "[" * 100_000, 0, "not valid TOML"),
    "a long number": (RUN, lambda: "a = " + "9" * 1_000_000, 0, "not valid TOML"),
    "braces that multiply": (RUN, lambda: rule("{a,b}" * 60), 0, "4,096 alternatives"),
    "deep braces": (RUN, lambda: rule("{" * 2000 + "}" * 2000), 0, "64 pairs of braces"),
    "a long expression": (RUN, lambda: rule("re:" + "(a|b)" * 500_000), 0, "4,096 characters"),
    "a deep expression": (RUN, lambda: rule("re:" + "(" * 2000 + ")" * 2000), 0, "not a valid regular expression"),
    "deep results": (("report",), lambda: "[" * 10_000_000, 0, "not valid JSON"),
    "results of 100 GiB": (("report",), lambda: "{", 100 << 30, "over 1 GiB"),
    "2^60 tensors": (GGUF_INFO, lambda: gguf(1 << 60, 0), 100 << 30, "tensors"),
    "2^60 keys": (GGUF_INFO, lambda: gguf(0, 1 << 60), 100 << 30, "keys"),
    "a key of 50 GiB": (GGUF_INFO, lambda: gguf(0, 1, struct.pack("<Q", 50 << 30)), 100 << 30, "in its name"),
    "2^32 tokens": (GGUF_INFO, lambda: gguf(0, 1, array_of_strings(1 << 32)), 100 << 30, "strings"),
    "an ONNX file of 100 GiB": (ONNX_INFO, lambda: b"\x08\x08", 100 << 30, "over 2 GiB"),
    "30 million nodes": (ONNX_INFO, lambda: b"\x08\x08" + delimited(7, b"\x0a\0" * 30_000_000), 0, "1,048,576 nodes"),
    "30 million fields": (ONNX_INFO, lambda: b"\x08\x08" * 30_000_000, 0, "8,388,608 fields"),
    "deep graphs": (ONNX_INFO, lambda: nested_graphs(2000), 0, "not an ONNX model"),
}


def capped():
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
    resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS, CPU_SECONDS))


@pytest.mark.parametrize("case", CASES)
@pytest.mark.slow
def test_it_is_refused_within_the_caps(tmp_path, monkeypatch, case):
    command, make, length, words = CASES[case]
    with (path := tmp_path / "input").open("wb") as file:
        file.write(content.encode() if isinstance(content := make(), str) else content)
        file.truncate(length or None)
    for name in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"):  # each thread's buffers count against the cap
        monkeypatch.setenv(name, "1")
    arguments = [sys.executable, "-m", "qbench", *command, path]
    done = subprocess.run(arguments, preexec_fn=capped, capture_output=True, text=True, cwd=tmp_path)
    path.unlink()
    assert (done.returncode, words in done.stderr, str(path) in done.stderr) == (4, True, True), done.stderr[-1000:]
    assert len(done.stderr) < 1000
