import numpy as np
import pytest
import torch

import qbench
from suite_files import write_fake_suite
from tiny_models import tiny_gpt2, tiny_llama


@pytest.mark.parametrize(
    ("build", "match", "notice"),
    [
        (tiny_llama, ["*.mlp", "!*.layres.0"], r'"\*\.layres\.0", in .* matches nothing'),
        (tiny_llama, "*.{q_proj,kproj}", r'"\*\.kproj", in .* matches nothing'),
        (tiny_gpt2, "*.{wpe,c_fc}", r"transformer\.wpe\.weight stays float"),
    ],
)
def test_a_part_of_a_pattern_that_does_nothing_is_announced(build, match, notice):
    with pytest.warns(UserWarning, match=notice):
        qbench.quantize(build(), {"rules": [{"match": match, "weights": "int8"}]})


def test_an_expert_that_calibration_never_reached_gets_uniform_importance():
    generator = torch.Generator().manual_seed(0)
    weight, importance = torch.randn(2, 8, 256, generator=generator), torch.rand(2, 256, generator=generator)
    importance[1] = 0
    with pytest.warns(UserWarning, match="1 of 2 matrices"):
        stored = qbench.encode(weight, "q4_k", importance).to_bytes()
    apart = [qbench.encode(weight[0], "q4_k", importance[0]), qbench.encode(weight[1], "q4_k", torch.ones(256))]
    assert stored == b"".join(one.to_bytes() for one in apart)


@pytest.mark.parametrize(
    "call",
    [
        lambda packed: qbench.linear(np.ones((1, 32)), packed),
        lambda packed: qbench.linear(torch.ones(1, 32), packed, [0.0]),
        lambda _: qbench.quantize(tiny_llama(), "int8", calibration=[]),
        lambda _: qbench.run({"models": []}),
    ],
)
def test_arguments_of_the_wrong_type_raise_qbench_errors(call):
    with pytest.raises(qbench.QbenchError):
        call(qbench.encode(torch.ones(1, 32), "int8"))


def test_a_run_leaves_a_report_that_is_not_its_own(project):
    (project / "report.md").write_text("# My thesis")
    with pytest.raises(qbench.QbenchError, match=r"report\.md: qbench did not write"):
        qbench.run(write_fake_suite(project), out=project)
    assert (project / "report.md").read_text() == "# My thesis"


def test_replacing_the_results_of_another_suite_is_announced(project, cli):
    announced = [
        'holds results of the suite "one"' in cli("run", write_fake_suite(project, name=name), "--out", "both").output
        for name in ("one", "one", "two")
    ]
    assert announced == [False, False, True]
