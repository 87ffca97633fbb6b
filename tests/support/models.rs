//! One tiny model of each architecture. Every weight is a small multiple of a power of two, so
//! that all the types hold it exactly.

use super::Kind::{self, F16, F32, Mxfp4, Q4_0, Q8_0};
use super::{Gguf, VOCABULARY, Value, vocabulary};

pub const CONTEXT: usize = 512;
pub const HIDDEN: usize = 64;
pub(super) const LAYERS: usize = 2;
pub(super) const HEADS: usize = 4;
pub(super) const KV_HEADS: usize = 2;
/// Not `HIDDEN / HEADS`, so that a mix-up shows.
pub(super) const HEAD_SIZE: usize = 64;
/// Of the dense block, of each expert, and of the shared expert.
pub(super) const WIDTH: usize = 96;
pub(super) const EXPERTS: usize = 6;
pub(super) const EXPERTS_USED: usize = 3;
pub(super) const EPSILON: f32 = 1e-5;
pub(super) const ROPE_BASE: f32 = 500.0;
/// DeltaNet's. Equal counts would hide how the heads pair up.
pub(super) const KEY_HEADS: usize = 2;
pub(super) const VALUE_HEADS: usize = 6;
pub(super) const STATE_SIZE: usize = 16;
pub(super) const TAPS: usize = 4;
/// The GGUF key, the key in `config.json` and the value.
pub(super) const GRANITE_SCALES: [(&str, &str, f32); 4] = [
    ("embedding_scale", "embedding_multiplier", 3.0),
    ("attention.scale", "attention_multiplier", 0.0625),
    ("residual_scale", "residual_multiplier", 0.75),
    ("logit_scale", "logits_scaling", 1.5),
];

/// Dense, with a head of its own.
pub fn llama() -> Gguf {
    let mut model = Maker::new("llama", 1);
    model.matrix("output", Q8_0, &[HIDDEN, VOCABULARY]);
    model.feed_forward("", &[]);
    model.gguf
}

pub fn llama_with_biases() -> Gguf {
    let mut gguf = llama();
    for part in [
        "attn_q",
        "attn_k",
        "attn_v",
        "attn_output",
        "ffn_gate",
        "ffn_up",
        "ffn_down",
    ] {
        for layer in 0..2 {
            let weight = gguf.tensor(&format!("blk.{layer}.{part}.weight"));
            let bias = weight.values[..weight.dims[1]].to_vec();
            let name = format!("blk.{layer}.{part}.bias");
            gguf.add(&name, Kind::F32, &[bias.len()], bias);
        }
    }
    gguf
}

/// With a tied head and a shared expert.
pub fn granite_moe() -> Gguf {
    let mut model = Maker::new("granitemoe", 2);
    for (key, _, scale) in GRANITE_SCALES {
        model.gguf.set(&format!("granitemoe.{key}"), scale);
    }
    model.experts();
    model.size("expert_shared_feed_forward_length", WIDTH);
    model.feed_forward("_shexp", &[]);
    model.gguf
}

pub fn qwen3_moe() -> Gguf {
    let mut model = Maker::new("qwen3moe", 3);
    model.matrix("output", F16, &[HIDDEN, VOCABULARY]);
    model.size("expert_feed_forward_length", WIDTH);
    model.experts();
    model.head_norms();
    model.gguf
}

pub fn llama_moe() -> Gguf {
    let mut model = Maker::new("llama", 4);
    model.matrix("output", Q8_0, &[HIDDEN, VOCABULARY]);
    model.experts();
    model.gguf
}

pub fn granite() -> Gguf {
    let mut model = Maker::new("granite", 5);
    for (key, _, scale) in GRANITE_SCALES {
        model.set(key, scale);
    }
    model.feed_forward("", &[]);
    model.gguf
}

