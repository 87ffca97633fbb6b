//! Every format under every variant, element by element against the `f64` reference.
//!
//! A shape costs a compile, so each pair draws a few shapes, and then many values on each.

use std::sync::Arc;

use proptest::prelude::*;
use proptest::sample::select;
use proptest::strategy::ValueTree;

use super::rig::{Rig, for_each_variant, runner, shapes_to_draw};
use crate::check::{Draw, ShapeChoices, Size, Subject, ValueChoices, Values};
use crate::codegen::Candidate;
use crate::ops::product::Product;
use crate::spec::{Format, Kind, Operation, Variant};

pub type Kernel = (Product, Candidate);

/// Up to `count` kernels: a variant may refuse some shapes, or all of them.
pub fn draw_kernels(
    rig: &Rig,
    format: &Arc<Format>,
    variant: &Arc<Variant>,
    operations: &[Operation],
    count: usize,
) -> Vec<Kernel> {
    let mut runner = runner(&format!("{} {}", format.name, variant.name), 1);
    let strategy = (select(operations.to_vec()), any::<ShapeChoices>());
    let draw = |_| {
        let (operation, choices) = strategy.new_tree(&mut runner).unwrap().current();
        let (format, variant) = (format.clone(), variant.clone());
        let subject = Subject {
            format,
            variant,
            operation,
            size: Size::Small,
        };
        let (product, candidate) = rig.checker().draw(&subject, &choices).unwrap();
        Some((product, candidate?))
    };
    (0..64 * count).filter_map(draw).take(count).collect()
}

/// Tries each kernel on several sets of values, routings and token counts. All must compile.
pub fn failures(rig: &Rig, kernels: &[Kernel], cases: u32) -> Vec<String> {
    let checker = rig.checker();
    let compiled = checker.compile(
        kernels
            .iter()
            .map(|(product, candidate)| (product, candidate)),
    );
    let mut failures = Vec::new();
    for ((product, candidate), kernel) in kernels.iter().zip(compiled.unwrap()) {
        let name = format!("{product} as {candidate}");
        let kernel = kernel.unwrap_or_else(|error| panic!("{name}: {error}"));
        let values = any::<ValueChoices>().prop_map(|choices| Values::draw(product, &choices));
        let outcome = runner(&name, cases).run(&values, |values| {
            Ok(checker.run(values.case(product), candidate, &kernel)?)
        });
        failures.extend(outcome.err().map(|error| format!("{name}: {error}")));
    }
    failures
}

pub fn check_all(rig: &Rig, kernels: &[Kernel], cases: u32) {
    let failures = failures(rig, kernels, cases);
    let (failed, all) = (failures.len(), kernels.len());
    assert!(
        failed == 0,
        "{failed} of {all} kernels failed:\n{}",
        failures.join("\n")
    );
}

/// Up to `count` kernels for each of `formats`, and at least one in all.
pub fn draw_for_each<'f>(
    rig: &Rig,
    variant: &Arc<Variant>,
    formats: impl Iterator<Item = &'f Arc<Format>>,
    count: usize,
) -> Vec<Kernel> {
    let draw = |format| draw_kernels(rig, format, variant, &variant.operations, count);
    let kernels = Vec::from_iter(formats.flat_map(draw));
    assert!(!kernels.is_empty(), "{} ran no shape", variant.name);
    kernels
}

#[test]
fn every_format_and_variant_matches_the_reference_in_the_emulator() {
    let (rig, mut kernels) = (Rig::emulated(), Vec::new());
    rig.checker().prepare(rig.specs.formats()).unwrap();
    for (index, variant) in rig.variants().enumerate() {
        // Matrix products are slow to emulate, and share their decoders. So only `gemm` takes every format.
        let is_special = variant.kind == Kind::Gemm && variant.name != "gemm";
        let stride = if is_special { 7 } else { 1 };
        let formats = rig.specs.formats()[index % stride..].iter().step_by(stride);
        kernels.extend(draw_for_each(&rig, variant, formats, shapes_to_draw(1)));
    }
    check_all(&rig, &kernels, 3);
}

