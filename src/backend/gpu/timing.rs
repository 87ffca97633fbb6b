//! The last round of tuning, inside the model.

use super::{Stage, encode};
use crate::backend::{Phase, Row};
use crate::error::Result;
use crate::kernels::Compiled;
use crate::tune::{Key, TimedModel, Tuner};

const REPLAYS: usize = 5;

impl Stage {
    /// Lets close rivals compete in a step of one row. It writes over the first sequence's state.
    pub(super) fn confirm(&mut self, tuner: &mut Tuner) -> Result<()> {
        let row = Row {
            token: 0,
            position: self.room.context - 1,
            pages: &Vec::from_iter(0..self.room.pages as u32),
            slot: 0,
            is_long: false,
        };
        self.device
            .fill(self.memory.states.address, 0, self.memory.states.bytes)?;
        // No stage before this one runs, and any small numbers will do for what it would hand on.
        for &value in &self.schedule.received {
            (self.device).fill(self.address(value), 0x3C, 4 * self.schedule.width(value))?;
        }
        self.run_host_nodes(Phase::Decode, &[row])?;
        self.write_rows(&encode(Phase::Decode, &[row], &[]))?;
        tuner.confirm(self)
    }
}

impl TimedModel for Stage {
    fn install(&mut self, key: &Key, kernel: &Compiled) -> Result<bool> {
        let is_used = self.programs.replace(key, kernel);
        self.provide_scratch().map(|()| is_used)
    }

    fn time(&mut self) -> Result<f64> {
        let launches = self.decode_launches(1, super::Reach::Logits, false)?;
        let graph = self.device.record(&launches)?;
        let mut times = (0..REPLAYS)
            .map(|_| graph.time())
            .collect::<Result<Vec<_>>>()?;
        times.sort_by(f64::total_cmp);
        Ok(times[REPLAYS / 2])
    }
}
