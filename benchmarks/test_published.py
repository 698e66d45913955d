"""GPT-2's published lm-eval figures, on the whole splits. It takes about half an hour."""

import pytest

import qbench
from real_tasks import data_folder

PUBLISHED = {
    "arc_easy.acc": 0.4381,
    "arc_easy.acc_norm": 0.3948,
    "piqa.acc": 0.6289,
    "piqa.acc_norm": 0.6251,
    "winogrande.acc": 0.5162,
    "lambada_openai.acc": 0.3256,
}
ITEMS = {"arc_easy": 2376, "piqa": 1838, "winogrande": 1267, "lambada_openai": 5153}


def test_gpt2_scores_as_published(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("QBENCH_CACHE", str(tmp_path / "cache"))
    suite = tmp_path / "published.toml"
    suite.write_text(f'models = ["openai-community/gpt2"]\nschemes = ["int8"]\n[tasks]\nnames = {list(ITEMS)}')
    [cell] = qbench.run(suite, keyword="baseline", out=tmp_path / "results", data_dir=data_folder(), device="cpu").cells
    measured = {name: cell.value(name) for name in PUBLISHED}
    with capsys.disabled():
        print("", *(f"{name:<22}published {PUBLISHED[name]}   ours {measured[name]}" for name in measured), sep="\n")
    assert cell.protocol["tasks"]["items"] == ITEMS
    assert measured == pytest.approx(PUBLISHED, abs=0.002)
