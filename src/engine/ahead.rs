//! Steps that are queued before the one before them has ended, so that the card never waits for the
//! host. Each takes its tokens from where the last one drew them.

use super::speculate::Drawn;
use super::{DraftStatistics, Engine, Turn};
use crate::error::{Error, Result};
use crate::sampling::{Draw, Sampling};

impl Engine {
    pub(super) fn can_run_ahead(&mut self) -> bool {
        self.backend.pipeline().is_some()
    }

    /// Whether a step is queued. Nothing else may run until [`Self::step_before`] has taken it.
    pub(super) fn is_ahead(&self) -> bool {
        self.queued_rows.is_some()
    }

    /// A plain step for turns without guides, which have room for their tokens. With `goes_on` it may queue the next step, and then
    /// the logits are lost. That step's turns must be some of these, with the tokens that they drew.
    pub(super) fn step_ahead(&mut self, turns: &mut [Turn], goes_on: bool) -> Result<Vec<Drawn>> {
        let queued = self.queued_rows.take();
        if turns.is_empty() {
            return Ok(Vec::new());
        }
        let place = |(index, turn): (usize, &Turn)| {
            let last = turn.sequence.output.filter(|_| queued.is_some());
            last.map_or(index, |it| it.row)
        };
        let places = Vec::from_iter(turns.iter().enumerate().map(place));
        // The rows of sequences that have ended meanwhile are drawn for nothing.
        let mut draws = vec![Draw::from(Sampling::GREEDY); queued.unwrap_or(turns.len())];
        let mut goes_on = goes_on && draws.len() == turns.len();
        self.runs += 1;
        for (turn, &place) in turns.iter_mut().zip(&places) {
            let length = turn.sequence.tokens.len() + 1;
            turn.sequence.tokens.push(turn.token);
            (turn.sequence.output, turn.sequence.drafts) = (Some(self.output_row(place)), 0);
            draws[place] = Draw::first(turn.sampling, turn.adjuster);
            goes_on = goes_on
                && turn.most > 1
                && length < self.context()
                && turn.sequence.growth_left() > 0
                && turn.sequence.pages.grow_to(length + 1).is_ok();
        }
        self.keep_blocks_up(turns.iter().map(|it| &*it.sequence));
        let mut rows = Vec::from_iter(turns.iter().flat_map(|it| it.sequence.last_row()));
        let no_pipeline = || Error::Device("this back end cannot run ahead".into());
        let pipeline = self.backend.pipeline().ok_or_else(no_pipeline)?;
        if queued.is_none() {
            pipeline.begin(&rows, &draws)?;
        }
        rows.iter_mut().for_each(|row| row.position += 1);
        let tokens = pipeline.end(&draws, goes_on.then_some(&rows))?;
        self.queued_rows = goes_on.then_some(turns.len());
        let drawn = |first_row: usize| Drawn {
            tokens: vec![tokens[first_row]],
            first_row,
            drafts: DraftStatistics::default(),
        };
        Ok(places.into_iter().map(drawn).collect())
    }
}
