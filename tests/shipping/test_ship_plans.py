"""The parts of `qbench ship` that need no model: times, the division of the data, and plans."""

import random
from pathlib import Path

import pytest

from chat_models import conversations, write_records
from qbench.data.prompts import reply_limit
from qbench.data.python_docs import calibration_text
from qbench.execute.engine import Options
from qbench.search.space import Budget
from qbench.shipping.order import Order, parse_time
from qbench.shipping.outputs import find_outputs
from qbench.shipping.plan import ROUNDING, SEARCHING, Amount, Planner, Speed
from qbench.shipping.texts import read_texts
from qbench_kernels.errors import QbenchError


@pytest.mark.parametrize(
    ("given", "seconds"),
    [("90s", 90), ("30m", 1800), ("2h", 7200), ("1h30m", 5400), (" 1.5 Hours ", 5400), ("15min", 900), (45, 45)],
)
def test_a_time_is_read_in_its_unit(given, seconds):
    assert parse_time(given) == seconds


@pytest.mark.parametrize("given", ["30", "", "-5m", "0s", "soon", "5ms", "1h and 5m", True, 0, float("nan"), None])
def test_what_is_no_time_is_refused(given):
    with pytest.raises(QbenchError, match=r"^--time"):
        parse_time(given)


def divided(data, parts=1, **options):
    outputs = find_outputs("out.gguf", None, False, False, [])
    order = Order(None, Budget(bits=4), outputs, Options(), data=str(data), **options)
    return read_texts(order, "unused", parts, None)


@pytest.mark.parametrize("parts", [1, 3])
def test_every_word_of_a_text_either_calibrates_or_is_held_out(tmp_path, parts):
    words = [f"w{number}" for number in range(6000)]
    (file := tmp_path / "text.txt").write_text("".join(word + " \n"[at % 9 == 0] for at, word in enumerate(words)))
    texts = divided(file, parts)
    calibration, held_out = texts.calibration.split(), " ".join(texts.held_out).split()
    assert sorted(calibration + held_out) == sorted(words)
    assert held_out == words[-len(held_out) :]
    assert 0.25 < len(held_out) / len(words) < 0.34
    assert calibration != words[: len(calibration)]  # or a short calibration would see only the text's start
    assert len(texts.held_out) == parts
    assert texts.calibration_name is None


def test_what_the_held_out_text_repeats_does_not_calibrate(tmp_path):
    repeated = " ".join(f"secret{number}" for number in range(40))
    (tmp_path / "data.txt").write_text(f"{calibration_text()[:3000]} {repeated} {calibration_text()[3000:6000]}")
    (tmp_path / "held.txt").write_text(f"Something else. {repeated} And more.")
    assert "secret" not in divided(tmp_path / "data.txt", held_out=str(tmp_path / "held.txt")).calibration


def test_records_are_divided_alike_however_their_file_is_ordered(tmp_path):
    rows = conversations(60)
    first = divided(write_records(tmp_path / "first.jsonl", rows), 3)
    second = divided(write_records(tmp_path / "second.jsonl", rows[::-1] + rows[:9]), 3)
    keys = [[[one.key for one in part] for part in (texts.calibration, *texts.held_out)] for texts in (first, second)]
    assert keys[0] == keys[1]
    every = [key for part in keys[0] for key in part]
    assert len(every) == len(set(every))
    assert sum(map(len, first.held_out)) == 20


@pytest.mark.parametrize("tokens", [256, 1024, 8192])
def test_enough_prompts_are_kept_for_replies_that_fill_half_of_their_limit(tokens):
    texts = divided("self:chat", tokens=tokens, held_out_tokens=tokens)
    assert min(len(texts.calibration), len(texts.held_out[0])) * reply_limit(tokens) / 2 >= tokens


@pytest.mark.parametrize("name", ["text.txt", "chats.jsonl"])
def test_the_same_data_cannot_be_held_out(tmp_path, name):
    write_records(file := tmp_path / name, conversations())
    with pytest.raises(QbenchError, match="--held-out: it is the same as --data"):
        divided(file, held_out=str(file))


