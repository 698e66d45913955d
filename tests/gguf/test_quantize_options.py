"""The command line, given word for word to llama-quantize and to `qbench gguf quantize`."""

import random
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from llama_cpp_reference import llama_program, llama_quantize_path
from qbench_quantizers.gguf.container.file_types import FILE_TYPES
from qbench_quantizers.planning.mixes import ModelFacts
from synthetic_gguf import (
    assert_same_file,
    llama_quantize,
    random_weight,
    read_metadata,
    read_tensors,
    transformer_shapes,
    write_gguf,
    write_imatrix,
    write_legacy_imatrix,
)

MODEL = ModelFacts("llama", 12, 8, 2)
SHAPES = transformer_shapes(MODEL, rows=2, inner=256)
SHUFFLED = dict(random.Random(0).sample(list(SHAPES.items()), len(SHAPES)))
LONG_NAME = "i" * 124 + "é€.gguf"


def every_value_type(writer):
    writer.add_file_type(1)
    writer.add_quantization_version(1)
    for type in ("uint8", "int8", "uint16", "int16", "uint32", "int32", "uint64", "int64", "float32", "float64"):
        getattr(writer, f"add_{type}")(f"test.{type}", 7)
    writer.add_bool("test.bool", True)
    writer.add_name("Größe <b>\n")
    writer.add_token_list([b"a", b"\xff\xfe", "é".encode()])
    writer.add_array("test.single", [0.5])
    writer.add_string("quantize.imatrix.file", "an earlier one")


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    (folder / "sub").mkdir()
    write_gguf(folder / "in.gguf", SHAPES, MODEL, dtype="f16", edit=every_value_type)
    write_gguf(folder / "sub" / "untyped.gguf", SHAPES, MODEL, dtype="bf16")
    write_gguf(folder / "tied.gguf", transformer_shapes(MODEL, rows=2, inner=288, tied=True), MODEL)
    write_gguf(folder / "part.gguf", SHUFFLED, MODEL, dtype="f16", split_max_tensors=40)
    write_gguf(folder / "bare.gguf", SHAPES, MODEL, dtype="f16", split_max_tensors=60, small_first_shard=True)
    experts = ModelFacts("llama", 9, 8, 8, experts=4)
    write_gguf(folder / "moe.gguf", transformer_shapes(experts, rows=2, inner=256), experts, dtype="bf16")
    llama_quantize(folder / "in.gguf", folder / "packed.gguf", "q5_k_m")
    shutil.copy(write_imatrix(folder / "im.gguf", SHAPES), folder / LONG_NAME)
    write_imatrix(folder / "partial.gguf", {name: SHAPES[name] for name in list(SHAPES)[5:50]})
    write_imatrix(folder / "by-token.gguf", SHAPES | {"token_embd.weight": (4, 100)})
    write_legacy_imatrix(folder / "im.dat", SHAPES)
    write_legacy_imatrix(folder / "oldest.dat", SHAPES, dataset=None)
    (folder / "types.txt").write_text("attn_q=q8_0  ffn_down=Q5_1\n\n\tblk\\.3\\.=f16\n")
    (folder / "empty.txt").write_text("\n")
    return folder


@pytest.fixture
def both(inputs, tmp_path_factory, monkeypatch, cli):
    """Runs one command line in two copies of the inputs, and requires the same new files. Returns what we printed."""

    def run(line):
        words, made = shlex.split(line), {}
        for who in ("theirs", "ours"):
            folder = tmp_path_factory.mktemp(who)
            shutil.copytree(
                inputs, folder, dirs_exist_ok=True, copy_function=lambda old, new: Path(new).symlink_to(old)
            )
            monkeypatch.chdir(folder)
            if who == "theirs":
                llama_quantize(*words)
            else:
                result = cli("gguf", "quantize", *words)
                assert result.code == 0, result.output
            files = (path for path in folder.rglob("*") if path.is_file() and not path.is_symlink())
            made[who] = {path.relative_to(folder): path for path in files}
        assert made["ours"].keys() == made["theirs"].keys()
        assert made["ours"] or "--dry-run" in words
        for name, path in made["ours"].items():
            assert_same_file(path, made["theirs"][name])
        return result.output

    return run


