//! What GGUF and Hugging Face checkpoints call each tensor, without the `.weight` at the end.

/// Stands for the expert's number, in checkpoints that have a tensor for each expert.
pub const EXPERT: &str = "{expert}";

/// Stands in place of `model.` in most checkpoints that also hold a vision model.
pub const NESTED: &str = "model.language_model.";

/// A tensor's spellings, without the prefix of its layer.
pub struct Part {
    gguf: &'static [&'static str],
    hugging_face: &'static [&'static str],
}

/// A tensor's spellings in full.
pub struct Name {
    pub gguf: Vec<String>,
    pub hugging_face: Vec<String>,
    /// In a Hugging Face checkpoint that has [`NESTED`] tensors.
    pub nested: Vec<String>,
}

impl Part {
    pub fn global(&self) -> Name {
        self.prefixed("", "")
    }

    pub fn at(&self, layer: usize) -> Name {
        self.prefixed(&format!("blk.{layer}."), &format!("model.layers.{layer}."))
    }

    fn prefixed(&self, gguf: &str, hugging_face: &str) -> Name {
        let join = |prefix, stems: &[&str]| stems.iter().map(|s| format!("{prefix}{s}")).collect();
        let hugging_face: Vec<String> = join(hugging_face, self.hugging_face);
        let nest = |name: &String| name.replacen("model.", NESTED, 1);
        Name {
            gguf: join(gguf, self.gguf),
            nested: hugging_face.iter().map(nest).collect(),
            hugging_face,
        }
    }
}

const fn part(gguf: &'static [&'static str], hugging_face: &'static [&'static str]) -> Part {
    Part { gguf, hugging_face }
}

pub const EMBEDDING: Part = part(&["token_embd"], &["model.embed_tokens"]);
pub const OUTPUT_NORM: Part = part(&["output_norm"], &["model.norm"]);
pub const OUTPUT: Part = part(&["output"], &["lm_head"]);
pub const ROPE_DIVISORS: Part = part(&["rope_freqs"], &[]);
pub const SHORT_DIVISORS: Part = part(&["rope_factors_short"], &[]);
pub const LONG_DIVISORS: Part = part(&["rope_factors_long"], &[]);

pub const ATTENTION_NORM: Part = part(&["attn_norm"], &["input_layernorm"]);
pub const QUERY: Part = part(&["attn_q"], &["self_attn.q_proj"]);
pub const KEY: Part = part(&["attn_k"], &["self_attn.k_proj"]);
pub const VALUE: Part = part(&["attn_v"], &["self_attn.v_proj"]);
pub const QUERY_KEY_VALUE: Part = part(&["attn_qkv"], &[]);
pub const QUERY_NORM: Part = part(&["attn_q_norm"], &["self_attn.q_norm"]);
pub const KEY_NORM: Part = part(&["attn_k_norm"], &["self_attn.k_norm"]);
pub const ATTENTION_OUTPUT: Part = part(&["attn_output"], &["self_attn.o_proj"]);
pub const HEAD_GATE: Part = part(&["attn_gate"], &["self_attn.g_proj"]);

pub const DELTA_U: Part = part(&["attn_qkv"], &["linear_attn.in_proj_qkv"]);
pub const DELTA_Z: Part = part(&["attn_gate"], &["linear_attn.in_proj_z"]);
pub const DELTA_U_Z: Part = part(&["attn_qkv_gate"], &[]);
pub const BETA: Part = part(&["ssm_beta"], &["linear_attn.in_proj_b"]);
pub const ALPHA: Part = part(&["ssm_alpha"], &["linear_attn.in_proj_a"]);
pub const BETA_ALPHA: Part = part(&["ssm_beta_alpha"], &[]);
pub const ALPHA_BIAS: Part = part(&["ssm_dt.bias", "ssm_dt"], &["linear_attn.dt_bias"]);
pub const DECAY: Part = part(&["ssm_a"], &["linear_attn.A_log"]);
pub const CONVOLUTION: Part = part(&["ssm_conv1d"], &["linear_attn.conv1d"]);
pub const DELTA_NORM: Part = part(&["ssm_norm"], &["linear_attn.norm"]);
pub const DELTA_OUTPUT: Part = part(&["ssm_out"], &["linear_attn.out_proj"]);

