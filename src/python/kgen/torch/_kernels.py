"""A layer's weights on one device, ready to multiply."""

import weakref
from abc import ABC, abstractmethod
from collections.abc import Sequence

from torch import Tensor

from ._weights import Weights

_BY_MEMORY: "weakref.WeakValueDictionary[tuple[int, int], Kernels]" = weakref.WeakValueDictionary()


class Kernels(ABC):
    """The arguments of its methods are checked already, and on its device. Results are contiguous."""

    def __init__(self, weights: Sequence[Weights], memory: Tensor) -> None:
        """`weights` are one matrix, or the experts' gate, up and down."""
        self.weights = weights
        # An operator can take only tensors, so this one stands for the whole.
        self.memory = memory
        _BY_MEMORY[memory.get_device(), memory.data_ptr()] = self

    @staticmethod
    def of(memory: Tensor, stacks: int) -> "Kernels":
        kernels = _BY_MEMORY.get((memory.get_device(), memory.data_ptr()))
        if kernels is None or len(kernels.weights) != stacks:
            raise RuntimeError(
                "this tensor is not the memory of a live kgen layer of this kind; move a layer with its own to(), "
                "and keep it alive as long as any program that was traced from it"
            )
        return kernels

    @abstractmethod
    def linear(self, x: Tensor) -> Tensor: ...

    @abstractmethod
    def experts(self, x: Tensor, ids: Tensor, shares: Tensor) -> Tensor: ...

    @abstractmethod
    def take_id_fault(self) -> bool:
        """Whether a call has met an id out of range, and could not say so."""
