"""`qbench compare` on schemes and local files."""

import json
import os
import shutil
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest
from transformers import ByT5Tokenizer, OlmoConfig, OlmoForCausalLM

import qbench
from chat_models import conversations, save_chat_model, write_records
from converter_models import family_model
from gguf_references import chat_file, edited
from mock_server import MockServer, serving
from qbench.gates.targets import applies
from qbench.store.cache import Cache
from qbench.store.results import load_results
from qbench.suite.load import load_suite
from qbench_quantizers.gguf.container.tensors import TensorInfo
from qbench_quantizers.gguf.container.values import Value
from quantized_checkpoints import save_compressed
from runtime_suites import gguf_of, require_llama_cpp_python, scheme_table
from suite_files import language_model, save_checkpoint, write_suite

OUT = Path("results/compare")
FEW = ("--tokens", 256, "-c", 64)


def cells(folder=OUT):
    return {cell.scheme: cell for cell in load_results(folder).cells}


def written():
    return tomllib.loads((OUT / "suite.toml").read_text())


@pytest.fixture
def planned(project, cli, monkeypatch):
    """Runs the command as far as the suite that it writes, and returns that and what was printed."""
    monkeypatch.setattr("qbench.cli.suites.run.run_suite", lambda *_, **__: 0)
    monkeypatch.setattr("qbench.comparison.runtime._torch_takes_files", lambda *_: True)

    def plan(*arguments):
        done = cli("compare", *arguments)
        assert done.code == 0, done.output
        return load_suite(OUT / "suite.toml", Cache()), done.output

    return plan


def names(suite):
    return [cell.scheme_name for cell in suite.cells[1:]]


@pytest.mark.slow
def test_a_folder_is_ranked_and_its_broken_and_foreign_files_get_rows(published, cli, measured, monkeypatch):
    (published / "m-F32.gguf").unlink()
    edited(published / "m-Q8_0.gguf", "eyes.gguf", {"general.architecture": Value.of("clip")})
    (published / "cut.gguf").write_bytes((published / "m-Q8_0.gguf").read_bytes()[:-100])
    (published / "page.gguf").write_text("<html>Not found</html>")
    deeper = gguf_of(save_checkpoint(published.parent / "other/model", language_model(num_hidden_layers=3)), "f32")
    deeper.rename(published / "deeper.gguf")
    done = cli("compare", "./tiny", "pub", "q4_0", *FEW)
    found = cells()
    errors = {name: cell.reason for name, cell in found.items() if cell.status == "error"}
    assert (done.code, errors.keys()) == (1, {"cut", "page", "deeper"}), done.output
    assert found.keys() - errors.keys() == {"baseline", "m-Q4_0", "m-Q5_0", "m-Q8_0", "q4_0"}
    assert errors["cut"].startswith("cut.gguf: the file is truncated")
    assert errors["deeper"].startswith("deeper.gguf: its llama.block_count is 3")
    assert found["m-Q4_0"].value("kl") == pytest.approx(found["q4_0"].value("kl"), rel=1e-6)
    assert found["m-Q4_0"].value("kl") > found["m-Q5_0"].value("kl") > found["m-Q8_0"].value("kl") > 0
    shards = [one.stat().st_size for one in published.glob("m-Q5_0-*")]
    assert (found["m-Q5_0"].value("file_bytes"), len(shards)) == (sum(shards), 2)
    rows = [
        line.split()[0]
        for line in done.output.splitlines()
        if " kB" in line and ":" not in line and "(" not in line.split()[1]
    ]
    assert [row for row in rows if row in found] == ["baseline", "q4_0", "m-Q4_0", "m-Q5_0", "m-Q8_0"], done.output
    for words in ("Left out as a projector: eyes", "Scored in torch.", "Not compared: ", "On the front: "):
        assert words in done.output
    assert str(published.parent) not in (OUT / "results.json").read_text()

    measured.clear()
    monkeypatch.chdir(published)
    again = qbench.run(Path("..", OUT, "suite.toml"), out="again")
    assert {cell.scheme: cell.metrics for cell in again.cells} == {name: cell.metrics for name, cell in found.items()}
    assert measured == []


