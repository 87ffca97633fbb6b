"""`kgen.torch` on the CPU, against PyTorch."""

import copy
import pickle
from collections.abc import Callable
from typing import Any

import kgen
import pytest
import reference
import torch
from kgen.torch import Experts, Linear
from reference import DTYPES, EXPERTS, HIDDEN, routed
from torch import Tensor
from torch.fx.experimental.proxy_tensor import make_fx


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("format", ["Q4_K", "Q8_0", "IQ4_XS", "NF4", "INT4_H32", "F16"])
def test_linear_matches_pytorch(format: str, dtype: torch.dtype) -> None:
    layer, check = reference.linear(format, 37, 512, biased=format != "Q8_0")
    for shape in [(), (1,), (2, 35), (0,), (3, 0)]:
        x = torch.randn(*shape, 512).to(dtype)
        check(layer(x), x)
    x = torch.randn(512, 5).to(dtype).T
    check(layer(x), x)


@pytest.mark.parametrize("dtype", DTYPES)
def test_experts_match_pytorch(dtype: torch.dtype) -> None:
    layer, check = reference.experts()
    for tokens in [(), (1,), (2, 9), (0,)]:
        x, ids, shares = routed(*tokens, dtype=dtype)
        check(layer(x, ids, shares), x, ids, shares)
        check(layer(x, ids.int(), shares.float()), x, ids, shares)
    layer.check_ids()


def test_float_weights_are_quantized_as_arrays_are() -> None:
    plain, x = torch.nn.Linear(256, 40, dtype=torch.bfloat16), torch.randn(3, 256)
    blocks = kgen.quantize(plain.weight.detach().float().numpy(), "Q4_K")
    assert torch.equal(Linear.from_float(plain.weight, "Q4_K", plain.bias)(x), Linear(blocks, "Q4_K", plain.bias)(x))


def test_small_weights_are_scaled_into_a_narrow_formats_range() -> None:
    weight, x = torch.randn(40, 256) * 1e-4, torch.randn(3, 256)
    expected = x @ weight.T
    assert (Linear.from_float(weight, "NVFP4")(x) - expected).norm() < 0.15 * expected.norm()
    gate, up, down = torch.randn(3, EXPERTS, 64, 64) * torch.logspace(-4, -3, EXPERTS)[:, None, None]
    inputs = (torch.randn(4, 64), *routed(4)[1:])
    expected = Experts.from_float(gate, up, down, "F32")(*inputs)
    assert (Experts.from_float(gate, up, down, "NVFP4")(*inputs) - expected).norm() < 0.25 * expected.norm()


def test_a_layer_survives_casts_copies_and_its_state_dict() -> None:
    makers: list[tuple[Callable[[], torch.nn.Module], tuple[Tensor, ...]]] = [
        (lambda: reference.linear("Q4_K", 8, 256, biased=True)[0], (torch.randn(2, 256),)),
        (lambda: reference.experts()[0], routed(2)),
    ]
    for make, inputs in makers:
        layer, other = make(), make()
        expected = layer(*inputs)
        assert not torch.equal(other(*inputs), expected)
        torch.nn.Sequential(other).load_state_dict(torch.nn.Sequential(layer).state_dict())
        for same in (other, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)), layer.half().cpu()):
            assert torch.equal(same(*inputs), expected)
    layer = reference.linear("Q4_K", 8, 256, biased=True)[0]
    with pytest.raises(RuntimeError, match=r"(?s)Missing key.*bias.*size mismatch for blocks"):
        layer.load_state_dict(reference.linear("Q8_0", 8, 256)[0].state_dict())


def test_blocks_of_another_format_are_refused_though_their_size_fits() -> None:
    layer, other = (reference.linear(it, 8, 256)[0] for it in ("Q4_0", "IQ4_NL"))
    with pytest.raises(RuntimeError, match="the layer has Q4_0, and the checkpoint IQ4_NL"):
        layer.load_state_dict(other.state_dict())


def test_a_layer_stands_in_for_pytorchs_own() -> None:
    (layer, check), x = reference.linear("Q8_0", 8, 32), torch.randn(2, 3, 32)
    check(layer(input=x), x)
    assert torch.equal(layer(x.clone().requires_grad_()).relu_(), layer(x).relu())
    layer.register_load_state_dict_pre_hook(lambda _layer, state, *_: state.pop("extra"))  # type: ignore[no-untyped-call]
    layer.load_state_dict(layer.state_dict() | {"extra": x})


class Answers(torch.utils.data.Dataset[Tensor]):
    def __init__(self) -> None:
        self.layer = reference.linear("Q8_0", 8, 32)[0]

    def __getitem__(self, index: int) -> Any:
        return self.layer(torch.full((32,), index + 1.0))


def test_a_layer_runs_in_a_forked_worker() -> None:
    answers, threads = Answers(), torch.get_num_threads()
    torch.set_num_threads(2)
    expected = answers[0]
    torch.set_num_threads(threads)
    (found,) = torch.utils.data.DataLoader(answers, None, sampler=[0], num_workers=1, multiprocessing_context="fork")
    assert torch.equal(found, expected)


