//! Runs rendered kernels on random cases and compares them with the reference. `kgen check` and
//! the property tests share it.

mod draw;
mod fuzz;
mod model;
mod operations;

use std::sync::Arc;

use crate::codegen::{Candidate, Generator, Rendered};
use crate::device::Device;
use crate::error::{Error, Result};
use crate::kernels::Compiled;
use crate::ops::embed::EmbedShape;
use crate::ops::product::{Case, Product, ProductFixture};
use crate::report::Report;
use crate::spec::{Format, Specs};
use crate::tune::{Fixture, Problem, Stretch, Testbed};

#[cfg(test)]
pub use draw::{ShapeChoices, ValueChoices};
pub use draw::{Size, Subject, Values};
pub use fuzz::Draw;
#[cfg(test)]
pub use model::check_fusion;
pub use model::check_model;
pub use operations::other_problems;

/// A wrong result is an [`Error::Device`], as a kernel's own fault is.
pub struct Checker<'a> {
    pub specs: &'a Specs,
    pub device: &'a dyn Device,
    pub generator: &'a Generator,
    pub report: &'a dyn Report,
}

impl<'a> Checker<'a> {
    fn testbed(&self) -> Testbed<'a> {
        Testbed {
            device: self.device,
            generator: self.generator,
            report: self.report,
            stretch: Stretch::default(),
        }
    }

    /// A row of several steps, with a ragged last one.
    fn render_embedding(&self, format: &Arc<Format>) -> Result<(EmbedShape, Rendered)> {
        let shape = EmbedShape::by_token(format.clone(), 5 * format.block_values.max(32));
        let rendered = shape.render(self.generator, &EmbedShape::candidate())?;
        Ok((shape, rendered))
    }

    /// Compiles the formats' small kernels side by side, so that checks find them in the cache.
    pub fn prepare(&self, formats: &[Arc<Format>]) -> Result<()> {
        let embed = |format| Ok(vec![self.render_embedding(format)?.1.main().clone()]);
        let render = |format| [self.generator.loaders(format), embed(format)];
        let sources = formats.iter().flat_map(render).collect::<Result<Vec<_>>>()?;
        let sources = sources.concat();
        let compiled = self.device.compile(&Vec::from_iter(&sources), self.report);
        compiled.into_iter().try_for_each(|it| it.map(drop))
    }

    /// Repacks a matrix and reads back its rows.
    pub fn embedding(&self, format: &Arc<Format>) -> Result<()> {
        let (shape, rendered) = self.render_embedding(format)?;
        let check = || {
            let kernel = Compiled::all(self.device, &[&rendered], self.report).remove(0)?;
            let fixture = shape.fixture(self.testbed(), &[&kernel], 0)?;
            fixture
                .check(&kernel, &EmbedShape::candidate())?
                .map_err(Error::Device)
        };
        let failed = |fault| {
            Error::Device(format!(
                "the embedding {} k={} fails: {fault}",
                format.name, shape.k
            ))
        };
        check().map(drop).map_err(failed)
    }

    /// Renders them all, and compiles them side by side.
    pub fn compile<'k>(
        &self,
        kernels: impl Iterator<Item = (&'k Product, &'k Candidate)>,
    ) -> Result<Vec<Result<Compiled>>> {
        let sources = kernels.map(|(product, candidate)| product.render(self.generator, candidate));
        let sources: Vec<_> = sources.collect::<Result<_>>()?;
        Ok(Compiled::all(
            self.device,
            &Vec::from_iter(&sources),
            self.report,
        ))
    }

    /// Calls `kernel`, which was compiled from `candidate`, and compares every output element.
    pub fn run(&self, case: Case, candidate: &Candidate, kernel: &Compiled) -> Result<()> {
        let fixture = ProductFixture::new(self.testbed(), case, &[kernel], 0)?;
        fixture
            .check(kernel, candidate)?
            .map(drop)
            .map_err(Error::Device)
    }
}

impl Values {
    pub fn case(self, product: &Product) -> Case {
        Case::new(product, self.tokens, self.peak, self.seed)
    }
}