pub fn qwen2() -> Gguf {
    let mut model = Maker::new("qwen2", 6);
    model.feed_forward("", &[]);
    for layer in 0..LAYERS {
        for (part, heads) in [("q", HEADS), ("k", KV_HEADS), ("v", KV_HEADS)] {
            model.vector(
                &format!("blk.{layer}.attn_{part}.bias"),
                heads * HEAD_SIZE,
                0.0,
            );
        }
    }
    model.gguf
}

pub fn qwen3() -> Gguf {
    let mut model = Maker::new("qwen3", 7);
    model.feed_forward("", &[]);
    model.head_norms();
    model.gguf
}

/// A DeltaNet layer, then an attention layer.
pub fn qwen35() -> Gguf {
    let mut model = Maker::hybrid("qwen35", 8);
    model.feed_forward("", &[]);
    model.gguf
}

pub fn qwen35_moe() -> Gguf {
    let mut model = Maker::hybrid("qwen35moe", 9);
    model.experts_with_a_shared_one();
    for layer in 0..LAYERS {
        model.matrix(&format!("blk.{layer}.ffn_gate_inp_shexp"), F32, &[HIDDEN]);
    }
    model.gguf
}

/// A full, dense layer, then one with a window of 5, more heads and experts.
pub fn step35() -> Gguf {
    let mut model = Maker::new("step35", 10);
    model.matrix("output", Q8_0, &[HIDDEN, VOCABULARY]);
    model.head_norms();
    model.feed_forward("", &[]);
    model.experts_with_a_shared_one();
    model.gguf.tensors.retain(|name, _| {
        let of_experts = ["_exps", "_shexp", "_inp"]
            .iter()
            .any(|it| name.contains(it));
        !name.contains(".ffn_") || name.contains("norm") || of_experts == name.starts_with("blk.1.")
    });
    model.vector("blk.1.exp_probs_b.bias", EXPERTS, 0.0);
    for (layer, heads) in [HEADS, 6].into_iter().enumerate() {
        let name = |part| format!("blk.{layer}.attn_{part}");
        model.matrix(&name("q"), Q4_0, &[HIDDEN, heads * HEAD_SIZE]);
        model.matrix(&name("gate"), Q8_0, &[HIDDEN, heads]);
        model.matrix(&name("output"), Q4_0, &[heads * HEAD_SIZE, HIDDEN]);
    }
    model.set("attention.head_count", vec![HEADS as u32, 6]);
    model.set("attention.sliding_window", 5u32);
    model.set("attention.sliding_window_pattern", vec![false, true]);
    model.set("rope.freq_base_swa", 50.0);
    model.set("rope.scaling.factor", 2.0);
    model.set("expert_weights_norm", true);
    model.set("expert_weights_scale", 3.0);
    model.set("swiglu_clamp_exp", vec![0.0, 0.5]);
    model.set("swiglu_clamp_shexp", vec![0.75, 0.25]);
    model.gguf
}

/// A layer with a window of 5 and a RoPE of its own, then a full one. Its logits are capped.
pub fn gemma3() -> Gguf {
    let mut model = Maker::new("gemma3", 12);
    model.head_norms();
    model.feed_forward("", &[]);
    for layer in 0..LAYERS {
        model.norm(&format!("blk.{layer}.post_attention_norm"), HIDDEN);
        model.norm(&format!("blk.{layer}.post_ffw_norm"), HIDDEN);
    }
    model.size("attention.sliding_window", 5);
    model.size("attention.sliding_window_pattern", 2);
    model.set("rope.freq_base_swa", 50.0);
    model.set("rope.scaling.factor", 2.0);
    model.set("final_logit_softcapping", 3.0);
    model.gguf
}

