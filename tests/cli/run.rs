//! `kgen run`.

use std::fs;
use std::io;
use std::process::{Command, Stdio};

use crate::support::{self, CONTEXT, Folder};
use crate::workspace::{Outcome, Workspace, endless};

fn likeliest(logits: &[f32]) -> u32 {
    let best = (0..).zip(logits).max_by(|a, b| a.1.total_cmp(b.1));
    best.unwrap().0
}

#[test]
fn run_streams_an_answer_and_reports_on_stderr() {
    let outcome = Workspace::new().kgen("run tiny.gguf --raw -p abc -n 12");
    let outcome = outcome
        .succeeded()
        .noted(&format!("device: CPU, context: {CONTEXT} tokens"))
        .noted("loaded in")
        .noted("first token")
        .noted("prompt: 3 tokens")
        .noted("generated: 12 tokens");
    assert!(outcome.stdout.len() > 12 && outcome.stdout.ends_with('\n'));
}

#[test]
fn each_architecture_answers_alike_from_a_gguf_and_a_folder() {
    for model in [support::llama, support::granite_moe, support::qwen3_moe] {
        let workspace = Workspace::with(&model());
        Folder::of(&model()).write(workspace.path("folder"));
        let [file, folder] = ["tiny.gguf", "folder"].map(|name| {
            let line = format!("run {name} -p 'in the hall' -n 8 --seed 3 --activations f32");
            workspace.kgen(&line).succeeded().stdout
        });
        assert!(file.len() > 1);
        assert_eq!(file, folder);
    }
}

#[test]
fn a_seed_repeats_an_answer() {
    let workspace = Workspace::new();
    let run = |flags: &str| {
        let outcome = workspace.kgen(&format!("run tiny.gguf -p hi -n 24 {flags}"));
        outcome.succeeded()
    };
    assert_ne!(run("--seed 1").stdout, run("--seed 2").stdout);
    assert_ne!(run("--seed -1").stdout, run("--seed -1").stdout);
    let unseeded = run("");
    let mut lines = unseeded.stderr.lines();
    let flags = lines.find_map(|line| line.strip_prefix("sampling: "));
    assert_eq!(run(flags.unwrap()).stdout, unseeded.stdout);
}

#[test]
fn each_filter_can_leave_only_the_likeliest_token() {
    let workspace = Workspace::new();
    let answer = |flags: &str| {
        let outcome = workspace.kgen(&format!("run tiny.gguf -p hi -n 16 --seed 1 {flags}"));
        outcome.succeeded().stdout
    };
    let greedy = answer("--temp 0");
    assert_ne!(answer("--temp 2"), greedy);
    for filter in ["--top-k 1", "--top-p 0.0001", "--min-p 1"] {
        assert_eq!(answer(&format!("--temp 2 {filter}")), greedy, "{filter}");
    }
}

#[test]
fn a_models_own_repetition_penalty_applies() {
    let answer = |model: &support::Gguf, flags: &str| {
        let line = format!("run tiny.gguf -p hi -n 48 --temp 0 {flags}");
        Workspace::with(model).kgen(&line).succeeded().stdout
    };
    let (plain, mut penalized) = (endless(), endless());
    penalized.set("general.sampling.penalty_repeat", 5_f32);
    assert_ne!(answer(&penalized, ""), answer(&plain, ""));
    assert_eq!(answer(&penalized, ""), answer(&plain, "--repeat-penalty 5"));
    assert_eq!(answer(&penalized, "--repeat-penalty 1"), answer(&plain, ""));
}

#[test]
fn flags_override_the_models_sampling_defaults() {
    let mut model = endless();
    model.set("general.sampling.temp", 0.5_f32);
    model.set("general.sampling.top_k", 7_u32);
    Workspace::with(&model)
        .kgen("run tiny.gguf -p hi -n 1 --top-k 9 --seed 4")
        .succeeded()
        .noted("--temp 0.5 --top-k 9 --top-p 1 --min-p 0 --seed 4");
}

#[test]
fn a_stop_token_ends_the_answer() {
    let mut model = endless();
    let first = likeliest(&Workspace::new().logits("tiny.gguf --tokens 97"));
    model.set("tokenizer.ggml.eot_token_id", first);
    let outcome = Workspace::with(&model).kgen("run tiny.gguf --raw -p a --temp 0");
    assert_eq!(outcome.succeeded().stdout, "\n");
}

