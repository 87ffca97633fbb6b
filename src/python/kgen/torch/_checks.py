"""What a call's tensors must be, since the kernels see only their addresses."""

import torch
from torch import Tensor

DTYPES = {torch.float32: "f32", torch.float16: "f16", torch.bfloat16: "bf16"}

# A lane of one warp describes each of a token's experts.
MOST_USED = 32


def check_input(x: Tensor, width: int, device: torch.device) -> None:
    if not isinstance(x, Tensor):
        raise TypeError(f"the input must be a tensor, not {type(x).__name__}")
    if x.dtype not in DTYPES:
        raise TypeError(f"the input must be float32, float16 or bfloat16, not {x.dtype}")
    shape = x.shape
    if not shape or shape[-1] != width:
        raise ValueError(f"the input must have the shape [..., {width}], not {list(shape)}")
    if x.device != device:
        raise ValueError(f"the input is on {x.device}, but the layer is on {device}; move one with to()")


def check_routes(x: Tensor, ids: Tensor, shares: Tensor, experts: int) -> None:
    for name, it in (("ids", ids), ("shares", shares)):
        if not isinstance(it, Tensor):
            raise TypeError(f"{name} must be a tensor, not {type(it).__name__}")
        if it.device != x.device:
            raise ValueError(f"{name} are on {it.device}, but the input is on {x.device}; move them with to()")
    if ids.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"ids must be int32 or int64, not {ids.dtype}")
    if not shares.is_floating_point():
        raise TypeError(f"shares must be floats, not {shares.dtype}")
    if ids.ndim != x.ndim or ids.shape[:-1] != x.shape[:-1] or shares.shape != ids.shape:
        raise ValueError(
            f"ids and shares need one row of equal length for each token of the input {list(x.shape)}, "
            f"but are {list(ids.shape)} and {list(shares.shape)}"
        )
    most = min(MOST_USED, experts)
    if not 1 <= ids.shape[-1] <= most:
        raise ValueError(f"a token may use 1 to {most} experts, not {ids.shape[-1]}")
