//! Families as transformers saves them, against its logits. `tests/golden/families.py` records both.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::{Value, json};

use super::checkpoint::assert_error;
use super::plans::{assert_matches_transformers, assert_same_logits, plan_of, plan_of_folder};
use super::support::{self, Folder, HIDDEN, Kind, Tensor};

#[derive(Deserialize)]
struct Record {
    logits: Vec<f32>,
    config: Value,
    shapes: BTreeMap<String, Vec<usize>>,
    #[serde(default)]
    integers: BTreeMap<String, Vec<u64>>,
}

fn weights(name: &str, count: usize) -> Vec<f32> {
    let mix = |state: u32, byte| state.wrapping_mul(31).wrapping_add(u32::from(byte));
    let mut state = name.bytes().fold(0, mix);
    let centre = if name.ends_with("norm.weight") {
        0.75
    } else {
        0.0
    };
    let next = |_| {
        state = state.wrapping_mul(1664525).wrapping_add(1013904223);
        (state >> 24) as f32 / 512.0 - 0.25 + centre
    };
    (0..count).map(next).collect()
}

pub fn recorded() -> impl Iterator<Item = (Folder, Vec<f32>)> {
    recorded_in(include_str!("../golden/families.jsonl"))
}

pub fn recorded_in(records: &str) -> impl Iterator<Item = (Folder, Vec<f32>)> {
    records.lines().map(|line| {
        let record: Record = serde_json::from_str(line).unwrap();
        let tensor = |(name, shape): (String, Vec<usize>)| {
            let tensor = Tensor {
                kind: Kind::F32,
                values: weights(&name, shape.iter().product()),
                dims: shape.into_iter().rev().collect(),
            };
            (name, tensor)
        };
        let integers =
            (record.integers.into_iter()).map(|(name, it)| (name, Tensor::whole_numbers(&it)));
        let folder = Folder {
            config: record.config,
            tensors: record
                .shapes
                .into_iter()
                .map(tensor)
                .chain(integers)
                .collect(),
        };
        (folder, record.logits)
    })
}

/// The last of that family.
pub fn folder_of(family: &str) -> Folder {
    let of_family = recorded().filter(|it| it.0.config["model_type"] == family);
    of_family.last().unwrap().0
}

#[test]
fn each_gives_the_logits_of_transformers() {
    assert_eq!(recorded().count(), 21);
    for (folder, expected) in recorded() {
        assert_matches_transformers(&folder, &expected);
    }
}

#[test]
fn older_spellings_of_longrope_serve() {
    for name in ["longrope", "su", "yarn"] {
        let mut folder = folder_of("phi3");
        let own = folder.config["rope_parameters"].take();
        for key in ["rope_theta", "partial_rotary_factor"] {
            folder.config[key] = own[key].clone();
        }
        folder.config["rope_scaling"] = json!({
            "type": name, "short_factor": own["short_factor"], "long_factor": own["long_factor"],
        });
        assert_same_logits(plan_of_folder(&folder), plan_of_folder(&folder_of("phi3")));
    }
}

#[test]
fn a_window_as_long_as_the_context_takes_no_ring() {
    let mut folder = folder_of("mistral");
    assert!(plan_of_folder(&folder).unwrap().needs_slots());
    folder.config["sliding_window"] = folder.config["max_position_embeddings"].clone();
    assert!(!plan_of_folder(&folder).unwrap().needs_slots());
}

#[test]
fn a_phi_gguf_has_its_gate_inside_its_up_matrix() {
    let renamed = |architecture: &str| {
        let mut gguf = support::qwen2();
        gguf.tensors.retain(|name, _| !name.ends_with(".bias"));
        let entries = std::mem::take(&mut gguf.metadata).into_iter();
        (gguf.metadata).extend(entries.map(|(key, it)| (key.replace("qwen2", architecture), it)));
        gguf.set("general.architecture", architecture);
        gguf
    };
    let mut phi = renamed("phi3");
    phi.fuse_gate_up("");
    for layer in 0..2 {
        let fused = (phi
            .tensors
            .remove(&format!("blk.{layer}.ffn_gate_up.weight")))
        .unwrap();
        assert_eq!(fused.dims[0], HIDDEN);
        phi.tensors
            .insert(format!("blk.{layer}.ffn_up.weight"), fused);
    }
    assert_same_logits(plan_of(&phi), plan_of(&renamed("qwen2")));
}

