"""The layers as PyTorch's operators, which is how its compiler and its tracers see them."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

from ._checks import check_input, check_routes
from ._kernels import Kernels


# These check again, since a traced program calls them without the layer.
def _linear(x: Tensor, memory: Tensor, _width: int) -> Tensor:
    kernels = Kernels.of(memory, 1)
    check_input(x, kernels.weights[0].k, memory.device)
    return kernels.linear(x)


def _experts(x: Tensor, memory: Tensor, _width: int, ids: Tensor, shares: Tensor) -> Tensor:
    kernels = Kernels.of(memory, 3)
    check_input(x, kernels.weights[0].k, memory.device)
    check_routes(x, ids, shares, kernels.weights[0].count)
    return kernels.experts(x, ids, shares)


def _result(x: Tensor, _memory: Tensor, width: int, *_routes: Tensor) -> Tensor:
    return x.new_empty((*x.shape[:-1], width))


def _no_gradient(_context: Any, _gradient: Tensor) -> NoReturn:
    raise RuntimeError("kgen's layers have no gradient; run them under torch.no_grad() or torch.inference_mode()")


def _register(name: str, routes: str, function: Callable[..., Tensor]) -> None:
    torch.library.define(name, f"(Tensor x, Tensor memory, int width{routes}) -> Tensor")
    torch.library.impl(name, ("cpu", "cuda"), function)
    torch.library.register_fake(name, _result)
    torch.library.register_autograd(name, _no_gradient)


_register("kgen::linear", "", _linear)
_register("kgen::experts", ", Tensor ids, Tensor shares", _experts)


def is_watched(x: Tensor) -> bool:
    """Whether anything in PyTorch needs to see a call. If not, it can skip the dispatcher's microseconds."""
    return (
        torch.compiler.is_compiling()
        or (x.requires_grad and torch.is_grad_enabled())
        or type(x) is not Tensor
        or torch._C._len_torch_dispatch_stack() > 0
        or torch._C._is_tracing()
    )
