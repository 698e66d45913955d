import itertools
import json
import re
import shlex
import subprocess
import tomllib
from pathlib import Path

import pytest

import qbench
from gguf_models import WIDE, run_llama, uneven_model
from llama_cpp_reference import llama_quantize_path
from qbench.data.python_docs import calibration_text, evaluation_text
from qbench.search.subject import Divergence, Trials
from qbench.workers.client import ProcessWorker
from suite_files import language_model, save_checkpoint, stored_cells, tiny_tokenizer
from synthetic_gguf import assert_same_file, read_tensors

SMALL = ("--tokens", 512, "--held-out-tokens", 512, "-c", 64)
QUICK = (*SMALL, "--no-compare")
INTEGERS = ("--formats", "int3,int4,int6,int8")


def searched(cli, *arguments, out="recipe.toml"):
    done = cli("search", *arguments, "-o", out)
    assert done.code == 0, done.output
    return json.loads(Path(out).with_suffix(".json").read_text()), done.output


def size_of(found, scheme="searched"):
    return found["measured"][scheme]["weight_bytes"]


def kl_of(found, scheme="searched"):
    return found["measured"][scheme]["kl"]["value"]


@pytest.fixture
def calls(monkeypatch):
    """The arguments of every call of a worker, by its target."""
    made, call = {}, ProcessWorker.request

    def spy(worker, target, *arguments, **options):
        made.setdefault(target, []).append(arguments)
        return call(worker, target, *arguments, **options)

    monkeypatch.setattr(ProcessWorker, "request", spy)
    return made


@pytest.mark.slow
def test_bits_go_to_the_sensitive_layer_and_beat_the_uniform_scheme_of_that_size(cli, project):
    model = language_model().requires_grad_(False)
    mlp = model.model.layers[0].mlp
    mlp.up_proj.weight[[3, 40, 70]] /= 10
    mlp.down_proj.weight[:, [3, 40, 70]] *= 10
    save_checkpoint(project / "tiny", model)
    uniform = qbench.quantize(model, {"weights": "int4", "head": "int4"}).nbytes
    found, output = searched(cli, "tiny", "--size", uniform, *INTEGERS, *SMALL)
    assert 0.98 * uniform < size_of(found) <= size_of(found, "all int4") == uniform
    assert kl_of(found) < 0.8 * kl_of(found, "all int4")
    assert found["formats"]["model.layers.0.mlp.down_proj.weight"] in ("int6", "int8")
    assert found["measured"]["searched"]["estimated_kl"] == pytest.approx(kl_of(found), rel=0.35)
    assert "nearest in size is all int4" in output
    page = Path("recipe.html").read_text()
    assert all(f"<title>{name} (passed)" in page for name in ("searched", "q4_k_m", "q3_k_m", "all int8"))
    assert re.search(r'<path d="([^"]*)"[^>]*stroke: var\(--front\)', page)[1].count("L") >= 20  # the estimated front


@pytest.mark.slow
def test_the_recipe_runs_from_anywhere_with_the_figures_that_the_search_gave(
    cli, project, monkeypatch, measured, calls
):
    text = calibration_text()[:6000]
    Path("my téxt.txt").write_text(text, encoding="utf-8-sig", newline="\r\n")
    model = (project / "tiny").rename(project / 'a "b" $ce\u0301')
    found, _ = searched(cli, model.name, "--bits", 5, "--text", "my téxt.txt", *QUICK, out="sub/dir/r.toml")
    suite = tomllib.loads(Path("sub/dir/r.toml").read_text())
    held_out, seen = Path("sub/dir", suite["fidelity"]["text"]).read_text(), calls["costs"][0][2]
    assert seen + held_out == text
    measured.clear()
    monkeypatch.chdir(project.parent)
    assert cli("run", project / "sub/dir/r.toml").code == 0
    cell = stored_cells("results/r")[f"{model.name}::searched"]
    assert (suite["schemes"], measured) == (["searched"], [])
    assert cell["metrics"]["kl"] == found["measured"]["searched"]["kl"]
    assert 4.9 < cell["metrics"]["bits_per_weight"]["value"] <= 5
    assert {row["name"]: row["format"] for row in cell["plan"] if row["format"]} == found["formats"]


@pytest.mark.slow
def test_sensitivities_are_cached_until_the_weights_or_the_text_change(cli, project, calls):
    Path("text.txt").write_text(calibration_text()[:6000])
    options = ("--text", "text.txt", *INTEGERS, *QUICK)
    first, second = (searched(cli, "tiny", "--bits", bits, *options)[0] for bits in (4.5, 6))
    assert len(calls["costs"]) == 1
    assert kl_of(second) < kl_of(first)
    Path("text.txt").write_text(evaluation_text()[:6000])
    searched(cli, "tiny", "--bits", 6, *options)
    language_model(seed=1).save_pretrained("tiny")
    searched(cli, "tiny", "--bits", 6, *options)
    assert len(calls["costs"]) == 3


