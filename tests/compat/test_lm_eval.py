"""What reading a task file relies on in lm-eval."""

from lm_eval.tasks import TaskManager

from qbench.compat.lm_eval import read_task_file


def test_a_task_file_is_read_as_the_index_holds_it_and_imports_nothing(tmp_path):
    (tmp_path / "shared").write_text("output_type: loglikelihood\n")
    (tmp_path / "own.yaml").write_text("include: shared\ntask: own\ndoc_to_text: !function helpers.text\n")
    (tmp_path / "helpers.py").write_text("raise AssertionError('imported')\n")
    settings = read_task_file(tmp_path / "own.yaml")
    assert (settings["task"], settings["output_type"]) == ("own", "loglikelihood")
    assert settings == TaskManager(include_path=tmp_path, include_defaults=False).task_index["own"].cfg