def some_planner(rng, **options):
    scale = 10 ** rng.uniform(-2, 2)
    usual = (5e-4, 1.2e-4, 4e-4, 0.5, 20, 1, 0.5)
    width = rng.choice((96, 1536, 14336))
    speed = Speed(*(one * scale * rng.uniform(0.5, 2) for one in usual), 1, width, 50 * width**2, 30)
    tokens = rng.choice((300, 9000, 10**5, 1 << 18))
    return Planner(speed, Amount(tokens, rng.choice((None, tokens // 60))), rng.choice((200, 8192)), 512, **options)


@pytest.mark.slow
def test_a_plan_fits_its_time_and_its_data_unless_it_is_the_quickest():
    rng = random.Random(0)
    for _ in range(20):
        planner, seconds = some_planner(rng), 10 ** rng.uniform(1, 4.5)
        limits = dict.fromkeys(planner.methods(), planner.calibration.tokens)
        plan, quickest = planner.best(seconds, limits), planner.best(1e-9, limits)
        assert plan.total <= seconds or (plan.method, plan.tokens) == (quickest.method, quickest.tokens)
        assert max(plan.tokens, plan.searched) <= planner.calibration.tokens
        assert plan.scored <= planner.most_scored


def test_a_run_that_is_late_gets_a_quicker_plan_and_keeps_what_it_has_rounded():
    planner = Planner(
        Speed(1e-3, 1.4e-4, 6e-4, 0.7, 8, 0.7, 0.3, 1, 1536, 135 * 10**6, 30), Amount(1 << 18, None), 8192, 512
    )
    plan = planner.best(3600, dict.fromkeys(planner.methods(), 1 << 18))
    assert 0.7 * 3600 < plan.total < 3600
    assert "+finetune:steps=" in plan.method
    assert planner.shortened(plan, 3600, SEARCHING, 1) == plan
    assert planner.shortened(plan, 1200, SEARCHING, 1).total < 1200 + plan.seconds[SEARCHING]
    left = plan.seconds["distilling"] / 2 + plan.seconds["scoring"]
    late = planner.shortened(plan, left, ROUNDING, 1)
    assert late.seconds["distilling"] + late.seconds["scoring"] < left
    assert (late.method.partition("+fine")[0], late.tokens) == (plan.method.partition("+fine")[0], plan.tokens)


def test_spare_time_goes_to_trial_runs_and_never_at_the_cost_of_the_rounding():
    planner = some_planner(random.Random(2), method="gptq", tokens=256, scored=128)
    roomy = planner.best(1e9, {"gptq": 256})
    plans = [planner.best(roomy.total * share, {"gptq": 256}) for share in (1.2, 1, 0.9, 0.8, 0.7, 0.6, 0.5, 0.4)]
    assert list(dict.fromkeys(one.runs for one in plans)) == [4, 2, 0]
    assert {one.searched for one in plans if one.runs} == {roomy.searched}


def test_a_plan_keeps_to_the_users_choices_and_to_memory():
    planner = some_planner(random.Random(1), method="awq:fold=only+gptq", tokens=256, scored=128)
    plan = planner.best(1e6, dict.fromkeys(planner.methods(), 10**6))
    assert (plan.method, plan.tokens, plan.scored) == ("awq:fold=only+gptq", 256, 128)
    roomy = Planner(planner.speed._replace(width=4096), Amount(1 << 18, None), 8192, 512)
    assert roomy.best(1e9, {"gptq": 1 << 18}).tokens > 10_000 >= roomy.best(1e9, {"gptq": 10_000}).tokens


@pytest.mark.parametrize(
    ("out", "to", "recipe"),
    [("m.Q4.GGUF", None, "m.Q4.recipe.toml"), ("m-1.5", "compressed_tensors", "m-1.5.recipe.toml")],
)
def test_the_recipe_lies_beside_the_output(out, to, recipe):
    assert find_outputs(out, to, False, False, []).beside(".recipe.toml") == Path(recipe)
