"""Bad input, bad luck and small machines: one clear message, and the disk as it was."""

import errno
import os
import re
import resource
import shlex
import signal
import subprocess
import sys
import threading

import numpy as np
import pytest

from gguf_process import COMMAND, peak_memory, write_large_gguf
from qbench_quantizers.common.atomic import PartialFile, sized_files
from qbench_quantizers.common.errors import QbenchError
from qbench_quantizers.gguf.container.header import open_model
from qbench_quantizers.gguf.container.tensors import TensorInfo
from qbench_quantizers.gguf.container.writer import write_file
from qbench_quantizers.gguf.quantizing import streaming
from qbench_quantizers.gguf.quantizing.quantize import quantize_file
from qbench_quantizers.gguf.quantizing.request import parse_size
from qbench_quantizers.planning.mixes import ModelFacts
from synthetic_gguf import (
    importance_sums,
    random_weight,
    transformer_shapes,
    write_gguf,
    write_imatrix,
    write_legacy_imatrix,
)

MODEL = ModelFacts("llama", 2, 8, 2, experts=3)
SHAPES = transformer_shapes(MODEL)
OLDER = b"an older file"
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc and unnamed files")


def spoilt_imatrix(path, value, part=0):
    entries = importance_sums(SHAPES)
    entries["blk.1.attn_q.weight"][part][0, 0] = value
    return write_imatrix(path, SHAPES, entries)


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    source = write_gguf(folder / "in.gguf", SHAPES, MODEL, dtype="f16")
    write_gguf(folder / "s.gguf", SHAPES, MODEL, split_max_tensors=15)
    write_gguf(folder / "lone.gguf", SHAPES, MODEL, split_max_tensors=15)
    (folder / "lone-00002-of-00002.gguf").unlink()
    (folder / "renamed.gguf").write_bytes((folder / "s-00001-of-00002.gguf").read_bytes())
    (folder / "cut.gguf").write_bytes(source.read_bytes()[:-100])
    (folder / "link.gguf").symlink_to(source)
    (folder / "hard.gguf").hardlink_to(source)
    (folder / "folder").mkdir()
    (folder / "types.txt").write_text("attn_q=q8_0\nattn_k\n")
    os.mkfifo(folder / "pipe")
    quantize_file(source, folder / "packed.gguf", "q8_0")
    metadata = open_model(source).metadata.raw
    write_file(folder / "q8_k.gguf", metadata, [TensorInfo("output.weight", (2, 256), "q8_k")], lambda _: [bytes(584)])
    write_file(folder / "bare.gguf", {}, [TensorInfo("output.weight", (2, 2), "f32")], lambda _: [bytes(16)])
    write_gguf(folder / "mmproj.gguf", SHAPES, ModelFacts("clip", 2))
    write_file(folder / "vocabulary.gguf", metadata, [], lambda _: [])
    write_imatrix(folder / "im.gguf", SHAPES)
    write_imatrix(folder / "other.gguf", {"model.layers.0.q_proj.weight": (2, 256)})
    write_imatrix(
        folder / "short.gguf", SHAPES | {"blk.0.attn_k.weight": (2, 128), "blk.1.ffn_up_exps.weight": (2, 256)}
    )
    write_imatrix(folder / "partial.gguf", {name: shape for name, shape in SHAPES.items() if "attn_q" not in name})
    spoilt_imatrix(folder / "nan.gguf", np.nan)
    spoilt_imatrix(folder / "negative.gguf", -1)
    spoilt_imatrix(folder / "endless.gguf", np.inf, part=1)
    (folder / "cut.dat").write_bytes(write_legacy_imatrix(folder / "im.dat", SHAPES).read_bytes()[:-400])
    (folder / "out.gguf").write_bytes(OLDER)
    return folder


