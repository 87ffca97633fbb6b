//! Where a model's tensors come from: its files, or random numbers.

use super::random::RandomTensors;
use super::stand_ins::StandIns;
use super::stored::{Dims, StoredTensors, missing};
use crate::checkpoint::{Checkpoint, Tensor};
use crate::ops::Outcome;

pub enum Tensors<'c> {
    Stored(StoredTensors<'c>),
    /// Has every weight that is asked for, and no side scale.
    Random(RandomTensors),
    /// Random, at a real model's sizes.
    StandIns(Box<StandIns<'c>>),
    /// For a model whose weights are not fetched yet.
    Absent,
}

impl<'c> Tensors<'c> {
    pub fn of(checkpoint: &'c Checkpoint) -> Self {
        Self::Stored(StoredTensors::new(checkpoint))
    }

    pub fn has(&self, name: &str) -> bool {
        match self {
            _ if let Some(listed) = self.listed() => listed.checkpoint.tensor(name).is_some(),
            Self::Absent => false,
            _ => name.ends_with(".weight"),
        }
    }

    /// See [`Tensor::is_oriented`].
    pub fn is_oriented(&self, name: &str) -> bool {
        matches!(self, Self::Stored(it) if it.checkpoint.tensor(name).is_some_and(Tensor::is_oriented))
    }

    /// Whether any tensor's name begins with `start`.
    pub fn has_any_from(&self, start: &str) -> bool {
        self.listed()
            .is_some_and(|it| it.checkpoint.has_tensor_from(start))
    }

    /// Whether only a real model's settings say which tensors there are.
    pub fn follow_settings(&self) -> bool {
        matches!(self, Self::StandIns(random) if random.header.is_none())
    }

    /// Those that give the names and shapes, if a file does.
    fn listed(&self) -> Option<&StoredTensors<'c>> {
        match self {
            Self::Stored(stored) => Some(stored),
            Self::StandIns(random) => random.header.as_ref(),
            Self::Random(_) | Self::Absent => None,
        }
    }

    /// The tensor, in exactly as many dims. Were it random, its values would lie around `typical`.
    pub fn take(&mut self, name: &str, dims: &Dims, typical: f32) -> Outcome<Tensor> {
        match self {
            Self::Stored(stored) => stored.take(name, dims),
            Self::Random(random) => random.make(name, dims, typical),
            Self::StandIns(random) => random.vector(name, dims, typical),
            Self::Absent => Err(missing(name)),
        }
    }

    pub fn unused(&self) -> Vec<&'c str> {
        self.listed().map_or_else(Vec::new, StoredTensors::unused)
    }
}

/// In `pattern`, `*` stands for any run of characters.
pub fn matches(pattern: &str, name: &str) -> bool {
    let Some((start, rest)) = pattern.split_once('*') else {
        return pattern == name;
    };
    let (middle, end) = rest.rsplit_once('*').unwrap_or(("", rest));
    let inner = name.strip_prefix(start).and_then(|it| it.strip_suffix(end));
    let after =
        |inner| (middle.split('*')).try_fold(inner, |rest: &str, it| Some(rest.split_once(it)?.1));
    inner.and_then(after).is_some()
}
