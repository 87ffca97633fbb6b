"""Quantizing and dequantizing numpy's arrays."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from . import _specs


def quantize(array: ArrayLike, format: str, *, specs: _specs.Folder | None = None) -> NDArray[np.uint8]:
    """Encodes floats of `[..., k]` as `[..., bytes]`: the blocks of each row, as a GGUF holds them.

    `format` is a name such as "Q4_K". `specs` is a folder that adds formats, as `--specs` does.
    """
    found, values = _specs.load(specs).format(format), np.asarray(array)
    if values.dtype.kind != "f":
        raise TypeError(f"quantize takes floats, not {values.dtype}; convert them with astype('float32')")
    if values.ndim == 0:
        raise ValueError("quantize takes rows of weights, not a single number")
    k = values.shape[-1]
    blocks = np.empty((*values.shape[:-1], _specs.row_bytes(found, k)), np.uint8)
    if blocks.size:
        # A value that overflows is refused next, with its place.
        with np.errstate(over="ignore"):
            floats = np.require(values, np.float32, ["C", "A"])
        found.encode(floats, (values.shape[-2] if values.ndim > 1 else 1, k), False, blocks)
    return blocks


def dequantize(blocks: ArrayLike, format: str, *, specs: _specs.Folder | None = None) -> NDArray[np.float32]:
    """Decodes `uint8` blocks of `[..., bytes]` into `[..., k]`. The arguments are those of `quantize`."""
    found, data = _specs.load(specs).format(format), np.asarray(blocks)
    if data.dtype != np.uint8:
        raise TypeError(f"dequantize takes blocks as uint8, not {data.dtype}; pass view('uint8') of them")
    if data.ndim == 0:
        raise ValueError("dequantize takes rows of blocks, not a single byte")
    values = np.empty((*data.shape[:-1], _specs.row_values(found, data.shape[-1])), np.float32)
    if values.size:
        found.decode(np.ascontiguousarray(data), values)
    return values
