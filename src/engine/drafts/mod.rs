//! Which drafts a step verifies: those that give the most tokens for their time, by the acceptance and
//! the costs that have been measured.

mod costs;
mod proposers;

use std::ops::AddAssign;
use std::time::Duration;

use super::Turn;
use super::acceptance::{Acceptance, DraftHistory, Kind};
use crate::backend::{BlockOutline, Draft, MOST_DRAFTING_SEQUENCES};
use costs::{Costs, Load};
use proposers::{Blocks, Ngrams, Offer, Proposer};

/// A round must promise this multiple of a plain step's rate, since it also keeps steps from running ahead.
const LEAST_GAIN: f32 = 1.05;

/// The blocks take their short heads while at most one in so many of the recent tokens is beyond those.
const RARE_SHARE: usize = 12;
const RECENT_TOKENS: usize = 128;

/// The amounts of [`Speculation::credit`], in plain steps. A step pays for filling the blocks' caches.
const FILL_COST: f32 = 0.03;
/// Each step adds this much, up to the stake of one trial. So blocks that never pay cost about 1%.
const ALLOWANCE: f32 = 0.01;
const STAKE: f32 = 2.0;
/// A new sequence gets the blocks if there is this much.
const LEAST_STAKE: f32 = 1.5;
const MOST_CREDIT: f32 = 16.0;
/// In debt, a sequence with a lower rate gives up the blocks. Beyond this debt, all do.
const POOR_RATE: f32 = 1.0 / 3.0;
const MOST_DEBT: f32 = 6.0;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct DraftStatistics {
    /// Draft tokens that a step verified.
    pub verified: usize,
    pub accepted: usize,
    /// Steps that verified any.
    pub rounds: usize,
}

impl AddAssign for DraftStatistics {
    fn add_assign(&mut self, other: Self) {
        self.verified += other.verified;
        self.accepted += other.accepted;
        self.rounds += other.rounds;
    }
}

/// A turn's part in a [`Plan`].
#[derive(Default)]
pub(super) struct Proposal {
    /// The one that is verified comes first.
    offers: Vec<Offer>,
    pub length: usize,
}

impl Proposal {
    /// `None` if the blocks are to draw them.
    pub fn tokens(&self) -> Option<&[u32]> {
        match self.offers.first().filter(|_| self.length > 0) {
            Some(offer) => offer.tokens.as_ref().map(|it| &it[..self.length]),
            None => Some(&[]),
        }
    }
}

pub(super) struct Plan {
    pub proposals: Vec<Proposal>,
    /// The next step is likely to have drafts, and so should not be queued as a plain one.
    pub expects_drafts: bool,
}

impl Plan {
    /// Leaves the step plain.
    pub fn postpone(&mut self) {
        self.proposals.iter_mut().for_each(|it| it.length = 0);
    }

    fn load(&self) -> Load {
        Load {
            sequences: self.proposals.len(),
            drafts: self.proposals.iter().map(|it| it.length).sum(),
            runs_blocks: self.proposals.iter().any(|it| it.tokens().is_none()),
        }
    }
}

pub(super) struct Speculation {
    proposers: Vec<Box<dyn Proposer>>,
    short_vocabulary: Option<usize>,
    costs: Costs,
    /// Over all sequences.
    recent: Acceptance,
    /// What drafts have saved, less what they and the blocks have cost. Blocks that the user asked for
    /// have no such account.
    credit: Option<f32>,
}

impl Speculation {
    pub fn new(draft: Draft, blocks: Option<BlockOutline>) -> Self {
        let mut proposers: Vec<Box<dyn Proposer>> = Vec::new();
        if matches!(draft, Draft::Auto | Draft::Ngram) {
            proposers.push(Box::new(Ngrams));
        }
        if let (Draft::Auto | Draft::Mtp | Draft::Model, Some(blocks)) = (draft, blocks) {
            let most_steps = blocks.most_steps();
            proposers.push(Box::new(Blocks { most_steps }));
        }
        Self {
            proposers,
            short_vocabulary: blocks.and_then(|it| it.short_vocabulary),
            costs: Costs::default(),
            recent: Acceptance::default(),
            credit: (draft == Draft::Auto && blocks.is_some()).then_some(STAKE),
        }
    }

