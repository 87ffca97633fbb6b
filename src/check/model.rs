//! Runs a small model with and without fusion, on a device and on the CPU, and compares them all.

use std::fmt;
use std::rc::Rc;

use fastrand::Rng;

use crate::backend::cpu::{Activations, CpuBackend, Options};
use crate::backend::gpu::{Comparison, GpuBackend, compare_opened};
use crate::backend::{Backend, Capacity, KvType, Output, Phase, Row};
use crate::compile::fuse;
use crate::device::Device;
use crate::error::{Error, Result};
use crate::ops::Graph;
use crate::report::Silent;
use crate::tune::Tuner;

/// The rows of a prompt, and the steps after it. All lie in one page.
const PROMPT_ROWS: usize = 7;
const STEPS: usize = 8;

/// In `f32`, sums in another order differ by rounding, and now and then in a cached `f16`.
const MOST_ERROR_ON_CPU: f64 = 2e-3;
/// As for one operation. It holds for the median row, since rounding may choose another expert.
const MOST_ERROR_ON_DEVICE: f64 = 0.1;

/// Errors are root mean squares, relative to what is computed.
pub struct Agreement {
    /// How many operations were compared, fused and unfused.
    operations: [usize; 2],
    furthest_operation: f64,
    /// Between the fused and the unfused model.
    logits: f64,
}

/// `tuner` works on `device`. A difference is an [`Error::Device`].
pub fn check_model(device: &Rc<dyn Device>, tuner: &mut Tuner, graph: &Graph) -> Result<Agreement> {
    check_fusion(graph)?;
    let (mut operations, mut furthest_operation, mut logits) = ([0; 2], 0.0, Vec::new());
    let forms = [("fused", fuse(graph)), ("unfused", graph.clone())];
    for (count, (name, form)) in operations.iter_mut().zip(forms) {
        let mut open =
            |capacity| GpuBackend::unfused(device.clone(), tuner, form.clone(), capacity);
        let comparisons = compare_opened(&mut open, graph.clone(), KvType::F16, None)?;
        if let Some(Comparison { phase, step, error }) = comparisons.iter().find(|it| it.differs())
        {
            let (phase, percent) = (format!("{phase:?}").to_lowercase(), 100.0 * error);
            return Err(Error::Device(format!(
                "{name}, in {phase}, {step} differs from the CPU's by {percent:.1}%"
            )));
        }
        *count = comparisons.len();
        furthest_operation =
            (comparisons.iter().map(|it| it.error)).fold(furthest_operation, f64::max);
        logits.push(logits_of(&mut open(capacity())?, graph)?);
    }
    let errors = row_errors(&logits[0], &logits[1]);
    Ok(Agreement {
        operations,
        furthest_operation,
        logits: within(
            errors[errors.len() / 2],
            MOST_ERROR_ON_DEVICE,
            &device.info().name,
        )?,
    })
}

/// Compares the fused model with the unfused one on the CPU, which compiles nothing.
pub fn check_fusion(graph: &Graph) -> Result<()> {
    // The model is too small to gain from threads.
    let options = Options {
        threads: Some(1),
        ..Options::new(Activations::F32)
    };
    let on_cpu = |form: Graph| {
        let mut backend = CpuBackend::open(form, capacity(), options, &Silent)?;
        logits_of(&mut backend, graph)
    };
    let unfused = on_cpu(graph.clone())?;
    if !unfused.iter().flatten().all(|logit| logit.is_finite()) {
        let message = "with random weights, its logits on the CPU are not finite; look for a \
                       division by 0, or a root or logarithm of a negative number";
        return Err(Error::Model(message.into()));
    }
    let errors = row_errors(&on_cpu(fuse(graph))?, &unfused);
    within(errors[errors.len() - 1], MOST_ERROR_ON_CPU, "the CPU").map(drop)
}

fn capacity() -> Capacity {
    Capacity {
        context: Some(PROMPT_ROWS + STEPS),
        ..Capacity::default()
    }
}

/// After the prompt, and after each step. An encoder has only the prompt, and gives its hidden rows.
fn logits_of(backend: &mut dyn Backend, graph: &Graph) -> Result<Vec<Vec<f32>>> {
    let mut rng = Rng::with_seed(1);
    let mut logits = Vec::new();
    let steps = (PROMPT_ROWS..PROMPT_ROWS + STEPS).map(|at| (Phase::Decode, at..at + 1));
    for (phase, positions) in [(Phase::Prefill, 0..PROMPT_ROWS)].into_iter().chain(steps) {
        let rows = Vec::from_iter(positions.map(|position| Row {
            token: rng.u32(..graph.tokens() as u32),
            position,
            pages: &[0],
            slot: 0,
            is_long: false,
        }));
        if graph.is_encoder() {
            let hidden = backend.hidden_rows(&rows, std::slice::from_ref(&(0..rows.len())))?;
            return Ok(Vec::from_iter(
                hidden
                    .chunks(hidden.len() / rows.len())
                    .map(<[f32]>::to_vec),
            ));
        }
        backend.run(phase, &rows, Output::Logits)?;
        logits.push(backend.logits()?);
    }
    Ok(logits)
}

/// From the least to the greatest, which NaN is.
fn row_errors(got: &[Vec<f32>], wanted: &[Vec<f32>]) -> Vec<f64> {
    let error = |(got, wanted): (&Vec<f32>, &Vec<f32>)| {
        let square = |x: f32| f64::from(x).powi(2);
        let error: f64 = got.iter().zip(wanted).map(|(a, b)| square(a - b)).sum();
        let size: f64 = wanted.iter().copied().map(square).sum();
        (error / (size + f64::MIN_POSITIVE)).sqrt().abs()
    };
    let mut errors = Vec::from_iter(got.iter().zip(wanted).map(error));
    errors.sort_by(f64::total_cmp);
    errors
}

fn within(error: f64, most: f64, device: &str) -> Result<f64> {
    match error <= most {
        true => Ok(error),
        false => Err(Error::Device(format!(
            "on {device}, the fused logits differ from the unfused by {:.1}%",
            100.0 * error
        ))),
    }
}

impl fmt::Display for Agreement {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let [fused, unfused] = self.operations;
        write!(
            out,
            "{fused} fused and {unfused} unfused operations are within {:.2}% of the CPU, and the \
             logits {:.2}% apart",
            100.0 * self.furthest_operation,
            100.0 * self.logits
        )
    }
}
