"""llama.cpp's converter as a subprocess. The quick tests put a script of a few lines in its place."""

import json
import tarfile
from pathlib import Path

import pytest
import torch

import qbench
from converter_models import GPT_NEOX_ROWS, by_converter, family_checkpoint, family_model, set_up_converter
from llama_cpp_runner import llama_logits
from qbench.runtimes.converter import installing
from qbench.runtimes.converter.running import Converter, find_converter
from qbench.store.cache import Cache, hash_file
from qbench_quantizers.common.errors import QbenchError
from qbench_quantizers.gguf.container.header import open_model
from qbench_quantizers.gguf.conversion.convert import convert
from runtime_suites import require_llama_cpp_python, scheme_table
from suite_files import language_model, save_checkpoint, write_suite
from tiny_models import token_ids

_START = """
import json, os, pathlib, shutil, signal, sys
KNOWN = "LlamaForCausalLM"
source, out = pathlib.Path(sys.argv[1]), pathlib.Path(sys.argv[2].partition("=")[2])
out.write_text("half")
"""


def scripted(body, folder="llama.cpp"):
    Path(folder).mkdir(exist_ok=True)
    Path(folder, "convert_hf_to_gguf.py").write_text(_START + body)
    return Path(folder).absolute()


def copying():
    """A converter that writes ./tiny as qbench would."""
    convert(Path("tiny"), ready := Path("..", "ready.gguf").resolve(), "f32")
    return scripted(f"shutil.copyfile({str(ready)!r}, out)"), ready


def edit_config(**keys):
    path = Path("tiny/config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | keys))


def said(done):
    return " ".join(done.output.split())


def test_without_a_converter_the_refusal_names_the_command(project, cli):
    edit_config(model_type="olmo")
    for command in (["convert", "tiny", "-o", "a.gguf"], ["quantize", "tiny", "a.gguf", "Q8_0"]):
        done = cli("gguf", *command)
        assert done.code == 4
        assert '"olmo" needs llama.cpp\'s converter. Run `qbench gguf setup-converter`' in said(done)
    assert [path.name for path in project.iterdir()] == ["tiny"]
    assert not installing.pinned_folder(Cache()).exists()


def test_the_variable_serves_other_architectures_and_the_option_serves_all(project, cli, monkeypatch):
    folder, ready = copying()
    monkeypatch.setenv("QBENCH_CONVERTER", str(folder))
    assert "converter" not in cli("gguf", "convert", "tiny", "-o", "own.gguf").output
    assert "converter wrote" in said(cli("gguf", "convert", "tiny", "-o", "named {0}.gguf", "--converter", folder))
    edit_config(model_type="olmo")
    assert "converter wrote" in said(cli("gguf", "convert", "tiny", "-o", "other.gguf"))
    assert Path("other.gguf").read_bytes() == Path("named {0}.gguf").read_bytes() == ready.read_bytes()
    assert "always writes one" in said(cli("gguf", "convert", "tiny", "-o", "a.gguf", "--no-tokenizer"))
    assert cli("gguf", "convert", "tiny", "-o", "tiny/config.json").code == 4
    edit_config(architectures=["HomemadeForCausalLM"])
    assert 'converter knows "HomemadeForCausalLM"' in said(cli("gguf", "convert", "tiny", "-o", "a.gguf"))
    monkeypatch.setenv("QBENCH_CONVERTER", "tiny")
    assert "QBENCH_CONVERTER: tiny holds no convert_hf" in said(cli("gguf", "convert", "tiny", "-o", "a.gguf"))


def test_a_checkpoint_is_quantized_as_its_converted_file_is(project, cli):
    assert cli("gguf", "convert", "tiny", "-o", "../floats.gguf", "--outtype", "auto").code == 0
    assert {tensor.type for tensor in open_model("../floats.gguf").tensors.values()} == {"f32"}
    assert cli("gguf", "quantize", "../floats.gguf", "../expected.gguf", "Q4_0").code == 0
    assert cli("gguf", "quantize", "tiny", "Q4_0").code == 0
    assert Path("ggml-model-Q4_0.gguf").read_bytes() == Path("../expected.gguf").read_bytes()
    assert cli("gguf", "quantize", "tiny", "tiny/model.safetensors", "Q4_0").code == 4
    assert sorted(path.name for path in project.iterdir()) == ["ggml-model-Q4_0.gguf", "tiny"]


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("raise ValueError(f'Missing {source}/tokenizer.model')", "failed: ValueError: Missing tokenizer.model."),
        ("assert source.name == 'other'", "failed: AssertionError at `assert source.name == 'other'`"),
        ("import a_package", "No module named 'a_package'. Install that"),
        ("print('ERROR:hf-to-gguf:Model X is not supported\\nbye'); sys.exit(1)", "failed: Model X is not supported."),
        ("os.kill(os.getpid(), signal.SIGKILL)", "ended by SIGKILL, so memory may have run out"),
        ("", "GGUF"),
    ],
)
def test_a_failure_gives_its_cause_and_leaves_the_older_file(project, cli, body, cause):
    Path("a.gguf").write_text("older")
    done = cli("gguf", "convert", "tiny", "-o", "a.gguf", "--converter", scripted(body))
    assert (done.code, cause in said(done)) == (4, True), done.output
    assert sorted(path.name for path in project.iterdir()) == ["a.gguf", "llama.cpp", "tiny"]
    assert Path("a.gguf").read_text() == "older"


