//! Prompt lookup, and how long a draft is worth verifying.

use std::ops::AddAssign;

use crate::backend::MOST_DRAFTS;

/// A single token recurs by chance too often to say what follows it.
const SHORTEST_MATCH: usize = 2;
/// A match of this length ends the search.
const LONGEST_MATCH: usize = 8;

/// A draft token is verified if it is at least this likely to be kept. That is about what one more
/// row costs, as a share of a step, where it brings experts of its own.
const LEAST_CHANCE: f32 = 0.3;
/// Enough for a whole draft, and given up after four misses.
const FIRST_RATE: f32 = 0.7;
/// The weight of the latest token in the rate.
const PACE: f32 = 0.2;
/// Guesses that cost a pass of their own and keep failing are tried at every this many positions.
const PROBE_INTERVAL: usize = 32;

/// Up to `count` tokens to follow `held` and `next`: those after the latest of the longest earlier
/// matches of their end.
pub fn look_up(held: &[u32], next: u32, count: usize) -> Vec<u32> {
    let (mut longest, mut found) = (SHORTEST_MATCH - 1, None);
    let mut end = held.len();
    while let Some(at) = held[..end].iter().rposition(|&token| token == next) {
        let pairs = held[..at].iter().rev().zip(held.iter().rev());
        let length = 1 + (pairs.take(LONGEST_MATCH - 1).take_while(|(a, b)| a == b)).count();
        if length > longest {
            (longest, found) = (length, Some(at));
        }
        end = if length == LONGEST_MATCH { 0 } else { at };
    }
    // A match near the end is a short period, which goes on repeating.
    let period = found.map(|at| held[at + 1..].iter().copied().chain([next]));
    period.map_or_else(Vec::new, |period| period.cycle().take(count).collect())
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct DraftStatistics {
    /// Draft tokens that a step verified.
    pub verified: usize,
    pub accepted: usize,
}

impl AddAssign for DraftStatistics {
    fn add_assign(&mut self, other: Self) {
        self.verified += other.verified;
        self.accepted += other.accepted;
    }
}

/// How often a sequence's recent guesses were right.
#[derive(Clone, Copy)]
pub(super) struct Acceptance {
    rate: f32,
}

impl Default for Acceptance {
    fn default() -> Self {
        Self { rate: FIRST_RATE }
    }
}

impl Acceptance {
    /// The length of the next draft, which may be 0.
    pub fn length(self) -> usize {
        let worthwhile = |&length: &usize| self.rate.powi(length as i32) >= LEAST_CHANCE;
        (1..=MOST_DRAFTS).take_while(worthwhile).count()
    }

    /// Whether a guess that is not free is worth making, only to see if it is right.
    pub fn probes(self, position: usize) -> bool {
        self.rate >= PACE || position.is_multiple_of(PROBE_INTERVAL)
    }

    /// A guess need not have been verified to count: a step also draws the token after its last.
    pub fn record(&mut self, guesses: &[u32], drawn: &[u32]) {
        for (guess, token) in guesses.iter().zip(drawn) {
            self.rate += PACE * (f32::from(u8::from(guess == token)) - self.rate);
        }
    }
}
