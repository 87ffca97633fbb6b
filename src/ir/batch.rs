//! The rows that go through a graph together, as the host and the device see them.

/// The most rows of a sequence that can be taken back after a step.
pub const MOST_DRAFTS: usize = 3;

/// Prefill may round differently from decode, so a token's phase never depends on its batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, clap::ValueEnum)]
pub enum Phase {
    /// Consecutive positions of one sequence. Only the last row has an output.
    #[value(help = "Those that read a prompt")]
    Prefill,
    /// Rows of any sequences, each sequence's together and in order. Every row has an output.
    #[value(help = "Those that generate")]
    Decode,
}

#[derive(Clone, Copy, Debug)]
pub struct Row<'a> {
    /// Less than the vocabulary's size.
    pub token: u32,
    pub position: usize,
    /// The sequence's pages, up to the one that holds `position` at least.
    pub pages: &'a [u32],
    /// Holds the sequence's recurrent state and windowed KV, which position 0 starts afresh.
    pub slot: u32,
}

/// `Row` of `row.cuh.tera`.
#[derive(Clone, Copy, Default, bytemuck::NoUninit)]
#[repr(C)]
pub struct DeviceRow {
    pub token: u32,
    pub position: u32,
    /// Where its page table starts, in words from the first row.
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
}

impl DeviceRow {
    /// The rows, and the page tables that must follow them in memory.
    pub fn describe(phase: Phase, rows: &[Row]) -> (Vec<Self>, Vec<u32>) {
        let row_words = size_of::<Self>() / 4 * rows.len();
        let (mut described, mut tables) = (Vec::new(), Vec::new());
        for row in rows {
            // Prefill's rows are of one sequence, and share the last one's table.
            let shares_table = phase == Phase::Prefill && described.len() + 1 < rows.len();
            described.push(Self {
                token: row.token,
                position: row.position as u32,
                pages: (row_words + tables.len()) as u32,
                slot: row.slot,
                ..Self::default()
            });
            if !shares_table {
                tables.extend(&row.pages[..=row.position / super::PAGE]);
            }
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
