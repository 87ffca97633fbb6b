//! The Hadamard rotation that a format may declare.
//!
//! Its matrix H is symmetric and its own inverse. Blocks hold `w H` for each run of a row, and a
//! product meets them with `H x`, which leaves `w x` as it was and spreads outliers over the run.

use serde::Serialize;

/// Of runs of 32, 64 or 128 values.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Rotation {
    pub size: usize,
    /// What makes Sylvester's matrix of ones and minus ones orthonormal.
    pub gain: f32,
}

impl Rotation {
    /// From a group of activations, which share a scale, to a step, which one warp converts.
    pub(super) const SIZES: [usize; 3] = [32, 64, 128];

    pub(super) fn new(size: usize) -> Self {
        let gain = (size as f64).sqrt().recip() as f32;
        Self { size, gain }
    }

    /// Kernels take the same steps in the same order: the nearest pairs first, and the gain last.
    pub fn apply(self, values: &mut [f32]) {
        for stride in (0..self.size.ilog2()).map(|stage| 1 << stage) {
            for pairs in values.chunks_exact_mut(2 * stride) {
                let (low, high) = pairs.split_at_mut(stride);
                for (a, b) in low.iter_mut().zip(high) {
                    (*a, *b) = (*a + *b, *a - *b);
                }
            }
        }
        values.iter_mut().for_each(|value| *value *= self.gain);
    }
}
