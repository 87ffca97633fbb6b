//! The tiny models as transformers would save them.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde_json::json;

use super::models::{
    CONTEXT, EPSILON, EXPERTS, EXPERTS_USED, GRANITE_SCALES, HEAD_SIZE, HEADS, HIDDEN, KEY_HEADS,
    KV_HEADS, LAYERS, ROPE_BASE, STATE_SIZE, TAPS, VALUE_HEADS, WIDTH,
};
use super::{END_OF_TURN, Gguf, Kind, Tensor, VOCABULARY, Value, vocabulary};

/// Parts of GGUF names, and what stands in their place.
const RENAMES: [(&str, &str); 18] = [
    ("token_embd", "model.embed_tokens"),
    ("output_norm", "model.norm"),
    ("output", "lm_head"),
    ("blk", "model.layers"),
    ("attn_norm", "input_layernorm"),
    ("attn_q", "self_attn.q_proj"),
    ("attn_k", "self_attn.k_proj"),
    ("attn_v", "self_attn.v_proj"),
    ("attn_q_norm", "self_attn.q_norm"),
    ("attn_k_norm", "self_attn.k_norm"),
    ("attn_output", "self_attn.o_proj"),
    ("ffn_norm", "post_attention_layernorm"),
    ("ffn_gate", "mlp.gate_proj"),
    ("ffn_up", "mlp.up_proj"),
    ("ffn_down", "mlp.down_proj"),
    ("ffn_gate_exps", "mlp.experts.#.gate_proj"),
    ("ffn_up_exps", "mlp.experts.#.up_proj"),
    ("ffn_down_exps", "mlp.experts.#.down_proj"),
];
const QWEN_RENAMES: [(&str, &str); 15] = [
    ("ffn_gate_inp", "mlp.gate"),
    ("post_attention_norm", "post_attention_layernorm"),
    ("ffn_gate_inp_shexp", "mlp.shared_expert_gate"),
    ("ffn_gate_shexp", "mlp.shared_expert.gate_proj"),
    ("ffn_up_shexp", "mlp.shared_expert.up_proj"),
    ("ffn_down_shexp", "mlp.shared_expert.down_proj"),
    ("attn_qkv", "linear_attn.in_proj_qkv"),
    ("attn_gate", "linear_attn.in_proj_z"),
    ("ssm_beta", "linear_attn.in_proj_b"),
    ("ssm_alpha", "linear_attn.in_proj_a"),
    ("ssm_conv1d", "linear_attn.conv1d"),
    ("ssm_a", "linear_attn.A_log"),
    ("ssm_dt", "linear_attn.dt_bias"),
    ("ssm_norm", "linear_attn.norm"),
    ("ssm_out", "linear_attn.out_proj"),
];
const MIXTRAL_RENAMES: [(&str, &str); 4] = [
    ("ffn_gate_inp", "block_sparse_moe.gate"),
    ("ffn_gate_exps", "block_sparse_moe.experts.#.w1"),
    ("ffn_down_exps", "block_sparse_moe.experts.#.w2"),
    ("ffn_up_exps", "block_sparse_moe.experts.#.w3"),
];
const STEP_RENAMES: [(&str, &str); 9] = [
    ("attn_gate", "self_attn.g_proj"),
    ("ffn_gate_inp", "moe.gate"),
    ("exp_probs_b", "moe.router_bias"),
    ("ffn_gate_exps", "moe.gate_proj"),
    ("ffn_up_exps", "moe.up_proj"),
    ("ffn_down_exps", "moe.down_proj"),
    ("ffn_gate_shexp", "share_expert.gate_proj"),
    ("ffn_up_shexp", "share_expert.up_proj"),
    ("ffn_down_shexp", "share_expert.down_proj"),
];
const GRANITE_RENAMES: [(&str, &str); 5] = [
    ("ffn_gate_inp", "block_sparse_moe.router.layer"),
    ("ffn_gate_up_exps", "block_sparse_moe.input_linear"),
    ("ffn_down_exps", "block_sparse_moe.output_linear"),
    ("ffn_gate_up_shexp", "shared_mlp.input_linear"),
    ("ffn_down_shexp", "shared_mlp.output_linear"),
];
const GEMMA_RENAMES: [(&str, &str); 3] = [
    ("post_attention_norm", "post_attention_layernorm"),
    ("ffn_norm", "pre_feedforward_layernorm"),
    ("post_ffw_norm", "post_feedforward_layernorm"),
];
const GPT_OSS_RENAMES: [(&str, &str); 3] = [
    ("post_attention_norm", "post_attention_layernorm"),
    ("attn_sinks", "self_attn.sinks"),
    ("ffn_gate_inp", "mlp.router"),
];

