"""`engine tokenize`, and a `TokenDataset` that keeps documents apart."""

import json
from pathlib import Path

import datasets
import numpy as np
import pytest
from chat_jobs import tokenizer_for, write
from jobs import cli

from engine import ConfigError
from engine.builder import build_dataset
from engine.config.reader import parse_yaml
from engine.integrations.chat import corpus

TEXTS = ["ferry lake", "Où est le moulin? 🌙", "north\n\nmill", "snow"]


@pytest.fixture(autouse=True)
def tokenizer():
    made = tokenizer_for(None, "</s>", adds_bos=True)
    made.save_pretrained("tokenizer")
    return made


def tokens_in(folder):
    return np.concatenate([np.load(path) for path in sorted(Path(folder).glob("*.npy"))]).tolist()


def test_each_document_is_written_with_its_opening_and_its_end(tokenizer, monkeypatch):
    monkeypatch.setattr(corpus, "FILE_TOKENS", 5)
    monkeypatch.setattr(corpus, "_BATCH_CHARACTERS", 1)
    write([{"text": TEXTS[0]}, {"text": ""}, {"text": TEXTS[1]}], "a.jsonl")
    Path("b.txt").write_bytes(TEXTS[2].replace("\n", "\r\n").encode("utf-8-sig"))
    datasets.Dataset.from_dict({"text": TEXTS[3:]}).to_parquet("c.parquet")
    report = json.loads(cli("tokenize", "a.jsonl", "*.txt", "c.parquet", "out", "--tokenizer", "tokenizer", "--json"))
    expected = [token for text in TEXTS for token in [*tokenizer(text)["input_ids"], 2]]
    assert tokens_in("out") == expected and len(report.pop("files")) > 1
    assert report == {"documents": 4, "tokens": len(expected), "dtype": "uint16", "eos": 2}


def test_the_line_that_it_prints_is_a_dataset():
    write([{"content": "lake </s> mill " * 500}], "a.jsonl")
    printed = cli("tokenize", "a.jsonl", "my [tokens]", "--tokenizer", "tokenizer", "--field", "content")
    assert build_dataset(parse_yaml(printed.splitlines()[-1].strip(), "line")["train"])[0]["position_ids"][-1] == 1023
    assert tokens_in("my [tokens]").count(2) == 1


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (
            '{"text": "a"}\n{"content": "b"}',
            "a.jsonl, line 2: the row has no text under `text`. It has content. --field",
        ),
        ('{"text": "a"}\n{"text": ', "a.jsonl, line 2: this is not JSON"),
        ('{"text": " "}', "a.jsonl has no text"),
        (json.dumps({"text": "a" * 101}), "a.jsonl, line 1: a document can have 100 characters at most"),
    ],
)
def test_a_bad_file_leaves_nothing(content, message, monkeypatch):
    monkeypatch.setattr(corpus, "LONGEST_DOCUMENT", 100)
    Path("a.jsonl").write_text(content)
    with pytest.raises(ConfigError, match=message):
        corpus.tokenize(["a.jsonl"], Path("out"), "tokenizer", "text")
    assert sorted(path.name for path in Path().iterdir()) == ["a.jsonl", "tokenizer"]


def test_an_output_that_exists_is_left_alone():
    write([{"text": "a"}], "a.jsonl"), write([{"text": "b"}], "b.jsonl")
    with pytest.raises(ConfigError, match=r"b\.jsonl, is the output, and exists"):
        cli("tokenize", "a.jsonl", "b.jsonl", "--tokenizer", "tokenizer")


@pytest.mark.parametrize(
    ("shift", "labels"),
    [(False, [[5, 6, 0, -100], [8, 0, -100, -100]]), (True, [[6, 0, -100, 8], [0, -100, -100, 4]])],
)
def test_with_eos_positions_start_again_and_no_document_predicts_the_next(shift, labels):
    np.save("tokens.npy", np.array([5, 6, 0, 7, 8, 0, 0, 9, 4]))
    windows = list(build_dataset({"type": "TokenDataset", "files": "*.npy", "length": 4, "eos": 0, "shift": shift}))
    assert [each["input_ids"].tolist() for each in windows] == [[5, 6, 0, 7], [8, 0, 0, 9]]
    assert [each["position_ids"].tolist() for each in windows] == [[0, 1, 2, 0], [0, 1, 0, 0]]
    assert [each["labels"].tolist() for each in windows] == labels
