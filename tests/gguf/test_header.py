"""The reader, the writer and imatrix files beside the gguf package, damaged files, and `qbench gguf info`."""

import contextlib
import json
import struct
import tracemalloc

import gguf
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from llama_cpp_reference import libggml
from qbench_quantizers.common.errors import QbenchError
from qbench_quantizers.gguf.container import header, importance
from qbench_quantizers.gguf.container.header import open_model
from qbench_quantizers.gguf.container.tensors import TENSOR_TYPES, TensorInfo
from qbench_quantizers.gguf.container.values import STRUCT_CODES, Value
from qbench_quantizers.gguf.container.writer import write_file
from qbench_quantizers.planning.mixes import ModelFacts
from synthetic_gguf import (
    assert_same_file,
    importance_sums,
    llama_quantize,
    read_metadata,
    read_tensors,
    write_gguf,
    write_imatrix,
    write_legacy_imatrix,
)

MODEL = ModelFacts("llama", 1, 8, 2, experts=3)
SHAPES = {"token_embd.weight": (2, 32), "blk.0.ffn_up_exps.weight": (3, 2, 32), "output_norm.weight": (5,)}
FUZZ = settings(derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))


def with_vocabulary(writer):
    writer.add_token_list(["a", "é", "<s>", *map(str, range(9))])
    writer.add_name("\x1b[2J<script>\n")
    writer.add_float32("test.nan", float("nan"))


@pytest.fixture
def source(tmp_path):
    return write_gguf(tmp_path / "in.gguf", SHAPES, MODEL, dtype="f16", edit=with_vocabulary)


def test_the_table_of_types_is_ggmls():
    for name, (number, block, block_bytes) in TENSOR_TYPES.items():
        if name in ("q2_0", "f8_e4m3"):  # they are newer than these references. tests/runtimes checks them
            continue
        assert gguf.GGMLQuantizationType(number).name.lower() == name.removeprefix("ggml_")
        assert (libggml().ggml_blck_size(number), libggml().ggml_row_size(number, block)) == (block, block_bytes)


def test_shards_read_as_the_gguf_package_reads_the_whole(tmp_path):
    whole = write_gguf(tmp_path / "whole.gguf", SHAPES, MODEL, dtype="bf16")
    model = open_model(write_gguf(tmp_path / "s.gguf", SHAPES, MODEL, dtype="bf16", split_max_tensors=1))
    assert {name: tensor.shape for name, tensor in model.tensors.items()} == SHAPES
    assert {name: (one.type.upper(), one.read().tobytes()) for name, one in model.tensors.items()} == read_tensors(
        whole
    )
    assert all(model.metadata[key] == value for key, _, value in read_metadata(whole))
    experts = model.tensors["blk.0.ffn_up_exps.weight"]
    assert np.array_equal(experts.read(2, 5), experts.read()[2:5])


def test_a_shard_of_another_model_is_refused(tmp_path):
    first = write_gguf(tmp_path / "a.gguf", SHAPES, MODEL, split_max_tensors=2)
    write_gguf(tmp_path / "b.gguf", dict.fromkeys("wxyz", (2,)), MODEL, split_max_tensors=2)
    (tmp_path / "b-00002-of-00002.gguf").replace(tmp_path / "a-00002-of-00002.gguf")
    with pytest.raises(QbenchError, match="hold 4 tensors, and should hold 3"):
        open_model(first)


def items_of(type):
    if type == "string":
        return st.text(max_size=8)
    if "int" not in type:
        return st.booleans() if type == "bool" else st.floats(allow_nan=False, width=int(type[-2:]))
    return st.integers(int(np.iinfo(type).min), int(np.iinfo(type).max))


def values_of(type):
    return st.tuples(items_of(type) | st.lists(items_of(type), min_size=1, max_size=4), st.just(type))


@settings(FUZZ, max_examples=25)
@given(values=st.lists(st.sampled_from([*STRUCT_CODES, "string"]).flatmap(values_of), max_size=8))
def test_what_is_written_is_read_back_by_both_readers(tmp_path, values):
    path, weight = tmp_path / "a.gguf", np.arange(6, dtype=np.float32)
    metadata = {f"key.{index}": Value.of(*value) for index, value in enumerate(values)}
    write_file(path, metadata, [TensorInfo("w", (2, 3), "f32")], lambda _: [weight[:1], weight[1:]])
    assert [(value, types[-1].name.lower()) for _, types, value in read_metadata(path)] == values
    assert list(open_model(path).metadata.values()) == [value for value, _ in values]
    assert read_tensors(path) == {"w": ("F32", weight.tobytes())}


