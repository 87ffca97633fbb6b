//! The threads that a back end runs on, and their instruction set.

use std::num::NonZero;
use std::thread;

use super::pool::Pool;
use super::simd::Simd;
use crate::error::Result;

pub struct Cores {
    pub(super) pool: Pool,
    pub(super) simd: Simd,
}

impl Cores {
    /// Values in one task of a light loop: some microseconds' worth, and whole groups.
    pub(super) const PIECE: usize = 8192;

    pub fn new(threads: Option<usize>, simd: Simd) -> Result<Self> {
        let every_core = || thread::available_parallelism().map_or(1, NonZero::get);
        let pool = Pool::new(threads.unwrap_or_else(every_core))?;
        Ok(Self { pool, simd })
    }

    pub(super) fn swiglu(&self, gate: &[f32], up: &[f32], clamp: Option<f32>) -> Vec<f32> {
        let (simd, limit) = (self.simd, clamp.unwrap_or(f32::INFINITY));
        let mut out = vec![0.0; gate.len()];
        let inputs = gate.chunks(Self::PIECE).zip(up.chunks(Self::PIECE));
        let pieces = inputs.zip(out.chunks_mut(Self::PIECE));
        (self.pool).for_each(pieces, |((gate, up), out)| {
            simd.swiglu(gate, up, limit, out)
        });
        out
    }
}
