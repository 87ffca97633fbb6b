//! The description of a batch on the device, and the kernels at its two ends.

use std::sync::Arc;

use super::{Kernel, float};
use crate::codegen::{Generator, SAMPLE_PHASES, SAMPLE_ROW_BYTES, sample_blocks};
use crate::device::{Address, Buffer, Device, Launch};
use crate::error::Result;
use crate::report::Report;
use crate::spec::Format;

/// `Row` of `row.cuh.tera`.
#[derive(Clone, Copy, Default, bytemuck::NoUninit)]
#[repr(C)]
pub struct DeviceRow {
    pub token: u32,
    pub position: u32,
    /// Where its page table starts, in words from the first row.
    pub pages: u32,
    pub top_k: u32,
    pub temperature: f32,
    pub top_p: f32,
    pub min_p: f32,
    pub slot: u32,
    pub seed: u64,
    /// In a sequence's first row: how many drafts of its last step were kept, and how many of its
    /// rows in this step are drafts.
    pub kept_drafts: u32,
    pub drafts: u32,
}

#[derive(Clone)]
pub struct EmbedKernel(Kernel);

impl EmbedKernel {
    pub fn new(
        device: &dyn Device,
        generator: &Generator,
        format: &Arc<Format>,
        report: &dyn Report,
    ) -> Result<Self> {
        Kernel::compile(device, &generator.embed(format)?, report).map(Self)
    }

    /// Writes `scale` times the row of `tiles` for each of `tokens` rows' token.
    pub fn launch(
        &self,
        tiles: Address,
        scale: f32,
        k: usize,
        rows: Address,
        tokens: usize,
        out: Address,
    ) -> Result<Launch> {
        let arguments = [
            ("weights", tiles),
            ("scale", float(scale)),
            ("k", k as u64),
            ("rows", rows),
            ("tokens", tokens as u64),
            ("out", out),
        ];
        self.0
            .launch((tokens * k / 32).div_ceil(self.0.threads), &arguments)
    }
}

pub struct SampleKernel {
    kernel: Kernel,
    progress: Buffer,
}

impl SampleKernel {
    /// It takes up to `rows` rows at once.
    pub fn new(
        device: &dyn Device,
        generator: &Generator,
        rows: usize,
        report: &dyn Report,
    ) -> Result<Self> {
        let progress = device.allocate(rows * SAMPLE_ROW_BYTES)?;
        device.fill(progress.address, 0, progress.bytes)?;
        let kernel = Kernel::compile(device, &generator.sample()?, report)?;
        Ok(Self { kernel, progress })
    }

    /// Writes a `u32` token to `drawn` for each of `count` rows.
    pub fn launches(
        &self,
        logits: Address,
        vocabulary: usize,
        rows: Address,
        count: usize,
        drawn: Address,
    ) -> Result<Vec<Launch>> {
        let blocks = sample_blocks(vocabulary);
        let launch = |phase| {
            let arguments = [
                ("logits", logits),
                ("vocabulary", vocabulary as u64),
                ("blocks", blocks as u64),
                ("phase", phase),
                ("rows", rows),
                ("progresses", self.progress.address),
                ("drawn", drawn),
            ];
            self.kernel.launch(count * blocks, &arguments)
        };
        (0..SAMPLE_PHASES).map(launch).collect()
    }
}
