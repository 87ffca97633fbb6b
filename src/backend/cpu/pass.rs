//! Computes each kind of operation for one batch.

use std::collections::HashMap;

use super::attention::KvCache;
use super::delta_net::States;
use super::handover::Remembered;
use super::matmul::Multiplier;
use super::{experts, route, vector};
use crate::backend::{Capacity, Row};
use crate::model::{Gate, Matrix, Op, Routing, Value};

/// One batch on its way through the plan.
pub struct Pass<'a> {
    pub rows: &'a [Row<'a>],
    /// Says which rows are drafts.
    pub capacity: Capacity,
    pub multiplier: Multiplier<'a>,
    pub last_reader: &'a HashMap<Value, Value>,
    pub caches: &'a mut HashMap<Value, KvCache>,
    pub states: &'a mut HashMap<Value, States>,
    pub remembered: &'a mut Remembered,
    /// Those that are still to be read.
    pub values: HashMap<Value, Vec<f32>>,
}

impl Pass<'_> {
    pub fn run<'o>(&mut self, ops: impl IntoIterator<Item = &'o Op>) {
        for op in ops {
            let result = self.compute(op);
            (self.values).retain(|value, _| self.last_reader.get(value) != Some(&op.output()));
            self.values.insert(op.output(), result);
        }
    }

    pub fn keep_last_row(&mut self) {
        let dropped = self.rows.len() - 1;
        for value in self.values.values_mut() {
            value.drain(..value.len() / self.rows.len() * dropped);
        }
        self.rows = &self.rows[dropped..];
    }

    pub fn compute(&mut self, op: &Op) -> Vec<f32> {
        let cores = self.multiplier.cores;
        let read = |value: &Value| self.values[value].as_slice();
        let routes = |routing: &Routing| -> Vec<_> {
            let logits = read(&routing.logits);
            let rows = logits.chunks(logits.len() / self.rows.len());
            cores
                .pool
                .map(rows, |logits| route(logits, routing))
                .concat()
        };
        match op {
            Op::Embed { table, .. } => embed(table, self.rows),
            Op::RmsNorm { input, norm, .. } => vector::rms_norm(read(input), norm),
            Op::MatMul {
                input,
                matrix,
                bias,
                ..
            } => {
                let mut product = self.multiplier.multiply(matrix, read(input));
                let biases = bias.iter().flat_map(|bias| bias.iter().cycle());
                product.iter_mut().zip(biases).for_each(|(x, b)| *x += b);
                product
            }
            Op::Attention {
                query,
                key,
                value,
                gate,
                attention,
                out,
            } => {
                let cache = self
                    .caches
                    .get_mut(out)
                    .expect("each attention has a cache");
                let mut attend = |queries: &[f32]| {
                    cache.attend(cores, self.rows, [queries, read(key), read(value)])
                };
                let alternate = |first: usize| {
                    let heads = read(query).chunks(attention.head_size);
                    heads.skip(first).step_by(2).collect::<Vec<_>>().concat()
                };
                let (queries, gates) = match gate {
                    None => return attend(read(query)),
                    Some(Gate::InQuery) => (alternate(0), alternate(1)),
                    Some(Gate::PerHead(gates)) => (read(query).to_vec(), read(gates).to_vec()),
                };
                let mut attended = attend(&queries);
                vector::apply_gates(&mut attended, &gates);
                attended
            }
            Op::DeltaNet { inputs, net, out } => {
                let states = self.states.entry(*out).or_default();
                states.advance(
                    &cores.pool,
                    net,
                    self.rows,
                    self.capacity,
                    inputs.each_ref().map(read),
                )
            }
            Op::Handover { handover, join, .. } => {
                // A draft step has no rows of the trunk.
                let hidden = (self.values.get(&handover.hidden)).map_or(&[][..], Vec::as_slice);
                let Some(join) = join else {
                    self.remembered.remember(self.rows, handover, hidden);
                    return Vec::new();
                };
                (self.remembered).join(self.rows, (handover, hidden), (join, read(&join.embedded)))
            }
            Op::SwiGlu {
                gate, up, clamp, ..
            } => cores.swiglu(read(gate), read(up), *clamp),
            Op::ExpertGateUp {
                input,
                routing,
                gate,
                up,
                clamp,
                ..
            } => experts::gate_up(
                self.multiplier,
                [gate, up],
                *clamp,
                &routes(routing),
                read(input),
            ),
            Op::ExpertDown {
                input,
                routing,
                down,
                ..
            } => {
                let slots = routes(routing);
                experts::down(self.multiplier, down, &slots, routing.used, read(input))
            }
            Op::Add {
                base,
                delta,
                scale,
                gate,
                ..
            } => {
                let mut sum = read(base).to_vec();
                let mut delta = read(delta).to_vec();
                if let Some(gate) = gate {
                    vector::apply_gates(&mut delta, read(gate));
                }
                vector::add_scaled(&mut sum, *scale, &delta);
                sum
            }
        }
    }
}

fn embed(table: &Matrix, rows: &[Row]) -> Vec<f32> {
    let mut embedded = vec![0.0; rows.len() * table.k()];
    for (row, out) in rows.iter().zip(embedded.chunks_mut(table.k())) {
        (table.tensor.format).decode(&table.tensor.row(row.token as usize), out);
    }
    embedded.iter_mut().for_each(|x| *x *= table.scale);
    embedded
}
