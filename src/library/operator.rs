//! The library's calls on any device: lengths are checked, and a batch is cut into launches.

use crate::codegen::common;
use crate::device::{Address, Buffer, Launch};
use crate::error::{Error, Result};
use crate::kernels::{Arguments, Compiled};
use crate::ops::product::{Product, StageKernel};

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

    /// Checks that it has `each` four-byte elements for each token, and finds a token's.
    fn rows(
        self,
        what: &str,
        tokens: usize,
        each: usize,
    ) -> Result<impl Fn(usize) -> Address + use<>> {
        if tokens.checked_mul(each) != Some(self.length) {
            return wrong(format!(
                "{what} must have {tokens} x {each} elements for this input, not {}",
                self.length
            ));
        }
        Ok(move |token| self.address + (4 * token * each) as u64)
    }
}

/// Rows in int8, one after another, as every kernel of a `quantized` product takes them.
pub struct Activations {
    pub kernel: StageKernel,
    pub buffer: Buffer,
    pub k: usize,
    pub capacity: usize,
    pub rows: usize,
}

impl Activations {
    pub fn fill(&mut self, x: Span) -> Result<Vec<Launch>> {
        let (rows, capacity) = (x.count(self.k)?, self.capacity);
        if rows > capacity {
            return wrong(format!(
                "the input has {rows} rows, and there is room for {capacity}"
            ));
        }
        let launch = (rows > 0).then(|| self.kernel.launch(x.address, rows, self.buffer.address));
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
    pub fault: Address,
}

/// A tuned kernel with its weights, which must outlive it.
pub struct Operator {
    pub product: Product,
    pub kernel: Compiled,
    pub weights: Arguments,
    /// The kernel's tokens for each of the caller's: above 1 where each slot has its own input.
    pub spread: usize,
    /// The most tokens in a launch, for which `scratch` has room.
    pub at_once: usize,
    pub scratch: Buffer,
}

impl Operator {
    pub fn launches(&self, call: &Call) -> Result<Vec<Launch>> {
        let product = &self.product;
        let (tokens, input, token_bytes) = self.input(call.input)?;
        let used = product.experts.map_or(1, |experts| experts.used);
        let routes = |what, span: Option<Span>| {
            let rows = span.map(|span| span.rows(what, tokens, used));
            rows.transpose()
        };
        let (ids, shares) = (
            routes("the ids", call.ids)?,
            routes("the shares", call.shares)?,
        );
        let outputs = product.slots() * product.matrices[0].n;
        let output = call.output.rows("the output", tokens, outputs)?;

        let mut launches = Vec::new();
        for first in (0..tokens).step_by(self.at_once) {
            let input = input + (first * token_bytes) as u64;
            let staged = matches!(call.input, Rows::Quantized(_));
            let mut arguments = Arguments::default();
            (arguments
                .address("x", if staged { 0 } else { input })
                .address("out0", output(first)))
            .address("ids", ids.as_ref().map_or(0, |ids| ids(first)))
            .address("shares", shares.as_ref().map_or(0, |shares| shares(first)))
            .address("fault", call.fault)
            // Staged rows stand in for the scratch memory that the first launch would fill.
            .address(
                common::SCRATCH,
                if staged { input } else { self.scratch.address },
            );
            let count = self.at_once.min(tokens - first);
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
                Ok((tokens, x.address, 4 * inputs * k))
            }
            Rows::Quantized(_) if !self.product.quantized => wrong(
                "this operation takes f32 only; make it with Batch::quantized to pass it Quantized",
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
                inputs * x.kernel.row_bytes,
            )),
        }
    }
}
