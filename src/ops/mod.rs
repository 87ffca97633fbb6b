//! Operations. Each folder is the home of one kind: its functions for model specs, its plain form
//! on the CPU, its candidate kernels and their launches. The rest of kgen sees only [`Op`].

pub mod attention;
mod builder;
mod call;
pub mod delta_net;
pub mod embed;
mod graph;
pub mod hidden_ring;
pub mod product;
pub mod rows;

use std::any::Any;

use crate::ir::State;
pub use builder::{Builder, WIDEST_ROW};
pub use call::{Call, Function, Object, Outcome, Term};
pub use graph::{DraftBlock, Drafter, Graph, Node};

pub const KINDS: &[Kind] = &[
    rows::KIND,
    embed::KIND,
    product::KIND,
    attention::KIND,
    delta_net::KIND,
    hidden_ring::KIND,
];

/// What one folder adds to kgen.
pub struct Kind {
    pub functions: &'static [Function],
}

pub trait Op: Any + Send + Sync {
    fn ports(&self) -> Ports;

    fn state(&self) -> Option<State> {
        None
    }
}

/// The values that an operation reads and writes, in the order of its node's.
pub struct Ports {
    pub inputs: Vec<Port>,
    pub outputs: Vec<Port>,
}

pub struct Port {
    /// What its kernels call it.
    pub name: String,
    pub width: usize,
}

impl Port {
    pub fn new(name: impl Into<String>, width: usize) -> Self {
        let name = name.into();
        Self { name, width }
    }
}
