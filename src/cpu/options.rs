//! What can be chosen about the CPU back end, and what the machine at hand makes the default.

use super::simd::Simd;
use crate::host::free_host_bytes;

/// What quantized weights are multiplied with. Float weights always take `f32`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Activations {
    /// Rounded to 8 bits, with an `f32` scale for each 32 values.
    Int8,
    /// Not rounded, and multiplied by the plain decoder's weights: the exact reference.
    F32,
    /// As `F32`, but rounded to 4 bits for the weights that sm_120a can multiply so.
    Fp4,
    /// As `F32`, but with both sides rounded to E4M3 where a card with FP8 would in a prompt.
    Fp8,
}

impl Activations {
    /// And of the head.
    pub fn of_generated_rows(self) -> Self {
        if self == Self::Fp8 { Self::F32 } else { self }
    }
}

#[derive(Clone, Copy)]
pub struct Options {
    pub activations: Activations,
    /// `None` takes every core that this process may use.
    pub threads: Option<usize>,
    pub simd: Simd,
    /// The most memory for repacked weights. The others are repacked whenever they are used.
    pub weight_bytes: usize,
}

impl Options {
    pub fn new(activations: Activations) -> Self {
        Self {
            activations,
            threads: None,
            simd: Simd::best(),
            // Unlike a mapped file's pages, these cannot be dropped when memory runs short.
            weight_bytes: free_host_bytes().map_or(usize::MAX, |free| free / 8 * 7),
        }
    }
}
