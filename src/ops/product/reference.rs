//! A product's operands drawn at random, and its result worked out plainly in `f64`, with a bound
//! on each element's error.

use fastrand::Rng;
use rayon::prelude::*;

use super::choices::Choices;
use super::reference_fp8::Fp8Sums;
use super::{MatrixShape, Pairing, Product, Reach};
use crate::codegen::{TILE_ROWS, round_to_fp4};
use crate::ir::{Bounded, Scalar};
use crate::spec::{Input, Operation, Precision};
use crate::tune::{
    Activations, make_subnormal, random_blocks_near, random_values, usual_size, weights_and_sizes,
};

/// Weights repeat after this many rows, which keeps the reference cheap for any size of matrix. It
/// is a prime number of tiles, so that no likely stride hides behind it.
pub const PERIOD: usize = 17 * TILE_ROWS;

pub const EPSILON: f32 = 1e-3;

/// A sum's allowed error, relative to the root of its terms' summed squares. `f32` arithmetic errs
/// by about 1e-6 of that. Rounding each weight, scale and activation to `f16` errs by about 4e-4.
const F32_TOLERANCE: f64 = 2e-5;
const F16_TOLERANCE: f64 = 3e-3;
/// With both in two parts, what is left is that the tensor cores cut their sums off and do not round them.
const SPLIT_TOLERANCE: f64 = 5e-4;

pub struct MatrixData {
    /// [`PERIOD`] rows.
    pub blocks: Vec<u8>,
    /// One for each expert, or just one.
    pub scales: Vec<f32>,
    /// A row for each of `scales`.
    pub bias: Option<Vec<f32>>,
}

/// Everything that one call reads.
pub struct Case {
    pub product: Product,
    pub tokens: usize,
    /// A timed call repeats the tokens up to this many.
    pub timed_tokens: usize,
    pub matrices: Vec<MatrixData>,
    pub input: Vec<f32>,
    pub gain: Vec<f32>,
    /// Those of the epilogue.
    pub operands: Vec<Vec<f32>>,
    pub choices: Choices,
    /// The experts that are chosen at all. The device holds their matrices one after another.
    pub chosen: Vec<u32>,
    /// The input after its gain, and after the weights' rotation.
    activations: Activations,
}

impl Case {
    pub fn for_tuning(product: &Product) -> Self {
        /// Enough for a second, ragged block of the widest kernel. More would only slow the reference.
        const MOST_CHECKED: usize = 269;
        /// So a product as long as a vocabulary is checked on fewer tokens, but on this many at least.
        const MOST_OUTPUTS: usize = 1 << 22;
        const FEWEST_CHECKED: usize = 35;
        let affordable = MOST_OUTPUTS / (product.slots() * product.outputs().iter().sum::<usize>());
        let tokens = product
            .m
            .min(affordable.clamp(FEWEST_CHECKED, MOST_CHECKED));
        Self {
            timed_tokens: product.m,
            ..Self::new(product, tokens, 1.0, 1)
        }
    }

    /// Some activations reach `peak`, and the rest 1.
    pub fn new(product: &Product, tokens: usize, peak: f32, seed: u64) -> Self {
        let rng = &mut Rng::with_seed(seed);
        let (k, n) = (product.k, product.matrices[0].n);
        let gain = if product.norm {
            random_values(k, 0.5..2.0, rng)
        } else {
            vec![1.0; k]
        };
        let operand = |reach: &Reach| match reach {
            Reach::Element => random_values(tokens * n, -1.0..1.0, rng),
            Reach::Token => random_values(tokens, -2.0..2.0, rng),
            Reach::Row => random_values(n, -1.0..1.0, rng),
        };
        let operands = product.epilogue.operands.iter().map(operand).collect();
        // Where a rotation mixes groups, a peak in one would drown the others in its rounding.
        let mixes_groups = product.rotation().is_some_and(|it| it.size > 32);
        let peak = if mixes_groups { 1.0 } else { peak };
        let activations = Activations::new(tokens * product.inputs() * k, peak, rng);
        let mut input = activations.exact.clone();
        if let Some(rotation) = product.rotation() {
            rotation.apply(&mut input);
        }
        let input = input.iter().zip(gain.iter().cycle());

        let choices =
            (product.experts).map_or_else(Choices::default, |it| Choices::new(it, tokens, rng));
        let mut chosen = choices.ids.clone();
        chosen.sort_unstable();
        chosen.dedup();
        Self {
            product: product.clone(),
            tokens,
            timed_tokens: tokens,
            matrices: product
                .matrices
                .iter()
                .map(|it| MatrixData::new(product, it, 1.0, rng))
                .collect(),
            input: input.map(|(value, gain)| value / gain).collect(),
            gain,
            operands,
            choices,
            chosen,
            activations,
        }
    }

