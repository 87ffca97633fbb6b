//! What a back end offers for drafts: the steps of a graph's draft blocks, and whole rounds.

use super::Row;
use crate::error::{Error, Result};
use crate::ir::MOST_DRAFTS;
use crate::sampling::Draw;

/// A step of more sequences has no drafts, and one with drafts has at most so many rows. Beyond that,
/// a further row costs about as much as the token that it might save.
pub const MOST_DRAFTING_SEQUENCES: usize = 16;
pub const MOST_DRAFTING_ROWS: usize = 32;

/// Where the tokens come from that a decode step verifies beside its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Draft {
    /// As ngram, and as mtp too where the model and the memory allow
    Auto,
    /// One token a step
    None,
    /// What followed the last few tokens earlier in the text
    Ngram,
    /// What the model's MTP blocks predict
    Mtp,
    /// What the small model of --draft-model predicts
    Model,
}

impl Draft {
    /// The most draft rows of one sequence in a step.
    pub fn most(self) -> usize {
        match self {
            Self::None => 0,
            Self::Auto | Self::Ngram | Self::Mtp | Self::Model => MOST_DRAFTS,
        }
    }
}

/// What a graph's draft blocks can do.
#[derive(Clone, Copy)]
pub struct BlockOutline {
    pub blocks: usize,
    /// If they have [short heads](crate::ops::Graph::short_heads).
    pub short_vocabulary: Option<usize>,
}

impl BlockOutline {
    /// A single block serves every draft step. Of several, each serves one.
    pub fn most_steps(self) -> usize {
        match self.blocks {
            1 => MOST_DRAFTS,
            blocks => blocks,
        }
    }

    pub(super) fn serving(self, step: usize) -> Result<usize> {
        match step < self.most_steps() {
            true => Ok(step.min(self.blocks - 1)),
            false => Err(Error::Usage(format!(
                "the model has no block for draft step {step}"
            ))),
        }
    }
}

pub trait DraftBlocks {
    fn outline(&self) -> BlockOutline;

    /// Whether decode steps fill the blocks' KV caches from now on, as they do at first and as prompts
    /// always do. The blocks' guesses are worthless for a sequence that has had a step without.
    fn keep_up(&mut self, fills: bool);

    /// Draws the token after each row, as a block predicts it, with its short head if `is_short`.
    /// [`Backend::logits`](super::Backend::logits) then gives the block's. A sequence has one row: in
    /// step 0 the token that it will decode next, and in each further step the one just drawn. Nothing
    /// changes that the trunk reads.
    fn draft(
        &mut self,
        step: usize,
        is_short: bool,
        rows: &[Row],
        draws: &[Draw],
    ) -> Result<Vec<u32>>;

    fn rounds(&mut self) -> Option<&mut dyn Rounds> {
        None
    }
}

/// The rows of a step whose tokens the draft blocks are to draw.
#[derive(Clone, Copy)]
pub struct Chain {
    /// The row before them, whose token is known.
    pub start: usize,
    pub drafts: usize,
}

/// Draft steps and the step that verifies them, with no wait for the host in between.
pub trait Rounds {
    /// Queues them all, and gives each chain's tokens while the last runs. `draws` are those of `rows`,
    /// as far as they are known without the drafts.
    fn begin_round(
        &mut self,
        chains: &[Chain],
        is_short: bool,
        rows: &[Row],
        draws: &[Draw],
    ) -> Result<Vec<Vec<u32>>>;

    /// Gives each row's token, as a [`run`](super::Backend::run) with these `draws` would.
    fn end_round(&mut self, draws: &[Draw]) -> Result<Vec<u32>>;
}
