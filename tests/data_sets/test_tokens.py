"""`TokenDataset`, on files as NumPy, nanoGPT and llm.c write them."""

import pickle
from pathlib import Path

import numpy as np
import pytest
import torch

from engine import ConfigError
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
    Path("d.bin").touch()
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


def test_a_huge_file_is_mapped_and_never_pickled(tmp_path, monkeypatch):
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
