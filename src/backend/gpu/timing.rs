//! The rounds of tuning inside the model.

use super::{Stage, encode};
use crate::backend::{Phase, Row};
use crate::error::Result;
use crate::kernels::Compiled;
use crate::tune::{FEW_ROWS, Key, TimedModel, Tuner};

const REPLAYS: usize = 5;

impl Stage {
    /// Lets close rivals compete in a step of one row, at the end of the context. It clears all state.
    pub(super) fn confirm_one_row(&mut self, tuner: &mut Tuner) -> Result<()> {
        self.device
            .fill(self.memory.states.address, 0, self.memory.states.bytes)?;
        let row = Row {
            token: 0,
            position: self.room.context - 1,
            pages: &Vec::from_iter(0..self.room.pages as u32),
            slot: 0,
            is_long: false,
        };
        self.confirm(tuner, &[row])
    }

    /// The same for twins, in a step of a few rows. They start a sequence, so no state need be cleared.
    pub(super) fn confirm_few_rows(&mut self, tuner: &mut Tuner) -> Result<()> {
        let count = FEW_ROWS.min(self.capacity.width()).min(self.room.context);
        let row = |position: usize| Row {
            // Tokens that differ choose different experts.
            token: (position * self.schedule.graph.vocabulary() / count) as u32,
            position,
            pages: &[0],
            slot: 0,
            is_long: false,
        };
        let rows = Vec::from_iter((0..count).map(row));
        self.confirm(tuner, &rows)
    }

    fn confirm(&mut self, tuner: &mut Tuner, rows: &[Row]) -> Result<()> {
        // No stage before this one runs, and any small numbers will do for what it would hand on.
        for &value in &self.schedule.received {
            let bytes = 4 * rows.len() * self.schedule.width(value);
            self.device.fill(self.address(value), 0x3C, bytes)?;
        }
        self.run_host_nodes(Phase::Decode, rows)?;
        self.write_rows(&encode(Phase::Decode, rows, &[]))?;
        tuner.confirm(&mut Step {
            stage: self,
            rows: rows.len(),
        })
    }
}

struct Step<'a> {
    stage: &'a mut Stage,
    rows: usize,
}

impl TimedModel for Step<'_> {
    fn rows(&self) -> usize {
        self.rows
    }

    fn install(&mut self, key: &Key, kernel: &Compiled) -> Result<bool> {
        let is_used = self.stage.programs.replace(self.rows, key, kernel);
        self.stage.provide_scratch().map(|()| is_used)
    }

    fn time(&mut self) -> Result<f64> {
        let launches = (self.stage).decode_launches(self.rows, super::Reach::Logits, false)?;
        let graph = self.stage.device.record(&launches)?;
        let mut times = (0..REPLAYS)
            .map(|_| graph.time())
            .collect::<Result<Vec<_>>>()?;
        times.sort_by(f64::total_cmp);
        // A host that is busy compiling only ever adds to a time.
        Ok(times[REPLAYS / 4])
    }
}
