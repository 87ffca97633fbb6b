"""`kgen.torch` on a card. A fault spoils its process, so `pytest -n 8` tells more of a broken build."""

import copy
import gc
from collections.abc import Callable
from typing import Any

import pytest
import reference
import torch
from reference import EXPERTS, HIDDEN, routed
from torch import Tensor

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA card")

N, K = 200, 512

# About half a second on a card.
STALL_CYCLES = 1_000_000_000


def rows(tokens: int, dtype: torch.dtype = torch.bfloat16, k: int = K) -> Tensor:
    # Each group's largest is 127 steps, so that int8 holds it exactly. Among a million results, its
    # rounding would otherwise take one beyond the tolerance.
    steps = torch.randint(-127, 128, (tokens, k))
    steps[:, 5::32] = 127
    return (steps / 64).to(dtype).cuda()


def capture(call: Callable[[], Any]) -> tuple[torch.cuda.CUDAGraph, Any]:
    call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = call()
    return graph, out


def test_compiled_layers_match_eager_ones() -> None:
    (linear, check), (experts, _) = reference.linear("Q4_K", HIDDEN, HIDDEN, "cuda"), reference.experts("cuda")

    def block(x: Tensor, ids: Tensor, shares: Tensor) -> tuple[Tensor, Tensor]:
        hidden = linear(2 * x)
        return hidden, experts(hidden, ids, shares)

    compiled = torch.compile(block, fullgraph=True)
    x, ids, shares = routed(1, dtype=torch.bfloat16, device="cuda")
    hidden, out = compiled(x, ids, shares)
    check(hidden, 2 * x)
    assert torch.equal(out, block(x, ids, shares)[1])


def test_a_compiled_layer_replays_from_the_compilers_graphs() -> None:
    layer, check = reference.linear("Q4_K", N, K, "cuda")
    compiled = torch.compile(layer, fullgraph=True, mode="reduce-overhead")
    # The first call warms up, the second records, and the rest replay.
    with torch.no_grad():
        for _ in range(4):
            x = rows(1)
            check(compiled(x), x)


@pytest.mark.parametrize("tokens", [1, 3, 20, 4100])
def test_linear_matches_the_reference_and_rounds_once(tokens: int) -> None:
    layer, check = reference.linear("Q4_K", N + 1, K, "cuda", biased=True)
    for dtype in (torch.bfloat16, torch.float16):
        x = rows(tokens, dtype)
        out, wide = layer(x), layer(x.float())
        check(wide, x.float())
        assert torch.equal(out, wide.to(dtype))


@pytest.mark.parametrize("tokens", [1, 200])
def test_experts_match_the_reference_eagerly_and_in_a_graph(tokens: int) -> None:
    layer, check = reference.experts("cuda")
    inputs = routed(tokens, dtype=torch.bfloat16, device="cuda")
    check(layer(*inputs), *inputs)
    graph, out = capture(lambda: layer(*inputs))
    for tensor, fresh in zip(inputs, routed(tokens, dtype=torch.bfloat16)):
        tensor.copy_(fresh)
    graph.replay()
    check(out, *inputs)
    layer.check_ids()
    inputs[1][0, 0] = EXPERTS
    graph.replay()
    with pytest.raises(IndexError, match="outside 0 to 5"):
        layer.check_ids()
    layer.check_ids()


@pytest.mark.parametrize("tokens", [1, 200])
def test_a_graph_of_dependent_layers_gives_the_bits_of_separate_calls(tokens: int) -> None:
    layer, check = reference.linear("Q4_K", K, K, "cuda")
    x = rows(tokens)

    def chain(pause: Callable[[], object]) -> list[Tensor]:
        # kgen's kernels start early, here behind a copy, behind PyTorch's kernels and behind their own.
        values = [x.clone()]
        for step in range(12):
            pause()
            values.append(layer(values[-1] * 2 if step % 3 == 2 else values[-1]))
        return values

    graph, replayed = capture(lambda: chain(lambda: None))
    for _ in range(3):
        x.copy_(rows(tokens))
        graph.replay()
        expected = chain(torch.cuda.synchronize)
        check(replayed[1], x)
        assert torch.equal(replayed[-1], expected[-1])
        assert torch.equal(chain(lambda: None)[-1], expected[-1])


def test_calls_take_the_current_stream_and_outlive_their_layer() -> None:
    layer, check = reference.linear("Q4_K", N, K, "cuda")
    x, source, side = rows(1), rows(1), torch.cuda.Stream()  # type: ignore[no-untyped-call]
    size = layer._memory.numel()
    # Loading a kernel or growing a stream's pool may wait for the card, so both happen first.
    torch.full((size,), 1, dtype=torch.uint8, device="cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        layer(x)
        torch.cuda._sleep(STALL_CYCLES)  # type: ignore[no-untyped-call]
        x.copy_(source)
        out = layer(x)
    del layer
    assert not side.query(), "a call or a drop has waited"
    # These would take the dropped layer's memory, if that were free already.
    others = [torch.full((size,), 1, dtype=torch.uint8, device="cuda") for _ in range(8)]
    torch.cuda.synchronize()
    check(out, source)
    del others


def test_a_layer_moves_between_devices_and_frees_its_memory() -> None:
    gc.collect()
    layer, check = reference.linear("Q4_K", N, K, biased=True)
    x = rows(1)
    with pytest.raises(ValueError, match="on cuda:0, but the layer is on cpu"):
        layer(x)
    check(layer.cuda()(x), x)
    check(copy.deepcopy(layer)(x), x)
    for odd in (rows(1, k=K + 1)[:, 1:], rows(1, k=2 * K)[:, ::2], rows(0)):
        check(layer(odd), odd)
    gc.collect()
    before = torch.cuda.memory_allocated()
    check(layer.cpu()(x.cpu()), x.cpu())
    assert before - torch.cuda.memory_allocated() >= N * K // 2


def test_a_first_call_within_a_capture_is_refused() -> None:
    layer, check = reference.linear("Q4_K", N, K, "cuda")
    x = rows(1)
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(RuntimeError, match="call the layer once before"):
        # With this product the graph is not empty, of which PyTorch would warn.
        layer(2 * x)
    check(layer(x), x)
