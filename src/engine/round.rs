//! A round: the draft steps, the step that verifies their tokens, and taking back those that were wrong.

use super::drafts::{DraftStatistics, Plan};
use super::speculate::Drawn;
use super::{Engine, Turn};
use crate::backend::{Chain, DraftBlocks, Output, Phase, Row};
use crate::error::{Error, Result};
use crate::sampling::{Draw, NO_TOKEN};

impl Engine {
    /// Gives the drafts that it verified, and what it drew. With `kept`, so many count as accepted.
    pub(super) fn round(
        &mut self,
        turns: &mut [Turn],
        plan: &mut Plan,
        kept: Option<usize>,
    ) -> Result<(Vec<Vec<u32>>, Vec<Drawn>)> {
        // Each turn's token and draft, and the turns whose drafts the blocks have yet to draw.
        let (mut texts, mut open) = (Vec::new(), Vec::new());
        for (index, (turn, proposal)) in turns.iter_mut().zip(&mut plan.proposals).enumerate() {
            let positions = turn.sequence.tokens.len() + 1 + proposal.length;
            if turn.sequence.pages.grow_to(positions).is_err() {
                proposal.length = 0;
            }
            let mut text = [&[turn.token], proposal.tokens().unwrap_or_default()].concat();
            text.resize(1 + proposal.length, 0);
            texts.push(text);
            open.extend(proposal.tokens().is_none().then_some(index));
        }
        let is_queued = !open.is_empty() && self.draw_drafts(turns, &mut texts, &open)?;
        let drawn = self.conclude(turns, &texts, is_queued, kept)?;
        let drafts = texts.into_iter().map(|mut it| it.split_off(1));
        Ok((drafts.collect(), drawn))
    }

    /// Runs each turn's token and its draft in one step, and takes back what was not accepted.
    #[cfg(test)]
    pub fn verify(&mut self, turns: &mut [Turn], drafts: &[&[u32]]) -> Result<Vec<Drawn>> {
        let text = |(turn, draft): (&Turn, &&[u32])| [&[turn.token], *draft].concat();
        let texts = Vec::from_iter(turns.iter().zip(drafts).map(text));
        self.conclude(turns, &texts, false, None)
    }

    /// Has the blocks draw the drafts of the `open` texts. They draw with each turn's own sampling and
    /// penalties, and so with the random numbers of the draws that they stand in for. Tells whether the
    /// step that verifies all the texts has been queued behind them.
    fn draw_drafts(
        &mut self,
        turns: &[Turn],
        texts: &mut [Vec<u32>],
        open: &[usize],
    ) -> Result<bool> {
        let held = open.iter().map(|&it| &turns[it].sequence.tokens[..]);
        let is_short = self.speculation.suits_short_heads(held);
        self.runs += 1;
        let no_blocks = || Error::Device("this back end has no draft blocks".into());
        let blocks = self.backend.draft_blocks().ok_or_else(no_blocks)?;
        blocks.keep_up(true);
        let Some(rounds) = blocks.rounds() else {
            return draw_step_by_step(blocks, is_short, turns, texts, open).map(|()| false);
        };
        let chain = |&index: &usize| Chain {
            start: texts[..index].iter().map(Vec::len).sum(),
            drafts: texts[index].len() - 1,
        };
        let chains = Vec::from_iter(open.iter().map(chain));
        let (rows, draws) = (rows_of(turns, texts), draws_of(turns, texts));
        let drafts = rounds.begin_round(&chains, is_short, &rows, &draws)?;
        for (&index, draft) in open.iter().zip(drafts) {
            texts[index][1..].copy_from_slice(&draft);
        }
        Ok(true)
    }

