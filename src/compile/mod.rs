//! From a model's graph to what a device runs: fused nodes, in one order, with a place for each value.

mod buffers;
mod schedule;

use crate::ops::{Graph, KINDS, Node, Section};
pub use buffers::Buffers;
pub use schedule::Schedule;

/// The same model in fewer nodes. This is only an optimisation: every back end runs either graph.
pub fn fuse(graph: &Graph) -> Graph {
    let (mut fused, mut reads) = (graph.clone(), graph.reads());
    let drafter = &mut fused.drafter;
    let blocks = (drafter.blocks.iter_mut()).flat_map(|block| [&mut block.fill, &mut block.rest]);
    let parts: [&mut Vec<Node>; 3] = [&mut fused.trunk, &mut fused.head, &mut drafter.remember];
    for nodes in parts.into_iter().chain(blocks) {
        let mut section = Section::new(nodes, &mut reads, &mut fused.widths);
        for fusion in KINDS.iter().flat_map(|kind| kind.fusions) {
            fusion(&mut section);
        }
        *nodes = section.into_nodes();
    }
    fused
}
