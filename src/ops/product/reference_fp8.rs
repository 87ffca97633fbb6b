//! The reference's sums for kernels that round both sides to E4M3.
//!
//! They round by way of `f16`, so a value close to a tie may go either way. The bound allows for that,
//! and for sums in fewer bits than `f32` has. It does not allow for the rounding itself.

use crate::codegen::{fp8_row_factor, fp8_unit, round_to_e4m3};
use crate::ir::Bounded;
use crate::spec::Format;
use crate::tune::weights_and_sizes;

/// What a value can be off by in `f16`, relative to its size.
const DOUBT: f32 = 1.0 / 512.0;

/// Hopper cuts each product off 13 bits below the running sum. Times the root of a row's length, this
/// is a sum's allowed error, relative to the root of its terms' summed squares.
const TOLERANCE: f64 = 1.5e-3;

/// A rounded value, and how far from it the other one lies if it is close to a tie.
#[derive(Clone, Copy)]
struct Rounded {
    value: f32,
    gap: f32,
}

impl Rounded {
    fn new(value: f32, size: f32, factor: f32) -> Self {
        let round = |value: f32| round_to_e4m3(value * factor) / factor;
        Self {
            value: round(value),
            gap: round(value + DOUBT * size) - round(value - DOUBT * size),
        }
    }
}

pub struct Fp8Sums<'a> {
    format: &'a Format,
    factor: f32,
    rows: Vec<Vec<Rounded>>,
}

impl<'a> Fp8Sums<'a> {
    /// On the device, the weights have been multiplied by `factor`.
    pub fn new(format: &'a Format, factor: f32, activations: &[f32], k: usize) -> Self {
        let round = |row: &[f32]| {
            let factor = fp8_row_factor(row);
            Vec::from_iter(row.iter().map(|&it| Rounded::new(it, it.abs(), factor)))
        };
        Self {
            format,
            factor: factor * fp8_unit(format).unwrap_or(1.0),
            rows: activations.chunks(k).map(round).collect(),
        }
    }

    /// A row of blocks times each row of activations.
    pub fn of(&self, blocks: &[u8]) -> Vec<Bounded> {
        let k = self.rows[0].len();
        let (weights, sizes) = weights_and_sizes(self.format, blocks, k);
        let round = |(&weight, size)| Rounded::new(weight, size, self.factor);
        let weights = Vec::from_iter(weights.iter().zip(sizes).map(round));
        let dot = |row: &Vec<Rounded>| {
            let (mut value, mut squares, mut doubts) = (0.0, 0.0, 0.0);
            for (w, x) in weights.iter().zip(row) {
                let term = f64::from(w.value) * f64::from(x.value);
                value += term;
                squares += term * term;
                doubts +=
                    f64::from(w.gap * (x.value.abs() + x.gap) + w.value.abs() * x.gap).powi(2);
            }
            Bounded {
                value,
                error: TOLERANCE * (k as f64 * squares).sqrt() + 3.0 * f64::sqrt(doubts),
            }
        };
        self.rows.iter().map(dot).collect()
    }
}
