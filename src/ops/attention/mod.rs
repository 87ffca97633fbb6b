//! Causal attention over a cache of keys and values, to which it first appends its rows'.

mod cpu;
mod functions;
mod kernels;

use std::f64::consts::TAU;
use std::sync::Arc;

use serde::Serialize;

use super::{Batch, Constant, Constants, Kind, Op, Port, Ports, Target};
use crate::error::Result;
use crate::ir::{Heads, Norm, State};
use crate::tune::Problem;
pub use kernels::AttentionShape;

pub const KIND: Kind = Kind {
    functions: functions::FUNCTIONS,
    fusions: &[],
};

#[derive(Clone)]
pub struct Attention {
    pub heads: usize,
    /// Divides `heads`.
    pub kv_heads: usize,
    pub head_size: usize,
    /// Multiplies the scores.
    pub scale: f32,
    /// Applied to each head of the query and of the key, before `rope`.
    pub head_norms: Option<[Norm; 2]>,
    pub rope: Rope,
    /// How many positions a row sees, its own included. Without one it sees all.
    pub window: Option<usize>,
    /// For each head, one more score in its softmax, whose value is 0.
    pub sinks: Option<Arc<[f32]>>,
    pub gate: Option<Gate>,
}

/// Where the gates are, whose sigmoid multiplies the result.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
pub enum Gate {
    /// Each head of the query is followed by as many gates, one for each value.
    InQuery,
    /// A fourth input has one for each head.
    PerHead,
}

#[derive(Clone)]
pub struct Rope {
    pub pairing: Pairing,
    /// Radians for each position, for each rotated pair. Values beyond the pairs stay as they are.
    pub frequencies: Arc<[f64]>,
    /// Multiplies the rotated values.
    pub magnitude: f32,
    /// LongRoPE: contexts beyond this length take these frequencies, at every position.
    pub beyond: Option<(usize, Arc<[f64]>)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Pairing {
    /// Pair i is values 2i and 2i + 1.
    Adjacent,
    /// Pair i is values i and i + pairs.
    Halves,
}

impl Rope {
    /// It has one pair, so that kernels always have a frequency to read.
    fn still() -> Self {
        Self {
            pairing: Pairing::Adjacent,
            frequencies: [0.0].into(),
            magnitude: 1.0,
            beyond: None,
        }
    }

    pub fn frequencies_for(&self, context: usize) -> &Arc<[f64]> {
        match &self.beyond {
            Some((length, frequencies)) if context > *length => frequencies,
            _ => &self.frequencies,
        }
    }
}

impl Op for Attention {
    fn ports(&self) -> Ports {
        let (width, kv_width) = (self.heads * self.head_size, self.kv_heads * self.head_size);
        let gates_in_query = usize::from(self.gate == Some(Gate::InQuery)) * width;
        let mut inputs = vec![
            Port::new("query", width + gates_in_query),
            Port::new("key", kv_width),
            Port::new("value", kv_width),
        ];
        inputs.extend((self.gate == Some(Gate::PerHead)).then(|| Port::new("gates", self.heads)));
        Ports {
            inputs,
            outputs: vec![Port::new("out", width)],
        }
    }

    fn state(&self) -> Option<State> {
        let heads = Heads {
            count: self.kv_heads,
            size: self.head_size,
        };
        Some((self.window).map_or(State::Paged(heads), |window| State::Ring { heads, window }))
    }

    fn constants(&self, context: usize) -> Constants {
        let turns = self.rope.frequencies_for(context).iter().map(|it| it / TAU);
        let norm = |index: usize| self.head_norms.as_ref().map(|norms| &norms[index]);
        (Constants::default().with("turns", Constant::Doubles(turns.collect())))
            .float("magnitude", self.rope.magnitude)
            .float("scale", self.scale)
            .norm("query_", norm(0))
            .norm("key_", norm(1))
            .vector("sinks", &self.sinks)
    }

    fn run(&self, batch: Batch, inputs: &[&[f32]]) -> Vec<Vec<f32>> {
        vec![cpu::attend(self, batch, inputs)]
    }

    fn problem(&self, target: &Target) -> Result<Box<dyn Problem>> {
        let sequences = target.rough_step();
        Ok(Box::new(AttentionShape {
            heads: self.heads,
            kv_heads: self.kv_heads,
            head_size: self.head_size,
            rotated_pairs: self.rope.frequencies.len(),
            halves: self.rope.pairing == Pairing::Halves,
            norms: self.head_norms.is_some(),
            window: self.window,
            sinks: self.sinks.is_some(),
            gate: self.gate,
            kv: target.kv,
            sequences,
            // Several rows may attend to one another, so they are all appended first.
            appends: sequences == Some(1),
        }))
    }
}
