"""`Chat` tokenizes once, and never takes the tokens of something else."""

import os
import pickle
import signal
from pathlib import Path

import datasets
import pytest
from chat_jobs import CHATML, all_marked, chat_of, chats, tokenizer_for, write
from jobs import assert_same
from processes import Fork, call

from engine import ConfigError
from engine.integrations.chat import tables


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    return tmp_path / "cache/trainer-engine"


@pytest.fixture
def tokenized(monkeypatch):
    """Gets an item for each time that files are tokenized."""
    calls, original = [], tables.token_batches
    monkeypatch.setattr(tables, "token_batches", lambda *a, **k: calls.append(a) or original(*a, **k))
    return calls


def test_the_same_content_is_tokenized_once_whatever_its_name_and_its_rows(tokenized):
    first = all_marked(chats())
    assert all_marked(write(chats(), "moved.jsonl")) == first
    assert len(chat_of(chats(), pack=True, length=99)) < len(first)
    assert len(tokenized) == 1


def test_another_file_of_the_same_name_size_and_time_is_tokenized_anew():
    before = all_marked(chats())
    status = os.stat("chats.jsonl")
    Path("chats.jsonl").write_text(Path("chats.jsonl").read_text().replace("lake", "mill"))
    os.utime("chats.jsonl", ns=(status.st_atime_ns, status.st_mtime_ns))
    assert all_marked("chats.jsonl") == [row.replace("lake", "mill") for row in before] != before


def test_so_is_it_for_another_template_vocabulary_or_end_token():
    rows = [*chats(), {"text": "lake"}]
    before = all_marked(rows)
    assert all_marked(rows, tokenizer_for("Hello " + CHATML))[0] == "Hello " + before[0]
    assert (
        chat_of(rows, tokenizer_for(more=["<new>"]))[0]["input_ids"].tolist() != chat_of(rows)[0]["input_ids"].tolist()
    )
    tokenizer = tokenizer_for()
    tokenizer.eos_token = "<s>"
    assert all_marked(rows, tokenizer)[-1] == "lake«<s>»"


def test_a_tokenizer_that_is_set_to_cut_and_pad_does_neither():
    tokenizer = tokenizer_for()
    tokenizer(["lake"], truncation=True, max_length=4, padding="max_length")
    assert all_marked(chats(), tokenizer) == all_marked(chats())


def test_a_file_that_changes_while_it_is_read_leaves_no_cache(cache, monkeypatch):
    original = tables.token_batches

    def meanwhile(*arguments, **options):
        write(chats(seed=1))
        return original(*arguments, **options)

    monkeypatch.setattr(tables, "token_batches", meanwhile)
    with pytest.raises(ConfigError, match="has changed while it was read"):
        chat_of(chats())
    assert not list(cache.glob("*.arrow"))


def prepare(folder, killed_in_batch=None):
    """Returns the rows, and how many batches this process has tokenized."""
    datasets.config.HF_DATASETS_CACHE = folder
    tables._BATCH_CHARACTERS = 500
    original, batches = tables._tokenized, []

    def counting(*arguments):
        batches.append(None)
        if len(batches) == killed_in_batch:
            os.kill(os.getpid(), signal.SIGKILL)
        return original(*arguments)

    tables._tokenized = counting
    return all_marked("chats.jsonl"), len(batches)


@pytest.mark.long
def test_a_kill_while_it_is_written_leaves_none(cache):
    write(chats(400))
    with Fork((prepare, (cache.parent, 60), None)) as fork:
        assert fork.wait() == -signal.SIGKILL
    [draft] = cache.glob(".*.draft")
    assert draft.stat().st_size and not list(cache.glob("*.arrow"))
    rows, batches = call(prepare, cache.parent)
    assert batches > 60 and len(rows) == 400 and not draft.exists()


def test_of_several_ranks_one_tokenizes(ranks, cache):
    write(chats(400))
    results = ranks(3, prepare, cache.parent)
    assert sorted(batches > 0 for _, batches in results) == [False, False, True]
    assert results[0][0] == results[1][0] == results[2][0]


def test_a_damaged_cache_is_named(cache):
    chat_of(chats())
    file = max(cache.glob("*.arrow"), key=os.path.getsize)
    file.write_bytes(file.read_bytes()[:2000])
    with pytest.raises(ConfigError, match=f"the cache .*{file.name} is damaged.*Delete it"):
        chat_of(chats())


def test_a_cache_that_cannot_be_written_names_the_variable(cache):
    cache.parent.write_text("a file")
    with pytest.raises(ConfigError, match=r"Can't write tokens to .*HF_DATASETS_CACHE"):
        chat_of(chats())


def test_a_spawned_worker_gets_the_path_and_not_the_tokens():
    few, many = chat_of(chats(2)), chat_of(chats(2000))
    assert len(pickle.dumps(many)) < len(pickle.dumps(few)) + 100
    assert_same(pickle.loads(pickle.dumps(many))[-1], many[1999])