    /// What the proposers offer each turn, of at most its `limit`, with no length chosen.
    pub fn offers(&self, turns: &mut [Turn], limits: &[usize]) -> Plan {
        let is_narrow = turns.len() <= MOST_DRAFTING_SEQUENCES;
        let proposal = |(turn, &limit): (&mut Turn, &usize)| {
            let history = turn.sequence.history.get_or_insert(DraftHistory {
                acceptance: self.recent.handed_on(),
                has_blocks: self.credit.is_none_or(|it| it >= LEAST_STAKE),
                idle: 0,
            });
            history.has_blocks &= is_narrow;
            let proposers = self.proposers.iter().filter(|_| limit > 0);
            Proposal {
                offers: proposers.filter_map(|it| it.offer(turn, limit)).collect(),
                length: 0,
            }
        };
        Plan {
            proposals: turns.iter_mut().zip(limits).map(proposal).collect(),
            expects_drafts: false,
        }
    }

    /// Takes up to `length` tokens of the last proposer that offers any, whatever they are worth.
    pub fn force(plan: &mut Plan, length: usize) {
        for proposal in &mut plan.proposals {
            proposal.offers.reverse();
            proposal.length = (proposal.offers.first()).map_or(0, |it| it.kinds.len().min(length));
        }
    }

    /// Chooses at most `spare_rows` drafts among the offers.
    pub fn choose(&self, plan: &mut Plan, turns: &[Turn], spare_rows: usize) {
        let (sequences, mut drafts) = (turns.len(), Vec::new());
        let histories = || turns.iter().flat_map(|it| &it.sequence.history);
        for (index, (proposal, history)) in plan.proposals.iter_mut().zip(histories()).enumerate() {
            let drafts_of = |offer: &Offer| {
                let chances = history.acceptance.chances(&offer.kinds);
                Vec::from_iter(chances.map(|chance| (chance, offer.tokens.is_none(), index)))
            };
            let gain = |offer: &Offer| self.best_start(sequences, &drafts_of(offer)).1;
            proposal.offers.sort_by(|a, b| gain(b).total_cmp(&gain(a)));
            drafts.extend(proposal.offers.first().into_iter().flat_map(drafts_of));
        }
        drafts.sort_by(|a, b| b.0.total_cmp(&a.0));
        drafts.truncate(spare_rows);
        let (count, gain) = self.best_start(sequences, &drafts);
        drafts.truncate(if gain >= LEAST_GAIN { count } else { 0 });
        (drafts.iter()).for_each(|&(_, _, index)| plan.proposals[index].length += 1);

        let due = (plan.proposals.iter_mut().zip(histories()))
            .filter(|(proposal, history)| proposal.length == 0 && history.is_due_a_probe());
        for (proposal, _) in due.take(spare_rows - drafts.len()) {
            if let Some(blocks) = proposal.offers.iter().position(|it| it.tokens.is_none()) {
                proposal.offers.swap(0, blocks);
                proposal.length = 1;
            }
        }
        plan.expects_drafts = plan.load().drafts > 0;
    }

    /// How many of the first `drafts` give the most tokens for their time, and that as a multiple of a
    /// plain step's. Each has its chance, whether it runs the blocks, and its turn.
    fn best_start(&self, sequences: usize, drafts: &[(f32, bool, usize)]) -> (usize, f32) {
        let (mut best, mut tokens, mut runs_blocks) = ((0, 1.0), 1.0, false);
        for (count, &(chance, is_of_blocks, _)) in (1..).zip(drafts) {
            tokens += chance / sequences as f32;
            runs_blocks |= is_of_blocks;
            let load = Load {
                sequences,
                drafts: count,
                runs_blocks,
            };
            let gain = tokens / self.costs.of(load);
            if gain > best.1 {
                best = (count, gain);
            }
        }
        best
    }