def test_every_flag_reaches_the_figures_and_the_suite(project, cli):
    Path("m.fake").write_text("{}")
    data = write_records("chat.jsonl", conversations())
    flags = ["--data", data, "--tokens", 900, "--precision", "40%", "--speed", "--show", 0, "--memory", "4GB"]
    done = cli("compare", "m.fake", "int8", "INT4", "int4", '{weights="q5_0"}', *flags, "--out", "there", "-v")
    found = cells(Path("there"))
    assert (done.code, list(found)) == (0, ["baseline", "int8", "int4", "custom"]), done.output
    protocol = found["int4"].protocol["fidelity"]
    assert (protocol["text"], protocol["precision"]) == ("../chat.jsonl", "40%")
    assert min(found["int4"].value("kl[code]"), found["int4"].value("decode_speedup")) > 0
    assert ("Summary" in done.output, "Ship custom" in done.output) == (True, True)
    assert "qbench run suite.toml --out . --memory 4GB" in Path("there/suite.toml").read_text()


def test_a_size_limit_makes_the_answer_the_best_that_fits(project, cli):
    Path("m.fake").write_text("{}")
    done = cli("compare", "m.fake", "int8", "q5_0", "int4", "q3_k", "--max-size", "600kB")
    assert "Ship int4: 524.3 kB" in done.output
    assert "It is the best by KL within 600.0 kB." in done.output
    assert [name for name, cell in cells().items() if cell.status == "failed"] == ["int8", "q5_0"]


def test_a_size_limit_is_on_the_file_that_a_mix_of_a_gguf_reference_makes(published, planned):
    require_llama_cpp_python()
    planned("pub", "q4_0", "--max-size", "1MB")
    assert written()["gates"] == [{"metric": "file_bytes", "schemes": ["q4_0"], "max": 10**6}]


def test_another_programs_results_and_report_are_left_as_they_are(project, cli):
    Path("m.fake").write_text("{}")
    theirs = {"results.json": '{"accuracy": 0.9}', "report.md": "# A week's work"}
    for name, content in theirs.items():
        Path(name).write_text(content)
    done = cli("compare", "m.fake", "int8", "--out", ".")
    assert (done.code, "report.md: qbench did not write this file" in done.output) == (4, True)
    assert {name: Path(name).read_text() for name in theirs} == theirs


def test_a_repositorys_page_is_not_taken_for_a_server(project, cli):
    Path("m.fake").write_text("{}")
    done = cli("compare", "m.fake", "https://huggingface.co/org/m/tree/main", "--collect-only")
    assert (done.code, 'Write "org/m"' in done.output) == (4, True)


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such a name")
def test_a_name_that_is_not_utf8_is_that_files_own_error(published, planned, cli):
    odd = shutil.copy(published / "m-Q4_0.gguf", published / os.fsdecode(b"caf\xe9.gguf"))
    file = planned("tiny", "pub")[0].files.scored["caf\N{REPLACEMENT CHARACTER}"].file
    assert ("Rename it" in file.problem, b"caf" in f"{file.problem}{file.path}".encode()) == (True, True)
    done = cli("compare", "tiny", odd)
    assert (done.code, "is not UTF-8" in done.output) == (4, True)


def test_python_gives_the_results_and_names_its_own_arguments(project):
    Path("m.fake").write_text("{}")
    results = qbench.compare(Path("m.fake"), ["int8", "int4"], "q5_0", tokens=300, context=50, out="there")
    assert [cell.scheme for cell in results.cells] == ["baseline", "int8", "int4", "q5_0"]
    assert load_results(Path("there")) == results
    for wrong, words in [
        ({"max_size": "big"}, "^max_size: "),
        ({"tokens": 1.5}, "^tokens: "),
        ({"data": 3}, "^data: "),
    ]:
        with pytest.raises(qbench.QbenchError, match=words):
            qbench.compare("m.fake", "int8", **wrong)
    with pytest.raises(qbench.QbenchError, match="there is no candidate"):
        qbench.compare("m.fake")


