//! A model as lists of operations. Back ends see nothing else of it.

use std::any::Any;
use std::sync::Arc;

use super::Op;
use crate::ir::{State, Value};

/// An operation with the values at its [ports](Op::ports).
#[derive(Clone)]
pub struct Node {
    pub op: Arc<dyn Op>,
    pub inputs: Vec<Value>,
    pub outputs: Vec<Value>,
    /// An index into [`Graph::states`].
    pub state: Option<usize>,
}

impl Node {
    /// For an operation that keeps nothing.
    pub fn new(op: impl Op, inputs: Vec<Value>, outputs: Vec<Value>) -> Self {
        Self {
            op: Arc::new(op),
            inputs,
            outputs,
            state: None,
        }
    }

    /// The operation, if it is a `T`.
    pub fn as_a<T: Op>(&self) -> Option<&T> {
        (&*self.op as &dyn Any).downcast_ref()
    }
}

#[derive(Clone)]
pub struct Graph {
    /// The length of each value.
    pub widths: Vec<usize>,
    pub states: Vec<State>,
    /// From tokens to `hidden`.
    pub trunk: Vec<Node>,
    pub hidden: Value,
    /// From the trunk's values to `logits`; run only for rows whose output is wanted.
    pub head: Vec<Node>,
    pub logits: Value,
    /// The longest context that the model was trained for.
    pub context: usize,
    /// Empty unless drafts were asked for.
    pub drafter: Drafter,
}

/// The blocks that draft further tokens (MTP). At each position a block takes that token and the
/// hidden row of the position before, and predicts the next token. They never affect `logits`.
#[derive(Clone, Default)]
pub struct Drafter {
    pub blocks: Vec<DraftBlock>,
    /// Remembers the trunk's hidden rows, after every block's `fill`.
    pub remember: Vec<Node>,
}

#[derive(Clone)]
pub struct DraftBlock {
    /// Up to its attention. This follows the trunk for every row, to fill the block's KV cache, and
    /// runs in each draft step up to the block's own.
    pub fill: Vec<Node>,
    /// Runs in the block's own draft step, and remembers the hidden row for the next.
    pub rest: Vec<Node>,
    pub logits: Value,
}

impl Graph {
    pub fn vocabulary(&self) -> usize {
        self.widths[self.logits.0]
    }

    /// Every node, each after those whose values it reads.
    pub fn nodes(&self) -> impl Iterator<Item = &Node> {
        let drafting = self.drafter.blocks.iter().flat_map(|block| &block.rest);
        self.every_row().chain(&self.head).chain(drafting)
    }

    /// What runs for every row: the trunk, and all that keeps the draft blocks up to date.
    pub fn every_row(&self) -> impl Iterator<Item = &Node> {
        let fills = self.drafter.blocks.iter().flat_map(|block| &block.fill);
        self.trunk.iter().chain(fills).chain(&self.drafter.remember)
    }

    /// The states that reach the logits, in the digest's order.
    pub fn trunk_states(&self) -> impl Iterator<Item = usize> {
        self.trunk.iter().filter_map(|node| node.state)
    }

    /// Whether a sequence has more than pages: recurrent state, hidden rows, or windows' rings.
    pub fn needs_slots(&self) -> bool {
        self.states.iter().any(State::is_by_slot)
    }
}