def snapshot(folder):
    return {path.name: path.is_file() and path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "the input and the type are missing"),
        ("in.gguf out.gguf", "the type is missing"),
        ("in.gguf out.gguf Q4KM", 'unknown type "Q4KM". Did you mean "Q4_K_M"'),
        ("in.gguf Q4KM 8", 'unknown type "Q4KM"'),
        ("in.gguf out.gguf 4", 'unknown type "4"'),
        ("in.gguf out.gguf Q4_0 many", "only a number of threads"),
        ("--imatrx im.gguf in.gguf Q4_0", 'unknown option --imatrx. Did you mean "--imatrix"'),
        ("in.gguf Q4_0 --imatrix", "--imatrix: expected one argument"),
        ("--mem lots in.gguf Q4_0", '--mem: "lots" is not a size'),
        ("--mem 4 in.gguf Q4_0", "Give a unit"),
        ("--device gpu in.gguf Q4_0", 'unknown device "gpu"'),
        ("--device cuda:99 in.gguf Q4_0", "--device cuda:99: (there is no CUDA GPU|torch finds . cuda devices)"),
        ("--output-tensor-type q4_k_m in.gguf Q4_0", "is a mix, not a tensor's type. Write Q4_K"),
        ("--token-embedding-type q8_k in.gguf Q4_0", "--token-embedding-type: the type Q8_K is not supported"),
        ("--tensor-type attn_v=int8 in.gguf Q4_0", 'unknown type "int8"'),
        ("--tensor-type '*attn=q8_0' in.gguf Q4_0", "not a regular expression"),
        ("--tensor-type-file types.txt in.gguf Q4_0", 'types.txt: line 2: "attn_k" is not a pattern and a type'),
        ("--tensor-type attn_q=q8_0,attn_v=q5_0 in.gguf Q4_0", "Give each pattern its own --tensor-type"),
        ("--tensor-type-file absent in.gguf Q4_0", "absent: cannot read"),
        ("--prune-layers 1,x in.gguf Q4_0", "not a list of layers"),
        ("--prune-layers 0,1 in.gguf Q4_0", "no layer of in.gguf would be left"),
        ("--override-kv a=1 in.gguf Q4_0", "not KEY=TYPE:VALUE"),
        ("--override-kv a=int:4294967296 in.gguf Q4_0", "a whole number below"),
        ("--override-kv a=float:1e99 in.gguf Q4_0", "fits float32"),
        ("--override-kv a=bool:yes in.gguf Q4_0", "true or false"),
        ("--override-kv general.alignment=int:0 in.gguf Q4_0", "power of two"),
        ("--include-weights a --exclude-weights b in.gguf Q4_0", "do not go together"),
        ("absent.gguf Q4_0", "absent.gguf: cannot read the file"),
        ("pipe Q4_0", "a pipe"),
        ("types.txt Q4_0", "not a GGUF file"),
        ("cut.gguf out.gguf Q4_0", 'truncated or corrupt: the tensor "output.weight"'),
        ("im.gguf Q4_0", "an imatrix, not a model"),
        ("bare.gguf Q4_0", "general.architecture is missing"),
        ("mmproj.gguf Q4_0", "a multimodal projector"),
        ("vocabulary.gguf Q4_0", "holds no tensors"),
        ("s-00002-of-00002.gguf Q4_0", "Name the first, s-00001-of-00002.gguf"),
        ("lone-00001-of-00002.gguf Q4_0", "lone-00002-of-00002.gguf: shard 2 of 2 is missing"),
        ("renamed.gguf Q4_0", 'Rename it to end in "-00001-of-00002.gguf"'),
        ("packed.gguf out.gguf Q4_0", r"already quantized \(Q8_0\).*--allow-requantize"),
        ("--allow-requantize q8_k.gguf out.gguf Q4_0", "Q8_K can be copied but not converted"),
        ("in.gguf in.gguf Q4_0", "would overwrite the input"),
        ("in.gguf link.gguf Q4_0", "would overwrite the input"),
        ("link.gguf hard.gguf Q4_0", "would overwrite the input"),
        ("--imatrix im.gguf in.gguf im.gguf Q4_0", "would overwrite the input"),
        ("s-00001-of-00002.gguf s-00002-of-00002.gguf Q4_0", "would overwrite the input"),
        ("--keep-split s-00001-of-00002.gguf s.gguf Q4_0", "would overwrite the input"),
        ("in.gguf folder Q4_0", "this is a folder"),
        ("in.gguf pipe Q4_0", "a pipe"),
        ("in.gguf absent/out.gguf Q4_0", "the folder absent does not exist"),
        ("--imatrix in.gguf in.gguf out.gguf Q4_0", "not an imatrix"),
        ("--imatrix cut.dat in.gguf out.gguf Q4_0", "cut.dat: .* truncated"),
        ("--imatrix other.gguf in.gguf out.gguf Q4_0", 'none of its entries, such as "model.layers.0.q_proj.weight"'),
        ("--imatrix nan.gguf in.gguf out.gguf Q4_0", "nan.gguf: blk.1.attn_q.weight: .* NaN"),
        ("--imatrix endless.gguf in.gguf out.gguf Q4_0", "blk.1.attn_q.weight: .* Inf"),
        ("--imatrix negative.gguf in.gguf out.gguf Q4_0", "blk.1.attn_q.weight: .* negative"),
        (
            "--imatrix short.gguf in.gguf out.gguf Q4_0",
            "blk.0.attn_k.weight has 128 values.*\n  blk.1.ffn_up_exps.weight has 256 values, and needs 768",
        ),
        (
            "--imatrix partial.gguf in.gguf out.gguf IQ2_XS",
            r"gives them none.*\n  blk.0.attn_q.weight \(IQ2_XS\)\n  blk.1.attn_q.weight \(IQ2_XS\)\n$",
        ),
        ("in.gguf out.gguf IQ2_XS", r"need an importance matrix. Make one .* --imatrix.\n  blk.0.attn_k.weight"),
        (
            "--pure --imatrix im.gguf --include-weights blk in.gguf out.gguf IQ2_XXS",
            r"none. Calibrate the head with --process-output.* --token-embedding-type.\n  output.*\n  token_embd.*\n$",
        ),
        ("--pure --imatrix partial.gguf in.gguf out.gguf IQ2_XXS", r"Use one that covers the layers.\n"),
        ("--token-embedding-type iq2_xxs in.gguf out.gguf Q4_0", r"-type.\n  token_embd.weight \(IQ2_XXS\)\n$"),
    ],
)
def test_bad_input_is_refused_before_any_work(line, message, inputs, monkeypatch, cli):
    monkeypatch.chdir(inputs)
    before = snapshot(inputs)
    result = cli("gguf", "quantize", *shlex.split(line))
    assert result.code == 4
    assert result.output.startswith("error: ")
    assert re.search(message, result.output), result.output
    assert snapshot(inputs) == before