    /// Draws the weights again with `factor` in their floats, and its inverse in the matrices' scales.
    #[cfg(test)]
    pub fn scale_weights(&mut self, factor: f32) {
        let (rng, product) = (&mut Rng::with_seed(2), &self.product);
        let draw = |shape| MatrixData::new(product, shape, factor, rng);
        self.matrices = product.matrices.iter().map(draw).collect();
    }

    /// Gives every fifth row subnormal `f16`s alone, so that no larger scale hides their loss.
    pub fn add_subnormals(&mut self) {
        for (shape, data) in self.product.matrices.iter().zip(&mut self.matrices) {
            let row_bytes = data.blocks.len() / PERIOD;
            for row in data.blocks.chunks_mut(row_bytes).skip(1).step_by(5) {
                make_subnormal(&shape.format, row);
            }
        }
    }

    /// Each output, for a kernel of that precision. On the device, the matrices have these `factors`.
    pub fn expected(&self, precision: Precision, factors: &[f32]) -> Vec<Vec<Bounded>> {
        let product = &self.product;
        let sums: Vec<_> = (product.matrices.iter().zip(&self.matrices).zip(factors))
            .map(|((shape, data), &factor)| self.row_sums(shape, &data.blocks, precision, factor))
            .collect();
        let inverse_rms: Vec<f64> = (self.input.chunks(product.k * product.inputs()))
            .map(|row| row.iter().map(|&x| f64::from(x).powi(2)).sum::<f64>() / row.len() as f64)
            .map(|mean| {
                if product.norm {
                    (mean + f64::from(EPSILON)).sqrt().recip()
                } else {
                    1.0
                }
            })
            .collect();
        let used = product.experts.map_or(1, |experts| experts.used);

        let is_shared = |slot| slot == used;
        let projected = |matrix: usize, token: usize, slot: usize, row: usize| {
            let (matrix, id, slab) = match self.choices.ids.get(token * used + slot) {
                _ if is_shared(slot) => (product.tables() + matrix, 0, 0),
                Some(&id) => (matrix, id, self.slab_of(id)),
                None => (matrix, 0, 0),
            };
            let rows_before = slab * product.matrices[matrix].n.next_multiple_of(TILE_ROWS);
            let input_row = token * product.inputs() + slot % product.inputs();
            let data = &self.matrices[matrix];
            let sum = sums[matrix][(rows_before + row) % PERIOD][input_row];
            let bias = data.bias.as_ref().map_or(0.0, |bias| {
                bias[id as usize * product.matrices[matrix].n + row]
            });
            sum.times(inverse_rms[token] * f64::from(data.scales[id as usize]))
                .plus(Bounded::exactly(bias))
        };
        let element = |output: usize, n: usize, index: usize| {
            let (row, slot, token) = (
                index % n,
                index / n % product.slots(),
                index / n / product.slots(),
            );
            let finish = |expression: &Scalar, sums: &[Bounded]| {
                expression.bounded(&|operand| match operand.checked_sub(sums.len()) {
                    None => sums[operand],
                    Some(own) => Bounded::exactly(
                        self.operands[own][match product.epilogue.operands[own] {
                            Reach::Element => index,
                            Reach::Token => token,
                            Reach::Row => row,
                        }],
                    ),
                })
            };
            let (result, shared) = (&product.epilogue.result, product.epilogue.shared.as_ref());
            let weighed = |slot| match shared.filter(|_| is_shared(slot)) {
                Some(weight) => {
                    finish(weight, &[Bounded::default()]).by(projected(0, token, slot, row))
                }
                None => projected(0, token, slot, row)
                    .times(self.choices.shares[token * used + slot].into()),
            };
            match product.operation {
                Operation::Matmul if output > 0 => projected(output, token, slot, row),
                Operation::Matmul | Operation::MoeMatmul => {
                    finish(result, &[projected(output, token, slot, row)])
                }
                Operation::GateUp | Operation::MoeGateUp => finish(
                    shared.filter(|_| is_shared(slot)).unwrap_or(result),
                    &[0, 1].map(|matrix| projected(matrix, token, slot, row)),
                ),
                Operation::MoeDown => finish(
                    result,
                    &[(0..product.sources())
                        .map(weighed)
                        .fold(Bounded::default(), Bounded::plus)],
                ),
            }
        };
        let output = |(output, n): (usize, usize)| {
            let indexes = (0..self.tokens * product.slots() * n).into_par_iter();
            let mut values: Vec<_> = indexes.map(|index| element(output, n, index)).collect();
            if product.pairing == Some(Pairing::HandsOn) {
                values.chunks_mut(n).for_each(allow_for_f16);
            }
            values
        };
        product
            .outputs()
            .into_iter()
            .enumerate()
            .map(output)
            .collect()
    }

