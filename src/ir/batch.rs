//! The rows that go through a graph together, as the host and the device see them.

use std::ops::Range;

/// Positions in a page of the KV cache. A page number stands for that page in every layer.
pub const PAGE: usize = 64;

/// The most rows of a sequence that can be taken back after a step.
pub const MOST_DRAFTS: usize = 7;

/// Prefill may round differently from decode, so a token's phase never depends on its batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, clap::ValueEnum)]
pub enum Phase {
    /// One [segment](segments) of each of some sequences. Only a segment's last row has an output.
    #[value(help = "Those that read a prompt")]
    Prefill,
    /// Rows of any sequences, each sequence's together and in order. Every row has an output.
    #[value(help = "Those that generate")]
    Decode,
}

#[derive(Clone, Copy, Debug)]
pub struct Row<'a> {
    /// Less than the vocabulary's size, apart from [`Row::SECOND_TEXT`].
    pub token: u32,
    pub position: usize,
    /// The sequence's pages, up to the one that holds `position` at least.
    pub pages: &'a [u32],
    /// Holds the sequence's recurrent state and windowed KV, which position 0 starts afresh.
    pub slot: u32,
    /// Its sequence takes RoPE's long frequencies.
    pub is_long: bool,
}

impl Row<'_> {
    /// In an encoder's input of two texts, the tokens of the second have this bit.
    pub const SECOND_TEXT: u32 = 1 << 30;

    /// The token in the vocabulary.
    pub fn id(&self) -> usize {
        (self.token & !Self::SECOND_TEXT) as usize
    }
}

/// The runs of rows that are consecutive positions of one sequence.
pub fn segments<'r, 'a>(rows: &'r [Row<'a>]) -> impl Iterator<Item = Range<usize>> + use<'r, 'a> {
    let follows = |a: &Row, b: &Row| {
        (a.slot, a.position + 1) == (b.slot, b.position) && std::ptr::eq(a.pages, b.pages)
    };
    rows.chunk_by(follows).scan(0, |end, segment| {
        *end += segment.len();
        Some(*end - segment.len()..*end)
    })
}

/// `Row` of `row.cuh.tera`.
#[derive(Clone, Copy, Default, bytemuck::NoUninit)]
#[repr(C)]
pub struct DeviceRow {
    pub token: u32,
    pub position: u32,
    /// Where its page table starts, in words from the first row of the step, or in prefill from
    /// that of its segment.
    pub pages: u32,
    pub top_k: u32,
    pub temperature: f32,
    pub top_p: f32,
    pub min_p: f32,
    pub slot: u32,
    pub seed: u64,
    /// In a sequence's first row: how many drafts of its last step were kept, and how many of its
    /// rows in this step are drafts.
    pub kept_drafts: u32,
    pub drafts: u32,
    pub is_long: u32,
    /// The rows from this one to the end of its segment.
    pub rest: u32,
}

impl DeviceRow {
    /// With this bit, `token` tells where the token lies, as `pages` does. Only CUDA's kernels know it.
    pub const TOKEN_AT: u32 = 1 << 31;

    /// The rows, and the page tables that must follow them in memory.
    pub fn describe(phase: Phase, rows: &[Row]) -> (Vec<Self>, Vec<u32>) {
        const WORDS: usize = size_of::<DeviceRow>() / 4;
        let (mut described, mut tables) = (Vec::new(), Vec::new());
        for segment in segments(rows) {
            let first = if phase == Phase::Prefill {
                segment.start
            } else {
                0
            };
            let pages = (WORDS * (rows.len() - first) + tables.len()) as u32;
            described.extend(segment.clone().map(|index| Self {
                token: rows[index].token,
                position: rows[index].position as u32,
                pages,
                slot: rows[index].slot,
                is_long: rows[index].is_long.into(),
                rest: (segment.end - index) as u32,
                ..Self::default()
            }));
            let last = &rows[segment.end - 1];
            tables.extend(&last.pages[..=last.position / PAGE]);
        }
        (described, tables)
    }

    /// What kernels take as `rows`.
    pub fn to_bytes(rows: &[Self], tables: &[u32]) -> Vec<u8> {
        [
            bytemuck::cast_slice::<_, u8>(rows),
            bytemuck::cast_slice(tables),
        ]
        .concat()
    }
}