pub const FEED_FORWARD_NORM: Part = part(
    &["ffn_norm", "post_attention_norm"],
    &["post_attention_layernorm"],
);
pub const ROUTER: Part = part(
    &["ffn_gate_inp"],
    &[
        "mlp.gate",
        "block_sparse_moe.router.layer",
        "block_sparse_moe.router",
        "block_sparse_moe.gate",
        "moe.gate",
    ],
);
pub const ROUTER_BIAS: Part = part(
    &["exp_probs_b.bias"],
    &["moe.router_bias", "mlp.gate.e_score_correction_bias"],
);
pub const SHARED_GATE: Part = part(&["ffn_gate_inp_shexp"], &["mlp.shared_expert_gate"]);

pub const DRAFT_EMBEDDING: Part = part(&["nextn.embed_tokens"], &["embed_tokens"]);
pub const DRAFT_EMBEDDING_NORM: Part = part(&["nextn.enorm"], &["enorm", "pre_fc_norm_embedding"]);
pub const DRAFT_HIDDEN_NORM: Part = part(&["nextn.hnorm"], &["hnorm", "pre_fc_norm_hidden"]);
pub const DRAFT_INPUT: Part = part(&["nextn.eh_proj"], &["eh_proj", "fc"]);
pub const DRAFT_OUTPUT_NORM: Part = part(
    &["nextn.shared_head_norm"],
    &["transformer.shared_head.norm", "norm"],
);
pub const DRAFT_OUTPUT: Part = part(
    &["nextn.shared_head_head"],
    &["transformer.shared_head.output"],
);

/// The name that a tensor under Qwen's `mtp.` would have if its block were layer `layer`.
pub fn draft_as_layer(name: &str, layer: usize, nested: bool) -> Option<String> {
    let name = name.strip_prefix("mtp.")?;
    let name = name.strip_prefix("layers.0.").unwrap_or(name);
    let model = if nested { NESTED } else { "model." };
    Some(format!("{model}layers.{layer}.{name}"))
}

pub struct FeedForward {
    pub gate: Part,
    pub up: Part,
    /// The gate's rows and then the up rows, in place of the two.
    pub gate_up: Part,
    pub down: Part,
}

pub const DENSE: FeedForward = FeedForward {
    gate: part(&["ffn_gate"], &["mlp.gate_proj"]),
    up: part(&["ffn_up"], &["mlp.up_proj"]),
    gate_up: part(&[], &[]),
    down: part(&["ffn_down"], &["mlp.down_proj"]),
};

pub const SHARED_EXPERT: FeedForward = FeedForward {
    gate: part(
        &["ffn_gate_shexp"],
        &[
            "mlp.shared_expert.gate_proj",
            "mlp.shared_experts.gate_proj",
            "share_expert.gate_proj",
        ],
    ),
    up: part(
        &["ffn_up_shexp"],
        &[
            "mlp.shared_expert.up_proj",
            "mlp.shared_experts.up_proj",
            "share_expert.up_proj",
        ],
    ),
    gate_up: part(&[], &["shared_mlp.input_linear"]),
    down: part(
        &["ffn_down_shexp"],
        &[
            "shared_mlp.output_linear",
            "mlp.shared_expert.down_proj",
            "mlp.shared_experts.down_proj",
            "share_expert.down_proj",
        ],
    ),
};

pub const EXPERTS: FeedForward = FeedForward {
    gate: part(
        &["ffn_gate_exps"],
        &[
            "block_sparse_moe.experts.{expert}.w1",
            "moe.gate_proj",
            "mlp.experts.{expert}.gate_proj",
        ],
    ),
    up: part(
        &["ffn_up_exps"],
        &[
            "block_sparse_moe.experts.{expert}.w3",
            "moe.up_proj",
            "mlp.experts.{expert}.up_proj",
        ],
    ),
    gate_up: part(
        &["ffn_gate_up_exps"],
        &[
            "mlp.experts.gate_up_proj",
            "block_sparse_moe.input_linear",
            "block_sparse_moe.experts.gate_up_proj",
        ],
    ),
    down: part(
        &["ffn_down_exps"],
        &[
            "block_sparse_moe.experts.{expert}.w2",
            "moe.down_proj",
            "mlp.experts.{expert}.down_proj",
            "mlp.experts.down_proj",
            "block_sparse_moe.output_linear",
            "block_sparse_moe.experts.down_proj",
        ],
    ),
};
