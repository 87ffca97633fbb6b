//! Whatever in a file would change the mathematics is used or refused, and defaults are the family's.

use serde_json::{Value, json};

use super::checkpoint::assert_error;
use super::plans::{assert_same_logits, exact_logits, largest_gap, plan_of, plan_of_folder};
use super::support::{self, Folder, Gguf, HIDDEN, Kind, VOCABULARY};

fn folder_with(gguf: &Gguf, changes: Value) -> Folder {
    let mut folder = Folder::of(gguf);
    for (key, value) in changes.as_object().unwrap() {
        folder.config[key] = value.clone();
    }
    folder
}

#[test]
fn attention_that_looks_both_ways_is_refused() {
    let mut gguf = support::llama();
    assert!(plan_of(gguf.set("llama.attention.causal", true)).is_ok());
    assert_error(
        plan_of(gguf.set("llama.attention.causal", false)),
        "llama.attention.causal is false",
    );
    let mut nested = Folder::of(&support::qwen35());
    nested.config =
        json!({"model_type": "qwen3_5", "is_causal": false, "text_config": nested.config});
    assert_error(plan_of_folder(&nested), "is_causal in config.json is false");
}

#[test]
fn settings_that_kgen_lacks_are_refused_together_by_name() {
    for (gguf, changes) in [
        (
            support::llama(),
            json!({"is_causal": false, "hidden_act": "gelu", "partial_rotary_factor": 0.5}),
        ),
        (
            support::qwen3_moe(),
            json!({"decoder_sparse_step": 2, "mlp_only_layers": [0]}),
        ),
        (
            support::qwen35(),
            json!({"attn_output_gate": false, "linear_value_head_dim": 32}),
        ),
        (
            support::step35(),
            json!({"moe_router_activation": "softmax", "norm_expert_weight": false}),
        ),
        (
            support::gemma3(),
            json!({
                "use_bidirectional_attention": true,
                "attn_logit_softcapping": 50.0,
                "hidden_activation": "relu",
                "layer_types": ["full_attention", "chunked_attention"],
            }),
        ),
    ] {
        let error = plan_of_folder(&folder_with(&gguf, changes.clone())).err();
        let error = error.unwrap().to_string();
        for key in changes.as_object().unwrap().keys() {
            assert!(error.contains(key), "no {key} in {error}");
        }
    }
}

#[test]
fn an_absent_key_takes_its_own_familys_default() {
    for (gguf, key, default) in [
        (support::llama(), "rope_theta", json!(1e4)),
        (support::llama(), "rms_norm_eps", json!(1e-6)),
        (support::llama_moe(), "rope_theta", json!(1e6)),
        (support::llama_moe(), "rms_norm_eps", json!(1e-5)),
        (support::llama_moe(), "num_experts_per_tok", json!(2)),
        (support::gemma3(), "query_pre_attn_scalar", json!(256)),
        (support::gemma3(), "rope_local_base_freq", json!(1e4)),
        (support::gemma3(), "sliding_window_pattern", json!(6)),
        (support::gpt_oss(), "rope_theta", json!(150_000)),
        (
            support::gpt_oss(),
            "rope_scaling",
            json!({
                "rope_type": "yarn",
                "factor": 32,
                "original_max_position_embeddings": 4096,
                "truncate": false,
            }),
        ),
    ] {
        let mut folder = folder_with(&gguf, json!({key: default}));
        let stated = exact_logits(plan_of_folder(&folder));
        folder.config.as_object_mut().unwrap().remove(key);
        assert!(exact_logits(plan_of_folder(&folder)) == stated, "{key}");
    }
}

#[test]
fn a_null_turns_a_default_off() {
    let mut folder = folder_with(&support::qwen3(), json!({"head_dim": null}));
    assert_error(plan_of_folder(&folder), "call for [64, 64]");
    folder.config.as_object_mut().unwrap().remove("head_dim");
    assert_error(plan_of_folder(&folder), "call for [512, 64]");
}

#[test]
fn each_way_to_state_a_window_gives_the_same_layers() {
    let logits = |changes| exact_logits(plan_of_folder(&folder_with(&support::qwen2(), changes)));
    let counted =
        logits(json!({"use_sliding_window": true, "sliding_window": 5, "max_window_layers": 1}));
    let layer_types = ["full_attention", "sliding_attention"];
    assert!(counted == logits(json!({"layer_types": layer_types, "sliding_window": 5})));
    let own = json!({"1": {"sliding_window": 5}});
    assert!(counted == logits(json!({"layer_types": layer_types, "per_layer_config": own})));
    let unused = logits(json!({"sliding_window": 5, "max_window_layers": 1}));
    assert!(unused == logits(json!({})) && largest_gap(&unused, &counted) > 0.1);

    let flags = vec![true, false];
    assert_same_logits(
        plan_of(support::gemma3().set("gemma3.attention.sliding_window_pattern", flags)),
        plan_of(&support::gemma3()),
    );
}

#[test]
fn a_tensor_that_the_family_does_not_know_is_refused_by_name() {
    for (name, length) in [
        ("blk.0.attn_q_norm.weight", 64),
        ("blk.0.attn_norm.bias", HIDDEN),
        ("blk.1.attn_sinks.weight", 4),
        ("blk.2.attn_norm.weight", HIDDEN),
    ] {
        let mut gguf = support::llama();
        gguf.add(name, Kind::F32, &[length], vec![1.0; length]);
        assert_error(
            plan_of(&gguf),
            &format!("llama.toml has no use for {name},"),
        );
    }
    let mut folder = Folder::of(&support::llama());
    let tensor = folder.tensors["lm_head.weight"].clone();
    folder.tensors.insert("score.weight".into(), tensor);
    assert_error(plan_of_folder(&folder), "no use for score.weight");
}

#[test]
fn a_tied_head_takes_the_heads_bias() {
    let bias = Vec::from_iter((0..VOCABULARY).map(|token| token as f32 / 64.0));
    let mut gguf = support::qwen2();
    let plain = exact_logits(plan_of(&gguf));
    gguf.add("output.bias", Kind::F32, &[VOCABULARY], bias.clone());
    let expected = Vec::from_iter(plain.iter().zip(bias.iter().cycle()).map(|(a, b)| a + b));
    assert!(largest_gap(&exact_logits(plan_of(&gguf)), &expected) < 1e-5);
}

#[test]
fn a_bias_that_a_family_needs_is_missed() {
    let mut gguf = support::gpt_oss();
    gguf.tensors.remove("blk.1.ffn_up_exps.bias");
    assert_error(plan_of(&gguf), "blk.1.ffn_up_exps.bias is missing");
}
