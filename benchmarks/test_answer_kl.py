"""Whether 100 items of ARC-Easy order the leaderboard's schemes as KL does. It takes about five minutes."""

import tomllib
from pathlib import Path

from scipy.stats import spearmanr

import qbench
from qbench.store.results import load_results
from real_tasks import data_folder

ROOT = Path(__file__).parents[1]
MODEL = "HuggingFaceTB/SmolLM2-135M"
KL_TOKENS = 1024
TOO_SLOW = "gptq"  # calibrating these two takes longer than all the rest


def small_suite(path):
    """The leaderboard's suite for one model and one task, with less text and no timing."""
    text = (ROOT / "suites/leaderboard.toml").read_text()
    suite = tomllib.loads(text)
    [model] = (model for model in suite["models"] if model["path"] == MODEL)
    own = MODEL.rpartition("/")[2]
    schemes = [name for name in suite["schemes"] if suite["scheme"].get(name, {}).get("models", own) == own]
    sections = ["[" + section for section in text.split("\n[")[1:]]
    wanted = ("[calibration]", *(f"[scheme.{name}]" for name in schemes if TOO_SLOW not in name))
    lines = [
        f'models = [{{ path = "{MODEL}", revision = "{model["revision"]}" }}]',
        f"schemes = {[name for name in schemes if TOO_SLOW not in name]}",
        sections[0].replace(f"tokens = {suite['fidelity']['tokens']}", f"tokens = {KL_TOKENS}"),
        '[tasks]\nnames = ["arc_easy"]\nlimit = 100',
        *(section for section in sections if section.startswith(wanted)),
    ]
    path.write_text("\n".join(lines))
    return path


def test_answer_kl_orders_schemes_as_kl_does(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("QBENCH_CACHE", str(tmp_path / "cache"))
    suite = small_suite(tmp_path / "choices.toml")
    baseline, *cells = qbench.run(suite, out=tmp_path / "results", data_dir=data_folder(), device="cpu").cells
    published = {cell.id: cell.value("kl") for cell in load_results(ROOT / "results/published").cells}
    kls = {
        "this run's KL": [cell.value("kl") for cell in cells],
        "published KL": [published[cell.id] for cell in cells],
    }
    # Signed so that higher is worse, as it is for KL.
    signs = {"answer_kl": 1, "flips": 1, "acc": -1, "acc_norm": -1}
    found = {
        (name, against): spearmanr(kl, [sign * cell.value(f"arc_easy.{name}") for cell in cells]).statistic
        for name, sign in signs.items()
        for against, kl in kls.items()
    }
    with capsys.disabled():
        print(f"\nRank correlations over {len(cells)} schemes of {baseline.model}:")
        print(*(f"{name:<10} with {against:<14} {rho:.2f}" for (name, against), rho in found.items()), sep="\n")
    assert min(found["answer_kl", against] for against in kls) >= 0.9
