//! Back ends run a graph on batches of rows. They know no architecture by name.

mod capacity;
pub mod cpu;
mod drafting;
pub mod gpu;

use std::ops::Range;

use crate::error::{Error, Result};
pub use crate::ir::{KvType, MOST_DRAFTS, PAGE, Phase, Row};
use crate::ir::{Room, Value, segments};
use crate::sampling::{Draw, LogprobsQuery, RowLogprobs};
use crate::state_digest::StateDigest;
pub use capacity::{Capacity, MOST_SEQUENCES, SHARED_DRAFTS};
pub use drafting::{
    BlockOutline, Chain, Draft, DraftBlocks, MOST_DRAFTING_ROWS, MOST_DRAFTING_SEQUENCES, Rounds,
};

#[derive(Clone, Copy)]
pub enum Output<'a> {
    /// Only the KV cache changes.
    Nothing,
    /// Logits, for [`Backend::logits`].
    Logits,
    /// Logits, and a token drawn for each row that has an output: [`NO_TOKEN`](crate::sampling::NO_TOKEN)
    /// if its logits are not finite. Adjusters and masks change the draw, and not the logits that are kept.
    Tokens(&'a [Draw<'a>]),
}

impl<'a> Output<'a> {
    fn draws(self) -> &'a [Draw<'a>] {
        match self {
            Self::Nothing | Self::Logits => &[],
            Self::Tokens(draws) => draws,
        }
    }

    /// How many of a chunk's segments have an output. They are its last.
    pub fn of_a_chunk(self) -> usize {
        match self {
            Self::Nothing => 0,
            Self::Logits => 1,
            Self::Tokens(draws) => draws.len(),
        }
    }
}

/// How prompts and answers share a back end's time.
#[derive(Clone, Copy)]
pub struct TimeSharing {
    /// The fewest rows that are worth a chunk. At least a page.
    pub least_rows: usize,
    /// After a chunk, answers have this multiple of its time to themselves, and at least one step.
    pub answer_time: f64,
}

impl TimeSharing {
    /// A chunk takes little longer than a step, until it has hundreds of rows.
    pub const ON_A_GPU: Self = Self {
        least_rows: 4 * PAGE,
        answer_time: 0.0,
    };
    /// Even a page takes as long as many steps.
    pub const ON_THE_CPU: Self = Self {
        least_rows: PAGE,
        answer_time: 0.5,
    };
}

/// What decode steps read of a model whose experts are partly in host memory. An expert counts once
/// in a step.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ExpertReads {
    pub steps: usize,
    pub all: usize,
    pub from_host: usize,
    pub host_bytes: usize,
}

/// Takes the rows of one value.
pub type Observer<'a> = &'a mut dyn FnMut(Value, Vec<f32>);

pub trait Backend {
    /// The card's name, or `CPU`.
    fn device_name(&self) -> &str;

    fn vocabulary(&self) -> usize;

    /// What it holds, once that has been fitted to the memory.
    fn room(&self) -> Room;

    fn sharing(&self) -> TimeSharing {
        TimeSharing::ON_A_GPU
    }

    /// Whether anything is kept by [`Row::slot`]. That cannot be shared, only copied.
    fn needs_slots(&self) -> bool;

    /// Sequences of more tokens than this are [long](Row::is_long).
    fn long_after(&self) -> usize;

    /// The most rows in one call. For decode, at least [`Capacity::width`].
    fn max_rows(&self, phase: Phase) -> usize;

    /// A prefill's `run` alone may take more, which it reads as several chunks.
    fn prompt_rows(&self) -> usize {
        self.max_rows(Phase::Prefill)
    }

    /// Runs the rows and waits for them. Gives the drawn tokens, if any were asked for.
    fn run(&mut self, phase: Phase, rows: &[Row], output: Output) -> Result<Vec<u32>>;

    fn pipeline(&mut self) -> Option<&mut dyn Pipeline> {
        None
    }

    /// The logits of the last `run`, one output row after another.
    fn logits(&mut self) -> Result<Vec<f32>>;

    /// One output row of [`Self::logits`].
    fn logits_of(&mut self, row: usize) -> Result<Vec<f32>>;

    /// Draws as a `run` would whose one output row was at `position`, and had these logits. They
    /// take the place of the last run's.
    fn draw_from(&mut self, logits: &[f32], position: usize, draw: Draw) -> Result<u32>;

    /// For output rows of [`Self::logits`].
    fn logprobs(&mut self, queries: &[LogprobsQuery]) -> Result<Vec<RowLogprobs>> {
        let logprobs = |query: &LogprobsQuery| {
            let logits = self.logits_of(query.row)?;
            Ok(RowLogprobs::of(&logits, query.chosen, query.alternatives))
        };
        queries.iter().map(logprobs).collect()
    }

