"""lm-eval tasks of every output type, over a small made-up data set."""

import json
import random

from qbench.data.python_docs import evaluation_text

WORDS = sorted({word for word in evaluation_text()[:20_000].split() if word.isalpha()})
COMMON = "dataset_path: {path}\ntest_split: test\nfewshot_split: train\ndoc_to_text: '{{{{question}}}}'\n"
CHOICE = """output_type: multiple_choice
doc_to_choice: choices
doc_to_target: label
metric_list:
  - {metric: acc, aggregation: mean, higher_is_better: true}
  - {metric: acc_norm, aggregation: mean, higher_is_better: true}
"""
TASKS = {
    "pick": CHOICE,
    "pick_again": CHOICE + "description: 'Choose. '\n",
    "write": """output_type: generate_until
doc_to_target: question
generation_kwargs: {until: ["."], max_gen_toks: 4}
filter_list: [{name: first-word, filter: [{function: regex, regex_pattern: '(\\w+)'}, {function: take_first}]}]
metric_list: [{metric: exact_match, aggregation: mean, higher_is_better: true}]
""",
    "guess": "output_type: loglikelihood\ndoc_to_target: '{{choices[0]}}'\nmetric_list: [{metric: perplexity}]\n",
    "roll": """output_type: loglikelihood_rolling
num_fewshot: 0
doc_to_target: question
metric_list: [{metric: byte_perplexity}, {metric: bits_per_byte}]
""",
}
CHAT_TEMPLATE = (
    "<s>{% for turn in messages %}{{ turn.role }}: {{ turn.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
GROUP = "group: both\ntask: [pick, pick_again]\naggregate_metric_list: [{metric: acc, weight_by_size: true}]\n"


def write_data(folder, seed=0):
    rng = random.Random(seed)
    folder.mkdir(parents=True, exist_ok=True)
    for split in ("train", "test"):
        rows = [
            {"question": " ".join(rng.sample(WORDS, 4)), "choices": rng.sample(WORDS, 3), "label": rng.randrange(3)}
            for _ in range(24)
        ]
        (folder / f"{split}.jsonl").write_text("\n".join(map(json.dumps, rows)))


def write_tasks(folder, dataset):
    folder.mkdir()
    for name, body in TASKS.items():
        (folder / f"{name}.yaml").write_text(f"task: {name}\n{COMMON.format(path=dataset)}{body}")
    (folder / "both.yaml").write_text(GROUP)


def tasks_section(*names, extra=""):
    return f'[tasks]\nnames = {list(names)}\ninclude_path = "tasks"\n{extra}'
