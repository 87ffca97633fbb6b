//! The step that draws tokens, and verifies drafts on its way.
//!
//! A draw depends only on the seed, the position, the logits and, under penalties, the tokens
//! before it. A draft token is accepted when it equals the draw, so the text is the same with and
//! without drafts, whatever the sampling.

use std::time::Instant;

use super::drafts::{DraftStatistics, Plan, Speculation};
use super::turn::Turn;
use super::{Engine, Sequence};
use crate::backend::{MOST_DRAFTING_ROWS, MOST_DRAFTING_SEQUENCES};
use crate::error::{Error, Result};
use crate::sampling::Draw;

/// What a step drew for one sequence.
#[derive(Debug)]
pub struct Drawn {
    /// The sequence now holds all but the last, which is its next [`Turn::token`]. There are none
    /// if its guide had no mask in time: [`Engine::draw_from`] then makes up for that.
    pub tokens: Vec<u32>,
    /// The row of [`Engine::logits`] that gave the first token. The others' follow it.
    pub first_row: usize,
    pub drafts: DraftStatistics,
}

impl Engine {
    /// One decode step for any of the engine's sequences, with the drafts that are likely to pay.
    /// Drafts never pass the context's end, and are left out when the pool has no page for them.
    pub fn step(&mut self, turns: &mut [Turn]) -> Result<Vec<Drawn>> {
        self.step_before(turns, false)
    }

    /// The same. If `only_decoding` follows, and no drafts, it [runs ahead](Self::step_ahead).
    pub(super) fn step_before(
        &mut self,
        turns: &mut [Turn],
        only_decoding: bool,
    ) -> Result<Vec<Drawn>> {
        let (sequences, was_queued) = (turns.len(), self.is_ahead());
        if sequences == 0 {
            return self.step_ahead(turns, false);
        }
        let rows = match sequences {
            ..=MOST_DRAFTING_SEQUENCES => self.decode_width().min(MOST_DRAFTING_ROWS),
            _ => 0,
        };
        let spare_rows = rows.saturating_sub(sequences);
        let mut plan = self.offers(turns, spare_rows)?;
        self.speculation.choose(&mut plan, turns, spare_rows);
        if was_queued || (self.times_steps && self.speculation.lacks_plain(sequences)) {
            plan.postpone();
        }
        let (goes_on, start) = (only_decoding && !plan.expects_drafts, Instant::now());
        let (drafts, drawn) = match was_queued || goes_on {
            true => (
                vec![Vec::new(); sequences],
                self.step_ahead(turns, goes_on)?,
            ),
            false => self.round(turns, &mut plan, None)?,
        };
        let time = (self.times_steps && !was_queued).then(|| start.elapsed());
        let outcomes = (drafts.iter().zip(&drawn)).map(|(draft, it)| (&draft[..], &it.tokens[..]));
        self.speculation.learn(&plan, turns, outcomes, time);
        Ok(drawn)
    }

    /// A round with drafts of up to `length`, of which `kept` count as accepted, right or wrong. With
    /// `None`, those that are right do.
    pub fn forced_round(
        &mut self,
        turns: &mut [Turn],
        length: usize,
        kept: Option<usize>,
    ) -> Result<Vec<Drawn>> {
        let mut plan = self.offers(turns, self.decode_width() / turns.len() - 1)?;
        Speculation::force(&mut plan, length);
        Ok(self.round(turns, &mut plan, kept)?.1)
    }

    /// Makes room for each turn's token, and asks the proposers for `most` more.
    fn offers(&mut self, turns: &mut [Turn], most: usize) -> Result<Plan> {
        let mut limits = Vec::new();
        for turn in turns.iter_mut() {
            let held = turn.sequence.tokens.len();
            self.check(held, &[turn.token])?;
            self.make_room(turn.sequence, held + 1)?;
            let slot = turn.sequence.slot.as_deref().copied().unwrap_or(0);
            let most = if (slot as usize) < self.room.stashes {
                most
            } else {
                0
            };
            limits.push(
                (most.min(self.draft.most()).min(turn.most.saturating_sub(1)))
                    .min(turn.sequence.growth_left().saturating_sub(1))
                    .min(self.context() - held - 1),
            );
        }
        Ok(self.speculation.offers(turns, &limits))
    }

    /// Draws the next token of `sequence` from `logits`, as the run that gave them would have.
    pub(super) fn draw_from(
        &mut self,
        logits: &[f32],
        sequence: &Sequence,
        draw: Draw,
    ) -> Result<Drawn> {
        self.runs += 1;
        let token = self
            .backend
            .draw_from(logits, sequence.tokens.len() - 1, draw)?;
        Ok(Drawn {
            tokens: vec![token],
            first_row: 0,
            drafts: DraftStatistics::default(),
        })
    }

    /// Leaves `sequence` as if its last [`Self::decode`] had lacked its last `count` tokens. That
    /// is at most [`Draft::most`](crate::backend::Draft::most), and never all of them.
    pub fn take_back(&mut self, sequence: &mut Sequence, count: usize) -> Result<()> {
        if count == 0 {
            return Ok(());
        }
        let Some(drafts) = sequence.drafts.checked_sub(count) else {
            return Err(Error::Usage(format!(
                "{count} tokens cannot be taken back: the last step left {} drafts",
                sequence.drafts
            )));
        };
        if let Some(&slot) = sequence.slot.as_deref() {
            self.backend.take_back(slot, count)?;
        }
        sequence.drafts = drafts;
        sequence.tokens.truncate(sequence.tokens.len() - count);
        if let Some(output) = &mut sequence.output {
            output.row -= count;
        }
        Ok(())
    }
}