def test_a_vocabulary_is_copied_without_being_decoded(tmp_path):
    tokens = [b"\xff\0%d" % index for index in range(30_000)]
    path = write_gguf(tmp_path / "in.gguf", SHAPES, MODEL, edit=lambda writer: writer.add_token_list(tokens))
    tracemalloc.start()
    model = open_model(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < path.stat().st_size + (1 << 20)
    write_file(tmp_path / "out.gguf", model.metadata.raw, list(model.tensors.values()), lambda tensor: [tensor.read()])
    assert (tmp_path / "out.gguf").read_bytes() == path.read_bytes()


def after(data, text):
    return data.index(text) + len(text)


@pytest.mark.parametrize(
    ("anchor", "skip", "patch", "message"),
    [
        (b"GGUF", 0, struct.pack("<I", 1), "version 1 is not supported"),
        (b"GGUF", 0, struct.pack(">I", 3), "big-endian"),
        (b"GGUF", 4, struct.pack("<Q", 2**63), "claims 9,223,372,036,854,775,808 tensors"),
        (b"GGUF", 12, struct.pack("<Q", 2**40), "metadata keys, and the limit is"),
        (b"GGUF", 20, struct.pack("<Q", 2**62), "metadata key 1 claims"),
        (b"general.name", 0, struct.pack("<I", 13), "unknown value type 13"),
        (b"general.name", 4, struct.pack("<Q", 2**64 - 1), 'the key "general.name" needs'),
        (b"ggml.tokens", 4, struct.pack("<I", 9), "array of arrays"),
        (b"ggml.tokens", 8, struct.pack("<Q", 2**50), "strings, and the limit is"),
        (b"ggml.tokens", 16, struct.pack("<Q", 2**63), "truncated or corrupt"),
        (b"dimension_sections", 8, struct.pack("<Q", 2**61), "truncated or corrupt"),
        (b"token_embd.weight", 0, struct.pack("<I", 5), "5 dimensions"),
        (b"token_embd.weight", 4, struct.pack("<QQ", 2**40, 2**40), "weights, and the limit is"),
        (b"token_embd.weight", 4, struct.pack("<QQ", 0, 2**60), "weights, and the limit is"),
        (b"token_embd.weight", 4, struct.pack("<QQ", 32, 3), 'overlaps "blk.0.ffn_up_exps.weight"'),
        (b"token_embd.weight", 20, struct.pack("<I", 4), "type number 4"),
        (b"token_embd.weight", 20, struct.pack("<I", 12), "not whole Q4_K blocks"),
        (b"token_embd.weight", 24, struct.pack("<Q", 2), "multiple of 32"),
        (b"token_embd.weight", 24, struct.pack("<Q", 2**60), "truncated or corrupt"),
        (b"llama.block_count", -17, b"general.alignment\4\0\0\0\0", "power of two"),
        (b"llama.attention.head_count_kv", -29, b"llama.rope.dimension_sections", "appears twice"),
    ],
)
def test_a_damaged_header_is_refused_by_its_cause(source, anchor, skip, patch, message):
    data = source.read_bytes()
    start = after(data, anchor) + skip
    source.write_bytes(data[:start] + patch + data[start + len(patch) :])
    with pytest.raises(QbenchError, match=message):
        open_model(source)


def test_a_header_is_bounded_even_in_a_file_that_has_room_for_it(tmp_path):
    path = tmp_path / "sparse.gguf"
    with path.open("wb") as file:
        file.write(b"GGUF" + struct.pack("<IQQQ1sIQ", 3, 0, 1, 1, b"k", 8, header.MAX_HEADER_BYTES))
        file.truncate(2 * header.MAX_HEADER_BYTES)
    with pytest.raises(QbenchError, match="bytes of header, and the limit is"):
        open_model(path)


def test_a_file_cut_at_any_byte_is_refused(source):
    end = max(tensor.offset + tensor.nbytes for tensor in open_model(source).tensors.values())
    with source.open("r+b") as file:
        for size in reversed(range(end)):
            file.truncate(size)
            with pytest.raises(QbenchError, match="truncated" if size >= 4 else "not a GGUF file"):
                open_model(source)


def damages(limit):
    numbers = st.sampled_from([0, 1, 2, 8, 9, 255, 2**31, 2**32 - 1, 2**63, 2**64 - 1])
    patches = st.binary(min_size=1, max_size=2) | numbers.map(lambda number: number.to_bytes(8, "little"))
    return st.lists(st.tuples(st.integers(0, limit), patches), min_size=1, max_size=3)


def damaged(path, changes):
    data = bytearray(path.read_bytes())
    for position, patch in changes:
        data[position % len(data) : position % len(data) + len(patch)] = patch
    copy = path.with_name(f"damaged{path.suffix}")
    copy.write_bytes(data)
    return copy


@settings(FUZZ, max_examples=150)
@given(changes=damages(1000))
def test_a_randomly_damaged_model_is_refused_or_gives_a_valid_file(source, cli, changes):
    path, output = damaged(source, changes), source.with_name("out.gguf")
    output.unlink(missing_ok=True)
    result = cli("gguf", "quantize", path, output, "Q4_0", 1)
    assert result.code in (0, 4), result.output
    assert output.exists() == (result.code == 0)
    if output.exists():
        assert open_model(output).tensors.keys() == open_model(path).tensors.keys()
        assert cli("gguf", "info", "--json", path).code == 0


@pytest.mark.parametrize("write", [write_imatrix, write_legacy_imatrix])
@settings(FUZZ, max_examples=100)
@given(changes=damages(700))
def test_a_randomly_damaged_imatrix_is_refused_or_holds_valid_values(tmp_path, write, changes):
    with contextlib.suppress(QbenchError):
        imatrix = importance.read_imatrix(damaged(write(tmp_path / "imatrix", SHAPES), changes))
        assert all(((entry.read() >= 0) & np.isfinite(entry.read())).all() for entry in imatrix.entries.values())


def test_llama_quantize_reads_our_imatrix_as_it_reads_the_gguf_packages(source, tmp_path):
    path = write_imatrix(tmp_path / "imatrix.gguf", SHAPES)
    llama_quantize("--imatrix", path, source, tmp_path / "theirs.gguf", "Q4_1")
    importance.write_imatrix(path, importance_sums(SHAPES), datasets=["synthetic"], chunk_count=7, chunk_size=64)
    llama_quantize("--imatrix", path, source, tmp_path / "ours.gguf", "Q4_1")
    assert_same_file(tmp_path / "ours.gguf", tmp_path / "theirs.gguf")


def test_info_lists_every_key_and_tensor_as_plain_text(source, cli):
    result = cli("gguf", "info", source)
    lines = [line.split() for line in result.output.split("\n")]
    assert result.code == 0
    assert {key for key, _, _ in read_metadata(source)} <= {words[0] for words in lines if words}
    assert ["blk.0.ffn_up_exps.weight", "F16", "32", "x", "2", "x", "3", "384", "B"] in lines
    assert 'string[12]  ["a", "é", "<s>", "0", "1", "2", ...]' in result.output
    assert r'"\u001b[2J<script>\n"' in result.output
    assert result.output.endswith("3 tensors, 261 weights, 532 B, 16.31 bits per weight\n")


def test_info_as_json_is_strict_and_complete(source, cli):
    listed = json.loads(cli("gguf", "info", source, "--json").output, parse_constant=pytest.fail)
    assert listed["metadata"] == {key: value for key, _, value in read_metadata(source)} | {"test.nan": None}
    assert [(one["name"], one["type"], one["shape"], one["bytes"], one["offset"]) for one in listed["tensors"]] == [
        (one.name, one.tensor_type.name, one.shape.tolist(), one.n_bytes, one.data_offset)
        for one in gguf.GGUFReader(source).tensors
    ]


def test_info_lists_a_whole_model_from_its_first_shard_and_a_later_one_alone(tmp_path, cli):
    first = write_gguf(tmp_path / "s.gguf", SHAPES, MODEL, split_max_tensors=2)
    assert [tensor["file"] for tensor in json.loads(cli("gguf", "info", "--json", first).output)["tensors"]] == [
        0,
        0,
        1,
    ]
    assert "1 tensor, 5 weights" in cli("gguf", "info", tmp_path / "s-00002-of-00002.gguf").output
