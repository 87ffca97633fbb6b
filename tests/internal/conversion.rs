//! Folders as GGUFs, and the importance matrices that are named by those.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use serde_json::json;
use tempfile::{NamedTempFile, TempDir};

use super::checkpoint::{SPECS, assert_error, open};
use super::families::{folder_of, recorded, recorded_in};
use super::plans::{
    assert_same_logits, backend, largest_gap, plan_of, plan_of_folder, rows, tokens,
};
use super::rig::{Rig, options};
use super::support::{self, Folder, Gguf, HIDDEN};
use crate::backend::cpu::Activations;
use crate::backend::gpu::GpuBackend;
use crate::backend::{Backend, Capacity};
use crate::checkpoint::{Checkpoint, Metadata};
use crate::error::Result;
use crate::model::{self, Converter, Inspection};
use crate::ops::Graph;
use crate::quantize::{self, Choices, Collector, Recipe};
use crate::report::Silent;
use crate::spec::model::FileKind;
use crate::spec::{Mix, Specs};
use crate::text::TextSettings;
use crate::tune::Effort;

fn saved(folder: &Folder) -> TempDir {
    let directory = tempfile::tempdir().unwrap();
    folder.write(&directory);
    directory
}

/// In F32, through a file.
fn written(folder: &Path) -> Result<Checkpoint> {
    let gguf = model::as_gguf(open(folder)?, &SPECS, &Silent)?;
    let Metadata::Gguf(metadata) = gguf.metadata() else {
        panic!("it is still a folder");
    };
    let choices = Choices::of(Mix::pure(SPECS.format("F32")?), None)?;
    let recipe = Recipe::new((&gguf, metadata), &choices, &SPECS, &Silent)?;
    let file = NamedTempFile::new().unwrap();
    let out = (file.as_file(), file.path());
    quantize::write(&recipe.jobs, metadata, &SPECS, out, &Silent, |_, _| Ok(()))?;
    open(&file)
}

fn folders() -> Vec<Folder> {
    let models = [
        support::llama(),
        support::llama_moe(),
        support::granite(),
        support::granite_moe(),
        support::qwen2(),
        support::qwen3(),
        support::qwen3_moe(),
        support::qwen35(),
        support::qwen35_moe(),
        support::step35(),
        support::gemma3(),
        support::gpt_oss(),
    ];
    let mut folders = Vec::from_iter(models.iter().map(Folder::of));
    for scaling in [
        json!({"rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4,
            "original_max_position_embeddings": 32}),
        json!({"rope_type": "yarn", "factor": 4, "beta_fast": 8, "attention_factor": 1.5,
            "original_max_position_embeddings": 64}),
    ] {
        folders.push(Folder::of(&support::llama()));
        folders.last_mut().unwrap().config["rope_scaling"] = scaling;
    }
    // Without the settings for which their GGUFs have no key.
    let all = recorded().chain(recorded_in(include_str!("../golden/classic.jsonl")));
    folders.extend(all.map(|(mut folder, _)| {
        let config = &mut folder.config;
        match config["model_type"].as_str().unwrap() {
            "mistral" | "ministral" => config["sliding_window"] = json!(null),
            "laguna" => config["moe_router_logit_softcapping"] = json!(0),
            "qwen3_next" => config["norm_topk_prob"] = json!(true),
            "gemma2" => config["query_pre_attn_scalar"] = config["head_dim"].clone(),
            "deepseek_v3" => config["rope_interleave"] = json!(true),
            "gpt2" => config["scale_attn_by_inverse_layer_idx"] = json!(false),
            _ => {}
        }
        if config["model_type"] == "ministral" {
            config["layer_types"] = json!(null);
        }
        folder
    }));
    folders.retain(|it| Converter::new(&it.config, &SPECS).is_ok());
    folders
}

#[test]
fn every_family_that_can_be_written_gives_the_logits_of_its_folder() {
    let mut types = BTreeSet::new();
    for folder in folders() {
        let kind = folder.config["model_type"].as_str().unwrap().to_owned();
        println!("{kind}");
        let gguf = written(saved(&folder).path()).unwrap();
        assert_same_logits(model::graph(&gguf, &SPECS), plan_of_folder(&folder));
        types.insert(kind);
    }
    for family in SPECS.models().iter().filter(|it| it.is_writable()) {
        let is_tested = (family.names(FileKind::Safetensors).iter()).any(|it| types.contains(it));
        assert!(is_tested, "{} needs a folder here", family.name);
    }
}

