"""Turns what users hold as an image into pixels, and pixels into a PNG file."""

from __future__ import annotations

import io
import math
from typing import Any

import numpy as np
import PIL.Image
import torch
from numpy.typing import NDArray

from ..errors import ConfigError

# Height by width by 3 (RGB) or 4 (RGBA).
Pixels = NDArray[np.uint8]

_CHANNELS = (1, 3, 4)


def as_pixels(image: Any) -> Pixels:
    """The pixels of a tensor, an array, a PIL image or a matplotlib figure. A batch becomes a grid.

    Bytes are taken as they are, and numbers from 0 to 1 as shares of white. A wider range is narrowed to that.

    Raises:
        ConfigError: It is none of those, or its shape is no image's.
    """
    if hasattr(image, "savefig"):
        file = io.BytesIO()
        image.savefig(file, format="png")
        image = PIL.Image.open(file)
    if hasattr(image, "getbands"):
        image = image.convert("RGBA" if "A" in image.getbands() else "RGB")
    if isinstance(image, torch.Tensor):
        image = (image.detach() if image.dtype is torch.uint8 else image.detach().float()).cpu()
    elif not hasattr(image, "__array_interface__"):
        raise ConfigError(f"An image is a tensor, an array, a PIL image or a figure, found {type(image).__name__}.")
    batch = _as_batch(np.asarray(image), channels_first=isinstance(image, torch.Tensor))
    pixels = _tiled(batch if batch.dtype == np.uint8 else _as_bytes(batch.astype(np.float64)))
    return pixels.repeat(3, axis=2) if pixels.shape[2] == 1 else pixels


def as_png(pixels: Pixels) -> bytes:
    """The content of a PNG file."""
    file = io.BytesIO()
    PIL.Image.fromarray(pixels).save(file, format="png")
    return file.getvalue()


def _as_batch(array: NDArray[Any], *, channels_first: bool) -> NDArray[Any]:
    """A view of shape (images, height, width, channels). `channels_first` decides where a shape could mean both."""
    batch = array[None, :, :, None] if array.ndim == 2 else array[None] if array.ndim == 3 else array
    if batch.ndim == 4 and batch.size:
        may_be_first, may_be_last = batch.shape[1] in _CHANNELS, batch.shape[3] in _CHANNELS
        if may_be_first and array.ndim > 2 and (channels_first or not may_be_last):
            return batch.transpose(0, 2, 3, 1)
        if may_be_last:
            return batch
    raise ConfigError(
        "An image has a height and a width, and may have 1, 3 or 4 channels before or after them, and a batch in "
        f"front of all three. Found the shape {array.shape}."
    )


def _as_bytes(batch: NDArray[np.float64]) -> Pixels:
    """Map the range from 0 to 1, widened to hold all finite values, onto 0 to 255. NaN is black."""
    finite = batch[np.isfinite(batch)]
    low, high = finite.min(initial=0), finite.max(initial=1)
    batch = (batch - low) / (high - low)
    return np.asarray(np.rint(np.nan_to_num(batch).clip(0, 1) * 255), np.uint8)


def _tiled(batch: Pixels) -> Pixels:
    """Lay the images out in rows, as nearly in a square as they go. Spare cells are filled with zeros."""
    count, height, width, channels = batch.shape
    columns = math.ceil(math.sqrt(count))
    rows = math.ceil(count / columns)
    grid = np.zeros((rows * columns, height, width, channels), np.uint8)
    grid[:count] = batch
    return grid.reshape(rows, columns, height, width, channels).swapaxes(1, 2).reshape(rows * height, -1, channels)
