//! The flags for drafts.

use crate::support::{self, Gguf, HIDDEN, Kind, VOCABULARY, Value};
use crate::workspace::Workspace;

/// The answer and its digest.
fn answer(workspace: &Workspace, flags: &str) -> (String, String) {
    let outcome = workspace.kgen(&format!(
        "run tiny.gguf -p hi -n 60 --seed 1 --digest {flags}"
    ));
    let outcome = outcome.succeeded();
    let (_, digest) = outcome.stderr.split_once("state digest: ").unwrap();
    assert_eq!(
        outcome.stderr.contains("drafts: "),
        !flags.contains("none"),
        "{flags}"
    );
    (outcome.stdout.clone(), digest.to_owned())
}

#[test]
fn drafts_change_neither_the_answer_nor_the_digest() {
    let workspace = Workspace::with(&support::repetitive(support::qwen35_moe_mtp()));
    support::llama().write(workspace.path("small.gguf"));
    let run = |flags: &str| answer(&workspace, flags);
    let [greedy, hot] = ["--temp 0 --draft none", "--temp 4 --draft none"].map(run);
    assert_ne!(greedy.1, hot.1);
    assert_eq!(run("--temp 0 --draft ngram"), greedy);
    for flags in ["", "--draft mtp", "--draft-model small.gguf"] {
        assert_eq!(run(&format!("--temp 4 {flags}")), hot);
    }
}

#[test]
fn a_draft_model_may_pad_its_vocabulary_to_another_length() {
    let mut padded = support::llama();
    for name in ["token_embd.weight", "output.weight"] {
        let tensor = padded.tensors.get_mut(name).unwrap();
        tensor.dims[1] += 21;
        tensor.values.resize(HIDDEN * tensor.dims[1], 0.0);
    }
    for (model, small) in [(&padded, &support::llama()), (&support::llama(), &padded)] {
        let workspace = Workspace::with(model);
        small.write(workspace.path("small.gguf"));
        let [plain, drafted] = ["--draft none", "--draft-model small.gguf"]
            .map(|it| answer(&workspace, &format!("--temp 4 {it}")));
        assert_eq!(plain, drafted);
    }
}

#[test]
fn a_draft_models_windows_get_a_note() {
    let workspace = Workspace::new();
    support::step35().write(workspace.path("small.gguf"));
    let outcome = workspace.kgen("run tiny.gguf -p hi -n 2 --draft-model small.gguf");
    outcome.succeeded().noted("small has sliding windows");
}

/// As llama.cpp's converter writes them: with the settings, the embedding and the head, and no layers.
fn blocks_of(mut gguf: Gguf) -> Gguf {
    let is_of_a_layer = |name: &str| name.starts_with("blk.0.") || name.starts_with("blk.1.");
    gguf.tensors.retain(|name, _| !is_of_a_layer(name));
    gguf
}

#[test]
fn mtp_blocks_come_from_a_file_of_their_own() {
    for (model, whole) in [
        (support::step35(), support::step35_mtp()),
        (support::qwen35(), support::qwen35_mtp()),
    ] {
        let (workspace, mut blocks) = (Workspace::with(&model), blocks_of(whole));
        // Its copy of the head must not become the model's.
        blocks.add(
            "output.weight",
            Kind::F32,
            &[HIDDEN, VOCABULARY],
            vec![0.0; HIDDEN * VOCABULARY],
        );
        blocks.write(workspace.path("mtp.gguf"));
        assert_eq!(
            answer(&workspace, "--temp 4 --draft-model mtp.gguf"),
            answer(&workspace, "--temp 4 --draft none")
        );
        blocks.tensors.remove("blk.2.nextn.eh_proj.weight");
        blocks.write(workspace.path("damaged.gguf"));
        (workspace.kgen("run tiny.gguf -p hi --draft-model damaged.gguf"))
            .failed(1, "with the MTP blocks of damaged");
    }
}

