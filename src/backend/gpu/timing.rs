//! The back end as the tuner's last round sees it.

use super::{GpuBackend, Reach};
use crate::backend::{PAGE, Phase, Row};
use crate::error::Result;
use crate::kernels::Compiled;
use crate::tune::{Key, TimedModel};

/// Steps are timed at this position, or at the context's last.
const POSITION: usize = 512;

const REPLAYS: usize = 5;

impl GpuBackend {
    /// Sets up a step for [`TimedModel::time`]. It must come before any sequence runs: it writes over the
    /// caches, which a sequence never reads before it has written them itself.
    pub(super) fn prepare_timing(&mut self) -> Result<()> {
        let (own_pages, position) = (
            self.room.context.div_ceil(PAGE),
            POSITION.min(self.room.context - 1),
        );
        let pages: Vec<u32> = (0..(self.capacity.sequences * own_pages) as u32).collect();
        let row = |(pages, slot)| Row {
            token: slot % self.vocabulary() as u32,
            position,
            pages,
            slot,
        };
        let rows: Vec<Row> = pages.chunks(own_pages).zip(0..).map(row).collect();
        self.device
            .fill(self.memory.states.address, 0, self.memory.states.bytes)?;
        self.write_rows(Phase::Decode, &rows, &[])
    }
}

impl TimedModel for GpuBackend {
    fn install(&mut self, key: &Key, kernel: &Compiled) -> Result<bool> {
        let programs = &mut self.programs;
        if !programs.decode.iter().any(|it| it.key == *key) {
            return Ok(false);
        }
        // A prompt's problem may be the very same, and a later start would give it this kernel.
        let choices = programs
            .decode
            .iter_mut()
            .chain(programs.prefill.iter_mut().flatten());
        (choices.filter(|it| it.key == *key)).for_each(|it| it.kernel = kernel.clone());
        self.provide_scratch().map(|()| true)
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
