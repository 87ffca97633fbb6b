//! Bad input is named, and loses nothing.

use std::fs;

use crate::support::{self, Folder, Kind};
use crate::workspace::{Outcome, Workspace, endless};

#[test]
fn failed_logits_leave_the_folder_as_it_was() {
    let workspace = Workspace::new();
    fs::write(workspace.path("old"), "kept").unwrap();
    workspace
        .kgen("logits tiny.gguf --tokens 1,267 --out old")
        .failed(2, "token 267 is outside the model's vocabulary of 267");
    workspace
        .kgen("logits tiny.gguf --tokens 1,2,3 --ctx 2 --out new")
        .failed(2, "3 tokens, but the context holds 2");
    workspace
        .kgen("logits tiny.gguf --tokens 1 --out absent/new")
        .failed(1, "cannot write absent/new");
    (workspace.kgen("logits tiny.gguf --tokens 1 --out new/")).failed(1, "names a folder");
    assert_eq!(fs::read(workspace.path("old")).unwrap(), b"kept");
    assert_eq!(fs::read_dir(&workspace.0).unwrap().count(), 2);
}

#[test]
fn no_output_replaces_an_input() {
    let workspace = Workspace::new();
    workspace
        .kgen("specs dp4a --copy own --name mine")
        .succeeded();
    let profile = "version = 1\ngpu = ''\narch = ''\ncompiler = ''\n";
    fs::write(workspace.path("profile"), profile).unwrap();
    Folder::of(&support::llama()).write(workspace.path("folder"));
    for (command, file) in [
        ("logits tiny.gguf --tokens 1 --out", "folder/../tiny.gguf"),
        ("logits folder --tokens 1 --out", "folder/model.safetensors"),
        ("bench folder --trace", "folder/config.json"),
        ("tune tiny.gguf --device cuda --out", "tiny.gguf"),
        (
            "tune --specs own --device cuda --out",
            "own/variants/mine.toml",
        ),
        (
            "gen --specs own --out",
            "own/templates/cuda/cores/mine.cu.tera",
        ),
        (
            "quantize tiny.gguf --format Q8_0 --specs own -o",
            "own/variants/mine.toml",
        ),
        (
            "logits tiny.gguf --tokens 1 --tuning profile --out",
            "profile",
        ),
        ("bench tiny.gguf --tuning profile --trace", "profile"),
    ] {
        let before = fs::read(workspace.path(file)).unwrap();
        let outcome = workspace.kgen(&format!("{command} {file}"));
        outcome.failed(2, "would overwrite the input");
        assert!(fs::read(workspace.path(file)).unwrap() == before);
    }
}

#[test]
fn bad_model_files_are_named() {
    let workspace = Workspace::new();
    let whole = endless().to_bytes();
    fs::write(workspace.path("header.gguf"), &whole[..100]).unwrap();
    fs::write(workspace.path("data.gguf"), &whole[..whole.len() - 1]).unwrap();
    let changed = |name, key, value: &str| endless().set(key, value).write(workspace.path(name));
    changed("architecture.gguf", "general.architecture", "mamba");
    changed("split.gguf", "tokenizer.ggml.pre", "jais");
    let mut typed = endless();
    typed.tensor("output.weight").kind = Kind::Other(77);
    typed.write(workspace.path("type.gguf"));
    for (model, cause) in [
        ("absent.gguf", "absent.gguf"),
        ("header.gguf", "cut short"),
        ("data.gguf", "cut short"),
        ("architecture.gguf", "mamba"),
        ("split.gguf", "`jais`"),
        ("type.gguf", "type 77 (output.weight)"),
    ] {
        let outcome = workspace.kgen(&format!("run {model} -p hi"));
        outcome.failed(1, cause);
    }
    let outcome = workspace.kgen("run tiny.gguf -p hi --chat-template absent.jinja");
    outcome.failed(1, "cannot read absent.jinja");
}

#[test]
fn a_bad_spec_is_named_with_its_line() {
    let workspace = Workspace::new();
    fs::create_dir_all(workspace.path("specs/formats")).unwrap();
    let spec = "# A value is missing.\n\nname =\n";
    fs::write(workspace.path("specs/formats/mine.toml"), spec).unwrap();
    let outcome = workspace.kgen("run tiny.gguf -p hi --specs specs");
    outcome.failed(1, "mine.toml:3:");
}