    /// Ends the step of these `texts`, or runs it unless it `is_queued`.
    fn conclude(
        &mut self,
        turns: &mut [Turn],
        texts: &[Vec<u32>],
        is_queued: bool,
        kept: Option<usize>,
    ) -> Result<Vec<Drawn>> {
        // A stop token ends the answer as the draw that equals it, and never joins the sequence.
        let usable = |turn: &Turn, text: &[u32]| {
            let stop = text[1..]
                .iter()
                .position(|it| turn.stop_tokens.contains(it));
            stop.unwrap_or(text.len() - 1)
        };
        let sequences = turns.len();
        for (turn, text) in turns.iter_mut().zip(texts) {
            let draft = &text[1..][..usable(turn, text)];
            if let Some(guide) = &mut turn.guide {
                guide.ask(draft);
                guide.start_waiting(sequences);
            }
            if !is_queued {
                let held = turn.sequence.tokens.len();
                self.check(held, text)?;
                self.make_room(turn.sequence, held + text.len())?;
            }
        }
        let draws = draws_of(turns, texts);
        let rounds = self.backend.draft_blocks().and_then(|it| it.rounds());
        let all = match rounds.filter(|_| is_queued) {
            Some(rounds) => rounds.end_round(&draws)?,
            None => {
                self.keep_blocks_up(turns.iter().map(|it| &*it.sequence));
                let rows = rows_of(turns, texts);
                self.run(Phase::Decode, &rows, Output::Tokens(&draws))?
            }
        };
        let (mut results, mut first_row) = (Vec::new(), 0);
        for (turn, text) in turns.iter_mut().zip(texts) {
            let (draft, verified) = (&text[1..][..usable(turn, text)], text.len() - 1);
            let drawn = match &turn.guide {
                Some(guide) if !guide.has_masked() => &[][..],
                _ => &all[first_row..],
            };
            let right = draft.iter().zip(drawn).take_while(|(a, b)| a == b).count();
            let accepted = kept.map_or(right, |it| it.min(draft.len()));
            self.append(turn.sequence, text, first_row);
            self.take_back(turn.sequence, verified - accepted)?;
            let tokens = draft[..accepted].iter().chain(drawn.get(accepted));
            results.push(Drawn {
                tokens: tokens.copied().collect(),
                first_row,
                drafts: DraftStatistics {
                    verified,
                    accepted,
                    rounds: usize::from(verified > 0),
                },
            });
            first_row += text.len();
        }
        Ok(results)
    }
}

fn rows_of<'a>(turns: &'a [Turn], texts: &'a [Vec<u32>]) -> Vec<Row<'a>> {
    let each = turns.iter().zip(texts);
    Vec::from_iter(each.flat_map(|(turn, text)| turn.sequence.rows(text)))
}

fn draws_of<'a>(turns: &'a [Turn], texts: &'a [Vec<u32>]) -> Vec<Draw<'a>> {
    let draws = turns.iter().zip(texts).flat_map(|(turn, text)| {
        (0..text.len()).map(move |count| Draw {
            masks: turn.guide.as_deref().map(|it| it as _),
            drafts: &text[1..][..count],
            ..Draw::first(turn.sampling, turn.adjuster)
        })
    });
    draws.collect()
}

/// Where the host must pass each token on.
fn draw_step_by_step(
    blocks: &mut dyn DraftBlocks,
    is_short: bool,
    turns: &[Turn],
    texts: &mut [Vec<u32>],
    open: &[usize],
) -> Result<()> {
    let steps = open.iter().map(|&it| texts[it].len() - 1).max();
    for step in 0..steps.unwrap_or(0) {
        let active = Vec::from_iter(open.iter().filter(|&&it| texts[it].len() > step + 1));
        let (rows, draws): (Vec<_>, Vec<_>) = (active.iter())
            .map(|&&index| {
                let (turn, text) = (&turns[index], &texts[index]);
                let position = turn.sequence.tokens.len() + step;
                let draw = Draw {
                    drafts: &text[1..][..step],
                    ..Draw::first(turn.sampling, turn.adjuster)
                };
                (turn.sequence.row(text[step], position), draw)
            })
            .unzip();
        let drawn = blocks.draft(step, is_short, &rows, &draws)?;
        for (&index, token) in active.into_iter().zip(drawn) {
            // A wrong guess costs only time, so a draft block that fails ends no answer.
            texts[index][step + 1] = if token == NO_TOKEN { 0 } else { token };
        }
    }
    Ok(())
}