pub struct Folder {
    pub config: serde_json::Value,
    pub tensors: BTreeMap<String, Tensor>,
}

impl Folder {
    /// The same weights as one of the tiny models.
    pub fn of(gguf: &Gguf) -> Self {
        let Value::String(architecture) = &gguf.metadata["general.architecture"] else {
            panic!("the architecture is not a string");
        };
        let mut gguf = gguf.clone();
        let config = config(architecture, &gguf);
        if architecture == "llama" || architecture.starts_with("granite") {
            separate_rope_halves(&mut gguf);
        }
        if architecture.starts_with("qwen35") {
            restore_delta_net(&mut gguf);
        }
        if architecture.contains("35") || architecture == "gemma3" {
            centre_norms(&mut gguf);
        }
        let own_renames: &[_] = match architecture.as_str() {
            "granitemoe" => {
                gguf.fuse_gate_up("_exps").fuse_gate_up("_shexp");
                &GRANITE_RENAMES
            }
            "gpt-oss" => {
                restore_gpt_oss(&mut gguf);
                &GPT_OSS_RENAMES
            }
            "gemma3" => &GEMMA_RENAMES,
            "llama" => &MIXTRAL_RENAMES,
            "step35" => &STEP_RENAMES,
            _ => &QWEN_RENAMES,
        };
        let renames = BTreeMap::from_iter(RENAMES.iter().chain(own_renames).copied());
        let mut tensors = BTreeMap::new();
        for (name, mut tensor) in gguf.tensors {
            let parts = (name.split('.')).map(|part| renames.get(part).copied().unwrap_or(part));
            let name = parts
                .collect::<Vec<_>>()
                .join(".")
                .replace("_bias.bias", "_bias");
            let name = rename_draft(architecture, name);
            tensor.kind = Kind::F32;
            if !name.contains('#') {
                tensors.insert(name, tensor);
                continue;
            }
            for (expert, values) in tensor.values.chunks(HIDDEN * WIDTH).enumerate() {
                let matrix = Tensor {
                    kind: tensor.kind,
                    dims: tensor.dims[..2].to_vec(),
                    values: values.to_vec(),
                };
                tensors.insert(name.replace('#', &expert.to_string()), matrix);
            }
        }
        Self { config, tensors }
    }

    pub fn write(&self, path: impl AsRef<Path>) {
        self.write_shards(path, 1);
    }

    pub fn write_shards(&self, path: impl AsRef<Path>, shards: usize) {
        let write = |name: &str, bytes: &[u8]| fs::write(path.as_ref().join(name), bytes).unwrap();
        fs::create_dir_all(&path).unwrap();
        write("config.json", self.config.to_string().as_bytes());
        for (name, json) in vocabulary::files() {
            write(name, json.to_string().as_bytes());
        }
        let mut index = json!({"weight_map": {}});
        for shard in 0..shards {
            let file = match shards {
                1 => "model.safetensors".to_owned(),
                _ => format!("model-{:05}-of-{shards:05}.safetensors", shard + 1),
            };
            let tensors: Vec<_> = self.tensors.iter().skip(shard).step_by(shards).collect();
            for (name, _) in &tensors {
                index["weight_map"][name] = json!(file);
            }
            write(&file, &serialize(&tensors));
        }
        if shards > 1 {
            write("model.safetensors.index.json", index.to_string().as_bytes());
        }
    }
}

impl Gguf {
    /// Replaces `ffn_gate<suffix>` and `ffn_up<suffix>` with `ffn_gate_up<suffix>`.
    pub fn fuse_gate_up(&mut self, suffix: &str) -> &mut Self {
        for layer in 0..LAYERS {
            let name = |part| format!("blk.{layer}.ffn_{part}{suffix}.weight");
            let [gate, up] = ["gate", "up"].map(|part| self.tensors.remove(&name(part)).unwrap());
            let [gates, ups] = [&gate, &up].map(|stack| stack.values.chunks(HIDDEN * WIDTH));
            let values = gates.zip(ups).flat_map(|(gate, up)| [gate, up].concat());
            let dims = [&[HIDDEN, 2 * WIDTH], &gate.dims[2..]].concat();
            self.add(&name("gate_up"), Kind::Q8_0, &dims, values.collect());
        }
        self
    }
}

