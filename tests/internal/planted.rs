//! Templates from a user's folder: faults that the property test must catch, and a new variant.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::mem::discriminant;
use std::rc::Rc;

use super::emulator::Emulator;
use super::products::{check_all, draw_kernels, failures};
use super::rig::{Rig, options};
use crate::check::{Draw, Size};
use crate::spec::{Input, Specs};
use crate::tune::Effort;

/// The emulator, under a folder of specs that holds these paths and texts.
fn rig_with(files: &[(&str, &str)]) -> Rig {
    Rig::emulated_with(specs_with(files))
}

pub fn specs_with(files: &[(&str, &str)]) -> Specs {
    let folder = tempfile::tempdir().unwrap();
    for (path, text) in files {
        let path = folder.path().join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }
    Specs::load(Some(folder.path())).unwrap()
}

/// Replays the very kernels that `every_format_and_variant` draws for `format`, until one fails.
fn assert_caught(template: &str, right: &str, wrong: &str, format: &str) {
    let text = Specs::load(None).unwrap().templates()[template].clone();
    assert!(
        text.contains(right),
        "{template} no longer has `{right}`; plant this fault anew"
    );
    let rig = rig_with(&[(
        &format!("templates/cuda/{template}"),
        &text.replace(right, wrong),
    )]);
    let format = rig.specs.format(format).unwrap();
    let is_caught = rig.specs.variants().iter().any(|variant| {
        let kernels = draw_kernels(&rig, &format, variant, &variant.operations, 1);
        !failures(&rig, &kernels, 3).is_empty()
    });
    assert!(is_caught, "`{wrong}` in {template} went unnoticed");
}

#[test]
fn a_wrong_shift_is_caught() {
    assert_caught("format.cuh.tera", "copies >> 4", "copies >> 3", "IQ2_XXS");
}

#[test]
fn a_dropped_tail_is_caught() {
    assert_caught(
        "cores/tile.cu.tera",
        "(rows + 15) / 16",
        "rows / 16",
        "Q4_0",
    );
}

#[test]
fn a_wrong_stride_is_caught() {
    let (right, wrong) = ("F::tile_bytes(STEPS)", "(F::tile_bytes(STEPS) - 16)");
    assert_caught("cores/tile.cu.tera", right, wrong, "Q4_0");
}

#[test]
fn a_swapped_nibble_is_caught() {
    let wrong =
        "nibbles = nibbles << 4 & 0xF0F0F0F0 | nibbles >> 4 & 0x0F0F0F0F; return negative ?";
    assert_caught("format.cuh.tera", "return negative ?", wrong, "IQ4_NL");
}

#[test]
fn a_missing_scale_is_caught() {
    let (right, wrong) = ("fmaf(a.scale, total, sum)", "total + sum");
    assert_caught("product/int8.cuh.tera", right, wrong, "Q4_0");
}

/// Faults in what all variants share, each of which only one size can show.
const AT_REAL_SIZES: [(&str, &str, &str); 6] = [
    (
        "layout.cuh.tera",
        "i64(step) * STEP_BYTES",
        "i64(step % 32) * STEP_BYTES",
    ),
    (
        "product/matvec/job.cuh.tera",
        "Core core(first,",
        "Core core(first % 2048,",
    ),
    (
        "product/gemm/weights.cuh.tera",
        "row / 16 : 0",
        "row % 2048 / 16 : 0",
    ),
    (
        "product/gemm/feeders.cuh.tera",
        "row / 16 : 0",
        "row % 2048 / 16 : 0",
    ),
    (
        "product/matvec/job.cuh.tera",
        "[shared.routing.ids[slot]]",
        "[shared.routing.ids[slot] - (shared.routing.ids[slot] == 287)]",
    ),
    (
        "product/gemm/matrices.cuh.tera",
        "[job.expert]",
        "[job.expert - (job.expert == 287)]",
    ),
];

