//! Random weights for a model of which only the config or the header is at hand.

use std::fs;
use std::path::Path;

use serde_json::{Value, json};

use super::checkpoint::{SPECS, assert_error};
use super::families::recorded;
use super::models::capacity_for;
use super::plans::{exact_logits, plan_of, plan_of_folder, rows};
use super::rig::{Rig, options};
use super::support;
use crate::backend::cpu::{Activations, CpuBackend};
use crate::backend::gpu::compare_with_cpu;
use crate::backend::{KvType, Phase};
use crate::check::check_fusion;
use crate::checkpoint::Checkpoint;
use crate::error::Result;
use crate::model::{Formats, with_random_weights};
use crate::ops::{Constant, Graph};
use crate::report::Silent;
use crate::spec::Mix;
use crate::spec::model::FileKind;
use crate::tune::Effort;

fn formats(name: &str) -> Formats {
    let mix = SPECS.format(name).map(Mix::pure);
    Formats::Of(mix.unwrap_or_else(|_| SPECS.mix(name).unwrap().clone()))
}

fn of_path(path: &Path, formats: &Formats) -> Result<(Graph, String)> {
    let checkpoint = Checkpoint::open_headers(path.to_str().unwrap(), &SPECS, true, &Silent)?;
    let (inspection, weights) = with_random_weights(&checkpoint, &SPECS, false, formats)?;
    Ok((inspection.into_graph()?, weights))
}

fn of_config(config: &Value, format: &str) -> Result<(Graph, String)> {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
    of_path(folder.path(), &formats(format))
}

/// The head and the embedding go round their pools.
fn experts(layers: usize) -> Value {
    json!({
        "model_type": "glm4_moe", "num_hidden_layers": layers, "vocab_size": 4400,
        "hidden_size": 256, "intermediate_size": 96, "moe_intermediate_size": 32,
        "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 64,
        "n_routed_experts": 32, "num_experts_per_tok": 4, "tie_word_embeddings": false,
    })
}

#[test]
fn a_config_alone_gives_the_work_of_its_checkpoint() {
    for (folder, _) in recorded() {
        let family = &folder.config["model_type"];
        let real = plan_of_folder(&folder).unwrap();
        let (random, _) = of_config(&folder.config, "F32").unwrap();
        let work = |graph: &Graph| (graph.prompt_flops(7), graph.bytes_per_token());
        assert_eq!(work(&random), work(&real), "{family}");
        assert!(exact_logits(Ok(random)).iter().all(|it| it.is_finite()));
    }
}

#[test]
fn every_family_says_what_its_config_leaves_open() {
    for family in SPECS.models() {
        let Some(name) = family.names(FileKind::Safetensors).first() else {
            continue;
        };
        let mut config = family
            .link(FileKind::Safetensors, SPECS.models())
            .unwrap()
            .tiny;
        (config["model_type"], config["vocab_size"]) = (json!(name), json!(272));
        let (graph, _) = of_config(&config, "Q8_0").unwrap();
        check_fusion(&graph).unwrap_or_else(|fault| panic!("{name}: {fault}"));
    }
}

#[test]
fn a_header_alone_keeps_its_formats_or_takes_others() {
    for gguf in [support::step35(), support::qwen35_moe(), support::gpt_oss()] {
        let real = plan_of(&gguf).unwrap();
        let file = tempfile::NamedTempFile::new().unwrap();
        let bytes = gguf.to_bytes();
        fs::write(&file, &bytes[..bytes.len() / 4]).unwrap();
        let (own, _) = of_path(file.path(), &Formats::Own).unwrap();
        assert_eq!(own.bytes_per_token(), real.bytes_per_token());
        let (other, _) = of_path(file.path(), &formats("Q4_0")).unwrap();
        assert_eq!(other.prompt_flops(7), real.prompt_flops(7));
        assert!(other.bytes_per_token() < real.bytes_per_token());
        assert!(exact_logits(Ok(other)).iter().all(|it| it.is_finite()));
    }
}

