//! How many sequences, positions and drafts a back end holds.

use super::{Draft, KvType, MOST_DRAFTING_ROWS, MOST_DRAFTING_SEQUENCES, PAGE};
use crate::error::Result;
use crate::ir::Room;

/// The most sequences of an engine, and the most rows of a step with drafts.
pub const MOST_SEQUENCES: usize = 256;

/// How much a back end must hold.
#[derive(Clone, Copy, Debug)]
pub struct Capacity {
    /// Positions of one sequence. `None` takes the model's own, lowered to fit free memory.
    pub context: Option<usize>,
    pub sequences: usize,
    pub kv: KvType,
    /// Copies of sequences that are held beside them. Each has a slot and a page.
    pub captures: usize,
    pub draft: Draft,
    /// With `None`, each sequence has room for a whole context. Otherwise they share as many pages
    /// as memory holds, up to this many, and `sequences` too is lowered to fit.
    pub pool: Option<usize>,
    /// Sums are in an order that suits steps of many rows too, at some cost to a step of one.
    pub serves_many: bool,
}

impl Default for Capacity {
    fn default() -> Self {
        Self {
            context: None,
            sequences: 1,
            kv: KvType::default(),
            captures: 0,
            draft: Draft::None,
            pool: None,
            serves_many: false,
        }
    }
}

impl Capacity {
    /// A pool for at most `parallel` requests. With a `context` too, it holds at most their product.
    pub fn of_a_server(parallel: Option<usize>, context: Option<usize>, needs_slots: bool) -> Self {
        // Captures also take the slots of absent requests, and by default there are many.
        let captures = FEWEST_CAPTURES.max(2 * parallel.unwrap_or(0));
        let pages = parallel.zip(context).map(|(n, it)| n * it.div_ceil(PAGE));
        Self {
            context,
            sequences: parallel.unwrap_or(MOST_SEQUENCES),
            captures: captures * usize::from(needs_slots),
            pool: Some(pages.unwrap_or(usize::MAX)),
            serves_many: parallel != Some(1),
            ..Self::default()
        }
    }

    pub fn slots(self) -> usize {
        self.sequences + self.captures
    }

    /// The least state that it takes for sequences of `context` positions, where a ring gets up to
    /// `ring_rows` at once.
    pub fn room(self, context: usize, ring_rows: usize) -> Room {
        let contexts = if self.pool.is_some() {
            1
        } else {
            self.sequences
        };
        let partial = if self.pool.is_some() {
            0
        } else {
            self.captures
        };
        Room {
            kv: self.kv,
            context,
            sequences: self.sequences,
            pages: (contexts.saturating_mul(context.div_ceil(PAGE))).saturating_add(partial),
            slots: self.slots(),
            stashes: self.stashes(),
            ring_rows,
        }
    }

    /// A stash takes up to half as much as its slot, and few of a large pool's sequences draft at once.
    fn stashes(self) -> usize {
        match (self.drafts(), self.pool) {
            (0, _) => 0,
            (_, Some(_)) if self.sequences > MOST_DRAFTING_SEQUENCES => MOST_DRAFTING_SEQUENCES,
            _ => self.slots(),
        }
    }

    /// `room` with the pages that a pool can add in `spare_bytes`.
    pub(super) fn grown(self, room: Room, spare_bytes: usize, page_bytes: usize) -> Room {
        let useful = MOST_SEQUENCES.saturating_mul(room.context.div_ceil(PAGE));
        let fitting = spare_bytes.checked_div(page_bytes).unwrap_or(usize::MAX);
        let pages = (room.pages.saturating_add(fitting)).min(self.pool.unwrap_or(0).min(useful));
        Room {
            pages: pages.max(room.pages),
            ..room
        }
    }

    /// With a pool, halves the sequences until `fits`, or one is left.
    pub(super) fn narrowed(mut self, mut fits: impl FnMut(Self) -> Result<bool>) -> Result<Self> {
        while self.pool.is_some() && self.sequences > 1 && !fits(self)? {
            self.sequences = self.sequences.next_power_of_two() / 2;
            self.captures = self.captures.min(FEWEST_CAPTURES.max(2 * self.sequences));
        }
        Ok(self)
    }

    pub fn drafts(self) -> usize {
        self.draft.most()
    }

    /// The most rows of a decode step.
    pub fn width(self) -> usize {
        let shared = self.sequences * (1 + self.drafts().min(SHARED_DRAFTS));
        let with_drafts = shared.max(1 + self.drafts());
        let most = self.pool.map_or(MOST_SEQUENCES, |_| MOST_DRAFTING_ROWS);
        with_drafts.min(most).max(self.sequences)
    }
}

/// A step has rows for so many drafts of each sequence, and for the longest draft of a lone one. Each
/// further width would have kernels of its own to compile.
pub const SHARED_DRAFTS: usize = 3;

/// A chat wants two captures to go on or be edited, and one server sees a few chats.
const FEWEST_CAPTURES: usize = 8;

/// Of the memory that is left beside the weights, a pool's slots and wide steps take at most one part in so many.
pub(super) const SEQUENCES_SHARE: usize = 3;
