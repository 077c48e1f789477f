"""The formats and the files that `Chat` reads, and what it refuses."""

import bz2
import gzip
import json
import lzma
import random
from pathlib import Path

import datasets
import numpy as np
import pyarrow
import pytest
import torch
from chat_jobs import (
    all_marked,
    assistant,
    chat_of,
    chats,
    marked,
    real_templates,
    tokenizer_for,
    user,
    write,
)
from jobs import assert_same

from engine import ConfigError
from engine.builder import build_dataset
from engine.integrations.chat.packing import pack

ROWS = [
    {"messages": [user("Où? 2020-01-01"), assistant("2021-02-03")]},
    {"messages": [user("a\u2028b"), assistant("🌙")]},
]
ROWS += chats(3)
GOOD = json.dumps(ROWS[2])


def samples(chat):
    return [chat[index] for index in range(len(chat))]


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [{"role": "system", "content": "Brief"}, user("Add\n\n1 2"), assistant("3")], "prompt": "other"},
        {"system": "Brief", "messages": [user([{"type": "text", "text": "Add\n\n1 2"}]), assistant("3")]},
        {"system": "Brief", "conversations": [{"from": "human", "value": "Add\n\n1 2"}, {"from": "gpt", "value": "3"}]},
        {"system": "Brief", "prompt": "Add\n\n1 2", "completion": "3"},
        {"prompt": [{"role": "system", "content": "Brief"}, user("Add\n\n1 2")], "completion": [assistant("3")]},
        {"system": "Brief", "instruction": "Add", "input": "1 2", "output": "3", "text": "other"},
        {"system": "Brief", "instruction": "Add\n\n1 2", "input": "", "output": "3", "messages": None},
        {"system": "Brief", "instruction": "Add", "context": "1 2", "response": "3"},
    ],
)
def test_each_format_gives_the_same_conversation(row):
    assert all_marked([row]) == [
        "<|im_start|>system\nBrief<|im_end|>\n<|im_start|>user\nAdd\n\n1 2<|im_end|>\n"
        "<|im_start|>assistant\n«3<|im_end|>»"
    ]


def test_answers_in_a_prompt_are_not_scored_and_those_of_alpacas_history_are():
    prompt = {"prompt": [user("a"), assistant("b"), user("c")], "completion": "d"}
    alpaca = {"history": [["a", "b"]], "instruction": "c", "output": "d"}
    assert [row.count("«") for row in all_marked([prompt, alpaca])] == [1, 2]


@pytest.mark.parametrize("adds_bos", [False, True])
def test_text_is_scored_whole_and_without_a_template_a_completion_follows_its_prompt(adds_bos):
    rows = [{"text": "ferry lake"}, {"prompt": "north", "completion": " mill"}]
    expected = ["<s>«ferry lake</s>»", "<s>north« mill</s>»"] if adds_bos else ["ferry« lake</s>»", "north« mill</s>»"]
    assert all_marked(rows, tokenizer_for(None, "</s>", adds_bos=adds_bos)) == expected
    with pytest.raises(ConfigError, match=r"line 1: the tokenizer of .* has no chat template\. Set `tokenizer`"):
        chat_of(ROWS, tokenizer_for(None))


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "Where?", "chosen": "north", "rejected": "mill"},
        {"prompt": [user("Where?")], "chosen": [assistant("north")], "rejected": [assistant("mill")]},
        {"prompt": "Where?", "chosen": "north", "rejected": [user("Where?"), assistant("mill")]},
        {"prompt": [user("Where?")], "chosen": [user("Where?"), assistant("north")], "rejected": "mill"},
        {
            "conversations": [{"from": "human", "value": "Where?"}],
            **{key: {"from": "gpt", "value": text} for key, text in (("chosen", "north"), ("rejected", "mill"))},
        },
        {
            "prompt": "x",
            **{key: [user("Where?"), assistant(text)] for key, text in (("chosen", "north"), ("rejected", "mill"))},
        },
    ],
)
def test_a_pair_is_two_rows_with_one_prompt(row):
    chat = chat_of([row], pairs=True)
    start = "<|im_start|>user\nWhere?<|im_end|>\n<|im_start|>assistant\n"
    assert {key: marked(side, chat.tokenizer) for key, side in chat[0].items()} == {
        "chosen": f"{start}«north<|im_end|>»",
        "rejected": f"{start}«mill<|im_end|>»",
    }