@pytest.mark.parametrize(
    "line",
    [
        "in.gguf q4_K_m",
        "in.gguf Q3_K 2",
        "in.gguf 15",
        "in.gguf 7 1",
        "in.gguf 0 -1",
        "in.gguf out 2",
        "in.gguf out.gguf 17 0",
        "in.gguf copy",
        "sub/untyped.gguf COPY",
        "--dry-run in.gguf out.gguf Q4_K_M",
        "--pure in.gguf Q4_K_M",
        "--pure moe.gguf MXFP4_MOE",
        "--pure --output-tensor-type q8_0 --token-embedding-type Q5_k in.gguf Q3_K_L",
        "--output-tensor-type f32 --token-embedding-type bf16 in.gguf Q8_0",
        "--output-tensor-type q6_k --output-tensor-type mxfp4 --token-embedding-type q4_1 in.gguf F16",
        "--output-tensor-type q5_1 tied.gguf Q4_K_M",
        "--token-embedding-type q4_0 --tensor-type embd=q8_0 tied.gguf TQ2_0",
        r"--tensor-type 'blk\.[01]\.attn_v=q8_0' --tensor-type '\.(2|5)\.FFN_down=q2_k' in.gguf Q4_K_M",
        "--tensor-type attn_v=q4_k --tensor-type ffn_down=q4_k tied.gguf Q4_K_M",
        "--tensor-type 'blk.[[:digit:]]{2}=f32' --tensor-type '^output=iq4_nl' --tensor-type norm=q8_0 in.gguf Q5_K_M",
        r"--tensor-type '\.0\.ffn_down=q8_0' moe.gguf Q4_K_S",
        "--tensor-type attn_q=q2_k --tensor-type-file types.txt --tensor-type ffn=q3_k in.gguf Q4_0",
        "--imatrix ./sub/../im.gguf in.gguf Q4_0",
        f"--imatrix {LONG_NAME} in.gguf Q3_K_S",
        "--imatrix im.dat in.gguf Q4_K_M",
        "--imatrix oldest.dat in.gguf Q5_0",
        "--imatrix im.gguf --include-weights ffn_ --include-weights blk.1 in.gguf Q4_K_M",
        "--imatrix im.dat --exclude-weights attn --exclude-weights output in.gguf Q5_0",
        "--prune-layers 11,9 --prune-layers 10,9 --imatrix im.gguf in.gguf Q4_K_M",
        "--prune-layers 7,8 moe.gguf Q5_K_M",
        "--prune-layers 11 in.gguf COPY",
        "--override-kv general.name=str:a=b:c --override-kv x.y=float:0.1 --override-kv test.bool=bool:false"
        " --override-kv general.file_type=int:3 --override-kv empty=str: --imatrix im.gguf in.gguf Q8_0",
        "--override-kv llama.attention.head_count_kv=int:8 in.gguf Q2_K",
        "--override-kv llama.block_count=int:32 --override-kv llama.block_count=int:12 in.gguf Q4_K_M",
        "--override-kv llama.expert_count=int:8 moe.gguf Q4_K_M",
        "--allow-requantize packed.gguf Q4_K_M",
        "--allow-requantize packed.gguf F32",
        "packed.gguf Q5_K_M",
        "packed.gguf COPY",
        "part-00001-of-00003.gguf Q4_K_M",
        "part-00001-of-00003.gguf COPY",
        "--keep-split part-00001-of-00003.gguf Q4_K_M",
        "--keep-split --prune-layers 11 --imatrix im.gguf part-00001-of-00003.gguf sub/out.gguf Q5_K_M",
        "--keep-split bare-00001-of-00003.gguf out Q8_0",
        "--keep-split in.gguf out.gguf Q4_0",
    ],
    ids=lambda line: line[:70],
)
def test_a_command_line_makes_the_same_files(both, line):
    both(line)


