"""A layer's weights in host memory, which are its state on any device."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .. import _native, _specs

Array = Tensor | NDArray[Any]


def _check_type(what: str, array: Array, *, floats: bool) -> None:
    if not isinstance(array, Tensor | np.ndarray):
        raise TypeError(f"{what} must be a tensor or a numpy array, not {type(array).__name__}")
    if isinstance(array, Tensor):
        fits = array.is_floating_point() if floats else array.dtype == torch.uint8
    else:
        fits = array.dtype.kind == "f" if floats else array.dtype == np.uint8
    if not fits:
        hint = "" if floats else "; from_float takes float weights"
        raise TypeError(f"{what} must hold {'floats' if floats else 'uint8'}, not {array.dtype}{hint}")


def to_numpy(what: str, array: Array, *, floats: bool) -> NDArray[Any]:
    """Contiguous, as `float32` or `uint8`."""
    _check_type(what, array, floats=floats)
    if isinstance(array, Tensor):
        if array.is_meta:
            raise ValueError(f"{what} is on the meta device, and so has no values; load the weights first")
        array = array.detach().cpu().to(torch.float32 if floats else torch.uint8).numpy()
    return np.require(array, np.float32 if floats else np.uint8, ["C", "A"])


def device_of(array: Array) -> torch.device:
    return array.device if isinstance(array, Tensor) else torch.device("cpu")


def _check_rank(what: str, array: Array, rank: int, last: str) -> None:
    if array.ndim != rank:
        expected = f"[{'experts, ' * (rank - 2)}outputs, {last}]"
        raise ValueError(f"{what} must have the shape {expected}, not {list(array.shape)}")


def quantize(
    what: str, weights: Array, rank: int, format: str, specs: _specs.Folder | None
) -> tuple[NDArray[np.uint8], list[float]]:
    """The blocks, and the factor by which each matrix was brought into the format's range."""
    found = _specs.load(specs).format(format)
    _check_type(what, weights, floats=True)
    _check_rank(what, weights, rank, "inputs")
    if 0 in weights.shape:
        raise ValueError(f"{what} is empty: its shape is {list(weights.shape)}")
    n, k = weights.shape[-2:]
    blocks = np.empty((*weights.shape[:-1], _specs.row_bytes(found, k)), np.uint8)
    scales: list[float] = []
    # One at a time, since a stack of experts may not fit in memory as float32.
    for index, out in enumerate(blocks.reshape(-1, n, blocks.shape[-1])):
        matrix = weights[index] if rank == 3 else weights
        try:
            scales.append(found.encode(to_numpy(what, matrix, floats=True), (n, k), True, out))
        except ValueError as error:
            error.add_note(f"This was in {what}{f'[{index}]' if rank == 3 else ''}.")
            raise
    return blocks, scales


class Weights:
    """One matrix of `rank` 2, or a stack of experts of rank 3. It never changes."""

    def __init__(
        self,
        what: str,
        blocks: Array,
        rank: int,
        format: str,
        scales: Array | Sequence[float] | None,
        specs: _specs.Folder | None,
    ) -> None:
        self.what, self.specs = what, _specs.load(specs)
        self.folder = None if specs is None else Path(specs).absolute()
        found, data = self.specs.format(format), to_numpy(what, blocks, floats=False)
        _check_rank(what, data, rank, "bytes")
        self.format, self.shape = found.name, data.shape
        self.count, self.n = data.shape[0] if rank == 3 else 1, data.shape[-2]
        self.k = _specs.row_values(found, data.shape[-1])
        factors = np.ones(self.count) if scales is None else scales
        if not isinstance(factors, Tensor):
            factors = np.asarray(factors, np.float32)
        self.scales: list[float] = to_numpy(f"the scales of {what}", factors, floats=True).ravel().tolist()
        self.stack = _native.Stack(found, (self.count, self.n, self.k), data, self.scales)

    def blocks(self) -> NDArray[np.uint8]:
        blocks = np.empty(self.shape, np.uint8)
        self.stack.copy_blocks(blocks)
        return blocks

    def replaced(self, blocks: Array, scales: Array) -> "Weights":
        return Weights(self.what, blocks, len(self.shape), self.format, scales, self.folder)

    def __reduce__(self) -> tuple[Any, ...]:
        return Weights, (self.what, self.blocks(), len(self.shape), self.format, self.scales, self.folder)

    def __deepcopy__(self, _memo: object) -> "Weights":
        return self