/// A layer with a window of 5, then a full one. Its experts are MXFP4, with biases that pass the
/// clamp.
pub fn gpt_oss() -> Gguf {
    let mut model = Maker::new("gpt-oss", 13);
    model.matrix("output", Q8_0, &[HIDDEN, VOCABULARY]);
    model.experts();
    for layer in 0..LAYERS {
        let name = |part: &str| format!("blk.{layer}.{part}");
        let norm = model.gguf.tensors.remove(&name("ffn_norm.weight")).unwrap();
        (model.gguf.tensors).insert(name("post_attention_norm.weight"), norm);
        model.vector(&name("attn_sinks.weight"), HEADS, 1.0);
        for part in ["attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate_inp"] {
            let width = model.gguf.tensor(&name(&format!("{part}.weight"))).dims[1];
            model.vector(&name(&format!("{part}.bias")), width, 0.0);
        }
        for (part, bias_gain, gain) in [
            ("gate", 20.0, 1.0),
            ("up", 20.0, 1.0),
            ("down", 1.0, 0.0625),
        ] {
            let stack = model.gguf.tensor(&name(&format!("ffn_{part}_exps.weight")));
            stack.kind = Mxfp4;
            for value in &mut stack.values {
                let fits = ![5.0, 7.0, 10.0, 14.0].contains(&(value.abs() * 64.0));
                *value *= if fits { gain } else { 0.0 };
            }
            let dims = [stack.dims[1], EXPERTS];
            let bias = (0..dims[0] * EXPERTS).map(|_| bias_gain * model.code() / 16.0);
            let (name, bias) = (name(&format!("ffn_{part}_exps.bias")), bias.collect());
            model.gguf.add(&name, F32, &dims, bias);
        }
    }
    model.size("attention.sliding_window", 5);
    model.set("rope.scaling.type", "yarn");
    model.set("rope.scaling.factor", 4.0);
    model.size("rope.scaling.original_context_length", 256);
    model.gguf
}

/// With a draft block that has no head of its own.
pub fn qwen35_mtp() -> Gguf {
    Maker::with_drafts(qwen35(), "qwen35", &[1]).gguf
}

pub fn qwen35_moe_mtp() -> Gguf {
    let mut model = Maker::with_drafts(qwen35_moe(), "qwen35moe", &[1]);
    model.norm("blk.2.nextn.shared_head_norm", HIDDEN);
    model.gguf
}

/// With three windowed draft blocks, each with a head. The last has experts and an embedding.
pub fn step35_mtp() -> Gguf {
    let mut model = Maker::with_drafts(step35(), "step35", &[0, 0, 1]);
    for layer in LAYERS..LAYERS + 3 {
        let name = |part| format!("blk.{layer}.nextn.shared_head_{part}");
        model.norm(&name("norm"), HIDDEN);
        model.matrix(&name("head"), Q8_0, &[HIDDEN, VOCABULARY]);
    }
    model.matrix("blk.4.nextn.embed_tokens", Q8_0, &[HIDDEN, VOCABULARY]);
    for (key, value) in &mut model.gguf.metadata {
        if let (true, Value::Array(by_layer)) = (key.starts_with("step35."), value) {
            by_layer.resize(LAYERS + 3, by_layer[1].clone());
        }
    }
    model.gguf
}

/// Two tokens that a [`repetitive`] model draws often, and one that it draws now and then.
pub const FAVOURITES: [u32; 3] = [100, 101, 102];

/// The model with a bias on every head, so that its text repeats itself and drafts are often right.
pub fn repetitive(mut gguf: Gguf) -> Gguf {
    let embedding = gguf.tensors["token_embd.weight"].clone();
    (gguf.tensors.entry("output.weight".into())).or_insert(embedding);
    let mut bias = vec![0.0; VOCABULARY];
    for (token, value) in FAVOURITES.into_iter().zip([60.0, 60.0, 55.0]) {
        bias[token as usize] = value;
    }
    for name in gguf.tensors.clone().into_keys() {
        if name == "output.weight" || name.ends_with("shared_head_head.weight") {
            gguf.add(
                &name.replace("weight", "bias"),
                F32,
                &[VOCABULARY],
                bias.clone(),
            );
        }
    }
    gguf
}

struct Maker {
    gguf: Gguf,
    architecture: &'static str,
    state: u64,
}

