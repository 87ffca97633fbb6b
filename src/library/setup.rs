//! The library's set-up on any device: weights are repacked, and kernels chosen. Each step waits
//! for its own work, since calls run on another stream and read weights as soon as they start.

use std::collections::HashMap;
use std::path::PathBuf;
use std::slice;
use std::sync::Arc;

use super::Batch;
use super::operator::{Activations, Operator, Span, wrong};
use crate::codegen::{Generator, Layout};
use crate::device::{Buffer, Device, DeviceInfo};
use crate::error::Result;
use crate::kernels::{Arguments, Compiled, ExpertEntry, Uploader, to_device};
use crate::ops::product::{
    Epilogue, ExpertShape, MOST_SLOTS, MatrixShape, Operand, Product, RoutingInput, StageKernel,
    pass_operand,
};
use crate::report::Silent;
use crate::spec::{Format, Operation, Specs};
use crate::spec::{LONGEST_ROW, MOST_ROWS};
use crate::tune::{Key, Problem, SearchSpace, Store, TuneOptions, Tuner};

/// A block keeps the table of experts in shared memory, so far fewer than this can run.
const MOST_EXPERTS: usize = 1 << 16;

/// Larger batches are tuned as this many tokens, which fill any card.
const MOST_TUNED_TOKENS: usize = 512;

/// A kernel for batches has scratch memory for at least this many tokens.
const LEAST_AT_ONCE: usize = 64;

/// A kernel reads staged rows in chunks of up to this many, whether or not they hold tokens.
const WIDEST_CHUNK: usize = 8;

/// Whole matrices of blocks.
#[derive(Clone, Copy)]
pub enum Piece<'a> {
    Host(&'a [u8]),
    Device(Span),
}

impl Piece<'_> {
    fn bytes(&self) -> usize {
        match self {
            Self::Host(bytes) => bytes.len(),
            Self::Device(span) => span.length,
        }
    }
}

pub struct Matrices {
    format: Arc<Format>,
    /// `[experts, n, k]`.
    shape: [usize; 3],
    tiles: Buffer,
    table: Buffer,
    first_scale: f32,
}

#[derive(Clone, Copy)]
pub struct Request {
    pub operation: Operation,
    pub used: usize,
    pub batch: Batch,
    /// Only for [`Operation::MoeMatmul`].
    pub row_for_each_slot: bool,
}

impl Request {
    pub fn new(operation: Operation, used: usize, batch: Batch) -> Self {
        Self {
            operation,
            used,
            batch,
            row_for_each_slot: false,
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
            return wrong(format!("{name} weights take f32 activations only"));
        }
        let matrix = |it: &&Matrices| MatrixShape {
            format: it.format.clone(),
            n,
            bias: false,
        };
        Ok(Product {
            operation,
            m: (batch.tokens.saturating_mul(self.spread())).min(MOST_TUNED_TOKENS),
            k,
            matrices: matrices.iter().map(matrix).collect(),
            experts: operation.has_experts().then_some(ExpertShape {
                count,
                used: used / self.spread(),
                routing: RoutingInput::Given,
            }),
            norm: false,
            epilogue: Epilogue::bare(operation),
            quantized: batch.quantized,
            prefill: false,
            widens: false,
            lossy: None,
            pairing: None,
            precise: false,
        })
    }
}

/// Every method must be given the device that it was made for.
pub struct Setup {
    specs: Specs,
    generator: Generator,
    options: TuneOptions,
    cache: PathBuf,
    kernels: HashMap<Key, Compiled>,
}

impl Setup {
    pub fn new(
        specs: Specs,
        options: TuneOptions,
        cache: PathBuf,
        device: &DeviceInfo,
    ) -> Result<Self> {
        Ok(Self {
            generator: Generator::new(&specs, &device.arch)?,
            specs,
            options,
            cache,
            kernels: HashMap::new(),
        })
    }

