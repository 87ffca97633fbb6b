//! DeltaNet on the CPU, one row after another.

use super::DeltaNet;
use crate::cpu::pool::Pool;
use crate::cpu::vector::{add_scaled, dot, rms_norm, sigmoid, silu};
use crate::ops::Batch;

/// Channels of the convolution in one thread's task.
const TASK_CHANNELS: usize = 512;

struct State<'a> {
    /// The last `taps - 1` inputs of the convolution, oldest first.
    window: &'a mut [f32],
    /// `[value head][key index][value index]`.
    matrices: &'a mut [f32],
}

/// `inputs` are u, z, beta and alpha.
pub fn advance(net: &DeltaNet, batch: Batch, inputs: &[&[f32]]) -> Vec<f32> {
    let (count, shape) = (batch.rows.len(), net.shape);
    let (window, matrices) = batch
        .kept
        .slot()
        .split_at_mut((shape.taps - 1) * shape.channels());
    let mut state = State { window, matrices };
    let step = |row: usize| {
        let own = [0, 1, 2, 3].map(|index| {
            let width = inputs[index].len() / count;
            &inputs[index][row * width..][..width]
        });
        state.step(&batch.cpu.cores.pool, net, own)
    };
    (0..count).flat_map(step).collect()
}

impl State<'_> {
    fn step(&mut self, pool: &Pool, net: &DeltaNet, [u, z, beta, alpha]: [&[f32]; 4]) -> Vec<f32> {
        let size = net.shape.head_size;
        let mut mixed = self.convolve(pool, net, u);
        let (directions, values) = mixed.split_at_mut(2 * net.shape.key_heads * size);
        for head in directions.chunks_mut(size) {
            let scale = 1.0 / (dot(head, head) + net.norm.epsilon).sqrt();
            head.iter_mut().for_each(|x| *x *= scale);
        }
        let (queries, keys) = directions.split_at(net.shape.key_heads * size);
        let heads = (self.matrices.chunks_mut(size * size)).zip(values.chunks(size));
        let read = pool.map(heads.enumerate(), |(head, (matrix, value))| {
            let [query, key] =
                [queries, keys].map(|it| &it[net.shape.key_head(head) * size..][..size]);
            let decay =
                (net.decay_rates[head] * softplus(alpha[head] + net.alpha_bias[head])).exp();
            matrix.iter_mut().for_each(|x| *x *= decay);
            let errors = value.iter().zip(recall(matrix, key));
            let rate = sigmoid(beta[head]);
            let delta: Vec<f32> = errors.map(|(new, old)| rate * (new - old)).collect();
            for (row, &key) in matrix.chunks_mut(size).zip(key) {
                add_scaled(row, key, &delta);
            }
            Vec::from_iter((recall(matrix, query).into_iter()).map(|x| x / (size as f32).sqrt()))
        });
        let normed = rms_norm(&read.concat(), &net.norm);
        normed.iter().zip(z).map(|(x, &z)| x * silu(z)).collect()
    }

    fn convolve(&mut self, pool: &Pool, net: &DeltaNet, input: &[f32]) -> Vec<f32> {
        let channel = |(channel, taps): (usize, &[f32])| {
            let history = self.window.iter().skip(channel).step_by(input.len());
            let history = history.chain([&input[channel]]);
            silu(history.zip(taps).map(|(x, tap)| x * tap).sum())
        };
        let mut mixed = vec![0.0; input.len()];
        let pieces = (mixed.chunks_mut(TASK_CHANNELS)).zip((0..).step_by(TASK_CHANNELS));
        pool.for_each(pieces, |(mixed, first)| {
            let channels = net
                .convolution
                .chunks(net.shape.taps)
                .enumerate()
                .skip(first);
            (mixed.iter_mut().zip(channels)).for_each(|(out, it)| *out = channel(it));
        });
        if let Some(kept) = self.window.len().checked_sub(input.len()) {
            self.window.copy_within(input.len().., 0);
            self.window[kept..].copy_from_slice(input);
        }
        mixed
    }
}

/// What `matrix` holds under `key`.
fn recall(matrix: &[f32], key: &[f32]) -> Vec<f32> {
    let mut sum = vec![0.0; key.len()];
    for (row, &key) in matrix.chunks(key.len()).zip(key) {
        add_scaled(&mut sum, key, row);
    }
    sum
}

fn softplus(x: f32) -> f32 {
    x.max(0.0) + (-x.abs()).exp().ln_1p()
}