/// Qwen keeps its draft block apart from the layers, and Step goes on counting them.
fn rename_draft(architecture: &str, name: String) -> String {
    let renames: &[_] = match architecture {
        "step35" => &[
            ("nextn.shared_head_norm", "transformer.shared_head.norm"),
            ("nextn.shared_head_head", "transformer.shared_head.output"),
            ("nextn.", ""),
        ],
        "qwen35" | "qwen35moe" => &[
            ("model.layers.2.nextn.eh_proj", "mtp.fc"),
            ("model.layers.2.nextn.enorm", "mtp.pre_fc_norm_embedding"),
            ("model.layers.2.nextn.hnorm", "mtp.pre_fc_norm_hidden"),
            ("model.layers.2.nextn.shared_head_norm", "mtp.norm"),
            ("model.layers.2.", "mtp.layers.0."),
        ],
        _ => &[],
    };
    (renames.iter()).fold(name, |name, (old, new)| name.replace(old, new))
}

/// Within each query and key head, the even rows come first and then the odd ones.
fn separate_rope_halves(gguf: &mut Gguf) {
    for (name, tensor) in &mut gguf.tensors {
        if name.contains(".attn_q.") || name.contains(".attn_k.") {
            let k = if name.ends_with("bias") { 1 } else { HIDDEN };
            for head in tensor.values.chunks_mut(HEAD_SIZE * k) {
                let rows = |first| head.chunks(k).skip(first).step_by(2);
                let reordered: Vec<f32> = rows(0).chain(rows(1)).flatten().copied().collect();
                head.copy_from_slice(&reordered);
            }
        }
    }
}

fn centre_norms(gguf: &mut Gguf) {
    for (name, tensor) in &mut gguf.tensors {
        if name.contains("norm") && !name.contains("ssm_norm") {
            tensor.values.iter_mut().for_each(|x| *x -= 1.0);
        }
    }
}

/// Value heads that share a key head become neighbours.
fn restore_delta_net(gguf: &mut Gguf) {
    let (directions, group) = (2 * KEY_HEADS * STATE_SIZE, VALUE_HEADS / KEY_HEADS);
    // Each tensor's values before its first value head, and those of one head.
    for (name, skipped, length) in [
        ("attn_qkv.weight", directions * HIDDEN, STATE_SIZE * HIDDEN),
        ("ssm_conv1d.weight", directions * TAPS, STATE_SIZE * TAPS),
        ("attn_gate.weight", 0, STATE_SIZE * HIDDEN),
        ("ssm_beta.weight", 0, HIDDEN),
        ("ssm_alpha.weight", 0, HIDDEN),
        ("ssm_a", 0, 1),
        ("ssm_dt.bias", 0, 1),
        ("ssm_out.weight", 0, STATE_SIZE),
    ] {
        let values = &mut gguf.tensor(&format!("blk.0.{name}")).values[skipped..];
        for heads in values.chunks_mut(VALUE_HEADS * length) {
            let head =
                |at: usize| &heads[(at % group * KEY_HEADS + at / group) * length..][..length];
            let reordered = (0..VALUE_HEADS).map(head).collect::<Vec<_>>().concat();
            heads.copy_from_slice(&reordered);
        }
    }
    gguf.tensor("blk.0.ssm_conv1d.weight").dims.insert(1, 1);
    (gguf.tensor("blk.0.ssm_a").values.iter_mut()).for_each(|x| *x = (-*x).ln());
    for (name, tensor) in &mut gguf.tensors {
        if name.contains("ffn_gate_inp_shexp") {
            tensor.dims.push(1);
        }
    }
}

/// Its experts have a row for each input, in which gates and ups take turns.
fn restore_gpt_oss(gguf: &mut Gguf) {
    for layer in 0..LAYERS {
        let name = |part: &str| format!("blk.{layer}.{part}");
        let sinks = gguf.tensors.remove(&name("attn_sinks.weight")).unwrap();
        gguf.tensors.insert(name("attn_sinks"), sinks);
        for (joined, parts, [k, n]) in [
            ("gate_up", &["gate", "up"][..], [HIDDEN, 2 * WIDTH]),
            ("down", &["down"], [WIDTH, HIDDEN]),
        ] {
            for (old, new, dims, k) in [
                ("weight", "", &[n, k, EXPERTS][..], k),
                ("bias", "_bias", &[n, EXPERTS], 1),
            ] {
                let take = |part| {
                    gguf.tensors
                        .remove(&name(&format!("ffn_{part}_exps.{old}")))
                };
                let stacks = Vec::from_iter(parts.iter().filter_map(take));
                let value = |at: usize| {
                    let (expert, input, output) = (at / (n * k), at / n % k, at % n);
                    let row = (expert * n + output) / parts.len();
                    stacks[output % parts.len()].values[row * k + input]
                };
                let values = (0..n * k * EXPERTS).map(value).collect();
                let name = name(&format!("mlp.experts.{joined}_proj{new}"));
                gguf.add(&name, Kind::F32, dims, values);
            }
        }
    }
}