@pytest.fixture
def output(tmp_path):
    """An output whose name an older file holds, alone in its folder."""
    (tmp_path / "out").mkdir()
    path = tmp_path / "out" / "out.gguf"
    path.write_bytes(OLDER)
    return path


def assert_untouched(output):
    assert snapshot(output.parent) == {output.name: OLDER}


@pytest.mark.parametrize(
    ("name", "value", "dtype", "mix"),
    [
        ("output.weight", np.nan, "f16", "Q4_K_M"),
        ("blk.1.ffn_up_exps.weight", np.inf, "bf16", "IQ4_XS"),
        ("blk.1.attn_norm.weight", -np.inf, "f32", "Q8_0"),
        ("blk.1.attn_q.weight", -np.nan, "bf16", "COPY"),
        ("blk.1.attn_q.weight", np.inf, "f16", "F32"),
        ("blk.1.attn_q.weight", 1e7, "f32", "Q8_0"),
        ("blk.1.attn_q.weight", 1e5, "bf16", "F16"),
    ],
)
def test_a_weight_that_cannot_be_stored_names_its_tensor(name, value, dtype, mix, tmp_path, output, cli):
    def values(tensor, shape):
        weight = random_weight(tensor, shape)
        weight.flat[-1] = value if tensor == name else 0
        return weight

    result = cli(
        "gguf", "quantize", write_gguf(tmp_path / "in.gguf", SHAPES, MODEL, dtype=dtype, values=values), output, mix
    )
    assert result.code == 4
    assert f"in.gguf: {name}: " in result.output
    assert_untouched(output)


