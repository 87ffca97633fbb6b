//! What a plan reads for each token, and what it keeps for each sequence.

use std::ops::Range;

use super::{Attention, DeltaNet, Graph, Matrix, Op};
use crate::codegen::{KvType, PAGE, REMEMBERED_ROWS};

impl Graph {
    /// Bytes of matrices that decoding one token reads.
    pub fn bytes_per_token(&self) -> usize {
        let size = |matrix: &Matrix| matrix.tensor.byte_count();
        let read = |op: &Op| match op {
            Op::Embed { table, .. } => table.tensor.row_bytes(),
            Op::MatMul { matrix, .. } => size(matrix),
            Op::ExpertGateUp {
                routing, gate, up, ..
            } => routing.used * (size(&gate.0[0]) + size(&up.0[0])),
            Op::ExpertDown { routing, down, .. } => routing.used * size(&down.0[0]),
            _ => 0,
        };
        self.trunk.iter().chain(&self.head).map(read).sum()
    }

    /// Bytes of keys and values that a token reads when its sequence has `positions`.
    pub fn kv_bytes_read(&self, kv: KvType, positions: usize) -> usize {
        let visible = |it: &Attention| positions.min(it.window.unwrap_or(usize::MAX));
        (self
            .attentions()
            .map(|it| visible(it) * it.position_bytes(kv)))
        .sum()
    }

    /// Bytes of one sequence's KV cache, if it gets up to `batch` rows at a time.
    pub fn kv_bytes(&self, kv: KvType, context: usize, batch: usize) -> usize {
        (self.attentions())
            .map(|it| (it.pages(context, batch)).saturating_mul(PAGE * it.position_bytes(kv)))
            .fold(0, usize::saturating_add)
    }

    /// Bytes of KV that a capture copies: its rings, and the page that it ends in.
    pub fn captured_kv_bytes(&self, kv: KvType, context: usize, batch: usize) -> usize {
        let pages = |it: &Attention| it.window.map_or(1, |_| it.pages(context, batch));
        (self.attentions())
            .map(|it| pages(it).saturating_mul(PAGE * it.position_bytes(kv)))
            .fold(0, usize::saturating_add)
    }

    /// Bytes of one sequence's recurrent state.
    pub fn state_bytes(&self) -> usize {
        let state = |op: &Op| match op {
            Op::DeltaNet { net, .. } => net.state_bytes(),
            _ => 0,
        };
        self.trunk.iter().map(state).sum()
    }

    /// Bytes of the hidden rows that one sequence keeps for its drafts.
    pub fn remembered_bytes(&self) -> usize {
        let hidden = self.drafter.remember.iter().flat_map(Op::inputs);
        size_of::<f32>() * REMEMBERED_ROWS * hidden.map(|it| self.widths[it.0]).sum::<usize>()
    }

    /// Whether a sequence has more than pages: recurrent state, hidden rows, or windows' rings.
    pub fn needs_slots(&self) -> bool {
        self.state_bytes() + self.remembered_bytes() > 0
            || self.attentions().any(|it| it.window.is_some())
    }

    /// The longest context, up to the model's own, that `fits`. Below that it is whole pages.
    pub fn longest_context(&self, fits: impl Fn(usize) -> bool) -> usize {
        let (mut fitting, mut beyond) = (0, self.context.div_ceil(PAGE) + 1);
        while fitting + 1 < beyond {
            let pages = fitting.midpoint(beyond);
            if fits(pages * PAGE) {
                fitting = pages;
            } else {
                beyond = pages;
            }
        }
        self.context.min(fitting * PAGE)
    }

    fn attentions(&self) -> impl Iterator<Item = &Attention> {
        self.every_row().filter_map(|op| match op {
            Op::Attention { attention, .. } => Some(attention),
            _ => None,
        })
    }
}

impl Attention {
    /// The pages of one sequence. With a window they form a ring, in which a batch of rows never
    /// overwrites what its first row sees.
    pub fn pages(&self, context: usize, batch: usize) -> usize {
        let ring = self.window.map_or(usize::MAX, |window| window + batch - 1);
        context.min(ring).div_ceil(PAGE)
    }

    /// What a row at `position` sees: the index of each page, and the positions within it.
    pub fn live_pages(&self, position: usize) -> impl Iterator<Item = (usize, Range<usize>)> {
        let end = position + 1;
        let start = end.saturating_sub(self.window.unwrap_or(end));
        (start / PAGE..end.div_ceil(PAGE)).map(move |index| {
            let first = index * PAGE;
            (index, start.saturating_sub(first)..PAGE.min(end - first))
        })
    }

    /// The bytes of a cached head, less its padding.
    pub fn used_bytes(&self, kv: KvType) -> usize {
        match kv {
            KvType::F16 => 2 * self.head_size,
            KvType::Q8 => self.head_size + size_of::<f32>(),
        }
    }

    pub fn position_bytes(&self, kv: KvType) -> usize {
        2 * self.kv_heads * kv.head_bytes(self.head_size)
    }
}

impl DeltaNet {
    fn state_bytes(&self) -> usize {
        let window = (self.taps - 1) * self.channels();
        size_of::<f32>() * (window + self.value_heads * self.head_size * self.head_size)
    }
}
