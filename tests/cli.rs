//! The real binary, on tiny models, on the CPU.

mod support;

use std::fs;
use std::io::{self, Write};
use std::path::PathBuf;
use std::process::{Command, Output, Stdio};

use serde_json::{Value, json};
use support::{CONTEXT, Folder, Gguf, Kind, VOCABULARY};
use tempfile::TempDir;

/// A folder to run in, which holds a model as `tiny.gguf`.
struct Workspace(TempDir);

struct Outcome {
    status: Option<i32>,
    stdout: String,
    stderr: String,
}

impl Workspace {
    fn with(model: &Gguf) -> Self {
        let workspace = Self(tempfile::tempdir().unwrap());
        model.write(workspace.path("tiny.gguf"));
        workspace
    }

    /// With a model that has no stop token, so that `-n` decides an answer's length.
    fn new() -> Self {
        Self::with(&endless())
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    /// `line` is split at spaces, except between single quotes.
    fn command(&self, line: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_kgen"));
        for (index, part) in line.split('\'').enumerate() {
            match index % 2 {
                0 => command.args(part.split_whitespace()),
                _ => command.arg(part),
            };
        }
        let runs_a_model = !line.starts_with("tokenize") && !line.starts_with("inspect");
        if runs_a_model && !line.contains("--device") {
            command.args(["--device", "cpu"]);
        }
        command.arg("--offline").current_dir(&self.0);
        command.env("KGEN_CACHE", self.path("cache"));
        command
    }

    fn kgen(&self, line: &str) -> Outcome {
        self.command(line).output().unwrap().into()
    }

    fn kgen_with_input(&self, line: &str, input: &str) -> Outcome {
        let (reader, mut writer) = io::pipe().unwrap();
        writer.write_all(input.as_bytes()).unwrap();
        drop(writer);
        self.command(line).stdin(reader).output().unwrap().into()
    }

    fn logits(&self, arguments: &str) -> Vec<f32> {
        let outcome = self.kgen(&format!("logits {arguments} --out logits"));
        assert_eq!(outcome.succeeded().stdout, "");
        let bytes = fs::read(self.path("logits")).unwrap();
        let values = bytes.chunks(4).map(|value| value.try_into().unwrap());
        values.map(f32::from_le_bytes).collect()
    }
}

impl From<Output> for Outcome {
    fn from(output: Output) -> Self {
        Self {
            status: output.status.code(),
            stdout: String::from_utf8(output.stdout).unwrap(),
            stderr: String::from_utf8(output.stderr).unwrap(),
        }
    }
}

impl Outcome {
    #[track_caller]
    fn succeeded(self) -> Self {
        assert_eq!(self.status, Some(0), "{}", self.stderr);
        self
    }

    #[track_caller]
    fn noted(self, text: &str) -> Self {
        assert!(self.stderr.contains(text), "no {text:?} in {}", self.stderr);
        self
    }

    /// One error, which mentions `cause`, and no result.
    #[track_caller]
    fn failed(self, status: i32, cause: &str) {
        assert_eq!(self.status, Some(status), "{}", self.stderr);
        let errors = self.stderr.lines().filter(|l| l.starts_with("error: "));
        assert_eq!(errors.count(), 1, "{}", self.stderr);
        assert_eq!(self.noted(cause).stdout, "");
    }

