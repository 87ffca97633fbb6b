//! A candidate's passes, ready to launch.

use std::sync::Arc;

use super::{Arguments, Kernel};
use crate::codegen::{Extent, Pace, Rendered, Sorting, Workspace, common};
use crate::device::{Device, Launch};
use crate::error::Result;
use crate::report::Report;

#[derive(Clone)]
pub struct Compiled {
    passes: Arc<[Pass]>,
    pub pace: Pace,
    /// See [`crate::codegen::Candidate::order`].
    pub order: String,
    pub scratch: Extent,
    pub workspace: Option<Workspace>,
    /// See [`Rendered::packs`].
    pub packs: bool,
    pub sorting: Option<Sorting>,
    polled: &'static [&'static str],
    is_apart: bool,
    may_poll: bool,
}

struct Pass {
    kernel: Kernel,
    blocks: Extent,
    arguments: Arguments,
    only_apart: bool,
}

impl Compiled {
    /// Compiles all side by side. One's failure does not fail the others.
    pub fn all(device: &dyn Device, all: &[&Rendered], report: &dyn Report) -> Vec<Result<Self>> {
        let sources = Vec::from_iter(all.iter().flat_map(|it| it.kernels()));
        let mut kernels = Kernel::compile_all(device, &sources, report).into_iter();
        let assemble = |rendered: &&Rendered| {
            let own = Vec::from_iter(rendered.passes.iter().zip(&mut kernels));
            let passes = own.into_iter().map(|(pass, kernel)| {
                let mut arguments = Arguments::default();
                for &(name, value) in &pass.integers {
                    arguments.integer(name, value);
                }
                Ok(Pass {
                    kernel: kernel?,
                    blocks: pass.blocks,
                    arguments,
                    only_apart: pass.only_apart,
                })
            });
            Ok(Self {
                passes: passes.collect::<Result<_>>()?,
                pace: rendered.pace,
                order: rendered.order.clone(),
                scratch: rendered.scratch,
                workspace: rendered.workspace,
                packs: rendered.packs,
                sorting: rendered.sorting,
                polled: rendered.polled,
                is_apart: true,
                may_poll: false,
            })
        };
        all.iter().map(assemble).collect()
    }

    /// The same kernels at another pace.
    pub fn at(&self, pace: Pace) -> Self {
        Self {
            pace,
            ..self.clone()
        }
    }

    /// For a list of launches that has its neighbouring nodes' too, with nothing between.
    pub fn joined(&self) -> Self {
        Self {
            is_apart: false,
            ..self.clone()
        }
    }

    /// The inputs that it would poll for, at its pace.
    pub fn polled(&self) -> &'static [&'static str] {
        if self.pace.polls { self.polled } else { &[] }
    }

    /// For a call in which all [those](Self::polled) are [`UNWRITTEN`](crate::codegen::UNWRITTEN)
    /// until they are written.
    pub fn polling(&self) -> Self {
        Self {
            may_poll: true,
            ..self.clone()
        }
    }

    pub fn passes(&self) -> usize {
        self.passes.len()
    }

    pub fn spilled_bytes(&self) -> usize {
        let spilled = |pass: &Pass| pass.kernel.function.spilled_bytes;
        self.passes.iter().map(spilled).sum()
    }

    /// A call on `tokens` rows. With 0, it has the blocks of one row, to work on its state alone.
    pub fn launches(&self, tokens: usize, arguments: &[&Arguments]) -> Result<Vec<Launch>> {
        self.packed_launches(&[tokens], arguments)
    }

    /// A call on segments of these `lengths`. There may be several if it [packs](Self::packs).
    pub fn packed_launches(
        &self,
        lengths: &[usize],
        arguments: &[&Arguments],
    ) -> Result<Vec<Launch>> {
        let tokens = lengths.iter().sum();
        let lengths = if tokens == 0 { &[1] } else { lengths };
        let mut own = Arguments::default();
        (own.integer(common::TOKENS, tokens))
            .integer("polls", self.may_poll.into())
            .integer("release", self.pace.release as usize)
            .integer("prefetch_mb", self.pace.prefetch_mb.into());
        let launch = |pass: &Pass| {
            let arguments = [&[&pass.arguments, &own], arguments].concat();
            pass.kernel
                .launch(pass.blocks.of_segments(lengths), &arguments)
        };
        let passes = (self.passes.iter()).filter(|it| self.is_apart || !it.only_apart);
        passes.map(launch).collect()
    }
}