def test_the_default_data_is_a_chat_models_own_replies(planned):
    assert planned(save_chat_model(), "int8")[0].document.fidelity.text == "self:chat"
    held = json.loads(Path("tiny/config.json").read_text())["max_position_embeddings"]
    plain = planned("tiny", "int8", "--tasks", "builtin_cloze,", "--speed")[0].document
    assert (plain.fidelity.text, plain.fidelity.context) == ("builtin:python-docs", min(held, 512))
    assert (plain.tasks.names, plain.speed.prompt + plain.speed.generate <= held) == (["builtin_cloze"], True)
    assert planned("tiny", "int8", "--data", "org/set:en")[0].document.fidelity.text_name == "org/set en test"


def test_what_a_shell_expands_is_joined_and_each_file_is_taken_once(published, planned):
    (published / "README.md").write_text("# m")
    suite, _ = planned("tiny", *sorted(published.iterdir()), "pub", "pub/*Q4*")
    assert names(suite) == ["m-Q4_0", "m-Q5_0", "m-Q8_0", "m-F32"]


def test_equal_stems_are_kept_apart(published, planned):
    for place in ("a/x/m-Q4_0", "b/x/M-Q4_0", "a/q8_0", "a/baseline", "a/x::y", "a/files"):
        Path(place).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(published / "m-Q4_0.gguf", f"{place}.gguf")
    suite, _ = planned("tiny", "a", "b", "pub/m-Q8_0.gguf", "q8_0")
    paths = {cell.scheme_name: cell.scheme.file and cell.scheme.file.removeprefix("../../") for cell in suite.cells[1:]}
    assert paths == {
        "a/m-Q4_0": "a/x/m-Q4_0.gguf",
        "b/M-Q4_0": "b/x/M-Q4_0.gguf",
        "a/q8_0": "a/q8_0.gguf",
        "a/baseline": "a/baseline.gguf",
        "x:y": "a/x::y.gguf",
        "files": "a/files.gguf",
        "m-Q8_0": "pub/m-Q8_0.gguf",
        "q8_0": None,
    }


def test_a_suite_lists_a_folder_and_its_gates_name_the_table(published):
    tables = scheme_table("plain", file="pub/*Q[48]*"), scheme_table("again", file=["pub/m-Q4_0.gguf"], max_size="1GB")
    gate = '[[gates]]\nmetric = "file_bytes"\nschemes = "Plain"\nmax = 1e9'
    shutil.copy(published / "m-Q8_0.gguf", published / "odd{*[Q8.gguf")
    path = write_suite(published.parent, *tables, gate, schemes=["int8", "plain", "again"])
    suite = load_suite(path, Cache())
    assert names(suite) == ["int8", "plain/m-Q4_0", "m-Q8_0", "odd{*[Q8", "again/m-Q4_0"]
    assert [name for name in names(suite) if applies(suite.document.gates[0], "tiny", name)] == names(suite)[1:-1]
    assert suite.resolved()["scheme"]["m-Q8_0"] == {"file": "pub/m-Q8_0.gguf"}


def test_the_runtime_is_one_for_all_files_and_is_said(published, planned):
    def runtimes(*arguments):
        suite, said = planned(*arguments)
        return {cell.scheme_name: cell.backend.name for cell in suite.cells[1:] if "m-Q5" not in cell.scheme_name}, said

    require_llama_cpp_python()
    found, said = runtimes("tiny", "pub/*Q*", "q4_0", "int8")
    assert (set(found.values()), "scored in torch" in said) == ({"torch"}, True)
    found, said = runtimes("tiny", "pub/*Q4*", "q4_0", "iq2_xs", "int8", "--kv-cache", "q8_0")
    assert found == dict.fromkeys(["m-Q4_0", "q4_0", "iq2_xs"], "llama.cpp") | {"int8": "torch"}
    assert [table["kv_cache"] for table in written()["scheme"].values()] == ["q8_0"] * 3
    assert "Scored without llama.cpp and --kv-cache, which only GGUF files and mixes take: int8." in said
    assert load_suite(OUT / "suite.toml", Cache()).notices == ()
    found, said = runtimes("pub", "pub")
    assert (found, "The reference is pub/m-F32.gguf" in said) == (
        dict.fromkeys(["m-Q4_0", "m-Q8_0"], "llama.cpp"),
        True,
    )
    edited(
        published / "m-Q8_0.gguf",
        "tiny-Q8_K.gguf",
        tensors={"extra": (TensorInfo("extra", (1, 256), "q8_k"), bytes(292))},
    )
    found, said = runtimes("tiny", "pub")
    assert (set(found.values()), "torch cannot read the Q8_K of tiny-Q8_K" in said) == ({"llama.cpp"}, True)


