//! Calls of the kernels that hand hidden rows over to the blocks that draft tokens.

use super::{DeviceNorm, Kernel, float};
use crate::codegen::Generator;
use crate::device::{Address, Device, Launch};
use crate::error::Result;
use crate::report::Report;

pub struct HandoverOperands {
    /// `count` [`super::DeviceRow`]s, with each sequence's together and in order.
    pub rows: Address,
    pub count: usize,
    pub width: usize,
    pub hidden: Address,
    /// Of `hidden`, where a null gain means none; of the embedding; of the hidden row before.
    pub norms: [DeviceNorm; 3],
    /// [`crate::codegen::REMEMBERED_ROWS`] for each slot.
    pub rings: Address,
    /// The embedding and the output of a kernel that joins.
    pub joined: Option<[Address; 2]>,
}

#[derive(Clone)]
pub struct HandoverKernel(Kernel);

impl HandoverKernel {
    pub fn new(
        device: &dyn Device,
        generator: &Generator,
        joins: bool,
        report: &dyn Report,
    ) -> Result<Self> {
        Kernel::compile(device, &generator.handover(joins)?, report).map(Self)
    }

    pub fn launch(&self, operands: &HandoverOperands) -> Result<Launch> {
        let [hidden_norm, embedded_norm, before_norm] = operands.norms;
        let [embedded, out] = operands.joined.unwrap_or_default();
        let arguments = [
            ("rows", operands.rows),
            ("count", operands.count as u64),
            ("width", operands.width as u64),
            ("hidden", operands.hidden),
            ("hidden_gain", hidden_norm.gain),
            ("hidden_epsilon", float(hidden_norm.epsilon)),
            ("embedded", embedded),
            ("embedded_gain", embedded_norm.gain),
            ("embedded_epsilon", float(embedded_norm.epsilon)),
            ("before_gain", before_norm.gain),
            ("before_epsilon", float(before_norm.epsilon)),
            ("rings", operands.rings),
            ("out", out),
        ];
        self.0.launch(operands.count, &arguments)
    }
}
