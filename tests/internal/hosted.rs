//! Models whose experts are partly in host memory.

use std::rc::Rc;

use super::checkpoint::Notes;
use super::models::{capacity_for, logits_of, open, plan_of};
use super::plans::rows;
use super::rig::{Rig, options};
use super::support;
use crate::backend::gpu::{GpuBackend, RESERVED_BYTES, footprint};
use crate::backend::{Backend, Capacity, ExpertReads, Output, Phase};
use crate::codegen::Layout;
use crate::device::{Device, Limited};
use crate::error::Result;
use crate::ir::Weights;
use crate::kernels::measure_pinned_bandwidth;
use crate::ops::Graph;
use crate::ops::product::Multiply;
use crate::report::Silent;
use crate::tune::Effort;

fn expert_bytes(graph: &Graph) -> usize {
    layer_bytes(graph).iter().sum()
}

fn layer_bytes(graph: &Graph) -> [usize; 2] {
    let bytes = |weights: &Weights| {
        let first = weights.first();
        weights.matrices.len()
            * Layout::new(&first.tensor.format).matrix_bytes(first.n(), first.k())
    };
    let products = graph
        .trunk
        .iter()
        .filter_map(|node| node.as_a::<Multiply>());
    let stacks = products.filter(|it| it.routing.is_some());
    let sizes = Vec::from_iter(stacks.map(|it| bytes(&it.weights[0])));
    [&sizes[..3], &sizes[3..]].map(|layer| layer.iter().sum())
}

/// On a card that is `short` by so many bytes. Also gives all that was said.
fn open_short(
    rig: &Rig,
    graph: &Graph,
    capacity: Capacity,
    short: usize,
) -> (Result<GpuBackend>, String) {
    let needed = footprint(graph, capacity).unwrap().total() + RESERVED_BYTES;
    let limit = Limited::driver_bytes(rig.device.info()) + needed - short;
    let device = Rc::new(Limited::new(rig.device.clone(), limit));
    let (cache, options) = (tempfile::tempdir().unwrap(), options(Effort::Off));
    let (mut tuner, notes) = (rig.tuner(&options, cache.path()), Notes::default());
    tuner.report = &notes;
    (
        GpuBackend::new(device, &mut tuner, graph, capacity),
        notes.text(),
    )
}

fn logits_do_not_depend_on_where_experts_are(rig: &Rig) {
    let (graph, prompts) = (plan_of(rig, &support::qwen3_moe()), [9, 2]);
    let (capacity, all) = (capacity_for(&prompts, 6), expert_bytes(&graph));
    let mut resident = open(rig, &graph, capacity).unwrap();
    let expected = logits_of(&mut resident, graph.vocabulary(), &prompts, 6);
    assert_eq!(resident.take_expert_reads(), None);
    for (short, split) in [(1, "11 of 12"), (all * 5 / 12, "7 of 12"), (all, "0 of 12")] {
        let (backend, notes) = open_short(rig, &graph, capacity, short);
        let mut backend = backend.unwrap();
        assert!(
            notes.contains(&format!("experts: {split} on the card")),
            "{notes}"
        );
        assert!(logits_of(&mut backend, graph.vocabulary(), &prompts, 6) == expected);
        // Two layers, in each of which two rows choose three of six experts.
        let reads = backend.take_expert_reads().unwrap();
        assert!(
            reads.steps == 6 && (37..72).contains(&reads.all),
            "{reads:?}"
        );
        assert_eq!(reads.from_host == reads.all, short == all);
        let [first, second] = layer_bytes(&graph).map(|bytes| bytes / 6);
        let bytes = |firsts| firsts * first + (reads.from_host - firsts) * second;
        assert!((0..=reads.from_host).any(|firsts| bytes(firsts) == reads.host_bytes));
    }
}

/// One token over and over always takes the same three of a layer's six experts.
fn the_most_used_experts_move_to_the_card(rig: &Rig) {
    let (graph, capacity) = (plan_of(rig, &support::granite_moe()), capacity_for(&[3], 6));
    let run = |backend: &mut GpuBackend| -> (Vec<Vec<f32>>, Option<ExpertReads>) {
        let step = |_| {
            (backend.run(Phase::Decode, &rows(&[7], &[0]), Output::Logits)).unwrap();
            backend.logits().unwrap()
        };
        ((0..16).map(step).collect(), backend.take_expert_reads())
    };
    let mut resident = open(rig, &graph, capacity).unwrap();
    let mut backend = (open_short(rig, &graph, capacity, expert_bytes(&graph) / 2).0).unwrap();
    let [(before, first), (after, second)] = [(); 2].map(|()| run(&mut backend));
    let (first, second) = (first.unwrap(), second.unwrap());
    assert!(
        first.from_host > 0 && second.from_host == 0,
        "{first:?} {second:?}"
    );
    assert_eq!([first.all, second.all], [16 * 2 * 3; 2]);
    assert!(before == after);
    // Other tokens also need the experts that left the card.
    let [found, expected] =
        [&mut backend, &mut resident].map(|it| logits_of(it, graph.vocabulary(), &[3], 6));
    assert!(found == expected && backend.take_expert_reads().unwrap().from_host > 0);
}

#[test]
fn logits_do_not_depend_on_where_experts_are_in_the_emulator() {
    logits_do_not_depend_on_where_experts_are(&Rig::emulated());
}

#[test]
fn the_most_used_experts_move_to_the_card_in_the_emulator() {
    the_most_used_experts_move_to_the_card(&Rig::emulated());
}

#[test]
#[ignore = "needs a GPU"]
fn experts_are_read_from_host_memory_on_the_gpu() {
    let rig = Rig::gpu();
    logits_do_not_depend_on_where_experts_are(&rig);
    the_most_used_experts_move_to_the_card(&rig);
    assert!(measure_pinned_bandwidth(&*rig.device, &rig.generator, &Silent).unwrap() > 0.0);
}

#[test]
fn a_model_that_cannot_fit_without_its_experts_is_refused_before_any_work() {
    let rig = Rig::emulated();
    let graph = plan_of(&rig, &support::qwen3_moe());
    let (backend, notes) = open_short(
        &rig,
        &graph,
        capacity_for(&[3], 6),
        expert_bytes(&graph) + 1,
    );
    let error = backend.err().unwrap().to_string();
    assert!(
        error.contains("even with its 0.00 GB of experts in host memory"),
        "{error}"
    );
    assert_eq!(notes, "");
}

#[test]
fn a_limit_counts_what_is_allocated_on_the_card() {
    let Rig { device, .. } = Rig::emulated();
    let limit = Limited::driver_bytes(device.info()) + 1000;
    let device = Limited::new(device, limit);
    let (buffer, _pinned) = (device.allocate(600).unwrap(), device.allocate_pinned(5000));
    assert_eq!(device.free_bytes().unwrap(), 400);
    let error = device.allocate(401).err().unwrap();
    assert!(error.to_string().contains("--gpu-memory"), "{error}");
    drop(buffer);
    assert!(device.allocate(1000).is_ok());
}
