"""What the layers share: their state, and moving it between devices."""

from collections.abc import Callable
from typing import Any, Literal, Self, get_args

import torch
from torch import Tensor

from ._cpu import CpuKernels
from ._cuda import CudaKernels
from ._kernels import Kernels
from ._weights import Weights

Tune = Literal["off", "quick", "full"]
Device = torch.device | str | int


def check_tune(tune: Tune) -> None:
    if tune not in get_args(Tune):
        raise ValueError(f"tune must be 'off', 'quick' or 'full', not {tune!r}")


def _outline(name: str, value: Tensor) -> str | list[int]:
    """What must be the same for an entry of a state dict to be loaded."""
    return bytes(value.tolist()).decode() if name.endswith("format") else list(value.shape)


class Layer(torch.nn.Module):
    """The blocks stay in host memory, since a device's layout cannot be turned back into them."""

    _memory: Tensor
    _kernels: Kernels

    def __init__(self, weights: dict[str, Weights], bias: Tensor | None, device: Device, tune: Tune) -> None:
        """The keys of `weights` start the names in the state dict."""
        super().__init__()
        check_tune(tune)
        self._weights, self._bias, self._tune = weights, bias, tune
        self._place(torch.device(device))

    def _place(self, device: torch.device) -> None:
        weights = list(self._weights.values())
        if device.type == "cpu":
            self._kernels = CpuKernels(weights, self._bias)
        elif device.type == "cuda" and not torch.cuda.is_available():
            raise RuntimeError("PyTorch finds no CUDA card; install a build of it for CUDA, or use device='cpu'")
        elif device.type == "cuda" and torch.version.hip is None:
            self._kernels = CudaKernels(weights, self._bias, device, self._tune)
        else:
            raise ValueError(f"kgen's layers run on the CPU and on NVIDIA's cards, not on {device}")
        self._device = self._kernels.memory.device
        # As a buffer, torch.compile knows that its address stays, and does not copy it into its graphs.
        self.register_buffer("_memory", self._kernels.memory, persistent=False)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Behind `to`, `cuda`, `half` and their kin, of which only a change of device matters."""
        device = fn(self._memory.new_empty(0)).device
        if device != self._device:
            self._place(device)
        return self

    def _state(self) -> dict[str, Tensor]:
        state = {} if self._bias is None else {"bias": self._bias.clone()}
        for name, weights in self._weights.items():
            state[f"{name}blocks"] = torch.from_numpy(weights.blocks())
            state[f"{name}scales"] = torch.tensor(weights.scales, dtype=torch.float32, device="cpu")
            # Several formats have blocks of one size. Safetensors can hold a name only as bytes.
            state[f"{name}format"] = torch.tensor(list(weights.format.encode()), dtype=torch.uint8, device="cpu")
        return state

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        destination.update({prefix + name: value for name, value in self._state().items()})

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        for hook in self._load_state_dict_pre_hooks.values():
            hook(state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs)
        own = self._state()
        given = {key.removeprefix(prefix): value for key, value in state_dict.items() if key.startswith(prefix)}
        missing_keys += [prefix + name for name in own if name not in given]
        unexpected_keys += [prefix + name for name in given if name not in own]
        misfits = [
            f"{'format' if name.endswith('format') else 'size'} mismatch for {prefix}{name}: the layer has "
            f"{_outline(name, value)}, and the checkpoint {_outline(name, given[name])}"
            for name, value in own.items()
            if name in given and _outline(name, given[name]) != _outline(name, value)
        ]
        error_msgs += misfits
        if misfits or not own.keys() & given.keys():
            return
        state = own | given
        weights = self._weights.items()
        self._weights = {name: it.replaced(state[f"{name}blocks"], state[f"{name}scales"]) for name, it in weights}
        if self._bias is not None:
            self._bias = state["bias"].detach().to("cpu", torch.float32, copy=True)
        self._place(self._device)

    def __getstate__(self) -> dict[str, Any]:
        left_out = ("_kernels", "_compiled_call_impl")
        return {name: value for name, value in self.__dict__.items() if name not in left_out} | {"_buffers": {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._place(self._device)