def test_a_prompt_that_the_sides_lack_comes_before_them():
    sides = {"chosen": [user("a"), assistant("b")], "rejected": [user("a"), assistant("c")]}
    chat = chat_of([{"prompt": [{"role": "system", "content": "Brief"}], **sides}], pairs=True)
    assert all(marked(side, chat.tokenizer).startswith("<|im_start|>system\nBrief") for side in chat[0].values())


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"chosen": [user("a"), assistant("b")], "rejected": [user("c"), assistant("b")]}, "not in message 1"),
        ({"chosen": "Human: a Assistant: b", "rejected": "Human: a Assistant: c"}, "whole lists of messages"),
    ],
)
def test_sides_that_answer_no_common_question_are_refused(row, message):
    with pytest.raises(ConfigError, match=f"line 1: .*{message}"):
        chat_of([row], pairs=True)


def test_a_pair_with_one_long_side_is_skipped_whole():
    rows = [
        {"prompt": "a", "chosen": "lake", "rejected": "mill " * 40},
        {"prompt": "a", "chosen": "b", "rejected": "c"},
    ]
    chat = chat_of(rows, pairs=True, length=20, too_long="skip")
    assert [marked(side, chat.tokenizer)[-13:-11] for sample in samples(chat) for side in sample.values()] == [
        "«b",
        "«c",
    ]


LINES = "".join(f"{json.dumps(row, ensure_ascii=False)}\n" for row in ROWS)
SAVED = {
    "bom.jsonl": LINES.encode("utf-8-sig"),
    "crlf.jsonl": LINES.replace("\n", "\r\n").encode(),
    "blank lines.jsonl": f"\n \n{LINES}".replace("}\n", "}\n\n\t\n").encode(),
    "no last newline.json": LINES.rstrip().encode(),
    "joined.jsonl": b"".join(f"{line}\n".encode("utf-8-sig") for line in LINES.split("\n")),
    "powershell.jsonl": LINES.replace("\n", "\r\n").encode("utf-16"),
    "array.json": json.dumps(ROWS).encode(),
    "pretty [array].json": f"\n{json.dumps(ROWS, indent=2, ensure_ascii=False)}\n".replace("\n", "\r\n").encode(
        "utf-8-sig"
    ),
    "packed.jsonl.gz": gzip.compress(LINES.encode()),
    "packed.jsonl.bz2": bz2.compress(LINES.encode()),
    "packed.jsonl.xz": lzma.compress(LINES.encode()),
    "packed.jsonl.zst": pyarrow.compress(LINES.encode(), "zstd", asbytes=True),
}


@pytest.mark.parametrize("name", [*SAVED, "table.parquet"])
def test_a_file_as_people_save_it_gives_the_same_rows(name):
    if name in SAVED:
        Path(name).write_bytes(SAVED[name])
    else:
        datasets.Dataset.from_list(ROWS).to_parquet(name)
    chat, plain = chat_of(name, pack=True, length=80), chat_of(ROWS, pack=True, length=80)
    assert_same(samples(chat), samples(plain))
    assert list(chat.checksums().values()) == list(plain.checksums().values())


def test_the_keys_that_parquet_fills_in_do_not_reach_the_template():
    def calling(**arguments):
        return {
            "messages": [user("a"), assistant("", tool_calls=[{"function": {"name": "f", "arguments": arguments}}])]
        }

    rows, tokenizer = [calling(x=1), calling(y="z"), ROWS[2]], tokenizer_for(real_templates()["llama3_1"], "<|eot_id|>")
    datasets.Dataset.from_list(rows).to_parquet("table.parquet")
    assert all_marked("table.parquet", tokenizer) == all_marked(rows, tokenizer)


