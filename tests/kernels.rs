//! The real binary's kernel commands, with no GPU: `gen`, and `tune` for an absent card.

use std::fs;
use std::path::Path;
use std::process::{Command, Output};

/// The files of `generated/`, and the flags that make each. Each is of the variant that wins its shape on Hopper.
const SAMPLES: [(&str, &str); 4] = [
    (
        "matmul_q4_k_prompt.cu",
        "--op matmul --format Q4_K --variant persistent --shape 4096,4096,4096 --arch sm_90a",
    ),
    (
        "matmul_q4_k.cu",
        "--op matmul --format Q4_K --variant dp4a --shape 1,4096,4096 --arch sm_90a",
    ),
    (
        "moe_gate_up_iq3_s.cu",
        "--op moe_gate_up --format IQ3_S --variant dp4a --shape 1,512,2048 --arch sm_90a",
    ),
    (
        "matmul_nvfp4.cu",
        "--op matmul --format NVFP4 --variant mma --shape 8,20480,4096 --arch sm_90a",
    ),
];

fn kgen(line: &str) -> Output {
    let mut command = Command::new(env!("CARGO_BIN_EXE_kgen"));
    // With no card in sight, these tests mean the same on every machine.
    command
        .args(line.split(' '))
        .env("CUDA_VISIBLE_DEVICES", "")
        .output()
        .unwrap()
}

fn stdout_of(line: &str) -> String {
    let output = kgen(line);
    assert!(
        output.status.success(),
        "{line}: {}",
        String::from_utf8_lossy(&output.stderr)
    );
    String::from_utf8(output.stdout).unwrap()
}

#[test]
fn the_generated_samples_have_not_drifted() {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("generated");
    for (file, flags) in SAMPLES {
        let stored = fs::read_to_string(folder.join(file))
            .unwrap_or_default()
            .replace("\r\n", "\n");
        let remedy = format!("cargo run -- gen {flags} --out generated/{file}");
        assert!(
            stored == stdout_of(&format!("gen {flags}")),
            "{file} has drifted; run\n{remedy}"
        );
    }
    assert_eq!(fs::read_dir(folder).unwrap().count(), SAMPLES.len());
}

#[test]
fn tune_compiles_every_candidate_for_an_absent_card_and_times_none() {
    let listing = stdout_of("tune --arch sm_120a");
    let candidates: Vec<&str> = listing
        .lines()
        .filter_map(|line| line.strip_prefix("  "))
        .collect();
    for variant in ["v ", "vsm ", "vsm2 ", "w8h2v ", "dp4a ", "mma "] {
        assert!(
            candidates.iter().any(|line| line.starts_with(variant)),
            "no {variant}in\n{listing}"
        );
    }
    for line in candidates {
        assert!(
            line.contains(" registers ") && line.ends_with("not timed"),
            "{line}"
        );
    }
}

#[test]
fn no_candidate_for_step37_spills_on_sm_120a() {
    let listing = stdout_of("tune --arch sm_120a --shapes step37");
    assert!(listing.contains("\n  fp4 "), "{listing}");
    for line in listing.lines().filter(|line| line.starts_with("  ")) {
        assert!(line.contains(" 0 spilled"), "{line}");
    }
}

/// Each warp has five steps, so three of the ring's four slots are never refilled.
#[test]
fn a_ring_that_is_refilled_only_in_part_stays_in_registers() {
    let listing = stdout_of("tune --arch sm_90a --format NVFP4 --shape 1,4096,5120");
    let wanted = |line: &&str| line.contains("dp4a slices=8 teams=2 depth=4 waves=1 inline=1");
    let line = listing.lines().find(wanted).expect(&listing);
    assert!(line.contains(" 0 spilled"), "{line}");
}

#[test]
fn every_architecture_compiles_each_kind_of_core() {
    for arch in ["75", "80", "86", "89", "90a", "100a", "120a", "121a"] {
        for (variant, shape) in [
            ("dp4a", "1,64,512"),
            ("mma", "8,64,512"),
            ("gemm", "32,64,512"),
            ("mma_wide", "32,64,512"),
        ] {
            let flags =
                format!("--format Q6_K --shape {shape} --variant matmul={variant} --tune off");
            assert!(stdout_of(&format!("tune --arch sm_{arch} {flags}")).contains(" 0 spilled"));
        }
    }
}

