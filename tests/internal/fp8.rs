//! Prompts in FP8 cost a model about what the CPU says they do.

use super::models::{capacity_for, median_divergence, plan_of, quantized_llama};
use super::rig::{Rig, options};
use crate::backend::cpu::{Activations, CpuBackend};
use crate::backend::gpu::{GpuBackend, problems_of};
use crate::backend::{Backend, PAGE};
use crate::ops::Graph;
use crate::ops::product::as_product;
use crate::spec::{Lossy, Operation};
use crate::tune::{Effort, Problem, TuneOptions};

/// The median KL divergence from `f32` over a prompt, with FP8 on the CPU and on the device.
fn costs(rig: &Rig, graph: &Graph, tokens: &[u32]) -> [f64; 2] {
    let capacity = capacity_for(&[tokens.len()], 0);
    let pages = Vec::from_iter(0..tokens.len().div_ceil(PAGE) as u32);
    let logits = |backend: &mut dyn Backend| {
        let all = backend.prompt_logits(&super::plans::rows(tokens, &pages));
        Vec::from_iter(all.unwrap().chunks(graph.vocabulary()).map(<[f32]>::to_vec))
    };
    let [exact, on_the_cpu] = [Activations::F32, Activations::Fp8]
        .map(|it| logits(&mut CpuBackend::new(graph.clone(), capacity, it).unwrap()));
    let options = TuneOptions {
        lossy: Some(Lossy::Fp8),
        ..options(Effort::Off)
    };
    let cache = tempfile::tempdir().unwrap();
    let tuner = &mut rig.tuner(&options, cache.path());
    let mut device = GpuBackend::new(rig.device.clone(), tuner, graph, capacity).unwrap();
    [on_the_cpu, logits(&mut device)].map(|it| median_divergence(&exact, &it))
}

fn the_cpu_predicts_the_cost(rig: &Rig) {
    let tokens = Vec::from_iter((0..24).map(|it| it * 7 % 101));
    let [predicted, cost] = costs(rig, &plan_of(rig, &quantized_llama()), &tokens);
    assert!(
        (predicted / 2.0..2.0 * predicted).contains(&cost),
        "{cost} for {predicted}"
    );
}

#[test]
fn the_cpu_predicts_the_cost_in_the_emulator() {
    the_cpu_predicts_the_cost(&Rig::emulated());
}

#[test]
#[ignore = "needs a GPU"]
fn the_cpu_predicts_the_cost_on_the_gpu() {
    the_cpu_predicts_the_cost(&Rig::gpu());
}

#[test]
fn a_variant_for_prompts_can_be_forced_on_a_model() {
    let rig = Rig::emulated();
    let (graph, variant) = (plan_of(&rig, &quantized_llama()), "gemm_fp8");
    let options = TuneOptions {
        lossy: Some(Lossy::Fp8),
        forced: [(Operation::Matmul, rig.specs.variant(variant).unwrap())].into(),
        ..options(Effort::Off)
    };
    let capacity = capacity_for(&[9], 0);
    let problems = problems_of(&graph, rig.generator.arch(), capacity, options.lossy).unwrap();
    let products = problems.iter().filter_map(|it| as_product(&**it));
    for product in products.filter(|it| it.operation == Operation::Matmul) {
        let first = product.candidates(&rig.space(&options)).unwrap().remove(0);
        assert_eq!(first.name == variant, product.prefill, "{product}");
    }
}
