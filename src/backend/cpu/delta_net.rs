//! Gated DeltaNet, as [`DeltaNet`] describes it, one row after another.

use std::collections::HashMap;

use super::pool::Pool;
use super::vector::{add_scaled, dot, rms_norm, sigmoid, silu};
use crate::backend::{Capacity, Row, not_drafts, runs};
use crate::error::Result;
use crate::model::DeltaNet;
use crate::state_digest::{StateDigest, StatePart};

/// Channels of the convolution in one thread's task.
const TASK_CHANNELS: usize = 512;

/// One layer's state, by slot.
#[derive(Default)]
pub struct States {
    slots: HashMap<u32, State>,
    drafts: HashMap<u32, Drafts>,
}

#[derive(Clone)]
struct State {
    /// The last `taps - 1` inputs of the convolution, oldest first.
    window: Vec<f32>,
    /// `[value head][key index][value index]`.
    matrices: Vec<f32>,
}

/// The state before the drafts of a slot's last step, and their inputs.
struct Drafts {
    before: State,
    inputs: Vec<[Vec<f32>; 4]>,
}

impl States {
    /// `inputs` are u, z, beta and alpha. `capacity` says which rows are drafts.
    pub fn advance(
        &mut self,
        pool: &Pool,
        net: &DeltaNet,
        rows: &[Row],
        capacity: Capacity,
        inputs: [&[f32]; 4],
    ) -> Vec<f32> {
        let mut inputs = inputs.map(|input| input.chunks(input.len() / rows.len()));
        let mut next = || (inputs.each_mut()).map(|rows| rows.next().unwrap_or_default());
        let mut out = Vec::new();
        for (run, drafts) in runs(rows, capacity) {
            let slot = run[0].slot;
            if run[0].position == 0 {
                self.slots.remove(&slot);
            }
            self.drafts.remove(&slot);
            let state = self.slots.entry(slot).or_insert_with(|| State {
                window: vec![0.0; (net.taps - 1) * net.channels()],
                matrices: vec![0.0; net.value_heads * net.head_size * net.head_size],
            });
            for index in 0..run.len() {
                let own = next();
                if index + drafts >= run.len() {
                    let stash = self.drafts.entry(slot).or_insert_with(|| Drafts {
                        before: state.clone(),
                        inputs: Vec::new(),
                    });
                    stash.inputs.push(own.map(<[f32]>::to_vec));
                }
                out.extend(state.step(pool, net, own));
            }
        }
        out
    }

    pub fn take_back(
        &mut self,
        pool: &Pool,
        net: &DeltaNet,
        slot: u32,
        count: usize,
    ) -> Result<()> {
        let drafts = self.drafts.get_mut(&slot);
        let Some(Drafts { before, inputs }) = drafts.filter(|it| count <= it.inputs.len()) else {
            return Err(not_drafts(count));
        };
        inputs.truncate(inputs.len() - count);
        let mut state = before.clone();
        for own in inputs {
            state.step(pool, net, own.each_ref().map(Vec::as_slice));
        }
        self.slots.insert(slot, state);
        Ok(())
    }

    pub fn copy_slot(&mut self, from: u32, to: u32) {
        self.drafts.remove(&to);
        match self.slots.get(&from).cloned() {
            Some(state) => self.slots.insert(to, state),
            None => self.slots.remove(&to),
        };
    }

    pub fn digest(&self, slot: u32, digest: &mut StateDigest) {
        let state = self.slots.get(&slot);
        let window = state.map(|it| bytemuck::cast_slice(&it.window));
        digest.add(StatePart::Convolution, window);
        let matrices = state.map(|it| bytemuck::cast_slice(&it.matrices));
        digest.add(StatePart::Recurrent, matrices);
    }

    #[cfg(test)]
    pub fn stored(&mut self) -> impl Iterator<Item = &mut [u8]> {
        let states = self.slots.values_mut();
        let parts = states.flat_map(|State { window, matrices }| [window, matrices]);
        parts.map(|part| bytemuck::cast_slice_mut(part))
    }
}

impl State {
    fn step(&mut self, pool: &Pool, net: &DeltaNet, [u, z, beta, alpha]: [&[f32]; 4]) -> Vec<f32> {
        let size = net.head_size;
        let mut mixed = self.convolve(pool, net, u);
        let (directions, values) = mixed.split_at_mut(2 * net.key_heads * size);
        for head in directions.chunks_mut(size) {
            let scale = 1.0 / (dot(head, head) + net.norm.epsilon).sqrt();
            head.iter_mut().for_each(|x| *x *= scale);
        }
        let (queries, keys) = directions.split_at(net.key_heads * size);
        let heads = (self.matrices.chunks_mut(size * size)).zip(values.chunks(size));
        let read = pool.map(heads.enumerate(), |(head, (matrix, value))| {
            let [query, key] = [queries, keys].map(|it| &it[net.key_head(head) * size..][..size]);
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
        self.window.extend(input);
        let channel = |(channel, taps): (usize, &[f32])| {
            let history = self.window[channel..].iter().step_by(input.len());
            silu(history.zip(taps).map(|(x, tap)| x * tap).sum())
        };
        let mut mixed = vec![0.0; input.len()];
        let pieces = (mixed.chunks_mut(TASK_CHANNELS)).zip((0..).step_by(TASK_CHANNELS));
        pool.for_each(pieces, |(mixed, first)| {
            let channels = net.convolution.chunks(net.taps).enumerate().skip(first);
            (mixed.iter_mut().zip(channels)).for_each(|(out, it)| *out = channel(it));
        });
        self.window.drain(..input.len());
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