def test_checkpoints_and_servers_become_tables_that_hold_no_secret(planned, cli):
    save_compressed(language_model(), "w8")
    planned("tiny", "w8", "http://127.0.0.1:1", "http://127.0.0.1:2/v1", "--served-model", "m", "--api-key-env", "KEY")
    assert written()["scheme"] == {
        "w8": {"checkpoint": "../../w8"},
        "server": {"url": "http://127.0.0.1:1/v1", "served_model": "m", "api_key_env": "KEY"},
        "server-2": {"url": "http://127.0.0.1:2/v1", "served_model": "m", "api_key_env": "KEY"},
    }
    for arguments in (["http://me:sk-secret@127.0.0.1:1"], ["http://127.0.0.1:1", "--api-key-env", "sk-secret"]):
        refused = cli("compare", "tiny", *arguments)
        assert (refused.code, "sk-secret" in refused.output + (OUT / "suite.toml").read_text()) == (4, False)


def test_a_server_is_measured_beside_the_ranking(project, cli, monkeypatch):
    Path("m.fake").write_text("{}")
    monkeypatch.setenv("KEY", "sk-secret")
    table = np.random.default_rng(0).standard_normal((384, 384), np.float32)  # the fake baseline's own
    with serving(MockServer(lambda ids: table[ids], ByT5Tokenizer(), (1,))) as server:
        done = cli("compare", "m.fake", "int8", server.url, "--api-key-env", "KEY", "--max-size", "2MB", *FEW)
    assert (done.code, "Ship int8" in done.output, "The server: KL at least" in done.output) == (0, True, True), (
        done.output
    )
    assert cells()["server"].value("kl_topk") == pytest.approx(0, abs=1e-6)
    assert not any("sk-secret" in one.read_text() for one in OUT.iterdir() if one.is_file())


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("tiny in8", 'Did you mean "int8"?'),
        ("tiny pub/m-Q4_1.gguf", 'Did you mean "m-Q4_0.gguf"?'),
        ("tiny pub/*Q2*", "matches no GGUF file"),
        ("tiny tiny", "holds a checkpoint that is not quantized"),
        ("tiny org/absent", "cannot be listed on the hub"),
        ("tiny pub --max-size 2kB", "no file is left to score. Left out as over the size limit of 2.00 kB: m-Q4_0"),
        ("tiny pub --max-size 8", "--max-size: "),
        ("tiny int8 --precision 5", "--precision: write a percentage"),
        ("tiny int8 --data absent.jsonl", "--data: no such file"),
        ("tiny int8 -c 4000", "--context is 4000"),
        ("tiny int8 --runtime lama.cpp", "--runtime: unknown runtime"),
        ("tiny int8 --served-model m", "no candidate is a URL"),
        ("tiny pub --runtime torch --kv-cache q8_0", "only in llama.cpp"),
        ("pub/m-F32.gguf int8", "only against the float checkpoint"),
        ("pub/m-F32.gguf pub --runtime torch", "runs only in llama.cpp"),
        ("pub/m-Q4_0.gguf pub", "the reference: m-Q4_0.gguf holds Q4_0 weights"),
        ("./tinny int8", 'the reference: no such folder: "./tinny"'),
        ("tiny int8 --out .", "suite.toml was not written by `qbench compare`"),
    ],
)
def test_a_mistake_is_one_message_before_any_work(published, cli, measured, monkeypatch, arguments, words):
    monkeypatch.setattr("qbench.comparison.runtime._torch_takes_files", lambda *_: True)
    mine = write_suite(published.parent).read_text()
    refused = cli("compare", *arguments.split())
    assert (refused.code, words in refused.output, measured) == (4, True, []), refused.output
    assert Path("suite.toml").read_text() == mine