impl Maker {
    /// The parts that all architectures have.
    fn new(architecture: &'static str, seed: u64) -> Self {
        let mut gguf = Gguf::default();
        let key = |name| format!("{architecture}.{name}");
        gguf.set("general.architecture", architecture)
            .set(&key("attention.layer_norm_rms_epsilon"), EPSILON)
            .set(&key("rope.freq_base"), ROPE_BASE);
        vocabulary::add_to(&mut gguf);
        let mut model = Self {
            gguf,
            architecture,
            state: seed,
        };
        model.size("block_count", LAYERS);
        model.size("context_length", CONTEXT);
        model.size("embedding_length", HIDDEN);
        model.size("feed_forward_length", WIDTH);
        model.size("attention.head_count", HEADS);
        model.size("attention.head_count_kv", KV_HEADS);
        model.size("attention.key_length", HEAD_SIZE);
        model.size("attention.value_length", HEAD_SIZE);
        model.matrix("token_embd", Q8_0, &[HIDDEN, VOCABULARY]);
        model.norm("output_norm", HIDDEN);
        for layer in 0..LAYERS {
            let name = |part| format!("blk.{layer}.{part}");
            model.norm(&name("attn_norm"), HIDDEN);
            model.matrix(&name("attn_q"), Q4_0, &[HIDDEN, HEADS * HEAD_SIZE]);
            model.matrix(&name("attn_k"), Q8_0, &[HIDDEN, KV_HEADS * HEAD_SIZE]);
            let kind = [F16, Q4_0][layer % 2];
            model.matrix(&name("attn_v"), kind, &[HIDDEN, KV_HEADS * HEAD_SIZE]);
            let kind = [Q4_0, F32][layer % 2];
            model.matrix(&name("attn_output"), kind, &[HEADS * HEAD_SIZE, HIDDEN]);
            model.norm(&name("ffn_norm"), HIDDEN);
        }
        model
    }

    fn hybrid(architecture: &'static str, seed: u64) -> Self {
        let mut model = Self::new(architecture, seed);
        let (width, channels) = (
            VALUE_HEADS * STATE_SIZE,
            (2 * KEY_HEADS + VALUE_HEADS) * STATE_SIZE,
        );
        model.head_norms();
        model.gguf.tensors.retain(|name, _| {
            !name.contains("ffn_norm")
                && (!name.starts_with("blk.0.") || name.contains("attn_norm"))
        });
        for layer in 0..LAYERS {
            model.norm(&format!("blk.{layer}.post_attention_norm"), HIDDEN);
        }
        model.matrix("blk.0.attn_qkv", Q8_0, &[HIDDEN, channels]);
        model.matrix("blk.0.attn_gate", Q4_0, &[HIDDEN, width]);
        model.matrix("blk.0.ssm_beta", F32, &[HIDDEN, VALUE_HEADS]);
        model.matrix("blk.0.ssm_alpha", F32, &[HIDDEN, VALUE_HEADS]);
        model.matrix("blk.0.ssm_conv1d", F32, &[TAPS, channels]);
        model.vector("blk.0.ssm_a", VALUE_HEADS, -0.5);
        model.vector("blk.0.ssm_dt.bias", VALUE_HEADS, -1.0);
        model.norm("blk.0.ssm_norm", STATE_SIZE);
        model.matrix("blk.0.ssm_out", Q8_0, &[width, HIDDEN]);
        model.matrix("blk.1.attn_q", Q4_0, &[HIDDEN, 2 * HEADS * HEAD_SIZE]);
        model.size("full_attention_interval", 2);
        model.size("rope.dimension_count", HEAD_SIZE / 4);
        model.set("rope.dimension_sections", vec![3u32, 3, 2, 0]);
        model.size("ssm.group_count", KEY_HEADS);
        model.size("ssm.time_step_rank", VALUE_HEADS);
        model.size("ssm.state_size", STATE_SIZE);
        model.size("ssm.inner_size", width);
        model.size("ssm.conv_kernel", TAPS);
        model
    }

