"""Writes families.jsonl: tiny checkpoints as transformers saves them, with its logits after the last token.

    python tests/golden/families.py

It needs torch and transformers. Weights follow from their names, so a line holds only their shapes.
"""

import json
import tempfile
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

Config = dict[str, Any]

TOKENS = [(i * 89 + 5) % 267 for i in range(16)]
FULL, WINDOW = "full_attention", "sliding_attention"
BASE: Config = {
    "vocab_size": 267, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4,
    "num_key_value_heads": 2, "max_position_embeddings": 512, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2,
}  # fmt: skip
EXPERTS: Config = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "head_dim": 32}
YARN: Config = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 128}
LONG_ROPE: Config = {
    "rope_type": "longrope", "rope_theta": 500.0, "partial_rotary_factor": 0.75,
    "short_factor": [1.0] * 6, "long_factor": [1.0, 1.5, 2.0, 3.0, 5.0, 8.0],
}  # fmt: skip
LAGUNA: Config = EXPERTS | {
    "layer_types": [FULL, WINDOW], "sliding_window": 5, "num_attention_heads_per_layer": [4, 6],
    "shared_expert_intermediate_size": 64, "moe_routed_scaling_factor": 2.5,
    "rope_parameters": {
        FULL: YARN | {"partial_rotary_factor": 0.5, "attention_factor": 1.25},
        WINDOW: {"rope_type": "default", "rope_theta": 50.0, "partial_rotary_factor": 1.0},
    },
}  # fmt: skip
GEMMA4: Config = {"head_dim": 16, "global_head_dim": 32, "sliding_window": 5, "final_logit_softcapping": 3.0}
LATENT: Config = {
    "num_key_value_heads": 4, "kv_lora_rank": 64, "qk_nope_head_dim": 32, "qk_rope_head_dim": 16, "v_head_dim": 24,
    "first_k_dense_replace": 1, "n_routed_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 32,
}  # fmt: skip
SHORT_CONVOLUTIONS: Config = {"layer_types": ["conv", FULL]}
FAMILIES: list[tuple[str, Config]] = [
    ("mistral", {"head_dim": 32, "sliding_window": 5}),
    ("ministral", {"head_dim": 32, "sliding_window": 5, "layer_types": [FULL, WINDOW]}),
    ("phi3", {"sliding_window": 5}),
    ("phi3", {"rope_parameters": LONG_ROPE, "original_max_position_embeddings": 8}),
    ("glm4_moe", {
        "head_dim": 32, "n_routed_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 32,
        "n_shared_experts": 2, "routed_scaling_factor": 2.5, "use_qk_norm": True, "attention_bias": True,
    }),
    ("minimax_m2", {"head_dim": 32, "num_local_experts": 3, "num_experts_per_tok": 2, "rotary_dim": 16}),
    ("laguna", LAGUNA),
    ("laguna", LAGUNA | {"gating": "per-element", "moe_router_logit_softcapping": 0.5}),
    ("qwen3_next", EXPERTS | {
        "layer_types": ["linear_attention", FULL], "shared_expert_intermediate_size": 32, "norm_topk_prob": False,
        "linear_num_key_heads": 2, "linear_num_value_heads": 6, "linear_key_head_dim": 16, "linear_value_head_dim": 16,
    }),
    ("ministral3", {"head_dim": 32, "max_position_embeddings": 32, "rope_parameters": YARN | {
        "original_max_position_embeddings": 8, "mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.5,
    }}),
    ("gemma2", {"head_dim": 32, "sliding_window": 5, "query_pre_attn_scalar": 2, "attn_logit_softcapping": 1.5}),
    ("gemma4_text", GEMMA4 | {
        "num_hidden_layers": 4, "layer_types": [WINDOW, FULL] * 2, "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True, "hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": 267,
    }),
    ("gemma4_text", GEMMA4 | {
        "layer_types": [WINDOW, FULL], "hidden_size_per_layer_input": 0, "attention_k_eq_v": True,
        "num_global_key_value_heads": 1, "enable_moe_block": True, "num_experts": 3, "top_k_experts": 2,
        "moe_intermediate_size": 32,
    }),
    ("deepseek_v3", LATENT | {
        "q_lora_rank": None, "n_group": 3, "topk_group": 2, "rope_interleave": False,
        "rope_parameters": YARN | {"mscale": 0.7, "mscale_all_dim": 0.9},
    }),
    ("glm4_moe_lite", LATENT | {"q_lora_rank": 32, "attention_bias": True}),
    ("muse_glimmer", {"head_dim": 32, "sliding_window": 5, "final_logit_softcapping": 0.5}),
    ("lfm2", SHORT_CONVOLUTIONS | {"block_multiple_of": 32, "conv_bias": True}),
    ("lfm2_moe", SHORT_CONVOLUTIONS | EXPERTS | {"num_dense_layers": 1, "routed_scaling_factor": 2.5}),
    ("nemotron_h", {
        "hybrid_override_pattern": "ME*-", "head_dim": 32, "mamba_num_heads": 4, "mamba_head_dim": 16, "n_groups": 2,
        "ssm_state_size": 16, "n_routed_experts": 4, "n_group": 2, "moe_intermediate_size": 32, "moe_latent_size": 32,
        "moe_shared_expert_intermediate_size": 64, "time_step_limit": [0.5, 1.0],
    }),
    ("granitemoehybrid", {
        "layer_types": ["mamba", "attention"], "mamba_n_heads": 4, "mamba_d_state": 16, "intermediate_size": 32,
        "shared_intermediate_size": 32, "num_local_experts": 3, "residual_multiplier": 0.5,
    }),
    ("qwen4_exp_text", EXPERTS | {
        "layer_types": ["linear_attention", FULL], "shared_expert_intermediate_size": 32, "output_gate_type": "sigmoid",
        "linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 16, "linear_value_head_dim": 16,
        "partial_rotary_factor": 0.25, "hc_count": 2, "hc_lowrank": 32, "ple_layer_ids": [1], "heads_per_ngram": 2,
        "ngram_vocab_size_base": 50, "split_ngram_parts": 2, "eos_token_id": 94, "indexer_n_heads": 2,
        "indexer_kv_heads": 1, "indexer_head_dim": 32, "indexer_budget": 8, "indexer_compress_ratio": 4,
    }),
]  # fmt: skip
# For the families that transformers has only with an image encoder.
OUTER: dict[str, Config] = {
    "muse_glimmer": {
        "vision_config": {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2},
        "out_hidden_size": 32, "projector_hidden_size": 8,
    },
}  # fmt: skip


