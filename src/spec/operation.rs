//! Which products a variant can compute, and the forms in which it can take their activations.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use super::Format;
use super::lookup::find_named;
use crate::error::{Error, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Operation {
    /// One or several matrices times the same input.
    Matmul,
    /// `silu(gate * x) * (up * x)`.
    GateUp,
    /// The same for each chosen expert.
    MoeGateUp,
    /// Each chosen expert's down projection, summed with the routing weights.
    MoeDown,
    /// Each chosen expert's matrix times the token's input. An input for each slot is this with one
    /// expert used, and a token for each slot.
    MoeMatmul,
}

impl Operation {
    pub const ALL: [Self; 5] = [
        Self::Matmul,
        Self::GateUp,
        Self::MoeGateUp,
        Self::MoeDown,
        Self::MoeMatmul,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::Matmul => "matmul",
            Self::GateUp => "gate_up",
            Self::MoeGateUp => "moe_gate_up",
            Self::MoeDown => "moe_down",
            Self::MoeMatmul => "moe_matmul",
        }
    }

    pub fn has_experts(self) -> bool {
        matches!(self, Self::MoeGateUp | Self::MoeDown | Self::MoeMatmul)
    }
}

impl fmt::Display for Operation {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.pad(self.name())
    }
}

impl FromStr for Operation {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        find_named("operation", name, &Self::ALL, |operation| operation.name()).copied()
    }
}

/// The kernels around a variant's core.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    /// For a few tokens, each with its own experts.
    #[default]
    Matvec,
    /// For many tokens, sorted by expert.
    Gemm,
}

/// The form in which weights take their activations.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Input {
    Int8,
    F16,
    Fp8,
    Fp4,
}

/// A form of activations that costs accuracy, and so is only taken when it is asked for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub enum Lossy {
    /// The weights are rounded to it too.
    Fp8,
    Fp4,
}

impl Lossy {
    /// As `--activations` has it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Fp8 => "fp8",
            Self::Fp4 => "fp4",
        }
    }

    pub fn bits(self) -> usize {
        match self {
            Self::Fp8 => 8,
            Self::Fp4 => 4,
        }
    }
}

impl Input {
    pub fn lossy(self) -> Option<Lossy> {
        match self {
            Self::Int8 | Self::F16 => None,
            Self::Fp8 => Some(Lossy::Fp8),
            Self::Fp4 => Some(Lossy::Fp4),
        }
    }
}

/// What decides how a kernel rounds its operands.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Precision {
    pub input: Input,
    /// Float weights take `input` too, and not `f32`. In a gemm they always do.
    pub floats_alike: bool,
}

impl Precision {
    /// `None` stands for `f32`.
    pub fn input_of(self, format: &Format) -> Option<Input> {
        (self.floats_alike || !format.has_float_codes()).then_some(self.input)
    }
}
