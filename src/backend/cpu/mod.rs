//! Executes a plan on the CPU's threads, one operation after another, straight from the mapped
//! file. It is the reference for the other back ends.
//!
//! A value is its rows, one after another. No sum's order depends on the batch or on the threads,
//! so a row's result is always the same to the bit.

mod attention;
mod delta_net;
mod experts;
mod matmul;
mod sampling;
mod vector;

use std::collections::HashMap;
use std::fs;

use rayon::prelude::*;

use super::{Backend, Capacity, Draft, Output, PAGE, Phase, Row, check_rows};
use crate::error::{Error, Result};
use crate::library::{StateDigest, StatePart};
use crate::model::{Gate, Matrix, Op, Plan, Routing, Value};
use attention::KvCache;
use delta_net::States;
pub use experts::route;
pub use sampling::sample;

/// Enough rows that decoding the weights is a small part of a batch's cost.
const BATCH_ROWS: usize = 128;

/// What quantized weights are multiplied with. Float weights always take `f32`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Activations {
    /// Rounded to 8 bits, with an `f32` scale for each 32 values.
    Int8,
    /// Not rounded: the exact reference.
    F32,
}

pub struct CpuBackend {
    plan: Plan,
    activations: Activations,
    context: usize,
    capacity: Capacity,
    /// For each value, the output of the last operation that reads it.
    last_reader: HashMap<Value, Value>,
    /// By the output of their attention operation.
    caches: HashMap<Value, KvCache>,
    /// By the output of their DeltaNet operation.
    states: HashMap<Value, States>,
    /// The head's input and output in the last run.
    hidden: Vec<f32>,
    logits: Vec<f32>,
}

impl CpuBackend {
    pub fn new(plan: Plan, capacity: Capacity, activations: Activations) -> Result<Self> {
        if capacity.sequences == 0 || capacity.context == Some(0) {
            let message = "the context and the number of sequences must be at least 1";
            return Err(Error::Usage(message.into()));
        }
        let context = (capacity.context).unwrap_or_else(|| default_context(&plan, capacity));
        let cache = |op: &Op| match op {
            Op::Attention { attention, out, .. } => Some((
                *out,
                KvCache::new(attention, capacity.kv, context, batch_rows(capacity)),
            )),
            _ => None,
        };
        let caches = plan.trunk.iter().filter_map(cache).collect();
        let last_reader = (plan.trunk.iter().chain(&plan.head))
            .flat_map(|op| op.inputs().into_iter().map(|input| (input, op.output())))
            .collect();
        Ok(Self {
            plan,
            activations,
            context,
            capacity,
            last_reader,
            caches,
            states: HashMap::new(),
            hidden: Vec::new(),
            logits: Vec::new(),
        })
    }

    fn forward(&mut self, phase: Phase, rows: &[Row], wants_logits: bool) -> Vec<f32> {
        let draft = match phase {
            Phase::Prefill => Draft::None,
            Phase::Decode => self.capacity.draft,
        };
        let mut pass = Pass {
            rows,
            capacity: Capacity {
                draft,
                ..self.capacity
            },
            activations: self.activations,
            last_reader: &self.last_reader,
            caches: &mut self.caches,
            states: &mut self.states,
            values: HashMap::new(),
        };
        pass.run(&self.plan.trunk);
        if !wants_logits {
            return Vec::new();
        }
        if phase == Phase::Prefill {
            pass.keep_last_row();
        }
        self.hidden = pass.values[&self.plan.head[0].inputs()[0]].clone();
        pass.run(&self.plan.head);
        pass.values.remove(&self.plan.logits).unwrap_or_default()
    }

    /// All the memory that holds state or outputs.
    #[cfg(test)]
    pub fn stored(&mut self) -> Vec<&mut [u8]> {
        let outputs = [&mut self.logits, &mut self.hidden].map(|it| bytemuck::cast_slice_mut(it));
        (outputs.into_iter())
            .chain(self.caches.values_mut().flat_map(KvCache::stored))
            .chain(self.states.values_mut().flat_map(States::stored))
            .collect()
    }
}

impl Backend for CpuBackend {
    fn device_name(&self) -> &str {
        "CPU"
    }

    fn context(&self) -> usize {
        self.context
    }

    fn needs_slots(&self) -> bool {
        self.plan.needs_slots()
    }

    fn max_rows(&self, _: Phase) -> usize {
        batch_rows(self.capacity)
    }

    fn run(&mut self, phase: Phase, rows: &[Row], output: Output) -> Result<Vec<u32>> {
        self.logits.clear();
        let (most, vocabulary) = (self.max_rows(phase), self.plan.vocabulary());
        check_rows(rows, most, vocabulary, self.context, self.capacity)?;
        let wants_logits = !matches!(output, Output::Nothing);
        // From inside the pool, a parallel loop starts without putting its caller to sleep.
        self.logits = rayon::scope(|_| self.forward(phase, rows, wants_logits));
        let Output::Tokens(samplings) = output else {
            return Ok(Vec::new());
        };
        let logits = self.logits.par_chunks(self.plan.vocabulary());
        let output_rows = &rows[rows.len() - logits.len()..];
        Ok((logits.zip(samplings).zip(output_rows))
            .map(|((logits, sampling), row)| sample(logits, sampling, row.position))
            .collect())
    }

    fn logits(&mut self) -> Result<Vec<f32>> {
        Ok(self.logits.clone())
    }

    fn copy_slot(&mut self, from: u32, to: u32) -> Result<()> {
        (self.caches.values_mut()).for_each(|it| it.copy_slot(from as usize, to as usize));
        (self.states.values_mut()).for_each(|it| it.copy_slot(from, to));
        Ok(())
    }

