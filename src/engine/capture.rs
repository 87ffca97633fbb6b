//! Captures: copies of a sequence, made on the device, to which it or another can return.

use std::rc::Rc;

use super::{Engine, Sequence};
use crate::backend::PAGE;
use crate::error::{Error, Result};
use crate::state_digest::StateDigest;

/// A sequence as it was. It holds its KV pages, and a slot if the model
/// [needs captures](Engine::needs_captures), until it is dropped.
pub struct Capture(Sequence);

impl Capture {
    /// Whether a prefill of `prompt` would go on from here. That takes a capture of whole
    /// prefilled pages, and a prompt that starts with them and is longer.
    pub fn serves(&self, prompt: &[u32]) -> bool {
        self.0.continues_as(prompt)
    }
}

impl Engine {
    /// Whether a prefix can be reused only through a capture, and not by [`Sequence::prefix_for`].
    pub fn needs_captures(&self) -> bool {
        self.backend.needs_slots()
    }

    /// Whether there is a slot for one more sequence, or none is needed.
    pub fn has_free_slot(&self) -> bool {
        !self.needs_captures() || self.free_slot(0).is_some()
    }

    /// The same for a capture.
    pub(super) fn can_capture(&self) -> bool {
        !self.needs_captures() || self.free_slot(self.first_for_captures()).is_some()
    }

    /// Where only the first slots can hold drafts, they are left to sequences.
    fn first_for_captures(&self) -> usize {
        match self.room.stashes < self.slots.len() {
            true => self.room.stashes,
            false => 0,
        }
    }

    /// Captures `sequence` at any length. Full pages are shared, and the rest is copied. No
    /// token of `sequence` may be taken back afterwards.
    pub fn capture(&mut self, sequence: &Sequence) -> Result<Capture> {
        self.copy(sequence, self.first_for_captures()).map(Capture)
    }

    /// A new sequence that is to the bit what was captured. It takes a slot of its own, so drop
    /// the one that it replaces first.
    pub fn restore(&mut self, Capture(captured): &Capture) -> Result<Sequence> {
        self.copy(captured, 0)
    }

    /// The SHA-256 of all that `sequence` stores. Its logits and its last hidden row are part of
    /// that only until the engine runs again. Digests compare within one back end and KV type.
    pub fn digest(&mut self, sequence: &Sequence) -> Result<String> {
        let mut digest = StateDigest::new(sequence.tokens.len());
        if let Some(last) = sequence.last_row() {
            let output = sequence.output.filter(|it| it.run == self.runs);
            (self.backend).digest(&last, output.map(|it| it.row), &mut digest)?;
        }
        Ok(digest.finish())
    }

    /// The lowest from `first` on. A slot is free while nothing holds a clone of it.
    fn free_slot(&self, first: usize) -> Option<&Rc<u32>> {
        self.slots[first..]
            .iter()
            .find(|slot| Rc::strong_count(slot) == 1)
    }

    pub(super) fn take_slot(&self, first: usize) -> Result<Rc<u32>> {
        self.free_slot(first).cloned().ok_or_else(|| {
            Error::Device(format!(
                "all {} slots for sequences and captures are in use; drop one first",
                self.slots.len()
            ))
        })
    }

    fn copy(&mut self, source: &Sequence, first_slot: usize) -> Result<Sequence> {
        let slot = (source.slot.as_ref().map(|_| self.take_slot(first_slot))).transpose()?;
        let (length, full) = (source.tokens.len(), source.tokens.len() / PAGE);
        let mut pages = source.pages.share(full);
        pages.grow_to(length)?;
        if let Some(&to) = pages.pages().get(full) {
            self.backend.copy_page(source.pages.pages()[full], to)?;
        }
        if let Some((from, to)) = source.slot.as_deref().zip(slot.as_deref()) {
            self.backend.copy_slot(*from, *to)?;
        }
        let mut copy = source.start_in(pages, length);
        copy.slot = slot;
        Ok(copy)
    }
}
