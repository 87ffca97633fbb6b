//! Compares every step of a model with the CPU's reference.
//!
//! After each step, its results are replaced by the reference's. So rounding does not add up, both
//! sides choose the same experts, and a step that differs is at fault itself.

use std::collections::HashMap;

use super::program::decode_target;
use super::{GpuBackend, Stage, encode};
use crate::backend::cpu::{Activations, CpuBackend, Options};
use crate::backend::{Capacity, KvType, PAGE, Phase, Row};
use crate::codegen::Dialect;
use crate::error::Result;
use crate::ir::Value;
use crate::kernels::from_device;
use crate::ops::{Graph, Target};
use crate::report::Silent;
use crate::spec::Lossy;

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

/// On one device, which `tuner` works on.
#[cfg(test)]
pub fn compare_with_cpu(
    device: std::rc::Rc<dyn crate::device::Device>,
    tuner: &mut crate::tune::Tuner,
    graph: Graph,
    kv: KvType,
) -> Result<Vec<Comparison>> {
    let lossy = tuner.space.options.lossy;
    let open = |capacity| GpuBackend::new(device, tuner, &graph, capacity);
    compare_opened(open, graph.clone(), kv, lossy)
}

/// For each step of a prompt, and then of the token after it, on the back end that `open` gives. That
/// runs `graph` fused or as it is. The CPU rounds to `lossy` as that does.
pub fn compare_opened(
    open: impl FnOnce(Capacity) -> Result<GpuBackend>,
    graph: Graph,
    kv: KvType,
    lossy: Option<Lossy>,
) -> Result<Vec<Comparison>> {
    let capacity = Capacity {
        context: Some(PROMPT_ROWS + 1),
        kv,
        ..Capacity::default()
    };
    let (gpu, vocabulary) = (open(capacity)?, graph.tokens());
    let decodes = !graph.is_encoder();
    let activations = match lossy {
        None => Activations::F32,
        Some(Lossy::Fp8) => Activations::Fp8,
        Some(Lossy::Fp4) => Activations::Fp4,
    };
    let mut cpu = CpuBackend::open(graph, capacity, Options::new(activations), &Silent)?;
    let mut rng = fastrand::Rng::with_seed(0);
    let row = |position| Row {
        token: rng.u32(..vocabulary as u32),
        position,
        pages: &[0, 1],
        slot: 0,
        is_long: false,
    };
    let rows = Vec::from_iter((0..=PROMPT_ROWS).map(row));
    let (prompt, next) = rows.split_at(PROMPT_ROWS);
    let prompts = prompt
        .chunks(gpu.last().chunk)
        .map(|rows| (Phase::Prefill, rows));
    let mut comparisons = Vec::new();
    for (phase, rows) in prompts.chain(decodes.then_some((Phase::Decode, next))) {
        let reference = cpu.all_values(phase, rows);
        for (index, stage) in gpu.stages.iter().enumerate() {
            gpu.feed(index, &encode(phase, rows, &[]), rows.len())?;
            let mut own = stage.audit(phase, rows, &reference)?;
            for comparison in own.iter_mut().filter(|_| gpu.stages.len() > 1) {
                comparison.step += &format!(" (card {})", stage.card);
            }
            comparisons.extend(own);
        }
    }
    Ok(comparisons)
}

impl Stage {
    fn audit(
        &self,
        phase: Phase,
        rows: &[Row],
        reference: &HashMap<Value, Vec<f32>>,
    ) -> Result<Vec<Comparison>> {
        for value in self.schedule.on_host.iter().flat_map(|it| &it.outputs) {
            (self.device).write(
                self.address(*value),
                bytemuck::cast_slice(&reference[value]),
            )?;
        }
        let kernels = match phase {
            Phase::Prefill => self.programs.prefill_for(rows.len()),
            Phase::Decode => self.programs.decode_for(1),
        };
        let target = Target {
            tokens: rows.len(),
            ..decode_target(Dialect::of(&self.device.info().arch), self.capacity, None)
        };
        let (mut comparisons, mut place) = (Vec::new(), String::new());
        let nodes = self.schedule.nodes.iter().zip(kernels).enumerate();
        // The reference leaves out the draft blocks.
        for (index, (node, choice)) in
            nodes.filter(|(_, (it, _))| it.outputs.iter().any(|it| reference.contains_key(it)))
        {
            (self.device).launch(&self.node_launches(index, &choice.kernel, rows.len())?)?;
            let problem = node.op.problem(&target)?;
            let constants = node.op.constants().0;
            let step = match constants.iter().find_map(|(_, it)| it.matrices()) {
                Some(matrices) => {
                    place = format!(" after {}", matrices[0].tensor.name);
                    format!("{problem} on {}", matrices[0].tensor.name)
                }
                None => format!("{problem}{place}"),
            };
            let inputs = Vec::from_iter(node.inputs.iter().map(|it| &*reference[it]));
            let mut errors = Vec::new();
            for &value in &node.outputs {
                errors.push(self.correct(value, rows.len(), &reference[&value], &inputs)?);
            }
            comparisons.push(Comparison {
                phase,
                step,
                error: errors.into_iter().max_by(f64::total_cmp).unwrap_or(0.0),
            });
        }
        Ok(comparisons)
    }

    /// Gives the value's error, and replaces it by `wanted`. Its size is its distance from 0 or from
    /// one of the `inputs`, whichever is less, so that a residual hides nothing.
    fn correct(&self, value: Value, rows: usize, wanted: &[f32], inputs: &[&[f32]]) -> Result<f64> {
        let width = self.schedule.width(value);
        let mut held: Vec<f32> = from_device(&*self.device, self.address(value), rows * width)?;
        // A shared expert's slot ends the row here, and is a value of its own on the CPU.
        let own = (held.chunks_mut(width)).flat_map(|row| &mut row[..wanted.len() / rows]);
        let distance = |base: &[f32]| {
            wanted
                .iter()
                .zip(base)
                .map(|(a, b)| f64::from(a - b).powi(2))
                .sum::<f64>()
        };
        let sizes = inputs
            .iter()
            .filter(|it| it.len() == wanted.len())
            .map(|it| distance(it));
        let size = sizes.fold(distance(&vec![0.0; wanted.len()]), f64::min) + f64::MIN_POSITIVE;
        let mut error = 0.0;
        for (got, &wanted) in own.zip(wanted) {
            error += f64::from(*got - wanted).powi(2);
            *got = wanted;
        }
        (self.device).write(self.address(value), bytemuck::cast_slice(&held))?;
        Ok((error / size).sqrt().abs())
    }
}
