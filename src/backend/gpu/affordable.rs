//! The drafts of [`Draft::Auto`] that the memory allows. Nobody asked for them, so they take nothing
//! that a user would miss.

use super::{Budget, Partition};
use crate::backend::{Capacity, Draft};
use crate::error::Result;
use crate::ops::Graph;
use crate::report::Report;

/// Where memory limits the context, drafts may take one part in so many of it.
const CONTEXT_SHARE: usize = 8;

/// `graph`, or else the same without its draft blocks, and its plan for `cards`. That may have no drafts.
pub fn with_affordable_drafts(
    graph: Graph,
    capacity: Capacity,
    cards: &[(usize, Budget)],
    report: &dyn Report,
) -> Result<(Graph, Partition)> {
    let (bare, draft) = (graph.without_drafter(), Draft::None);
    let plain = Partition::new(&bare, Capacity { draft, ..capacity }, cards)?;
    let affordable = |graph: &Graph| {
        let partition = Partition::new(graph, capacity, cards).ok()?;
        let (with, without) = (&partition.parts[0].plan, &plain.parts[0].plan);
        let is_enough = partition.holds_all()
            && with.room.sequences >= without.room.sequences
            && with.chunk >= without.chunk
            && with.room.context >= without.room.context - without.room.context / CONTEXT_SHARE;
        is_enough.then_some(partition)
    };
    if let Some(partition) = affordable(&graph) {
        return Ok((graph, partition));
    }
    if let Some(partition) = affordable(&bare) {
        report.note("memory is short, so the MTP blocks are left out; --draft mtp loads them");
        return Ok((bare, partition));
    }
    report.note("memory is short, so there are no drafts; --draft ngram asks for them");
    Ok((bare, plain))
}
