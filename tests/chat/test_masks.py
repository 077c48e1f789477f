"""Which tokens `Chat` scores, under the real templates of several families of models."""

import datetime
import re

import pytest
from chat_jobs import (
    CHATML,
    TAGGED,
    all_marked,
    assistant,
    chat_of,
    real_templates,
    tokenizer_for,
    user,
)
from sweeping import CannotBuild, sweep

from engine import ConfigError

SYSTEM = {"role": "system", "content": "Be brief."}
TURNS = [SYSTEM, user("Where?"), assistant("North."), user("When?"), assistant("At dusk, été 🌙")]
CALL = {"type": "function", "id": "abcdefghi", "function": {"name": "weather", "arguments": {"place": "lake"}}}
SCHEMA = {"type": "object", "properties": {"place": {"type": "string", "description": "Where"}}}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Looks outside", "parameters": SCHEMA}}]
RESULT = {"role": "tool", "tool_call_id": "abcdefghi", "name": "weather", "content": "Snowing"}
WITH_TOOL = [user("Cold?"), assistant("", tool_calls=[CALL]), RESULT, assistant("Very.")]
ENDS = {"llama3": "<|eot_id|>", "gemma": "<eos>", "mistral": "</s>", "phi3": "<|endoftext|>", "gptoss": "<|return|>"}
ENDS |= {"deepseek": "<\uff5cend\u2581of\u2581sentence\uff5c>", "cohere": "<|END_OF_TURN_TOKEN|>", "tinyllama": "</s>"}
ENDS |= {"glm": "<|endoftext|>"}


def family(name):
    eos = next((token for start, token in ENDS.items() if name.startswith(start)), "<|im_end|>")
    return tokenizer_for(real_templates()[name], eos)


def scored_in(rows):
    return [re.findall("«(.*?)»", row, re.DOTALL) for row in rows]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("smollm2", [["North.<|im_end|>", "At dusk, été 🌙<|im_end|>"]]),
        ("qwen2_5", [["North.<|im_end|>", "At dusk, été 🌙<|im_end|>"]]),
        ("llama3_1", [["North.<|eot_id|>", "At dusk, été 🌙<|eot_id|>"]]),
        ("gemma3", [["North.<end_of_turn>", "At dusk, été 🌙<end_of_turn>"]]),
        ("phi3", [["North.<|end|>", "At dusk, été 🌙<|end|>"]]),
        ("tinyllama", [["North.</s>", "At dusk, été 🌙</s>"]]),
        # It moves the system prompt to the last question, so no later prompt begins with an earlier turn.
        ("mistral_7b_v0_3", [[" North.</s>"], [" At dusk, été 🌙</s>"]]),
        ("qwen3", [[f"<think>\n\n</think>\n\n{text}<|im_end|>"] for text in ("North.", "At dusk, été 🌙")]),
    ],
)
def test_the_answers_and_their_end_tokens_are_scored(name, expected):
    tokenizer = family(name)
    chat = chat_of([{"messages": TURNS}], tokenizer)
    rows = all_marked([{"messages": TURNS}], tokenizer)
    assert scored_in(rows) == expected
    assert all("Be brief." in row for row in rows)
    # Each answer is tokenized by itself here, as it would be generated.
    wanted = [token for row in expected for text in row for token in tokenizer.encode(text, add_special_tokens=False)]
    labels = [label for index in range(len(chat)) for label in chat[index]["labels"].tolist() if label != -100]
    assert labels == wanted


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("qwen2_5", '<tool_call>\n{"name": "weather", "arguments": {"place": "lake"}}\n</tool_call><|im_end|>'),
        ("llama3_1", '{"name": "weather", "parameters": {"place": "lake"}}<|eot_id|>'),
        (
            "mistral_7b_v0_3",
            '[TOOL_CALLS] [{"name": "weather", "arguments": {"place": "lake"}, "id": "abcdefghi"}]</s>',
        ),
    ],
)
def test_a_tool_call_is_scored_and_its_result_is_not(name, call):
    rows = all_marked([{"messages": WITH_TOOL, "tools": TOOLS}], family(name))
    first, last = (text for row in scored_in(rows) for text in row)
    assert (first, last.lstrip()[:5]) == (call, "Very.")
    assert "Snowing" in rows[-1] and all("Looks outside" in row for row in rows)


def test_openais_and_sharegpts_tool_calls_are_those_of_transformers():
    as_text = {**CALL, "function": {"name": "weather", "arguments": '{"place": "lake"}'}}
    openai = [WITH_TOOL[0], {"role": "assistant", "content": None, "tool_calls": [as_text]}, *WITH_TOOL[2:]]
    values = ["Cold?", '{"name": "weather", "arguments": {"place": "lake"}}', "Snowing", "Very."]
    roles = ["human", "function_call", "observation", "gpt"]
    sharegpt = [{"from": role, "value": value} for role, value in zip(roles, values, strict=True)]
    older = [WITH_TOOL[0], {"role": "assistant", "function_call": as_text["function"]}, RESULT | {"role": "function"}]
    rows = [{"messages": WITH_TOOL}, {"messages": openai}, {"conversations": sharegpt}]
    rows = [row | {"tools": TOOLS} for row in rows]
    rows.append({"messages": [*older, WITH_TOOL[3]], "functions": [TOOLS[0]["function"]]})
    assert len(set(all_marked(rows, family("qwen2_5")))) == 1


