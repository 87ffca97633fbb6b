//! Plans: the same model under every spelling gives the same logits, and those of transformers.

use serde_json::json;

use super::checkpoint::{SPECS, assert_error, open};
use super::support::{self, Folder, Gguf, HIDDEN, Kind, VOCABULARY, golden, llama_with_biases};
use crate::backend::cpu::{Activations, CpuBackend};
use crate::backend::{Backend, Capacity, KvType, Output, Phase, Row};
use crate::compile::fuse;
use crate::error::Result;
use crate::model;
use crate::ops::Graph;
use crate::sampling::Sampling;

pub const GREEDY: Sampling = Sampling::GREEDY;

/// Sums in another order may round a cached key or value to the next `f16`.
const TOLERANCE: f32 = 3e-3;

pub fn plan_of(gguf: &Gguf) -> Result<Graph> {
    let file = tempfile::NamedTempFile::new().unwrap();
    gguf.write(&file);
    model::graph(&open(&file)?, &SPECS)
}

pub fn plan_of_folder(folder: &Folder) -> Result<Graph> {
    let directory = tempfile::tempdir().unwrap();
    folder.write(&directory);
    model::graph(&open(&directory)?, &SPECS)
}

pub fn backend(graph: Graph, activations: Activations) -> CpuBackend {
    let capacity = Capacity {
        sequences: 2,
        ..Capacity::default()
    };
    CpuBackend::new(graph, capacity, activations).unwrap()
}

pub fn tokens(count: u32) -> Vec<u32> {
    (0..count).map(|i| (i * 89 + 5) % 267).collect()
}

pub fn rows<'a>(tokens: &[u32], pages: &'a [u32]) -> Vec<Row<'a>> {
    let row = |(position, &token)| Row {
        token,
        position,
        pages,
        slot: 0,
        is_long: false,
    };
    tokens.iter().enumerate().map(row).collect()
}

pub fn logits(backend: &mut CpuBackend, tokens: &[u32]) -> Vec<f32> {
    let mut rows = rows(tokens, &[0, 1]);
    (rows.iter_mut()).for_each(|it| it.is_long = tokens.len() > backend.long_after());
    (backend.run(Phase::Decode, &rows, Output::Logits)).unwrap();
    backend.logits().unwrap()
}

/// NaN if any value is.
pub fn largest_gap(a: &[f32], b: &[f32]) -> f32 {
    assert_eq!(a.len(), b.len());
    let gaps = a.iter().zip(b).map(|(a, b)| (a - b).abs());
    gaps.max_by(f32::total_cmp).unwrap()
}

pub fn exact_logits(graph: Result<Graph>) -> Vec<f32> {
    logits(&mut backend(graph.unwrap(), Activations::F32), &tokens(16))
}

#[track_caller]
pub fn assert_same_logits(a: Result<Graph>, b: Result<Graph>) {
    let gap = largest_gap(&exact_logits(a), &exact_logits(b));
    assert!(gap < TOLERANCE, "logits differ by {gap}");
}

/// What `tests/golden/tiny_models.py` has recorded for one of [`golden`]'s models.
pub fn golden_logits(name: &str) -> Vec<f32> {
    let lines = include_str!("../golden/tiny_models.jsonl").lines();
    let mut all = lines.map(|line| serde_json::from_str::<(&str, Vec<f32>)>(line).unwrap());
    let found = all.find(|it| it.0 == name);
    found.expect("run tests/golden/tiny_models.py").1
}

/// `expected` are the logits after the last of `tokens(16)`, from transformers 5 in `f32`.
#[track_caller]
pub fn assert_matches_transformers(folder: &Folder, expected: &[f32]) {
    let logits = exact_logits(plan_of_folder(folder));
    let gap = largest_gap(&logits[15 * VOCABULARY..], expected);
    let family = &folder.config["model_type"];
    assert!(gap < TOLERANCE, "the logits of {family} differ by {gap}");
}

#[test]
fn each_architecture_matches_transformers_from_both_kinds_of_file() {
    for (name, gguf) in golden::architectures() {
        let folder = Folder::of(&gguf);
        assert_matches_transformers(&folder, &golden_logits(name));
        assert_same_logits(plan_of(&gguf), plan_of_folder(&folder));
    }
}

