//! Cuts a schedule into stages, each of which a device can run as it would a whole model. The nodes
//! stay as they are, and so do their kernels and the bits of their results.

use std::collections::{HashMap, HashSet};
use std::ops::Range;

use super::Schedule;
use super::buffers::lifetimes;
use crate::ir::Value;
use crate::ops::{Drafter, Node};

type Lifetimes = HashMap<Value, Range<usize>>;

/// The values that are written before the node with the index `at`, and read from there on.
fn crossing(lifetimes: &Lifetimes, at: usize) -> Vec<Value> {
    let live = (lifetimes.iter()).filter(|(_, it)| it.start < at && at <= it.end);
    let mut values = Vec::from_iter(live.map(|(&value, _)| value));
    values.sort_by_key(|it| it.0);
    values
}

impl Schedule {
    /// The indices of the trunk's nodes at which a stage may begin. Less crosses there than just before
    /// and after, as between two layers or their halves. No state is used on both sides, and experts
    /// stay with their router.
    pub fn seams(&self) -> Vec<usize> {
        let (lifetimes, count) = (lifetimes(self), self.graph.trunk.len());
        let crossings = Vec::from_iter((0..=count).map(|at| crossing(&lifetimes, at)));
        let bytes = |at: usize| self.row_bytes(&crossings[at]);
        let routers = HashSet::<Value>::from_iter(self.experts().map(|it| it.logits));
        let mut users: HashMap<usize, Range<usize>> = HashMap::new();
        for (index, node) in self.nodes.iter().enumerate() {
            if let Some(state) = node.state {
                users.entry(state).or_insert(index..index).end = index;
            }
        }
        let is_seam = |&at: &usize| {
            (at == 1 || bytes(at) <= bytes(at - 1))
                && bytes(at) < bytes(at + 1)
                && !crossings[at].is_empty()
                && !crossings[at].iter().any(|it| routers.contains(it))
                && !users.values().any(|it| it.start < at && at <= it.end)
        };
        (1..count).filter(is_seam).collect()
    }

    /// The stages between some of its [`Self::seams`]. The first has what runs on the host, and the
    /// last the head and the draft blocks.
    pub fn cut(&self, seams: &[usize]) -> Vec<Self> {
        let (lifetimes, count) = (lifetimes(self), self.graph.trunk.len());
        let stage = |bounds: &[usize]| {
            let (start, end, mut graph) = (bounds[0], bounds[1], self.graph.clone());
            let on_host = if start == 0 { &self.on_host[..] } else { &[] };
            graph.trunk = [on_host, &self.graph.trunk[start..end]].concat();
            let mut handed_on = Vec::new();
            if end < count {
                (graph.head, graph.drafter) = (Vec::new(), Drafter::default());
                handed_on = crossing(&lifetimes, end);
            }
            let mut used = Vec::from_iter(graph.nodes().filter_map(|it| it.state));
            used.sort_unstable();
            used.dedup();
            graph.states = Vec::from_iter(used.iter().map(|&it| self.graph.states[it].clone()));
            let renumber = |node: &mut Node| {
                node.state = node.state.and_then(|it| used.binary_search(&it).ok());
            };
            (graph.sections_mut().flatten()).for_each(renumber);
            Self {
                received: crossing(&lifetimes, start),
                handed_on,
                is_in_f32: self.is_in_f32,
                ..Self::new(graph)
            }
        };
        let bounds = [&[0], seams, &[count]].concat();
        bounds.windows(2).map(stage).collect()
    }
}
