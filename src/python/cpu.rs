//! A layer's weights in host memory, and their products on the CPU.

use std::sync::{Arc, Mutex, PoisonError};
use std::{mem, process};

use pyo3::buffer::PyBuffer;
use pyo3::prelude::*;

use super::buffers::{read, write};
use super::formats::Format;
use crate::checkpoint::Tensor;
use crate::cpu::simd::Simd;
use crate::cpu::{Activations, Cores, Multiplier, Repacked};
use crate::error::{Error, Result};
use crate::ir::Matrix;
use crate::library::stack::{self, Piece};
use crate::report::Silent;

/// A copy of some matrices' blocks, from which each device's layout is made.
#[pyclass(frozen, module = "kgen._native")]
pub struct Stack {
    /// The rows of all matrices.
    rows: Tensor,
    shape: [usize; 3],
    scales: Vec<f32>,
}

impl Stack {
    /// Gives `work` the same, as the library takes it.
    pub fn with<T>(&self, work: impl FnOnce(&stack::Stack) -> Result<T>) -> Result<T> {
        let (format, bytes) = (self.rows.format.clone(), self.rows.bytes());
        let (pieces, scales) = ([Piece::Host(&bytes)], Some(&self.scales[..]));
        work(&stack::Stack::new(format, self.shape, &pieces, scales)?)
    }
}

#[pymethods]
impl Stack {
    #[new]
    fn new(
        py: Python,
        format: &Format,
        shape: [usize; 3],
        blocks: PyBuffer<u8>,
        scales: Vec<f32>,
    ) -> Result<Self> {
        let ([count, n, k], format, blocks) = (shape, format.format.clone(), read(&blocks)?);
        stack::Stack::new(format.clone(), shape, &[Piece::Host(blocks)], Some(&scales))?;
        let bytes = py.detach(|| blocks.to_vec());
        Ok(Self {
            rows: Tensor::from_bytes("weights", format, vec![k, n, count], bytes),
            shape,
            scales,
        })
    }

    fn copy_blocks(&self, py: Python, mut out: PyBuffer<u8>) -> Result<()> {
        let out = write(&mut out, self.rows.byte_count())?;
        py.detach(|| out.copy_from_slice(&self.rows.bytes()));
        Ok(())
    }
}

/// A stack in the CPU's layout.
#[pyclass(frozen, module = "kgen._native")]
pub struct Tiles {
    matrices: Vec<Matrix>,
    repacked: Repacked,
}

#[pymethods]
impl Tiles {
    #[new]
    fn new(py: Python, stack: &Stack, threads: usize) -> Result<Self> {
        let n = stack.shape[1];
        let matrix = |(index, &scale): (usize, &f32)| Matrix {
            tensor: stack.rows.slice_rows(index * n..(index + 1) * n),
            scale,
        };
        let matrices = Vec::from_iter(stack.scales.iter().enumerate().map(matrix));
        let repack = || Repacked::new(vec![&matrices], usize::MAX, &cores(threads)?.pool, &Silent);
        let repacked = py.detach(repack)?;
        Ok(Self { matrices, repacked })
    }

    /// A row of `out` for each of `choices`, which is the index of a matrix. `x` has at least one
    /// row: one for each choice, or for each run of as many.
    fn multiply(
        &self,
        py: Python,
        x: PyBuffer<f32>,
        choices: PyBuffer<i64>,
        threads: usize,
        mut out: PyBuffer<f32>,
    ) -> Result<()> {
        let choices = Vec::from_iter(read(&choices)?.iter().map(|&it| it as usize));
        let (x, n) = (read(&x)?, self.matrices[0].n());
        let out = write(&mut out, choices.len() * n)?;
        py.detach(|| {
            let multiplier = Multiplier {
                cores: &*cores(threads)?,
                weights: &self.repacked,
                activations: Activations::Int8,
            };
            out.copy_from_slice(&multiplier.multiply_slots(&self.matrices, &choices, x));
            Ok(())
        })
    }
}

/// All layers share one set of threads, which follows PyTorch's setting.
fn cores(threads: usize) -> Result<Arc<Cores>, Error> {
    /// With the process that started them.
    static CORES: Mutex<Option<(u32, Arc<Cores>)>> = Mutex::new(None);
    let mut cores = CORES.lock().unwrap_or_else(PoisonError::into_inner);
    // A forked process lacks its parent's threads, which a drop would join.
    mem::forget(cores.take_if(|it| it.0 != process::id()));
    match cores.as_ref().filter(|it| it.1.pool.threads() == threads) {
        Some((_, cores)) => Ok(cores.clone()),
        None => {
            let fresh = Arc::new(Cores::new(Some(threads), Simd::best())?);
            Ok(cores.insert((process::id(), fresh)).1.clone())
        }
    }
}
