//! Executes a plan on the CPU's threads, one operation after another. With `f32` activations it
//! decodes straight from the mapped file, and is the reference for the other back ends.
//!
//! A value is its rows, one after another. No sum's order depends on the batch or on the threads,
//! so a row's result is always the same to the bit.

mod attention;
mod cores;
mod delta_net;
mod experts;
mod handover;
mod matmul;
mod options;
mod pages;
mod pass;
pub mod pool;
pub mod recipe;
pub mod simd;
mod vector;
mod weights;

use std::collections::HashMap;

use super::{Backend, Capacity, Draft, Output, PAGE, Phase, Row, check_rows, serving_block};
use crate::error::{Error, Result};
use crate::host::free_host_bytes;
use crate::model::{Graph, Op, Value};
use crate::report::Report;
use crate::sampling::{Sampling, sample};
use crate::state_digest::{StateDigest, StatePart};
use attention::KvCache;
use cores::Cores;
use delta_net::States;
pub use experts::route;
use handover::Remembered;
use matmul::Multiplier;
pub use options::{Activations, Options};
use pass::Pass;
use weights::Weights;

/// Enough rows that reading the weights is a small part of a batch's cost.
const BATCH_ROWS: usize = 128;

pub struct CpuBackend {
    plan: Graph,
    cores: Cores,
    weights: Weights,
    activations: Activations,
    context: usize,
    capacity: Capacity,
    /// For each value, the output of the last operation that reads it.
    last_reader: HashMap<Value, Value>,
    /// By the output of their attention operation.
    caches: HashMap<Value, KvCache>,
    /// By the output of their DeltaNet operation.
    states: HashMap<Value, States>,
    remembered: Remembered,
    /// The head's input and output in the last run.
    hidden: Vec<f32>,
    logits: Vec<f32>,
}

impl CpuBackend {
    #[cfg(test)]
    pub fn new(plan: Graph, capacity: Capacity, activations: Activations) -> Result<Self> {
        Self::open(
            plan,
            capacity,
            Options::new(activations),
            &crate::report::Silent,
        )
    }

    pub fn open(
        plan: Graph,
        capacity: Capacity,
        options: Options,
        report: &dyn Report,
    ) -> Result<Self> {
        if capacity.sequences == 0 || capacity.context == Some(0) {
            let message = "the context and the number of sequences must be at least 1";
            return Err(Error::Usage(message.into()));
        }
        let cores = Cores::new(options.threads, options.simd)?;
        let weights = match options.activations {
            Activations::Int8 => {
                Weights::new(plan.ops(), options.weight_bytes, &cores.pool, report)?
            }
            Activations::F32 | Activations::Fp4 => Weights::default(),
        };
        let (threads, set) = (cores.pool.threads(), cores.simd.name());
        let plural = if threads == 1 { "" } else { "s" };
        report.note(&format!("running {set} on {threads} thread{plural}"));
        let context = (capacity.context).unwrap_or_else(|| default_context(&plan, capacity));
        let kept = kept_bytes(&plan, capacity, context) as f64 / 1e6;
        report.note(&format!(
            "memory plan: the weights, and up to {kept:.1} MB of keys, values and state"
        ));
        let cache = |op: &Op| match op {
            Op::Attention { attention, out, .. } => Some((
                *out,
                KvCache::new(attention, capacity.kv, context, batch_rows(capacity)),
            )),
            _ => None,
        };
        let caches = plan.every_row().filter_map(cache).collect();
        let last_reader = (plan.ops())
            .flat_map(|op| op.inputs().into_iter().map(|input| (input, op.output())))
            .collect();
        Ok(Self {
            plan,
            cores,
            weights,
            activations: options.activations,
            context,
            capacity,
            last_reader,
            caches,
            states: HashMap::new(),
            remembered: Remembered::default(),
            hidden: Vec::new(),
            logits: Vec::new(),
        })
    }