#[test]
fn faults_in_long_rows_late_rows_and_the_last_expert_are_caught_in_every_core() {
    let mut texts = BTreeMap::new();
    let built_in = Specs::load(None).unwrap();
    for (template, right, wrong) in AT_REAL_SIZES {
        let path = format!("templates/cuda/{template}");
        let text: &mut String = texts
            .entry(path)
            .or_insert(built_in.templates()[template].clone());
        assert!(text.contains(right), "{template} no longer has `{right}`");
        *text = text.replace(right, wrong);
    }
    let files = Vec::from_iter(texts.iter().map(|(path, text)| (&**path, &**text)));
    let mut cores = BTreeSet::new();
    for variant in (built_in.variants().iter()).filter(|it| cores.insert(&it.core)) {
        let (specs, is_fp4) = (specs_with(&files), variant.input == Input::Fp4);
        let arch = specs
            .arch(if is_fp4 { "sm_120a" } else { "sm_90a" })
            .unwrap();
        let rig = Rig::new(specs, Rc::new(Emulator::new(arch, 4)));
        let (checker, format) = (rig.checker(), rig.specs.format("NVFP4").unwrap());
        for size in [
            Size::LongRows,
            Size::ManyRows,
            Size::ManyExperts,
            Size::ManyTokens,
        ] {
            let draws = (0..70).map(|it| Draw::numbered(&format, variant, None, it));
            let mut draws =
                draws.filter(|it| discriminant(&it.subject.size) == discriminant(&size));
            match size {
                Size::ManyTokens => assert!(!checker.finds_fault(&draws.next().unwrap())),
                Size::ManyExperts if !variant.operations.iter().any(|it| it.has_experts()) => {}
                _ => assert!(
                    draws.any(|it| checker.finds_fault(&it)),
                    "{} passed with {size:?}",
                    variant.name
                ),
            }
        }
    }
}

#[test]
fn the_audit_names_the_first_operation_that_differs() {
    let template = "delta_net/step.cu.tera";
    let text = Specs::load(None).unwrap().templates()[template].replace("sigmoid(", "sigmoid(-");
    let rig = rig_with(&[(&format!("templates/cuda/{template}"), &text)]);
    let comparisons = super::models::audit(&rig, &super::support::qwen35_moe());
    let wrong = Vec::from_iter(comparisons.iter().filter(|it| it.differs()));
    assert!(wrong[0].step.contains(" after blk.0."), "{}", wrong[0].step);
    assert!(
        wrong
            .iter()
            .all(|it| it.step.starts_with("delta_net") && it.phase == crate::backend::Phase::Decode)
    );
}

/// The first block in `language` of the manual's page on variants.
fn from_the_manual(language: &str) -> &'static str {
    let (_, rest) = include_str!("../../docs/variants.md")
        .split_once(&format!("```{language}"))
        .unwrap();
    rest.split_once("```").unwrap().0
}

#[test]
fn a_new_variant_with_its_own_template_joins_the_candidates() {
    let rig = rig_with(&[
        ("variants/plain.toml", from_the_manual("toml")),
        ("templates/cuda/cores/plain.cu.tera", from_the_manual("cpp")),
    ]);
    let (format, variant) = (
        rig.specs.format("Q5_K").unwrap(),
        rig.specs.variant("plain").unwrap(),
    );
    let kernels = draw_kernels(&rig, &format, &variant, &variant.operations, 2);
    check_all(&rig, &kernels, 3);

    let (options, cache) = (options(Effort::Quick), tempfile::tempdir().unwrap());
    let shortlist = rig
        .tuner(&options, cache.path())
        .space
        .shortlist(&kernels[0].0, &crate::report::Silent)
        .unwrap();
    let (own, others): (Vec<_>, Vec<_>) = shortlist
        .iter()
        .partition(|it| it.candidate.name == "plain");
    assert_eq!(own.len(), 2);
    assert!(!others.is_empty());
}
