"""Models of transformers, with kgen's layers in them."""

import copy
from typing import Any

import kgen
import pytest
import torch
import transformers
from kgen.torch import Experts, Linear, replace_linears

SIZES = {"vocab_size": 96, "hidden_size": 256, "intermediate_size": 96, "num_hidden_layers": 2}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64}


def qwen2() -> Any:
    model = transformers.Qwen2ForCausalLM(transformers.Qwen2Config(**SIZES, **HEADS)).eval()
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(parameter)
    return model


@torch.no_grad()
def assert_same_logits(model: Any, original: Any) -> None:
    tokens = torch.randint(SIZES["vocab_size"], (2, 9))
    logits, expected = model(tokens).logits, original(tokens).logits
    assert ((logits - expected).norm(dim=-1) < 0.03 * expected.norm(dim=-1)).all()


def test_a_replaced_model_computes_what_its_rounded_weights_say() -> None:
    model = qwen2()
    original = copy.deepcopy(model)
    formats = replace_linears(model, ["Q4_K", "Q5_0"], skip=["lm_head", "layers.1.*.o_proj"])
    assert len(formats) == 13
    for name, format in formats.items():
        assert format == ("Q5_0" if name.endswith("down_proj") else "Q4_K")
        assert isinstance(model.get_submodule(name), Linear)
        weight = original.get_submodule(name).weight.detach()
        weight.copy_(torch.from_numpy(kgen.dequantize(kgen.quantize(weight.numpy(), format), format)))
    assert_same_logits(model, original)
    tokens = torch.tensor([[1, 2, 3]])
    answer = model.to(torch.bfloat16).generate(tokens, attention_mask=tokens > 0, max_new_tokens=3, pad_token_id=0)
    assert answer.shape == (1, 6)


def test_experts_stand_in_for_those_of_transformers() -> None:
    experts = {"num_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 64, "initializer_range": 0.05}
    model = transformers.Qwen3MoeForCausalLM(transformers.Qwen3MoeConfig(**SIZES, **HEADS, **experts)).eval()
    original = copy.deepcopy(model)
    for layer in model.model.layers:
        old = layer.mlp.experts
        gate, up = old.gate_up_proj.chunk(2, dim=1)
        layer.mlp.experts = Experts.from_float(gate, up, old.down_proj, "Q8_0")
    assert_same_logits(model, original)


def test_a_model_that_cannot_be_replaced_is_left_whole() -> None:
    model = qwen2()
    with pytest.raises(ValueError, match=r"layers\.0\.mlp\.down_proj has rows of 96 .* 256 for Q4_K"):
        replace_linears(model, "Q4_K")
    with pytest.raises(ValueError, match="nothing to replace"):
        replace_linears(model, "Q8_0", skip="*")
    assert not any(isinstance(it, Linear) for it in model.modules())


def test_a_layer_with_two_names_stays_one() -> None:
    shared = torch.nn.Linear(32, 32)
    model = torch.nn.Sequential(shared, shared)
    assert replace_linears(model, "Q8_0") == {"0": "Q8_0", "1": "Q8_0"}
    assert isinstance(model[0], Linear) and model[0] is model[1]
