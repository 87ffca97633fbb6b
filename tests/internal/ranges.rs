//! Weights and activations beyond `f16`'s range, in every core that takes the tensor cores.

use std::sync::Arc;

use super::models::{capacity_for, logits_of, open, plan_of};
use super::products::{Kernel, draw_for_each};
use super::rig::{Rig, for_each_variant, options};
use super::support::{self, Gguf, Kind};
use crate::backend::cpu::{Activations, CpuBackend};
use crate::backend::gpu::{GpuBackend, problems_of};
use crate::backend::{Backend, PAGE};
use crate::ops::product::{Case, Pairing, Product, as_product};
use crate::spec::{self, FieldKind, Format, Input, Variant};
use crate::tune::{Effort, Entrant, Problem, Profile};

fn takes_tensor_cores(variant: &Variant) -> bool {
    variant.input != Input::Int8 || variant.kind == spec::Kind::Gemm
}

/// 2^20 and 2^-20, or as much of that as a field in `f16` holds.
fn factors(format: &Format) -> [f32; 2] {
    let has_halves = format.fields.iter().any(|it| it.kind == FieldKind::F16);
    match (has_halves, format.is_float()) {
        (true, true) => [14, -20],
        (true, false) => [20, -13],
        (false, _) => [20, -20],
    }
    .map(|exponent| 2f32.powi(exponent))
}

fn large_and_small_weights(rig: &Rig, kernels: &[Kernel]) {
    let checker = rig.checker();
    let compiled = checker.compile(kernels.iter().map(|it| (&it.0, &it.1)));
    for ((product, candidate), kernel) in kernels.iter().zip(compiled.unwrap()) {
        let kernel = kernel.unwrap_or_else(|error| panic!("{product} as {candidate}: {error}"));
        let each = product.matrices.iter().map(|it| factors(&it.format));
        let [large, small] = each
            .reduce(|a, b| [a[0].min(b[0]), a[1].max(b[1])])
            .unwrap();
        for (factor, peak) in [(1.0, 1e7), (large, 1.0), (small, 1.0)] {
            let mut case = Case::new(product, product.m, peak, 5);
            case.scale_weights(factor);
            (checker.run(case, candidate, &kernel))
                .unwrap_or_else(|it| panic!("{product} as {candidate}, times {factor:e}: {it}"));
        }
    }
}

#[test]
fn large_and_small_weights_lose_nothing_in_the_emulator() {
    let rig = Rig::emulated();
    let names = ["Q4_K", "MXFP4", "IQ3_S", "Q8_K", "BF16", "NF4", "F32"];
    let formats = names.map(|it| rig.specs.format(it).unwrap());
    rig.checker().prepare(&formats).unwrap();
    // Each core meets every third format, starting with another.
    let cores = rig.variants().filter(|it| takes_tensor_cores(it));
    let kernels = cores.enumerate().flat_map(|(index, variant)| {
        draw_for_each(&rig, variant, formats[index % 3..].iter().step_by(3), 1)
    });
    large_and_small_weights(&rig, &Vec::from_iter(kernels));
}