#[test]
fn what_a_family_cannot_run_is_refused_by_name() {
    for (family, key, value) in [
        ("glm4_moe", "hidden_act", json!("gelu")),
        ("nemotron_h", "mlp_hidden_act", json!("silu")),
        ("nemotron_h", "layers_block_type", json!(["mamba", "rnn"])),
        ("qwen4_exp_text", "output_gate_type", json!("tanh")),
        ("minimax_m2", "scoring_func", json!("softmax")),
        ("laguna", "moe_apply_router_weight_on_input", json!(true)),
    ] {
        let mut folder = folder_of(family);
        folder.config[key] = value;
        assert_error(plan_of_folder(&folder), key);
    }
    let mut folder = folder_of("mistral");
    folder.config["model_type"] = "mistral4".into();
    folder.config = json!({"model_type": "mistral3", "text_config": folder.config});
    assert_error(plan_of_folder(&folder), "is \"mistral4\"");
}

#[test]
fn a_file_that_is_no_known_model_is_named_for_what_it_is() {
    for (key, value, expected) in [
        (
            "general.architecture",
            "qwen3vlmoe",
            "nearest is specs/models/qwen3moe.toml",
        ),
        ("general.architecture", "clip", "a vision projector"),
        ("general.type", "adapter", "a LoRA adapter"),
    ] {
        assert_error(plan_of(support::llama().set(key, value)), expected);
    }
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("adapter_config.json"), "{}").unwrap();
    assert_error(super::checkpoint::open(&folder), "a LoRA adapter");
}

#[test]
fn recurrent_families_fuse_into_few_nodes() {
    for (family, trunk) in [
        // A short convolution takes the place of attention's one node.
        ("lfm2", 1 + 5 + 5),
        // Mamba-2, experts on narrowed rows, attention, and a dense feed-forward.
        ("nemotron_h", 1 + 5 + 5 + 3 + 2),
        // Streams cost each block four nodes, and the n-grams' layer eight. The indexer and a fifth
        // projection are two more.
        ("qwen4_exp_text", 2 + 8 + 2 * (6 + 2 * 4) + 2),
    ] {
        let graph = crate::compile::fuse(&plan_of_folder(&folder_of(family)).unwrap());
        assert_eq!(graph.trunk.len(), trunk, "{family}");
    }
}

#[test]
fn a_hash_that_leads_beyond_its_table_is_refused() {
    let mut folder = folder_of("qwen4_exp_text");
    let offsets = "model.layers.0.ple.ple_embedding.ngram_heads_offsets";
    *folder.tensors.get_mut(offsets).unwrap() = Tensor::whole_numbers(&[0, 0, 0, 1 << 40]);
    assert_error(plan_of_folder(&folder), "from row 1099511627776");
}

#[test]
fn a_config_may_have_the_infinity_that_python_writes() {
    let (mut folder, directory) = (folder_of("granitemoehybrid"), tempfile::tempdir().unwrap());
    folder.write(&directory);
    folder.config["note"] = json!("a \" before Infinity");
    let text = (folder.config.to_string()).replace(r#"{"__float__":"Infinity"}"#, "Infinity");
    assert!(text.contains("[0.0,Infinity]"));
    std::fs::write(directory.path().join("config.json"), text).unwrap();
    let checkpoint = super::checkpoint::open(&directory).unwrap();
    let graph = crate::model::graph(&checkpoint, &super::checkpoint::SPECS);
    assert_same_logits(graph, plan_of_folder(&folder));
}
