//! Calls of attention.

use super::{DeviceNorm, Kernel, float};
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
    pub out: Address,
}

pub struct AttentionKernel {
    pub shape: AttentionShape,
    append: Option<Kernel>,
    attend: Kernel,
}

impl AttentionKernel {
    pub fn new(
        device: &dyn Device,
        generator: &Generator,
        shape: AttentionShape,
        report: &dyn Report,
    ) -> Result<Self> {
        let attend = generator.attend(&shape)?;
        let append = (!shape.appends)
            .then(|| generator.append(&shape))
            .transpose()?;
        let sources: Vec<_> = [&attend].into_iter().chain(&append).collect();
        let mut kernels = Kernel::compile_all(device, &sources, report);
        Ok(Self {
            shape,
            attend: kernels.remove(0)?,
            append: kernels.pop().transpose()?,
        })
    }

    pub fn scratch_bytes(&self, rows: usize) -> usize {
        rows * self.shape.jobs() * self.shape.splits * self.shape.part_bytes()
    }

    pub fn launches(&self, operands: &AttentionOperands) -> Result<Vec<Launch>> {
        let [query_norm, key_norm] = operands.norms;
        let arguments = [
            ("rows", operands.rows),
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
        let append = self
            .append
            .iter()
            .map(|kernel| (kernel, self.shape.kv_heads));
        (append.chain([(&self.attend, self.shape.jobs() * self.shape.splits)]))
            .map(|(kernel, blocks)| kernel.launch(operands.count * blocks, &arguments))
            .collect()
    }
}
