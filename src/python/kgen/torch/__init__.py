"""Quantized layers for PyTorch, on kgen's kernels. `docs/python.md` is the guide."""

import importlib.util

if importlib.util.find_spec("torch") is None:
    raise ModuleNotFoundError("kgen.torch needs PyTorch; install it with `pip install torch`", name="torch")

from ._experts import Experts
from ._linear import Linear
from ._replace import replace_linears

__all__ = ["Experts", "Linear", "replace_linears"]
