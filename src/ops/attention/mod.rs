//! Causal attention over a cache of keys and values, to which it first appends its rows'.

mod cpu;
mod example;
mod functions;
mod kernels;
mod narrow;
mod rope;
mod shape;
mod staged;
mod warpgroups;

use std::sync::Arc;

use serde::Serialize;

use super::{Batch, Constants, Kind, Op, Port, Ports, Target};
use crate::error::Result;
use crate::ir::{Heads, Norm, State, Value, Values};
use crate::tune::Problem;
pub use functions::heads_in;
pub use rope::{Pairing, Rope};
pub use shape::AttentionShape;

pub const KIND: Kind = Kind {
    functions: functions::FUNCTIONS,
    fusions: &[],
};

#[derive(Clone)]
pub struct Attention {
    pub heads: usize,
    /// Divides `heads`.
    pub kv_heads: usize,
    /// Of a query or a key.
    pub head_size: usize,
    /// Multiplies the scores.
    pub scale: f32,
    /// A scaled score s then becomes `cap * tanh(s / cap)`.
    pub cap: Option<f32>,
    /// Applied to each head of the query and of the key, before `rope`.
    pub head_norms: Option<[Norm; 2]>,
    pub rope: Rope,
    pub keys: Keys,
    /// How many positions a row sees, its own included. Without one it sees all.
    pub window: Option<usize>,
    /// Never with a window.
    pub sparse: Option<Sparse>,
    /// For each head, one more score in its softmax, whose value is 0.
    pub sinks: Option<Arc<[f32]>>,
    pub gate: Option<Gate>,
}

/// Where keys and values come from.
#[derive(Clone)]
pub enum Keys {
    /// With `normed_values`, each head of a value goes through the key's norm, less its weights.
    Own { normed_values: bool },
    /// An earlier layer's cache.
    Borrowed,
    /// A head is the values that RoPE turns and then a latent vector, each from an input of its own.
    /// The key's latent goes through this norm, and is also the value.
    Latent(Norm),
}

/// A row sees only some whole groups of positions, and those that follow the last whole group. The
/// input `chosen` numbers them, rising.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct Sparse {
    pub groups: usize,
    pub group_size: usize,
}

/// What an indexer gives to attention in a model spec.
#[derive(Clone)]
pub struct Chosen {
    pub value: Value,
    pub sparse: Sparse,
}

/// Where the gates are, whose sigmoid multiplies the result.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
pub enum Gate {
    /// Each head of the query is followed by as many gates, one for each value.
    InQuery,
    /// An input of their own has one for each head.
    PerHead,
}

impl Sparse {
    /// Those that end at `position` or before.
    pub fn whole_groups(self, position: usize) -> usize {
        (position + 1) / self.group_size
    }
}

impl Attention {
    fn cached(&self) -> Heads {
        Heads {
            count: self.kv_heads,
            size: self.head_size,
            values: match self.keys {
                Keys::Latent(ref norm) => Values::InKey(norm.weight.len()),
                Keys::Own { .. } | Keys::Borrowed => Values::Stored,
            },
        }
    }
}

impl Op for Attention {
    fn ports(&self) -> Ports {
        let size = self.cached().value_size();
        let (width, kv_width) = (self.heads * size, self.kv_heads * size);
        let gates_in_query = usize::from(self.gate == Some(Gate::InQuery)) * width;
        let mut inputs = vec![Port::new("query", width + gates_in_query)];
        match self.keys {
            Keys::Own { .. } => inputs.extend(["key", "value"].map(|it| Port::new(it, kv_width))),
            Keys::Borrowed => {}
            Keys::Latent(_) => inputs.extend([
                Port::new("rotated_query", self.heads * (self.head_size - size)),
                Port::new("key", size),
                Port::new("rotated_key", self.head_size - size),
            ]),
        }
        inputs.extend((self.gate == Some(Gate::PerHead)).then(|| Port::new("gates", self.heads)));
        inputs.extend(self.sparse.map(|it| Port::new("chosen", it.groups)));
        Ports {
            inputs,
            outputs: vec![Port::new("out", width)],
        }
    }

    fn state(&self) -> Option<State> {
        let heads = self.cached();
        Some((self.window).map_or(State::Paged(heads), |window| State::Ring { heads, window }))
    }

    fn borrows_state(&self) -> bool {
        matches!(self.keys, Keys::Borrowed)
    }

    fn positions_read(&self, visible: usize) -> usize {
        let most = self
            .sparse
            .map(|it| it.groups * it.group_size + visible % it.group_size);
        visible.min(most.unwrap_or(visible))
    }

    fn long_after(&self) -> Option<usize> {
        self.rope.long_after()
    }

    fn constants(&self) -> Constants {
        let norm = |index: usize| self.head_norms.as_ref().map(|norms| &norms[index]);
        let key_norm = match &self.keys {
            Keys::Latent(norm) => Some(norm),
            Keys::Own { .. } | Keys::Borrowed => norm(1),
        };
        (self.rope.constants().float("scale", self.scale))
            .float("cap", self.cap.unwrap_or(0.0))
            .norm("query_", norm(0))
            .norm("key_", key_norm)
            .vector("sinks", &self.sinks)
    }

    fn run(&self, batch: Batch, inputs: &[&[f32]]) -> Vec<Vec<f32>> {
        vec![cpu::attend(self, batch, inputs)]
    }

    fn problem(&self, target: &Target) -> Result<Box<dyn Problem>> {
        let (sequences, borrows) = (target.rough_step(), self.borrows_state());
        Ok(Box::new(AttentionShape {
            heads: self.heads,
            kv_heads: self.kv_heads,
            head_size: self.head_size,
            rotated_pairs: self.rope.frequencies.len(),
            halves: self.rope.pairing == Pairing::Halves,
            norms: self.head_norms.is_some(),
            normed_values: matches!(
                self.keys,
                Keys::Own {
                    normed_values: true
                }
            ),
            borrows,
            latent: matches!(self.keys, Keys::Latent(_)),
            capped: self.cap.is_some(),
            window: self.window,
            sparse: self.sparse,
            sinks: self.sinks.is_some(),
            gate: self.gate,
            kv: target.kv,
            sequences,
            // Several rows may attend to one another, so they are all appended first.
            appends: sequences == Some(1) && !borrows,
        }))
    }
}
