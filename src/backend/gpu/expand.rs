//! Spends spare memory on weights whose grids would take longer to look up than to read.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use super::{Budget, Partition};
use crate::backend::Capacity;
use crate::compile::fuse;
use crate::device::Device;
use crate::error::Result;
use crate::ir::{Matrix, Weights};
use crate::ops::product::Multiply;
use crate::ops::{Constant, Graph};
use crate::spec::Arch;

/// Expanded weights may take one part in so many of the free memory.
const WEIGHTS_SHARE: usize = 2;

/// `graph` with its products' formats [expanded](crate::spec::Format::expanded), if any can be and that
/// pays on `arch`.
pub fn expanded(graph: &Graph, arch: &Arch) -> Option<Graph> {
    let (mut graph, mut formats) = (arch.fast_memory.then(|| graph.clone())?, HashMap::new());
    // A tied head shares its place with the embedding.
    let mut tables = HashSet::new();
    for (_, constant) in graph.nodes().flat_map(|it| it.op.constants().0) {
        if let Constant::Table(table) = constant {
            tables.insert(table.tensor.name);
        }
    }
    let mut expand = |weights: &mut Weights| {
        let own = &weights.first().tensor.format;
        let format = formats.entry(own.name.clone());
        let Some(format) = format.or_insert_with(|| own.expanded().map(Arc::new)) else {
            return;
        };
        let change = |mut matrix: Matrix| {
            matrix.tensor.format = format.clone();
            matrix
        };
        weights.matrices = weights.matrices.iter().cloned().map(change).collect();
    };
    for node in graph.sections_mut().flatten() {
        let is_tied = |it: &Weights| tables.contains(&it.first().tensor.name);
        let multiply = node.as_a::<Multiply>();
        if let Some(multiply) = multiply.filter(|it| !it.weights.iter().any(is_tied)) {
            let mut multiply = multiply.clone();
            multiply.weights.iter_mut().for_each(&mut expand);
            node.op = Arc::new(multiply);
        }
    }
    formats.values().any(Option::is_some).then_some(graph)
}

/// The same with its plan for `cards`, if that costs no more than some of a pool's pages.
pub fn affordably_expanded(
    (graph, plain): (&Graph, &Partition),
    arch: &Arch,
    cards: &[(usize, Budget)],
) -> Option<(Graph, Partition)> {
    let (graph, without) = (expanded(graph, arch)?, &plain.parts[0].plan);
    let partition = Partition::new(&graph, without.capacity, cards).ok()?;
    let (with, mut parts) = (&partition.parts[0].plan, partition.parts.iter().zip(cards));
    let is_enough = partition.holds_all()
        && parts
            .all(|(it, (_, card))| it.plan.footprint.weights <= card.free_bytes / WEIGHTS_SHARE)
        && with.room.sequences >= without.room.sequences
        && with.chunk >= without.chunk
        && with.room.context >= without.room.context;
    is_enough.then_some((graph, partition))
}

/// `graph` as a back end of this `capacity` would hold it on `device` alone.
pub fn as_held_on(device: &dyn Device, graph: &Graph, capacity: Capacity) -> Result<Graph> {
    let (fused, cards) = (fuse(graph), [(0, Budget::of(device)?)]);
    let (plain, arch) = (
        Partition::new(&fused, capacity, &cards),
        &device.info().arch,
    );
    let is_affordable = |plain| affordably_expanded((&fused, &plain), arch, &cards).is_some();
    let expanded = plain
        .is_ok_and(is_affordable)
        .then(|| expanded(graph, arch));
    Ok(expanded.flatten().unwrap_or_else(|| graph.clone()))
}