def test_several_files_come_in_order_and_each_once():
    write(ROWS[:2], "b.jsonl"), write(ROWS[2:], "a.jsonl")
    chat = build_dataset({"type": "Chat", "files": ["b.jsonl", "*.jsonl"], "tokenizer": tokenizer_for()})
    assert_same(samples(chat), samples(chat_of(ROWS)))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (GOOD[:-5], "this is not JSON"),
        ("[" * 100_000, "a number is too long, or the nesting too deep"),
        ('"text"', "a row must be a JSON object, found text"),
        ('{"question": "a"}', "a row needs `messages`.* This one has question"),
        ('{"prompt": "a", "chosen": "b", "rejected": "c"}', ".*set `pairs: true`"),
        ('{"messages": "a"}', "`messages` must be a list of messages"),
        (GOOD.replace('"assistant"', '"asistant"'), "the role 'asistant' is unknown. Did you mean 'assistant'"),
        (GOOD.replace('"role"', '"speaker"'), "a message needs a `role`"),
        (GOOD.replace('"content"', '"text"'), "a message of the user has no `content`"),
        (json.dumps({"messages": [user(3), assistant("a")]}), "`content` must be text, found a number"),
        (
            json.dumps({"messages": [user([{"type": "image"}]), assistant("a")]}),
            "a message has a part that is not text",
        ),
        (json.dumps({"messages": [user("a")]}), "there is nothing to score"),
        (json.dumps({"messages": [user("a"), assistant(" ")]}), "there is nothing to score"),
        ('{"messages": []}', "there is nothing to score"),
        ('{"text": ""}', "there is nothing to score"),
        ('{"text": "half a moon \\ud83c"}', "after 'half a moon ' comes a character that is not Unicode"),
        ('{"text": "caf\udce9"}', "after 'caf' comes a character that is not Unicode. Save the file as UTF-8"),
    ],
    ids=lambda value: value[-24:].encode("ascii", "ignore").decode(),
)
def test_a_bad_row_is_refused_with_its_file_and_line(line, message):
    Path("my chats.jsonl").write_bytes(f"{GOOD}\n\n{line}\n{GOOD}\n".encode(errors="surrogateescape"))
    with pytest.raises(ConfigError, match=rf"my chats\.jsonl, line 3: {message}"):
        chat_of("my chats.jsonl")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b"", "a.jsonl is empty: line 1"),
        ("a.jsonl", b"\xef\xbb\xbf\r\n\r\n", "a.jsonl is empty"),
        ("a.json", b" [ ] ", "a.json is empty"),
        ("a.json", f"[\n{GOOD},\n{{}}\n]".encode(), r"a.json, line 3 \(item 2\): a row needs"),
        ("a.json", f"[\n{GOOD}\n{GOOD}]".encode(), "a.json, line 3: this is not JSON"),
        ("a.json", f"[\n{GOOD},\n{GOOD}".encode(), "a.json, line 3: this is not JSON"),
        ("a.json", f"[{GOOD}]\n[{GOOD}]".encode(), r"a.json, line 2: this is not JSON \(Extra data"),
        ("a.csv", b"prompt,completion\na,b\n", "a.csv, line 1: this is not JSON"),
        ("a.parquet", GOOD.encode(), "can't read .*a.parquet as Parquet"),
        ("a.jsonl.gz", gzip.compress(LINES.encode())[:-20], "can't read .*a.jsonl.gz"),
        ("a.jsonl.xz", GOOD.encode(), "can't read .*a.jsonl.xz"),
        ("a.jsonl.zst", SAVED["packed.jsonl.zst"][:-20], "can't read .*a.jsonl.zst"),
        ("a.zip", b"PK", "a.zip is an archive"),
        ("a.jsonl", None, "no file matches a.jsonl"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused(name, content, message):
    if content is not None:
        Path(name).write_bytes(content)
    with pytest.raises(ConfigError, match=message):
        chat_of(name)


def test_a_bad_row_of_a_table_is_refused_with_its_number():
    datasets.Dataset.from_list([*ROWS, {"messages": [user("a")]}]).to_parquet("a.parquet")
    with pytest.raises(ConfigError, match=r"a\.parquet, row 6: there is nothing to score"):
        chat_of("a.parquet")


SHORT = {"messages": [user("lake"), assistant("mill")]}
LONG = [SHORT, {"messages": [user("lake"), assistant("mill" + " snow" * 30)]}, SHORT]
LONG += [{"messages": [user("lake" + " snow" * 40), assistant("mill")]}]


def test_conversations_that_are_too_long_are_counted():
    message = r"2 of 4 conversations have more tokens than `length`, 16. The longest has 51, "
    message += "and the first is .*line 2.*`too_long`"
    with pytest.raises(ConfigError, match=message):
        chat_of(LONG, length=16)
    with pytest.raises(ConfigError, match="With `too_long: skip` nothing is left"):
        chat_of(LONG, length=4, too_long="skip")


def test_they_can_be_skipped_or_truncated():
    skipping, cutting = (chat_of(LONG, length=16, too_long=way) for way in ("skip", "truncate"))
    assert_same(samples(skipping), samples(chat_of([SHORT, SHORT])))
    assert skipping.describe().endswith("By `too_long`, 2 skipped.")
    assert marked(cutting[1], cutting.tokenizer).endswith("«mill" + " snow" * 6 + "»")
    assert len(cutting) == 3 and cutting.describe().endswith("1 truncated and 1 skipped.")


def test_packed_rows_have_each_conversation_once_and_whole():
    def documents(sample):
        starts = (sample["position_ids"] == 0).nonzero()[1:, 0]
        parts = (sample[key].tensor_split(starts) for key in ("input_ids", "labels", "position_ids"))
        for ids, labels, positions in zip(*parts, strict=True):
            assert torch.equal(positions, torch.arange(len(ids)))
            yield ids.tolist(), labels.tolist()

    rows = chats(300)
    packed = samples(chat_of(rows, pack=True, length=128))
    alone = [(each["input_ids"].tolist(), each["labels"].tolist()) for each in samples(chat_of(rows))]
    assert sorted(each for sample in packed for each in documents(sample)) == sorted(alone)
    assert max(len(each["labels"]) for each in packed) == 128
    assert len(packed) == -(-sum(len(ids) for ids, _ in alone) // 128)


@pytest.mark.parametrize(
    ("draw", "room"),
    [
        (lambda dice: dice.randint(30, 60), 256),
        (lambda dice: dice.randint(0, 512), 512),
        (lambda dice: min(int(dice.lognormvariate(5.5, 0.8)) + 1, 2048), 2048),
        (lambda dice: 2 * dice.randint(100, 900), 4097),
    ],
    ids=["short", "uniform", "long tail", "even"],
)
def test_rows_are_98_percent_full(draw, room):
    dice = random.Random(room)
    lengths = np.array([draw(dice) for _ in range(5000)], np.int32)
    rows = [row for block in pack(lengths, room) for row in block]
    assert sorted(np.concatenate(rows)) == list(np.flatnonzero(lengths))
    assert max(lengths[row].sum() for row in rows) <= room
    assert lengths.sum() >= 0.98 * room * len(rows)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"length": 1}, "2 or more"),
        ({"pack": True, "pairs": True}, "can't go with `pack`"),
        ({"too_long": "drop"}, "too_long: expected 'error', 'skip' or 'truncate'"),
        ({"tokenizer": None}, "set `tokenizer`"),
        ({"tokenizer": "./nowhere"}, "can't load the tokenizer of ./nowhere"),
        ({"template": "nowhere.jinja"}, "can't read the file of the `template`"),
        ({"template": "/dev/null"}, "the file of the `template`, /dev/null, is empty"),
        ({"chat_template_kwargs": {"enable_thinkng": False}}, "has no variable 'enable_thinkng'"),
        ({"files": []}, "`files` is empty"),
    ],
)
def test_a_bad_argument_is_refused(arguments, message):
    with pytest.raises(ConfigError, match=message):
        build_dataset({"type": "Chat", "files": write(ROWS), "tokenizer": tokenizer_for(), **arguments})
