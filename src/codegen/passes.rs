//! The kernels of one operation, and how their grids and scratch memory grow with the tokens.

use serde::Serialize;

use super::{Pace, Source};

/// A size that follows the number of tokens. Each token brings `entries`, which are taken `chunk` at
/// a time, and up to `spare` more chunks are left partly filled.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct Extent {
    pub per_chunk: usize,
    pub entries: usize,
    pub chunk: usize,
    pub spare: usize,
}

impl Extent {
    /// `per_chunk` for each `chunk` tokens.
    pub fn chunked(per_chunk: usize, chunk: usize) -> Self {
        Self {
            per_chunk,
            entries: 1,
            chunk,
            spare: 0,
        }
    }

    pub fn fixed(size: usize) -> Self {
        Self::chunked(size, i32::MAX as usize)
    }

    pub fn of(&self, tokens: usize) -> usize {
        let entries = tokens * self.entries;
        self.per_chunk * (entries.div_ceil(self.chunk) + self.spare.min(entries))
    }
}

#[derive(Clone, PartialEq, Eq)]
pub struct Pass {
    pub source: Source,
    pub blocks: Extent,
}

#[derive(Clone, PartialEq, Eq)]
pub struct ProductSource {
    /// In the order of their launches.
    pub passes: Vec<Pass>,
    /// The index of the pass that reads the weights.
    pub main: usize,
    pub pace: Pace,
    /// See [`super::Candidate::order`].
    pub order: String,
    /// Bytes through which the passes hand on their results.
    pub scratch: Extent,
}

impl ProductSource {
    pub fn kernels(&self) -> impl Iterator<Item = &Source> {
        self.passes.iter().map(|pass| &pass.source)
    }

    pub fn main(&self) -> &Source {
        &self.passes[self.main].source
    }

    /// Everything as one file that a CUDA compiler takes.
    pub fn to_file(&self) -> String {
        let Source { prelude, body, .. } = self.main();
        // They repeat some declarations, since each is compiled alone.
        let enclose = |it: &Source| format!("namespace {}_pass {{\n\n{}\n}}\n\n", it.name, it.body);
        let others = self.kernels().filter(|&it| it != self.main());
        format!("{prelude}{}{body}", String::from_iter(others.map(enclose)))
    }
}
