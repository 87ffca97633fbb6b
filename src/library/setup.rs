//! The library's set-up on any device: weights are repacked, and kernels chosen. Each step waits
//! for its own work, since calls run on another stream and read weights as soon as they start.

use std::collections::HashMap;
use std::path::PathBuf;
use std::slice;
use std::sync::Arc;

use super::Batch;
use super::float::{Float, dtype_of};
use super::operator::{Activations, Operator, wrong};
use super::stack::{Matrices, Piece, Stack, check_size};
use crate::codegen::Generator;
use crate::device::{Address, Buffer, Device, DeviceInfo};
use crate::error::Result;
use crate::kernels::{Arguments, Compiled, Uploader};
use crate::ops::product::{
    Dtype, ExpertShape, MOST_SLOTS, MatrixShape, Product, RoutingInput, Scratch, StageKernel,
    pass_operand,
};
use crate::report::Silent;
use crate::spec::{LONGEST_ROW, Operation, Specs};
use crate::tune::{Key, Problem, SearchSpace, Store, TuneOptions, Tuner};

/// Larger batches are tuned as this many tokens, which fill any card.
const MOST_TUNED_TOKENS: usize = 512;

/// A kernel for batches has scratch memory for at least this many tokens.
const LEAST_AT_ONCE: usize = 64;

/// A kernel reads staged rows in chunks of up to this many, whether or not they hold tokens.
const WIDEST_CHUNK: usize = 8;

#[derive(Clone, Copy)]
pub struct Request {
    pub operation: Operation,
    pub used: usize,
    pub batch: Batch,
    /// Only for [`Operation::MoeMatmul`].
    pub row_for_each_slot: bool,
    pub dtype: Dtype,
    /// Only for [`Operation::Matmul`]: an `f32` for each output.
    pub bias: Option<Address>,
}

impl Request {
    pub fn new<T: Float>(operation: Operation, used: usize, batch: Batch<T>) -> Self {
        Self {
            operation,
            used,
            batch: batch.dtype(),
            row_for_each_slot: false,
            dtype: dtype_of::<T>(),
            bias: None,
        }
    }

    /// See [`Operator::spread`].
    fn spread(&self) -> usize {
        if self.row_for_each_slot { self.used } else { 1 }
    }

    fn product(&self, matrices: &[&Matrices]) -> Result<Product> {
        let (operation, used, batch) = (self.operation, self.used, self.batch);
        let shape @ [count, n, k] = matrices[0].shape;
        if let Some(other) = matrices.iter().find(|it| it.shape != shape) {
            return wrong(format!("gate is {shape:?}, but up is {:?}", other.shape));
        }
        if !operation.has_experts() && count != 1 {
            return wrong(format!("{operation} takes one matrix, not {count}"));
        }
        if !(1..=MOST_SLOTS.min(count)).contains(&used) {
            let most = MOST_SLOTS.min(count);
            return wrong(format!("a token may use 1 to {most} experts, not {used}"));
        }
        if batch.tokens == 0 {
            return wrong("a batch to tune for needs at least one token");
        }
        if let Some(floats) =
            (matrices.iter()).find(|it| batch.quantized && it.format.has_float_codes())
        {
            let name = &floats.format.name;
            return wrong(format!(
                "{name} weights take floats such as f32 only; drop Batch::quantized"
            ));
        }
        let matrix = |it: &&Matrices| MatrixShape {
            format: it.format.clone(),
            n,
            bias: self.bias.is_some(),
        };
        Ok(Product {
            experts: operation.has_experts().then_some(ExpertShape {
                count,
                used: used / self.spread(),
                routing: RoutingInput::Given,
            }),
            quantized: batch.quantized,
            ..Product::bare(
                operation,
                (batch.tokens.saturating_mul(self.spread())).min(MOST_TUNED_TOKENS),
                k,
                matrices.iter().map(matrix).collect(),
            )
        })
    }
}

/// Every method must be given the device that it was made for.
pub struct Setup {
    specs: Arc<Specs>,
    generator: Generator,
    options: TuneOptions,
    cache: PathBuf,
    /// It keeps every kernel, also because unloading one would wait for the caller's streams.
    kernels: HashMap<(Key, Dtype), (Compiled, Scratch)>,
    /// By the length of a row.
    stages: HashMap<usize, Vec<StageKernel>>,
}

