"""Random layers, and what PyTorch makes of their decoded weights in float64."""

from collections.abc import Callable

import kgen
import torch
from kgen.torch import Experts, Linear
from kgen.torch._layer import Tune
from torch import Tensor

DTYPES = [torch.float32, torch.float16, torch.bfloat16]
EXPERTS, USED, HIDDEN, INTERMEDIATE = 6, 3, 256, 96

# Of the root of a sum's squared terms. Activations in int8 cost about 0.005 of it.
TOLERANCE = 0.03

Check = Callable[..., None]


def blocks_and_values(format: str, *shape: int) -> tuple[Tensor, Tensor]:
    blocks = kgen.quantize(torch.randn(shape).numpy() / shape[-1] ** 0.5, format)
    return torch.from_numpy(blocks), torch.from_numpy(kgen.dequantize(blocks, format)).double()


def linear(
    format: str, n: int, k: int, device: str = "cpu", *, biased: bool = False, tune: Tune = "off"
) -> tuple[Linear, Check]:
    """A layer, and a function that checks every element of its result for an input."""
    blocks, weight = blocks_and_values(format, n, k)
    bias = torch.randn(n) if biased else None

    def check(out: Tensor, x: Tensor) -> None:
        assert (out.shape, out.dtype, out.device) == ((*x.shape[:-1], n), x.dtype, x.device)
        rows, scaled = x.detach().cpu().double(), 0.75 * weight
        expected = rows @ scaled.T + (0 if bias is None else bias)
        bound = TOLERANCE * (rows**2 @ scaled.T**2).sqrt() + torch.finfo(x.dtype).eps * expected.abs()
        error = (out.detach().cpu().double() - expected).abs()
        assert (error <= bound).all(), f"an error is {(error / bound).max():.2f} times its bound"

    return Linear(blocks, format, bias, scale=0.75, device=device, tune=tune), check


def experts(device: str = "cpu") -> tuple[Experts, Check]:
    """The same, where the function checks every token's row."""
    formats = ("Q4_K", "Q8_0", "Q5_0")
    shapes = [(EXPERTS, INTERMEDIATE, HIDDEN)] * 2 + [(EXPERTS, HIDDEN, INTERMEDIATE)]
    blocks, values = zip(*(blocks_and_values(format, *shape) for format, shape in zip(formats, shapes)))
    scales = 0.5 + torch.rand(3, EXPERTS)
    gate, up, down = (it * own[:, None, None] for it, own in zip(values, scales))

    def check(out: Tensor, x: Tensor, ids: Tensor, shares: Tensor) -> None:
        assert (out.shape, out.dtype, out.device) == (x.shape, x.dtype, x.device)
        rows, chosen = x.cpu().double(), ids.cpu().long()
        gates, ups = (torch.einsum("enk,...k->...en", it, rows) for it in (gate, up))
        outputs = torch.einsum("ekn,...en->...ek", down, torch.nn.functional.silu(gates) * ups)
        expected = (outputs.take_along_dim(chosen[..., None], -2) * shares.cpu().double()[..., None]).sum(-2)
        error = (out.cpu().double() - expected).norm(dim=-1) / expected.norm(dim=-1)
        assert (error <= TOLERANCE).all(), f"a token is off by {error.max():.3f} of its length"

    return Experts(blocks[0], blocks[1], blocks[2], formats, scales=scales, device=device, tune="off"), check


def routed(*tokens: int, dtype: torch.dtype = torch.float32, device: str = "cpu") -> tuple[Tensor, Tensor, Tensor]:
    """An input for `experts`, with its ids and shares."""
    x, ids = torch.randn(*tokens, HIDDEN).to(dtype), torch.randint(EXPERTS, (*tokens, USED))
    return x.to(device), ids.to(device), (0.1 + torch.rand(*tokens, USED)).to(dtype).to(device)