#[test]
fn a_mix_has_its_rules_and_fallbacks_and_routers_stay_floats() {
    let (graph, _) = of_config(&experts(2), "Q4_K_M").unwrap();
    let constants = Vec::from_iter(graph.nodes().flat_map(|it| it.op.constants().0));
    let matrices = constants.iter().filter_map(|it| Some(&it.1.matrices()?[0]));
    let names = matrices.map(|it| format!("{} as {}", it.tensor.name, it.tensor.format.name));
    let names = Vec::from_iter(names.map(|it| it.replace(".weight", "")));
    for expected in [
        "lm_head as Q6_K",
        "model.layers.0.mlp.up_proj as Q4_K",
        "model.layers.0.mlp.down_proj as Q5_0",
        "model.layers.1.self_attn.v_proj as Q6_K",
        "model.layers.1.mlp.gate as F32",
        "model.layers.1.mlp.experts.0.down_proj as Q8_0",
    ] {
        assert!(
            names.iter().any(|it| it == expected),
            "{expected}: {names:?}"
        );
    }
}

#[test]
fn a_tied_head_is_the_embedding() {
    let config = json!({
        "model_type": "llama", "num_hidden_layers": 1, "vocab_size": 10_000_000,
        "hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 2,
        "tie_word_embeddings": true,
    });
    let (graph, weights) = of_config(&config, "Q8_0").unwrap();
    assert_eq!(
        weights,
        "1.28 billion random weights in 1.36 GB: 100.0% Q8_0"
    );
    let head = 10_000_000 * 128;
    assert_eq!(
        graph.prompt_flops(3),
        f64::from(3 * 7 * 128 * 128 + head) * 2.0
    );
}

#[test]
fn every_format_gives_logits_of_the_same_size() {
    let config = json!({
        "model_type": "llama", "num_hidden_layers": 1, "vocab_size": 272, "hidden_size": 256,
        "intermediate_size": 256, "num_attention_heads": 4, "tie_word_embeddings": false,
    });
    for format in SPECS.formats() {
        let logits = exact_logits(of_config(&config, &format.name).map(|it| it.0));
        let size = (logits.iter().map(|it| it * it).sum::<f32>() / logits.len() as f32).sqrt();
        assert!((0.25..1.0).contains(&size), "{}: {size}", format.name);
    }
}

#[test]
fn every_layer_of_a_deep_model_spreads_its_tokens_over_all_experts() {
    let (graph, _) = of_config(&experts(48), "Q4_K").unwrap();
    let tokens = Vec::from_iter((0..128).map(|it| it * 31));
    let capacity = capacity_for(&[tokens.len()], 0);
    let mut cpu = CpuBackend::new(graph.clone(), capacity, Activations::Int8).unwrap();
    let values = cpu.all_values(Phase::Prefill, &rows(&tokens, &[0, 1]));
    let mut routed = 0;
    for node in &graph.trunk {
        for (_, constant) in node.op.constants().0 {
            let Constant::Experts { routing, .. } = constant else {
                continue;
            };
            let mut loads = [0; 32];
            let logits = values[&node.input("logits").unwrap()].chunks(32);
            (logits.flat_map(|it| routing.choose(it))).for_each(|it| loads[it.0] += 1);
            // The mean is 16.
            assert!(loads.iter().all(|it| (1..48).contains(it)), "{loads:?}");
            routed += 1;
        }
    }
    assert_eq!(routed, 3 * 47);
}

#[test]
fn a_device_fills_in_the_weights_that_the_cpu_reads() {
    let (graph, _) = of_config(&experts(2), "Q8_0").unwrap();
    let (rig, cache, options) = (
        Rig::emulated(),
        tempfile::tempdir().unwrap(),
        options(Effort::Off),
    );
    let tuner = &mut rig.tuner(&options, cache.path());
    for comparison in compare_with_cpu(rig.device.clone(), tuner, graph, KvType::F16).unwrap() {
        assert!(!comparison.differs(), "{}", comparison.step);
    }
}

#[test]
fn sizes_that_are_missing_or_absurd_are_refused() {
    let mut config = experts(2);
    config["hidden_size"] = json!(1 << 30);
    assert_error(of_config(&config, "Q4_K"), "check the model's sizes");
    config["vocab_size"].take();
    assert_error(
        of_config(&config, "Q4_K"),
        "vocab_size in config.json is missing",
    );
}