/// Runs `line` with a folder of specs that holds one file.
fn with_spec(file: &str, text: &str, line: &str) -> Output {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join(file);
    fs::create_dir(path.parent().unwrap()).unwrap();
    fs::write(path, text).unwrap();
    let mut command = Command::new(env!("CARGO_BIN_EXE_kgen"));
    command
        .args(line.split(' '))
        .arg("--specs")
        .arg(folder.path());
    command.env("CUDA_VISIBLE_DEVICES", "").output().unwrap()
}

#[test]
fn the_variant_in_the_manual_passes_its_check() {
    let (_, manual) = include_str!("../docs/specs.md")
        .split_once("## Variants")
        .unwrap();
    let spec = manual
        .split("```")
        .nth(1)
        .unwrap()
        .trim_start_matches("toml");
    let output = with_spec("variants/example.toml", spec, "check example Q4_0");
    assert!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );
}

#[test]
fn a_format_may_be_named_like_anything_in_the_templates() {
    let spec = include_str!("../specs/formats/q4_0.toml")
        .replace("\"Q4_0\"", "\"Core\"")
        .replace("ggml_type", "#");
    let output = with_spec(
        "formats/core.toml",
        &spec,
        "tune --arch sm_90a --tune off --format Core --shape 1,64,64",
    );
    assert!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );
}

#[test]
fn a_shape_set_cannot_pass_the_kernels_limits() {
    for (case, expected) in [
        ("k = 256, used = 40", "at most 32 experts"),
        ("k = 2147483616, used = 8", "at most 131072"),
    ] {
        let spec = format!(
            "version = 1\nname = 'mine'\nsummary = 'mine'\n\
             cases = [{{ operation = 'moe_gate_up', format = 'Q4_0', m = 1, n = 64, experts = 64, {case} }}]"
        );
        let output = with_spec(
            "shapes/mine.toml",
            &spec,
            "tune --arch sm_90a --shapes mine",
        );
        assert_eq!(output.status.code(), Some(1));
        assert!(String::from_utf8(output.stderr).unwrap().contains(expected));
    }
}

#[test]
fn wrong_requests_name_their_cause() {
    for (line, status, expected) in [
        ("gen --format Q9_9", 2, "Q4_K"),
        (
            "gen --variant w8h2v",
            2,
            "no variant of matmul, which has dp4a",
        ),
        (
            "gen --shape 1,64,96",
            2,
            "K must be a multiple of 256 for Q4_K",
        ),
        ("gen --shape 1,0,256", 2, "three positive numbers"),
        ("gen --arch sm_50", 2, "sm_75"),
        (
            "tune --variant vsm --format Q4_0 --shape 1,64,64",
            2,
            "no variant of matmul",
        ),
        ("tune --shape 1,64,64", 2, "both --format"),
        ("gen --emit cubin", 2, "--out FILE"),
        ("gen --arch wgsl --emit ptx", 2, "drop --emit"),
        ("specs dp4", 2, "nearest is dp4a"),
        ("specs job.cuh.tera", 2, "give the path"),
        ("tune --variant softmax=vsm", 2, "moe_gate_up"),
        ("tune model.gguf --shapes 35b", 2, "not both"),
        ("tune", 1, "--arch"),
        ("bench --ops", 1, "NVIDIA"),
        ("bench --ops --device cpu", 2, "GPU kernels"),
        (
            "bench --ops --tuning no-such-profile.toml",
            1,
            "no-such-profile.toml",
        ),
    ] {
        let output = kgen(line);
        let message = String::from_utf8(output.stderr).unwrap();
        assert_eq!(output.status.code(), Some(status), "{line}: {message}");
        assert!(
            message.contains(expected) && output.stdout.is_empty(),
            "{line}: {message}"
        );
    }
}