    /// Where an expert's matrix lies among those on the device. The unchosen share the others'.
    pub fn slab_of(&self, id: u32) -> usize {
        self.chosen.binary_search(&id).unwrap_or(0)
    }

    /// For each row of weights that the device holds, its product with each row of input.
    fn row_sums(
        &self,
        shape: &MatrixShape,
        blocks: &[u8],
        precision: Precision,
        factor: f32,
    ) -> Vec<Vec<Bounded>> {
        let (format, k) = (&shape.format, self.product.k);
        let rows = blocks
            .par_chunks(blocks.len() / PERIOD)
            .take(shape.n.next_multiple_of(TILE_ROWS) * self.chosen.len().max(1));
        let mut in_fp4;
        let (activations, tolerance) = match precision.input_of(format) {
            None => (&self.activations.exact, F32_TOLERANCE),
            Some(Input::Int8) => (&self.activations.rounded, F32_TOLERANCE),
            Some(Input::F16) if self.product.splits() => (&self.activations.exact, SPLIT_TOLERANCE),
            Some(Input::F16) => (&self.activations.exact, F16_TOLERANCE),
            Some(Input::Fp8) => {
                let sums = Fp8Sums::new(format, factor, &self.activations.exact, k);
                return rows.map(|row| sums.of(row)).collect();
            }
            Some(Input::Fp4) => {
                let gained = self.input.iter().zip(self.gain.iter().cycle());
                in_fp4 = Vec::from_iter(gained.map(|(value, gain)| value * gain));
                in_fp4.chunks_mut(k).for_each(round_to_fp4);
                (&in_fp4, F32_TOLERANCE)
            }
        };
        let sums_of = |row: &[u8]| {
            let (weights, sizes) = weights_and_sizes(format, row, k);
            let (weights, sizes) = (weights.as_chunks().0, sizes.as_chunks().0);
            let dot = |x: &[f32]| {
                // Four sums at once, since each addition waits for the one before.
                let (mut values, mut squares) = ([0.0; 4], [0.0; 4]);
                for ((weights, sizes), x) in weights.iter().zip(sizes).zip(x.as_chunks().0) {
                    let [weights, sizes, x]: [&[f32; 4]; 3] = [weights, sizes, x];
                    for i in 0..4 {
                        values[i] += f64::from(weights[i]) * f64::from(x[i]);
                        squares[i] += (f64::from(sizes[i]) * f64::from(x[i])).powi(2);
                    }
                }
                Bounded {
                    value: values.iter().sum(),
                    error: tolerance * f64::sqrt(squares.iter().sum()),
                }
            };
            activations.chunks(k).map(dot).collect()
        };
        rows.map(sums_of).collect()
    }
}

/// Widens the bounds of a row that is handed on by its rounding. See `gemm/handed.cuh.tera`.
fn allow_for_f16(row: &mut [Bounded]) {
    let size = |it: &Bounded| it.value.abs() + it.error;
    let top = row.iter().map(size).fold(0.0, f64::max);
    for it in row {
        it.error += (size(it) * 0.5f64.powi(11)).max(top * 0.5f64.powi(24));
    }
}

impl MatrixData {
    fn new(product: &Product, shape: &MatrixShape, factor: f32, rng: &mut Rng) -> Self {
        let size = factor * usual_size(&shape.format);
        let blocks = random_blocks_near(&shape.format, PERIOD * product.k, size, rng);
        // Sums near 1 reach the bend of SiLU, and leave biases and residuals their weight.
        let mut tile = vec![0.0; TILE_ROWS * product.k];
        shape
            .format
            .decode(&blocks[..blocks.len() / PERIOD * TILE_ROWS], &mut tile);
        let typical = (tile.iter().map(|it| it * it).sum::<f32>() / TILE_ROWS as f32).sqrt();
        let experts = product.experts.map_or(1, |experts| experts.count);
        Self {
            blocks,
            scales: (0..experts)
                .map(|_| (0.5 + 2.0 * rng.f32()) / typical.max(1e-20))
                .collect(),
            bias: shape
                .bias
                .then(|| random_values(experts * shape.n, -0.5..0.5, rng)),
        }
    }
}
