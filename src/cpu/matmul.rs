//! Matrix products. A slot is one row of activations meeting one matrix of a stack; slots are
//! grouped by matrix, so that each piece of the weights is read once for the whole batch.

use std::borrow::Cow;
use std::cell::Cell;
use std::ops::Range;

use super::simd::{FloatTiles, GROUP, Group, LANES};
use super::tile_format::TileFormat;
use super::vector::dot;
use super::weights::{Repacked, Tiled};
use super::{Activations, Cores};
use crate::codegen::{block_scale_field, fp8_row_factor, fp8_unit, round_to_e4m3, round_to_fp4};
use crate::ir::Matrix;

/// Tasks for each thread, so that a slow thread holds up little.
const TASKS_PER_THREAD: usize = 4;
/// A task's sums for a whole batch stay in the cache.
const MOST_TASK_TILES: usize = 32;

thread_local! {
    /// The memory of the last task's sums. A task of one row is too short to allocate its own.
    static SPARE_SUMS: Cell<Vec<f32>> = const { Cell::new(Vec::new()) };
}

#[derive(Clone, Copy)]
pub struct Multiplier<'a> {
    pub cores: &'a Cores,
    pub weights: &'a Repacked,
    pub activations: Activations,
}

/// Some rows of one matrix, for all of its slots.
struct Task<'a> {
    matrix: usize,
    rows: Range<usize>,
    slots: &'a [usize],
}

