"""A task's items in words, from lm-eval's logged samples: each one's own question, and what a model answered."""

import os
from numbers import Real
from typing import Any

from qbench.store.examples import shortened
from qbench.store.measurement_result import TaskAnswer

_QUESTION_CHARACTERS, _ANSWER_CHARACTERS = 600, 240


def each_item(logged: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """One sample for each item. lm-eval logs an item once for each of the task's filters."""
    return [sample for sample in logged if sample["filter"] == logged[0]["filter"]]


def likelihoods(sample: dict[str, Any]) -> list[float]:
    """The log-likelihood of each of the item's requests. It is empty for generated text."""
    replies = [own[0] for own in sample["resps"]]
    return [] if isinstance(replies[0], str) else [_likelihood(one) for one in replies if not isinstance(one, str)]


def _likelihood(reply: Any) -> float:
    return float(reply if isinstance(reply, Real) else reply[0])


def read_answer(task: Any, sample: dict[str, Any]) -> TaskAnswer:
    """The question has no description, few-shot examples or chat template."""
    question, expected, reply = task.doc_to_text(sample["doc"]), sample["target"], sample["resps"][0][0]
    if isinstance(reply, str):
        answer = reply
    elif isinstance(reply, Real):  # the perplexity of a whole text
        question, expected, answer = sample["arguments"][0][0], "", "the text"
    elif len(sample["resps"]) == 1 and task.OUTPUT_TYPE != "multiple_choice":
        # All that is known is whether greedy decoding would give the target.
        answer = str(expected) if reply[1] else f'not "{str(expected).strip()}"'
    else:
        question, expected, answer = _choice(task, sample, question)
    listed = " or ".join(str(one).strip() for one in _listed(expected))
    return TaskAnswer(
        number=sample["doc_id"],
        question=shortened(str(question).strip(), _QUESTION_CHARACTERS),
        expected=shortened(listed, _ANSWER_CHARACTERS),
        answer=shortened(answer.strip(), _ANSWER_CHARACTERS),
    )


def _choice(task: Any, sample: dict[str, Any], question: Any) -> tuple[Any, list[Any], str]:
    """The question, the right choices and the model's choice."""
    target, scores = sample["target"], likelihoods(sample)
    if task.OUTPUT_TYPE == "multiple_choice" and task.config.doc_to_choice is not None:
        choices = list(map(str, task.doc_to_choice(sample["doc"])))
    else:
        choices = [str(request[-1]) for request in sample["arguments"]]
    scores = scores[: len(choices)]  # mutual information asks for each choice again
    if "acc_norm" in sample and "acc" not in sample:
        scores = [score / max(len(choice), 1) for score, choice in zip(scores, choices, strict=False)]
    if getattr(task, "multiple_input", 0):  # as in Winogrande, the choices are contexts for one continuation
        start = os.path.commonprefix(choices).rpartition(" ")[0]  # noqa: RUF071 - they are no paths
        question, target = f"{start} _ {str(target).strip()}", question
        choices = [one[len(start) :] for one in choices]
    named = dict(enumerate(choices))
    expected = [named.get(one, one) if isinstance(one, int) else one for one in _listed(target)]
    return question, expected, choices[scores.index(max(scores))]


def _listed(target: Any) -> list[Any]:
    return target if isinstance(target, list) else [target]