#[test]
fn rope_scaling_matches_transformers_under_every_spelling() {
    for (name, gguf, mut folder) in golden::rope_scalings() {
        assert_matches_transformers(&folder, &golden_logits(name));

        let mut scaling = folder.config["rope_scaling"].take();
        scaling["rope_theta"] = folder.config["rope_theta"].take();
        folder.config["rope_parameters"] = scaling;
        assert_same_logits(plan_of(&gguf), plan_of_folder(&folder));
    }
}

#[test]
fn fused_tensors_equal_separate_ones() {
    let mut fused = support::qwen3_moe();
    fused.fuse_gate_up("_exps");
    assert_same_logits(plan_of(&fused), plan_of(&support::qwen3_moe()));

    let mut fused = llama_with_biases();
    for (layer, suffix, k) in [(0, "weight", HIDDEN), (1, "weight", HIDDEN), (1, "bias", 1)] {
        let name = |part| format!("blk.{layer}.attn_{part}.{suffix}");
        let parts = ["q", "k", "v"].map(|part| fused.tensors.remove(&name(part)).unwrap().values);
        let values = parts.concat();
        let dims = [k, values.len() / k];
        fused.add(
            &name("qkv"),
            Kind::F32,
            &dims[usize::from(k == 1)..],
            values,
        );
    }
    assert_same_logits(plan_of(&fused), plan_of(&llama_with_biases()));
}

#[test]
fn side_scales_apply_once() {
    let (mut beside, mut within) = (support::qwen3_moe(), support::qwen3_moe());
    for (stem, scales) in [
        ("blk.0.attn_v", vec![3.0]),
        ("output", vec![0.5]),
        ("blk.0.ffn_gate_exps", [0.5, 2.0, 3.0].repeat(2)),
        ("blk.1.ffn_down_exps", [3.0, 0.5, 2.0].repeat(2)),
    ] {
        let tensor = within.tensor(&format!("{stem}.weight"));
        tensor.kind = Kind::F32;
        let run = tensor.values.len() / scales.len();
        (tensor.values.iter_mut().enumerate()).for_each(|(i, value)| *value *= scales[i / run]);
        beside.add(&format!("{stem}.scale"), Kind::F32, &[scales.len()], scales);
    }
    assert_same_logits(plan_of(&beside), plan_of(&within));
}

#[test]
fn a_draft_block_stays_out_of_the_trunk_and_is_reported() {
    let mut gguf = support::llama();
    gguf.set("llama.block_count", 3u32)
        .set("llama.nextn_predict_layers", 1u32)
        .set("llama.attention.head_count_kv", vec![2u32; 3])
        .add("blk.2.attn_norm.weight", Kind::F32, &[1], vec![1.0])
        .add("blk.0.attn_q.input_scale", Kind::F32, &[1], vec![9.0]);
    let file = tempfile::NamedTempFile::new().unwrap();
    gguf.write(&file);
    let checkpoint = open(&file).unwrap();
    let inspection = model::Inspection::of(&checkpoint, &SPECS);
    assert_eq!(
        inspection.unused,
        ["blk.0.attn_q.input_scale", "blk.2.attn_norm.weight"]
    );
    assert_same_logits(inspection.into_graph(), plan_of(&support::llama()));
}

#[test]
fn each_family_fuses_into_few_nodes() {
    // After the embedding: five for a dense layer and six for one of experts.
    for (gguf, layers, head) in [
        (support::llama(), 5 + 5, 1),
        (support::granite(), 5 + 5, 1),
        (support::granite_moe(), 6 + 6, 1),
        (support::qwen3_moe(), 6 + 6, 1),
        (support::qwen35_moe(), 6 + 6, 1),
        (support::step35(), 5 + 6, 1),
        (support::gpt_oss(), 6 + 6, 1),
        // Its two norms after the blocks are kernels of their own.
        (support::gemma3(), 7 + 7, 1),
    ] {
        let fused = fuse(&plan_of(&gguf).unwrap());
        assert_eq!((fused.trunk.len(), fused.head.len()), (1 + layers, head));
    }
}