@pytest.mark.slow
def test_a_gguf_reference_needs_no_checkpoint_and_the_cache_type_shows(published, cli):
    require_llama_cpp_python()
    shutil.rmtree("tiny")
    (published / "cut.gguf").write_bytes((published / "m-Q8_0.gguf").read_bytes()[:-100])
    done = cli("compare", "pub", "pub", "q4_0", *FEW)
    found = cells()
    assert [name for name, cell in found.items() if cell.status != "passed"] == ["cut"], done.output
    assert found["m-Q4_0"].value("kl") == found["q4_0"].value("kl") > found["m-Q5_0"].value("kl") > 0
    assert found["m-Q5_0"].value("file_bytes") == sum(one.stat().st_size for one in published.glob("m-Q5_0-*"))
    assert ("m-F32" in found, "Scored in llama.cpp." in done.output) == (False, True)
    wide = chat_file(published.parent, hidden_size=128, num_attention_heads=2, num_key_value_heads=2)
    _, plain = qbench.compare(wide, wide, tokens=64).cells
    _, cached = qbench.compare(wide, wide, tokens=64, kv_cache="q4_0").cells
    assert (plain.value("kl"), cached.kv_cache, cached.value("kl") > 1e-4) == (0, "q4_0", True)


@pytest.mark.slow
@pytest.mark.parametrize("reference", ["./tiny", "pub/m-F32.gguf"])
def test_a_file_that_names_another_pre_tokenizer_is_ranked_and_said_to(published, cli, reference):
    require_llama_cpp_python()
    for name, pre in {"other": "qwen2", "unset": None}.items():
        edited(published / "m-Q8_0.gguf", f"{name}.gguf", {"tokenizer.ggml.pre": pre and Value.of(pre)})
    done = cli("compare", reference, "pub/other.gguf", "pub/unset.gguf", *FEW)
    assert [cells()[name].status for name in ("other", "unset")] == ["passed", "failed"], done.output
    for words in ("Ship other", "The pre-tokenizer of other is not the reference's", "which no figure shows"):
        assert words in " ".join(done.output.split())
    (strict := OUT / "strict.toml").write_text((OUT / "suite.toml").read_text().replace("= true", "= false"))
    assert {cell.status for cell in qbench.run(strict).cells[1:]} == {"failed"}


@pytest.mark.slow
def test_runtimes_that_differ_are_named_in_the_answer(published, cli):
    require_llama_cpp_python()
    done = cli("compare", "tiny", "pub/*Q4*", "int8", "--runtime", "llama.cpp", "--memory", "8GB", *FEW)
    assert done.code == 0, done.output
    assert "The runtimes differ: int8 in torch, and the rest in llama.cpp." in done.output
    assert {name: cell.runtime for name, cell in cells().items() if cell.value("kl")} == {
        "m-Q4_0": "llama.cpp",
        "int8": "torch",
    }


@pytest.mark.slow
def test_an_architecture_that_torch_cannot_load_files_into_goes_to_llama_cpp(published, cli, monkeypatch):
    require_llama_cpp_python()
    monkeypatch.setattr("qbench.cli.suites.run.run_suite", lambda *_, **__: 0)
    OlmoForCausalLM(
        OlmoConfig(vocab_size=384, hidden_size=64, intermediate_size=64, num_hidden_layers=1, num_attention_heads=2)
    ).save_pretrained("olmo")
    assert "scored in llama.cpp, because torch cannot load" in cli("compare", "olmo", "pub").output
    assert written()["scheme"]["files"]["runtime"] == "llama.cpp"
    family_model("gemma3").save_pretrained("gemma")
    assert "llama.cpp, because torch cannot load files that lack" in cli("compare", "gemma", "pub").output
