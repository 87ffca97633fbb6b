//! The prefix cache: whole prefilled pages of earlier prompts, in the pages that no request needs.
//!
//! Any start of a dense model's entry can be reused. A model with slots can only go on from the end
//! of an entry, where its state was captured.

use std::collections::HashMap;

use super::{Capture, Engine, Sequence};
use crate::backend::PAGE;
use crate::error::Result;

/// Each request compares its prompt with every entry.
const MOST_ENTRIES: usize = 512;
/// A message this long is likely to be a document and a question, which may change by itself.
const LONG_MESSAGE: usize = 1024;
const QUESTION: usize = 256;

struct Entry {
    /// Holds no slot.
    prefix: Sequence,
    capture: Option<Capture>,
    last_use: u64,
}

impl Entry {
    /// The tokens of its whole pages that `prompt` starts with, short of that one's last token.
    fn shared_length(&self, prompt: &[u32]) -> usize {
        let usable = match prompt.split_last() {
            Some((_, start)) if self.prefix.suits(prompt.len()) => start,
            _ => &[],
        };
        let pages = (self.prefix.tokens.chunks_exact(PAGE)).zip(usable.chunks_exact(PAGE));
        PAGE * pages.take_while(|(a, b)| a == b).count()
    }
}

#[derive(Default)]
pub(super) struct Prefixes {
    entries: Vec<Entry>,
    /// How many entries hold each page.
    holders: HashMap<u32, usize>,
    clock: u64,
}

/// How a prompt starts.
pub(super) struct Start {
    pub sequence: Sequence,
    /// The lengths, rising and beyond the sequence's, at which [`Prefixes::keep`] should capture it.
    pub marks: Vec<usize>,
}

impl Prefixes {
    pub fn pages(&self) -> usize {
        self.holders.len()
    }

    pub fn captures(&self) -> usize {
        self.entries.iter().flat_map(|it| &it.capture).count()
    }

    /// The cached pages that [`Self::start`] would give `prompt`.
    pub fn pages_for(&self, prompt: &[u32]) -> &[u32] {
        let usable = self.entries.iter().map(|entry| {
            let length = match &entry.capture {
                Some(capture) if !capture.serves(prompt) => 0,
                _ => entry.shared_length(prompt),
            };
            &entry.prefix.pages.pages()[..length / PAGE]
        });
        usable.max_by_key(|pages| pages.len()).unwrap_or(&[])
    }

    /// A sequence with as much of `prompt` as is cached. `ends` are the tokens that end a message.
    pub fn start(&mut self, engine: &mut Engine, prompt: &[u32], ends: &[u32]) -> Result<Start> {
        self.clock += 1;
        let entries = self.entries.iter_mut();
        let mut found = Vec::from_iter(entries.map(|it| (it.shared_length(prompt), it)));
        found.sort_by_key(|&(length, _)| length);
        let branch = found.last().map_or(0, |&(length, _)| length);
        let mut marks = match engine.needs_captures() {
            true => marks(prompt, ends, branch),
            false => Vec::new(),
        };
        found.retain(|(length, entry)| match &entry.capture {
            Some(capture) => capture.serves(prompt),
            None => *length > 0,
        });
        for (_, entry) in found
            .iter_mut()
            .filter(|(length, _)| marks.contains(length))
        {
            entry.last_use = self.clock;
        }
        let sequence = match found.pop() {
            None => engine.sequence_for(prompt.len()),
            Some((_, entry)) => {
                entry.last_use = self.clock;
                match &entry.capture {
                    Some(capture) => engine.restore(capture)?,
                    None => entry.prefix.prefix_for(prompt),
                }
            }
        };
        marks.retain(|&mark| mark > sequence.prefilled);
        Ok(Start { sequence, marks })
    }

    /// Keeps the whole pages of `sequence`, which has only been prefilled. If that takes a capture,
    /// it must have no others.
    pub fn keep(&mut self, engine: &mut Engine, sequence: &Sequence) -> Result<()> {
        let (captures, length) = (engine.needs_captures(), sequence.prefilled / PAGE * PAGE);
        let tokens = &sequence.tokens[..length];
        let is_alike = |entry: &Entry| entry.prefix.is_long() == sequence.is_long();
        let covers = |entry: &Entry| match captures {
            true => is_alike(entry) && entry.prefix.tokens == tokens,
            false => is_alike(entry) && entry.prefix.tokens.starts_with(tokens),
        };
        if length == 0 || self.entries.iter().any(covers) {
            return Ok(());
        }
        let outgrown = |entry: &Entry| {
            !captures && is_alike(entry) && tokens.starts_with(&entry.prefix.tokens)
        };
        while let Some(index) = self.entries.iter().position(outgrown) {
            self.remove(index);
        }
        while self.entries.len() == MOST_ENTRIES || !engine.can_capture() {
            if !self.evict() {
                return Ok(());
            }
        }
        let capture = captures.then(|| engine.capture(sequence)).transpose()?;
        let prefix = sequence.start_in(sequence.pages.share(length / PAGE), length);
        for &page in prefix.pages.pages() {
            *self.holders.entry(page).or_default() += 1;
        }
        self.clock += 1;
        self.entries.push(Entry {
            prefix,
            capture,
            last_use: self.clock,
        });
        Ok(())
    }

