//! The kernels that execute a model's steps in one phase.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::rc::Rc;

use crate::backend::fuse::{Step, Steps};
use crate::backend::{Capacity, KvType, PAGE, Phase};
use crate::codegen::{AttentionShape, DeltaNetShape, GateShape, Product, prefill_scratch};
use crate::error::Result;
use crate::kernels::{AttentionKernel, DeltaNetKernel, EmbedKernel, HandoverKernel, ProductKernel};
use crate::model::{Attention, DeltaNet, Gate, RopeStyle};
use crate::spec::Arch;
use crate::tune::Tuner;

/// The batches for which prefill's products are tuned. They all sum in one order, so a chunk may
/// take whichever is nearer.
pub const BUCKETS: [usize; 2] = [512, 4096];

/// The index in [`BUCKETS`] for a chunk of `rows`.
fn bucket_of(rows: usize) -> usize {
    usize::from(rows > 2 * BUCKETS[0])
}

/// The longest chunk of a prompt. A system resets a WebGPU adapter that one dispatch keeps for seconds.
pub fn most_rows(arch: &Arch) -> usize {
    if arch.is_wgsl() { 4 * PAGE } else { BUCKETS[1] }
}

/// The buckets for chunks of up to `chunk` rows. WGSL has no tensor cores, so its prompts take
/// kernels for a few tokens, over and over.
pub fn buckets(arch: &Arch, chunk: usize) -> &'static [usize] {
    match arch.is_wgsl() {
        true => &[PAGE],
        false => &BUCKETS[..=bucket_of(chunk)],
    }
}

#[derive(Clone)]
pub enum StepKernel {
    Embed(EmbedKernel),
    Product(ProductKernel),
    Attention(Rc<AttentionKernel>),
    DeltaNet(DeltaNetKernel),
    Handover(HandoverKernel),
}

/// The scratch memory that steps share, in bytes.
#[derive(Clone, Copy)]
pub struct ScratchSizes {
    pub staged: usize,
    pub parts: usize,
}

/// A kernel for every step of decode, and for every step of prefill's trunk. Prefill has one output
/// row, which goes through decode's head.
pub struct Programs {
    pub decode: Vec<StepKernel>,
    /// For each bucket that is needed.
    pub prefill: Vec<Vec<StepKernel>>,
    pub scratch: ScratchSizes,
}

/// Each step with the phase and the rows that it is compiled for: decode's, then each bucket's.
fn jobs<'a>(
    steps: &'a Steps,
    width: usize,
    buckets: &'a [usize],
) -> impl Iterator<Item = (&'a Step, Phase, usize)> {
    let decode = (steps.all.iter()).map(move |step| (step, Phase::Decode, width));
    let trunk = |&rows| (steps.all[..steps.head].iter()).map(move |it| (it, Phase::Prefill, rows));
    decode.chain(buckets.iter().flat_map(trunk))
}

/// The products that an engine needs for decode steps of `width` and prompts in chunks of `chunk`,
/// with repeats.
pub fn products(steps: &Steps, arch: &Arch, width: usize, chunk: usize) -> Vec<Product> {
    jobs(steps, width, buckets(arch, chunk))
        .filter_map(|(step, phase, rows)| product_of(step, phase, rows, arch))
        .collect()
}

pub fn product_of(step: &Step, phase: Phase, rows: usize, arch: &Arch) -> Option<Product> {
    match step {
        Step::Product(fused) => Some(Product {
            prefill: phase == Phase::Prefill && !arch.is_wgsl(),
            ..fused.product(rows)
        }),
        _ => None,
    }
}

/// The scratch memory that a chunk of `rows` takes, whichever kernels are chosen.
pub fn prefill_scratch_bytes(steps: &Steps, rows: usize) -> usize {
    let bytes = |step: &Step| match step {
        Step::Embed { .. } | Step::Handover { .. } => 0,
        Step::Product(fused) => prefill_scratch(&fused.product(rows)).of(rows),
        Step::DeltaNet { net, .. } => delta_net_shape(net).prefill_scratch().of(rows),
        Step::Attention { attention, .. } => {
            let shape = attention_shape(attention, None, KvType::default());
            shape.prefill_scratch().of(rows)
        }
    };
    steps.all[..steps.head].iter().map(bytes).max().unwrap_or(0)
}

