//! What an operation keeps for each sequence. Back ends size, copy, roll back and digest it from
//! this declaration alone.

use std::ops::Range;

use serde::Serialize;

use super::Row;
use super::batch::PAGE;
use crate::state_digest::StatePart;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum State {
    /// Keys and values of every position, in pages that sequences can share.
    Paged(Heads),
    /// Keys and values of the last `window` positions, in a ring of pages for each slot.
    Ring { heads: Heads, window: usize },
    /// A fixed size for each slot, which every row writes over.
    Recurrent(Recurrent),
}

/// Each position has `count` keys of `size` numbers. On a device, a page is
/// `[head][key, value][position]`, or `[head][position]` if values are not stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Heads {
    pub count: usize,
    pub size: usize,
    pub values: Values,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Values {
    /// Each key has one of its own size.
    Stored,
    /// A value is the last so many numbers of its key.
    InKey(usize),
    /// The keys only choose among positions. They are few, and always `f16`.
    None,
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

/// How much state a back end holds.
#[derive(Clone, Copy, Debug)]
pub struct Room {
    pub kv: KvType,
    /// Positions of one sequence.
    pub context: usize,
    pub sequences: usize,
    pub pages: usize,
    /// For sequences and captures.
    pub slots: usize,
    /// So many of the first slots may have drafts.
    pub stashes: usize,
    /// The most rows that go through a ring at once. They never overwrite what their first sees.
    pub ring_rows: usize,
}

impl Heads {
    /// The heads that a device stores for each key: itself, and perhaps its value.
    pub fn sides(self) -> usize {
        1 + usize::from(self.values == Values::Stored)
    }

    pub fn value_size(self) -> usize {
        match self.values {
            Values::Stored => self.size,
            Values::InKey(size) => size,
            Values::None => 0,
        }
    }

    /// How they are held where `kv` is asked for.
    pub fn stored_as(self, kv: KvType) -> KvType {
        match self.values {
            Values::None => KvType::F16,
            Values::Stored | Values::InKey(_) => kv,
        }
    }

    /// Of one key or value.
    pub fn head_bytes(self, kv: KvType) -> usize {
        match self.stored_as(kv) {
            KvType::F16 => 2 * self.size,
            KvType::Q8 => self.size + 8,
        }
    }

    /// The same, less its padding.
    pub fn used_bytes(self, kv: KvType) -> usize {
        match self.stored_as(kv) {
            KvType::F16 => 2 * self.size,
            KvType::Q8 => self.size + size_of::<f32>(),
        }
    }

    pub fn position_bytes(self, kv: KvType) -> usize {
        self.sides() * self.count * self.head_bytes(kv)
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

    /// The pages of each slot's ring.
    pub fn ring_pages(&self, room: &Room) -> Option<usize> {
        let Self::Ring { window, .. } = self else {
            return None;
        };
        Some(room.context.min(window + room.ring_rows - 1).div_ceil(PAGE))
    }

    /// What a device holds of it for one slot or, if it is not by slot, for one page.
    pub fn share_bytes(&self, room: &Room) -> usize {
        match self {
            Self::Paged(heads) | Self::Ring { heads, .. } => {
                self.ring_pages(room).unwrap_or(1) * heads.page_bytes(room.kv)
            }
            Self::Recurrent(recurrent) => recurrent.device_bytes(),
        }
    }

    fn shares_bytes(&self, room: &Room) -> usize {
        let shares = if self.is_by_slot() {
            room.slots
        } else {
            room.pages
        };
        shares.saturating_mul(self.share_bytes(room))
    }

    fn stashes_bytes(&self, room: &Room) -> usize {
        (self.recurrent()).map_or(0, |it| room.stashes * it.stash_bytes)
    }

    /// On a device, the stashes follow the shares, if there are any.
    pub fn stash_offset(&self, room: &Room) -> Option<usize> {
        (self.stashes_bytes(room) > 0).then(|| self.shares_bytes(room))
    }

    pub fn device_bytes(&self, room: &Room) -> usize {
        (self.shares_bytes(room)).saturating_add(self.stashes_bytes(room))
    }

    /// The CPU keeps values apart from their keys, and undoes drafts from a copy of the state before them.
    pub fn cpu_bytes(&self, room: &Room) -> usize {
        match self {
            Self::Paged(heads) | Self::Ring { heads, .. } => {
                let stored = heads.sides() * heads.size;
                (self.device_bytes(room) / stored).saturating_mul(heads.size + heads.value_size())
            }
            Self::Recurrent(it) => {
                (room.slots + room.stashes * usize::from(it.stash_bytes > 0)) * it.cpu_bytes()
            }
        }
    }

    /// Which of its pages holds the one that has this `index` in the sequence of `row`.
    pub fn page_of(&self, room: &Room, row: &Row, index: usize) -> usize {
        match self.ring_pages(room) {
            Some(ring) => row.slot as usize * ring + index % ring,
            None => row.pages[index] as usize,
        }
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
