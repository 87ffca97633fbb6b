//! Calls of Gated DeltaNet.

use super::{DeviceNorm, Kernel, float};
use crate::codegen::{DeltaNetShape, Generator};
use crate::device::{Address, Device, Launch};
use crate::error::Result;
use crate::report::Report;

#[derive(Clone, Copy)]
pub struct DeltaNetWeights {
    pub convolution: Address,
    pub decay_rates: Address,
    pub alpha_bias: Address,
    pub norm: DeviceNorm,
}

pub struct DeltaNetOperands {
    /// `count` [`super::DeviceRow`]s, with each sequence's together and in order.
    pub rows: Address,
    /// With 0, the one row at `rows` only names a slot whose kept drafts are to be applied.
    pub count: usize,
    /// The rows are known to be of one sequence.
    pub one_sequence: bool,
    /// u, z, beta and alpha.
    pub inputs: [Address; 4],
    pub weights: DeltaNetWeights,
    /// [`DeltaNetShape::head_bytes`] for each value head of each slot.
    pub states: Address,
    /// [`DeltaNetShape::stash_bytes`] likewise; unused unless rows have drafts.
    pub stash: Address,
    pub out: Address,
}

#[derive(Clone)]
pub struct DeltaNetKernel {
    heads: usize,
    kernel: Kernel,
}

impl DeltaNetKernel {
    pub fn new(
        device: &dyn Device,
        generator: &Generator,
        shape: DeltaNetShape,
        report: &dyn Report,
    ) -> Result<Self> {
        Ok(Self {
            heads: shape.value_heads,
            kernel: Kernel::compile(device, &generator.delta_net(&shape)?, report)?,
        })
    }

    pub fn launch(&self, operands: &DeltaNetOperands) -> Result<Launch> {
        let ([u, z, beta, alpha], weights) = (operands.inputs, operands.weights);
        let arguments = [
            ("u", u),
            ("z", z),
            ("beta", beta),
            ("alpha", alpha),
            ("rows", operands.rows),
            ("count", operands.count as u64),
            ("convolution", weights.convolution),
            ("decay_rates", weights.decay_rates),
            ("alpha_bias", weights.alpha_bias),
            ("gain", weights.norm.gain),
            ("epsilon", float(weights.norm.epsilon)),
            ("states", operands.states),
            ("stashes", operands.stash),
            ("out", operands.out),
        ];
        let first_rows = if operands.one_sequence {
            1
        } else {
            operands.count
        };
        self.kernel.launch(first_rows * self.heads, &arguments)
    }
}