fn config(architecture: &str, gguf: &Gguf) -> serde_json::Value {
    let mut config = json!({
        "hidden_act": "silu",
        "hidden_size": HIDDEN,
        "intermediate_size": WIDTH,
        "num_hidden_layers": LAYERS,
        "num_attention_heads": HEADS,
        "num_key_value_heads": KV_HEADS,
        "head_dim": HEAD_SIZE,
        "max_position_embeddings": CONTEXT,
        "rms_norm_eps": EPSILON,
        "rope_theta": ROPE_BASE,
        "tie_word_embeddings": !gguf.tensors.contains_key("output.weight"),
        "vocab_size": VOCABULARY,
        "eos_token_id": END_OF_TURN,
    });
    let has_experts = gguf.tensors.contains_key("blk.1.ffn_gate_inp.weight");
    let own = match architecture {
        "llama" if has_experts => json!({"model_type": "mixtral", "num_local_experts": EXPERTS}),
        "llama" if gguf.tensors.contains_key("blk.0.ffn_up.bias") => {
            json!({"model_type": "llama", "attention_bias": true, "mlp_bias": true})
        }
        "granitemoe" => json!({
            "model_type": "granitemoeshared",
            "num_local_experts": EXPERTS,
            "shared_intermediate_size": WIDTH,
        }),
        "qwen3moe" => json!({
            "model_type": "qwen3_moe",
            "num_experts": EXPERTS,
            "moe_intermediate_size": WIDTH,
            "norm_topk_prob": true,
        }),
        "qwen35" => json!({"model_type": "qwen3_5_text"}),
        "qwen35moe" => json!({
            "model_type": "qwen3_5_moe_text",
            "num_experts": EXPERTS,
            "moe_intermediate_size": WIDTH,
            "shared_expert_intermediate_size": WIDTH,
        }),
        "step35" => json!({
            "model_type": "step3p5",
            "layer_types": ["full_attention", "sliding_attention"],
            "sliding_window": 5,
            "attention_other_setting": {"num_attention_heads": 6},
            "rope_theta": [ROPE_BASE, 50.0],
            "partial_rotary_factors": [0.5, 1.0],
            "rope_scaling": {"rope_type": "linear", "factor": 2.0},
            "moe_layers_enum": "1",
            "moe_num_experts": EXPERTS,
            "moe_intermediate_size": WIDTH,
            "share_expert_dim": WIDTH,
            "moe_router_scaling_factor": 3.0,
            "swiglu_limits": [0.0, 0.5],
            "swiglu_limits_shared": [0.75, 0.25],
        }),
        "gemma3" => json!({
            "model_type": "gemma3_text",
            "sliding_window": 5,
            "sliding_window_pattern": 2,
            "query_pre_attn_scalar": HEAD_SIZE,
            "rope_local_base_freq": 50.0,
            "rope_scaling": {"rope_type": "linear", "factor": 2.0},
            "final_logit_softcapping": 3.0,
        }),
        "gpt-oss" => json!({
            "model_type": "gpt_oss",
            "sliding_window": 5,
            "num_local_experts": EXPERTS,
            "rope_scaling": {
                "rope_type": "yarn",
                "factor": 4.0,
                "original_max_position_embeddings": 256,
                "truncate": false,
            },
        }),
        _ => json!({"model_type": architecture}),
    };
    for (key, value) in own.as_object().unwrap() {
        config[key] = value.clone();
    }
    if has_experts {
        config["num_experts_per_tok"] = json!(EXPERTS_USED);
    }
    if architecture.starts_with("granite") {
        for (_, key, scale) in GRANITE_SCALES {
            config[key] = json!(scale);
        }
    }
    if architecture.starts_with("qwen35") {
        config["full_attention_interval"] = json!(2);
        config["linear_num_key_heads"] = json!(KEY_HEADS);
        config["linear_num_value_heads"] = json!(VALUE_HEADS);
        config["linear_key_head_dim"] = json!(STATE_SIZE);
        config["linear_value_head_dim"] = json!(STATE_SIZE);
        config["linear_conv_kernel_dim"] = json!(TAPS);
    }
    config
}

fn serialize(tensors: &[(&String, &Tensor)]) -> Vec<u8> {
    let encoded: Vec<_> = tensors.iter().map(|(_, it)| it.encode().1).collect();
    let views = tensors.iter().zip(&encoded).map(|((name, tensor), bytes)| {
        let dtype = match tensor.kind {
            Kind::F16 => Dtype::F16,
            Kind::I64 => Dtype::I64,
            _ => Dtype::F32,
        };
        let shape = tensor.dims.iter().rev().copied().collect();
        (name, TensorView::new(dtype, shape, bytes).unwrap())
    });
    safetensors::serialize(views, None).unwrap()
}
