"""Which tokens of a conversation are the assistant's, under templates that differ as public ones do."""

import pytest
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from chat_models import ASK, CHATML, chat_tokenizer, turns
from qbench import QbenchError
from qbench.data.conversations import TextRecord
from qbench.workloads.text.chat import Chat

# Each wraps what the assistant writes in transformers' generation markers, which qbench does not read.
G, END = "{% generation %}", "{% endgeneration %}"
EACH, REPLY = "{% for m in messages %}", "{% if m.role == 'assistant' %}"
TEMPLATES = {
    "headers": f"{EACH}<|start|>{{{{ m.role }}}}\n{REPLY}{G}{{{{ m.content | trim }}}}<|stop|>{END}"
    f"{{% else %}}{{{{ m.content }}}}<|stop|>{{% endif %}}{{{{ '\\n' }}}}{{% endfor %}}{ASK}",
    "brackets": f"<s>{EACH}{REPLY}{G} {{{{ m.content }}}} </s>{END}{{% else %}}[INST] {{{{ m.content }}}} [/INST]"
    "{% endif %}{% endfor %}",
    "an end of text after the last turn": f"{EACH}<|start|>{{{{ m.role }}}}:{REPLY}{G}{{{{ m.content }}}}<|stop|>{END}"
    "{% else %}{{ m.content }}<|stop|>{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant:{% else %}</s>{% endif %}",
    "reasoning in the last turn alone": f"{EACH}<|start|>{{{{ m.role }}}}\n{REPLY}{G}"
    "{% if loop.last %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    f"{{{{ m.content }}}}<|stop|>{END}{{% else %}}{{{{ m.content }}}}<|stop|>{{% endif %}}{{% endfor %}}{ASK}",
    "the system turn moves to the last question": "{% for m in messages if m.role != 'system' %}"
    f"{REPLY}{G}{{{{ m.content }}}}</s>{END}{{% else %}}<|start|>"
    "{% if loop.revindex <= 2 %}{{ messages[0].content }}{% endif %}{{ m.content }}<|stop|>{% endif %}{% endfor %}",
    "no closing token": f"{EACH}<|start|>{{{{ m.role }}}}\n{REPLY}{G}{{{{ m.content }}}}{END}"
    f"{{% else %}}{{{{ m.content }}}}{{% endif %}}{{% endfor %}}{ASK}",
}
WORDS = st.lists(st.sampled_from(["the", "name", "assistant", "é", "a\nb", "stop|>"]), min_size=1, max_size=4).map(
    " ".join
)


def written(tokenizer, messages, tools=None, **arguments):
    """The text of each run of scored tokens."""
    ids, indices = Chat(tokenizer, arguments).encode(TextRecord(messages, tools=tools))
    runs = []
    for index in indices:
        runs += [] if index - 1 in indices else [[]]
        runs[-1].append(ids[index])
    return [tokenizer.decode(run) for run in runs]


@pytest.mark.parametrize("name", TEMPLATES)
def test_the_mask_is_the_one_that_generation_markers_give(name):
    marked = chat_tokenizer(TEMPLATES[name])
    unmarked = chat_tokenizer(TEMPLATES[name].replace(G, "").replace(END, ""))

    @settings(max_examples=15, derandomize=True, deadline=None)
    @given(st.lists(st.tuples(WORDS, WORDS), min_size=1, max_size=3))
    def check(exchanges):
        messages = turns(*(one for pair in exchanges for one in pair), system="Be brief.")
        messages[-1]["reasoning_content"] = "let me see"
        theirs = marked.apply_chat_template(messages, return_dict=True, return_assistant_tokens_mask=True)
        expected = [index for index, is_written in enumerate(theirs["assistant_masks"]) if is_written]
        assert Chat(unmarked).encode(TextRecord(messages)) == (theirs["input_ids"], expected)

    check()


CALL = {"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}
WITH_TOOLS = [
    *turns("Sum it"),
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "content": "2"},
    {"role": "assistant", "content": "It is 2."},
]


@pytest.mark.parametrize(
    ("template", "closing"),
    [
        (CHATML, "<|stop|>"),
        (CHATML.replace("<|stop|>", "{{ '<|call|>' if m.tool_calls else '<|stop|>' }}"), "<|call|>"),
        (
            CHATML.replace(
                "<|start|>{",
                "{{ raise_exception('no call') if m.role == 'tool' and not loop.previtem.tool_calls }}<|start|>{",
            ),
            "<|stop|>",
        ),
    ],
)
def test_a_tool_call_is_scored_and_its_result_is_not(template, closing):
    assert written(chat_tokenizer(template), WITH_TOOLS) == [f'add({{"a": 1}}){closing}', "It is 2.<|stop|>"]


def test_a_result_that_is_written_by_its_call_is_not_scored():
    template = CHATML.replace(
        "{{ m.content }}", "{{ m.content }}{{ ' to a call' if m.role == 'tool' and loop.previtem.tool_calls }}"
    )
    assert written(chat_tokenizer(template), WITH_TOOLS) == ['add({"a": 1})<|stop|>', "It is 2.<|stop|>"]


def test_a_template_that_drops_tool_calls_is_noticed():
    chat = Chat(chat_tokenizer(CHATML.replace("m.tool_calls", "[]")))
    chat.encode(TextRecord(WITH_TOOLS))
    assert chat.dropped_calls


def test_an_end_of_text_that_closes_every_turn_is_scored():
    assert written(chat_tokenizer(CHATML.replace("<|stop|>", "<|stop|></s>")), turns("a", "b")) == ["b<|stop|></s>"]


def test_what_the_template_asks_with_is_not_scored():
    template = TEMPLATES["reasoning in the last turn alone"].replace(G, "").replace(END, "")
    tokenizer = chat_tokenizer(
        template + "{% if add_generation_prompt and enable_thinking is false %}<think></think>{% endif %}"
    )
    assert written(tokenizer, turns("a", "b")) == ["<think></think>b<|stop|>"]
    assert written(tokenizer, turns("a", "b"), enable_thinking=False) == ["b<|stop|>"]


def test_a_refused_system_turn_joins_the_first_question():
    chat = Chat(tokenizer := chat_tokenizer("{{ raise_exception('no') if messages[0].role == 'system' }}" + CHATML))
    ids, _ = chat.encode(TextRecord(turns("Why?", "So.", system="Be brief.")))
    assert (chat.joined_system, "user\nBe brief.\n\nWhy?<|stop|>" in tokenizer.decode(ids)) == (True, True)


def test_without_a_template_a_pair_is_one_text_and_a_conversation_is_refused():
    chat = Chat(tokenizer := chat_tokenizer(None, bos="added"))
    ids, indices = chat.encode(TextRecord(turns("The name", " is bound"), is_pair=True))
    assert (tokenizer.decode(ids), tokenizer.decode(ids[indices[0] :])) == ("<s>The name is bound", " is bound")
    with pytest.raises(QbenchError, match="the model has no chat template"):
        chat.encode(TextRecord(turns("a", "b")))


@pytest.mark.hub
@pytest.mark.parametrize(
    ("name", "closing"),
    [
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "<|im_end|>"),
        ("ibm-granite/granite-3.1-1b-a400m-instruct", "<|end_of_text|>"),
    ],
)
def test_published_templates(name, closing):
    messages = turns("What is 2 + 2?", "It is 4.", "And in French?", "C'est quatre.", system="Be brief.")
    assert written(transformers.AutoTokenizer.from_pretrained(name), messages) == [
        f"It is 4.{closing}",
        f"C'est quatre.{closing}",
    ]