@pytest.mark.parametrize(
    ("line", "warning"),
    [
        ("--pure --tensor-type attn_v=q8_0 in.gguf Q4_0", "--tensor-type has no effect with --pure"),
        ("--tensor-type attn_v=q8_0 in.gguf BF16", "--tensor-type has no effect with BF16"),
        ("--tensor-type fn_dwn=q8_0 in.gguf Q4_0", '"fn_dwn" matches no tensor. Did you mean "ffn_down"'),
        ("--tensor-type norm=q8_0 in.gguf Q4_0", "such as output_norm.weight, is never quantized"),
        ("--tensor-type attn=q5_0 --tensor-type attn_v=q8_0 in.gguf Q4_0", "is already set by --tensor-type attn."),
        ("--tensor-type attn_v=q5_0 --tensor-type attn_v=q8_0 in.gguf Q4_0", '"attn_v" has no effect'),
        ("--tensor-type-file empty.txt in.gguf Q4_0", "empty.txt is empty"),
        ("--leave-output-tensor --output-tensor-type q4_0 in.gguf Q4_K_S", "no effect with --leave-output-tensor"),
        ("--output-tensor-type q5_1 --tensor-type embd=q4_0 tied.gguf Q4_K_M", "--output-tensor-type has no effect"),
        ("--imatrix '' in.gguf Q4_0", "no imatrix is used"),
        ("--imatrix im.gguf in.gguf Q8_0", "--imatrix has no effect"),
        ("--output-tensor-type q8_0 in.gguf COPY", "COPY changes no tensor"),
        ("--leave-output-tensor tied.gguf Q4_0", "--leave-output-tensor has no effect"),
        ("--pure --output-tensor-type q8_0 tied.gguf Q4_0", "--output-tensor-type has no effect"),
        ("--include-weights attn in.gguf Q4_0", "no effect without --imatrix"),
        ("--imatrix im.gguf --include-weights nothing in.gguf Q4_0", "the imatrix is not used"),
        ("--imatrix partial.gguf in.gguf Q4_K_S", "quantized without one:\n  blk.0.attn_k.weight\n"),
        ("--imatrix by-token.gguf in.gguf Q4_0", "token_embd.weight has 100 values, and needs 256"),
        ("--prune-layers 11,40 in.gguf Q4_0", "no layer 40"),
        ("--override-kv a=int:-5 in.gguf Q4_0", "a is stored as 5"),
        ("tied.gguf Q4_K_M", "12 of 110 tensors, with 14.4% of the weights, fall back to Q5_0, Q8_0: rows of 288"),
        ("--dry-run in.gguf IQ2_XS", "need an importance matrix"),
    ],
)
def test_what_llama_quantize_passes_over_gives_the_same_file_and_a_warning(both, line, warning):
    assert warning in both(line)


def test_options_that_all_take_effect_get_no_warning(both):
    options = "--imatrix im.gguf --tensor-type-file types.txt --tensor-type attn=q5_0 --output-tensor-type q8_0"
    assert "warning" not in both(f"{options} in.gguf Q4_0")


