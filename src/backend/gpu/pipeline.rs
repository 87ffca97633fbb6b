//! Queues a step while the one before still runs.
//!
//! On one device, the next step takes its tokens from where this one draws them. With several stages
//! the host passes them from the last to the first, and a wide step goes in halves: while the last
//! stage works on one, the others work on the other, or on its next step.

use std::ops::Range;

use super::GpuBackend;
use crate::backend::{Backend, Output, Pipeline, Row, check_rows};
use crate::error::Result;
use crate::sampling::{Draw, NO_TOKEN};

impl Pipeline for GpuBackend {
    fn begin(&mut self, rows: &[Row], draws: &[Draw]) -> Result<()> {
        self.check_step(rows)?;
        for half in self.halves(rows.len()) {
            self.start(&rows[half.clone()], &draws[half.clone()])?;
            if half.start == 0 {
                self.resume()?;
            }
        }
        Ok(())
    }

    fn end(&mut self, draws: &[Draw], next: Option<&[Row]>) -> Result<Vec<u32>> {
        next.map_or(Ok(()), |rows| self.check_step(rows))?;
        let mut tokens = vec![0; draws.len()];
        let halves = self.halves(draws.len());
        // The last stage has the half at hand, and the other is parked: its draws would replace these.
        for half in &halves {
            let (draws, tokens) = (&draws[half.clone()], &mut tokens[half.clone()]);
            let next = next.map(|rows| &rows[half.clone()]);
            let (early, late) = match self.stages.len() {
                1 => (next, None),
                _ => (None, next),
            };
            self.last().queue_draws(draws)?;
            let (device, drawn) = (self.last().device.clone(), self.last().memory.drawn);
            device.read_before(
                drawn,
                bytemuck::cast_slice_mut(tokens),
                &mut || match early {
                    Some(rows) => self.queue_on_drawn(rows, draws),
                    None => self.resume(),
                },
            )?;
            if let Some(rows) = late {
                let mut rows = rows.to_vec();
                for (row, &token) in rows.iter_mut().zip(&*tokens) {
                    // A sequence that drew no token has ended, and nobody will use its next one.
                    row.token = if token == NO_TOKEN { 0 } else { token };
                }
                self.start(&rows, draws)?;
            }
        }
        if halves.len() == 1 {
            self.resume()?;
        }
        Ok(tokens)
    }
}

impl GpuBackend {
    fn check_step(&self, rows: &[Row]) -> Result<()> {
        check_rows(rows, self.room().sequences, self.vocabulary(), &self.room())
    }

    /// The rows of each half of a step, or of the whole.
    fn halves(&self, rows: usize) -> Vec<Range<usize>> {
        let middle = match rows >= self.overlap.halved_rows {
            true => rows / 2,
            false => rows,
        };
        let halves = [0..middle, middle..rows].into_iter();
        halves.filter(|it| !it.is_empty()).collect()
    }

    /// Queues a step on all stages but the last, and parks it.
    fn start(&mut self, rows: &[Row], draws: &[Draw]) -> Result<()> {
        let step = self.decode_step(rows, Output::Tokens(draws), &[])?;
        self.queue_step(&step, 0..self.links.len())?;
        self.parked = Some(step);
        Ok(())
    }

    /// Queues the parked step, if there is one, on the last stage.
    fn resume(&mut self) -> Result<()> {
        let last = self.links.len()..self.stages.len();
        (self.parked.take()).map_or(Ok(()), |step| self.queue_step(&step, last))
    }

    /// Queues a step of the only stage, whose rows say where their tokens will be.
    fn queue_on_drawn(&mut self, rows: &[Row], draws: &[Draw]) -> Result<()> {
        let drawn = Vec::from_iter((0..rows.len()).map(Some));
        let step = self.decode_step(rows, Output::Tokens(draws), &drawn)?;
        self.queue_step(&step, 0..1)
    }
}
