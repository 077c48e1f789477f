"""A model's buffers as they are at one moment, so that what forward passes do to them can be taken back."""

from __future__ import annotations

from torch import nn

from ..trees import is_expanded


class BufferCopy:
    """Owns the copies. A buffer may be changed in place, resized or replaced."""

    def __init__(self, *models: nn.Module) -> None:
        self._kept = [
            (module, name, buffer, None if buffer is None else buffer.detach().clone())
            for model in models
            for module in model.modules()
            for name, buffer in module._buffers.items()
            if buffer is None or not nn.parameter.is_lazy(buffer)
        ]

    def put_back(self) -> None:
        """It writes through `.data`, since a graph that is still to be differentiated may hold a buffer."""
        for module, name, buffer, value in self._kept:
            module._buffers[name] = buffer
            if buffer is None or value is None:
                continue
            if buffer.shape == value.shape and not is_expanded(buffer):
                buffer.data.copy_(value)
            else:
                buffer.data = value.clone()
