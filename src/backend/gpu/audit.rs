//! Compares every step of a model with the CPU's reference.
//!
//! After each step, its results are replaced by the reference's. So rounding does not add up, both
//! sides choose the same experts, and a step that differs is at fault itself.

use std::collections::HashMap;
use std::rc::Rc;

use super::GpuBackend;
use crate::backend::cpu::{Activations, CpuBackend, Options};
use crate::backend::fuse::Step;
use crate::backend::{Capacity, KvType, PAGE, Phase, Row};
use crate::device::Device;
use crate::error::Result;
use crate::kernels::from_device;
use crate::model::{Graph, Value};
use crate::report::Silent;
use crate::tune::Tuner;

/// It ends inside the second page.
const PROMPT_ROWS: usize = PAGE + 6;

/// Int8 activations cost about 1%, and several times that beside a real model's outliers. A fault in
/// indexing or unpacking costs tens of percent.
const MOST_ERROR: f64 = 0.1;

pub struct Comparison {
    pub phase: Phase,
    pub step: String,
    /// The root mean square of the differences, relative to that of what the step computes.
    pub error: f64,
}

impl Comparison {
    pub fn differs(&self) -> bool {
        self.error.is_nan() || self.error > MOST_ERROR
    }
}

/// For each step of a prompt, and then of the token after it.
pub fn compare_with_cpu(
    device: Rc<dyn Device>,
    tuner: &mut Tuner,
    plan: Graph,
    kv: KvType,
) -> Result<Vec<Comparison>> {
    let capacity = Capacity {
        context: Some(PROMPT_ROWS + 1),
        kv,
        ..Capacity::default()
    };
    let (gpu, vocabulary) = (
        GpuBackend::new(device, tuner, &plan, capacity)?,
        plan.vocabulary(),
    );
    let mut cpu = CpuBackend::open(plan, capacity, Options::new(Activations::F32), &Silent)?;
    let mut rng = fastrand::Rng::with_seed(0);
    let row = |position| Row {
        token: rng.u32(..vocabulary as u32),
        position,
        pages: &[0, 1],
        slot: 0,
    };
    let rows = Vec::from_iter((0..=PROMPT_ROWS).map(row));
    let (prompt, next) = rows.split_at(PROMPT_ROWS);
    let prompts = prompt.chunks(gpu.chunk).map(|rows| (Phase::Prefill, rows));
    let mut comparisons = Vec::new();
    for (phase, rows) in prompts.chain([(Phase::Decode, next)]) {
        comparisons.extend(gpu.audit(phase, rows, &cpu.all_values(phase, rows))?);
    }
    Ok(comparisons)
}

impl GpuBackend {
    fn audit(
        &self,
        phase: Phase,
        rows: &[Row],
        reference: &HashMap<Value, Vec<f32>>,
    ) -> Result<Vec<Comparison>> {
        self.write_rows(phase, rows, &[])?;
        let kernels = match phase {
            Phase::Prefill => self.programs.prefill_for(rows.len()),
            Phase::Decode => &self.programs.decode,
        };
        let (mut comparisons, mut tensor) = (Vec::new(), "");
        for (index, (step, kernel)) in self.steps.all.iter().zip(kernels).enumerate() {
            (self.device).launch(&self.step_launches(index, kernel, 0..rows.len())?)?;
            let (kind, base) = match step {
                Step::Embed { .. } => ("the embedding".to_owned(), None),
                Step::Attention { .. } => (format!("attention after {tensor}"), None),
                Step::DeltaNet { .. } => (format!("DeltaNet after {tensor}"), None),
                Step::Handover { .. } => continue,
                Step::Product(fused) => {
                    tensor = &fused.operands[0].matrices()[0].tensor.name;
                    let kind = format!("{} on {tensor}", fused.product(rows.len()));
                    (kind, fused.residual.map(|it| &*reference[&it.base]))
                }
            };
            let mut errors = Vec::new();
            for &value in step.outputs() {
                errors.push(self.correct(value, rows.len(), &reference[&value], base)?);
            }
            comparisons.push(Comparison {
                phase,
                step: kind,
                error: errors.into_iter().max_by(f64::total_cmp).unwrap_or(0.0),
            });
        }
        Ok(comparisons)
    }

    /// Gives the value's error, and replaces it by `wanted`. A residual `base` is no part of its size.
    fn correct(
        &self,
        value: Value,
        rows: usize,
        wanted: &[f32],
        base: Option<&[f32]>,
    ) -> Result<f64> {
        let width = self.steps.widths[value.0];
        let mut held: Vec<f32> = from_device(&*self.device, self.address(value), rows * width)?;
        // A shared expert's slot ends the row here, and is a value of its own on the CPU.
        let own = (held.chunks_mut(width)).flat_map(|row| &mut row[..wanted.len() / rows]);
        let (mut error, mut size) = (0.0, f64::MIN_POSITIVE);
        for (index, (got, &wanted)) in own.zip(wanted).enumerate() {
            error += f64::from(*got - wanted).powi(2);
            size += f64::from(wanted - base.map_or(0.0, |base| base[index])).powi(2);
            *got = wanted;
        }
        (self.device).write(self.address(value), bytemuck::cast_slice(&held))?;
        Ok((error / size).sqrt().abs())
    }
}