    fn pass<'a>(&'a mut self, phase: Phase, rows: &'a [Row]) -> (&'a Graph, Pass<'a>) {
        let draft = match phase {
            Phase::Prefill => Draft::None,
            Phase::Decode => self.capacity.draft,
        };
        let pass = Pass {
            rows,
            capacity: Capacity {
                draft,
                ..self.capacity
            },
            multiplier: Multiplier {
                cores: &self.cores,
                weights: &self.weights,
                activations: self.activations,
            },
            last_reader: &self.last_reader,
            caches: &mut self.caches,
            states: &mut self.states,
            remembered: &mut self.remembered,
            values: HashMap::new(),
        };
        (&self.plan, pass)
    }

    fn forward(&mut self, phase: Phase, rows: &[Row], wants_logits: bool) -> Vec<f32> {
        let (plan, mut pass) = self.pass(phase, rows);
        pass.run(plan.every_row());
        if !wants_logits {
            return Vec::new();
        }
        if phase == Phase::Prefill {
            pass.keep_last_row();
        }
        let hidden = pass.values[&plan.head[0].inputs()[0]].clone();
        pass.run(&plan.head);
        let logits = pass.values.remove(&plan.logits).unwrap_or_default();
        self.hidden = hidden;
        logits
    }

    /// Runs the rows, and gives what every operation computed. Prefill stops before the head.
    pub fn all_values(&mut self, phase: Phase, rows: &[Row]) -> HashMap<Value, Vec<f32>> {
        let (plan, mut pass) = self.pass(phase, rows);
        let head = plan.head.iter().filter(|_| phase == Phase::Decode);
        for op in plan.trunk.iter().chain(head) {
            let result = pass.compute(op);
            pass.values.insert(op.output(), result);
        }
        pass.values
    }

    fn forward_draft(&mut self, block: usize, rows: &[Row]) -> Vec<f32> {
        let (plan, mut pass) = self.pass(Phase::Decode, rows);
        let blocks = &plan.drafter.blocks[block..];
        pass.run(blocks.iter().flat_map(|it| &it.fill).chain(&blocks[0].rest));
        pass.values.remove(&blocks[0].logits).unwrap_or_default()
    }

    /// A token for each row of logits, which are those of the last of `rows`.
    fn draw(&self, rows: &[Row], samplings: &[Sampling]) -> Vec<u32> {
        let logits = self.logits.chunks(self.plan.vocabulary());
        let output_rows = &rows[rows.len() - logits.len()..];
        let draws = logits.zip(samplings).zip(output_rows);
        (self.cores.pool).map(draws, |((logits, sampling), row)| {
            sample(logits, sampling, row.position)
        })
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
        self.logits = self.forward(phase, rows, wants_logits);
        Ok(match output {
            Output::Tokens(samplings) => self.draw(rows, samplings),
            Output::Nothing | Output::Logits => Vec::new(),
        })
    }

    fn logits(&mut self) -> Result<Vec<f32>> {
        Ok(self.logits.clone())
    }

    fn logits_of(&mut self, row: usize, vocabulary: usize) -> Result<Vec<f32>> {
        Ok(self.logits[row * vocabulary..][..vocabulary].to_vec())
    }

    fn copy_slot(&mut self, from: u32, to: u32) -> Result<()> {
        (self.caches.values_mut()).for_each(|it| it.copy_slot(from as usize, to as usize));
        (self.states.values_mut()).for_each(|it| it.copy_slot(from, to));
        self.remembered.copy_slot(from, to);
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
                states.take_back(&self.cores.pool, net, slot, count)?;
            }
        }
        Ok(())
    }

    fn draft_blocks(&self) -> usize {
        self.plan.drafter.blocks.len()
    }

    fn draft(&mut self, step: usize, rows: &[Row], samplings: &[Sampling]) -> Result<Vec<u32>> {
        let (most, vocabulary) = (self.capacity.sequences, self.plan.vocabulary());
        check_rows(rows, most, vocabulary, self.context, self.capacity)?;
        let block = serving_block(step, self.draft_blocks())?;
        self.hidden.clear();
        self.logits = self.forward_draft(block, rows);
        Ok(self.draw(rows, samplings))
    }

    fn digest(&mut self, last: &Row, output: Option<usize>, to: &mut StateDigest) -> Result<()> {
        let rows = self.logits.len() / self.plan.vocabulary();
        let row = output.filter(|&row| row < rows && !self.hidden.is_empty());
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

fn batch_rows(capacity: Capacity) -> usize {
    BATCH_ROWS.max(capacity.width())
}

/// Full KV caches and states, for all sequences and captures.
fn kept_bytes(plan: &Graph, capacity: Capacity, context: usize) -> usize {
    let (kv, rows) = (capacity.kv, batch_rows(capacity));
    // A sequence with drafts also keeps its state from before them.
    let states = capacity.slots() + capacity.sequences * usize::from(capacity.drafts() > 0);
    let parts = [
        (states, plan.state_bytes()),
        (capacity.sequences, plan.kv_bytes(kv, context, rows)),
        (capacity.captures, plan.captured_kv_bytes(kv, context, rows)),
    ];
    let parts = parts.map(|(count, bytes)| count.saturating_mul(bytes));
    parts.into_iter().fold(0, usize::saturating_add)
}

/// What is kept may take half of the free memory. The weights need the rest.
fn default_context(plan: &Graph, capacity: Capacity) -> usize {
    let room = free_host_bytes().map_or(usize::MAX, |free| free / 2);
    plan.longest_context(|context| context <= PAGE || kept_bytes(plan, capacity, context) <= room)
}