    /// Since the last call. `None` unless some experts are in host memory.
    fn take_expert_reads(&mut self) -> Option<ExpertReads> {
        None
    }

    /// Runs a prefill of one segment, and gives the logits after each of its rows.
    fn prompt_logits(&mut self, _rows: &[Row]) -> Result<Vec<f32>> {
        let name = self.device_name();
        Err(Error::Device(format!(
            "{name} gives only a prompt's last logits"
        )))
    }

    /// Runs a prefill, and gives the trunk's result for the `wanted` rows, one after another.
    fn hidden_rows(&mut self, _rows: &[Row], _wanted: &[Range<usize>]) -> Result<Vec<f32>> {
        let name = self.device_name();
        Err(Error::Device(format!("{name} gives only logits")))
    }

    /// Runs a prefill of one segment, and shows each of the trunk's values that is `wanted`.
    fn observe(&mut self, _rows: &[Row], _wanted: &[Value], _observer: Observer) -> Result<()> {
        let name = self.device_name();
        Err(Error::Device(format!("{name} gives only logits")))
    }

    /// Copies all that is kept by slot. The slots differ, and are below [`Room::slots`].
    fn copy_slot(&mut self, from: u32, to: u32) -> Result<()>;

    /// Copies a page in every layer without a window. They differ, and are below [`Room::pages`].
    fn copy_page(&mut self, from: u32, to: u32) -> Result<()>;

    /// What a page holds in all those layers.
    fn page_bytes(&self) -> usize;

    fn save_page(&mut self, page: u32) -> Result<Vec<u8>>;

    /// Fills a page with what [`Self::save_page`] gave for any.
    fn load_page(&mut self, page: u32, saved: &[u8]) -> Result<()>;

    /// Undoes the last `count` rows of a slot's last decode step in its recurrent state, without
    /// reading weights. They must be drafts: not the sequence's first row in that step, and at
    /// most [`Draft::most`]. Keys and values need no undoing: they are written over.
    fn take_back(&mut self, slot: u32, count: usize) -> Result<()>;

    /// If its graph has any.
    fn draft_blocks(&mut self) -> Option<&mut dyn DraftBlocks> {
        None
    }

    /// Adds all that is stored for the sequence that ends with `last`: the logits and the hidden
    /// row of its `output` row in the last `run`, then each layer's live KV or state.
    fn digest(&mut self, last: &Row, output: Option<usize>, to: &mut StateDigest) -> Result<()>;
}

/// Decode steps of one row a sequence, each of which can be queued while the one before still runs.
pub trait Pipeline {
    /// Queues a step. What its draws change of the logits is read only by [`Self::end`].
    fn begin(&mut self, rows: &[Row], draws: &[Draw]) -> Result<()>;

    /// Gives the tokens of the step that is queued. Before it waits for them it queues `next`: the
    /// same sequences, with those tokens in place of the rows' own.
    fn end(&mut self, draws: &[Draw], next: Option<&[Row]>) -> Result<Vec<u32>>;
}

/// The rows of a chunk that have an output.
fn output_rows(rows: &[Row], output: Output) -> Result<Vec<usize>> {
    let mut lasts = Vec::from_iter(segments(rows).map(|segment| segment.end - 1));
    match lasts.len().checked_sub(output.of_a_chunk()) {
        Some(silent) => Ok(lasts.split_off(silent)),
        None => Err(Error::Usage("a chunk has more draws than segments".into())),
    }
}

/// Refuses rows that would lead a back end outside its memory.
fn check_rows(rows: &[Row], most: usize, vocabulary: usize, room: &Room) -> Result<()> {
    let refuse = |fault: String| Err(Error::Usage(fault));
    if !(1..=most).contains(&rows.len()) {
        return refuse(format!("a batch has 1 to {most} rows, not {}", rows.len()));
    }
    if let Some(Row { token, .. }) = rows.iter().find(|it| it.id() >= vocabulary) {
        return refuse(format!(
            "token {token} is outside the vocabulary of {vocabulary}"
        ));
    }
    let Room { context, slots, .. } = *room;
    for segment in segments(rows) {
        let Row {
            position,
            pages,
            slot,
            ..
        } = rows[segment.end - 1];
        if position >= context {
            return refuse(format!(
                "position {position} is outside the context of {context}; raise --ctx"
            ));
        }
        let needed = pages.get(..=position / PAGE);
        if needed.is_none_or(|needed| needed.iter().any(|&page| page as usize >= room.pages)) {
            return refuse(format!("position {position} has no page in the KV cache"));
        }
        if slot as usize >= slots {
            return refuse(format!("slot {slot} is outside the {slots} that there are"));
        }
    }
    Ok(())
}
