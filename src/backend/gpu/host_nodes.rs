//! The operations that run on the host before each batch, with the state that it keeps for them.

use crate::backend::Row;
use crate::compile::Schedule;
use crate::cpu::simd::Simd;
use crate::cpu::{Activations, Cores, Multiplier, Repacked};
use crate::error::Result;
use crate::ir::{Room, Value};
use crate::ops::{Node, Store};
use crate::state_digest::StateDigest;

pub struct HostNodes {
    nodes: Vec<(Node, Store)>,
    cores: Cores,
}

impl HostNodes {
    /// `None` if there are no such nodes.
    pub fn new(schedule: &Schedule, room: Room) -> Result<Option<Self>> {
        if schedule.on_host.is_empty() {
            return Ok(None);
        }
        let with_store = |node: &Node| {
            let state = &schedule.graph.states[node.state?];
            Some((node.clone(), Store::new(state, room)))
        };
        Ok(Some(Self {
            nodes: schedule.on_host.iter().filter_map(with_store).collect(),
            cores: Cores::new(None, Simd::best())?,
        }))
    }

    fn each<T>(&mut self, run: impl Fn(&Node, &mut Store, Multiplier) -> T) -> Vec<T> {
        let cpu = Multiplier {
            cores: &self.cores,
            weights: &Repacked::default(),
            activations: Activations::F32,
        };
        (self
            .nodes
            .iter_mut()
            .map(|(node, store)| run(node, store, cpu)))
        .collect()
    }

    /// The rows of each output. A sequence's last `drafts` rows may be taken back.
    pub fn run(&mut self, rows: &[Row], drafts: usize) -> Vec<(Value, Vec<f32>)> {
        let outputs = self.each(|node, store, cpu| {
            (node.outputs.clone().into_iter()).zip(store.run(&*node.op, cpu, (rows, drafts), &[]))
        });
        outputs.into_iter().flatten().collect()
    }

    pub fn take_back(&mut self, slot: u32, count: usize) -> Result<()> {
        let outcomes = self.each(|node, store, cpu| store.take_back(&*node.op, cpu, slot, count));
        outcomes.into_iter().collect()
    }

    pub fn copy_slot(&mut self, from: u32, to: u32) {
        (self.nodes.iter_mut()).for_each(|(_, store)| store.copy_slot(from, to));
    }

    pub fn add_to_digest(&self, last: &Row, digest: &mut StateDigest) {
        (self.nodes.iter()).for_each(|(_, store)| store.digest(last, digest));
    }
}