def test_torch_compile_takes_both_layers_whole() -> None:
    (linear, _), (experts, _) = reference.linear("Q8_0", HIDDEN, HIDDEN, biased=True), reference.experts()

    def block(x: Tensor, ids: Tensor, shares: Tensor) -> Any:
        return experts(linear(x), ids, shares) + x

    # This is all of the compiler but its generator of C++, which takes half a minute.
    compiled = torch.compile(block, fullgraph=True, backend="aot_eager")
    for tokens in (1, 2, 7):
        inputs = routed(tokens, dtype=torch.bfloat16)
        assert torch.equal(compiled(*inputs), block(*inputs))


def test_one_compiled_function_serves_many_layers() -> None:
    compiled = torch.compile(lambda layer, x: layer(x), fullgraph=True, backend="aot_eager")
    x = torch.randn(2, 32)
    compiled(reference.linear("Q8_0", 8, 32)[0], x)
    with torch.compiler.set_stance("fail_on_recompile"):
        layer, check = reference.linear("Q4_0", 8, 32)
        check(compiled(layer, x), x)


def test_a_tracer_sees_the_operator() -> None:
    (linear, check), x = reference.linear("Q8_0", 8, 32), torch.randn(2, 3, 32)
    check(make_fx(linear)(torch.zeros_like(x))(x), x)
    with pytest.raises(RuntimeError, match="not the memory of a live kgen layer"):
        torch.ops.kgen.linear(x, linear._memory.clone(), 8)


def test_a_gradient_is_refused_and_never_dropped() -> None:
    layer, check = reference.linear("Q8_0", 8, 32)
    x = torch.randn(2, 32, requires_grad=True)
    out = layer(x)
    check(out, x)
    with pytest.raises(RuntimeError, match="no gradient"):
        (out.sum() + x.sum()).backward()


def test_wrong_calls_are_named() -> None:
    (linear, _), (experts, _) = reference.linear("Q8_0", 8, HIDDEN), reference.experts()
    x, ids, shares = routed(2)
    cases: list[tuple[Callable[[], object], type[Exception], str]] = [
        (lambda: linear(x[:, :32]), ValueError, r"\[\.\.\., 256\], not \[2, 32\]"),
        (lambda: linear(x[0, 0]), ValueError, r"not \[\]"),
        (lambda: linear(x.double()), TypeError, "not torch.float64"),
        (lambda: linear(x.numpy()), TypeError, "tensor, not ndarray"),
        (lambda: linear(x.to("meta")), ValueError, "on meta, but the layer is on cpu"),
        (lambda: linear.to("meta"), ValueError, "not on meta"),
        (lambda: torch.ops.kgen.linear(x[:, :32], linear._memory, 8), ValueError, r"\[\.\.\., 256\]"),
        (lambda: experts(x, ids[:1], shares), ValueError, "each token"),
        (lambda: experts(x, ids, shares[:, :2]), ValueError, "each token"),
        (lambda: experts(x, ids[:, :0], shares[:, :0]), ValueError, "1 to 6 experts"),
        (lambda: experts(x, ids.float(), shares), TypeError, "int32 or int64"),
        (lambda: experts(x, ids, ids), TypeError, "shares must be floats"),
        (lambda: experts(x, ids.to("meta"), shares), ValueError, "ids are on meta"),
        (lambda: experts(x, ids * 0 + EXPERTS, shares), IndexError, "no expert 6"),
        (lambda: experts(x, ids * 0 - 1, shares), IndexError, "no expert -1"),
    ]
    for call, kind, cause in cases:
        with pytest.raises(kind, match=cause):
            call()


def test_wrong_weights_are_named() -> None:
    weight, blocks = torch.randn(8, 32), torch.zeros(8, 34, dtype=torch.uint8)
    stack, fast = torch.zeros(2, 32, 34, dtype=torch.uint8), "fast"
    cases: list[tuple[Callable[[], object], type[Exception], str]] = [
        (lambda: Linear(weight, "Q8_0"), TypeError, "from_float"),
        (lambda: Linear(blocks, "Q4_0"), ValueError, "blocks of 18 bytes"),
        (lambda: Linear(blocks, "F16"), ValueError, "multiple of 32"),
        (lambda: Linear(blocks[:0], "Q8_0"), ValueError, "from 1 to"),
        (lambda: Linear(stack, "Q8_0"), ValueError, r"\[outputs, bytes\]"),
        (lambda: Linear(blocks, "Q8_0", torch.zeros(7)), ValueError, r"bias must have the shape \[8\]"),
        (lambda: Linear(blocks, "Q8_0", tune=fast), ValueError, "'off', 'quick' or 'full'"),  # type: ignore[arg-type]
        (lambda: Linear.from_float(blocks, "Q8_0"), TypeError, "must hold floats"),
        (lambda: Linear.from_float(weight / 0, "Q8_0"), ValueError, "finite"),
        (lambda: Linear.from_float(weight.to("meta"), "Q8_0"), ValueError, "load the weights"),
        (lambda: Experts(stack, stack[:1], stack, "Q8_0"), ValueError, r"up must hold \[2, 32, 32\]"),
        (lambda: Experts(stack, stack, stack[:, :16], "Q8_0"), ValueError, "down must hold"),
        (lambda: Experts(stack, stack, stack, ["Q8_0"] * 2), ValueError, "one each"),
        (lambda: Experts(stack, stack, stack, "Q8_0", scales=torch.ones(3, 5)), ValueError, "5 scales for 2"),
    ]
    for call, kind, cause in cases:
        with pytest.raises(kind, match=cause):
            call()
