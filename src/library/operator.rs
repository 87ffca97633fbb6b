//! The library's calls on any device: lengths are checked, and a batch is cut into launches.

use crate::codegen::common;
use crate::device::{Address, Buffer, Device, Launch};
use crate::error::{Error, Result};
use crate::kernels::{Arguments, Compiled};
use crate::ops::product::{Dtype, Product, Scratch, StageKernel};

pub fn wrong<T>(message: impl Into<String>) -> Result<T> {
    Err(Error::Usage(message.into()))
}

/// The caller's device memory. `length` counts elements.
#[derive(Clone, Copy)]
pub struct Span {
    pub address: Address,
    pub length: usize,
}

impl Span {
    /// Checks that it is input, which kernels read 16 bytes at a time, and counts its `unit`s.
    fn count(self, unit: usize) -> Result<usize> {
        if !self.address.is_multiple_of(16) {
            return wrong("the input must start at a multiple of 16 bytes");
        }
        if !self.length.is_multiple_of(unit) {
            let length = self.length;
            return wrong(format!(
                "the input has {length} values, which is no multiple of {unit}"
            ));
        }
        Ok(self.length / unit)
    }

    /// Checks that it has `each` elements of so many `bytes` for each token, and finds a token's.
    fn rows(
        self,
        what: &str,
        tokens: usize,
        each: usize,
        bytes: usize,
    ) -> Result<impl Fn(usize) -> Address + use<>> {
        if tokens.checked_mul(each) != Some(self.length) {
            return wrong(format!(
                "{what} must have {tokens} x {each} elements for this input, not {}",
                self.length
            ));
        }
        Ok(move |token| self.address + (bytes * token * each) as u64)
    }
}

/// Rows in int8, one after another, as every kernel of a `quantized` product takes them.
pub struct Activations {
    /// One for each of [`Dtype::ALL`].
    pub kernels: Vec<StageKernel>,
    pub buffer: Buffer,
    pub k: usize,
    pub capacity: usize,
    pub rows: usize,
}

impl Activations {
    pub fn fill(&mut self, x: Span, dtype: Dtype) -> Result<Vec<Launch>> {
        let (rows, capacity) = (x.count(self.k)?, self.capacity);
        if rows > capacity {
            return wrong(format!(
                "the input has {rows} rows, and there is room for {capacity}"
            ));
        }
        let kernel = &self.kernels[dtype as usize];
        let launch = (rows > 0).then(|| kernel.launch(x.address, rows, self.buffer.address));
        let launches = launch.into_iter().collect::<Result<_>>()?;
        self.rows = rows;
        Ok(launches)
    }
}

#[derive(Clone, Copy)]
pub enum Rows<'a> {
    Floats(Span),
    Quantized(&'a Activations),
}

/// It has `ids` and `shares` where its operation takes them.
#[derive(Clone, Copy)]
pub struct Call<'a> {
    pub input: Rows<'a>,
    pub ids: Option<Span>,
    pub shares: Option<Span>,
    pub output: Span,
    /// Of [`Operator::scratch_bytes`].
    pub scratch: Address,
    pub fault: Address,
}

/// A tuned kernel with its weights, which must outlive it.
pub struct Operator {
    pub product: Product,
    pub kernel: Compiled,
    pub weights: Arguments,
    /// The kernel's tokens for each of the caller's: above 1 where each slot has its own input.
    pub spread: usize,
    /// The most tokens in a launch.
    pub at_once: usize,
    pub scratch: Scratch,
    /// Of the output, and of input that is not quantized.
    pub dtype: Dtype,
}

impl Operator {
    pub fn scratch_bytes(&self, tokens: usize) -> usize {
        self.scratch.bytes(tokens.min(self.at_once))
    }

    /// Scratch memory for any call, which is ready for any stream.
    pub fn allocate_scratch(&self, device: &dyn Device) -> Result<Buffer> {
        let scratch = device.allocate(self.scratch_bytes(self.at_once))?;
        device.wait().map(|()| scratch)
    }

    pub fn launches(&self, call: &Call) -> Result<Vec<Launch>> {
        let product = &self.product;
        let (tokens, input, token_bytes) = self.input(call.input)?;
        let used = product.experts.map_or(1, |experts| experts.used);
        let routes = |what, span: Option<Span>| {
            let rows = span.map(|span| span.rows(what, tokens, used, 4));
            rows.transpose()
        };
        let (ids, shares) = (
            routes("the ids", call.ids)?,
            routes("the shares", call.shares)?,
        );
        let outputs = product.slots() * product.matrices[0].n;
        let output = (call.output).rows("the output", tokens, outputs, self.dtype.bytes())?;

        let mut launches = Vec::new();
        for first in (0..tokens).step_by(self.at_once) {
            let input = input + (first * token_bytes) as u64;
            let staged = matches!(call.input, Rows::Quantized(_));
            let mut arguments = Arguments::default();
            if let Some(ids) = &ids {
                (arguments
                    .address("ids", ids(first))
                    .address("fault", call.fault))
                .address("shares", shares.as_ref().map_or(0, |shares| shares(first)));
            }
            (arguments
                .address("x", if staged { 0 } else { input })
                .address("out0", output(first)))
            // Staged rows stand in for the scratch memory that the first launch would fill.
            .address(common::SCRATCH, if staged { input } else { call.scratch });
            let count = self.at_once.min(tokens - first);
            if self.scratch.copies != [0, 0] {
                for (name, offset) in Scratch::COPIES.into_iter().zip(self.scratch.offsets(count)) {
                    arguments.address(name, call.scratch + offset as u64);
                }
            }
            let own = self.kernel.launches(count, &[&arguments, &self.weights])?;
            // The first of a quantized product's two launches would do the staging.
            launches.extend(own.into_iter().skip(staged.into()));
        }
        Ok(launches)
    }

    /// The kernel's tokens, where they start, and the bytes of each.
    fn input(&self, input: Rows) -> Result<(usize, Address, usize)> {
        let (k, inputs, spread) = (self.product.k, self.product.inputs(), self.spread);
        match input {
            Rows::Floats(x) => {
                let tokens = x.count(spread * inputs * k)? * spread;
                Ok((tokens, x.address, self.dtype.bytes() * inputs * k))
            }
            Rows::Quantized(_) if !self.product.quantized => wrong(
                "this operation takes floats only; make it with Batch::quantized to pass it Quantized",
            ),
            Rows::Quantized(x) if x.k != k || !x.rows.is_multiple_of(spread * inputs) => {
                wrong(format!(
                    "the input has {} rows of {}, but each token needs {} of {k}",
                    x.rows,
                    x.k,
                    spread * inputs
                ))
            }
            Rows::Quantized(x) => Ok((
                x.rows / inputs,
                x.buffer.address,
                inputs * x.kernels[0].row_bytes,
            )),
        }
    }
}