@pytest.mark.slow
@pytest.mark.parametrize("budget", [("--bits", "2"), ("--size", "10 kB"), ("--max-kl", "1e-9")])
def test_a_budget_that_cannot_be_met_gets_the_nearest_that_can(cli, project, budget):
    done = cli("search", "tiny", *budget, *INTEGERS, *QUICK)
    assert done.code == 4
    assert not Path("recipe.toml").exists()
    option, value = re.search(r"nearest budget that can is (\S+) (\S+),", done.output).groups()
    found, _ = searched(cli, "tiny", option, value, *INTEGERS, *QUICK)
    formats = list(found["formats"].values())
    assert option == budget[0]
    assert formats.count("int8" if option == "--max-kl" else "int3") >= len(formats) - 2


@pytest.mark.slow
def test_a_kl_limit_is_met_without_much_waste_and_becomes_a_gate(cli, project):
    found, _ = searched(cli, "tiny", "--max-kl", 0.03, *QUICK)
    assert 0.015 < kl_of(found) <= found["measured"]["searched"]["kl"]["high"] <= 0.03
    assert cli("run", "recipe.toml").code == 0
    assert [(gate["limit"], gate["status"]) for gate in stored_cells("results/recipe")["tiny::searched"]["gates"]] == [
        (0.03, "passed")
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("architecture", "bos", "options"),
    [
        ("llama", "added", ("--method", "imatrix")),
        ("gpt2", "unused", ()),
        ("qwen3", "unused", ("--effort", "high")),
        ("mixtral", "unused", ("--method", "imatrix")),
    ],
)
def test_llama_quantize_makes_the_tensors_that_were_measured(cli, project, monkeypatch, architecture, bos, options):
    sizes = WIDE | {"intermediate_size": 96}  # so that some rows are not whole blocks of 256
    save_checkpoint(project / "wide", uneven_model(architecture, **sizes), bos)
    found, output = searched(cli, "wide", "--bits", 5.5, "--formats", "gguf", *options, *QUICK, out="my dir/it's.toml")
    assert len(set(found["formats"].values())) > 2
    convert, quantize = (shlex.split(line) for line in output.splitlines() if "model-f32.gguf" in line)
    assert cli(*convert[1:]).code == 0
    stock = quantize[0] == "llama-quantize"
    assert stock == ("--effort" not in options)
    arguments = quantize[1 if stock else 3 :]
    assert cli("gguf", "quantize", *arguments).code == 0
    ours = Path("model-searched.gguf").rename("ours.gguf")
    assert cli("export", "wide", "my dir/it's.toml::searched", "--to", "gguf", "-o", "exported.gguf").code == 0
    assert read_tensors(ours) == read_tensors(Path("exported.gguf"))
    assert sum(len(data) for _, data in read_tensors(ours).values()) == size_of(found)
    if stock:
        run_llama("llama-quantize", *arguments)
        assert_same_file(ours, Path("model-searched.gguf"))
        monkeypatch.setenv("QUANTIZE", str(llama_quantize_path()))
        subprocess.run(["sh", "my dir/it's.sh", "model-f32.gguf", "script.gguf"], check=True, capture_output=True)
        assert read_tensors(Path("script.gguf")) == read_tensors(ours)


@pytest.mark.slow
def test_experts_that_llama_cpp_would_weigh_otherwise_are_searched_but_make_no_gguf_file(cli, project):
    save_checkpoint(project / "moe", language_model("qwen3_moe"))
    done = cli("search", "moe", "--bits", 6, "--formats", "gguf", *QUICK)
    assert (done.code, "--formats gguf" in done.output) == (4, True)
    found, _ = searched(cli, "moe", "--bits", 7, "--formats", "q4_0,int4:group=16,symmetric=true,fp8,keep", *QUICK)
    assert sum("experts" in name for name in found["formats"]) == 4
    assert not Path("recipe.sh").exists()


