//! What the tuner needs to know of an operation.

use std::any::{Any, type_name};
use std::fmt;
use std::sync::Arc;

use serde::Serialize;

use super::{SearchSpace, TuneOptions};
use crate::codegen::{Candidate, Extent, Generator, Rendered};
use crate::device::{Device, Launch};
use crate::error::Result;
use crate::kernels::Compiled;
use crate::report::Report;
use crate::spec::Variant;

/// Everything that is baked into an operation's kernels, apart from any way of computing it. Its
/// text is its name in profiles.
pub trait Problem: Any + fmt::Display {
    fn key(&self) -> Key;

    /// The rows that it is tuned for.
    fn tokens(&self) -> usize;

    /// All that can run it in `space`: at least one, with the default first.
    fn candidates(&self, space: &SearchSpace) -> Result<Vec<Candidate>>;

    /// Those that sum in this order. There may be none.
    fn candidates_in_order(&self, space: &SearchSpace, order: &str) -> Result<Vec<Candidate>> {
        let mut candidates = self.candidates(space)?;
        candidates.retain(|it| it.order == order);
        Ok(candidates)
    }

    fn render(&self, generator: &Generator, candidate: &Candidate) -> Result<Rendered>;

    /// A random case for any of `kernels`. Timed calls find nothing in a cache of `cold_bytes`.
    fn fixture<'a>(
        &self,
        testbed: Testbed<'a>,
        kernels: &[&Compiled],
        cold_bytes: usize,
    ) -> Result<Box<dyn Fixture + 'a>>;

    /// The most scratch memory that any candidate takes for a prompt.
    fn prefill_scratch(&self) -> Extent {
        Extent::NONE
    }

    /// The file bytes of the weights that one token needs.
    fn weight_bytes(&self) -> usize {
        0
    }

    /// What tells apart problems of one name, which the same candidates are likely to suit.
    fn detail(&self) -> Option<String> {
        None
    }

    /// Those of `candidates` that are worth timing with the space's effort.
    fn shortlist(&self, candidates: Vec<Candidate>, _space: &SearchSpace) -> Vec<Candidate> {
        candidates
    }

    /// The variant specs that compete for it, if its candidates come from such.
    fn variants<'s>(&self, _space: &SearchSpace<'s>) -> Option<Vec<&'s Arc<Variant>>> {
        None
    }

    /// The one that the options force on it.
    fn forced<'o>(&self, _options: &'o TuneOptions) -> Option<&'o Arc<Variant>> {
        None
    }

    /// What keeps some candidates out of its contest. A profile holds a winner for each.
    fn restriction(&self, _options: &TuneOptions) -> Option<String> {
        None
    }

    /// Whether its kernels take a [`Pace`](crate::codegen::Pace) that is worth tuning.
    fn is_paced(&self) -> bool {
        false
    }

    /// Rivals within this factor of the winner's time get a second chance inside a model. That is
    /// at one depth only, so it must not undo what the fixture's mix of depths has found.
    fn close_factor(&self) -> f64 {
        1.02
    }
}

/// Equal exactly for equal problems, since it derives from all their fields.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Key(&'static str, String);

impl Key {
    pub fn of<T: Serialize>(problem: &T) -> Self {
        let fields = serde_json::to_string(problem).expect("a problem is plain data");
        Self(type_name::<T>(), fields)
    }
}

/// Writes a name from `kind` and the fields of `problem`, less those that are absent or false.
pub fn write_name(
    formatter: &mut fmt::Formatter,
    kind: &str,
    problem: &impl Serialize,
) -> fmt::Result {
    use serde_json::Value;
    let fields = serde_json::to_value(problem).map_err(|_| fmt::Error)?;
    formatter.write_str(kind)?;
    for (name, value) in fields.as_object().into_iter().flatten() {
        match value {
            Value::Null | Value::Bool(false) => {}
            Value::Bool(true) => write!(formatter, " {name}")?,
            Value::String(text) => write!(formatter, " {name}={text}")?,
            other => write!(formatter, " {name}={other}")?,
        }
    }
    Ok(())
}

/// Where kernels are compiled and tried.
#[derive(Clone, Copy)]
pub struct Testbed<'a> {
    pub device: &'a dyn Device,
    pub generator: &'a Generator,
    pub report: &'a dyn Report,
    pub stretch: Stretch,
}

/// Makes the checked calls of operations other than products as large as real ones.
#[derive(Clone, Copy, Default)]
pub struct Stretch {
    /// Further positions before a sequence's rows, if it keeps keys and values.
    pub depth: usize,
    /// The least rows of a prompt's chunk.
    pub rows: usize,
}

/// The bits of a kernel's outputs, or else its first wrong element.
pub type Verdict = Result<Vec<u32>, String>;

/// A random case on the device, to check kernels against and to time them on.
pub trait Fixture {
    /// Runs `kernel`, which was compiled from `candidate`, on poisoned outputs.
    fn check(&self, kernel: &Compiled, candidate: &Candidate) -> Result<Verdict>;

    /// Enough calls in a row to time: their launches and their number.
    fn chain(&self, kernel: &Compiled) -> Result<(Vec<Launch>, usize)>;
}