#[test]
fn bad_flags_are_usage_errors() {
    let workspace = Workspace::new();
    for (line, cause) in [
        ("run tiny.gguf --temp -1", "0 or more"),
        ("run tiny.gguf --temp nan", "0 or more"),
        ("run tiny.gguf --top-p 1.5", "from 0 to 1"),
        ("run tiny.gguf --min-p -0.1", "from 0 to 1"),
        ("run tiny.gguf --top-k -1", "--top-k"),
        ("run tiny.gguf -n 0", "from 1 to"),
        ("run tiny.gguf --ctx 0", "from 1 to"),
        ("run tiny.gguf --threads 0", "--threads"),
        ("run tiny.gguf --gpu-memory 12", "such as 12GB"),
        ("run tiny.gguf --gpu-memory 0GB", "such as 12GB"),
        (
            "run tiny.gguf --gpu-memory 1.5GiB --device cpu",
            "is for a GPU",
        ),
        ("run tiny.gguf --gpus 0 --device cpu", "--gpus is for a GPU"),
        ("run tiny.gguf --gpus 0,1 --device wgpu", "only CUDA splits"),
        ("run tiny.gguf --gpus 0,x", "--gpus"),
        ("inspect tiny.gguf --gpus 0,1", "such as 12GB"),
        ("run tiny.gguf --think maybe", "on, off"),
        ("run tiny.gguf --raw", "-p <PROMPT>"),
        ("run tiny.gguf --raw -p hi --system s", "--system"),
        ("run tiny.gguf --raw -p ''", "the prompt is empty"),
        ("run tiny.gguf --device cuda --activations f32", "CPU only"),
        ("logits tiny.gguf --tokens 1,x --out logits", "--tokens"),
        ("bench tiny.gguf --test pp4000000000", "at most"),
        ("bench tiny.gguf --test pp0", "from 1 to"),
        ("bench tiny.gguf --test 'pp8 batch=2'", "`ppN` or"),
        ("bench tiny.gguf --test 'tg8 width=2'", "`ppN` or"),
        ("bench tiny.gguf --test 'tg8 batch=0'", "from 1 to"),
        ("bench tiny.gguf --test 'tg8 verify=9'", "1 to 8 rows"),
        (
            "bench tiny.gguf --test 'tg8 accept=2'",
            "accept needs drafts",
        ),
        ("bench tiny.gguf --test 'tg8 draft=mtp accept=8'", "0 to 7"),
        (
            "bench tiny.gguf --test 'tg8 draft=auto accept=2'",
            "accept needs drafts of one kind",
        ),
        (
            "bench tiny.gguf --test 'tg8 batch=17 draft=mtp accept=2'",
            "at most 16 sequences",
        ),
        ("bench tiny.gguf --test 'tg8 draft=all'", "ngram or mtp"),
        ("bench tiny.gguf --test pp64 --ctx 8", "needs 64 positions"),
        ("bench tiny.gguf --ctx 8", "no standard test fits"),
        ("bench tiny.gguf --format Q4_0", "cannot be used with"),
        ("perplexity text tiny.gguf", "give the model first"),
        ("serve absent --port -1", "0..=65535"),
        ("serve absent --port 0 --api-key é", "printable ASCII"),
        ("serve absent --port 0 --allow-origin a.example", "a scheme"),
        (
            "serve absent --port 0 --allow-origin http://a.example/b",
            "a scheme",
        ),
    ] {
        workspace.kgen(line).failed(2, cause);
    }
    let mut serve = workspace.command("serve absent --port 0 --allow-origin http://a.example/");
    let output = serve.env("KGEN_API_KEY", "\r").output().unwrap();
    Outcome::from(output).failed(2, "in KGEN_API_KEY, the key is empty");
}

#[test]
fn everything_unsupported_is_named_at_once() {
    let mut gguf = support::llama();
    gguf.set("llama.attention.value_length", 32u32)
        .set("llama.expert_group_count", 2u32)
        .set("llama.rope.scaling.type", "spiral")
        .set("tokenizer.ggml.pre", "klingon");
    gguf.tensor("blk.0.attn_q.weight").kind = Kind::Other(200);
    gguf.tensor("blk.1.ffn_up.weight").kind = Kind::Other(201);
    let workspace = Workspace::with(&gguf);
    let inspected = workspace.kgen("inspect tiny.gguf --json").succeeded();
    let problems = &inspected.json_lines()[0]["unsupported"];
    assert_eq!(problems.as_array().unwrap().len(), 6, "{problems}");
    let causes = ["attn_q", "ffn_up", "value_length", "group_count", "spiral"];
    let run = workspace.kgen("run tiny.gguf -p a");
    (causes.into_iter().fold(run, Outcome::noted)).failed(1, "klingon");
    let logits = workspace.kgen("logits tiny.gguf --tokens 1 --out logits");
    (causes.into_iter().fold(logits, Outcome::noted)).failed(1, "tiny cannot run");
}