@pytest.mark.slow
def test_only_an_earlier_searchs_files_are_replaced_or_removed(cli, project):
    Path("recipe.sh").write_text("mine")
    done = cli("search", "tiny", "--bits", 6, "--formats", "gguf", *QUICK)
    assert (done.code, "recipe.sh exists, and is not as a search wrote it" in done.output) == (4, True)
    searched(cli, "tiny", "--bits", 6, *INTEGERS, *QUICK)
    searched(cli, "tiny", "--bits", 7, *INTEGERS, *QUICK)
    assert Path("recipe.sh").read_text() == "mine"
    searched(cli, "tiny", "--bits", 6, "--formats", "gguf", "--overwrite", *QUICK)
    searched(cli, "tiny", "--bits", 7, *INTEGERS, *QUICK)
    assert sorted(path.name for path in project.glob("*recipe*")) == ["recipe.html", "recipe.json", "recipe.toml"]
    Path("recipe.toml").write_text(edited := Path("recipe.toml").read_text() + "[speed]\n")
    assert cli("search", "tiny", "--bits", 6, *INTEGERS, *QUICK).code == 4
    assert Path("recipe.toml").read_text() == edited


@pytest.mark.slow
def test_the_imatrix_is_of_the_tokens_that_were_measured_whatever_the_files_tokenizer(cli, project):
    """transformers builds GPT-2's tokenizer anew, without the splitting of digits that this file asks for."""
    file, config = project / "tiny/tokenizer.json", project / "tiny/tokenizer_config.json"
    stored = json.loads(file.read_text())
    digits = {"type": "Digits", "individual_digits": True}
    stored["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": [digits, stored["pre_tokenizer"]]}
    stored["model"]["vocab"]["11"] = stored["model"]["vocab"].pop("".join(stored["model"]["merges"].pop()))
    stored["model"]["merges"].append(["1", "1"])
    file.write_text(json.dumps(stored))
    config.write_text(json.dumps(json.loads(config.read_text()) | {"tokenizer_class": "GPT2Tokenizer"}))
    Path("text.txt").write_text(calibration_text()[:6000].replace(" the ", " 1111 "))
    found, _ = searched(
        cli, "tiny", "--bits", 6, "--formats", "gguf", "--method", "imatrix", "--text", "text.txt", *QUICK
    )
    assert cli("gguf", "convert", "tiny", "--outtype", "f32", "-o", "f32.gguf").code == 0
    assert cli("gguf", "quantize", *found["llama_quantize"]["arguments"], "f32.gguf", "a.gguf", "q4_0").code == 0
    assert cli("export", "tiny", "recipe.toml::searched", "--to", "gguf", "-o", "b.gguf").code == 0
    assert read_tensors(Path("a.gguf")) == read_tensors(Path("b.gguf"))


@pytest.mark.slow
def test_gptq_can_be_added_to_a_recipe_as_the_manual_says(cli, project):
    Path("text.txt").write_text(calibration_text()[:6000])
    searched(cli, "tiny", "--bits", 6, "--formats", "gguf", "--text", "text.txt", *QUICK)
    suite = Path("recipe.toml").read_text().replace("rules = [", 'method = "gptq"\nrules = [')
    Path("recipe.toml").write_text(re.sub(r"(?m)^# (?=\[|\w+ = )", "", suite))
    results = qbench.run("recipe.toml")
    assert results.passed
    assert results.cells[1].protocol["scheme"]["method"] == "gptq"
    assert results.resolved_suite["calibration"] == {"text": "./text.txt", "tokens": 512, "context": 64}


@pytest.mark.slow
def test_passages_that_the_held_out_text_repeats_are_not_searched(cli, project):
    scored, rest = (
        tiny_tokenizer().decode(tiny_tokenizer().encode(calibration_text())[:512]),
        calibration_text()[5000:8000],
    )
    for name, text in {
        "scored.txt": scored,
        "both.txt": scored + rest,
        "rest.txt": rest,
        "thrice.txt": scored * 3,
    }.items():
        Path(name).write_text(text)
    options = ("tiny", "--bits", 5, "--held-out", "scored.txt", *INTEGERS, *QUICK, "--text")
    (found, output), (expected, _) = (searched(cli, *options, text) for text in ("both.txt", "rest.txt"))
    assert "the search left those out" in output
    assert (found["front"], found["formats"]) == (expected["front"], expected["formats"])
    refused = cli("search", *options, "thrice.txt")
    assert (refused.code, "the passages that the held-out text repeats" in refused.output) == (4, True)