def weights(name: str, shape: tuple[int, ...]) -> Any:
    """As `weights` in tests/internal/families.rs."""
    state, values = 0, []
    for byte in name.encode():
        state = (state * 31 + byte) % 2**32
    for _ in range(int(np.prod(shape))):
        state = (state * 1664525 + 1013904223) % 2**32
        values.append((state >> 24) / 512 - 0.25 + (0.75 if name.endswith("norm.weight") else 0))
    return np.array(values, np.float32).reshape(shape)


def record(family: str, own: Config, folder: Path) -> Config:
    torch, transformers, files = map(import_module, ("torch", "transformers", "safetensors.numpy"))
    settings, auto = json.loads(json.dumps(BASE | own)), transformers.AutoModelForCausalLM
    if family in OUTER:
        settings, auto = OUTER[family] | {"text_config": settings}, transformers.AutoModelForImageTextToText
    auto.from_config(transformers.AutoConfig.for_model(family, **settings), dtype=torch.float32).save_pretrained(folder)
    path = folder / "model.safetensors"
    saved = sorted(files.load_file(path).items())
    integers = {name: tensor for name, tensor in saved if tensor.dtype == np.int64}
    shapes = {name: tensor.shape for name, tensor in saved if name not in integers}
    files.save_file(integers | {name: weights(name, shape) for name, shape in shapes.items()}, path, {"format": "pt"})
    model = auto.from_pretrained(folder, attn_implementation="eager", experts_implementation="eager")
    logits = model(input_ids=torch.tensor([TOKENS]), use_cache=False).logits[0, -1].tolist()
    config = json.loads((folder / "config.json").read_text())
    result = {"logits": [round(it, 5) for it in logits], "config": config, "shapes": shapes}
    return result | ({"integers": {name: it.tolist() for name, it in integers.items()}} if integers else {})


def main() -> None:
    with Path(__file__).with_suffix(".jsonl").open("w") as out:
        for family, own in FAMILIES:
            with tempfile.TemporaryDirectory() as folder:
                print(json.dumps(record(family, own, Path(folder)), separators=(",", ":")), file=out)


if __name__ == "__main__":
    main()
