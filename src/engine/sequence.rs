//! A sequence: the tokens whose keys and values are in the cache, and the pages that hold them.

use std::rc::Rc;

use super::acceptance::DraftHistory;
use super::pages::PageList;
use crate::backend::{PAGE, Row};

pub struct Sequence {
    pub(super) tokens: Vec<u32>,
    /// The first `prefilled` tokens went through prefill, and the rest through decode.
    pub(super) prefilled: usize,
    pub(super) pages: PageList,
    /// Taken with the first token, if the back end needs slots.
    pub(super) slot: Option<Rc<u32>>,
    /// Where the logits after the last token are, if they were computed.
    pub(super) output: Option<OutputRow>,
    /// How many of the last tokens can still be taken back.
    pub(super) drafts: usize,
    /// Of its drafts, from its first step on.
    pub(super) history: Option<DraftHistory>,
    /// A text of more tokens takes RoPE's long frequencies at every position, so it shares no keys
    /// with a shorter one.
    long_after: usize,
    is_long: bool,
}

#[derive(Clone, Copy)]
pub(super) struct OutputRow {
    /// Counts the engine's runs.
    pub run: u64,
    pub row: usize,
}

impl Sequence {
    /// For a text of `length` tokens.
    pub(super) fn new(pages: PageList, long_after: usize, length: usize) -> Self {
        Self {
            tokens: Vec::new(),
            prefilled: 0,
            pages,
            slot: None,
            output: None,
            drafts: 0,
            history: None,
            long_after,
            is_long: length > long_after,
        }
    }

    /// One with the first `length` tokens of this one, in `pages`, and with no slot.
    pub(super) fn start_in(&self, pages: PageList, length: usize) -> Self {
        Self {
            tokens: self.tokens[..length].to_vec(),
            prefilled: self.prefilled.min(length),
            is_long: self.is_long,
            ..Self::new(pages, self.long_after, 0)
        }
    }

    /// Leaves it only its slot, for a text of `length` tokens.
    pub(super) fn start_again(&mut self, length: usize) {
        *self = Self {
            slot: self.slot.take(),
            ..Self::new(self.pages.share(0), self.long_after, length)
        };
    }

    /// Whether its keys are those that a text of `length` tokens would have.
    pub(super) fn suits(&self, length: usize) -> bool {
        self.is_long == (length > self.long_after)
    }

    /// How many more tokens it can take, before it has to be read again as a long one.
    pub(super) fn growth_left(&self) -> usize {
        match self.is_long {
            true => usize::MAX,
            false => self.long_after.saturating_sub(self.tokens.len()),
        }
    }

    /// Whether the draft blocks' caches hold all its positions.
    pub fn has_blocks(&self) -> bool {
        self.history.is_none_or(|it| it.has_blocks)
    }

    pub(super) fn is_long(&self) -> bool {
        self.is_long
    }

    /// A sequence that shares as much of this one's cache as `prompt` can use.
    ///
    /// That is whole pages of prefilled rows: decoded rows round differently, and reusing them
    /// would make an answer depend on what was cached. The prompt's last token is always left to
    /// run, since its logits are wanted. A sequence with a slot shares nothing: the slot holds only
    /// its latest state, and an earlier one takes a [`Capture`](super::Capture).
    pub fn prefix_for(&self, prompt: &[u32]) -> Self {
        let candidates = self.tokens[..self.prefilled].iter().zip(prompt);
        let common = candidates.take_while(|(old, new)| old == new).count();
        if self.slot.is_some() || !self.suits(prompt.len()) {
            return Self::new(self.pages.share(0), self.long_after, prompt.len());
        }
        let pages = common.min(prompt.len().saturating_sub(1)) / PAGE;
        self.start_in(self.pages.share(pages), pages * PAGE)
    }

    /// Keeps what `prompt` can use. A slot serves on if `prompt` continues all that it has seen.
    pub(super) fn rewind_for(&mut self, prompt: &[u32]) {
        if !(self.slot.is_some() && self.continues_as(prompt)) {
            *self = self.prefix_for(prompt);
        }
    }

    /// Whether it is whole pages of prefilled rows, and `prompt` adds to them.
    pub(super) fn continues_as(&self, prompt: &[u32]) -> bool {
        let length = self.tokens.len();
        (self.prefilled == length && length.is_multiple_of(PAGE))
            && (prompt.len() > length && prompt.starts_with(&self.tokens))
            && self.suits(prompt.len())
    }

    pub(super) fn last_row(&self) -> Option<Row<'_>> {
        let &token = self.tokens.last()?;
        Some(self.row(token, self.tokens.len() - 1))
    }

    /// The rows that would append `tokens`.
    pub(super) fn rows<'a>(&'a self, tokens: &'a [u32]) -> impl Iterator<Item = Row<'a>> {
        let positions = self.tokens.len()..;
        (tokens.iter().zip(positions)).map(|(&token, position)| self.row(token, position))
    }

    pub(super) fn row(&self, token: u32, position: usize) -> Row<'_> {
        Row {
            token,
            position,
            pages: self.pages.pages(),
            slot: self.slot.as_deref().copied().unwrap_or(0),
            is_long: self.is_long,
        }
    }
}
