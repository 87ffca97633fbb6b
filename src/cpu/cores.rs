//! The threads that a back end runs on, and their instruction set.

use std::num::NonZero;
use std::thread;

use super::pool::Pool;
use super::simd::Simd;
use crate::error::Result;

pub struct Cores {
    pub pool: Pool,
    pub simd: Simd,
}

impl Cores {
    /// Values in one task of a light loop: some microseconds' worth, and whole groups.
    pub(super) const PIECE: usize = 8192;

    pub fn new(threads: Option<usize>, simd: Simd) -> Result<Self> {
        let every_core = || thread::available_parallelism().map_or(1, NonZero::get);
        let pool = Pool::new(threads.unwrap_or_else(every_core))?;
        Ok(Self { pool, simd })
    }
}