impl Setup {
    pub fn new(
        specs: impl Into<Arc<Specs>>,
        options: TuneOptions,
        cache: PathBuf,
        device: &DeviceInfo,
    ) -> Result<Self> {
        let specs = specs.into();
        Ok(Self {
            generator: Generator::new(&specs, &device.arch)?,
            specs,
            options,
            cache,
            kernels: HashMap::new(),
            stages: HashMap::new(),
        })
    }

    pub fn matrices(
        &self,
        device: &dyn Device,
        format: &str,
        shape: [usize; 3],
        pieces: &[Piece],
        scales: Option<&[f32]>,
    ) -> Result<Matrices> {
        let stack = Stack::new(self.specs.format(format)?, shape, pieces, scales)?;
        let [tiles, table] = stack.sizes().map(|bytes| device.allocate(bytes));
        self.place(device, &stack, [tiles?, table?])
    }

    /// `memory` has the stack's [sizes](Stack::sizes).
    pub fn place(
        &self,
        device: &dyn Device,
        stack: &Stack,
        memory: [Buffer; 2],
    ) -> Result<Matrices> {
        let formats = slice::from_ref(&stack.format);
        let uploader = Uploader::new(device, &self.generator, formats, &Silent)?;
        stack.upload(device, uploader, memory)
    }

    pub fn operator(
        &mut self,
        device: &dyn Device,
        request: Request,
        matrices: &[&Matrices],
    ) -> Result<Operator> {
        let product = request.product(matrices)?;
        let (kernel, scratch) = self.kernel(device, &product, request.dtype)?;
        let at_once = match product.m {
            1 => 1,
            _ if scratch.bytes(1) == 0 => MOST_TUNED_TOKENS,
            m => m.max(LEAST_AT_ONCE),
        };
        let mut weights = Arguments::default();
        for (index, it) in matrices.iter().enumerate() {
            pass_operand(&mut weights, index, it.operand(product.experts.is_some()));
        }
        if let Some(bias) = request.bias {
            weights.address("bias0", bias);
        }
        Ok(Operator {
            weights,
            scratch,
            spread: request.spread(),
            dtype: request.dtype,
            product,
            kernel,
            at_once,
        })
    }

    fn kernel(
        &mut self,
        device: &dyn Device,
        product: &Product,
        dtype: Dtype,
    ) -> Result<(Compiled, Scratch)> {
        let key = (product.key(), dtype);
        if let Some(found) = self.kernels.get(&key) {
            return Ok(found.clone());
        }
        let mut tuner = Tuner {
            device,
            space: SearchSpace {
                specs: &self.specs,
                generator: &self.generator,
                options: &self.options,
                sms: device.info().sms,
                shipment: None,
            },
            store: Store::open(&self.cache, device.info(), &Silent),
            report: &Silent,
        };
        let (candidate, mut kernel) = tuner.choose(&[product])?.remove(0);
        let mut scratch = Scratch::without_copies(kernel.scratch);
        if dtype != Dtype::F32 {
            let source;
            (source, scratch) = product.render_in(&self.generator, &candidate, dtype)?;
            kernel = Compiled::all(device, &[&source], &Silent).remove(0)?;
        }
        self.kernels.insert(key, (kernel.clone(), scratch));
        Ok((kernel, scratch))
    }

    pub fn activations(
        &mut self,
        device: &dyn Device,
        rows: usize,
        k: usize,
    ) -> Result<Activations> {
        check_size("rows", rows, i32::MAX as usize)?;
        check_size("k", k, LONGEST_ROW)?;
        if !k.is_multiple_of(32) {
            return wrong(format!("k must be a multiple of 32, and {k} is not"));
        }
        if !self.stages.contains_key(&k) {
            let kernel = |dtype| StageKernel::new(device, &self.generator, &self.specs, k, dtype);
            let kernels = Dtype::ALL.into_iter().map(kernel).collect::<Result<_>>()?;
            self.stages.insert(k, kernels);
        }
        let kernels = self.stages[&k].clone();
        let buffer = device.allocate((rows + WIDEST_CHUNK - 1) * kernels[0].row_bytes)?;
        device.fill(buffer.address, 0, buffer.bytes)?;
        device.wait()?;
        Ok(Activations {
            kernels,
            buffer,
            k,
            capacity: rows,
            rows: 0,
        })
    }
}
