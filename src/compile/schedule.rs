//! A graph's nodes in one list, of which each kind of step runs a range.

use std::ops::Range;

use crate::ir::{Matrix, Value};
use crate::ops::product::Routing;
use crate::ops::{Constant, Graph, Node};

pub struct Schedule {
    pub graph: Graph,
    /// The trunk, all that keeps the draft blocks up to date, the head, the rest of each block, and
    /// their [short heads](Graph::short_heads).
    pub nodes: Vec<Node>,
    /// All before it run for every row.
    pub head: Range<usize>,
    pub drafts: Vec<DraftNodes>,
    /// What the host computes before a batch. These are taken out of the graph's trunk.
    pub on_host: Vec<Node>,
    /// In a [cut](Self::cut) model, what it takes from the stage before, and leaves for the one after.
    pub received: Vec<Value>,
    pub handed_on: Vec<Value>,
    /// Every matrix that the whole model's trunk multiplies is F32.
    pub is_in_f32: bool,
}

/// The nodes of a [`DraftBlock`](crate::ops::DraftBlock).
pub struct DraftNodes {
    pub fill: Range<usize>,
    pub rest: Range<usize>,
    pub short_head: Option<usize>,
    pub logits: Value,
}

/// A stack of experts that some node multiplies.
pub struct Routed {
    pub logits: Value,
    pub routing: Routing,
    pub first: Matrix,
}

impl Schedule {
    pub fn new(mut graph: Graph) -> Self {
        let on_host = Vec::from_iter(graph.trunk.extract_if(.., |it| it.op.runs_on_host()));
        let advance =
            |next: &mut usize, nodes: &[Node]| std::mem::replace(next, *next + nodes.len())..*next;
        let (mut next_fill, mut next_rest) = (graph.trunk.len(), graph.every_row().count());
        let head = advance(&mut next_rest, &graph.head);
        let (short_heads, first) = (graph.short_heads(), graph.nodes().count());
        let mut places = first..first + short_heads.len();
        let drafts = graph.drafter.blocks.iter().map(|block| DraftNodes {
            short_head: places.next(),
            fill: advance(&mut next_fill, &block.fill),
            rest: advance(&mut next_rest, &block.rest),
            logits: block.logits,
        });
        let is_f32 = |it: &[Matrix]| it[0].tensor.format.row_bytes(1) == Some(4);
        let mut constants = graph.trunk.iter().flat_map(|it| it.op.constants().0);
        Self {
            is_in_f32: constants.all(|(_, it)| it.matrices().is_none_or(is_f32)),
            drafts: drafts.collect(),
            nodes: graph.nodes().cloned().chain(short_heads).collect(),
            head,
            on_host,
            received: Vec::new(),
            handed_on: Vec::new(),
            graph,
        }
    }

    pub fn every_row(&self) -> &[Node] {
        &self.nodes[..self.head.start]
    }

    /// If its draft blocks have short heads.
    pub fn short_vocabulary(&self) -> Option<usize> {
        (self.drafts.first()?.short_head).and(self.graph.drafter.short_vocabulary)
    }

    /// The values that are in place before its first node runs.
    pub fn given(&self) -> impl Iterator<Item = Value> {
        let from_host = self.on_host.iter().flat_map(|it| &it.outputs);
        from_host.chain(&self.received).copied()
    }

    /// Whether it is the whole model or its last stage, and so has the head and draws the tokens.
    pub fn is_last(&self) -> bool {
        self.handed_on.is_empty()
    }

    /// What the head reads of the trunk, and the hidden rows.
    pub fn head_inputs(&self) -> Vec<Value> {
        let head = &self.graph.head;
        let read = head.iter().flat_map(|it| &it.inputs).copied();
        let mut values = Vec::from_iter(read.chain([self.graph.hidden]));
        values.retain(|value| !head.iter().any(|it| it.outputs.contains(value)));
        values.sort_by_key(|it| it.0);
        values.dedup();
        values
    }

    /// Of one row of each of these.
    pub fn row_bytes(&self, values: &[Value]) -> usize {
        values.iter().map(|&it| 4 * self.width(it)).sum()
    }

    pub fn width(&self, value: Value) -> usize {
        self.graph.widths[value.0]
    }

    /// The trunk's, in order.
    pub fn experts(&self) -> impl Iterator<Item = Routed> {
        self.graph.trunk.iter().flat_map(|node| {
            (node.op.constants().0.into_iter()).filter_map(|(_, constant)| match constant {
                Constant::Experts {
                    matrices, routing, ..
                } => Some(Routed {
                    logits: node.input("logits")?,
                    routing,
                    first: matrices[0].clone(),
                }),
                _ => None,
            })
        })
    }
}