impl Multiplier<'_> {
    /// One product for each slot, with the matrix of its choice. `input` has a row for each slot,
    /// or one for each run of slots.
    pub fn multiply_slots(self, matrices: &[Matrix], choices: &[usize], input: &[f32]) -> Vec<f32> {
        let (n, k) = (matrices[0].n(), matrices[0].k());
        let slots_per_row = choices.len() / (input.len() / k);
        let mut input = Cow::Borrowed(input);
        if self.activations == Activations::Fp4
            && block_scale_field(&matrices[0].tensor.format).is_some()
        {
            input.to_mut().chunks_mut(k).for_each(round_to_fp4);
        }
        let format = &matrices[0].tensor.format;
        let in_fp8 = self.activations == Activations::Fp8 && fp8_unit(format).is_some();
        if in_fp8 {
            for row in input.to_mut().chunks_mut(k) {
                format.rotation.inspect(|it| it.apply(row));
                round_to_fp8(row, fp8_row_factor(row));
            }
        }
        let tiled = self.weights.find(matrices);
        // Tiles hold the weights as blocks do, and the plain decoder undoes their rotation.
        if let (Some(_), Some(rotation)) = (tiled, matrices[0].tensor.format.rotation) {
            let rows = input.to_mut().chunks_mut(k);
            self.cores.pool.for_each(rows, |row| rotation.apply(row));
        }
        let input = &*input;
        let groups = match tiled.map(|it| it.tile_format) {
            Some(TileFormat::Quantized { .. }) => self.quantize(input),
            _ => Vec::new(),
        };
        let mut by_matrix: Vec<usize> = (0..choices.len()).collect();
        by_matrix.sort_by_key(|&slot| choices[slot]);
        let pool = &self.cores.pool;
        let mut products = pool.filled(choices.len() * n, Cores::PIECE, |_, _| {});
        let (tasks, mut outputs) = self.tasks(choices, &by_matrix, &mut products);
        // Tasks only borrow: freeing another thread's memory takes the allocator's lock.
        let mut left = &mut outputs[..];
        let own = |task: &Task| left.split_off_mut(..task.slots.len()).unwrap_or_default();
        let outputs = Vec::from_iter(tasks.iter().map(own));
        pool.for_each(tasks.into_iter().zip(outputs), |(task, outputs)| {
            let matrix = &matrices[task.matrix];
            let starts = task.slots.iter().map(|slot| slot / slots_per_row * k);
            let sums = match tiled {
                Some(tiled) => self.tiled_sums(tiled, &task, k, starts, (input, &groups)),
                None => {
                    let inputs: Vec<_> = starts.map(|start| &input[start..][..k]).collect();
                    plain_sums(matrix, task.rows, &inputs, in_fp8)
                }
            };
            let rows = sums.chunks(sums.len() / task.slots.len());
            for (output, sums) in outputs.iter_mut().zip(rows) {
                (output.iter_mut().zip(sums)).for_each(|(out, sum)| *out = sum * matrix.scale);
            }
            SPARE_SUMS.set(sums);
        });
        products
    }

    fn quantize(self, input: &[f32]) -> Vec<Group> {
        let Cores { pool, simd } = self.cores;
        pool.filled(
            input.len() / GROUP,
            Cores::PIECE / GROUP,
            |first, groups| {
                simd.quantize(&input[first * GROUP..][..groups.len() * GROUP], groups);
            },
        )
    }

    /// With an output for each slot of each, in their order.
    fn tasks<'a>(
        self,
        choices: &[usize],
        by_matrix: &'a [usize],
        products: &'a mut [f32],
    ) -> (Vec<Task<'a>>, Vec<&'a mut [f32]>) {
        let n = products.len() / choices.len();
        let runs = || by_matrix.chunk_by(|&a, &b| choices[a] == choices[b]);
        let tiles = runs().count() * n.div_ceil(LANES);
        let task_tiles = tiles.div_ceil(TASKS_PER_THREAD * self.cores.pool.threads());
        let task_rows = task_tiles.min(MOST_TASK_TILES) * LANES;
        let mut pieces: Vec<_> = (products.chunks_mut(n))
            .map(|product| product.chunks_mut(task_rows))
            .collect();
        let mut tasks = Vec::with_capacity(runs().count() * n.div_ceil(task_rows));
        let mut outputs = Vec::with_capacity(choices.len() * n.div_ceil(task_rows));
        for slots in runs() {
            for first in (0..n).step_by(task_rows) {
                outputs.extend(slots.iter().filter_map(|&slot| pieces[slot].next()));
                tasks.push(Task {
                    matrix: choices[slots[0]],
                    rows: first..n.min(first + task_rows),
                    slots,
                });
            }
        }
        (tasks, outputs)
    }

    /// For each slot, a sum for every row of the task's tiles. `starts` are the slots' first values.
    fn tiled_sums(
        self,
        tiled: Tiled,
        task: &Task,
        k: usize,
        starts: impl Iterator<Item = usize>,
        (floats, groups): (&[f32], &[Group]),
    ) -> Vec<f32> {
        let (simd, width) = (self.cores.simd, task.rows.len().next_multiple_of(LANES));
        let bytes = &*tiled.tiles(task.matrix, task.rows.clone());
        let mut sums = SPARE_SUMS.take();
        sums.clear();
        sums.resize(task.slots.len() * width, 0.0);
        match *tiled.tile_format {
            TileFormat::Quantized { ref layout, .. } => {
                let input = |start| &groups[start / GROUP..][..k / GROUP];
                let inputs: Vec<_> = starts.map(input).collect();
                simd.multiply(layout, bytes, &inputs, &mut sums);
            }
            TileFormat::Levels(ref levels) => {
                let inputs: Vec<_> = starts.map(|start| &floats[start..][..k]).collect();
                simd.multiply_levels(levels, bytes, &inputs, &mut sums);
            }
            TileFormat::Floats(element) => {
                let tiles = FloatTiles {
                    bytes,
                    element,
                    count: width / LANES,
                    tile_bytes: tiled.tile_format.tile_bytes(k),
                    steps: k,
                };
                let inputs: Vec<_> = starts.map(|start| &floats[start..][..k]).collect();
                simd.accumulate(tiles, &inputs, &mut sums, width);
            }
        }
        sums
    }
}

fn round_to_fp8(values: &mut [f32], factor: f32) {
    (values.iter_mut()).for_each(|it| *it = round_to_e4m3(*it * factor) / factor);
}

/// The reference: each row of weights is decoded from the file, and then meets every input.
fn plain_sums(matrix: &Matrix, rows: Range<usize>, inputs: &[&[f32]], in_fp8: bool) -> Vec<f32> {
    let tensor = &matrix.tensor;
    let mut sums = vec![0.0; inputs.len() * rows.len()];
    let mut weights = vec![0.0; matrix.k()];
    for (column, row) in rows.clone().enumerate() {
        if in_fp8 {
            tensor.format.decode_rotated(&tensor.row(row), &mut weights);
            // A card takes one power of two for the whole matrix, which differs only for tiny weights.
            let factor = fp8_row_factor(&weights).log2().floor().exp2();
            round_to_fp8(&mut weights, factor);
        } else {
            tensor.format.decode(&tensor.row(row), &mut weights);
        }
        for (sum, input) in sums[column..].iter_mut().step_by(rows.len()).zip(inputs) {
            *sum = dot(&weights, input);
        }
    }
    sums
}
