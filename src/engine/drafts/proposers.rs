//! Where drafts come from.

use crate::engine::Turn;
use crate::engine::acceptance::Kind;

/// A single token recurs by chance too often to say what follows it.
const SHORTEST_MATCH: usize = 2;
/// A match of this length ends the search.
const LONGEST_MATCH: usize = 8;

pub trait Proposer {
    /// A draft of 1 to `most` tokens to follow the turn's. This runs nothing on the device, so an offer
    /// that is turned down costs no step its place in the queue.
    fn offer(&self, turn: &Turn, most: usize) -> Option<Offer>;
}

pub struct Offer {
    /// `None` if the graph's draft blocks draw them, in the round that verifies them.
    pub tokens: Option<Vec<u32>>,
    /// One for each token.
    pub kinds: Vec<Kind>,
}

/// Prompt lookup: the tokens after the latest of the longest earlier matches of the text's end.
pub struct Ngrams;

impl Proposer for Ngrams {
    fn offer(&self, turn: &Turn, most: usize) -> Option<Offer> {
        let (held, next) = (&turn.sequence.tokens, turn.token);
        let (at, length) = longest_match(held, next)?;
        // A match near the end is a short period, which goes on repeating.
        let period = held[at + 1..].iter().copied().chain([next]).cycle();
        let tokens = period.take_while(|it| !turn.stop_tokens.contains(it));
        let tokens = Vec::from_iter(tokens.take(most));
        let kind = |length| match length {
            ..4 => Kind::ShortMatch,
            4..LONGEST_MATCH => Kind::Match,
            _ => Kind::LongMatch,
        };
        (!tokens.is_empty()).then(|| Offer {
            kinds: (length..length + tokens.len()).map(kind).collect(),
            tokens: Some(tokens),
        })
    }
}

/// Where it ends in `held`, and its length.
fn longest_match(held: &[u32], next: u32) -> Option<(usize, usize)> {
    let (mut longest, mut found) = (SHORTEST_MATCH - 1, None);
    let mut end = held.len();
    while let Some(at) = held[..end].iter().rposition(|&token| token == next) {
        let pairs = held[..at].iter().rev().zip(held.iter().rev());
        let length = 1 + (pairs.take(LONGEST_MATCH - 1).take_while(|(a, b)| a == b)).count();
        if length > longest {
            (longest, found) = (length, Some((at, length)));
        }
        end = if length == LONGEST_MATCH { 0 } else { at };
    }
    found
}

/// The graph's draft blocks: MTP blocks from either file, or a small model.
pub struct Blocks {
    pub most_steps: usize,
}

impl Proposer for Blocks {
    fn offer(&self, turn: &Turn, most: usize) -> Option<Offer> {
        turn.sequence.has_blocks().then(|| Offer {
            tokens: None,
            kinds: vec![Kind::Block; most.min(self.most_steps)],
        })
    }
}