#[test]
fn draft_blocks_get_the_names_and_values_of_a_gguf() {
    let model = support::qwen35_moe_mtp();
    let mut folder = Folder::of(&model);
    folder.config["mtp_num_hidden_layers"] = json!(1);
    let gguf = written(saved(&folder).path()).unwrap();
    assert_eq!(Inspection::new(&gguf, &SPECS, true).problems, [""; 0]);
    assert_eq!(gguf.tensors().count(), model.tensors.len());
    for (name, wanted) in &model.tensors {
        let found = gguf.tensor(name).expect(name).to_f32();
        assert!(largest_gap(&found, &wanted.values) < 1e-6, "{name}");
    }
}

#[test]
fn what_a_gguf_cannot_hold_is_refused() {
    let mut unnormalised = Folder::of(&support::qwen3_moe());
    unnormalised.config["norm_topk_prob"] = json!(false);
    let mut scaled = Folder::of(&support::gemma3());
    scaled.config["query_pre_attn_scalar"] = json!(24);
    for (folder, cause) in [
        (folder_of("mistral"), "window"),
        (unnormalised, "would become"),
        (scaled, "`scale` of"),
    ] {
        assert_error(written(saved(&folder).path()), cause);
    }

    let specs = tempfile::tempdir().unwrap();
    fs::create_dir(specs.path().join("models")).unwrap();
    let spec = "version = 1\nname = 'mine'\nsummary = 'A test'\nextends = ['llama']\n\
                safetensors.names = ['my_model']";
    fs::write(specs.path().join("models/mine.toml"), spec).unwrap();
    let (specs, config) = (
        Specs::load(Some(specs.path())).unwrap(),
        json!({"model_type": "my_model"}),
    );
    assert_error(Converter::new(&config, &specs), "the family \"my_model\"");
}

/// Changes a folder's `tokenizer.json`, and gives the text settings of the folder and of its GGUF.
fn texts(change: impl FnOnce(&mut serde_json::Value)) -> Result<[TextSettings; 2]> {
    let directory = saved(&Folder::of(&support::llama()));
    let path = directory.path().join("tokenizer.json");
    let mut tokenizer = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
    change(&mut tokenizer);
    fs::write(path, tokenizer.to_string()).unwrap();
    let generation = json!({"eos_token_id": [266, 7], "do_sample": true, "top_k": 3});
    fs::write(
        directory.path().join("generation_config.json"),
        generation.to_string(),
    )
    .unwrap();
    let models = [open(&directory)?, written(directory.path())?];
    Ok(models.map(|it| TextSettings::load(it.metadata()).unwrap()))
}

