"""Layers on a CUDA card. All their memory is PyTorch's, and their calls go on its current stream.

The calls use the functions of `torch._C` that PyTorch's own compiled code does. The public ones that
wrap them would take longer than a launch.
"""

import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .. import _native
from ._checks import DTYPES
from ._kernels import Kernels
from ._weights import Weights

# A call takes the kernel that is tuned for the first of these that holds its tokens, or for the last.
BATCHES = (1, 4, 8, 16, 32, 64, 128, 512)
_BATCH_OF = [next(it for it in BATCHES if it >= tokens) for tokens in range(BATCHES[-1] + 1)]

# Cards are kept for good: closing one waits for it, which would spoil any capture at that moment.
_open_card = functools.cache(_native.Card)

_empty_strided = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]

# A result's tokens, shape and strides.
_Layout = tuple[int, tuple[int, ...], tuple[int, ...]]


@functools.lru_cache(1024)
def _layout(shape: tuple[int, ...], *row: int) -> _Layout:
    """Of a result that has a `row` for each token in an input of `shape`."""
    result = (*shape[:-1], *row)
    strides = (math.prod(max(it, 1) for it in result[axis + 1 :]) for axis in range(len(result)))
    return math.prod(shape[:-1]), result, tuple(strides)


def _refuse_capture(action: str, remedy: str) -> None:
    if torch.cuda.is_current_stream_capturing():
        raise RuntimeError(f"kgen cannot {action} while a CUDA graph is being captured; {remedy}")


class CudaKernels(Kernels):
    def __init__(self, weights: Sequence[Weights], bias: Tensor | None, device: torch.device, tune: str) -> None:
        sizes = [_native.Card.bytes_for(it.stack) for it in weights]
        # kgen makes the card's context current, and with it the device, which this puts back.
        with torch.cuda.device(device):
            _refuse_capture("move a layer to a card", "move it before")
            self._index = torch.cuda.current_device()
            device = torch.device("cuda", self._index)
            super().__init__(weights, torch.empty(sum(sizes), dtype=torch.uint8, device=device))
            self._bias = None if bias is None else bias.to(device)
            self._fault = torch.zeros(1, dtype=torch.int32, device=device)
            # Queued work may still use the memory that PyTorch has given, and kgen fills it on its own stream.
            torch.cuda.synchronize(device)
            self._card = _open_card(self._index, weights[0].specs, tune)
            starts = [self.memory.data_ptr() + sum(sizes[:index]) for index in range(len(sizes))]
            self._matrices = [self._card.place(it.stack, start) for it, start in zip(weights, starts)]
        self._widths = [it.n for it in weights]
        self._operators: dict[tuple[str, int, int, torch.dtype], _native.Operator] = {}
        self._streams: set[int] = set()

    def _make_operator(self, operation: str, batch: int, used: int, dtype: torch.dtype) -> _native.Operator:
        _refuse_capture("compile a kernel", "call the layer once before, with the same shapes and dtype")
        # Other work on the card would spoil the tuner's timings.
        torch.cuda.synchronize(self._index)
        matrices = self._matrices[2:] if operation == "moe_down" else self._matrices[:2]
        bias = None if self._bias is None else self._bias.data_ptr()
        operator = self._card.operator(operation, matrices, bias, (batch, used), DTYPES[dtype])
        self._operators[operation, batch, used, dtype] = operator
        return operator

    def _admit(self, stream: int) -> None:
        """Keeps PyTorch from reusing a dropped layer's memory while `stream` still reads it."""
        if not torch.cuda.is_current_stream_capturing():
            for tensor in (self.memory, self._bias, self._fault):
                if tensor is not None:
                    tensor.record_stream(torch.cuda.current_stream())
            self._streams.add(stream)

    def _launch(
        self, operation: str, used: int, x: Tensor, layout: _Layout, routes: tuple[int, int, int] | None
    ) -> Tensor:
        if torch._C._cuda_getDevice() != self._index:
            with torch.cuda.device(self._index):
                return self._launch(operation, used, x, layout, routes)
        (tokens, shape, strides), dtype = layout, x.dtype
        out: Tensor = _empty_strided(shape, strides, dtype)
        if not tokens:
            return out
        address = x.data_ptr()
        if address % 16 or not x.is_contiguous():
            x = x.clone(memory_format=torch.contiguous_format)
            address = x.data_ptr()
        key = (operation, _BATCH_OF[tokens if tokens < len(_BATCH_OF) else -1], used, dtype)
        operator = self._operators.get(key) or self._make_operator(*key)
        stream = torch._C._cuda_getCurrentRawStream(self._index)
        if stream not in self._streams:
            self._admit(stream)
        size = operator.scratch_bytes(tokens)
        # The allocator gives it next to work that follows on this stream, or in this graph.
        scratch = size and torch._C._cuda_cudaCachingAllocator_raw_alloc(size, stream)
        try:
            operator.launch(stream, tokens, address, out.data_ptr(), scratch, routes)
        finally:
            if scratch:
                torch._C._cuda_cudaCachingAllocator_raw_delete(scratch)
        return out

    def linear(self, x: Tensor) -> Tensor:
        return self._launch("matmul", 1, x, _layout(x.shape, self._widths[0]), None)

    def experts(self, x: Tensor, ids: Tensor, shares: Tensor) -> Tensor:
        shape, used = x.shape, ids.shape[-1]
        ids, shares = ids.int().contiguous(), shares.float().contiguous()
        routes = (ids.data_ptr(), shares.data_ptr(), self._fault.data_ptr())
        hidden = self._launch("moe_gate_up", used, x, _layout(shape, used, self._widths[0]), routes)
        return self._launch("moe_down", used, hidden, _layout(shape, self._widths[2]), routes)

    def take_id_fault(self) -> bool:
        torch.cuda.synchronize(self._index)
        raised = bool(self._fault.item())
        # The flag may have been made in inference mode, outside of which it could not be changed.
        with torch.inference_mode():
            self._fault.zero_()
        return raised
