//! Calls of attention.

use super::{DeviceNorm, Passes, float};
use crate::codegen::{AttentionShape, Generator};
use crate::device::{Address, Device, Launch};
use crate::error::Result;
use crate::report::Report;

#[derive(Clone, Copy)]
pub struct AttentionOperands {
    /// `count` [`super::DeviceRow`]s, followed by their page tables.
    pub rows: Address,
    pub count: usize,
    pub query: Address,
    pub key: Address,
    pub value: Address,
    /// Ignored unless the shape has a gate for each head.
    pub gates: Address,
    /// For each rotated pair, RoPE's turns for each position, in `f64`.
    pub turns: Address,
    pub magnitude: f32,
    pub scale: f32,
    /// The query's and the key's; ignored by a shape without norms.
    pub norms: [DeviceNorm; 2],
    pub cache: Address,
    /// The pages of each slot; ignored by a shape without a window.
    pub ring: usize,
    /// [`AttentionKernel::scratch_bytes`], all 0xFF. A call leaves them so.
    pub parts: Address,
    /// [`AttentionShape::prefill_scratch`]; ignored in decode.
    pub queries: Address,
    pub out: Address,
}

pub struct AttentionKernel {
    pub shape: AttentionShape,
    passes: Passes,
    part_bytes_per_row: usize,
}

impl AttentionKernel {
    /// For rows of any sequences.
    pub fn new(
        device: &dyn Device,
        generator: &Generator,
        shape: AttentionShape,
        report: &dyn Report,
    ) -> Result<Self> {
        Ok(Self {
            shape,
            passes: Passes::compile(device, &generator.attention(&shape)?, report)?,
            part_bytes_per_row: shape.jobs() * shape.splits * shape.part_bytes(),
        })
    }

    /// For consecutive rows of one sequence.
    pub fn for_prefill(
        device: &dyn Device,
        generator: &Generator,
        shape: AttentionShape,
        report: &dyn Report,
    ) -> Result<Self> {
        Ok(Self {
            shape,
            passes: Passes::compile(device, &generator.attention_prefill(&shape)?, report)?,
            part_bytes_per_row: 0,
        })
    }

    pub fn scratch_bytes(&self, rows: usize) -> usize {
        rows * self.part_bytes_per_row
    }

    pub fn launches(&self, operands: &AttentionOperands) -> Result<Vec<Launch>> {
        let [query_norm, key_norm] = operands.norms;
        let arguments = [
            ("rows", operands.rows),
            ("count", operands.count as u64),
            ("queries", operands.queries),
            ("query", operands.query),
            ("key", operands.key),
            ("value", operands.value),
            ("turns", operands.turns),
            ("magnitude", float(operands.magnitude)),
            ("scale", float(operands.scale)),
            ("query_gain", query_norm.gain),
            ("query_epsilon", float(query_norm.epsilon)),
            ("key_gain", key_norm.gain),
            ("key_epsilon", float(key_norm.epsilon)),
            ("gates", operands.gates),
            ("ring", operands.ring as u64),
            ("cache", operands.cache),
            ("parts", operands.parts),
            ("out", operands.out),
        ];
        self.passes.launches(operands.count, &arguments)
    }
}
