"""`TokenDataset`, on files as NumPy, nanoGPT and llm.c write them."""

import gzip
import lzma
import os
import pickle
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import torch
from jobs import notes_of

from engine import ConfigError, EngineError, EpochBasedTrainer
from engine.builder import build_dataset


def tokens(files, length=4, **arguments):
    return build_dataset({"type": "TokenDataset", "files": files, "length": length, **arguments})


def windows(dataset, key="input_ids"):
    return [sample[key].tolist() for sample in dataset]


def with_header(path, numbers, count=None):
    header = np.zeros(256, np.int32)
    header[:3] = 20240520, 1, len(numbers) if count is None else count
    Path(path).write_bytes(header.tobytes() + np.array(numbers, np.uint16).tobytes())


def test_windows_come_from_each_file_in_the_order_of_the_names():
    np.arange(60000, 60009, dtype=np.uint16).tofile("b.bin")
    np.arange(3, dtype=np.uint16).tofile("c.bin")
    with_header("e.bin", range(20, 24))
    np.save("a.npy", np.arange(8, dtype=np.uint16).reshape(2, 4))
    dataset = tokens(["*.npy", "*.bin"], dtype="uint16")
    expected = [list(range(first, first + 4)) for first in (0, 4, 60000, 60004, 20)]
    assert windows(dataset) == windows(dataset, "labels") == expected
    assert dataset[-1]["input_ids"].dtype is torch.int64

    shifted = tokens(["*.npy", "*.bin"], dtype="uint16", shift=True)
    assert windows(shifted) == [expected[at] for at in (0, 2, 3)]
    assert windows(shifted, "labels") == [[token + 1 for token in window] for window in windows(shifted)]


def test_masking_the_labels_leaves_the_inputs_and_the_file():
    np.save("data [1].npy", np.arange(4))
    (sample := (dataset := tokens("data [1].npy"))[0])["labels"].fill_(-100)
    assert sample["input_ids"].tolist() == [0, 1, 2, 3]
    sample["input_ids"].zero_()
    assert windows(dataset) == [[0, 1, 2, 3]]


def test_a_huge_file_is_never_read_whole_or_pickled(tmp_path, monkeypatch):
    with open("huge.bin", "wb") as file:
        file.seek(2 * 10**10 - 2)
        file.write(b"\7\0")
    dataset = tokens("huge.bin", 1, dtype="uint16")
    assert (len(dataset), dataset[-1]["labels"].item(), len(packed := pickle.dumps(dataset)) < 2000) == (
        10**10,
        7,
        True,
    )
    monkeypatch.chdir(tmp_path.parent)
    assert pickle.loads(packed)[10**10 - 1]["labels"].item() == 7


def test_many_files_are_not_all_open_at_once():
    import psutil

    for number in range(400):
        np.full(4, number, np.uint32).tofile(f"{number:03d}.bin")
    before, dataset = psutil.Process().num_fds(), tokens("*.bin", dtype="uint32")
    assert [window[0] for window in windows(dataset)] == list(range(400))
    assert psutil.Process().num_fds() - before <= 128


def cut_array():
    np.save("x.npy", np.arange(100))
    Path("x.npy").write_bytes(Path("x.npy").read_bytes()[:-8])


@pytest.mark.parametrize(
    ("write", "arguments", "message"),
    [
        (
            lambda: Path("x.bin").write_bytes(bytes(11)),
            {"dtype": "uint16"},
            r"x\.bin has 11 bytes, which is not a whole",
        ),
        (lambda: Path("x.bin").write_bytes(bytes(12)), {}, r"x\.bin does not say what type"),
        (lambda: Path("x.bin").write_bytes(bytes(12)), {"dtype": "float16"}, "type of whole numbers"),
        (lambda: Path("x.bin").write_bytes(bytes(12)), {"dtype": "uint17"}, "type of whole numbers"),
        (lambda: Path("x.bin").write_bytes(bytes(6)), {"dtype": "uint16"}, "4 tokens of a window: at most 3"),
        (lambda: with_header("x.bin", range(8), count=9), {}, "is not 9 uint16 tokens"),
        (lambda: np.save("x.npy", np.arange(8)), {"dtype": "uint16"}, "says that its tokens are int64"),
        (lambda: np.save("x.npy", np.zeros(8)), {}, "must hold whole numbers"),
        (lambda: np.save("x.npy", np.zeros((4, 4), int).T), {}, "in C order"),
        (lambda: np.save("x.npy", np.array([[1], None], object)), {}, r"can't read .*x\.npy"),
        (cut_array, {}, r"can't read .*x\.npy"),
        (lambda: None, {}, r"no file matches x\.\*"),
        (lambda: np.save("x.npy", np.arange(8)), {"length": 0}, "length is the tokens of a window"),
    ],
)
def test_a_file_that_does_not_fit_is_refused_by_name(write, arguments, message):
    write()
    with pytest.raises(ConfigError, match=message):
        tokens("x.*", **arguments)


IDS = np.arange(64, dtype=np.uint16)


def write_tar(path):
    with tarfile.open(path, "w") as archive:
        archive.add("a.bin")


def write_npz(path):
    with path.open("wb") as file:
        np.savez(file, IDS)


