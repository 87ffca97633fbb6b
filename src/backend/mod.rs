//! Back ends run a graph on batches of rows. They know no architecture by name.

pub mod cpu;
pub mod gpu;

use crate::error::{Error, Result};
use crate::ir::Room;
pub use crate::ir::{KvType, MOST_DRAFTS, PAGE, Phase, Row};
use crate::sampling::Sampling;
use crate::state_digest::StateDigest;

#[derive(Clone, Copy, Debug)]
pub enum Output<'a> {
    /// Only the KV cache changes.
    Nothing,
    /// Logits, for [`Backend::logits`].
    Logits,
    /// Logits, and a token drawn for each row that has an output: [`NO_TOKEN`](crate::sampling::NO_TOKEN)
    /// if its logits are not finite.
    Tokens(&'a [Sampling]),
}

/// Where the tokens come from that a decode step verifies beside its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Draft {
    /// One token a step
    None,
    /// What followed the last few tokens earlier in the text
    Ngram,
    /// What the model's own MTP blocks predict
    Mtp,
}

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
}

impl Default for Capacity {
    fn default() -> Self {
        Self {
            context: None,
            sequences: 1,
            kv: KvType::default(),
            captures: 0,
            draft: Draft::None,
        }
    }
}

impl Capacity {
    pub fn slots(self) -> usize {
        self.sequences + self.captures
    }

    /// The pages of the KV cache, once the context is known.
    pub fn pages(self, context: usize) -> usize {
        (self.sequences.saturating_mul(context.div_ceil(PAGE))).saturating_add(self.captures)
    }

    /// The state that it takes, where a ring gets up to `ring_rows` at once.
    fn room(self, context: usize, ring_rows: usize) -> Room {
        Room {
            kv: self.kv,
            context,
            pages: self.pages(context),
            slots: self.slots(),
            stashes: self.sequences * usize::from(self.drafts() > 0),
            ring_rows,
        }
    }

    /// The most draft rows of one sequence in a step.
    pub fn drafts(self) -> usize {
        match self.draft {
            Draft::None => 0,
            _ => MOST_DRAFTS,
        }
    }

    /// The rows of a decode step in which every sequence has a whole draft.
    pub fn width(self) -> usize {
        self.sequences * (1 + self.drafts())
    }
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

pub trait Backend {
    /// The card's name, or `CPU`.
    fn device_name(&self) -> &str;

    /// Positions of one sequence. The KV cache has [`Capacity::pages`] for it.
    fn context(&self) -> usize;

    /// Whether anything is kept by [`Row::slot`]. That cannot be shared, only copied.
    fn needs_slots(&self) -> bool;

    /// The most rows in one call of `run`. For decode, at least [`Capacity::width`].
    fn max_rows(&self, phase: Phase) -> usize;

    /// Runs the rows and waits for them. Gives the drawn tokens, if any were asked for.
    fn run(&mut self, phase: Phase, rows: &[Row], output: Output) -> Result<Vec<u32>>;

    /// The logits of the last `run`, one output row after another.
    fn logits(&mut self) -> Result<Vec<f32>>;

    /// One output row of [`Self::logits`], which has `vocabulary` of them.
    fn logits_of(&mut self, row: usize, vocabulary: usize) -> Result<Vec<f32>>;

    /// Since the last call. `None` unless some experts are in host memory.
    fn take_expert_reads(&mut self) -> Option<ExpertReads> {
        None
    }

    /// Runs a prefill, and gives the logits after each of its rows. This default is for a back end
    /// whose phases round alike.
    fn prompt_logits(&mut self, rows: &[Row]) -> Result<Vec<f32>> {
        let mut logits = Vec::new();
        for rows in rows.chunks(self.max_rows(Phase::Decode)) {
            self.run(Phase::Decode, rows, Output::Logits)?;
            logits.extend(self.logits()?);
        }
        Ok(logits)
    }

    /// Copies all that is kept by slot. The slots differ, and are below [`Capacity::slots`].
    fn copy_slot(&mut self, from: u32, to: u32) -> Result<()>;

    /// Copies a page in every layer without a window. They differ, and are below [`Capacity::pages`].
    fn copy_page(&mut self, from: u32, to: u32) -> Result<()>;

    /// Undoes the last `count` rows of a slot's last decode step in its recurrent state, without
    /// reading weights. They must be drafts: not the sequence's first row in that step, and at
    /// most [`Capacity::drafts`]. Keys and values need no undoing: they are written over.
    fn take_back(&mut self, slot: u32, count: usize) -> Result<()>;

    /// The graph's blocks that draft tokens. Every `run` keeps their KV caches up to date.
    fn draft_blocks(&self) -> usize;

    /// Draws the token after each row, as a draft block predicts it; [`Self::logits`] then gives
    /// the block's. A sequence has one row: in step 0 the token that it will decode next, and in
    /// each further step the one just drawn. Nothing that a `run` reads changes.
    fn draft(&mut self, step: usize, rows: &[Row], samplings: &[Sampling]) -> Result<Vec<u32>>;

    /// Adds all that is stored for the sequence that ends with `last`: the logits and the hidden
    /// row of its `output` row in the last `run`, then each layer's live KV or state.
    fn digest(&mut self, last: &Row, output: Option<usize>, to: &mut StateDigest) -> Result<()>;
}

/// A single draft block serves every step. Of several, each serves one.
fn serving_block(step: usize, blocks: usize) -> Result<usize> {
    match blocks {
        1 => Ok(0),
        _ if step < blocks => Ok(step),
        _ => Err(Error::Usage(format!(
            "the model has no MTP block for draft step {step}"
        ))),
    }
}

/// Refuses rows that would lead a back end outside its memory.
fn check_rows(
    rows: &[Row],
    most: usize,
    vocabulary: usize,
    context: usize,
    capacity: Capacity,
) -> Result<()> {
    let (pages, sequences) = (capacity.pages(context), capacity.sequences);
    let fault = |&Row {
                     token,
                     position,
                     pages: own,
                     slot,
                 }: &Row| {
        let needed = own.get(..=position / PAGE);
        if token as usize >= vocabulary {
            Some(format!(
                "token {token} is outside the vocabulary of {vocabulary}"
            ))
        } else if position >= context {
            Some(format!(
                "position {position} is outside the context of {context}; raise --ctx"
            ))
        } else if needed.is_none_or(|needed| needed.iter().any(|&page| page as usize >= pages)) {
            Some(format!("position {position} has no page in the KV cache"))
        } else if slot as usize >= sequences {
            Some(format!("slot {slot} is outside the {sequences} sequences"))
        } else {
            None
        }
    };
    if !(1..=most).contains(&rows.len()) {
        return Err(Error::Usage(format!(
            "a batch has 1 to {most} rows, not {}",
            rows.len()
        )));
    }
    rows.iter()
        .find_map(fault)
        .map(Error::Usage)
        .map_or(Ok(()), Err)
}