@pytest.mark.slow
@settings(derandomize=True, max_examples=20, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(
    options=st.lists(
        st.sampled_from(
            [
                *("--pure", "--leave-output-tensor", "--keep-split", "--imatrix im.gguf", "--imatrix im.dat"),
                *("--output-tensor-type q5_0", "--token-embedding-type q3_k", "--exclude-weights blk.1"),
                *("--prune-layers 9,10,11", "--prune-layers 11", "--tensor-type-file types.txt"),
                *("--tensor-type blk.[0-4].attn=q6_k", "--tensor-type 1.ffn=bf16", "--override-kv a.b=int:3"),
            ]
        ),
        max_size=6,
    ),
    source=st.sampled_from(["in.gguf", "part-00001-of-00003.gguf"]),
    mix=st.sampled_from(["Q4_K_M", "Q3_K_M", "Q4_K_S", "Q5_0", "IQ4_XS", "F16"]),
)
def test_random_options_combine_in_the_same_way(both, options, source, mix):
    both(" ".join([*options, source, mix]))


def test_every_type_that_llama_quantize_lists_has_its_number():
    listing = subprocess.run([llama_quantize_path(), "--help"], capture_output=True, text=True, check=False).stdout
    listed = [line.split()[:3] for line in listing.splitlines() if "  or  " in line]
    assert {name.lower(): int(number) for number, _, name in listed} | {"q2_0": 41} == FILE_TYPES


def test_shards_made_by_llama_gguf_split_and_shuffled_tensors_give_the_same_file(inputs, tmp_path, cli):
    whole = write_gguf(tmp_path / "whole.gguf", SHAPES, MODEL, dtype="f16")
    split = [llama_program("llama-gguf-split"), "--split-max-tensors", "50", whole, tmp_path / "s"]
    subprocess.run(split, capture_output=True, check=True)
    llama_quantize(whole, tmp_path / "theirs.gguf", "Q4_K_M")
    shuffled = write_gguf(tmp_path / "shuffled.gguf", SHUFFLED, MODEL, dtype="f16")
    for source in (tmp_path / "s-00001-of-00003.gguf", shuffled):
        assert cli("gguf", "quantize", source, tmp_path / "ours.gguf", "Q4_K_M").code == 0
        assert_same_file(tmp_path / "ours.gguf", tmp_path / "theirs.gguf")


@pytest.mark.parametrize("alignment", [8, 64, 4096])
def test_another_alignment_gives_a_readable_file_of_the_same_tensors(alignment, inputs, tmp_path, cli):
    source = write_gguf(
        tmp_path / "in.gguf", SHAPES, MODEL, dtype="f16", edit=lambda writer: writer.add_custom_alignment(alignment)
    )
    assert cli("gguf", "quantize", source, tmp_path / "ours.gguf", "Q4_K_M").code == 0
    llama_quantize(inputs / "in.gguf", tmp_path / "theirs.gguf", "Q4_K_M")
    assert read_tensors(tmp_path / "ours.gguf") == read_tensors(tmp_path / "theirs.gguf")
    llama_quantize(tmp_path / "ours.gguf", tmp_path / "copy.gguf", "COPY")  # which validates every block


@pytest.mark.parametrize("options", [["--pure"], ["--token-embedding-type", "q4_k"]])
def test_a_forced_type_that_does_not_fit_falls_back_where_llama_quantize_aborts(options, tmp_path, cli):
    source = write_gguf(tmp_path / "in.gguf", {"token_embd.weight": (2, 96)}, MODEL)
    with pytest.raises(RuntimeError):
        llama_quantize(*options, source, "Q4_K_M")
    assert "fall back to Q5_0" in cli("gguf", "quantize", *options, source, tmp_path / "ours.gguf", "Q4_K_M").output
    llama_quantize("--pure", source, tmp_path / "theirs.gguf", "Q5_0")
    assert read_tensors(tmp_path / "ours.gguf") == read_tensors(tmp_path / "theirs.gguf")


def test_pruning_drops_the_named_layers_where_llama_quantize_drops_the_last(inputs, tmp_path, cli):
    options = ["--prune-layers", "0,3,4", "--imatrix", inputs / "im.gguf", "--tensor-type", r"blk\.3\.=q5_1"]
    result = cli("gguf", "quantize", *options, inputs / "sub/untyped.gguf", tmp_path / "ours.gguf", "Q4_K_M")
    assert "its file differs from this one" in result.output
    llama_quantize(*options, inputs / "sub/untyped.gguf", tmp_path / "theirs.gguf", "Q4_K_M")
    assert read_tensors(tmp_path / "ours.gguf") != read_tensors(tmp_path / "theirs.gguf")

    # It renumbers names and importances rightly, but then reads the weights that had the new name. So put them there.
    kept = [1, 2, *range(5, 12), 0, 3, 4]

    def moved(name, shape):
        return random_weight(re.sub(r"\d+", lambda layer: str(kept[int(layer[0])]), name), shape)

    prepared = write_gguf(tmp_path / "moved.gguf", SHAPES, MODEL, dtype="bf16", values=moved)
    llama_quantize(*options, prepared, tmp_path / "theirs.gguf", "Q4_K_M")
    assert_same_file(tmp_path / "ours.gguf", tmp_path / "theirs.gguf")


def test_pruning_shortens_the_lists_that_have_an_item_for_each_layer(tmp_path, cli):
    def hybrid(writer):
        del writer.kv_data[0]["llama.attention.head_count_kv"]
        writer.add_head_count_kv([2, 4, 8])

    model = ModelFacts("llama", 3, 8, 2)
    source = write_gguf(tmp_path / "in.gguf", transformer_shapes(model), model, edit=hybrid)
    llama_quantize("--prune-layers", "2", source, tmp_path / "theirs.gguf", "Q2_K")
    with pytest.raises(RuntimeError, match="wrong array length"):
        llama_quantize("--dry-run", tmp_path / "theirs.gguf", "COPY")
    assert cli("gguf", "quantize", "--prune-layers", "2", source, tmp_path / "ours.gguf", "Q2_K").code == 0
    llama_quantize("--dry-run", tmp_path / "ours.gguf", "COPY")
    assert {key: value for key, _, value in read_metadata(tmp_path / "ours.gguf")}["llama.attention.head_count_kv"] == [
        2,
        4,
    ]
    assert read_tensors(tmp_path / "ours.gguf") == read_tensors(tmp_path / "theirs.gguf")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_type_file_saved_on_windows_means_the_same(encoding, inputs, tmp_path, cli):
    saved = tmp_path / "types.txt"
    saved.write_text((inputs / "types.txt").read_text().upper(), encoding=encoding, newline="\r\n")
    llama_quantize("--tensor-type-file", inputs / "types.txt", inputs / "in.gguf", tmp_path / "theirs.gguf", "Q4_0")
    assert (
        cli("gguf", "quantize", inputs / "in.gguf", tmp_path / "7b.gguf", "Q4_0", f"--tensor-type-file={saved}").code
        == 0
    )
    assert_same_file(tmp_path / "7b.gguf", tmp_path / "theirs.gguf")