def test_reasoning_that_later_prompts_drop_is_trained_in_the_context_that_it_had():
    turns = [user("Where?"), assistant("<think>\nmill\n</think>\n\nNorth.")]
    turns += [user("When?"), assistant("Dusk.", reasoning_content="wind")]
    start = "<|im_start|>user\nWhere?<|im_end|>\n<|im_start|>assistant\n"
    assert all_marked([{"messages": turns}], family("qwen3")) == [
        f"{start}«<think>\nmill\n</think>\n\nNorth.<|im_end|>»",
        f"{start}North.<|im_end|>\n<|im_start|>user\nWhen?<|im_end|>\n<|im_start|>assistant\n"
        "«<think>\nwind\n</think>\n\nDusk.<|im_end|>»",
    ]


def test_a_row_can_give_the_template_variables():
    row = {"messages": TURNS[1:3], "chat_template_kwargs": {"enable_thinking": False}}
    assert all_marked([row], family("qwen3"))[0].endswith("assistant\n<think>\n\n</think>\n\n«North.<|im_end|>»")


def test_so_can_the_dataset_and_the_cache_knows_it():
    rows, tokenizer = [{"messages": TURNS[1:3]}], family("nemotron_3_nano")
    [row] = all_marked(rows, tokenizer, chat_template_kwargs={"enable_thinking": False})
    assert row.endswith("assistant\n<think></think>«North.<|im_end|>»")
    with pytest.raises(
        ConfigError, match=r"has '.*<think>\\n', where this answer has '.*<think></think>.*enable_thinking"
    ):
        chat_of(rows, tokenizer)


def test_an_empty_thought_that_only_the_prompt_has_comes_before_each_answer():
    rows = all_marked([{"messages": TURNS}], family("gemma4_v10"))
    assert [row.rpartition("<|turn>model\n")[2] for row in rows] == [
        f"<|channel>thought\n<channel|>«{text}<turn|>»" for text in ("North.", "At dusk, été 🌙")
    ]


@pytest.mark.parametrize("name", ["qwen2_5", "llama3", "gemma3", "smollm2", "tinyllama"])
def test_generation_tags_give_the_mask_of_transformers(name):
    tokenizer = family(f"{name}_training")
    theirs = tokenizer.apply_chat_template(TURNS, return_dict=True, return_assistant_tokens_mask=True)
    wanted = [
        token if kept else -100 for token, kept in zip(theirs["input_ids"], theirs["assistant_masks"], strict=True)
    ]
    [labels] = [sample["labels"].tolist() for sample in chat_of([{"messages": TURNS}], tokenizer)]
    assert labels + [-100] * (len(wanted) - len(labels)) == wanted


@pytest.mark.parametrize(
    "template",
    [
        TAGGED,
        TAGGED.replace("m.content + '<|im_end|>' }}{% endgeneration %}", "m.content }}{% endgeneration %}<|im_end|>"),
        "{% macro all() %}" + TAGGED + "{% endmacro %}{{ all() }}",
    ],
    ids=["around the end token", "without it", "inside a macro"],
)
def test_tags_or_none_the_same_is_scored(template):
    rows = [{"messages": TURNS}]
    assert all_marked(rows, tokenizer_for(template)) == all_marked(rows, tokenizer_for(CHATML))


def test_tags_can_leave_out_a_part_of_an_answer():
    template = TAGGED.replace("{% generation %}{{ m.content +", "{{ m.content[:4] }}{% generation %}{{ m.content[4:] +")
    assert scored_in(all_marked([{"prompt": "a", "completion": "lake mill"}], tokenizer_for(template))) == [
        [" mill<|im_end|>"]
    ]


def test_an_answer_that_repeats_the_question_or_a_header_is_found_by_its_place():
    turns = [user("ferry"), assistant("ferry"), user("<|im_start|>assistant\nlake"), assistant("lake")]
    assert all_marked([{"messages": turns}]) == [
        "<|im_start|>user\nferry<|im_end|>\n<|im_start|>assistant\n«ferry<|im_end|>»\n"
        "<|im_start|>user\n<|im_start|>assistant\nlake<|im_end|>\n<|im_start|>assistant\n«lake<|im_end|>»"
    ]