pub fn delta_net_shape(net: &DeltaNet) -> DeltaNetShape {
    DeltaNetShape {
        key_heads: net.key_heads,
        value_heads: net.value_heads,
        head_size: net.head_size,
        grouped: net.grouped,
        taps: net.taps,
    }
}

fn attention_shape(attention: &Attention, gate: Option<Gate>, kv: KvType) -> AttentionShape {
    AttentionShape {
        heads: attention.heads,
        kv_heads: attention.kv_heads,
        head_size: attention.head_size,
        rotated_pairs: attention.rope.frequencies.len(),
        halves: attention.rope.style == RopeStyle::Halves,
        norms: attention.head_norms.is_some(),
        window: attention.window,
        gate: gate.map(|gate| match gate {
            Gate::InQuery => GateShape::InQuery,
            Gate::PerHead(_) => GateShape::PerHead,
        }),
        kv,
        appends: false,
        splits: 1,
    }
}

impl Programs {
    pub fn prefill_for(&self, rows: usize) -> &[StepKernel] {
        &self.prefill[bucket_of(rows).min(self.prefill.len() - 1)]
    }

    pub fn new(tuner: &mut Tuner, steps: &Steps, capacity: Capacity, chunk: usize) -> Result<Self> {
        let (width, arch) = (capacity.sequences, tuner.field.generator.arch());
        let (device, generator, report) = (tuner.device, tuner.field.generator, tuner.report);
        let mut tuned = tuner
            .choose(&products(steps, arch, width, chunk))?
            .into_iter();
        let mut attentions: HashMap<_, Rc<AttentionKernel>> = HashMap::new();
        let mut delta_nets: HashMap<_, DeltaNetKernel> = HashMap::new();
        let mut scratch = ScratchSizes {
            staged: prefill_scratch_bytes(steps, chunk),
            parts: 0,
        };
        let mut kernels = Vec::new();
        for (step, phase, rows) in jobs(steps, width, buckets(arch, chunk)) {
            let most_rows = match phase {
                Phase::Decode => capacity.width(),
                Phase::Prefill => chunk,
            };
            kernels.push(match step {
                Step::Embed { table, .. } => StepKernel::Embed(EmbedKernel::new(
                    device,
                    generator,
                    &table.tensor.format,
                    report,
                )?),
                Step::Handover { join, .. } => StepKernel::Handover(HandoverKernel::new(
                    device,
                    generator,
                    join.is_some(),
                    report,
                )?),
                Step::Product(_) => {
                    let (_, kernel) = tuned
                        .next()
                        .expect("one kernel was chosen for each product");
                    scratch.staged = scratch.staged.max(kernel.scratch_bytes(most_rows));
                    StepKernel::Product(kernel)
                }
                Step::DeltaNet { net, .. } => {
                    let shape = delta_net_shape(net);
                    let new = match phase {
                        Phase::Decode => DeltaNetKernel::new,
                        Phase::Prefill => DeltaNetKernel::for_prefill,
                    };
                    let kernel = match delta_nets.entry((shape, phase)) {
                        Entry::Occupied(entry) => entry.into_mut(),
                        Entry::Vacant(entry) => {
                            entry.insert(new(device, generator, shape, report)?)
                        }
                    };
                    StepKernel::DeltaNet(kernel.clone())
                }
                Step::Attention {
                    attention, gate, ..
                } => {
                    let mut shape = attention_shape(attention, *gate, capacity.kv);
                    // Decode has too few rows to fill the card, so it splits each head's positions.
                    if phase == Phase::Decode {
                        shape.appends = rows == 1;
                        shape.splits = (device.info().sms / (rows * shape.jobs())).max(1);
                    }
                    let new = match phase {
                        Phase::Decode => AttentionKernel::new,
                        Phase::Prefill => AttentionKernel::for_prefill,
                    };
                    let kernel = match attentions.entry((shape, phase)) {
                        Entry::Occupied(entry) => entry.into_mut(),
                        Entry::Vacant(entry) => {
                            entry.insert(Rc::new(new(device, generator, shape, report)?))
                        }
                    };
                    scratch.parts = scratch.parts.max(kernel.scratch_bytes(most_rows));
                    StepKernel::Attention(kernel.clone())
                }
            });
        }
        let mut kernels = kernels.into_iter();
        let mut take = |count| kernels.by_ref().take(count).collect();
        Ok(Self {
            decode: take(steps.all.len()),
            prefill: buckets(arch, chunk)
                .iter()
                .map(|_| take(steps.head))
                .collect(),
            scratch,
        })
    }
}
