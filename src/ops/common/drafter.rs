//! Changes the part of a graph that drafts tokens: a model's own MTP blocks, or a whole small model.

use std::sync::Arc;

use super::graph::{DraftBlock, Drafter};
use super::{Graph, Node, Outcome};
use crate::ir::Value;
use crate::ops::product::Multiply;

impl DraftBlock {
    fn short_head(&self, tokens: usize) -> Option<Node> {
        let node = self.rest.last()?;
        let mut head = node.as_a::<Multiply>()?.clone();
        let is_plain = node.inputs.len() == 1 && head.vectors.is_empty();
        let ([weights], true) = (&mut head.weights[..], is_plain) else {
            return None;
        };
        let mut matrix = weights.first().clone();
        if node.outputs != [self.logits] || matrix.n() < tokens {
            return None;
        }
        // Under the whole matrix's name, back ends read these rows from their one copy of it.
        let mut rows = matrix.tensor.slice_rows(0..tokens);
        rows.name = matrix.tensor.name;
        matrix.tensor = rows;
        weights.matrices = Arc::new([matrix]);
        weights.bias = weights.bias.as_ref().map(|it| it[..tokens].into());
        Some(Node::new(head, node.inputs.clone(), node.outputs.clone()))
    }
}

impl Graph {
    /// For each block, what can run in place of its last node and writes narrower rows of its logits.
    /// There are none unless every block ends with its output matrix.
    pub fn short_heads(&self) -> Vec<Node> {
        let blocks = self.drafter.blocks.iter();
        let heads = blocks.map(|it| it.short_head(self.drafter.short_vocabulary?));
        heads.collect::<Option<_>>().unwrap_or_default()
    }

    pub fn without_drafter(&self) -> Self {
        // A drafter's states are declared last.
        let states = self.trunk.iter().filter_map(|it| it.state).max();
        Self {
            states: self.states[..states.map_or(0, |it| it + 1)].to_vec(),
            drafter: Drafter::default(),
            ..self.clone()
        }
    }

    /// With all of `small` as its one draft block, so that their keys and values share pages, and one
    /// memory plan holds both. The two have one vocabulary, and no tensor's name in common. An error
    /// says what `small` has that is in the way.
    pub fn drafted_by(mut self, small: Self) -> Outcome<Self> {
        if small.is_encoder() {
            return Err("it is an encoder".into());
        }
        if small.states.iter().any(|it| it.recurrent().is_some()) {
            return Err("it has recurrent layers, whose state its own guesses would change".into());
        }
        if small.long_after() != self.long_after() {
            return Err("the two change to LongRoPE's long factors at different lengths".into());
        }
        let learned = |it: &Self| it.demands().positions;
        if let Some(own) = learned(&small)
            && learned(&self).is_none_or(|it| own < it)
        {
            return Err(format!("it has learned only {own} positions"));
        }
        let (values, states) = (self.widths.len(), self.states.len());
        let moved = |mut node: Node| {
            (node.inputs.iter_mut().chain(&mut node.outputs)).for_each(|it| it.0 += values);
            node.state = node.state.map(|it| it + states);
            node
        };
        let (vocabulary, nodes) = (small.vocabulary(), small.trunk.into_iter());
        let mut fill = Vec::from_iter(nodes.chain(small.head).map(moved));
        let last_cache = fill.iter().rposition(|it| it.state.is_some());
        let block = DraftBlock {
            rest: fill.split_off(last_cache.map_or(0, |at| at + 1)),
            fill,
            logits: Value(small.logits.0 + values),
        };
        self.widths.extend(small.widths);
        self.states.extend(small.states);
        self.drafter = Drafter::new(vec![block], Vec::new(), vocabulary);
        Ok(self)
    }
}
