"""Each library's way to save and load a state, behind one interface."""

from __future__ import annotations

import os
import shutil
import threading
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from engine import CheckpointManager
from engine.process.threads import give_way, start_thread
from engine.storage.durable_file import DurableFile

from .timing import now
from .workloads import State


class Format:
    """`save` is the part that holds up training. Once `wait` has returned, the files are on the disk."""

    def __init__(self, state: State, folder: Path) -> None:
        self.state, self.folder = state, folder
        self.file = folder / "state"
        folder.mkdir(parents=True, exist_ok=True)

    def save(self) -> None:
        raise NotImplementedError

    def load(self) -> None:
        raise NotImplementedError

    def join(self) -> None:
        """Wait for work in the background."""

    def wait(self) -> None:
        self.join()
        for path in [*self.folder.iterdir(), self.folder]:
            _sync(path)

    def clear(self) -> None:
        """Deleting is slow, and so are other writers while this one's pages are dirty: both stay outside the clock."""
        self.join()
        for path in self.folder.iterdir():
            if path.is_dir() and not path.name.startswith("."):
                shutil.rmtree(path)
            elif not path.name.startswith("."):
                path.unlink()
        _sync(self.folder)

    def close(self) -> None:
        self.join()

    def pause(self) -> float:
        started = now()
        self.save()
        seconds = now() - started
        self.clear()
        return seconds

    def until_durable(self) -> float:
        started = now()
        self.save()
        self.wait()
        seconds = now() - started
        self.clear()
        return seconds

    def _copy_in(self, tensors: dict[str, Tensor]) -> None:
        for name, tensor in self.state.tensors().items():
            tensor.copy_(tensors[name])


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    os.fsync(descriptor)
    os.close(descriptor)


class WriteOnly(Format):
    """As many bytes, written durably on a thread: a save without its pause, its checksums and its manifest."""

    def __init__(self, state: State, folder: Path) -> None:
        super().__init__(state, folder)
        self._bytes = os.urandom(state.nbytes)
        self._thread: threading.Thread | None = None

    def save(self) -> None:
        self._thread = start_thread("write", self._write)

    def _write(self) -> None:
        give_way()
        with DurableFile(self.file) as file:
            file.write(self._bytes)

    def join(self) -> None:
        if self._thread is not None:
            self._thread.join()


class MemoryCopy(Format):
    """Into buffers that exist already, which are pinned for a GPU."""

    def __init__(self, state: State, folder: Path) -> None:
        super().__init__(state, folder)
        self.pairs = [
            (torch.zeros(tensor.shape, pin_memory=tensor.is_cuda), tensor) for tensor in state.tensors().values()
        ]

    def save(self) -> None:
        for buffer, tensor in self.pairs:
            buffer.copy_(tensor, non_blocking=True)


class RawWrite(Format):
    """The tensors' bytes one after another, with no format and no checksum."""

    def __init__(self, state: State, folder: Path) -> None:
        super().__init__(state, folder)
        self._tensors = list(state.tensors().values())
        self._from_gpu = MemoryCopy(state, folder) if self._tensors[0].is_cuda else None

    def save(self) -> None:
        tensors = self._tensors
        if self._from_gpu:
            self._from_gpu.save()
            torch.cuda.synchronize()
            tensors = [buffer for buffer, _ in self._from_gpu.pairs]
        with self.file.open("wb") as file:
            for tensor in tensors:
                file.write(tensor.reshape(-1).numpy().data)


class Ours(Format):
    async_save = True

    def __init__(self, state: State, folder: Path) -> None:
        super().__init__(state, folder)
        self._iteration = 0
        self._manager = CheckpointManager(
            folder, async_save=self.async_save, model=state.model, optimizer=state.optimizer
        )

    def save(self) -> None:
        self._iteration += 1
        self._manager.step(self._iteration)

    def load(self) -> None:
        self._manager.load(self.folder / "latest")

    def join(self) -> None:
        self._manager.wait()

    def wait(self) -> None:
        self.join()

    def close(self) -> None:
        self._manager.close()


class OursInForeground(Ours):
    async_save = False


class OursIntoNewOptimizer(Ours):
    """As at a real start, where the moments have yet to be allocated."""

    def load(self) -> None:
        self.state.optimizer.state.clear()
        super().load()


class TorchSave(Format):
    def save(self) -> None:
        torch.save(self.state.nested(), self.file)

    def load(self) -> None:
        loaded = torch.load(self.file, map_location="cpu", weights_only=True)
        self.state.model.load_state_dict(loaded["model"])
        self.state.optimizer.load_state_dict(loaded["optimizer"])


class TorchMapped(Format):
    """It copies, since `Optimizer.load_state_dict` would keep the map and put off the reading."""

    def save(self) -> None:
        torch.save(self.state.tensors(), self.file)

    def load(self) -> None:
        self._copy_in(torch.load(self.file, map_location="cpu", weights_only=True, mmap=True))


class Safetensors(Format):
    def save(self) -> None:
        from safetensors.torch import save_file

        save_file(self.state.tensors(), self.file)

    def load(self) -> None:
        from safetensors.torch import load_file

        self._copy_in(load_file(self.file))


class LightningAsync(Format):
    """The plugin alone, without the time that Lightning's trainer takes to gather the state."""

    def __init__(self, state: State, folder: Path) -> None:
        from lightning.pytorch.plugins.io import AsyncCheckpointIO, TorchCheckpointIO

        super().__init__(state, folder)
        self._plugin = AsyncCheckpointIO(TorchCheckpointIO())

    def save(self) -> None:
        self._plugin.save_checkpoint(self.state.nested(), self.file)

    def join(self) -> None:
        self._plugin.teardown()


class Dcp(Format):
    def __init__(self, state: State, folder: Path) -> None:
        import torch.distributed.checkpoint
        import torch.distributed.checkpoint.state_dict

        super().__init__(state, folder)
        self._dcp: Any = torch.distributed.checkpoint

    def _gather(self) -> dict[str, Any]:
        model, optimizer = self._dcp.state_dict.get_state_dict(self.state.model, self.state.optimizer)
        return {"model": model, "optimizer": optimizer}

    def save(self) -> None:
        self._dcp.save(self._gather(), checkpoint_id=self.file, no_dist=True)

    def load(self) -> None:
        self._dcp.load(loaded := self._gather(), checkpoint_id=self.file, no_dist=True)
        self._dcp.state_dict.set_state_dict(
            self.state.model,
            self.state.optimizer,
            model_state_dict=loaded["model"],
            optim_state_dict=loaded["optimizer"],
        )


class DcpAsync(Dcp):
    _future: Any = None
    _stager: Any = None

    def save(self) -> None:
        self._future = self._dcp.async_save(
            self._gather(), checkpoint_id=self.file, async_stager=self._stager, no_dist=True
        )

    def join(self) -> None:
        if self._future is not None:
            self._future.result()


class DcpCached(DcpAsync):
    """One stager for all saves, which keeps its buffers. It copies before it returns, so training may go on."""

    def __init__(self, state: State, folder: Path) -> None:
        super().__init__(state, folder)
        on_gpu, staging = next(state.model.parameters()).is_cuda, self._dcp.staging
        options = {"use_pinned_memory": on_gpu, "use_non_blocking_copy": on_gpu}
        self._stager = staging.DefaultStager(
            staging.StagingOptions(**options, use_shared_memory=False, use_async_staging=False)
        )


def build(kinds: dict[str, type[Format]], state: State, folder: Path) -> dict[str, Format]:
    return {name: kind(state, folder / kind.__name__) for name, kind in kinds.items()}
