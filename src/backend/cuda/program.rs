//! The kernels that execute a model's steps in one phase.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::rc::Rc;

use crate::backend::fuse::{Step, Steps};
use crate::backend::{Capacity, KvType, PAGE, Phase};
use crate::codegen::{AttentionShape, DeltaNetShape, GateShape, Product};
use crate::error::Result;
use crate::kernels::{AttentionKernel, DeltaNetKernel, EmbedKernel, HandoverKernel, ProductKernel};
use crate::model::{Attention, DeltaNet, Gate, RopeStyle};
use crate::tune::Tuner;

pub const PREFILL_ROWS: usize = PAGE;

#[derive(Clone)]
pub enum StepKernel {
    Embed(EmbedKernel),
    Product(ProductKernel),
    Attention(Rc<AttentionKernel>),
    DeltaNet(DeltaNetKernel),
    Handover(HandoverKernel),
}

/// The scratch memory that steps share, in bytes.
#[derive(Clone, Copy, Default)]
pub struct ScratchSizes {
    pub staged: usize,
    pub parts: usize,
}

/// A kernel for every step of decode, and for every step of prefill's trunk. Prefill has one output
/// row, which goes through decode's head.
pub struct Programs {
    pub decode: Vec<StepKernel>,
    pub prefill: Vec<StepKernel>,
    pub scratch: ScratchSizes,
}

/// Each step with the phase and the rows that it is compiled for: decode's, then prefill's.
fn jobs(steps: &Steps, sequences: usize) -> impl Iterator<Item = (&Step, Phase, usize)> {
    let decode = steps
        .all
        .iter()
        .map(move |step| (step, Phase::Decode, sequences));
    decode.chain(
        steps.all[..steps.head]
            .iter()
            .map(|step| (step, Phase::Prefill, PREFILL_ROWS)),
    )
}

/// The products that an engine for `sequences` needs, with repeats.
pub fn products(steps: &Steps, sequences: usize) -> Vec<Product> {
    let product = |(step, _, rows): (&Step, _, _)| match step {
        Step::Product(fused) => Some(fused.product(rows)),
        _ => None,
    };
    jobs(steps, sequences).filter_map(product).collect()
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
    pub fn new(tuner: &mut Tuner, steps: &Steps, capacity: Capacity) -> Result<Self> {
        let sequences = capacity.sequences;
        let (device, generator, report) = (tuner.device, tuner.field.generator, tuner.report);
        let mut tuned = tuner.choose(&products(steps, sequences))?.into_iter();
        let mut attentions: HashMap<AttentionShape, Rc<AttentionKernel>> = HashMap::new();
        let mut delta_nets: HashMap<DeltaNetShape, DeltaNetKernel> = HashMap::new();
        let mut scratch = ScratchSizes::default();
        let mut kernels = Vec::new();
        for (step, phase, rows) in jobs(steps, sequences) {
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
                    scratch.staged = scratch.staged.max(kernel.scratch_bytes(rows));
                    StepKernel::Product(kernel)
                }
                Step::DeltaNet { net, .. } => {
                    let shape = delta_net_shape(net);
                    let kernel = match delta_nets.entry(shape) {
                        Entry::Occupied(entry) => entry.into_mut(),
                        Entry::Vacant(entry) => {
                            entry.insert(DeltaNetKernel::new(device, generator, shape, report)?)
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
                    let kernel = match attentions.entry(shape) {
                        Entry::Occupied(entry) => entry.into_mut(),
                        Entry::Vacant(entry) => entry.insert(Rc::new(AttentionKernel::new(
                            device, generator, shape, report,
                        )?)),
                    };
                    scratch.parts = scratch.parts.max(kernel.scratch_bytes(rows));
                    StepKernel::Attention(kernel.clone())
                }
            });
        }
        Ok(Self {
            prefill: kernels.split_off(steps.all.len()),
            decode: kernels,
            scratch,
        })
    }
}
