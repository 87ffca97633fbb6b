//! Hybrid and windowed models, their dialects of GGUF, and the state that their sequences keep.

use serde_json::json;

use super::checkpoint::assert_error;
use super::plans::{
    assert_same_logits, backend, exact_logits, largest_gap, logits, plan_of, plan_of_folder, tokens,
};
use super::support::{self, CONTEXT, Folder, Gguf, HIDDEN, Kind};
use crate::backend::cpu::{Activations, CpuBackend};
use crate::backend::gpu::footprint;
use crate::backend::{Capacity, KvType, Output};
use crate::engine::{Engine, Sequence};
use crate::ops::Graph;
use crate::ops::attention::Attention;
use crate::ops::product::{Routing, Scoring};
use crate::report::Silent;

#[test]
fn a_language_model_is_found_beside_a_vision_model() {
    let Folder { config, tensors } = Folder::of(&support::qwen35_moe());
    let nest =
        |(name, tensor): (String, _)| (name.replace("model.", "model.language_model."), tensor);
    let folder = Folder {
        config: json!({"model_type": "qwen3_5_moe", "text_config": config}),
        tensors: tensors.into_iter().map(nest).collect(),
    };
    assert_same_logits(plan_of_folder(&folder), plan_of(&support::qwen35_moe()));
}

#[test]
fn a_nested_model_may_have_its_prefix_first_and_vision_tensors_beside_it() {
    let Folder { config, tensors } = Folder::of(&support::gemma3());
    let eye = (
        "vision_tower.head.probe".to_owned(),
        tensors["model.norm.weight"].clone(),
    );
    let nest = |(name, tensor)| (format!("language_model.{name}"), tensor);
    let folder = Folder {
        config: json!({"model_type": "gemma3", "text_config": config}),
        tensors: tensors.into_iter().map(nest).chain([eye]).collect(),
    };
    assert_same_logits(plan_of_folder(&folder), plan_of(&support::gemma3()));
}

#[track_caller]
fn assert_dialect(model: fn() -> Gguf, change: impl FnOnce(&mut Gguf)) {
    let mut gguf = model();
    change(&mut gguf);
    assert_same_logits(plan_of(&gguf), plan_of(&model()));
}

#[test]
fn recurrent_layers_may_be_marked_by_flags_or_by_having_no_kv_heads() {
    for (key, value) in [
        ("qwen35.attention.head_count_kv", vec![0u32, 2].into()),
        (
            "qwen35.attention.recurrent_layers",
            support::Value::from(vec![true, false]),
        ),
    ] {
        assert_dialect(support::qwen35, |gguf| {
            gguf.set(key, value)
                .metadata
                .remove("qwen35.full_attention_interval");
        });
    }
}

#[test]
fn three_rope_sections_serve_and_pairs_outside_them_stand_still() {
    let key = "qwen35.rope.dimension_sections";
    assert_dialect(support::qwen35, |gguf| {
        gguf.set(key, vec![3u32, 3, 2]);
    });
    let graph = plan_of(support::qwen35().set(key, vec![3u32, 2, 1, 2])).unwrap();
    let attention = graph.trunk.iter().find_map(|node| node.as_a::<Attention>());
    let frequencies = attention.unwrap().rope.frequencies.iter();
    let turning = Vec::from_iter(frequencies.map(|&it| u8::from(it > 0.0)));
    assert_eq!(turning, [1, 1, 1, 1, 1, 0, 1, 0]);
}

#[test]
fn the_step_bias_needs_no_suffix() {
    assert_dialect(support::qwen35, |gguf| {
        let bias = gguf.tensors.remove("blk.0.ssm_dt.bias").unwrap();
        gguf.tensors.insert("blk.0.ssm_dt".into(), bias);
    });
}

#[test]
fn fused_tensors_equal_separate_ones() {
    assert_dialect(support::qwen35_moe, |gguf| {
        for (fused, parts) in [
            ("0.attn_qkv_gate", ["0.attn_qkv", "0.attn_gate"].as_slice()),
            ("0.ssm_beta_alpha", &["0.ssm_beta", "0.ssm_alpha"]),
            ("1.attn_qkv", &["1.attn_q", "1.attn_k", "1.attn_v"]),
        ] {
            let take = |part| {
                gguf.tensors
                    .remove(&format!("blk.{part}.weight"))
                    .unwrap()
                    .values
            };
            let values: Vec<f32> = parts.iter().flat_map(take).collect();
            let dims = [HIDDEN, values.len() / HIDDEN];
            gguf.add(&format!("blk.{fused}.weight"), Kind::F32, &dims, values);
        }
        gguf.fuse_gate_up("_exps");
    });
}

#[test]
fn a_draft_block_stays_out_of_the_trunk_with_and_without_its_tensors() {
    for has_tensors in [false, true] {
        let add_block = |gguf: &mut Gguf, architecture: &str| {
            gguf.set(&format!("{architecture}.block_count"), 3u32)
                .set(&format!("{architecture}.nextn_predict_layers"), 1u32);
            for (name, tensor) in gguf.tensors.clone() {
                if has_tensors && name.starts_with("blk.1.") {
                    gguf.tensors
                        .insert(name.replace("blk.1.", "blk.2."), tensor);
                }
            }
        };
        assert_dialect(support::qwen35_moe, |gguf| add_block(gguf, "qwen35moe"));
        assert_dialect(support::step35, |gguf| {
            add_block(
                gguf.set("step35.attention.head_count", vec![4u32, 6, 6]),
                "step35",
            );
        });
    }
}