def test_a_weight_that_the_converter_made_infinite_is_refused(project):
    folder, ready = copying()
    with ready.open("r+b") as file:
        file.seek(open_model(ready).tensors["blk.1.ffn_up.weight"].offset + 40)
        file.write(b"\0\0\x80\xff")
    with pytest.raises(QbenchError, match=r"blk\.1\.ffn_up\.weight holds NaN or Inf"):
        Converter(folder).convert(Path("tiny"), Path("a.gguf"), "f32", "a", False)


def test_the_converter_sees_a_checkpoints_own_code_only_if_it_is_trusted(project):
    edit_config(auto_map={"AutoConfig": "own.Config"})
    Path("tiny/own.py").touch()
    seen = "'auto_map' in (source / 'config.json').read_text(), (source / 'own.py').exists()"
    converter = Converter(scripted(f"raise ValueError(({seen}))"))
    with pytest.raises(QbenchError, match=r"\(False, False\).*pass --trust-remote-code"):
        converter.convert(Path("tiny"), Path("a.gguf"), "f32", "a", False)
    with pytest.raises(QbenchError, match=r"\(True, True\)\.$"):
        converter.convert(Path("tiny"), Path("a.gguf"), "f32", "a", True)


def test_setting_up_takes_only_the_pinned_archive_and_only_what_is_needed(project, cli, monkeypatch):
    scripted("", "source")
    Path("source/other.cpp").touch()
    with tarfile.open(archive := Path("source.tar.gz").absolute(), "w:gz") as tar:
        tar.add("source", "package/vendor/llama.cpp")
    pip = f"import shutil, sys; sys.argv[1] == 'download' and shutil.copy({str(archive)!r}, sys.argv[-1][7:])"
    monkeypatch.setattr(installing, "_pip", lambda _: [installing.sys.executable, "-c", pip])
    assert "SHA-256 differs" in said(cli("gguf", "setup-converter"))
    assert find_converter(Cache()) is None

    monkeypatch.setattr(installing, "_SHA256", hash_file(archive))
    assert "is now in" in said(cli("gguf", "setup-converter"))
    assert [path.name for path in find_converter(Cache()).folder.glob("[co]*")] == ["convert_hf_to_gguf.py"]
    pip = "import sys; sys.exit('ERROR: No matching distribution')"
    assert "is already in" in said(cli("gguf", "setup-converter"))
    assert "0.3.38: No matching distribution. Check" in said(cli("gguf", "setup-converter", "--to", "new"))
    assert "holds other files" in said(cli("gguf", "setup-converter", "--to", "tiny"))
    assert sorted(path.name for path in project.iterdir()) == ["source", "source.tar.gz", "tiny"]


@pytest.mark.slow
def test_the_converter_gets_the_keys_that_transformers_5_moves(project):
    """Pythia's config names the rotated part of a head `rotary_pct`."""
    model = family_model("gpt_neox", vocab_size=GPT_NEOX_ROWS, rotary_pct=0.5, num_key_value_heads=4)
    config = json.loads((path := family_checkpoint("pythia", model) / "config.json").read_text())
    del config["rope_parameters"]
    path.write_text(json.dumps(config | {"rotary_pct": 0.5, "rotary_emb_base": 10000}))
    ids = token_ids(1, 24)
    logits = llama_logits(by_converter("pythia", "a.gguf"), ids[0].tolist())
    torch.testing.assert_close(logits, model(ids).logits[0], rtol=0, atol=0.01)


def mix_suite(project, model, *others, **keys):
    table = scheme_table("mix", mix="q8_0", runtime="llama.cpp", **keys)
    return write_suite(
        project, table, "[fidelity]\ntokens = 128\ncontext = 16\n", models=[model], schemes=["mix", *others]
    )


def test_a_suites_mix_without_a_converter_names_the_command(project, cli):
    require_llama_cpp_python()
    done = cli("run", mix_suite(project, save_checkpoint("olmo", language_model("olmo"))))
    assert (done.code, "Run `qbench gguf setup-converter`" in said(done)) == (4, True), done.output


@pytest.mark.slow
def test_a_suites_mix_of_qwen3_5_runs_in_llama_cpp(project, cli):
    require_llama_cpp_python()
    set_up_converter()
    folder = family_checkpoint("qwen", "qwen3_5_text")
    done = cli("run", mix_suite(project, folder, method="imatrix"))
    assert (done.code, "name it as the model" in said(done)) == (4, True), done.output

    _, cell, in_torch = qbench.run(mix_suite(project, folder, "q8_0")).cells
    assert cell.status == "passed", cell.reason
    assert 0.5 < cell.value("kl") / in_torch.value("kl") < 4  # llama.cpp rounds the activations to 8 bits too
    assert 8.5 < cell.value("bits_per_weight") < 8.7
    assert any("converter wrote" in notice for notice in cell.notices)

    # Another converter may write another file, so the figures are not taken from the cache.
    (pinned := installing.pinned_folder(Cache())).unlink()
    scripted("sys.exit('Qwen3_5ForCausalLM is beyond me')\n" + '"Qwen3_5ForCausalLM"', pinned)
    _, cell = qbench.run(mix_suite(project, folder)).cells
    assert (cell.status, "is beyond me" in cell.reason) == ("error", True), cell.reason
