"""A quantized `torch.nn.Linear`."""

from typing import Self

import torch
from torch import Tensor

from .._specs import Folder
from ._checks import check_input
from ._layer import Device, Layer, Tune
from ._operators import is_watched
from ._weights import Array, Weights, device_of, quantize, to_numpy


class Linear(Layer):
    """`scale * (x @ weight.T) + bias`, from `uint8` blocks of `[out_features, bytes]`, which it copies.

    It lies on `device`, or else where the blocks do. `specs` and `tune` are the command's flags.
    """

    def __init__(
        self,
        blocks: Array,
        format: str,
        bias: Array | None = None,
        *,
        scale: float = 1.0,
        device: Device | None = None,
        specs: Folder | None = None,
        tune: Tune = "quick",
    ) -> None:
        weights = Weights("blocks", blocks, 2, format, [scale], specs)
        own_bias = None if bias is None else torch.from_numpy(to_numpy("bias", bias, floats=True).copy())
        if own_bias is not None and own_bias.shape != (weights.n,):
            raise ValueError(f"bias must have the shape [{weights.n}], not {list(own_bias.shape)}")
        super().__init__({"": weights}, own_bias, device_of(blocks) if device is None else device, tune)
        self.in_features, self.out_features, self.format = weights.k, weights.n, weights.format

    @classmethod
    def from_float(
        cls,
        weight: Array,
        format: str,
        bias: Array | None = None,
        *,
        device: Device | None = None,
        specs: Folder | None = None,
        tune: Tune = "quick",
    ) -> Self:
        """Quantizes a `weight` of `[out_features, in_features]`."""
        blocks, (scale,) = quantize("weight", weight, 2, format, specs)
        device = device_of(weight) if device is None else device
        return cls(blocks, format, bias, scale=scale, device=device, specs=specs, tune=tune)

    def forward(self, input: Tensor) -> Tensor:
        """From `[..., in_features]` to `[..., out_features]`, of the same dtype."""
        check_input(input, self.in_features, self._device)
        if not is_watched(input):
            return self._kernels.linear(input)
        out: Tensor = torch.ops.kgen.linear(input, self._memory, self.out_features)
        return out

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, format={self.format}, bias={self._bias is not None}"
