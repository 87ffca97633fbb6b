//! Norms and elementwise expressions over whole rows. Whatever no other kernel takes on runs here.

mod functions;

use std::sync::Arc;

use serde::Serialize;

use super::{Kind, Op, Port, Ports};
use crate::ir::{Literal, Scalar};
pub use functions::Pending;

pub const KIND: Kind = Kind {
    functions: functions::FUNCTIONS,
};

/// Longer expressions are computed in pieces. WebGPU promises a kernel only eight arrays.
pub const MOST_OPERANDS: usize = 6;
pub const MOST_PARTS: usize = 96;

#[derive(Clone)]
pub struct Rows {
    pub shape: RowsShape,
    /// One for each [`Operand::Vector`]. The other operands are the node's inputs.
    pub vectors: Vec<Arc<[f32]>>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct RowsShape {
    pub width: usize,
    /// Divides `width`. Present exactly if an operand is normed.
    pub run: Option<usize>,
    pub operands: Vec<Operand>,
    pub expression: Scalar,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum Operand {
    /// In a narrower input, each number stands for a run of the result's: a gate for each head.
    Input { width: usize },
    /// An input of the full width, with each run divided by `sqrt(mean(x^2) + epsilon)`.
    Normed { epsilon: Literal },
    /// Constants, which repeat along the row.
    Vector { length: usize },
}

impl Op for Rows {
    fn ports(&self) -> Ports {
        let RowsShape {
            width, operands, ..
        } = &self.shape;
        let input = |(index, operand): (usize, &Operand)| match operand {
            Operand::Input { width } => Some(Port::new(format!("operand{index}"), *width)),
            Operand::Normed { .. } => Some(Port::new(format!("operand{index}"), *width)),
            Operand::Vector { .. } => None,
        };
        Ports {
            inputs: operands.iter().enumerate().filter_map(input).collect(),
            outputs: vec![Port::new("out", *width)],
        }
    }
}