def test_the_largest_finite_values_are_copied(tmp_path, cli):
    shapes = {"output.weight": (2, 2), "output_norm.weight": (2,)}

    def values(_, shape):
        return np.resize(np.float32([1, -1]) * (65504 if len(shape) > 1 else np.finfo(np.float32).max), shape)

    assert (
        cli(
            "gguf", "quantize", write_gguf(tmp_path / "in.gguf", shapes, MODEL, dtype="f16", values=values), "COPY"
        ).code
        == 0
    )


@pytest.mark.parametrize("unnamed", [True, False])
def test_a_disk_that_fills_up_leaves_the_older_file(unnamed, inputs, output, monkeypatch, cli):
    def pwrite(descriptor, data, offset, real=os.pwrite):
        if offset > 9000:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return real(descriptor, data, offset)

    monkeypatch.setattr(os, "pwrite", pwrite)
    if not unnamed:
        monkeypatch.delattr(os, "O_TMPFILE", raising=False)
    result = cli("gguf", "quantize", inputs / "in.gguf", output, "Q8_0")
    assert result.code == 4
    assert "out.gguf: cannot write the file: No space left on device. Free some space" in result.output
    assert_untouched(output)


def test_shards_that_fit_the_disk_only_one_at_a_time_are_refused_at_the_start(output):
    disk = os.statvfs(output)
    sizes = dict.fromkeys([output, output.with_name("second")], disk.f_bfree * disk.f_frsize * 3 // 4)
    with pytest.raises(QbenchError, match="the disk has"), sized_files(sizes):
        pytest.fail("the work began")
    assert_untouched(output)


def test_a_limit_on_file_size_is_reported(inputs, output):
    run = subprocess.run(
        [*COMMAND, "quantize", inputs / "in.gguf", output, "Q8_0"],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096)),
        capture_output=True,
        text=True,
        check=False,
    )
    assert (run.returncode, "File too large" in run.stderr, "Traceback" in run.stderr) == (4, True, False)
    assert_untouched(output)


