//! A kernel author's loop through the real binary, with no card.

#![cfg(unix)]

mod workspace;

use std::fs;

use serde_json::Value;
use workspace::{Workspace, assert_has, printed};

const MANUAL: &str = include_str!("../docs/variants.md");
const SPEC: &str = "s/variants/plain.toml";
const CORE: &str = "s/templates/cuda/cores/plain.cu.tera";

fn blocks(language: &str) -> impl Iterator<Item = &'static str> {
    let fenced = MANUAL.split("```").skip(1).step_by(2);
    fenced.filter_map(move |block| block.strip_prefix(language).map(str::trim_start))
}

/// The manual's variant, with more of its spec and a change to its core.
fn plain(more: &str, (right, wrong): (&str, &str)) -> Workspace {
    let [spec, core] = ["toml", "cpp"].map(|it| blocks(it).next().unwrap());
    assert!(core.contains(right));
    Workspace::with(&[
        (SPEC, &format!("{spec}{more}")),
        (CORE, &core.replacen(right, wrong, 1)),
    ])
}

fn read(workspace: &Workspace, path: &str) -> String {
    fs::read_to_string(workspace.0.path().join(path)).unwrap()
}

#[test]
fn the_manual_takes_a_copy_to_a_profile() {
    let workspace = Workspace::with(&[]);
    let lines = blocks("sh").flat_map(str::lines);
    let text = String::from_iter(lines.map(|line| workspace.expect(line, 0)));
    assert_has(
        &text,
        &[
            "Q4_K: ok in the embedding and 4 products",
            ".entry moe_down_q4_k",
            "default, not timed",
        ],
    );
    assert!(!text.contains("warning"), "{text}");
    assert_has(
        &read(&workspace, "mine.toml"),
        &["variant = \"mine\"", "effort = \"off\"", "pairs = 2"],
    );
    let exported = read(
        &workspace,
        "kernels/kgen_moe_down_q4_k_m1_n2048_k512_8of256.cu",
    );
    assert_has(&exported, &["mine pairs=2"]);
    let again = blocks("sh").next().unwrap().lines().next().unwrap();
    assert_has(&workspace.expect(again, 2), &["mine.toml exists"]);
}

#[test]
fn every_built_in_spec_can_be_copied_beside_itself() {
    let workspace = Workspace::with(&[]);
    let listing = workspace.expect("kgen specs", 0);
    let paths = listing.lines().filter_map(|line| line.split(' ').next());
    for (index, path) in paths.filter(|it| it.ends_with(".toml")).enumerate() {
        let name = if path.starts_with("archs") {
            String::new()
        } else {
            format!("--name copy{index}")
        };
        workspace.expect(&format!("kgen specs {path} --copy s {name}"), 0);
    }
    assert_eq!(workspace.expect("kgen specs --specs s", 0), listing);
    let text = workspace.expect("kgen gen --specs s --format copy0", 0);
    assert_has(&text, &["Format_copy0"]);
    assert_eq!(
        workspace.expect("kgen specs Q4_0", 0),
        include_str!("../specs/formats/q4_0.toml")
    );
}

#[test]
fn a_fault_in_long_rows_is_found_and_its_command_replays_it() {
    let workspace = plain("", ("first + row, group", "first + row, group % 96"));
    let text = workspace.expect("kgen check --specs s Q4_0 'plain threads=64'", 1);
    let (_, failure) = text.split_once("a kernel differs").unwrap();
    let (_, command) = failure.split_once("To replay it: ").unwrap();
    assert_has(command, &["threads=64", "--cases 1"]);
    assert_has(&workspace.expect(command, 1), &[failure]);
    workspace.expect(
        "kgen check --specs s Q4_0 plain --shape 1,40,3072 --cases 1",
        0,
    );
    workspace.expect(
        "kgen check --specs s Q4_0 plain --shape 1,40,3104 --cases 1",
        1,
    );
}

#[test]
fn shapes_are_drawn_to_meet_a_requirement() {
    let more = "require = [{ that = 'k >= 4096 && k % 1024 == 0', because = 'it is made so' }]";
    let workspace = plain(more, ("", ""));
    let text = workspace.expect("kgen check --specs s Q4_0 plain --cases 3", 0);
    assert_has(&text, &["and 3 products"]);
    let text = workspace.expect("kgen check --specs s Q4_0 plain --shape 1,8,64", 1);
    assert_has(&text, &["plain.toml:9:", "it is made so"]);
}

#[test]
fn what_is_named_must_run() {
    let workspace = Workspace::with(&[]);
    for (names, status, cause) in [
        ("NVFP4 fp4", 1, "fp4 needs fp4_mma, which sm_90a lacks"),
        ("F16 dp4a_wide", 1, "takes no float weights"),
        ("Q4_0 vsm --op moe_down", 1, "vsm never ran"),
        ("TQ1_0 --shapes 35b", 1, "TQ1_0 never ran"),
        ("'vsm2 warps=3'", 2, "warps = [16, 8, 4, 2, 1]"),
        ("--variant 'vsm2 warps'", 2, "`warps` is none"),
        ("dp4a --activations fp4", 2, "drop --activations"),
    ] {
        assert_has(
            &workspace.expect(&format!("kgen check {names}"), status),
            &[cause],
        );
    }
    let text = workspace.expect("kgen gen --variant 'row slices=8' --shape 1,64,256", 1);
    assert_has(
        &text,
        &["row slices=8: ", "a warp would have nothing to do"],
    );
    let line = "kgen export --tokens 4 --shapes 35b --arch sm_90a --out kernels";
    assert_has(&workspace.expect(line, 2), &["cannot be used with"]);
}

