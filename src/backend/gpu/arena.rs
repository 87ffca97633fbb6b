//! The back end as the tuner's last round sees it.

use super::program::{StepKernel, buckets, product_of};
use super::{GpuBackend, Reach};
use crate::backend::{PAGE, Phase, Row};
use crate::error::Result;
use crate::kernels::ProductKernel;
use crate::tune::Arena;

/// Steps are timed at this position, or at the context's last.
const POSITION: usize = 512;

const REPLAYS: usize = 5;

impl GpuBackend {
    /// Sets up a step for [`Arena::time`]. It must come before any sequence runs: it writes over the
    /// caches, which a sequence never reads before it has written them itself.
    pub(super) fn prepare_arena(&mut self) -> Result<()> {
        let (own_pages, position) = (self.context.div_ceil(PAGE), POSITION.min(self.context - 1));
        let pages: Vec<u32> = (0..(self.capacity.sequences * own_pages) as u32).collect();
        let row = |(pages, slot)| Row {
            token: slot % self.vocabulary() as u32,
            position,
            pages,
            slot,
        };
        let rows: Vec<Row> = pages.chunks(own_pages).zip(0..).map(row).collect();
        self.device
            .fill(self.memory.kept.address, 0, self.memory.kept.bytes)?;
        self.write_rows(Phase::Decode, &rows, &[])
    }
}

impl Arena for GpuBackend {
    fn install(&mut self, product: &str, kernel: &ProductKernel) -> Result<bool> {
        let (arch, width) = (&self.device.info().arch, self.capacity.sequences);
        let mut most_rows = 0;
        for (index, step) in self.steps.all.iter().enumerate() {
            let is_it = |phase, rows| {
                product_of(step, phase, rows, arch).is_some_and(|it| it.to_string() == product)
            };
            if !is_it(Phase::Decode, width) {
                continue;
            }
            self.programs.decode[index] = StepKernel::Product(kernel.clone());
            most_rows = most_rows.max(width);
            // A prompt's product may be the very same, and a later start would give it this kernel.
            for (kernels, &rows) in
                (self.programs.prefill.iter_mut()).zip(buckets(arch, self.chunk))
            {
                if let Some(own) = kernels
                    .get_mut(index)
                    .filter(|_| is_it(Phase::Prefill, rows))
                {
                    *own = StepKernel::Product(kernel.clone());
                    most_rows = most_rows.max(self.chunk);
                }
            }
        }
        if most_rows > 0 && kernel.scratch_bytes(most_rows) > self.memory.staged.bytes {
            self.memory.staged = self.device.allocate(kernel.scratch_bytes(most_rows))?;
        }
        Ok(most_rows > 0)
    }

    fn time(&mut self) -> Result<f64> {
        let graph = self
            .device
            .record(&self.decode_launches(self.capacity.sequences, Reach::Logits)?)?;
        let mut times = (0..REPLAYS)
            .map(|_| graph.time())
            .collect::<Result<Vec<_>>>()?;
        times.sort_by(f64::total_cmp);
        Ok(times[REPLAYS / 2])
    }
}
