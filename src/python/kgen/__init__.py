"""Quant formats for numpy. `kgen.torch` has layers for PyTorch, and `docs/python.md` is the guide."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING

from . import _native

if TYPE_CHECKING:
    from ._arrays import dequantize, quantize

__all__ = ["dequantize", "quantize"]
__version__: str = _native.VERSION

# NVIDIA's wheels share this folder, which may be in any place that Python imports from.
_native.look_for_nvrtc_in([it for place in sys.path if place and (it := Path(place, "nvidia")).is_dir()])

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        """Leaves numpy unloaded until it is needed, since the command starts through this package."""
        if name not in __all__:
            raise AttributeError(f"module 'kgen' has no attribute {name!r}")
        from . import _arrays

        return getattr(_arrays, name)

    def __dir__() -> list[str]:
        return [*__all__, *globals()]
