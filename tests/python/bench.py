#!/usr/bin/env python3
"""Times kgen.torch.Linear on a card, beside `kgen bench --ops`, torch.nn.Linear and PyTorch's int4 kernel.

    bench.py [--shape M,N,K] [--format F]

The input is bf16. A graph goes through layers whose weights far exceed the L2 cache. The host's time
is that of eager calls, while the card's queue has room. It fails if kgen misses a target below.
"""

import argparse
import functools
import json
import statistics
import subprocess
import sys
import time
import traceback
from collections.abc import Callable, Sequence

import kgen
import torch
from kgen.torch import Linear
from torch import Tensor

MOST_OVER_BENCH, MOST_HOST_MICROSECONDS = 1.10, 15.0
LAYERS, CALLS, ROUNDS = 16, 128, 15
# With a scale and a zero point in bf16, that is Q4_K's 4.5 bits a weight.
INT4_GROUP = 64

Call = Callable[[Tensor], object]


def in_a_graph(layers: Sequence[Call], x: Tensor) -> float:
    for layer in layers:
        layer(x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for index in range(CALLS):
            layers[index % len(layers)](x)
    times = []
    for _ in range(ROUNDS):
        start, end = (torch.Event("cuda", enable_timing=True) for _ in range(2))
        # The first replay keeps the card busy while the host queues the second.
        graph.replay()
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times.append(1000 * start.elapsed_time(end) / CALLS)
    return statistics.median(times)


def on_the_host(layer: Call, x: Tensor) -> float:
    times = []
    for _ in range(ROUNDS):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(CALLS):
            layer(x)
        times.append(1e6 * (time.perf_counter() - start) / CALLS)
    return statistics.median(times)


def kgen_layers(format: str, n: int, k: int, x: Tensor) -> list[Call]:
    some = kgen.quantize(torch.randn(256, k).numpy() / k**0.5, format)
    repeats = -(-n // len(some))
    blocks = torch.from_numpy(some).repeat(repeats, 1)[:n]
    layers = [Linear(blocks, format, device="cuda") for _ in range(LAYERS)]
    expected = (x.cpu().float() @ torch.from_numpy(kgen.dequantize(some, format)).T).repeat(1, repeats)[:, :n]
    torch.testing.assert_close(layers[0](x).cpu().float(), expected, atol=0.04, rtol=0.01)
    return [*layers]


def dense_layers(n: int, k: int) -> list[Call]:
    return [torch.nn.Linear(k, n, bias=False, device="cuda", dtype=torch.bfloat16) for _ in range(LAYERS)]


def int4_layers(n: int, k: int) -> list[Call]:
    def layer() -> Call:
        codes = torch.randint(256, (n, k // 2), dtype=torch.uint8, device="cuda")
        packed = torch._convert_weight_to_int4pack(codes, 8)
        scales = torch.rand(k // INT4_GROUP, n, 2, dtype=torch.bfloat16, device="cuda")
        return lambda x: torch._weight_int4pack_mm(x, packed, INT4_GROUP, scales)

    return [layer() for _ in range(LAYERS)]


@torch.inference_mode()
def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--shape", default="1,14336,4096")
    parser.add_argument("--format", default="Q4_K")
    arguments = parser.parse_args()
    m, n, k = map(int, arguments.shape.split(","))
    x = torch.randn(m, k).to("cuda", torch.bfloat16)
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}, {arguments.format} at {arguments.shape}")

    times = {}
    for name, make in [
        ("kgen.torch.Linear", functools.partial(kgen_layers, arguments.format, n, k, x)),
        ("torch.nn.Linear", functools.partial(dense_layers, n, k)),
        ("_weight_int4pack_mm", functools.partial(int4_layers, n, k)),
    ]:
        try:
            layers = make()
            times[name] = graph, host = in_a_graph(layers, x), on_the_host(layers[0], x)
            print(f"{name:<20} {graph:7.2f} us in a graph, {host:6.2f} us on the host", flush=True)
        except (RuntimeError, AssertionError):
            traceback.print_exc()

    # It takes the kernel that the layers' tuning has stored.
    command = ["bench", "--ops", "--json", "--format", arguments.format, "--shape", arguments.shape]
    ops = json.loads(subprocess.check_output([sys.executable, "-m", "kgen", *command]))
    print(f"{'kgen bench --ops':<20} {ops['us']:7.2f} us with f32, as {ops['variant']}")
    if len(times) < 3:
        return 1
    graph, host = times["kgen.torch.Linear"]
    print(f"in a graph, kgen.torch.Linear takes {graph / ops['us']:.3f} times as long")
    return int(graph > MOST_OVER_BENCH * ops["us"] or host > MOST_HOST_MICROSECONDS)


if __name__ == "__main__":
    sys.exit(main())
