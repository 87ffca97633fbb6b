//! Renders Gated DeltaNet.

use serde::Serialize;

use super::{Generator, Head, Source, context_of};
use crate::error::{Error, Result};

/// The most rows of a sequence that can be taken back after a step.
pub const MOST_DRAFTS: usize = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct DeltaNetShape {
    pub key_heads: usize,
    pub value_heads: usize,
    pub head_size: usize,
    /// Value heads that share a key head are neighbours.
    pub grouped: bool,
    pub taps: usize,
}

impl DeltaNetShape {
    /// `sizeof(State)`: one value head of one sequence.
    pub fn head_bytes(&self) -> usize {
        4 * self.head_size * (self.head_size + 4 * (self.taps - 1))
    }

    /// `sizeof(Stash)`: what the drafts of one sequence do to one value head.
    pub fn stash_bytes(&self) -> usize {
        MOST_DRAFTS * 36 * self.head_size
    }

    fn check(&self) -> Result<()> {
        let Self {
            head_size, taps, ..
        } = *self;
        if head_size.is_multiple_of(16) && head_size <= 128 && (2..=8).contains(&taps) {
            return Ok(());
        }
        Err(Error::Model(format!(
            "DeltaNet heads of {head_size} values with {taps} taps cannot run on the GPU, which \
             takes multiples of 16 up to 128, and 2 to 8 taps; use --device cpu"
        )))
    }
}

impl Generator {
    /// A block for each value head of each row that may be its sequence's first.
    pub fn delta_net(&self, shape: &DeltaNetShape) -> Result<Source> {
        shape.check()?;
        let head = Head {
            name: "delta_net".into(),
            threads: 2 * shape.head_size,
            shared_bytes: 16 * shape.head_size + 32,
        };
        let mut context = context_of(shape)?;
        context.insert("state_bytes", &shape.head_bytes());
        context.insert("stash_bytes", &shape.stash_bytes());
        context.insert("most_drafts", &MOST_DRAFTS);
        if self.is_wgsl() {
            return self.kernel("delta_net.wgsl.tera", head, context);
        }
        self.kernel("delta_net.cu.tera", head, context)
    }
}
