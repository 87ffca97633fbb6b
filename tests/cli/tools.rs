//! `logits`, `bench`, `tokenize`, `export` and `inspect`.

use std::fs;
use std::process::Command;

use serde_json::json;

use crate::support::{self, CONTEXT, Folder, Kind, VOCABULARY};
use crate::workspace::{Outcome, Workspace};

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
        assert_eq!(row["tflop_s"].is_number(), index == 1);
        assert!(row.get("bandwidth_share").is_none());
    }
}

#[test]
fn bench_needs_only_a_config_for_random_weights() {
    let workspace = Workspace::new();
    let mut config = support::Folder::of(&support::llama()).config;
    config["vocab_size"] = 300.into();
    std::fs::write(workspace.path("config.json"), config.to_string()).unwrap();
    let bench = |format| workspace.kgen(&format!("bench . --test pp4 --random-weights {format}"));
    bench("").succeeded().noted("100.0% BF16");
    bench("Q4_K_M").succeeded().noted("% Q5_0");
    bench("Q4_Z").failed(2, "Q4_K");
}

#[test]
fn bench_skips_default_tests_beyond_the_context() {
    let outcome = Workspace::new().kgen("bench tiny.gguf").succeeded();
    let stdout = outcome.noted("skipping pp4096").stdout;
    let words: Vec<_> = stdout.split_whitespace().collect();
    assert!(
        matches!(words[..], ["pp512", _, "tok/s", _, "TFLOP/s"]),
        "{stdout}"
    );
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
fn export_of_a_model_has_a_kernel_for_each_of_its_matrices() {
    let export = |model: &support::Gguf, flags: &str| {
        let workspace = Workspace::with(model);
        let mut command = Command::new(env!("CARGO_BIN_EXE_kgen"));
        command.args("export tiny.gguf --out kernels --offline".split(' '));
        command.args(flags.split(' ')).current_dir(&workspace.0);
        let command = (command.env("CUDA_VISIBLE_DEVICES", "")).env("KGEN_CACHE", "cache");
        (Outcome::from(command.output().unwrap()), workspace)
    };
    // Only the first has a plain SwiGLU.
    for (model, operation) in [
        (support::qwen3_moe(), "moe_gate_up"),
        (support::gpt_oss(), "moe_matmul"),
    ] {
        let (outcome, workspace) =
            export(&model, "--arch sm_80 --dtype bf16 --random-weights Q8_0");
        outcome.succeeded();
        let read = |file: &str| fs::read_to_string(workspace.path("kernels").join(file)).unwrap();
        let manifest: serde_json::Value = read("tensors.json").parse().unwrap();
        let kernels = manifest["kernels"].as_object().unwrap();
        assert!(manifest.to_string().contains("[\"blk.0.attn_q.weight\"]"));
        for name in kernels.keys() {
            assert!(name.ends_with("_bf16"), "{name}");
            assert!(read(&format!("{name}.h")).contains("const uint16_t* x, uint16_t* out"));
            assert!(read(&format!("{name}.cu")).contains("narrow("));
        }
        for (tensor, operation) in [
            ("blk.0.attn_q.", "matmul"),
            ("blk.1.attn_output.", "matmul"),
            ("blk.0.ffn_gate_inp.", "matmul"),
            ("blk.0.ffn_gate_exps.", operation),
            ("blk.1.ffn_up_exps.", operation),
            ("blk.1.ffn_down_exps.", "moe_down"),
        ] {
            let takers = kernels
                .iter()
                .filter(|it| it.1.to_string().contains(tensor));
            let names = Vec::from_iter(takers.map(|it| it.0));
            assert_eq!(names.len(), 2, "{tensor} is in {names:?}");
            for (name, tokens) in names.iter().zip(["_m1_", "_m512_"]) {
                assert!(
                    name.starts_with(&format!("kgen_{operation}_")) && name.contains(tokens),
                    "{name}"
                );
            }
        }
    }
    let refuse = |flags, cause| export(&support::llama(), flags).0.failed(2, cause);
    refuse("--arch wgsl --dtype f16", "drop --dtype");
    refuse("--dtype f64", "f32, f16 or bf16");
    refuse("--shapes 35b", "cannot be used with");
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

    let cards = &json("--gpus 24GB,24GB --ctx 128")["cards"];
    assert_eq!(
        [&cards[0]["layers"], &cards[1]["layers"]],
        [&json!([0, 0]), &json!([1, 1])]
    );
    assert_eq!(cards[1]["memory"]["kv_bytes"], 128 * 512);
    let text = inspect("--gpus 24GB,24GB").stdout;
    assert!(
        text.contains("card 1 of 24.00 GB, layers 1 to 1, for a context of 512"),
        "{text}"
    );
    assert!(inspect("--gpus 1GB").stdout.contains("does not fit"));
}

#[test]
fn embed_reads_a_file_from_windows_as_its_texts() {
    let workspace = Workspace::new();
    let typed = workspace.kgen("embed tiny.gguf one two").succeeded();
    let piped = workspace.kgen_with_input("embed tiny.gguf", "\u{feff}one\r\ntwo\r\n");
    assert_eq!(piped.succeeded().stdout, typed.stdout);
    assert_eq!(typed.json_lines().len(), 2);
}