#[test]
fn sizes_count_what_one_token_reads_and_keeps() {
    let folder = Folder::of(&support::qwen3_moe());
    let graph = plan_of_folder(&folder).unwrap();
    let (attention, router, three_experts) = (2 * 256 + 2 * 128, 6, 3 * 3 * 96);
    let rows = 1 + 2 * (attention + router + three_experts) + VOCABULARY;
    assert_eq!(graph.bytes_per_token(), rows * HIDDEN * 4);
    assert_eq!(graph.kv_bytes_read(KvType::F16, 1), 2 * (128 + 128) * 2);
    assert_eq!(graph.vocabulary(), VOCABULARY);
}

#[test]
fn bad_gguf_settings_name_their_cause() {
    let cases: [(&str, support::Value, &str); 14] = [
        (
            "block_count",
            3u32.into(),
            "blk.2.attn_norm.weight is missing",
        ),
        ("block_count", u32::MAX.into(), "not a size"),
        (
            "block_count",
            "2".into(),
            "block_count is \"2\", expected an integer",
        ),
        (
            "embedding_length",
            96u32.into(),
            "token_embd.weight has the shape [64, 267]",
        ),
        (
            "attention.head_count",
            0u32.into(),
            "head_count is missing or 0",
        ),
        (
            "attention.head_count_kv",
            3u32.into(),
            "4 heads cannot share 3 KV heads",
        ),
        (
            "attention.head_count_kv",
            vec![2u32, 0].into(),
            "head_count_kv is missing or 0 for layer 1",
        ),
        ("attention.value_length", 32u32.into(), "value_length is 32"),
        (
            "expert_used_count",
            7u32.into(),
            "is 7, but there are 6 experts",
        ),
        (
            "expert_count",
            (1u32 << 30).into(),
            "ffn_gate_inp.weight has the shape",
        ),
        ("expert_group_count", 2u32.into(), "routing without groups"),
        (
            "rope.scaling.type",
            "dynamic".into(),
            r#"only "none", "linear", "yarn" and "longrope""#,
        ),
        ("rope.dimension_count", 66u32.into(), "cannot rotate 66"),
        ("rope.freq_base", 0.0.into(), "not finite"),
    ];
    for (key, value, expected) in cases {
        let mut gguf = support::qwen3_moe();
        gguf.set(&format!("qwen3moe.{key}"), value);
        assert_error(plan_of(&gguf), expected);
    }
    assert_error(
        plan_of(support::llama().set("general.architecture", "mamba")),
        "unknown architecture mamba; kgen runs ",
    );
    let unscaled = plan_of(support::granite_moe().set("granitemoe.logit_scale", 0.0));
    assert_error(unscaled, "logit scale is missing");
    let rotated = plan_of(support::llama().set("prism.hadamard.size", 64u32));
    assert_error(rotated, "rotated weights");
}

#[test]
fn bad_configs_name_their_cause() {
    for (key, value, expected) in [
        ("model_type", json!("rwkv"), "rwkv; kgen runs "),
        ("hidden_size", json!("64"), "expected an integer"),
        ("hidden_act", json!("gelu"), "supports only \"silu\""),
        (
            "layer_types",
            json!(["full_attention"]),
            "no entry for layer 1",
        ),
        ("num_hidden_layers", json!(1 << 30), "up to 4096"),
        ("use_sliding_window", json!("no"), "expected true or false"),
        (
            "quantization_config",
            json!({"quant_method": "hqq"}),
            "quantization_config",
        ),
        ("rope_scaling", json!({"type": "dynamic"}), "dynamic"),
        ("num_experts", json!(7), "mlp.gate.weight has the shape"),
    ] {
        let mut folder = Folder::of(&support::qwen3_moe());
        folder.config[key] = value;
        assert_error(plan_of_folder(&folder), expected);
    }
    for name in [
        "lm_head.weight",
        "model.layers.1.mlp.experts.5.up_proj.weight",
    ] {
        let mut folder = Folder::of(&support::qwen3_moe());
        folder.tensors.remove(name);
        assert_error(plan_of_folder(&folder), &format!("{name} is missing"));
    }
}