#[test]
fn a_full_context_is_announced_and_a_longer_prompt_refused() {
    let workspace = Workspace::new();
    workspace
        .kgen("run tiny.gguf --raw -p abc --ctx 10")
        .succeeded()
        .noted("the context of 10 tokens is full")
        .noted("generated: 8 tokens");
    workspace
        .kgen("run tiny.gguf --raw -p abcdef --ctx 4")
        .failed(2, "6 tokens, but the context holds 4");
}

#[test]
fn a_chat_answers_as_its_transcript_does_from_a_cold_cache() {
    let workspace = Workspace::new();
    // The first answer is one token, so that the transcript is easy to tell from stdout.
    let (flags, system) = ("-n 1 --temp 0", "x".repeat(70));
    let first = format!(
        "<|im_start|>system\n{system}<|im_end|>\n<|im_start|>user\nhi<|im_end|>\n\
         <|im_start|>assistant\n"
    );
    let raw = |prompt: &str| {
        let outcome = workspace.kgen(&format!("run tiny.gguf --raw -p '{prompt}' {flags}"));
        outcome.succeeded().stdout
    };
    let first_answer = raw(&first);
    let second = format!(
        "{first}{}<|im_end|>\n<|im_start|>user\nmore<|im_end|>\n<|im_start|>assistant\n",
        first_answer.strip_suffix('\n').unwrap()
    );
    let line = format!("run tiny.gguf --system {system} {flags}");
    let chat = workspace.kgen_with_input(&line, "hi\n\nmore\n");
    let chat = chat.succeeded().noted("(64 cached)");
    assert_eq!(chat.stdout, first_answer + &raw(&second));
}

#[test]
fn a_template_file_sees_the_system_message_and_the_think_switch() {
    let workspace = Workspace::new();
    let template = "{{ raise_exception(messages | tojson ~ enable_thinking) }}";
    fs::write(workspace.path("chat.jinja"), template).unwrap();
    let expected = r#"[{"role": "system", "content": "s"}, {"role": "user", "content": "u"}]False"#;
    workspace
        .kgen("run tiny.gguf -p u --system s --think off --chat-template chat.jinja")
        .failed(1, expected);
    workspace
        .kgen("run tiny.gguf -p u -n 1 --think on")
        .succeeded()
        .noted("--think has no effect");
}

#[test]
fn a_model_without_a_template_runs_only_raw() {
    let mut model = endless();
    model.metadata.remove("tokenizer.chat_template");
    let workspace = Workspace::with(&model);
    workspace.kgen("run tiny.gguf -p hi").failed(1, "--raw");
    workspace.kgen("run tiny.gguf -p hi -n 1 --raw").succeeded();
    fs::write(workspace.path("empty"), "\n").unwrap();
    (workspace.kgen("run tiny.gguf -p hi --chat-template empty")).failed(1, "it is empty");
    for (source, cause) in [
        (
            "{% for it in mesages %}{{ it.content }}{% endfor %}A:",
            "leaves the user's message out",
        ),
        (
            r#"{"chat_template": "{{ messages[0].content }}"}"#,
            "is JSON",
        ),
    ] {
        fs::write(workspace.path("slip"), source).unwrap();
        (workspace.kgen("run tiny.gguf -p hi --chat-template slip")).failed(2, cause);
        (workspace.kgen("serve tiny.gguf --port 0 --chat-template slip")).failed(2, cause);
    }
}

#[test]
fn a_closed_stdout_is_no_error() {
    let workspace = Workspace::new();
    for line in ["run tiny.gguf -p hi", "bench tiny.gguf --test pp4"] {
        let (_, writer) = io::pipe().unwrap();
        let mut command = workspace.command(line);
        let output = command.stdout(Stdio::from(writer)).output().unwrap();
        assert!(!Outcome::from(output).succeeded().stderr.contains("error"));
    }
    let mut export = Command::new(env!("CARGO_BIN_EXE_kgen"));
    export.args("export --out kernels --arch sm_80 --format Q4_0 --shape 1,64,256".split(' '));
    let export = export
        .current_dir(&workspace.0)
        .stdout(io::pipe().unwrap().1);
    Outcome::from(export.output().unwrap()).succeeded();
    assert_eq!(fs::read_dir(workspace.path("kernels")).unwrap().count(), 2);
}

#[test]
fn a_chat_with_a_recurrent_model_does_not_read_its_last_prompt_again() {
    let turns = format!("{}\nand then?\n", "hi ".repeat(50));
    let outcome = Workspace::with(&support::qwen35()).kgen_with_input("run tiny.gguf -n 2", &turns);
    outcome.succeeded().noted(" cached)");
}