/// Seven cases in a row have each size. The variants take different formats.
fn every_variant_at_real_sizes(rig: &Rig) {
    let names = ["Q4_K", "IQ3_S", "Q8_0", "NVFP4", "Q6_K"];
    for (variant, name) in rig.variants().zip(names.iter().cycle()) {
        let format = rig.specs.format(name).unwrap();
        let numbers = 0..7 * shapes_to_draw(1) as u32;
        let mut draws =
            Vec::from_iter(numbers.map(|it| Draw::numbered(&format, variant, None, it)));
        draws.retain(|it| !matches!(it.subject.size, Size::Small));
        let refusals = rig
            .checker()
            .fuzz(&draws)
            .unwrap_or_else(|it| panic!("{it}"));
        assert!(
            refusals.len() >= 3 && refusals.iter().all(Option::is_none),
            "{refusals:?}"
        );
    }
}

#[test]
fn every_variant_matches_the_reference_at_real_sizes_in_the_emulator() {
    every_variant_at_real_sizes(&Rig::emulated());
}

#[test]
#[ignore = "needs a GPU"]
fn every_variant_matches_the_reference_at_real_sizes_on_the_gpu() {
    every_variant_at_real_sizes(&Rig::gpu());
}

#[test]
fn four_bit_activations_match_the_reference_in_the_emulator() {
    let rig = Rig::emulating("sm_120a");
    let (format, variant) = (
        rig.specs.format("NVFP4").unwrap(),
        rig.specs.variant("fp4").unwrap(),
    );
    let draw = |&operation| draw_kernels(&rig, &format, &variant, &[operation], shapes_to_draw(1));
    let kernels = Vec::from_iter(variant.operations.iter().flat_map(draw));
    assert!(kernels.len() >= variant.operations.len());
    check_all(&rig, &kernels, 3);
}

#[test]
#[ignore = "needs a GPU"]
fn every_format_and_variant_matches_the_reference_on_the_gpu() {
    for_each_variant(Rig::gpu, |rig, variant| {
        let formats = rig.specs.formats().iter();
        let kernels = draw_for_each(rig, variant, formats, shapes_to_draw(1));
        check_all(rig, &kernels, 3);
    });
}

/// Small enough to run under `compute-sanitizer`.
#[test]
#[ignore = "needs a GPU"]
fn each_kind_of_kernel_runs_once_for_the_sanitizer_gpu() {
    let rig = Rig::gpu();
    rig.checker().prepare(rig.specs.formats()).unwrap();
    for format in rig.specs.formats() {
        rig.checker().embedding(format).unwrap();
    }
    let (mut formats, mut kernels) = (rig.specs.formats().iter().cycle(), Vec::new());
    for variant in rig.variants() {
        for &operation in &variant.operations {
            let mut next = formats.by_ref().take(rig.specs.formats().len());
            let kernel =
                next.find_map(|format| draw_kernels(&rig, format, variant, &[operation], 1).pop());
            kernels.push(kernel.unwrap_or_else(|| panic!("{} ran no {operation}", variant.name)));
        }
    }
    check_all(&rig, &kernels, 1);
}

#[test]
fn the_three_row_variants_of_gate_and_up_give_the_same_bits() {
    use crate::ops::product::{Case, ProductFixture};
    use crate::spec::ShapeCase;
    use crate::tune::Fixture;

    let rig = Rig::emulated();
    let (operation, format) = (Operation::MoeGateUp, "IQ3_S".into());
    let shape = ShapeCase {
        operation,
        format,
        m: 1,
        n: 21,
        k: 2304,
        experts: 9,
        used: 3,
    };
    let (product, checker) = (
        Product::from_case(&shape, &rig.specs).unwrap(),
        rig.checker(),
    );
    let [v, vsm, vsm2] = ["v", "vsm", "vsm2"].map(|name| {
        let variants = [rig.specs.variant(name).unwrap()];
        let candidate = &product
            .candidates_among(&rig.generator, &variants, 4)
            .unwrap()[0];
        let kernel = checker
            .compile([(&product, candidate)].into_iter())
            .unwrap()
            .remove(0)
            .unwrap();
        let case = Case::new(&product, 1, 1.0, 2);
        let fixture = ProductFixture::new(rig.testbed(), case, &[&kernel], 0).unwrap();
        fixture.check(&kernel, candidate).unwrap().unwrap()
    });
    assert!(v == vsm && v == vsm2);
}
