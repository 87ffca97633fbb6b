//! Runs nodes one after another, and holds each value until its last read.

use std::collections::HashMap;

use crate::backend::Row;
use crate::cpu::Multiplier;
use crate::ir::Value;
use crate::ops::{Batch, Kept, Node, Store};

/// One batch on its way through the graph.
pub(super) struct ForwardPass<'a> {
    pub rows: &'a [Row<'a>],
    pub most_drafts: usize,
    pub cpu: Multiplier<'a>,
    pub stores: &'a mut [Store],
    /// A value is dropped when it has no reads left.
    pub reads_left: Vec<usize>,
    pub values: HashMap<Value, Vec<f32>>,
}

impl<'a> ForwardPass<'a> {
    pub fn run<'n>(&mut self, nodes: impl IntoIterator<Item = &'n Node>) {
        for node in nodes {
            self.compute(node);
            for input in &node.inputs {
                self.reads_left[input.0] -= 1;
                if self.reads_left[input.0] == 0 {
                    self.values.remove(input);
                }
            }
        }
    }

    pub fn compute(&mut self, node: &Node) {
        // A draft step has no rows of the trunk.
        let read = |value| self.values.get(value).map_or(&[][..], Vec::as_slice);
        let inputs = Vec::from_iter(node.inputs.iter().map(read));
        let outputs = match node.state {
            Some(index) => {
                self.stores[index].run(&*node.op, self.cpu, (self.rows, self.most_drafts), &inputs)
            }
            None => {
                let batch = Batch {
                    rows: self.rows,
                    cpu: self.cpu,
                    kept: Kept::Nothing,
                };
                node.op.run(batch, &inputs)
            }
        };
        self.values
            .extend(node.outputs.iter().copied().zip(outputs));
    }

    /// Goes on with the rows that have these indices, which are `kept`.
    pub fn keep(&mut self, indices: &[usize], kept: &'a [Row<'a>]) {
        for value in self.values.values_mut() {
            let width = value.len() / self.rows.len();
            let rows = indices
                .iter()
                .flat_map(|row| &value[row * width..][..width]);
            *value = rows.copied().collect();
        }
        self.rows = kept;
    }
}
