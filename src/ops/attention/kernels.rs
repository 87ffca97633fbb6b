//! Attention as a problem for the tuner.

use std::fmt;

use super::example::example;
use super::{AttentionShape, narrow, warpgroups};
use crate::codegen::{Candidate, Dialect, Extent, Generator, Rendered};
use crate::error::{Error, Result};
use crate::kernels::Compiled;
use crate::tune::{Fixture, Key, Problem, SearchSpace, Testbed, write_name};

/// The largest head on a GPU.
const WIDEST_HEAD: usize = 576;

impl AttentionShape {
    fn is_staged(&self, generator: &Generator) -> bool {
        generator.dialect() == Dialect::Cuda
            && (self.head_size > narrow::WIDEST || self.latent || self.sparse.is_some())
    }
}

impl fmt::Display for AttentionShape {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write_name(formatter, "attention", self)
    }
}

impl Problem for AttentionShape {
    fn key(&self) -> Key {
        Key::of(self)
    }

    fn tokens(&self) -> usize {
        self.sequences.unwrap_or(1)
    }

    fn candidates(&self, space: &SearchSpace) -> Result<Vec<Candidate>> {
        let (size, values) = (self.head_size, self.value_size());
        if !size.is_multiple_of(16) || !values.is_multiple_of(16) || size > WIDEST_HEAD {
            let size = if values.is_multiple_of(16) {
                size
            } else {
                values
            };
            return Err(Error::Model(format!(
                "attention heads of {size} values cannot run on the GPU, which takes multiples of \
                 16 up to {WIDEST_HEAD}; use --device cpu"
            )));
        }
        let others = match self.is_staged(space.generator) {
            true => self.staged_candidates(space)?,
            false => self.narrow_candidates(space),
        };
        Ok([self.warpgroup_candidates(space), others].concat())
    }

    fn render(&self, generator: &Generator, candidate: &Candidate) -> Result<Rendered> {
        match self.is_staged(generator) {
            _ if candidate.name == warpgroups::NAME => self.render_warpgroups(generator, candidate),
            true => self.render_staged(generator, candidate),
            false => self.render_narrow(generator, candidate),
        }
    }

    /// A prompt's queries in f16, and then the unit of each.
    fn prefill_scratch(&self) -> Extent {
        Extent::chunked(self.heads * (2 * self.head_size + 4), 1)
    }

    fn fixture<'a>(
        &self,
        testbed: Testbed<'a>,
        kernels: &[&Compiled],
        cold_bytes: usize,
    ) -> Result<Box<dyn Fixture + 'a>> {
        example(self).fixture(testbed, kernels, cold_bytes)
    }
}
