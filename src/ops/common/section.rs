//! A list of nodes while fusions rewrite it.

use std::collections::HashMap;

use super::Node;
use crate::ir::Value;

/// A node keeps its index while others are taken out or replaced.
pub struct Section<'a> {
    nodes: Vec<Option<Node>>,
    writers: HashMap<Value, usize>,
    /// For each value, how often anything in the whole graph reads it.
    reads: &'a mut [usize],
    pub widths: &'a mut [usize],
}

impl<'a> Section<'a> {
    pub fn new(nodes: &[Node], reads: &'a mut [usize], widths: &'a mut [usize]) -> Self {
        let written = nodes.iter().enumerate();
        let written = written.flat_map(|(index, it)| it.outputs.iter().map(move |&it| (it, index)));
        Self {
            nodes: nodes.iter().cloned().map(Some).collect(),
            writers: written.collect(),
            reads,
            widths,
        }
    }

    pub fn into_nodes(self) -> Vec<Node> {
        self.nodes.into_iter().flatten().collect()
    }

    pub fn indices(&self) -> std::ops::Range<usize> {
        0..self.nodes.len()
    }

    pub fn get(&self, index: usize) -> Option<&Node> {
        self.nodes[index].as_ref()
    }

    /// The node that writes `value`, if it is in this section.
    pub fn writer(&self, value: Value) -> Option<(usize, &Node)> {
        let index = *self.writers.get(&value)?;
        Some((index, self.get(index)?))
    }

    /// The same, if `value` is its one output and is read exactly once.
    pub fn sole_writer(&self, value: Value) -> Option<(usize, &Node)> {
        (self.writer(value)).filter(|(_, node)| node.outputs == [value] && self.reads(value) == 1)
    }

    pub fn reads(&self, value: Value) -> usize {
        self.reads[value.0]
    }

    pub fn remove(&mut self, index: usize) {
        let Some(node) = self.nodes[index].take() else {
            return;
        };
        node.inputs
            .iter()
            .for_each(|input| self.reads[input.0] -= 1);
        for output in &node.outputs {
            if self.writers.get(output) == Some(&index) {
                self.writers.remove(output);
            }
        }
    }

    pub fn replace(&mut self, index: usize, node: Node) {
        self.remove(index);
        node.inputs
            .iter()
            .for_each(|input| self.reads[input.0] += 1);
        (self.writers).extend(node.outputs.iter().map(|&output| (output, index)));
        self.nodes[index] = Some(node);
    }
}