    /// Each block has layer 1's kind of attention, and the kind of feed-forward of its layer in `like`.
    fn with_drafts(gguf: Gguf, architecture: &'static str, like: &[usize]) -> Self {
        let mut model = Self {
            gguf,
            architecture,
            state: 11,
        };
        model.size("block_count", LAYERS + like.len());
        model.size("nextn_predict_layers", like.len());
        for (layer, &like) in (LAYERS..).zip(like) {
            for (name, mut tensor) in model.gguf.tensors.clone() {
                let source = if name.contains(".attn_") { 1 } else { like };
                if let Some(part) = name.strip_prefix(&format!("blk.{source}.")) {
                    // Whole blocks of 32 move, so that their type still holds them exactly.
                    let shift = 32 * (2 * layer + 1) % tensor.values.len();
                    tensor.values.rotate_left(shift);
                    (model.gguf.tensors).insert(format!("blk.{layer}.{part}"), tensor);
                }
            }
            let name = |part| format!("blk.{layer}.nextn.{part}");
            model.matrix(&name("eh_proj"), Q8_0, &[2 * HIDDEN, HIDDEN]);
            model.norm(&name("enorm"), HIDDEN);
            model.norm(&name("hnorm"), HIDDEN);
        }
        model
    }

    fn head_norms(&mut self) {
        for layer in 0..LAYERS {
            self.norm(&format!("blk.{layer}.attn_q_norm"), HEAD_SIZE);
            self.norm(&format!("blk.{layer}.attn_k_norm"), HEAD_SIZE);
        }
    }

    fn experts_with_a_shared_one(&mut self) {
        self.experts();
        self.size("expert_feed_forward_length", WIDTH);
        self.size("expert_shared_feed_forward_length", WIDTH);
        self.feed_forward("_shexp", &[]);
    }

    fn experts(&mut self) {
        self.size("expert_count", EXPERTS);
        self.size("expert_used_count", EXPERTS_USED);
        for layer in 0..LAYERS {
            let name = format!("blk.{layer}.ffn_gate_inp");
            self.matrix(&name, F32, &[HIDDEN, EXPERTS]);
        }
        self.feed_forward("_exps", &[EXPERTS]);
    }

    /// In the second layer, gate and up differ in type.
    fn feed_forward(&mut self, suffix: &str, stack: &[usize]) {
        for layer in 0..LAYERS {
            for (part, kind, dims) in [
                ("gate", Q4_0, [HIDDEN, WIDTH]),
                ("up", [Q4_0, Q8_0][layer % 2], [HIDDEN, WIDTH]),
                ("down", Q8_0, [WIDTH, HIDDEN]),
            ] {
                let name = format!("blk.{layer}.ffn_{part}{suffix}");
                self.matrix(&name, kind, &[&dims, stack].concat());
            }
        }
    }

    fn size(&mut self, key: &str, size: usize) {
        self.set(key, size as u32);
    }

    fn set(&mut self, key: &str, value: impl Into<Value>) {
        self.gguf
            .set(&format!("{}.{key}", self.architecture), value);
    }

    fn matrix(&mut self, stem: &str, kind: Kind, dims: &[usize]) {
        let mut values = Vec::new();
        for _ in 0..dims.iter().product::<usize>() / 32 {
            let step = if self.code() > 0.0 { 32.0 } else { 64.0 };
            values.extend((0..32).map(|_| self.code() / step));
        }
        self.gguf.add(&format!("{stem}.weight"), kind, dims, values);
    }

    fn norm(&mut self, stem: &str, width: usize) {
        self.vector(&format!("{stem}.weight"), width, 1.0);
    }

    fn vector(&mut self, name: &str, width: usize, mean: f32) {
        let values = (0..width).map(|_| mean + self.code() / 16.0).collect();
        self.gguf.add(name, F32, &[width], values);
    }

    /// A whole number from -7 to 7, from a linear congruential generator.
    fn code(&mut self) -> f32 {
        self.state = (self.state.wrapping_mul(6_364_136_223_846_793_005)).wrapping_add(1);
        ((self.state >> 33) % 15) as f32 - 7.0
    }
}