OTHER_FILES = {
    "is empty": lambda path: path.touch(),
    "is empty. Write": lambda path: with_header(path, []),
    "is a link to .*gone, which is missing": lambda path: path.symlink_to("gone"),
    "is not a regular file": os.mkfifo,
    "is a zip archive, as from numpy": write_npz,
    "is a zip archive": lambda path: torch.save(torch.arange(64), path),
    "is a pickle": lambda path: torch.save(torch.arange(64), path, _use_new_zipfile_serialization=False),
    "is a pickle,": lambda path: path.write_bytes(pickle.dumps({"vocab_size": 65})),
    "is compressed": lambda path: path.write_bytes(gzip.compress(IDS.tobytes())),
    "is compressed,": lambda path: path.write_bytes(lzma.compress(IDS.tobytes())),
    "is a tar archive": write_tar,
    "has tokens that are wider than uint16": lambda path: np.arange(0, 200_000, 999, dtype=np.uint32).tofile(path),
    "has tokens that are wider": lambda path: np.arange(64, dtype=np.int64).tofile(path),
    "is a pointer of Git LFS": lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\nsize 128\n"),
    "is an index of Megatron's": lambda path: path.write_bytes(b"MMIDIDX\0\0" + bytes(55)),
    "is a safetensors file": lambda path: safetensors.numpy.save_file({"ids": IDS}, path),
    "is text": lambda path: path.write_text('{"tokenizer": "gpt2", "é": 12}\n', encoding="utf-8"),
}


@pytest.mark.parametrize("message", OTHER_FILES)
def test_a_file_of_another_kind_among_the_matches_is_refused_by_name(message):
    IDS.tofile("a.bin")
    OTHER_FILES[message](Path("b.bin"))
    with pytest.raises(ConfigError, match=rf"b\.bin {message}"):
        tokens("*.bin", dtype="uint16")


def test_text_is_taken_as_tokens_of_one_byte():
    Path("book.txt").write_text("To be, or not to be, that is the question")
    assert windows(tokens("book.txt", dtype="uint8"))[0] == list(b"To b")


def test_a_file_that_several_patterns_match_is_read_once():
    Path("data").mkdir()
    Path("alias").symlink_to("data")
    np.save("data/a.npy", np.arange(4))
    np.save("data/b.npy", np.arange(4, 8))
    assert windows(tokens(["data/b.npy", "data/*.npy", "./alias/*", "**/a.npy"])) == [[4, 5, 6, 7], [0, 1, 2, 3]]


def test_a_file_that_changes_while_it_is_in_use_is_named():
    many = np.arange(2**17).astype(np.uint16)
    many.tofile("a.bin")
    dataset = tokens("a.bin", dtype="uint16")
    np.concatenate([many, IDS]).tofile("a.bin")
    assert dataset[1]["input_ids"].tolist() == [4, 5, 6, 7]

    many[::-1].tofile("a.bin")
    with pytest.raises(EngineError, match=r"a\.bin was written anew"):
        dataset[1]
    many[:8].tofile("a.bin")
    for index in (0, -1):
        with pytest.raises(EngineError, match=r"a\.bin was cut short"):
            dataset[index]


class Bigrams(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table = torch.nn.Embedding(64, 64)

    def forward(self, input_ids, labels):
        return {"loss": torch.nn.functional.cross_entropy(self.table(input_ids).flatten(0, 1), labels.flatten())}


def trainer_on(folder, max_iters, workers=0):
    files = {"type": "TokenDataset", "files": f"{folder}/*.bin", "length": 4, "dtype": "int16"}
    data = {"type": "Mixture", "sources": {"web": {"weight": 1, "dataset": files}}}
    train = {"max_iters": max_iters, "optimizer": {"type": "SGD", "lr": 0.1}}
    train["dataloader"] = {"batch_size_per_gpu": 8, "workers_per_gpu": workers}
    config = {"dataset": {"train": data, "val": files}, "train": train}
    return EpochBasedTrainer(Bigrams(), cfg=config, work_dir="run", device="cpu")


@pytest.fixture
def two_files():
    Path("data").mkdir()
    IDS.tofile("data/a.bin")
    IDS.tofile("data/b.bin")


@pytest.mark.usefixtures("two_files")
def test_a_resume_names_a_file_that_was_written_anew_and_not_one_that_was_copied(caplog):
    trainer_on("data", max_iters=1).train()
    shutil.copytree("data", "copy", copy_function=shutil.copy)
    trainer_on("copy", max_iters=2).train(resume=True)
    assert "token file" not in caplog.text

    IDS[::-1].tofile("copy/b.bin")
    trainer_on("copy", max_iters=3).train(resume=True)
    assert "the token file b.bin" in caplog.text
    assert "a.bin" not in caplog.text


@pytest.mark.usefixtures("two_files")
@pytest.mark.parametrize(("call", "workers", "stray"), [("train", 0, 64), ("train", 1, 64), ("evaluate", 0, -3)])
def test_the_error_of_an_id_beyond_the_vocabulary_names_the_file(call, workers, stray, caplog):
    np.where(IDS == 9, stray, IDS.astype(np.int16)).tofile("data/b.bin")
    with pytest.raises(IndexError) as caught:
        getattr(trainer_on("data", max_iters=4, workers=workers), call)()
    assert f"is {stray}, in {os.path.abspath('data/b.bin')}" in notes_of(caught.value, caplog)
