//! Queues a step while the one before still runs.

use super::{GpuBackend, Reach};
use crate::backend::{Output, Phase, Pipeline, Row, check_rows};
use crate::error::Result;
use crate::ir::DeviceRow;
use crate::sampling::Draw;

impl Pipeline for GpuBackend {
    fn begin(&mut self, rows: &[Row], draws: &[Draw]) -> Result<()> {
        self.check_step(rows)?;
        self.write_rows(Phase::Decode, rows, draws)?;
        self.replay_decode(rows.len(), Reach::of(Output::Tokens(draws)))
    }

    fn end(&mut self, draws: &[Draw], next: Option<&[Row]>) -> Result<Vec<u32>> {
        let Some(rows) = next else {
            return self.finish(Output::Tokens(draws));
        };
        self.check_step(rows)?;
        self.queue_draws(draws)?;
        let (device, from) = (self.device.clone(), self.memory.drawn);
        let mut tokens = vec![0; draws.len()];
        device.read_before(from, bytemuck::cast_slice_mut(&mut tokens), &mut || {
            let (mut described, tables) = self.describe(Phase::Decode, rows, draws);
            let first = (from - self.memory.rows.address) as u32 / 4;
            for (row, word) in described.iter_mut().zip(first..) {
                row.token = DeviceRow::TOKEN_AT | word;
            }
            device.write(
                self.memory.rows.address,
                &DeviceRow::to_bytes(&described, &tables),
            )?;
            self.replay_decode(rows.len(), Reach::of(Output::Tokens(draws)))
        })?;
        Ok(tokens)
    }
}

impl GpuBackend {
    fn check_step(&self, rows: &[Row]) -> Result<()> {
        check_rows(
            rows,
            self.room.sequences,
            self.schedule.graph.vocabulary(),
            &self.room,
        )
    }
}
