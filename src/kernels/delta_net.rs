//! Calls of Gated DeltaNet.

use super::{DeviceNorm, Passes, float};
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
    /// u, z, beta and alpha.
    pub inputs: [Address; 4],
    pub weights: DeltaNetWeights,
    /// [`DeltaNetShape::head_bytes`] for each value head of each slot.
    pub states: Address,
    /// [`DeltaNetShape::stash_bytes`] likewise; unused unless rows have drafts.
    pub stash: Address,
    /// [`DeltaNetShape::prefill_scratch`]; ignored in decode.
    pub chunks: Address,
    pub out: Address,
}

#[derive(Clone)]
pub struct DeltaNetKernel(Passes);

impl DeltaNetKernel {
    /// For rows of any sequences.
    pub fn new(
        device: &dyn Device,
        generator: &Generator,
        shape: DeltaNetShape,
        report: &dyn Report,
    ) -> Result<Self> {
        Passes::compile(device, &generator.delta_net(&shape)?, report).map(Self)
    }

    /// For rows of one sequence that has no drafts stashed.
    pub fn for_prefill(
        device: &dyn Device,
        generator: &Generator,
        shape: DeltaNetShape,
        report: &dyn Report,
    ) -> Result<Self> {
        Passes::compile(device, &generator.delta_net_prefill(&shape)?, report).map(Self)
    }

    pub fn launches(&self, operands: &DeltaNetOperands) -> Result<Vec<Launch>> {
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
            ("chunks", operands.chunks),
            ("out", operands.out),
        ];
        self.0.launches(operands.count.max(1), &arguments)
    }
}
