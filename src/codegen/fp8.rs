//! Weights and activations in E4M3, for the tensor cores of cards with FP8.

use super::balance::largest_weight;
use crate::spec::Format;

const LARGEST: f32 = 448.0;

/// The power of two that brings a format's weights, as a card holds them, into E4M3's range. Wider
/// floats have none: a file keeps those for matrices that need their precision, such as routers.
pub fn fp8_unit(format: &Format) -> Option<f32> {
    let largest = largest_weight(format).filter(|_| !format.is_float() || format.block_bytes == 1)?;
    let exponent = (LARGEST / largest).log2().floor();
    // The kernels apply it in `f16`, to weights in `f16`.
    (largest < 65_504.0 && exponent < 15.0).then(|| exponent.exp2())
}

/// The nearest of E4M3's values.
pub fn round_to_e4m3(value: f32) -> f32 {
    let binade = f32::from_bits(value.to_bits() & 0x7F80_0000);
    let last_place = binade.max(1.0 / 64.0) / 8.0;
    ((value / last_place).round_ties_even() * last_place).clamp(-LARGEST, LARGEST)
}

/// What `gemm/arrange.cu.tera` multiplies a row of activations by.
pub fn fp8_row_factor(row: &[f32]) -> f32 {
    LARGEST / row.iter().fold(1e-30, |top: f32, it| top.max(it.abs()))
}