    /// Whether the blocks should draft for these turns with their short heads. Text in a script whose
    /// tokens come late in the vocabulary needs the whole ones.
    pub fn suits_short_heads<'a>(&self, texts: impl Iterator<Item = &'a [u32]>) -> bool {
        let recent = texts.flat_map(|it| it.iter().rev().take(RECENT_TOKENS));
        self.short_vocabulary.is_some_and(|short| {
            let (all, rare) = recent.fold((0, 0), |(all, rare), &token| {
                (all + 1, rare + usize::from(token as usize >= short))
            });
            rare * RARE_SHARE <= all
        })
    }

    /// Whether a plain step must be timed before a round of so many sequences can be.
    pub fn lacks_plain(&self, sequences: usize) -> bool {
        self.costs.lacks_plain(sequences)
    }

    pub fn sequences_have_changed(&mut self) {
        self.costs.forget_plain();
    }

    /// Learns from a step that followed `plan`. For each turn it has the drafts that were verified, and the
    /// tokens that were drawn.
    pub fn learn<'a>(
        &mut self,
        plan: &Plan,
        turns: &mut [Turn],
        outcomes: impl Iterator<Item = (&'a [u32], &'a [u32])>,
        time: Option<Duration>,
    ) {
        let (load, mut tokens) = (plan.load(), 0);
        self.costs.record(load, time);
        let has_filled = turns.iter().any(|it| it.sequence.has_blocks());
        let histories = turns.iter_mut().flat_map(|it| &mut it.sequence.history);
        let mut histories = Vec::from_iter(histories);
        for ((proposal, history), (draft, drawn)) in
            plan.proposals.iter().zip(&mut histories).zip(outcomes)
        {
            let of_blocks = proposal.tokens().map_or(draft, |_| &[]);
            for offer in &proposal.offers {
                let guesses = offer.tokens.as_deref().unwrap_or(of_blocks);
                history.acceptance.record(&offer.kinds, guesses, drawn);
                self.recent.record(&offer.kinds, guesses, drawn);
            }
            history.idle = if of_blocks.is_empty() {
                history.idle + 1
            } else {
                0
            };
            tokens += drawn.len().max(1);
        }
        if let Some(credit) = &mut self.credit {
            *credit += ALLOWANCE.min((STAKE - *credit).max(0.0));
            if has_filled {
                let saved = tokens as f32 / load.sequences as f32 - self.costs.of(load);
                *credit = MOST_CREDIT.min(*credit + saved - FILL_COST);
            }
        }
        let debt = self.credit.map_or(0.0, |it| -it);
        for history in histories {
            let is_poor = history.acceptance.rate(Kind::Block) < POOR_RATE;
            history.has_blocks &= debt <= if is_poor { 0.0 } else { MOST_DEBT };
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn drafts_are_as_long_as_their_chances_and_their_costs_warrant() {
        let length = |rate: f32, row_cost: f32| {
            let mut speculation = Speculation::new(Draft::Ngram, None);
            for drafts in (0..=7).flat_map(|it| [it; 3]) {
                let load = Load {
                    sequences: 1,
                    drafts,
                    runs_blocks: false,
                };
                let time = Duration::from_secs_f32(1.0 + row_cost * drafts as f32);
                speculation.costs.record(load, Some(time));
            }
            let drafts = Vec::from_iter((1..=7).map(|it| (rate.powi(it), false, 0)));
            speculation.best_start(1, &drafts).0
        };
        let lengths = [(0.95, 0.1), (0.7, 0.1), (0.7, 0.5), (0.7, 0.9), (0.05, 0.1)];
        assert_eq!(
            lengths.map(|(rate, cost)| length(rate, cost)),
            [7, 4, 1, 0, 0]
        );
    }
}