#[test]
fn bad_settings_name_their_cause() {
    let cases: [(_, _, support::Value, _); 6] = [
        (
            support::qwen35(),
            "qwen35.ssm.group_count",
            4u32.into(),
            "cannot share 4 key heads",
        ),
        (
            support::qwen35(),
            "qwen35.ssm.inner_size",
            64u32.into(),
            "inner_size is 64",
        ),
        (
            support::qwen35(),
            "qwen35.rope.dimension_sections",
            vec![0u32; 4].into(),
            "not all 0",
        ),
        (
            support::step35(),
            "step35.block_count",
            3u32.into(),
            "no entry for layer 2",
        ),
        (
            support::step35(),
            "step35.attention.sliding_window",
            0u32.into(),
            "window is missing",
        ),
        (
            support::step35(),
            "step35.expert_gating_func",
            3u32.into(),
            "gating_func is 3",
        ),
    ];
    for (mut gguf, key, value, expected) in cases {
        assert_error(plan_of(gguf.set(key, value)), expected);
    }
}

#[test]
fn a_bias_chooses_experts_but_does_not_weigh_them() {
    let routing = Routing {
        experts: 3,
        used: 2,
        scoring: Scoring::Sigmoid,
        bias: Some([0.0, -1.0, 2.0].into()),
        normalise: false,
        scale: 3.0,
        groups: None,
    };
    assert_eq!(routing.choose(&[0.0, 9.0, 0.0]), [(2, 1.5), (0, 1.5)]);
}

#[test]
fn a_group_of_experts_counts_for_its_two_best() {
    let routing = Routing {
        experts: 9,
        used: 2,
        scoring: Scoring::Sigmoid,
        bias: Some([5.0, 0.0, 0.0, 2.0, 3.0, 3.0, 3.0, 3.0, 2.5].into()),
        normalise: true,
        scale: 1.0,
        groups: Some(crate::ops::product::Groups { count: 3, used: 1 }),
    };
    assert_eq!(routing.choose(&[0.0; 9]), [(4, 0.5), (5, 0.5)]);
}

fn capacity(kv: KvType) -> Capacity {
    Capacity {
        sequences: 2,
        kv,
        ..Capacity::default()
    }
}

#[test]
fn eight_bit_kv_changes_logits_a_little() {
    let graph = || plan_of(&support::qwen3());
    let mut backend =
        CpuBackend::new(graph().unwrap(), capacity(KvType::Q8), Activations::F32).unwrap();
    let gap = largest_gap(&logits(&mut backend, &tokens(16)), &exact_logits(graph()));
    assert!((1e-3..0.1).contains(&gap), "{gap}");
}

#[test]
fn a_window_bounds_the_cache_and_state_does_not_grow() {
    let position = 2 * 2 * 64 * 2;
    let windowed = plan_of(&support::step35()).unwrap();
    let [short, long] = [8192, 16384].map(|context| {
        let capacity = Capacity {
            context: Some(context),
            ..Capacity::default()
        };
        footprint(&windowed, capacity).unwrap().kv
    });
    assert_eq!(long - short, 8192 * position);
    assert_eq!(windowed.kv_bytes_read(KvType::Q8, 100), 105 * 2 * 2 * 72);
    let hybrid = plan_of(&support::qwen35()).unwrap();
    assert_eq!(hybrid.state_bytes(), 4 * (6 * 16 * 16 + 3 * 160));
    let footprint = footprint(&hybrid, capacity(KvType::F16)).unwrap();
    assert_eq!(footprint.kv, 2 * CONTEXT * position);
    assert!(footprint.state >= 2 * hybrid.state_bytes());
}

fn engine(graph: Graph) -> Engine {
    Engine::new(
        Box::new(backend(graph, Activations::F32)),
        crate::backend::Draft::None,
    )
}

/// How many tokens ran, and the logits.
fn prefill(engine: &mut Engine, sequence: &mut Sequence, prompt: &[u32]) -> (usize, Vec<f32>) {
    let prefill = engine.prefill(sequence, prompt, Output::Logits, &Silent);
    (prefill.unwrap().computed, engine.logits().unwrap())
}

#[test]
fn a_sequence_with_a_slot_is_reused_only_by_a_prompt_that_continues_it() {
    for gguf in [support::qwen35(), support::step35()] {
        let (mut engine, prompt) = (engine(plan_of(&gguf).unwrap()), tokens(300));
        let [mut first, mut second, mut third] = [(); 3].map(|()| engine.sequence());
        let (_, short) = prefill(&mut engine, &mut first, &prompt[..64]);
        let (_, long) = prefill(&mut engine, &mut second, &prompt);
        assert!(prefill(&mut engine, &mut first, &prompt) == (236, long.clone()));
        assert!(prefill(&mut engine, &mut first, &prompt[..64]) == (64, short));
        (engine.decode(&mut [(&mut first, &prompt[64..65])], Output::Nothing)).unwrap();
        assert!(prefill(&mut engine, &mut first, &prompt) == (300, long));
        let refused = engine.prefill(&mut third, &prompt, Output::Logits, &Silent);
        assert_error(refused, "all 2 slots");
    }
}
