//! What a caller may choose: for a library, and for one operation.

use std::collections::BTreeMap;
use std::path::PathBuf;

use crate::error::Result;
use crate::jit::cache_folder;
use crate::spec::Specs;
use crate::tune::{self, Profile, TuneOptions};

/// How hard to look for the fastest kernel of a shape that no profile holds, as with `--tune`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Effort {
    /// Take the default, and time nothing.
    Off,
    /// Time about a dozen candidates.
    #[default]
    Quick,
    /// Time about a hundred candidates.
    Full,
}

/// The settings of a [`Library`](super::Library). The defaults are the command's.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Options {
    effort: Effort,
    specs: Option<PathBuf>,
    tuning: Option<PathBuf>,
    cache: Option<PathBuf>,
}

impl Options {
    /// Sets the tuner's effort.
    pub fn effort(mut self, effort: Effort) -> Self {
        self.effort = effort;
        self
    }

    /// Adds the specs and templates in `folder` to the built-in ones, as `--specs` does.
    pub fn specs(mut self, folder: impl Into<PathBuf>) -> Self {
        self.specs = Some(folder.into());
        self
    }

    /// Pins the choices of a profile, as `--tuning` does. Shapes that it lacks are tuned as usual.
    pub fn tuning(mut self, file: impl Into<PathBuf>) -> Self {
        self.tuning = Some(file.into());
        self
    }

    /// Keeps compiled kernels and profiles in `folder`, and not in the command's cache.
    pub fn cache(mut self, folder: impl Into<PathBuf>) -> Self {
        self.cache = Some(folder.into());
        self
    }

    /// The last part is the cache folder.
    pub(crate) fn resolve(&self) -> Result<(Specs, TuneOptions, PathBuf)> {
        let tuning = TuneOptions {
            effort: match self.effort {
                Effort::Off => tune::Effort::Off,
                Effort::Quick => tune::Effort::Quick,
                Effort::Full => tune::Effort::Full,
            },
            retune: false,
            pinned: self.tuning.as_deref().map(Profile::read).transpose()?,
            forced: BTreeMap::new(),
            lossy: None,
        };
        let cache = self.cache.clone().map_or_else(cache_folder, Ok)?;
        Ok((Specs::load(self.specs.as_deref())?, tuning, cache))
    }
}

/// The calls that an operation is tuned for.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Batch {
    pub(super) tokens: usize,
    pub(super) quantized: bool,
}

impl Batch {
    /// Calls of about this many tokens. The operation still takes any number.
    pub fn of(tokens: usize) -> Self {
        Self {
            tokens,
            quantized: false,
        }
    }

    /// The operation takes [`Quantized`](super::Quantized) activations as well as `f32`. That rules
    /// out some kernels, and weights in a float format.
    pub fn quantized(mut self) -> Self {
        self.quantized = true;
        self
    }
}
