//! Captures: copies of a sequence, made on the device, to which it or another can return.

use std::rc::Rc;

use super::{Engine, Sequence};
use crate::backend::PAGE;
use crate::error::{Error, Result};
use crate::state_digest::StateDigest;

/// A sequence as it was. It holds its KV pages, and one of [`Capacity::captures`] if the model
/// [needs them](Engine::needs_captures), until it is dropped.
///
/// [`Capacity::captures`]: crate::backend::Capacity::captures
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

    /// Whether there is room for one more capture.
    pub fn can_capture(&self) -> bool {
        !self.needs_captures() || free_slot(&self.slots[self.capacity.sequences..]).is_some()
    }

    /// Captures `sequence` at any length. Full pages are shared, and the rest is copied. No
    /// token of `sequence` may be taken back afterwards.
    pub fn capture(&mut self, sequence: &Sequence) -> Result<Capture> {
        let slot = sequence.slot.as_ref().map(|_| {
            free_slot(&self.slots[self.capacity.sequences..]).ok_or_else(|| {
                let count = self.capacity.captures;
                Error::Device(format!("all {count} captures are in use; drop one first"))
            })
        });
        self.copy(sequence, slot.transpose()?).map(Capture)
    }

    /// A new sequence that is to the bit what was captured. It counts among the engine's
    /// sequences, so drop the one that it replaces first.
    pub fn restore(&mut self, Capture(captured): &Capture) -> Result<Sequence> {
        let slot = captured.slot.as_ref().map(|_| self.sequence_slot());
        self.copy(captured, slot.transpose()?)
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

    pub(super) fn sequence_slot(&self) -> Result<Rc<u32>> {
        let count = self.capacity.sequences;
        free_slot(&self.slots[..count]).ok_or_else(|| {
            Error::Device(format!(
                "all {count} sequences are in use; run fewer at once"
            ))
        })
    }

    fn copy(&mut self, source: &Sequence, slot: Option<Rc<u32>>) -> Result<Sequence> {
        let (length, full) = (source.tokens.len(), source.tokens.len() / PAGE);
        let mut pages = source.pages.share(full);
        pages.grow_to(length)?;
        if let Some(&to) = pages.pages().get(full) {
            self.backend.copy_page(source.pages.pages()[full], to)?;
        }
        if let Some((from, to)) = source.slot.as_deref().zip(slot.as_deref()) {
            self.backend.copy_slot(*from, *to)?;
        }
        Ok(Sequence {
            tokens: source.tokens.clone(),
            prefilled: source.prefilled,
            slot,
            ..Sequence::empty(pages)
        })
    }
}

/// A slot is free while nothing holds a clone of it.
fn free_slot(slots: &[Rc<u32>]) -> Option<Rc<u32>> {
    let free = slots.iter().find(|slot| Rc::strong_count(slot) == 1);
    free.cloned()
}
