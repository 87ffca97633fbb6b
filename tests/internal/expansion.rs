//! Grids that a card holds as four bits a code.

use std::sync::Arc;

use fastrand::Rng;

use super::models::{capacity_for, logits_of, median_divergence, open, weights};
use super::products::draw_kernels;
use super::rig::{Rig, shapes_to_draw};
use crate::backend::cpu::{Activations, CpuBackend};
use crate::backend::gpu::{Budget, Partition, as_held_on, footprint};
use crate::checkpoint::Tensor;
use crate::compile::fuse;
use crate::device::{Device, Limited};
use crate::ops::product::{Case, ProductFixture};
use crate::ops::{Builder, Graph};
use crate::tune::{Fixture, Problem, random_blocks};

/// Each kernel is also held to the reference.
fn expansion_changes_no_bit(rig: &Rig, variants: &[&str]) {
    let format = rig.specs.format("IQ3_S").unwrap();
    let (expanded, mut kernels) = (Arc::new(format.expanded().unwrap()), Vec::new());
    for name in variants {
        let variant = rig.specs.variant(name).unwrap();
        let count = shapes_to_draw(1);
        for (wide, candidate) in draw_kernels(rig, &expanded, &variant, &variant.operations, count)
        {
            let mut narrow = wide.clone();
            for matrix in (narrow.matrices.iter_mut()).filter(|it| it.format.name == format.name) {
                matrix.format = format.clone();
            }
            // A profile keeps a winner for each.
            assert_ne!(wide.detail(), narrow.detail());
            kernels.extend([(wide, candidate.clone()), (narrow, candidate)]);
        }
    }
    assert!(kernels.len() >= 2 * variants.len());
    let compiled = (rig.checker()).compile(kernels.iter().map(|it| (&it.0, &it.1)));
    let bits = kernels
        .iter()
        .zip(compiled.unwrap())
        .map(|((product, candidate), kernel)| {
            let (kernel, case) = (
                kernel.unwrap(),
                Case::new(product, product.m.min(9), 1.0, 1),
            );
            let fixture = ProductFixture::new(rig.testbed(), case, &[&kernel], 0).unwrap();
            fixture.check(&kernel, candidate).unwrap().unwrap()
        });
    for (pair, kernels) in Vec::from_iter(bits).chunks(2).zip(kernels.chunks(2)) {
        assert!(pair[0] == pair[1], "{} as {}", kernels[0].0, kernels[0].1);
    }
}

#[test]
fn expansion_changes_no_bit_in_the_emulator() {
    expansion_changes_no_bit(&Rig::emulated(), &["dp4a", "mma", "imma_wide"]);
}

#[test]
#[ignore = "needs a GPU"]
fn expansion_changes_no_bit_on_the_gpu() {
    let variants = [
        "dp4a",
        "mma",
        "dp4a_wide",
        "imma_wide",
        "wgmma_wide",
        "wgmma",
        "int8",
    ];
    expansion_changes_no_bit(&Rig::gpu(), &variants);
}

const VOCABULARY: usize = 256;

/// One matrix between an embedding and the head that is tied to it.
fn tied_model(rig: &Rig) -> Graph {
    let (format, size) = (rig.specs.format("IQ3_S").unwrap(), VOCABULARY);
    let [table, inner] = [("table", 1), ("inner", 2)].map(|(name, seed)| {
        let blocks = random_blocks(&format, size * size, &mut Rng::with_seed(seed));
        let tensor = Tensor::from_bytes(name, format.clone(), vec![size; 2], blocks);
        let squares = tensor.to_f32().iter().map(|it| it * it).sum::<f32>();
        (tensor, (size as f32 / squares).sqrt())
    });
    let mut builder = Builder::default();
    let x = builder.call("embed", vec![weights(&table.0, 16.0 * table.1)], vec![]);
    let x = builder.call(
        "matmul",
        vec![weights(&inner.0, inner.1), x.unwrap()],
        vec![],
    );
    let x = builder.end_trunk(x.unwrap()).unwrap();
    let logits = builder.call("matmul", vec![weights(&table.0, table.1), x], vec![]);
    builder.end_head(logits.unwrap()).unwrap();
    builder.finish(64).unwrap()
}

#[test]
fn only_spare_and_fast_memory_holds_expanded_grids_and_never_of_a_tied_head() {
    let (rig, capacity) = (Rig::emulated(), capacity_for(&[1], 4));
    let graph = tied_model(&rig);
    let bytes = |graph: &Graph| footprint(graph, capacity).unwrap().weights;
    let growth =
        |device: &dyn Device| bytes(&as_held_on(device, &graph, capacity).unwrap()) - bytes(&graph);
    // A group of 32 grows from 14 bytes to 17.
    assert_eq!(growth(&*rig.device), 3 * VOCABULARY * VOCABULARY / 32);
    let geforce = Rig::emulating("sm_89");
    assert_eq!(growth(&*geforce.device), 0);
    let limited = |kilobytes: usize| Limited::new(rig.device.clone(), kilobytes << 10);
    let is_too_small = |&size: &usize| {
        let cards = [(0, Budget::of(&limited(size)).unwrap())];
        Partition::new(&fuse(&graph), capacity, &cards).is_err()
    };
    let sizes = Vec::from_iter(0..1 << 20);
    assert_eq!(growth(&limited(sizes.partition_point(is_too_small))), 0);

    let [exact, rounded] = [Activations::F32, Activations::Int8].map(|it| {
        let backend = &mut CpuBackend::new(graph.clone(), capacity, it).unwrap();
        logits_of(backend, VOCABULARY, &[1], 4)
    });
    let got = logits_of(
        &mut open(&rig, &graph, capacity).unwrap(),
        VOCABULARY,
        &[1],
        4,
    );
    assert!(median_divergence(&exact, &got) <= 2.0 * median_divergence(&exact, &rounded) + 1e-4);
}