fn in_every_format(rig: &Rig, variant: &Arc<Variant>) {
    if takes_tensor_cores(variant) {
        let kernels = draw_for_each(rig, variant, rig.specs.formats().iter(), 1);
        large_and_small_weights(rig, &kernels);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn large_and_small_weights_lose_nothing_on_the_gpu() {
    for_each_variant(Rig::gpu, in_every_format);
}

#[test]
#[ignore = "needs a GPU"]
fn large_and_small_weights_lose_nothing_within_smaller_targets_on_the_gpu() {
    // sm_89 has the shared memory of sm_120a, whose own kernels no other card can run.
    std::thread::scope(|scope| {
        for arch in ["sm_75", "sm_86", "sm_89"] {
            scope.spawn(move || for_each_variant(|| Rig::gpu_as(arch), in_every_format));
        }
    });
}

/// A model whose up projections are `factor` times as large, which its down projections undo.
fn with_large_activations(mut gguf: Gguf, factor: f32) -> Gguf {
    for (name, tensor) in &mut gguf.tensors {
        let own = match name {
            _ if name.contains(".ffn_up") => factor,
            _ if name.contains(".ffn_down") => 1.0 / factor,
            _ => continue,
        };
        tensor.kind = Kind::F32;
        tensor.values.iter_mut().for_each(|it| *it *= own);
    }
    gguf
}

fn largest_difference(exact: &[Vec<f32>], got: &[Vec<f32>]) -> f32 {
    let (exact, got) = (exact.concat(), got.concat());
    assert!(got.iter().all(|it| it.is_finite()));
    let largest = |values: &mut dyn Iterator<Item = f32>| values.fold(0.0, |a, b| b.abs().max(a));
    largest(&mut exact.iter().zip(&got).map(|(a, b)| a - b)) / largest(&mut exact.iter().copied())
}

/// Of the logits after a short prompt, relative to the largest.
fn error_of(rig: &Rig, gguf: &Gguf) -> f32 {
    let (plan, capacity) = (plan_of(rig, gguf), capacity_for(&[9], 0));
    let mut cpu = CpuBackend::new(plan.clone(), capacity, Activations::F32).unwrap();
    let exact = logits_of(&mut cpu, plan.vocabulary(), &[9], 0);
    let mut gpu = open(rig, &plan, capacity).unwrap();
    largest_difference(&exact, &logits_of(&mut gpu, plan.vocabulary(), &[9], 0))
}

fn activations_between_a_pair_may_have_any_size(rig: &Rig) {
    for gguf in [support::llama(), support::qwen3_moe()] {
        let gguf = |factor| with_large_activations(gguf.clone(), factor);
        let capacity = capacity_for(&[9], 0);
        let problems = problems_of(
            &plan_of(rig, &gguf(1.0)),
            rig.generator.arch(),
            capacity,
            None,
        );
        let hands_on = |it: &Product| it.pairing == Some(Pairing::HandsOn);
        assert!((problems.unwrap().iter()).any(|it| as_product(&**it).is_some_and(hands_on)));
        let usual = error_of(rig, &gguf(1.0));
        assert!(usual < 0.02, "{usual}");
        for factor in [2f32.powi(24), 2f32.powi(-24)] {
            let error = error_of(rig, &gguf(factor));
            assert!(
                error < 2.0 * usual,
                "{error} with {factor:e}, and else {usual}"
            );
        }
    }
}

#[test]
fn activations_between_a_pair_may_have_any_size_in_the_emulator() {
    activations_between_a_pair_may_have_any_size(&Rig::emulated());
}

#[test]
#[ignore = "needs a GPU"]
fn activations_between_a_pair_may_have_any_size_on_the_gpu() {
    activations_between_a_pair_may_have_any_size(&Rig::gpu());
}

/// A tuning file that takes int8 for short chunks, and `f16` for long ones.
#[test]
fn long_chunks_round_as_short_ones_do() {
    const LENGTH: usize = 17 * PAGE;
    let (rig, cache) = (Rig::emulating("sm_89"), tempfile::tempdir().unwrap());
    let (plan, capacity) = (plan_of(&rig, &support::llama()), capacity_for(&[LENGTH], 0));
    let (mut options, arch) = (options(Effort::Off), rig.generator.arch());
    let problems = problems_of(&plan, arch, capacity, None).unwrap();
    let space = rig.space(&options);
    let choose = |problem: &dyn Problem| -> Option<Entrant> {
        let name = ["int8", "gemm"][usize::from(problem.tokens() > 512)];
        let candidates = problem.candidates(&space).unwrap();
        let candidate = candidates.into_iter().find(|it| it.name == name)?;
        Some(space.enter(problem, candidate).unwrap())
    };
    let choices = Vec::from_iter(
        problems
            .iter()
            .filter_map(|it| Some((&**it, choose(&**it)?))),
    );
    assert!(choices.iter().any(|it| it.1.candidate.name == "int8"));
    assert!(choices.iter().any(|it| it.0.tokens() > 512));
    options.pinned = Some(Profile::untimed(&space, String::new(), &choices));

    let tuner = &mut rig.tuner(&options, cache.path());
    let mut backend = GpuBackend::new(rig.device.clone(), tuner, &plan, capacity).unwrap();
    let pages = Vec::from_iter(0..(LENGTH / PAGE) as u32);
    let tokens = Vec::from_iter((0..LENGTH as u32).map(|it| it * 7 % 101));
    let rows = super::plans::rows(&tokens, &pages);
    let long = backend.prompt_logits(&rows).unwrap();
    let short = backend.prompt_logits(&rows[..PAGE]).unwrap();
    assert!(short[..] == long[..short.len()]);
}
