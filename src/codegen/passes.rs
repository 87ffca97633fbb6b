//! The kernels of one operation, and how their grids and scratch memory grow with the tokens.

use serde::Serialize;

use super::{Candidate, Pace, Source};

/// A size that follows the number of tokens. Each token brings `entries`, which are taken `chunk` at
/// a time, and up to `spare` more chunks are left partly filled. `base` comes on top.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct Extent {
    pub per_chunk: usize,
    pub entries: usize,
    pub chunk: usize,
    pub spare: usize,
    pub base: usize,
}

impl Extent {
    pub const NONE: Self = Self::chunked(0, 1);

    /// `per_chunk` for each `chunk` tokens.
    pub const fn chunked(per_chunk: usize, chunk: usize) -> Self {
        Self {
            per_chunk,
            entries: 1,
            chunk,
            spare: 0,
            base: 0,
        }
    }

    /// For a segment of any length.
    pub fn fixed(size: usize) -> Self {
        Self::chunked(size, i32::MAX as usize)
    }

    pub fn of(&self, tokens: usize) -> usize {
        self.of_segments(&[tokens])
    }

    /// Each of the segments with these `lengths` starts a chunk.
    pub fn of_segments(&self, lengths: &[usize]) -> usize {
        let entries = lengths.iter().map(|it| it * self.entries);
        let chunks = entries.map(|it| it.div_ceil(self.chunk) + self.spare.min(it));
        self.base + self.per_chunk * chunks.sum::<usize>()
    }
}

#[derive(Clone, PartialEq, Eq)]
pub struct Pass {
    pub source: Source,
    pub blocks: Extent,
    /// Arguments of its own.
    pub integers: Vec<(&'static str, usize)>,
    /// It stands in for a neighbouring node's work, and is left out where that node runs too.
    pub only_apart: bool,
}

impl Pass {
    pub fn new(source: Source, blocks: Extent) -> Self {
        Self {
            source,
            blocks,
            integers: Vec::new(),
            only_apart: false,
        }
    }
}

/// Memory that starts with every byte as `fill`, and that each call leaves ready for the next. All
/// kernels that give the same `name` share it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Workspace {
    pub name: &'static str,
    pub bytes: Extent,
    pub fill: u8,
}

/// How a twin sorts its tokens by expert. Two that agree on this leave the same in the scratch memory.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Sorting {
    pub slots: usize,
    pub columns: usize,
}

/// The source of a candidate.
#[derive(Clone, PartialEq, Eq)]
pub struct Rendered {
    /// In the order of their launches.
    pub passes: Vec<Pass>,
    /// The index of the pass that does most of the work.
    pub main: usize,
    pub pace: Pace,
    /// See [`Candidate::order`].
    pub order: String,
    /// Bytes through which the passes hand on their results.
    pub scratch: Extent,
    pub workspace: Option<Workspace>,
    /// The inputs that it reads before the kernel before has ended, at a [`Pace`] that polls.
    pub polled: &'static [&'static str],
    /// One call can take the segments of several prompts, though the operation has a state.
    pub packs: bool,
    pub sorting: Option<Sorting>,
}

impl Rendered {
    /// The last pass is the main one.
    pub fn new(candidate: &Candidate, passes: Vec<Pass>) -> Self {
        Self {
            main: passes.len() - 1,
            passes,
            pace: candidate.pace,
            order: candidate.order.clone(),
            scratch: Extent::NONE,
            workspace: None,
            polled: &[],
            packs: false,
            sorting: None,
        }
    }

    pub fn kernels(&self) -> impl Iterator<Item = &Source> {
        self.passes.iter().map(|pass| &pass.source)
    }

    pub fn main(&self) -> &Source {
        &self.passes[self.main].source
    }

    /// Everything as one file that a CUDA compiler takes, with only the helpers that it calls.
    pub fn to_file(&self) -> String {
        let Source { prelude, body, .. } = self.main();
        // They repeat some declarations, since each is compiled alone.
        let enclose = |it: &Source| format!("namespace {}_pass {{\n\n{}\n}}\n\n", it.name, it.body);
        let others = self.kernels().filter(|&it| it != self.main());
        let others = String::from_iter(others.map(enclose));
        super::prune::prune(&format!("{prelude}{others}{body}"))
    }
}