    fn copy_page(&mut self, from: u32, to: u32) -> Result<()> {
        (self.caches.values_mut()).for_each(|it| it.copy_page(from as usize, to as usize));
        Ok(())
    }

    fn take_back(&mut self, slot: u32, count: usize) -> Result<()> {
        for op in &self.plan.trunk {
            if let Op::DeltaNet { net, out, .. } = op {
                let states = self.states.entry(*out).or_default();
                states.take_back(net, slot, count)?;
            }
        }
        Ok(())
    }

    fn digest(&mut self, last: &Row, output: Option<usize>, to: &mut StateDigest) -> Result<()> {
        let rows = self.logits.len() / self.plan.vocabulary();
        let row = output.filter(|&row| row < rows);
        for (part, values) in [
            (StatePart::Logits, &self.logits),
            (StatePart::Hidden, &self.hidden),
        ] {
            let own = row.and_then(|row| values.chunks(values.len() / rows).nth(row));
            to.add(part, own.map(bytemuck::cast_slice));
        }
        for out in self.plan.trunk.iter().map(Op::output) {
            if let Some(cache) = self.caches.get(&out) {
                cache.digest(last, to);
            } else if let Some(states) = self.states.get(&out) {
                states.digest(last.slot, to);
            }
        }
        Ok(())
    }
}

/// One batch on its way through the plan.
struct Pass<'a> {
    rows: &'a [Row<'a>],
    /// Says which rows are drafts.
    capacity: Capacity,
    activations: Activations,
    last_reader: &'a HashMap<Value, Value>,
    caches: &'a mut HashMap<Value, KvCache>,
    states: &'a mut HashMap<Value, States>,
    /// Those that are still to be read.
    values: HashMap<Value, Vec<f32>>,
}

impl Pass<'_> {
    fn run(&mut self, ops: &[Op]) {
        for op in ops {
            let result = self.compute(op);
            (self.values).retain(|value, _| self.last_reader.get(value) != Some(&op.output()));
            self.values.insert(op.output(), result);
        }
    }

    fn keep_last_row(&mut self) {
        let dropped = self.rows.len() - 1;
        for value in self.values.values_mut() {
            value.drain(..value.len() / self.rows.len() * dropped);
        }
        self.rows = &self.rows[dropped..];
    }

    fn compute(&mut self, op: &Op) -> Vec<f32> {
        let read = |value: &Value| self.values[value].as_slice();
        let routes = |routing: &Routing| -> Vec<_> {
            let logits = read(&routing.logits);
            (logits.chunks(logits.len() / self.rows.len()))
                .flat_map(|logits| route(logits, routing))
                .collect()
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
                let mut product = matmul::multiply(matrix, read(input), self.activations);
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
                cache.append(self.rows, read(key), read(value));
                let alternate = |first: usize| {
                    let heads = read(query).chunks(attention.head_size);
                    heads.skip(first).step_by(2).collect::<Vec<_>>().concat()
                };
                let (queries, gates) = match gate {
                    None => return cache.attend(self.rows, read(query)),
                    Some(Gate::InQuery) => (alternate(0), alternate(1)),
                    Some(Gate::PerHead(gates)) => (read(query).to_vec(), read(gates).to_vec()),
                };
                let mut attended = cache.attend(self.rows, &queries);
                vector::apply_gates(&mut attended, &gates);
                attended
            }
            Op::DeltaNet { inputs, net, out } => {
                let states = self.states.entry(*out).or_default();
                states.advance(net, self.rows, self.capacity, inputs.each_ref().map(read))
            }
            Op::SwiGlu {
                gate, up, clamp, ..
            } => vector::swiglu(read(gate), read(up), *clamp),
            Op::ExpertGateUp {
                input,
                routing,
                gate,
                up,
                clamp,
                ..
            } => experts::gate_up(
                [gate, up],
                *clamp,
                &routes(routing),
                read(input),
                self.activations,
            ),
            Op::ExpertDown {
                input,
                routing,
                down,
                ..
            } => {
                let slots = routes(routing);
                experts::down(down, &slots, routing.used, read(input), self.activations)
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

fn batch_rows(capacity: Capacity) -> usize {
    BATCH_ROWS.max(capacity.width())
}

/// Full KV caches may take half of the free memory. The mapped weights need the rest.
fn default_context(plan: &Plan, capacity: Capacity) -> usize {
    let (kv, rows) = (capacity.kv, batch_rows(capacity));
    // A sequence with drafts also keeps its state from before them.
    let states = capacity.slots() + capacity.sequences * usize::from(capacity.drafts() > 0);
    let room = free_memory().map_or(usize::MAX, |free| free / 2);
    let room = room.saturating_sub(states.saturating_mul(plan.state_bytes()));
    let bytes = |context| {
        let own = (plan.kv_bytes(kv, context, rows)).saturating_mul(capacity.sequences);
        let captured = plan.captured_kv_bytes(kv, context, rows);
        own.saturating_add(captured.saturating_mul(capacity.captures))
    };
    plan.longest_context(|context| context <= PAGE || bytes(context) <= room)
}

/// In bytes, on systems that tell as Linux does.
fn free_memory() -> Option<usize> {
    let table = fs::read_to_string("/proc/meminfo").ok()?;
    let (_, rest) = table.split_once("MemAvailable:")?;
    let kibibytes: usize = rest.split_whitespace().next()?.parse().ok()?;
    kibibytes.checked_mul(1024)
}
