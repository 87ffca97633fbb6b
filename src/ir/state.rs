//! What an operation keeps for each sequence. Back ends size, copy, roll back and digest it from
//! this declaration alone.

use std::ops::Range;

use serde::Serialize;

use crate::state_digest::StatePart;

/// Positions in a page of the KV cache. A page number stands for that page in every layer.
pub const PAGE: usize = 64;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum State {
    /// Keys and values of every position, in pages that sequences can share.
    Paged(Heads),
    /// Keys and values of the last `window` positions, in a ring of pages for each slot.
    Ring { heads: Heads, window: usize },
    /// A fixed size for each slot, which every row writes over.
    Recurrent(Recurrent),
}

/// Each position has `count` keys and as many values, of `size` numbers each. On a device, a page
/// is `[head][key, value][position]`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Heads {
    pub count: usize,
    pub size: usize,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Recurrent {
    /// The bytes of a slot on the CPU, as parts in the digest's order. All start as 0.
    pub on_cpu: Vec<(StatePart, Range<usize>)>,
    /// The same for kernels.
    pub on_device: Vec<(StatePart, Range<usize>)>,
    /// Where kernels hold back a sequence's drafts, until its next step says how many were kept.
    /// With 0, a draft needs no undoing.
    pub stash_bytes: usize,
    /// All operations that declare this very state use one copy of it.
    pub shared: bool,
}

/// How the KV cache holds one head of a key or a value.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize)]
pub enum KvType {
    #[default]
    F16,
    /// A byte for each value, then an `f32` scale, padded so that heads can be read in eights.
    Q8,
}

impl Heads {
    /// Of one key or value.
    pub fn head_bytes(self, kv: KvType) -> usize {
        match kv {
            KvType::F16 => 2 * self.size,
            KvType::Q8 => self.size + 8,
        }
    }

    /// The same, less its padding.
    pub fn used_bytes(self, kv: KvType) -> usize {
        match kv {
            KvType::F16 => 2 * self.size,
            KvType::Q8 => self.size + size_of::<f32>(),
        }
    }

    pub fn position_bytes(self, kv: KvType) -> usize {
        2 * self.count * self.head_bytes(kv)
    }

    pub fn page_bytes(self, kv: KvType) -> usize {
        PAGE * self.position_bytes(kv)
    }
}

impl Recurrent {
    pub fn cpu_bytes(&self) -> usize {
        end_of(&self.on_cpu)
    }

    pub fn device_bytes(&self) -> usize {
        end_of(&self.on_device)
    }
}

fn end_of(parts: &[(StatePart, Range<usize>)]) -> usize {
    parts.iter().map(|(_, bytes)| bytes.end).max().unwrap_or(0)
}

impl State {
    /// `None` unless it holds keys and values.
    pub fn heads(&self) -> Option<Heads> {
        match *self {
            Self::Paged(heads) | Self::Ring { heads, .. } => Some(heads),
            Self::Recurrent(_) => None,
        }
    }

    pub fn recurrent(&self) -> Option<&Recurrent> {
        match self {
            Self::Recurrent(recurrent) => Some(recurrent),
            Self::Paged(_) | Self::Ring { .. } => None,
        }
    }

    /// Whether it belongs to a sequence's slot, and so cannot be shared, only copied.
    pub fn is_by_slot(&self) -> bool {
        !matches!(self, Self::Paged(_))
    }

    /// The pages of a slot's ring, in which `batch` rows never overwrite what their first sees.
    pub fn ring_pages(&self, context: usize, batch: usize) -> Option<usize> {
        let Self::Ring { window, .. } = self else {
            return None;
        };
        Some(context.min(window + batch - 1).div_ceil(PAGE))
    }

    /// The positions whose keys a row at `position` sees.
    pub fn visible(&self, position: usize) -> Range<usize> {
        let end = position + 1;
        match self {
            Self::Paged(_) => 0..end,
            Self::Ring { window, .. } => end.saturating_sub(*window)..end,
            Self::Recurrent(_) => end..end,
        }
    }

    /// The same by page: each one's index in the sequence, and the positions within it.
    pub fn live_pages(&self, position: usize) -> impl Iterator<Item = (usize, Range<usize>)> {
        let Range { start, end } = self.visible(position);
        (start / PAGE..end.div_ceil(PAGE)).map(move |index| {
            let first = index * PAGE;
            (index, start.saturating_sub(first)..PAGE.min(end - first))
        })
    }
}