#[test]
fn the_tokenizer_and_the_template_travel() {
    let pieces = |tokenizer: &mut serde_json::Value| {
        let bytes = (0..=255).map(|byte| format!("<0x{byte:02X}>"));
        let names = bytes.chain(["▁", "t", "h", "e", "▁t", "th", "he", "▁the"].map(String::from));
        let vocab = serde_json::Map::from_iter(names.zip((0..).map(|id: u32| json!(id))));
        let merges = ["h e", "▁ t", "t h", "▁t he"];
        tokenizer["model"] =
            json!({"type": "BPE", "vocab": vocab, "merges": merges, "byte_fallback": true});
        tokenizer["pre_tokenizer"] = json!(null);
        tokenizer["normalizer"] = json!({"type": "Sequence", "normalizers": [
            {"type": "Prepend", "prepend": "▁"},
            {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
        ]});
        tokenizer["decoder"] = json!({"type": "ByteFallback"});
    };
    for [own, read] in [texts(|_| {}), texts(pieces)].map(Result::unwrap) {
        let text = "the other thing<|im_end|>bathe 12 ö";
        assert_eq!(
            read.tokenizer.encode(text).unwrap(),
            own.tokenizer.encode(text).unwrap()
        );
        assert_eq!(read.chat_template.as_deref(), Some(support::CHAT_TEMPLATE));
        assert!(
            own.stop_tokens
                .iter()
                .all(|it| read.stop_tokens.contains(it))
        );
        assert_eq!(read.sampling, own.sampling);
    }
    let unknown =
        texts(|it| it["pre_tokenizer"]["pretokenizers"][0]["pattern"] = json!({"Regex": "a+"}));
    assert_error(unknown, "no name for the way it splits");
    let lowered = texts(|it| it["normalizer"] = json!({"type": "Lowercase"}));
    assert_error(lowered, "other tokens");
}

const TOKENS: u32 = 12;

fn importance(model: &Gguf, open_backend: impl FnOnce(Graph) -> Box<dyn Backend>) -> Checkpoint {
    let mut graph = plan_of(model).unwrap();
    let mut collector = Collector::new(&mut graph);
    let (mut backend, wanted) = (open_backend(graph), collector.wanted());
    for rows in rows(&tokens(TOKENS), &[0]).chunks(7) {
        (backend.observe(rows, &wanted, &mut |value, rows| collector.add(value, rows))).unwrap();
    }
    let file = NamedTempFile::new().unwrap();
    let read = (Path::new("text"), 1, TOKENS as usize);
    (collector.write(read, &SPECS, (file.as_file(), file.path()))).unwrap();
    Checkpoint::open_gguf(file.path(), &SPECS).unwrap()
}

fn on_the_cpu(graph: Graph) -> Box<dyn Backend> {
    Box::new(backend(graph, Activations::F32))
}

#[test]
fn importance_sums_the_squares_that_each_matrix_meets() {
    let mut model = support::llama_moe();
    let file = importance(&model, on_the_cpu);
    let of = |name: &str| file.tensor(name).expect(name).to_f32();
    let gains = model.tensor("blk.0.attn_norm.weight").values.clone();
    let mut wanted = vec![0.0; HIDDEN];
    for token in tokens(TOKENS) {
        let row = &model.tensor("token_embd.weight").values[token as usize * HIDDEN..][..HIDDEN];
        let mean = row.iter().map(|it| it * it).sum::<f32>() / HIDDEN as f32;
        (0..HIDDEN).for_each(|at| wanted[at] += (row[at] * gains[at]).powi(2) / mean);
    }
    let is_near = |a: &[f32], b: &[f32]| a.iter().zip(b).all(|(a, b)| (a / b - 1.0).abs() < 0.01);
    assert!(is_near(&of("blk.0.attn_k.weight.in_sum2"), &wanted));

    // Each token meets three experts, which see what the router sees.
    let counts = of("blk.1.ffn_down_exps.weight.counts");
    assert_eq!(counts.iter().sum::<f32>(), 3.0 * TOKENS as f32);
    let experts = of("blk.1.ffn_up_exps.weight.in_sum2");
    let column = |at| experts.iter().skip(at).step_by(HIDDEN).sum::<f32>() / 3.0;
    let thirds = Vec::from_iter((0..HIDDEN).map(column));
    assert!(is_near(&thirds, &of("blk.1.ffn_gate_inp.weight.in_sum2")));
}

#[test]
fn a_device_finds_the_importance_that_the_cpu_does() {
    let (model, rig) = (support::llama(), Rig::emulated());
    let (options, cache) = (options(Effort::Off), tempfile::tempdir().unwrap());
    let found = importance(&model, |graph| {
        let capacity = Capacity {
            context: Some(TOKENS as usize),
            ..Capacity::default()
        };
        let tuner = &mut rig.tuner(&options, cache.path());
        Box::new(GpuBackend::unfused(rig.device.clone(), tuner, graph, capacity).unwrap())
    });
    let wanted = importance(&model, on_the_cpu);
    assert_eq!(wanted.tensors().count(), 2 * (2 * 7 + 1));
    for tensor in wanted.tensors() {
        let found = found.tensor(&tensor.name).unwrap().to_f32();
        let is_near = |(a, b): (f32, f32)| (a / b - 1.0).abs() < 0.05;
        assert!(
            found.into_iter().zip(tensor.to_f32()).all(is_near),
            "{}",
            tensor.name
        );
    }
}