#[test]
fn the_kernel_for_four_bit_activations_is_checked_and_shown() {
    let (workspace, flags) = (Workspace::with(&[]), "--arch sm_120a --activations fp4");
    let text = workspace.expect(&format!("kgen check {flags} NVFP4 fp4 --cases 2"), 0);
    assert_has(&text, &["and 2 products"]);
    let flags = format!("{flags} --format NVFP4 --shape 64,256,512");
    let ptx = workspace.expect(&format!("kgen gen {flags} --emit ptx"), 0);
    assert_has(&ptx, &["kind::mxf4nvf4.block_scale"]);
    workspace.expect(&format!("kgen gen {flags} --emit cubin --out k.cubin"), 0);
    assert!(
        fs::read(workspace.0.path().join("k.cubin"))
            .unwrap()
            .starts_with(b"\x7fELF")
    );
    assert_has(
        &workspace.expect(&format!("kgen export {flags} --out k"), 0),
        &["_fp4.cu"],
    );
}

#[test]
fn candidates_are_ranked_by_cost_with_their_geometry() {
    let workspace = Workspace::with(&[]);
    let line =
        "kgen tune --arch sm_86 --format Q4_0 --shape 1,100,256 --variant 'row inline=1' --json";
    let output = workspace.command(line).output().unwrap();
    let rows = serde_json::Deserializer::from_slice(&output.stdout).into_iter::<Value>();
    let rows = Vec::from_iter(rows.map(Result::unwrap));
    assert_eq!(rows.len(), 4);
    assert!(rows.is_sorted_by_key(|it| it["estimated_us"].as_f64().unwrap()));
    for (index, row) in rows.iter().enumerate() {
        let threads = row["threads"].as_u64().unwrap();
        assert_eq!(row["blocks"], 100u64.div_ceil(threads / 32));
        assert_eq!(row["default"], index == 0);
        assert!((0.1..=1.0).contains(&row["occupancy"].as_f64().unwrap()));
        assert!(fs::exists(row["cubin"].as_str().unwrap()).unwrap());
    }
}

#[test]
fn a_profile_is_written_though_nobody_reads_the_listing() {
    let workspace = Workspace::with(&[]);
    let line = "kgen tune --arch sm_80 --format Q4_0 --shape 1,64,512 --tune off --out p.toml";
    printed(
        workspace.command(line).stdout(std::io::pipe().unwrap().1),
        0,
    );
    assert_has(&read(&workspace, "p.toml"), &["[[shape]]"]);
}

#[test]
fn a_compilers_message_cites_the_templates_line() {
    let shape = "--specs s --arch sm_90a --format Q4_0 --shape 1,64,256 --variant plain";
    for (change, place) in [
        (
            ("float sum = 0;", "float sum = 0"),
            "plain.cu.tera:7: a `;` may be missing",
        ),
        (
            ("Group g;", "Grope g;"),
            "plain.cu.tera:10 (generated line ",
        ),
    ] {
        let workspace = plain("", change);
        for command in [
            "check --cases 1",
            "tune",
            "export --out k",
            "gen --emit ptx",
        ] {
            assert_has(
                &workspace.expect(&format!("kgen {command} {shape}"), 1),
                &[place],
            );
        }
        assert!(!workspace.0.path().join("k").exists());
    }
    let core = include_str!("../templates/wgsl/cores/tile.wgsl.tera")
        .replace("task: Task;", "task: Tusk;");
    let workspace = Workspace::with(&[("s/templates/wgsl/cores/tile.wgsl.tera", &core)]);
    let line = "kgen export --specs s --arch wgsl --format Q4_0 --shape 1,64,256 --out k";
    assert_has(
        &workspace.expect(line, 1),
        &["tile.wgsl.tera:9 (generated line "],
    );
}

/// Marks go into a user's templates, and must leave no trace.
#[test]
fn copies_of_the_templates_render_what_the_originals_do() {
    let workspace = Workspace::with(&[]);
    for path in workspace
        .expect("kgen specs", 0)
        .lines()
        .filter(|it| it.starts_with("templates"))
    {
        workspace.expect(&format!("kgen specs {path} --copy s"), 0);
    }
    for flags in [
        "--shapes 35b",
        "--op moe_down --shape 64,256,512",
        "--arch wgsl --shapes 35b",
    ] {
        let [original, copy] =
            ["", "--specs s"].map(|it| workspace.expect(&format!("kgen gen {flags} {it}"), 0));
        assert!(original == copy, "{flags}");
    }
}

#[test]
fn slips_in_a_folder_get_a_warning_with_the_nearest_name() {
    let spec = blocks("toml")
        .next()
        .unwrap()
        .replace("slices = 1", "slices = 1, residnet = 2");
    let core = blocks("cpp").next().unwrap();
    let workspace = Workspace::with(&[(SPEC, &spec), (CORE, core), ("s/shape/a.toml", "")]);
    assert_has(
        &workspace.expect("kgen gen --specs s", 0),
        &[
            "plain.toml:8: nothing reads `residnet`",
            "is `resident`",
            "s/shape;",
            "is shapes",
        ],
    );
}

#[test]
fn sass_without_its_tool_says_how_to_get_it() {
    let workspace = Workspace::with(&[]);
    // Installing NVRTC needs the usual PATH.
    workspace.expect("kgen gen --emit ptx", 0);
    let tool = workspace.0.path().join("nvdisasm");
    let sass = |status| {
        printed(
            workspace
                .command("kgen gen --emit sass")
                .env("PATH", workspace.0.path()),
            status,
        )
    };
    if !fs::exists("/usr/local/cuda/bin/nvdisasm").unwrap() {
        assert_has(&sass(1), &["nvidia-cuda-nvdisasm"]);
    }
    std::os::unix::fs::symlink("/bin/false", tool).unwrap();
    assert_has(&sass(1), &["nvdisasm failed"]);
}
