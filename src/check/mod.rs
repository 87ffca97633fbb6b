//! Runs rendered kernels on random cases and compares them with the reference. `kgen check` and
//! the property tests share it.

mod draw;
mod fuzz;

use std::slice;
use std::sync::Arc;

use fastrand::Rng;

use crate::codegen::{Candidate, Generator, Layout, Product};
use crate::device::Device;
use crate::error::{Error, Result};
use crate::kernels::{DeviceRow, EmbedKernel, ProductKernel, Uploader, from_device, to_device};
use crate::report::Report;
use crate::spec::{Format, Specs};
use crate::tune::{Case, Fixture, random_blocks, weights_and_sizes};

#[cfg(test)]
pub use draw::{ShapeChoices, ValueChoices};
pub use draw::{Subject, Values};

/// Room for a card's fused multiply-adds, relative to a weight's terms.
const EMBEDDING_TOLERANCE: f32 = 1e-5;

/// A wrong result is an [`Error::Device`], as a kernel's own fault is.
pub struct Checker<'a> {
    pub specs: &'a Specs,
    pub device: &'a dyn Device,
    pub generator: &'a Generator,
    pub report: &'a dyn Report,
}

impl Checker<'_> {
    /// Compiles the formats' small kernels side by side, so that checks find them in the cache.
    pub fn prepare(&self, formats: &[Arc<Format>]) -> Result<()> {
        let render = |format| [self.generator.repack(format), self.generator.embed(format)];
        let sources: Vec<_> = formats.iter().flat_map(render).collect::<Result<_>>()?;
        let compiled = self.device.compile(&Vec::from_iter(&sources), self.report);
        compiled.into_iter().try_for_each(|it| it.map(drop))
    }

    /// Repacks ever larger matrices and reads back every row, so the first fault is a small one.
    pub fn embedding(&self, format: &Arc<Format>) -> Result<()> {
        let unit = format.block_values.max(32);
        for (n, k) in [(1, unit), (1, 5 * unit), (21, 5 * unit)] {
            self.embed(format, n, k).map_err(|fault| {
                Error::Device(format!(
                    "the embedding {} n={n} k={k} fails: {fault}",
                    format.name
                ))
            })?;
        }
        Ok(())
    }

    fn embed(&self, format: &Arc<Format>, n: usize, k: usize) -> Result<()> {
        const SCALE: f32 = 2.0;
        let (device, generator, report) = (self.device, self.generator, self.report);
        let blocks = random_blocks(format, n * k, &mut Rng::with_seed(0));
        let tiles = device.allocate(Layout::new(format).matrix_bytes(n, k))?;
        let mut uploader = Uploader::new(device, generator, slice::from_ref(format), report)?;
        uploader.upload(format, (n, k), &[&blocks], tiles.address)?;

        let row = |token| DeviceRow {
            token,
            ..DeviceRow::default()
        };
        let rows = to_device(device, &Vec::from_iter((0..n as u32).map(row)))?;
        let out = device.allocate(4 * n * k)?;
        device.fill(out.address, 0xFF, out.bytes)?;
        let kernel = EmbedKernel::new(device, generator, format, report)?;
        device.launch(&[kernel.launch(
            tiles.address,
            SCALE,
            k,
            rows.address,
            n,
            out.address,
        )?])?;

        let (weights, sizes) = weights_and_sizes(format, &blocks, n * k);
        let values: Vec<f32> = from_device(device, out.address, n * k)?;
        for (index, value) in values.iter().enumerate() {
            let (got, wanted) = (value / SCALE, weights[index]);
            // Written so that NaN fails.
            let close = (got - wanted).abs() <= EMBEDDING_TOLERANCE * sizes[index];
            if !close {
                let (row, column) = (index / k, index % k);
                let message = format!("weight {column} of row {row} is {got:e}, not {wanted:e}");
                return Err(Error::Device(message));
            }
        }
        Ok(())
    }

    /// Renders them all, and compiles them side by side.
    pub fn compile<'k>(
        &self,
        kernels: impl Iterator<Item = (&'k Product, &'k Candidate)>,
    ) -> Result<Vec<Result<ProductKernel>>> {
        let sources =
            kernels.map(|(product, candidate)| self.generator.product(product, candidate));
        let sources: Vec<_> = sources.collect::<Result<_>>()?;
        Ok(ProductKernel::compile_all(
            self.device,
            &Vec::from_iter(&sources),
            self.report,
        ))
    }

    /// Calls `kernel`, which was compiled from `candidate`, and compares every output element.
    pub fn run(&self, case: Case, candidate: &Candidate, kernel: &ProductKernel) -> Result<()> {
        let fixture = Fixture::new(self.device, self.generator, case, &[kernel], 0, self.report)?;
        let outcome = fixture.check(kernel, candidate.variant.precision())?;
        outcome.map(drop).map_err(Error::Device)
    }
}

impl Values {
    pub fn case(self, product: &Product) -> Case {
        Case::new(product, self.tokens, self.peak, self.seed)
    }
}