    fn json_lines(&self) -> Vec<Value> {
        let lines = self.stdout.lines();
        lines.map(|line| line.parse().unwrap()).collect()
    }
}

fn endless() -> Gguf {
    let mut model = support::llama();
    let mut types = vec![1_u32; VOCABULARY - 3];
    types.resize(VOCABULARY, 4);
    model.set("tokenizer.ggml.token_type", types);
    model.metadata.remove("tokenizer.ggml.eos_token_id");
    model
}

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
fn logits_are_one_row_for_each_token_and_need_no_tokenizer() {
    let mut model = support::qwen3_moe();
    model
        .metadata
        .retain(|key, _| !key.starts_with("tokenizer"));
    let workspace = Workspace::with(&model);
    // More tokens than one call or one page holds.
    let tokens: Vec<_> = (0..150).map(|token| token.to_string()).collect();
    let long = workspace.logits(&format!("tiny.gguf --tokens {}", tokens.join(",")));
    assert_eq!(long.len(), 150 * VOCABULARY);
    assert!(long.iter().all(|logit| logit.is_finite()));
    let short = workspace.logits("tiny.gguf --tokens 0,1,2 --ctx 100");
    assert_eq!(short, long[..3 * VOCABULARY]);

    let exact = workspace.logits("tiny.gguf --tokens 0,1,2 --device auto --activations f32");
    assert_ne!(exact, short);
    assert!(exact.iter().zip(short).all(|(a, b)| (a - b).abs() < 0.2));
}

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
    assert_eq!(fs::read(workspace.path("old")).unwrap(), b"kept");
    assert_eq!(fs::read_dir(&workspace.0).unwrap().count(), 2);
}

#[test]
fn no_output_replaces_its_model() {
    let workspace = Workspace::new();
    Folder::of(&support::llama()).write(workspace.path("folder"));
    for (command, file) in [
        ("logits tiny.gguf --tokens 1 --out", "folder/../tiny.gguf"),
        ("logits folder --tokens 1 --out", "folder/model.safetensors"),
        ("bench folder --trace", "folder/config.json"),
        ("tune tiny.gguf --device cuda --out", "tiny.gguf"),
    ] {
        let before = fs::read(workspace.path(file)).unwrap();
        let outcome = workspace.kgen(&format!("{command} {file}"));
        outcome.failed(2, "would overwrite the input");
        assert!(fs::read(workspace.path(file)).unwrap() == before);
    }
}

#[test]
fn drafts_change_neither_the_answer_nor_the_digest() {
    let workspace = Workspace::with(&support::repetitive(support::qwen35_moe_mtp()));
    let run = |flags: &str| {
        let line = format!("run tiny.gguf -p hi -n 60 --seed 1 --digest {flags}");
        let outcome = workspace.kgen(&line).succeeded();
        let (_, digest) = outcome.stderr.split_once("state digest: ").unwrap();
        assert_eq!(outcome.stderr.contains("drafts: "), flags.contains("draft"));
        (outcome.stdout.clone(), digest.to_owned())
    };
    assert_eq!(run("--temp 0"), run("--temp 0 --draft ngram"));
    assert_eq!(run("--temp 4"), run("--temp 4 --draft mtp"));
    assert_ne!(run("--temp 0").1, run("--temp 4").1);

    let line = "bench tiny.gguf --json --test 'tg6 verify=4' --test 'tg6 draft=mtp batch=2'";
    let outcome = workspace.kgen(line).succeeded();
    let rows = outcome.noted("draft tokens accepted").json_lines();
    assert_eq!(rows[0]["test"], "tg6 depth=0 batch=1 verify=4");
    assert_eq!(rows[1]["test"], "tg6 depth=0 batch=2 draft=mtp");
    (Workspace::new().kgen("run tiny.gguf -p hi --draft mtp")).failed(1, "needs an MTP block");
}

#[test]
fn a_chat_with_a_recurrent_model_does_not_read_its_last_prompt_again() {
    let turns = format!("{}\nand then?\n", "hi ".repeat(50));
    let outcome = Workspace::with(&support::qwen35()).kgen_with_input("run tiny.gguf -n 2", &turns);
    outcome.succeeded().noted(" cached)");
}

