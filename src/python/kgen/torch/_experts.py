"""A quantized mixture of experts."""

from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor

from .._specs import Folder
from ._checks import check_input, check_routes
from ._layer import Device, Layer, Tune
from ._operators import is_watched
from ._weights import Array, Weights, device_of, quantize

NAMES = ("gate", "up", "down")


def _three(format: str | Sequence[str]) -> Sequence[str]:
    if isinstance(format, str):
        return [format] * 3
    if len(format) != 3:
        raise ValueError(f"format must be one name, or one each for gate, up and down, not {len(format)} names")
    return format


class Experts(Layer):
    """For each token, the sum over its experts of `share * down @ (silu(gate @ x) * (up @ x))`.

    `gate`, `up` and `down` are `uint8` blocks of `[experts, outputs, bytes]`, with one `format` or one
    each. `scales` of `[3, experts]` multiply the matrices' results. The rest is as for `Linear`.
    """

    def __init__(
        self,
        gate: Array,
        up: Array,
        down: Array,
        format: str | Sequence[str],
        *,
        scales: Array | Sequence[Sequence[float]] | None = None,
        device: Device | None = None,
        specs: Folder | None = None,
        tune: Tune = "quick",
    ) -> None:
        if scales is not None and len(scales) != 3:
            raise ValueError(f"scales must have a row each for gate, up and down, not {len(scales)} rows")
        weights = [
            Weights(name, blocks, 3, own, None if scales is None else scales[index], specs)
            for index, (name, blocks, own) in enumerate(zip(NAMES, (gate, up, down), _three(format)))
        ]
        count, n, k = weights[0].count, weights[0].n, weights[0].k
        for it, expected in zip(weights[1:], ([count, n, k], [count, k, n])):
            if [it.count, it.n, it.k] != expected:
                raise ValueError(
                    f"gate holds weights of {[count, n, k]}, so {it.what} must hold {expected}, "
                    f"not {[it.count, it.n, it.k]}"
                )
        device = device_of(gate) if device is None else device
        super().__init__({f"{it.what}_": it for it in weights}, None, device, tune)
        self.num_experts, self.hidden_size, self.intermediate_size = count, k, n
        self.formats = tuple(it.format for it in weights)

    @classmethod
    def from_float(
        cls,
        gate: Array,
        up: Array,
        down: Array,
        format: str | Sequence[str],
        *,
        device: Device | None = None,
        specs: Folder | None = None,
        tune: Tune = "quick",
    ) -> Self:
        """Quantizes weights of `[experts, outputs, inputs]`."""
        parts = [quantize(name, it, 3, own, specs) for name, it, own in zip(NAMES, (gate, up, down), _three(format))]
        device = device_of(gate) if device is None else device
        (gate, up, down), scales = zip(*parts)
        return cls(gate, up, down, format, scales=scales, device=device, specs=specs, tune=tune)

    def forward(self, x: Tensor, ids: Tensor, shares: Tensor) -> Tensor:
        """`x` and the result are `[..., hidden_size]`. `ids` and `shares`, the routing weights, are `[..., used]`."""
        check_input(x, self.hidden_size, self._device)
        check_routes(x, ids, shares, self.num_experts)
        if not (is_watched(x) or is_watched(ids) or is_watched(shares)):
            return self._kernels.experts(x, ids, shares)
        out: Tensor = torch.ops.kgen.experts(x, self._memory, self.hidden_size, ids, shares)
        return out

    def check_ids(self) -> None:
        """Waits for the card, and raises IndexError if a call since the last check had an id out of range.

        A call on a card cannot know that without waiting. One on the CPU raises the error itself.
        """
        if self._kernels.take_id_fault():
            raise IndexError(f"a call had an id outside 0 to {self.num_experts - 1}, so its token's result is wrong")

    def extra_repr(self) -> str:
        sizes = f"hidden_size={self.hidden_size}, intermediate_size={self.intermediate_size}"
        return f"num_experts={self.num_experts}, {sizes}, formats={'+'.join(self.formats)}"
