//! The kernels that verify drafts, and the steps of the blocks that make them.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::rc::Rc;

use super::GpuBackend;
use super::program::StepKernel;
use crate::backend::fuse::Step;
use crate::backend::{Phase, Row, serving_block};
use crate::codegen::AttentionShape;
use crate::device::Launch;
use crate::error::Result;
use crate::kernels::{AttentionKernel, from_device};
use crate::sampling::Sampling;
use crate::tune::Tuner;

/// Kernels for this many sequences fill the tensor cores' columns, and serve drafts as they are.
const FULL_COLUMNS: usize = 8;

impl GpuBackend {
    /// Makes the kernels for steps with more rows than sequences, once decode's own are final. They
    /// round as those do, so neither the answer nor a plain step's speed depends on `--draft`.
    pub(super) fn prepare_verifying(&mut self, tuner: &mut Tuner) -> Result<()> {
        let (width, mut kernels) = (self.capacity.width(), self.programs.decode.clone());
        let (mut indices, mut pairs) = (Vec::new(), Vec::new());
        for (index, step) in self.steps.all[..self.steps.head_end()].iter().enumerate() {
            if let (Step::Product(fused), StepKernel::Product(kernel)) = (step, &kernels[index])
                && self.capacity.sequences < FULL_COLUMNS
            {
                indices.push(index);
                pairs.push((fused.product(width), kernel));
            }
        }
        for (index, twin) in indices.into_iter().zip(tuner.twins(&pairs)?) {
            kernels[index] = StepKernel::Product(twin);
        }

        let (generator, report) = (tuner.field.generator, tuner.report);
        let (mut attentions, mut staged, mut parts) = (HashMap::new(), 0, 0);
        for kernel in &mut kernels {
            match kernel {
                StepKernel::Product(kernel) => staged = kernel.scratch_bytes(width).max(staged),
                StepKernel::Attention(kernel) => {
                    // A draft's rows attend to one another, so they are all appended first.
                    let shape = AttentionShape {
                        appends: false,
                        ..kernel.shape
                    };
                    if let Entry::Vacant(entry) = attentions.entry(shape) {
                        let apart = AttentionKernel::new(&*self.device, generator, shape, report)?;
                        entry.insert(Rc::new(apart));
                    }
                    *kernel = attentions[&shape].clone();
                    parts = kernel.scratch_bytes(width).max(parts);
                }
                _ => {}
            }
        }
        if staged > self.memory.staged.bytes {
            self.memory.staged = self.device.allocate(staged)?;
        }
        if parts > self.memory.parts.bytes {
            self.memory.parts = self.device.allocate(parts)?;
            self.device.fill(self.memory.parts.address, 0xFF, parts)?;
        }
        self.verifying = kernels;
        Ok(())
    }

    /// The kernels for `count` rows of decode.
    pub(super) fn decode_kernels(&self, count: usize) -> &[StepKernel] {
        match count > self.capacity.sequences && !self.verifying.is_empty() {
            true => &self.verifying,
            false => &self.programs.decode,
        }
    }

    pub(super) fn run_draft(
        &mut self,
        step: usize,
        rows: &[Row],
        samplings: &[Sampling],
    ) -> Result<Vec<u32>> {
        let key = (serving_block(step, self.steps.drafts.len())?, rows.len());
        if !self.draft_graphs.contains_key(&key) {
            let graph = self.device.record(&self.draft_launches(key.0, key.1)?)?;
            self.draft_graphs.insert(key, graph);
        }
        self.write_rows(Phase::Decode, rows, samplings)?;
        self.draft_graphs[&key].replay()?;
        (self.outputs, self.last_logits) = (0..rows.len(), self.steps.drafts[key.0].logits);
        from_device(&*self.device, self.memory.drawn.address, rows.len())
    }

    fn draft_launches(&self, block: usize, count: usize) -> Result<Vec<Launch>> {
        let blocks = &self.steps.drafts[block..];
        let fills = blocks.iter().flat_map(|it| it.fill.clone());
        let mut launches = Vec::new();
        for index in fills.chain(blocks[0].rest.clone()) {
            let kernel = &self.programs.decode[index];
            launches.extend(self.step_launches(index, kernel, 0..count)?);
        }
        launches.extend(self.sampler.launches(
            self.address(blocks[0].logits),
            self.vocabulary(),
            self.memory.rows.address,
            count,
            self.memory.drawn.address,
        )?);
        Ok(launches)
    }
}