#[test]
fn bench_prints_a_json_line_for_each_test() {
    let outcome = Workspace::with(&support::granite_moe())
        .kgen("bench tiny.gguf --json --test tg4 --test 'tg2 batch=3 depth=60' --test pp16");
    let rows = outcome.succeeded().json_lines();
    let tests: Vec<_> = rows.iter().map(|row| &row["test"]).collect();
    let expected = ["tg4 depth=0 batch=1", "pp16", "tg2 depth=60 batch=3"];
    assert_eq!(tests, expected);
    for (index, row) in rows.iter().enumerate() {
        assert_eq!([&row["gpu"], &row["model"]], ["CPU", "tiny"]);
        assert!(row["tok_s"].as_f64().unwrap() > 0.0);
        assert_eq!(row["gb_s"].is_number(), index == 0);
        assert!(row.get("bandwidth_share").is_none());
    }
}

#[test]
fn bench_skips_default_tests_beyond_the_context() {
    let outcome = Workspace::new().kgen("bench tiny.gguf").succeeded();
    let stdout = outcome.noted("skipping pp4096").stdout;
    let words: Vec<_> = stdout.split_whitespace().collect();
    assert!(matches!(words[..], ["pp512", _, "tok/s"]), "{stdout}");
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
        ("bench tiny.gguf --test 'tg8 verify=5'", "1 to 4 rows"),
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
fn tokenize_needs_only_a_vocabulary() {
    let mut gguf = support::llama();
    gguf.tensors.clear();
    gguf.metadata.retain(|key, _| key.starts_with("tokenizer."));
    gguf.set("tokenizer.ggml.bos_token_id", 264u32)
        .set("tokenizer.ggml.add_bos_token", true)
        .add("unknown", Kind::Other(200), &[32], Vec::new());
    let workspace = Workspace::with(&gguf);
    gguf.write_shards(workspace.path("part"), 2);
    Folder::of(&support::llama()).write(workspace.path("folder"));
    fs::remove_file(workspace.path("folder/model.safetensors")).unwrap();
    for (arguments, text, ids) in [
        ("tiny.gguf", "a the\n", "264 97 258 10\n"),
        ("tiny.gguf --no-bos", "a<|im_end|>", "97 266\n"),
        ("part-00002-of-00002.gguf --no-bos", "", "\n"),
        ("folder", "a the\n", "97 258 10\n"),
    ] {
        let outcome = workspace.kgen_with_input(&format!("tokenize {arguments}"), text);
        assert_eq!(outcome.succeeded().stdout, ids);
    }
}

#[test]
fn export_writes_a_header_and_kernels_that_follow_the_tuning_file() {
    let workspace = Workspace::new();
    let export = |flags: &str| -> Outcome {
        let mut command = Command::new(env!("CARGO_BIN_EXE_kgen"));
        command.args("export --out kernels --format Q4_0 --shape 4,100,256".split(' '));
        command.args(flags.split(' ')).current_dir(&workspace.0);
        let without_card = command.env("CUDA_VISIBLE_DEVICES", "");
        without_card.output().unwrap().into()
    };
    let read = |file: &str| fs::read_to_string(workspace.path(file)).unwrap();
    export("--op matmul").failed(1, "--arch sm_90a");
    export("--arch sm_120a --variant matmul=fp4").failed(1, "and --activations fp4");
    for operation in ["gate_up", "moe_gate_up", "moe_down", "moe_matmul"] {
        let outcome = export(&format!("--arch sm_80 --op {operation}")).succeeded();
        let files = outcome.noted("exporting the defaults").stdout;
        let [header, source] = [0, 1].map(|line| read(files.lines().nth(line).unwrap()));
        let declaration = &header[header.rfind("cudaError_t").unwrap()..header.rfind(';').unwrap()];
        assert!(declaration.contains("_run(") && source.contains(declaration));
    }

    let profile = "version = 1\ngpu = 'a card'\narch = 'sm_90a'\ncompiler = ''\n[[shape]]\n\
        product = 'matmul Q4_0 m=4 n=100 k=256'\nvariant = 'row'\neffort = 'quick'\nsource = ''\n\
        axes = { rows = 2, inline = 0 }";
    fs::write(workspace.path("profile.toml"), profile).unwrap();
    let outcome = export("--arch sm_90a --tuning profile.toml").succeeded();
    outcome.noted("made on a card");
    let source = read("kernels/kgen_matmul_q4_0_m4_n100_k256.cu");
    assert!(source.contains("as row slices=1 rows=2 inline=0"));
    assert!(source.contains("launch(stage_pass::stage"));
}

#[test]
fn inspect_gives_the_mix_and_the_memory() {
    let mut gguf = support::llama();
    gguf.add("v.patch_embd.weight", Kind::F16, &[4], vec![1.0; 4]);
    let workspace = Workspace::with(&gguf);
    let inspect = |flags: &str| {
        workspace
            .kgen(&format!("inspect tiny.gguf {flags}"))
            .succeeded()
    };
    let json = |flags: &str| inspect(&format!("--json {flags}")).json_lines().remove(0);
    let found = json("");
    assert_eq!(found["architecture"], "llama");
    assert_eq!(found["unused_tensors"], json!(["v.patch_embd.weight"]));
    assert_eq!(found["unsupported"], json!([]));
    let halves = json!({"format": "F16", "tensors": 2, "weights": 8196, "bytes": 16392});
    assert!(found["formats"].as_array().unwrap().contains(&halves));
    // Two layers keep 128 keys and 128 values, of two bytes each.
    assert_eq!(found["memory"]["kv_bytes"], CONTEXT * 1024);
    assert_eq!(json("--ctx 128")["memory"]["kv_bytes"], 128 * 1024);
    assert!(json("--ctx 128 --kv q8")["memory"]["kv_bytes"].as_u64() < Some(80 * 1024));
    let text = inspect("").stdout;
    for expected in [
        "Q4_0",
        "read per token",
        "524.3 kB",
        "CUDA context",
        "unsupported: nothing",
    ] {
        assert!(text.contains(expected), "{text}");
    }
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

#[cfg(unix)]
#[test]
fn serve_answers_as_run_does_and_drains_at_sigterm() {
    use std::io::{BufRead, BufReader, Read};

    let workspace = Workspace::new();
    let mut command = workspace.command("serve tiny.gguf --port 0 --draft ngram");
    let mut server = command
        .env_remove("KGEN_API_KEY")
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    let mut notes = String::new();
    let mut lines = BufReader::new(server.stderr.take().unwrap()).lines();
    let port = lines.find_map(|line| {
        let line = line.unwrap();
        notes += &line;
        let address = line.strip_prefix("serving at http://127.0.0.1:")?;
        address.strip_suffix("/v1")?.parse::<u16>().ok()
    });
    let port = port.expect(&notes);
    assert!(notes.contains("tools will be described") && notes.contains("memory plan: "));
    (workspace.kgen(&format!("serve tiny.gguf --port {port}"))).failed(1, "choose another");

    let body = json!({
        "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 200, "seed": 3, "stream": true,
    });
    let mut stream = std::net::TcpStream::connect(("127.0.0.1", port)).unwrap();
    let head = format!(
        "POST /v1/chat/completions HTTP/1.0\r\nContent-Length: {}",
        body.to_string().len()
    );
    write!(stream, "{head}\r\n\r\n{body}").unwrap();
    stream.peek(&mut [0]).unwrap();
    let kill = format!("kill -TERM {}", server.id());
    assert!(
        Command::new("sh")
            .args(["-c", &kill])
            .status()
            .unwrap()
            .success()
    );
    let mut events = String::new();
    stream.read_to_string(&mut events).unwrap();
    assert_eq!(server.wait().unwrap().code(), Some(0));

    let chunks = events
        .lines()
        .filter_map(|line| line.strip_prefix("data: ")?.parse::<Value>().ok());
    let text: String = chunks
        .filter_map(|chunk| Some(chunk["choices"][0]["delta"]["content"].as_str()?.to_owned()))
        .collect();
    let run = workspace.kgen("run tiny.gguf -p Hi -n 200 --seed 3");
    assert_eq!(text + "\n", run.succeeded().stdout);
}