    pub fn matrices(
        &self,
        device: &dyn Device,
        format: &str,
        shape @ [count, n, k]: [usize; 3],
        pieces: &[Piece],
        scales: Option<&[f32]>,
    ) -> Result<Matrices> {
        let format = self.specs.format(format)?;
        let file_bytes = check_blocks(&format, shape, pieces)?;
        let scales = scales.map_or_else(|| vec![1.0; count], <[f32]>::to_vec);
        if scales.len() != count {
            let scales = scales.len();
            return wrong(format!("there are {scales} scales for {count} matrices"));
        }

        let stride = Layout::new(&format).matrix_bytes(n, k);
        let tiles = device.allocate(count * stride)?;
        let place = |matrix: usize| tiles.address + (matrix * stride) as u64;
        let formats = slice::from_ref(&format);
        let mut uploader = Uploader::new(device, &self.generator, formats, &Silent)?;
        let mut done = 0;
        for piece in pieces {
            let own = piece.bytes() / file_bytes;
            match *piece {
                Piece::Host(bytes) => {
                    let each: Vec<_> = bytes.chunks(file_bytes).collect();
                    uploader.upload(&format, (n, k), &each, place(done))?;
                }
                Piece::Device(from) => {
                    uploader.repack(&format, (n, k), own, from.address, place(done))?;
                }
            }
            done += own;
        }
        let factors = uploader.balance(&format, (n, k), count, tiles.address)?;
        let scales = Vec::from_iter(scales.iter().zip(factors).map(|(scale, by)| scale / by));
        let entry = |(matrix, &scale)| ExpertEntry::new(place(matrix), scale);
        let entries: Vec<_> = scales.iter().enumerate().map(entry).collect();
        let table = to_device(device, &entries)?;
        device.wait()?;
        Ok(Matrices {
            format,
            shape,
            tiles,
            table,
            first_scale: scales[0],
        })
    }

    pub fn operator(
        &mut self,
        device: &dyn Device,
        request: Request,
        matrices: &[&Matrices],
    ) -> Result<Operator> {
        let product = request.product(matrices)?;
        let kernel = self.kernel(device, &product)?;
        let at_once = match product.m {
            1 => 1,
            _ if kernel.scratch.of(1) == 0 => MOST_TUNED_TOKENS,
            m => m.max(LEAST_AT_ONCE),
        };
        let mut weights = Arguments::default();
        for (index, it) in matrices.iter().enumerate() {
            let (tiles, table, scale) = (it.tiles.address, it.table.address, it.first_scale);
            let operand = match product.experts {
                Some(_) => Operand::Experts { table, tiles },
                None => Operand::Dense { tiles, scale },
            };
            pass_operand(&mut weights, index, operand);
        }
        Ok(Operator {
            weights,
            scratch: device.allocate(kernel.scratch.of(at_once))?,
            spread: request.spread(),
            product,
            kernel,
            at_once,
        })
    }

    fn kernel(&mut self, device: &dyn Device, product: &Product) -> Result<Compiled> {
        if let Some(kernel) = self.kernels.get(&product.key()) {
            return Ok(kernel.clone());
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
        let (_, kernel) = tuner.choose(&[product])?.remove(0);
        self.kernels.insert(product.key(), kernel.clone());
        Ok(kernel)
    }

    pub fn activations(&self, device: &dyn Device, rows: usize, k: usize) -> Result<Activations> {
        check_size("rows", rows, i32::MAX as usize)?;
        check_size("k", k, LONGEST_ROW)?;
        if !k.is_multiple_of(32) {
            return wrong(format!("k must be a multiple of 32, and {k} is not"));
        }
        let kernel = StageKernel::new(device, &self.generator, &self.specs, k)?;
        let buffer = device.allocate((rows + WIDEST_CHUNK - 1) * kernel.row_bytes)?;
        device.fill(buffer.address, 0, buffer.bytes)?;
        device.wait()?;
        Ok(Activations {
            kernel,
            buffer,
            k,
            capacity: rows,
            rows: 0,
        })
    }
}

fn check_size(name: &str, size: usize, most: usize) -> Result<()> {
    match (1..=most).contains(&size) {
        true => Ok(()),
        false => wrong(format!("{name} must be from 1 to {most}, not {size}")),
    }
}

/// Gives the bytes of one matrix's blocks.
fn check_blocks(format: &Format, shape: [usize; 3], pieces: &[Piece]) -> Result<usize> {
    let ([count, n, k], name) = (shape, &format.name);
    check_size("experts", count, MOST_EXPERTS)?;
    check_size("n", n, MOST_ROWS)?;
    check_size("k", k, LONGEST_ROW)?;
    let unit = format.block_values.max(32);
    let Some(row_bytes) = format.row_bytes(k).filter(|_| k.is_multiple_of(unit)) else {
        return wrong(format!(
            "k must be a multiple of {unit} for {name}, and {k} is not"
        ));
    };
    let each = n * row_bytes;
    let mut sizes = pieces.iter().map(Piece::bytes);
    if let Some(bytes) = sizes.find(|&it| it == 0 || !it.is_multiple_of(each)) {
        return wrong(format!(
            "a {name} matrix of {n} x {k} takes {each} bytes, so {bytes} bytes are not whole matrices"
        ));
    }
    match pieces.iter().map(|it| it.bytes() / each).sum::<usize>() {
        given if given == count => Ok(each),
        given => wrong(format!(
            "the blocks hold {given} matrices, but the shape {shape:?} has {count}"
        )),
    }
}