    /// Drops the entries that `prompt` starts with.
    pub fn forget(&mut self, prompt: &[u32]) {
        let is_start = |entry: &Entry| prompt.starts_with(&entry.prefix.tokens);
        while let Some(index) = self.entries.iter().position(is_start) {
            self.remove(index);
        }
    }

    /// Gives up pages until `count` are free, or no more can be. They come from the ends of the
    /// entries that were used longest ago. A capture is of no use without its end, and goes whole.
    pub fn free(&mut self, engine: &Engine, count: usize) {
        let is_short = || engine.free_pages() < count;
        if engine.needs_captures() || !is_short() {
            while is_short() && self.evict() {}
            return;
        }
        self.entries.sort_by_key(|entry| entry.last_use);
        for Entry { prefix, .. } in &mut self.entries {
            // A job that holds a page holds those before it too.
            while is_short()
                && let Some(&page) = prefix.pages.pages().last()
                && prefix.pages.holders(page) == self.holders[&page]
            {
                release(&mut self.holders, page);
                prefix.prefilled -= PAGE;
                prefix.tokens.truncate(prefix.prefilled);
                prefix.pages.truncate(prefix.prefilled / PAGE);
            }
        }
        self.entries.retain(|entry| entry.prefix.prefilled > 0);
    }

    /// Drops captures until a sequence can have a slot.
    pub fn free_slot(&mut self, engine: &Engine) {
        while !engine.has_free_slot() && self.evict() {}
    }

    /// Drops the entry that was used longest ago. Of captures, it drops from the older half the one
    /// that saves the fewest tokens for its age: so the first of a long chat outlasts many small
    /// requests, and the many of an agent's loop thin out.
    fn evict(&mut self) -> bool {
        self.entries.sort_by_key(|entry| entry.last_use);
        let worth = |entry: &Entry| {
            let own = entry.prefix.pages.pages();
            let others = self.entries.iter().map(|other| other.prefix.pages.pages());
            let earlier =
                others.filter(|it| it.len() < own.len() && own[..it.len()].last() == it.last());
            let saved = own.len() - earlier.map(<[u32]>::len).max().unwrap_or(0);
            saved as f64 / (1 + self.clock - entry.last_use) as f64
        };
        let older = self.entries[..self.entries.len().div_ceil(2)].iter();
        let captured = older.take_while(|entry| entry.capture.is_some());
        let least = (captured.map(worth).enumerate()).min_by(|a, b| a.1.total_cmp(&b.1));
        let any = !self.entries.is_empty();
        if any {
            self.remove(least.map_or(0, |(index, _)| index));
        }
        any
    }

    fn remove(&mut self, index: usize) {
        for &page in self.entries.remove(index).prefix.pages.pages() {
            release(&mut self.holders, page);
        }
    }
}

fn release(holders: &mut HashMap<u32, usize>, page: u32) {
    if let Some(count @ 2..) = holders.remove(&page) {
        holders.insert(page, count - 1);
    }
}

/// Where later prompts are likely to part from this one: at the end of its last message, for the
/// next turn or another try; at that message's start, for an edit; and at `branch`, where it has
/// itself parted from an earlier one, as after a system message that they share.
fn marks(prompt: &[u32], ends: &[u32], branch: usize) -> Vec<usize> {
    let last = prompt.len() - 1;
    let end_before = |limit: usize| prompt[..limit].iter().rposition(|it| ends.contains(it));
    // What follows the last message opens the reply, and templates write that otherwise in history.
    let end = (end_before(last).filter(|end| last - end < PAGE)).unwrap_or(last);
    let start = end_before(end).unwrap_or(0);
    let question = (end - start > LONG_MESSAGE).then(|| end - QUESTION);
    let marks = [branch, start, end].into_iter().chain(question);
    let mut marks: Vec<_> = marks.map(|mark| mark / PAGE * PAGE).collect();
    marks.sort_unstable();
    marks.dedup();
    marks
}