def test_a_template_without_an_end_token_gets_the_tokenizers():
    template = "{% for m in messages %}### {{ m.role }}:\n{{ m.content }}\n\n{% endfor %}"
    template += "{% if add_generation_prompt %}### assistant:\n{% endif %}"
    assert all_marked([{"messages": TURNS[1:3]}], tokenizer_for(template, "</s>")) == [
        "### user:\nWhere?\n\n### assistant:\n«North.</s>»"
    ]


def test_a_template_that_writes_bos_does_not_get_a_second():
    assert (
        all_marked([{"messages": TURNS}], tokenizer_for("{{ bos_token }}" + CHATML, adds_bos=True))[0].count("<s>") == 1
    )


def test_the_tokens_do_not_depend_on_the_day():
    [row] = all_marked([{"messages": TURNS}], family("llama3_2"))
    assert "Today Date: 01 Jan 2025" in row
    assert datetime.date.today() != datetime.date(2025, 1, 1)


@pytest.mark.parametrize("mark", [{"weight": 0}, {"train": False}])
def test_a_turn_of_weight_0_and_a_greeting_are_context_alone(mark):
    turns = [
        assistant("Hello."),
        user("Where?"),
        assistant("South.", **mark),
        user("No."),
        assistant("North."),
        user("Bye"),
    ]
    [row] = all_marked([{"messages": turns}])
    assert scored_in([row]) == [["North.<|im_end|>"]] and "Hello." in row and "South." in row


@pytest.mark.parametrize(
    ("name", "row", "message"),
    [
        ("deepseek_r1_distill", {"messages": TURNS}, "the assistant's tokens can't be told.*generation"),
        ("smollm2", {"messages": WITH_TOOL}, "leaves out the assistant's tool calls"),
        ("smollm2", {"messages": TURNS, "tools": TOOLS}, "leaves out `tools`"),
        ("smollm2", {"messages": TURNS, "documents": [{"text": "mill"}]}, "leaves out `documents`"),
        ("smollm2", {"messages": [TURNS[1], assistant("a", reasoning_content="mill")]}, "`reasoning_content`"),
        ("qwen2_5", {"messages": [TURNS[1], assistant("a", thinking="mill")]}, "leaves out the assistant's `thinking`"),
        ("gptoss", {"messages": [TURNS[1], assistant("", tool_calls=[CALL, CALL])]}, "tool calls, or some"),
        ("smollm3", {"messages": [*TURNS[:3], SYSTEM, *TURNS[3:]]}, "the message of the role `system`"),
        ("phi3", {"messages": [TURNS[1], RESULT, TURNS[2]]}, "leaves out the message of the role `tool`"),
        ("gemma", {"messages": TURNS}, "the chat template fails on this conversation: System role not supported"),
    ],
)
def test_what_a_template_cannot_say_is_refused(name, row, message):
    with pytest.raises(ConfigError, match=rf"chats\.jsonl, line 1: .*{message}"):
        chat_of([row], family(name))


def test_a_template_file_mends_that(tmp_path):
    (tmp_path / "mine.jinja").write_text(TAGGED.replace("<|im_end|>", "</s>"))
    tokenizer = tokenizer_for("{{ raise_exception('no') }}", "</s>")
    assert scored_in(all_marked([{"messages": TURNS[:3]}], tokenizer, template="mine.jinja")) == [["North.</s>"]]
    assert "raise_exception" in tokenizer.chat_template


@pytest.mark.long
@pytest.mark.parametrize("turns", [TURNS, WITH_TOOL], ids=["turns", "tools"])
def test_under_any_real_template_each_answer_is_scored_once_after_its_own_prompt(request, turns):
    variables = {"tools": TOOLS} if turns is WITH_TOOL else {}
    answers = [index for index, each in enumerate(turns) if each["role"] == "assistant"]
    dates = re.compile(r"\d+ \w+ 20\d\d|20\d\d-\d\d-\d\d|\w+ \d+, 20\d\d")

    def check(name, folder):
        tokenizer = family(name)
        try:
            prompts = [
                tokenizer.apply_chat_template(turns[:index], tokenize=False, add_generation_prompt=True, **variables)
                for index in answers
            ]
        except Exception as error:
            raise CannotBuild(error) from None
        rows = all_marked([{"messages": turns, **variables}], tokenizer, length=9999)
        scored = "".join(text for row in scored_in(rows) for text in row)
        for each in turns:
            assert scored.count(each["content"] or "lake") == (each["role"] == "assistant"), scored
        assert all(row.rstrip("»\n").endswith(tuple(tokenizer.added_tokens_encoder)) for row in rows), rows
        if "endgeneration" not in tokenizer.chat_template:
            contexts = [re.sub("[«»]", "", row[: mark.start()]) for row in rows for mark in re.finditer("«", row)]
            assert sorted(dates.sub("", each).strip() for each in contexts) == sorted(
                dates.sub("", each).strip() for each in prompts
            )

    names = list(real_templates())
    outcomes = sweep(request, "templates", names, check, sample=len(names))
    assert len(outcomes["held"]) > len(outcomes["refused"])
