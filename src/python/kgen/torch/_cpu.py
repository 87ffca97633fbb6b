"""Layers on the CPU's kernels."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .. import _native
from ._kernels import Kernels
from ._weights import Weights


class CpuKernels(Kernels):
    def __init__(self, weights: Sequence[Weights], bias: Tensor | None) -> None:
        super().__init__(weights, torch.zeros(1, dtype=torch.uint8, device="cpu"))
        self._bias = bias
        # Made by the first call, since many layers are only on their way to a card.
        self._tiles: dict[int, _native.Tiles] = {}

    def _multiply(self, index: int, x: Tensor, choices: Tensor) -> Tensor:
        """A row for each of `choices`, in their shape."""
        weights, threads = self.weights[index], torch.get_num_threads()
        out = torch.empty(*choices.shape, weights.n, dtype=torch.float32, device="cpu")
        if out.numel():
            if index not in self._tiles:
                self._tiles[index] = _native.Tiles(weights.stack, threads)
            rows = x.float().contiguous().numpy(force=True)
            self._tiles[index].multiply(rows, choices.reshape(-1).contiguous().numpy(), threads, out.numpy())
        return out

    def linear(self, x: Tensor) -> Tensor:
        out = self._multiply(0, x, x.new_zeros(x.shape[:-1], dtype=torch.int64))
        if self._bias is not None:
            out += self._bias
        return out.to(x.dtype)

    def experts(self, x: Tensor, ids: Tensor, shares: Tensor) -> Tensor:
        choices, count = ids.long(), self.weights[0].count
        wrong = choices[(choices < 0) | (choices >= count)]
        if wrong.numel():
            raise IndexError(f"there is no expert {int(wrong[0])}: the ids go from 0 to {count - 1}")
        hidden = torch.nn.functional.silu(self._multiply(0, x, choices)) * self._multiply(1, x, choices)
        outputs = self._multiply(2, hidden, choices) * shares.float().unsqueeze(-1)
        return outputs.sum(-2).to(x.dtype)

    def take_id_fault(self) -> bool:
        return False
