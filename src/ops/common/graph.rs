//! A model as lists of operations. Back ends see nothing else of it.

use std::any::Any;
use std::sync::Arc;

use super::{Demands, Op};
use crate::error::{Error, Result};
use crate::ir::{KvType, PAGE, Recurrent, Room, State, Value};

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

    /// The value at the input port of this name.
    pub fn input(&self, name: &str) -> Option<Value> {
        let index = self
            .op
            .ports()
            .inputs
            .iter()
            .position(|port| port.name == name);
        Some(self.inputs[index?])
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

impl Graph {
    pub fn vocabulary(&self) -> usize {
        self.widths[self.logits.0]
    }

    pub fn demands(&self) -> Demands {
        Demands::of(self.nodes().map(|node| &*node.op))
    }

    /// An encoder reads whole inputs, and its head gives scores for the first row, or is empty.
    pub fn is_encoder(&self) -> bool {
        self.demands().whole_inputs
    }

    /// How many tokens it can read.
    pub fn tokens(&self) -> usize {
        let own = self.demands().tokens.filter(|_| self.is_encoder());
        own.unwrap_or(self.vocabulary())
    }

    /// Refuses a context, or else the model's own, for whose positions a table has no rows.
    pub fn check_context(&self, context: Option<usize>) -> Result<()> {
        let context = context.unwrap_or(self.context);
        match self.demands().positions {
            Some(most) if context > most => Err(Error::Usage(format!(
                "a context of {context} tokens is more than the {most} positions that the model \
                 has learned; lower --ctx, or give fewer tokens"
            ))),
            _ => Ok(()),
        }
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

    /// Each list of nodes.
    pub fn sections_mut(&mut self) -> impl Iterator<Item = &mut Vec<Node>> {
        let Drafter {
            blocks, remember, ..
        } = &mut self.drafter;
        let blocks = (blocks.iter_mut()).flat_map(|block| [&mut block.fill, &mut block.rest]);
        [&mut self.trunk, &mut self.head, remember]
            .into_iter()
            .chain(blocks)
    }

    /// The values that are read from outside.
    pub fn results(&self) -> impl Iterator<Item = Value> {
        let drafted = self.drafter.blocks.iter().map(|block| block.logits);
        [self.hidden, self.logits].into_iter().chain(drafted)
    }

    /// For each value, how many of the inputs and results it is.
    pub fn reads(&self) -> Vec<usize> {
        let mut reads = vec![0; self.widths.len()];
        let inputs = self.nodes().flat_map(|node| node.inputs.iter().copied());
        inputs
            .chain(self.results())
            .for_each(|value| reads[value.0] += 1);
        reads
    }

    /// The states that reach the logits, in the digest's order.
    pub fn trunk_states(&self) -> impl Iterator<Item = usize> {
        let owners = self.trunk.iter().filter(|node| !node.op.borrows_state());
        owners.filter_map(|node| node.state)
    }

    /// Whether a sequence has more than pages: recurrent state, hidden rows, or windows' rings.
    pub fn needs_slots(&self) -> bool {
        self.states.iter().any(State::is_by_slot)
    }

    /// `room` as an engine may use it. If no state needs a stash, every slot can have drafts.
    pub fn usable(&self, room: Room) -> Room {
        let mut recurrent = self.states.iter().filter_map(State::recurrent);
        match room.stashes == 0 || recurrent.any(|it| it.stash_bytes > 0) {
            true => room,
            false => Room {
                stashes: room.slots,
                ..room
            },
        }
    }

    /// Sequences of more tokens than this are [long](crate::ir::Row::is_long).
    pub fn long_after(&self) -> usize {
        let lengths = self.nodes().filter_map(|it| it.op.long_after());
        lengths.min().unwrap_or(usize::MAX)
    }

    /// Bytes of matrices that decoding one token reads.
    pub fn bytes_per_token(&self) -> usize {
        let constants = self
            .trunk
            .iter()
            .chain(&self.head)
            .flat_map(|it| it.op.constants().0);
        constants
            .map(|(_, constant)| constant.bytes_per_token())
            .sum()
    }

    /// The multiplications and additions of a prompt's products with weights. Only its last token
    /// passes the head.
    pub fn prompt_flops(&self, tokens: usize) -> f64 {
        let weights = |nodes: &[Node]| {
            let constants = nodes.iter().flat_map(|it| it.op.constants().0);
            constants.map(|it| it.1.weights_per_token()).sum::<usize>() as f64
        };
        2.0 * (tokens as f64 * weights(&self.trunk) + weights(&self.head))
    }

    /// Bytes of keys and values that a token reads when its sequence has `positions`.
    pub fn kv_bytes_read(&self, kv: KvType, positions: usize) -> usize {
        let read = |node: &Node| {
            let state = &self.states[node.state?];
            let visible = (positions.checked_sub(1)).map_or(0, |last| state.visible(last).len());
            Some(node.op.positions_read(visible) * state.heads()?.position_bytes(kv))
        };
        self.nodes().filter_map(read).sum()
    }

    /// Whether an operation reads another's ring, which must then hold all the rows of a chunk.
    pub fn lends_a_ring(&self) -> bool {
        let borrowers = self.nodes().filter(|it| it.op.borrows_state());
        (borrowers.filter_map(|it| it.state)).any(|it| self.states[it].is_by_slot())
    }

    /// Bytes of one sequence's recurrent state.
    pub fn state_bytes(&self) -> usize {
        let recurrent = self
            .trunk_states()
            .filter_map(|it| self.states[it].recurrent());
        recurrent.map(Recurrent::cpu_bytes).sum()
    }

    /// What a device holds of one page, in all layers.
    pub fn page_bytes(&self, room: &Room) -> usize {
        let paged = self.states.iter().filter(|it| !it.is_by_slot());
        paged.map(|it| it.share_bytes(room)).sum()
    }

    /// The longest context, up to the model's own, that `fits`. Below that it is whole pages.
    pub fn longest_context(&self, fits: impl Fn(usize) -> bool) -> usize {
        let (mut fitting, mut beyond) = (0, self.context.div_ceil(PAGE) + 1);
        while fitting + 1 < beyond {
            let pages = fitting.midpoint(beyond);
            if fits(pages * PAGE) {
                fitting = pages;
            } else {
                beyond = pages;
            }
        }
        self.context.min(fitting * PAGE)
    }
}

/// A short head has a quarter of the vocabulary, and at least this much of it. Tokenizers number their
/// tokens roughly by frequency, so these make up nearly all of an English text or a program.
const FEWEST_SHORT_TOKENS: usize = 32768;

/// At each position a block takes that token, and predicts the next. An MTP block also takes the hidden
/// row of the position before. Blocks never affect the graph's `logits`.
#[derive(Clone, Default)]
pub struct Drafter {
    pub blocks: Vec<DraftBlock>,
    /// Remembers the trunk's hidden rows, after every block's `fill`.
    pub remember: Vec<Node>,
    /// How many of the first tokens [`Graph::short_heads`] have logits for.
    pub short_vocabulary: Option<usize>,
}

#[derive(Clone)]
pub struct DraftBlock {
    /// Up to its last attention. This follows the trunk for every row, to fill the block's KV cache,
    /// and runs in each draft step up to the block's own.
    pub fill: Vec<Node>,
    /// Runs in the block's own draft step, and remembers the hidden row for the next.
    pub rest: Vec<Node>,
    pub logits: Value,
}

impl Drafter {
    pub fn new(blocks: Vec<DraftBlock>, remember: Vec<Node>, vocabulary: usize) -> Self {
        let short = FEWEST_SHORT_TOKENS.max((vocabulary / 4).next_multiple_of(1024));
        Self {
            blocks,
            remember,
            short_vocabulary: (2 * short <= vocabulary).then_some(short),
        }
    }
}