@pytest.mark.slow
def test_a_recipe_that_is_tightened_is_scored_on_text_that_had_no_say(cli, project, monkeypatch):
    scored, measure = [], Trials.measure

    def spy(trials, schemes, *, held_out=True):
        scored.extend([trials.subject.texts.held_out] * held_out)
        return measure(trials, schemes, held_out=held_out)

    monkeypatch.setattr(Trials, "measure", spy)
    monkeypatch.setattr(Divergence, "bound", lambda _, cell: 0.04 if len(scored) == 1 else 0.029)
    _, output = searched(cli, "tiny", "--max-kl", 0.03, *INTEGERS, *QUICK)
    final = Path(tomllib.loads(Path("recipe.toml").read_text())["fidelity"]["text"]).read_text()
    assert scored == [evaluation_text(), final, final]
    assert evaluation_text().index(final) >= len(tiny_tokenizer().decode(tiny_tokenizer().encode(scored[0])[:512]))
    assert "a later part of it" in output


@pytest.mark.slow
def test_no_part_of_a_short_text_is_scored_for_two_recipes(cli, project, monkeypatch):
    """The text is as long as --held-out-tokens, and the searched one repeats its start."""
    held_out = tiny_tokenizer().decode(tiny_tokenizer().encode(evaluation_text())[:1024])
    Path("held.txt").write_text(held_out)
    Path("text.txt").write_text(f"{held_out[:300]} {calibration_text()[:6000]}")
    scored, tuned, measure = [], [], Trials.measure

    def spy(trials, schemes, *, held_out=True):
        trials.subject.trial_lines(project, schemes, held_out)
        (scored if held_out else tuned).append(Path("scored.txt").read_text())
        return measure(trials, schemes, held_out=held_out)

    monkeypatch.setattr(Trials, "measure", spy)
    monkeypatch.setattr(Divergence, "bound", lambda _, cell: 0.031 if scored else 0.029)
    texts = ("--text", "text.txt", "--held-out", "held.txt", "--held-out-tokens", 1024, "--tokens", 512, "-c", 32)
    done = cli("search", "tiny", "--max-kl", 0.03, *INTEGERS, *texts, "--no-compare")
    assert (done.code, "no unseen part" in done.output, Path("recipe.toml").exists()) == (4, True, False), done.output
    starts = [held_out.index(text[:60].strip()) for text in scored]
    assert (len(starts), starts[0]) == (3, 0)
    assert all(len(tiny_tokenizer().encode(held_out[a:b])) >= 320 for a, b in itertools.pairwise(starts))
    assert held_out[20:200] not in tuned[0]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([], "give exactly one budget"),
        (["--bits", 4, "--size", "1G"], "give exactly one budget"),
        (["--bits", "nan"], "--bits is nan"),
        (["--max-kl", 0], "--max-kl is 0.0"),
        (["--size", "80 furlongs"], "--size: .* is not a size"),
        (["--bits", 5, "--formats", "int4,q4_k_m"], '"q4_k_m" is a mix'),
        (["--bits", 5, "--formats", "in4"], 'Did you mean "int4"'),
        (["--bits", 5, "--formats", "keep"], "it names no format"),
        (["--bits", 5, "--formats", "iq2_xs"], "Add --method imatrix"),
        (["--bits", 5, "--formats", "iq3_xxs,q4_k"], "Add --method imatrix"),
        (["--bits", 5, "--formats", "q4_k:effort=high"], "add --effort high"),
        (["--bits", 33, "--formats", "int8,keep", *QUICK], "is the float model"),
        (["--max-kl", 0.1, "--held-out-tokens", 128, "-c", 64], "takes 4 windows"),
        (["--bits", 5, "--method", "gtpq"], 'Did you mean "gptq"'),
        (["--bits", 5, "--to", "ggml"], "--to"),
        (["--bits", 5, "--to", "gguf", "--formats", "int4"], "not one of GGML's types"),
        (["--bits", 5, "--to", "gguf", "--method", "hadamard+gptq"], "--to gguf: method: hadamard rotates"),
        (["--bits", 5, "--effort", "max"], "unknown effort"),
        (["--bits", 5, "-o", "recipe.html"], "End it in .toml"),
        (["--bits", 5, "-o", "mine.toml"], "exists, and is not as a search wrote it"),
        (["--bits", 5, "--text", "short.txt"], "Use a longer text"),
        (["--bits", 5, "--text", "short.txt", "--held-out", "short.txt"], "it is the searched text"),
        (["--bits", 5, "-c", 4096], "--context: the model holds only 128 tokens"),
    ],
)
def test_bad_input_is_named_and_nothing_is_written(cli, project, arguments, words):
    Path("mine.toml").write_text("models = []")
    Path("short.txt").write_text("Only a few words here.")
    done = cli("search", "tiny", *arguments)
    assert (done.code, bool(re.search(words, done.output))) == (4, True), done.output
    assert sorted(path.name for path in project.iterdir()) == ["mine.toml", "short.txt", "tiny"]