#[test]
fn a_draft_model_that_does_not_suit_is_refused_by_name() {
    let workspace = Workspace::new();
    let mut other = support::llama();
    let Some(Value::Array(tokens)) = other.metadata.get_mut("tokenizer.ggml.tokens") else {
        panic!("the model has no tokens");
    };
    tokens.swap(70, 71);
    other.write(workspace.path("other.gguf"));
    support::qwen35().write(workspace.path("hybrid.gguf"));
    blocks_of(support::qwen35_mtp()).write(workspace.path("mtp.gguf"));
    for (flags, cause) in [
        (
            "--draft-model other.gguf",
            "other and tiny need the same vocabulary, but they differ at token 70",
        ),
        (
            "--draft-model hybrid.gguf",
            "hybrid cannot draft for tiny: it has recurrent layers",
        ),
        (
            "--draft-model mtp.gguf",
            "mtp has MTP blocks for a qwen35 model",
        ),
        (
            "--draft-model tiny.gguf --draft mtp",
            "tiny is a whole model",
        ),
        (
            "--draft-model tiny.gguf --draft ngram",
            "no use for --draft-model",
        ),
        ("--draft model", "--draft-model MODEL"),
    ] {
        (workspace.kgen(&format!("run tiny.gguf -p hi {flags}"))).failed(2, cause);
    }
    (workspace.kgen("run tiny.gguf -p hi --draft mtp")).failed(1, "needs an MTP block");
}

#[test]
fn by_default_a_damaged_block_is_left_out_with_a_note() {
    let mut gguf = support::qwen35_mtp();
    gguf.tensors.remove("blk.2.nextn.eh_proj.weight");
    let outcome = Workspace::with(&gguf)
        .kgen("run tiny.gguf -p hi -n 2")
        .succeeded();
    outcome
        .noted("MTP blocks are left out")
        .noted("eh_proj.weight is missing");
}

#[test]
fn blocks_that_a_family_cannot_run_are_named_as_such() {
    let mut gguf = support::llama();
    for (key, count) in [("block_count", 3), ("nextn_predict_layers", 1)] {
        (gguf.metadata).insert(format!("llama.{key}"), Value::Integer(count));
    }
    let (workspace, cause) = (Workspace::with(&gguf), "MTP blocks are not supported");
    (workspace.kgen("run tiny.gguf -p hi -n 2").succeeded()).noted(cause);
    (workspace.kgen("run tiny.gguf -p hi --draft mtp")).failed(1, cause);
}

#[test]
fn bench_times_verifying_missing_and_keeping_drafts() {
    let workspace = Workspace::with(&support::qwen35_moe_mtp());
    support::llama().write(workspace.path("small.gguf"));
    let tests = [
        "tg6 depth=0 batch=1 verify=8",
        "tg6 depth=0 batch=2 draft=mtp",
        "tg8 depth=5 batch=1 draft=mtp accept=2",
        "tg8 depth=64 batch=2 draft=ngram accept=7",
    ];
    let flags = tests.map(|it| format!("--test '{it}'")).join(" ");
    let outcome = workspace
        .kgen(&format!("bench tiny.gguf --json {flags}"))
        .succeeded();
    // Each of four runs has three rounds.
    let rows = outcome
        .noted("accept=2: 24 of 36 draft tokens")
        .json_lines();
    assert!(rows.iter().map(|it| &it["test"]).eq(&tests), "{rows:?}");

    let line = "bench tiny.gguf --draft-model small.gguf --test 'tg4 draft=model accept=0'";
    workspace
        .kgen(line)
        .succeeded()
        .noted("0 of 16 draft tokens");
    for tests in ["", "--test tg4 --test 'tg4 draft=ngram'"] {
        (workspace.kgen(&format!("bench tiny.gguf --draft-model small.gguf {tests}")))
            .failed(2, "no test has a use for --draft-model");
    }
    let three_blocks = Workspace::with(&support::step35_mtp());
    (three_blocks.kgen("bench tiny.gguf --test 'tg8 draft=mtp accept=4'"))
        .failed(2, "got 3 drafts");
}
