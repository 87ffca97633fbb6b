//! The first kernel of a `quantized` product, on its own.

use super::{Dtype, Product};
use crate::codegen::{Generator, common};
use crate::device::{Address, Device, Launch};
use crate::error::{Error, Result};
use crate::kernels::{Arguments, Kernel};
use crate::report::Silent;
use crate::spec::{Operation, ShapeCase, Specs};

/// Rounds rows of floats to int8. The staged rows follow one another, however many of them a product
/// takes at a time, so the result serves every `quantized` product of the same `k` without a norm.
#[derive(Clone)]
pub struct StageKernel {
    kernel: Kernel,
    blocks_per_row: usize,
    pub row_bytes: usize,
}

impl StageKernel {
    pub fn new(
        device: &dyn Device,
        generator: &Generator,
        specs: &Specs,
        k: usize,
        dtype: Dtype,
    ) -> Result<Self> {
        let missing = || Error::Compile("no spec gives a kernel that stages int8".into());
        // Nothing of the weights reaches this kernel, so any format that takes plain int8 will do.
        let mut formats = specs.formats().iter().filter(|it| it.block_values == 32);
        let format = formats.find(|it| !it.has_float_codes() && it.rotation.is_none());
        let case = ShapeCase {
            operation: Operation::Matmul,
            format: format.ok_or_else(missing)?.name.clone(),
            m: 1,
            n: 1,
            k,
            experts: 0,
            used: 0,
        };
        let product = Product {
            quantized: true,
            ..Product::from_case(&case, specs)?
        };
        let candidates = product.candidates_among(generator, specs.variants(), 1)?;
        let (source, _) = product.render_in(generator, &candidates[0], dtype)?;
        let stage = &source.passes[0];
        Ok(Self {
            kernel: Kernel::compile(device, &stage.source, &Silent)?,
            blocks_per_row: stage.blocks.of(1),
            row_bytes: source.scratch.of(1),
        })
    }

    pub fn launch(&self, x: Address, rows: usize, staged: Address) -> Result<Launch> {
        let mut arguments = Arguments::default();
        (arguments.address("x", x).address(common::SCRATCH, staged)).integer(common::TOKENS, rows);
        self.kernel
            .launch(rows * self.blocks_per_row, &[&arguments])
    }
}