@pytest.mark.parametrize(
    ("number", "code"), [(signal.SIGINT, 2), (signal.SIGTERM, 2), pytest.param(signal.SIGKILL, -9, marks=linux_only)]
)
def test_a_signal_during_the_write_leaves_the_older_file_and_nothing_else(number, code, tmp_path, output):
    # Its lines of progress are more than a pipe holds, so it cannot finish while nobody reads them.
    shapes = {f"blk.0.a_name_that_is_long_enough_to_fill_a_pipe_{index}.weight": (2, 32) for index in range(2000)}
    command = [*COMMAND, "quantize", write_large_gguf(tmp_path / "in.gguf", shapes), output, "Q8_0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        next(line for line in process.stdout if "Q8_0" in line and "weight" in line)
        process.send_signal(number)
        _, errors = process.communicate()
    assert (process.returncode, "Traceback" in errors) == (code, False)
    assert_untouched(output)


def test_ctrl_c_between_two_shards_renames_waits_for_the_last(output, monkeypatch):
    def replace(source, target, real=os.replace):
        real(source, target)
        signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(os, "replace", replace)
    with pytest.raises(KeyboardInterrupt), sized_files({output: 1, output.with_name("second"): 2}):
        pass
    assert snapshot(output.parent) == {"out.gguf": bytes(1), "second": bytes(2)}


def test_an_input_that_shrinks_meanwhile_is_an_error(tmp_path, output, monkeypatch):
    source = write_gguf(tmp_path / "in.gguf", SHAPES, MODEL)
    monkeypatch.setattr(streaming.Worker, "prepare", lambda *_: os.truncate(source, 5000))
    with pytest.raises(QbenchError, match="became shorter"):
        quantize_file(source, output, "q8_0")
    assert_untouched(output)


def test_an_output_that_is_a_link_stays_one_and_keeps_its_permissions(inputs, tmp_path, output):
    output.chmod(0o600)
    (tmp_path / "link.gguf").symlink_to(output)
    quantize_file(inputs / "in.gguf", tmp_path / "link.gguf", "q8_0")
    assert (tmp_path / "link.gguf").is_symlink()
    assert (output.read_bytes(), output.stat().st_mode & 0o777) == ((inputs / "packed.gguf").read_bytes(), 0o600)


def test_one_thread_reads_and_encodes_on_while_a_write_waits(inputs, output, monkeypatch):
    three_writing, real = threading.Barrier(3, timeout=20), PartialFile.write
    waits = iter(range(3))

    def write(draft, offset, data):
        if threading.current_thread() is not threading.main_thread() and next(waits, None) is not None:
            three_writing.wait()
        real(draft, offset, data)

    monkeypatch.setattr(PartialFile, "write", write)
    quantize_file(inputs / "in.gguf", output, "q8_0", threads=1)
    assert output.read_bytes() == (inputs / "packed.gguf").read_bytes()


def test_in_a_pipe_progress_is_plain_lines_and_torch_is_never_imported(inputs, output):
    words = ["quantize", "--imatrix", inputs / "im.gguf", inputs / "in.gguf", output, "IQ3_M"]
    run = subprocess.run([sys.executable, "-X", "importtime", *COMMAND[1:], *words], capture_output=True, check=True)
    imported = set(re.findall(r"\| +(\w+)$", run.stderr.decode(), re.MULTILINE))
    assert "numpy" in imported
    assert imported.isdisjoint(["torch", "transformers", "pydantic", "rich"])
    assert "uniform importance: blk.0.ffn_down_exps.weight (1 of 3)" in run.stderr.decode()

    printed = run.stdout.decode()
    assert not re.search("[\r\x1b]", printed)
    assert len(re.findall(rf"^\[ *\d+/{len(SHAPES)}\]", printed, re.MULTILINE)) == len(SHAPES)
    stored = sum(tensor.nbytes for tensor in open_model(output).tensors.values())
    assert f"{8 * stored / sum(map(np.prod, SHAPES.values())):.2f} bits per weight\nWrote " in printed


def test_a_reader_that_leaves_does_not_cost_the_file(inputs, output):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as gone:  # noqa: PTH123
        words = ["quantize", "--include-weights", "idle", inputs / "in.gguf", output, "Q8_0"]
        subprocess.run([*COMMAND, *words], stdout=gone, stderr=gone, check=True)
    assert output.read_bytes() == (inputs / "packed.gguf").read_bytes()


def test_a_terminal_shows_the_time_left(inputs, output, monkeypatch, capsys, cli):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    assert re.search(
        r"\r\x1b\[K\d+%, about 0:\d\d left", cli("gguf", "quantize", inputs / "in.gguf", output, "Q8_0").output
    )


@pytest.mark.slow
@linux_only
def test_memory_stays_within_the_budget_on_a_tensor_many_times_larger(inputs, tmp_path):
    source = write_large_gguf(tmp_path / "in.gguf", {"token_embd.weight": (12000, 4096), "one.row": (1 << 23,)})
    idle, budget = peak_memory("quantize", inputs / "in.gguf", tmp_path / "out.gguf", "Q8_0"), 8 << 20
    assert source.stat().st_size > 10 * budget
    assert idle < 100e6
    assert peak_memory("quantize", "--mem", "8M", source, tmp_path / "out.gguf", "Q8_0") < idle + budget
    source.unlink()


def test_a_row_too_wide_for_the_budget_is_refused_with_the_size_it_needs(tmp_path, output, monkeypatch, cli):
    monkeypatch.setattr(streaming, "_SPARE_BYTES", 0)
    shapes = {"blk.0.attn_q.weight": (2, 1 << 17)}
    words = ["--imatrix", write_imatrix(tmp_path / "im.gguf", shapes), write_gguf(tmp_path / "in.gguf", shapes, MODEL)]
    needed = re.search(
        r"Give --mem (\w+) or more", cli("gguf", "quantize", "--mem", "1M", *words, output, "Q4_0").output
    )
    assert cli("gguf", "quantize", "--mem", needed[1], *words, output, "Q4_0").code == 0


@pytest.mark.parametrize(
    ("text", "size"),
    [("4G", 4 << 30), ("4GB", 4 * 10**9), ("512 MiB", 512 << 20), ("1.5g", 3 << 29), ("2000000", 2 * 10**6)],
)
def test_sizes(text, size):
    assert parse_size(text) == size
