//! Decides what becomes of each tensor, before anything is written.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use rayon::prelude::*;

use super::budget::Offer;
use super::choices::{Choices, HEAD, bits, in_layer, misfit};
use super::job::side_scale_name;
use super::stream::{file_size, sample_error};
use super::{Budget, Encoder, Job};
use crate::checkpoint::{Checkpoint, GgufMetadata, Tensor};
use crate::error::{Error, Result};
use crate::report::Report;
use crate::spec::{Format, MatrixFacts, Mix, Specs};

/// Matrices with one of these in their name stay floats. They are small, and either steer the whole
/// model or are used outside matrix products.
const KEPT: [&str; 6] = [
    "_norm.",
    "ffn_gate_inp",
    "conv1d",
    "shortconv.conv",
    "position_embd",
    "token_types",
];

/// Every back end needs rows of a multiple of this, and so a fallback has such blocks.
const SMALLEST_BLOCK: usize = 32;

/// A job for each tensor, layer by layer.
pub struct Recipe<'a> {
    pub jobs: Vec<Job<'a>>,
    /// If most weights do not get the format that was asked for.
    pub warning: Option<String>,
}

impl<'a> Recipe<'a> {
    pub fn new(
        (checkpoint, metadata): (&'a Checkpoint, &GgufMetadata),
        choices: &'a Choices,
        specs: &Specs,
        report: &dyn Report,
    ) -> Result<Self> {
        let mut tensors: Vec<&Tensor> = checkpoint.tensors().collect();
        tensors.sort_by_key(|tensor| layer_order(&tensor.name));
        if let Some(importance) = &choices.importance {
            let mut matrices = checkpoint.tensors().filter(|tensor| is_quantizable(tensor));
            if matrices.all(|tensor| matches!(importance.of(tensor), Ok(None))) {
                return Err(importance.refuse("it has none of this model's tensors"));
            }
        }
        let last_layer = tensors
            .iter()
            .filter_map(|it| Some(in_layer(&it.name)?.0))
            .max();
        let (layers, is_tied) = (
            last_layer.map_or(0, |it| it + 1),
            checkpoint.tensor(HEAD).is_none(),
        );
        let matrices = Vec::from_iter(tensors.iter().copied().filter(|it| is_quantizable(it)));
        let roles = matrices
            .iter()
            .map(|it| choices.facts(it, layers, is_tied).role);
        choices.note_idle_rules(&roles.collect(), specs, report);
        choices.check_patterns(&matrices, report)?;
        let (mut notes, mut options, mut misfits) = (Notes::default(), Vec::new(), Vec::new());
        for tensor in tensors {
            let job = |encoder| Job::new(tensor, encoder, checkpoint, choices.importance.as_ref());
            if !is_quantizable(tensor) {
                options.push((vec![job(None)?], 0));
                continue;
            }
            let facts = choices.facts(tensor, layers, is_tied);
            let named = (choices.overrides.iter()).find(|it| it.0.is_match(&tensor.name));
            let wanted = match named {
                Some((_, encoder)) => vec![encoder],
                None => choices.encoders_of(tensor, &facts)?,
            };
            if !tensor.dims[0].is_multiple_of(wanted[0].format().block_values) {
                misfits.push((tensor.dims[0], tensor.dims.iter().product()));
            }
            let jobs = (wanted.into_iter()).map(|it| {
                job(or_fallback(
                    tensor,
                    it,
                    named.is_some(),
                    choices,
                    specs,
                    &mut notes,
                ))
            });
            options.push((
                jobs.collect::<Result<_>>()?,
                choices.mix.sensitivity_of(&facts)?,
            ));
        }
        let mut picks = vec![0; options.len()];
        if let Some(budget) = choices.budget {
            let weights = picked(&options, &picks).iter().map(Job::weights).sum();
            picks = budget.choose(&offers(&options, report)?, weights, |picks| {
                let jobs = picked(&options, picks);
                match budget {
                    Budget::Bits(_) => Ok(jobs.iter().map(Job::bytes).sum()),
                    Budget::Bytes(_) => file_size(&jobs, metadata, specs),
                }
            })?;
        }
        let jobs = picked(&options, &picks);
        (jobs.iter().filter(|job| !job.is_copy()))
            .for_each(|job| note_encoding(job, choices, specs, &mut notes));
        notes.report(report);
        let warning = warning(&misfits, jobs.iter().map(Job::weights).sum());
        Ok(Self { jobs, warning })
    }
}

fn note_encoding(job: &Job, choices: &Choices, specs: &Specs, notes: &mut Notes) {
    let (format, tensor) = (job.format(), job.tensor);
    if format.ggml_type.is_some() && !specs.is_built_in_format(&format.name) {
        let note = "has a `ggml_type`, so its spec stays out of the file, and running that \
                        needs --specs";
        notes.add(format!("{} {note}", format.name), tensor);
    }
    if !tensor.format.is_float() {
        let note = "already quantized, so the new error adds to the old";
        notes.add(note.into(), tensor);
    }
    if choices.importance.is_some() && !format.is_float() && job.importance.is_none() {
        let note = "not in the importance matrix, so all columns count the same";
        notes.add(note.into(), tensor);
    }
}

/// What may become of one tensor, and how much its error counts.
type Options<'a> = (Vec<Job<'a>>, i64);

fn offers(options: &[Options], report: &dyn Report) -> Result<Vec<Vec<Offer>>> {
    let mut offers = Vec::new();
    for (jobs, sensitivity) in options {
        let offer = |job: &Job| {
            let error = if jobs.len() > 1 {
                sample_error(job)?
            } else {
                0.0
            };
            Ok(Offer {
                bytes: job.bytes(),
                cost: *sensitivity as f64 * error,
            })
        };
        offers.push(jobs.par_iter().map(offer).collect::<Result<_>>()?);
        report.progress(
            "comparing formats",
            offers.len() as u64,
            options.len() as u64,
        );
    }
    Ok(offers)
}

/// Without the side scales that encoding multiplies in.
fn picked<'a>(options: &[Options<'a>], picks: &[usize]) -> Vec<Job<'a>> {
    let mut jobs = Vec::from_iter(
        options
            .iter()
            .zip(picks)
            .map(|(it, &pick)| it.0[pick].clone()),
    );
    let folded: BTreeSet<String> = (jobs.iter().filter(|job| job.old_scales.is_some()))
        .filter_map(|job| side_scale_name(job.tensor))
        .collect();
    jobs.retain(|job| !folded.contains(&job.tensor.name));
    jobs
}

/// `misfits` are the row lengths and the weights of the tensors that fall back.
fn warning(misfits: &[(usize, usize)], all_weights: usize) -> Option<String> {
    let share = misfits.iter().map(|it| it.1).sum::<usize>() as f64 / all_weights as f64;
    let lengths = BTreeSet::from_iter(misfits.iter().map(|it| it.0));
    (share > 0.5).then(|| {
        format!(
            "{:.0}% of the weights are not in the format asked for, whose blocks do not divide rows \
             of {}; a format with blocks of {SMALLEST_BLOCK} fits more rows",
            100.0 * share,
            Vec::from_iter(lengths.iter().map(usize::to_string)).join(" or ")
        )
    })
}

/// Sorts `blk.2` before `blk.10`.
fn layer_order(name: &str) -> (Option<u32>, &str) {
    (name.split('.').find_map(|part| part.parse().ok()), name)
}

fn is_quantizable(tensor: &Tensor) -> bool {
    let Tensor { name, dims, .. } = tensor;
    let is_matrix = !dims.contains(&0) && dims.iter().skip(1).any(|&dim| dim > 1);
    is_matrix && name.ends_with(".weight") && !KEPT.iter().any(|part| name.contains(part))
}

/// What `mix` or its fallback gives a matrix, whose role lacks `.weight`. `None` if it stays as it
/// is.
pub fn format_for(mix: &Mix, facts: &MatrixFacts, specs: &Specs) -> Result<Option<Arc<Format>>> {
    if mix.needs_budget {
        let message = format!(
            "the mix {} needs real weights to choose by; name another",
            mix.name
        );
        return Err(Error::Usage(message));
    }
    let name = format!("{}.weight", facts.role);
    if facts.n == 1 || KEPT.iter().any(|part| name.contains(part)) {
        return Ok(None);
    }
    let wanted = &mix.formats_of(facts)?[0];
    let fits = |format: &Arc<Format>| (facts.k as usize).is_multiple_of(format.block_values);
    let mut listed = [wanted].into_iter().chain(mix.fallback_of(wanted)).cloned();
    let unlisted = || Some(fallback(wanted, specs)?.format().clone()).filter(fits);
    Ok(listed.find(fits).or_else(unlisted))
}

/// `None` leaves the tensor as it is. `is_named` if the user has named `wanted` for this tensor.
fn or_fallback(
    tensor: &Tensor,
    wanted: &Arc<Encoder>,
    is_named: bool,
    choices: &Choices,
    specs: &Specs,
    notes: &mut Notes,
) -> Option<Arc<Encoder>> {
    let (format, k) = (wanted.format(), tensor.dims[0]);
    let Some(reason) = misfit(tensor, wanted) else {
        return Some(wanted.clone());
    };
    if is_named && k.is_multiple_of(format.block_values) {
        notes.add(format!("{reason}; only kgen will run this file"), tensor);
        return Some(wanted.clone());
    }
    let listed = (choices.mix.fallback_of(format)).filter(|it| k.is_multiple_of(it.block_values));
    let fallback = match listed {
        Some(listed) => Some(choices.encoders[&listed.name].clone()),
        None => fallback(format, specs)
            .filter(|_| k.is_multiple_of(SMALLEST_BLOCK))
            .map(Arc::new),
    };
    let used = fallback.as_deref().map_or(&tensor.format, Encoder::format);
    notes.add(format!("{reason}; falling back to {}", used.name), tensor);
    fallback
}

/// Of the built-in formats with small blocks and a float scale, the narrowest that spends at least
/// as many bits as `wanted`, or else the widest.
fn fallback(wanted: &Format, specs: &Specs) -> Option<Encoder> {
    let distance = |encoder: &Encoder| {
        let excess = bits(encoder.format()) - bits(wanted);
        (excess < 0.0, excess.abs())
    };
    (specs.formats().iter())
        .filter(|format| format.block_values == SMALLEST_BLOCK)
        .filter(|format| specs.is_built_in_format(&format.name) && !format.has_redundant())
        .filter_map(|format| Encoder::new(format).ok())
        .filter(Encoder::is_general_purpose)
        .reduce(|best, other| {
            if distance(&other) < distance(&best) {
                other
            } else {
                best
            }
        })
}

/// Remarks about tensors, gathered so that each is made once.
#[derive(Default)]
struct Notes(BTreeMap<String, Vec<String>>);

impl Notes {
    fn add(&mut self, note: String, tensor: &Tensor) {
        self.0.entry(note).or_default().push(tensor.name.clone());
    }

    fn report(&self, report: &dyn Report) {
        for (note, tensors) in &self.0 {
            report.note(&match tensors.len() - 1 {
                0 => format!("{}: {note}", tensors[0]),
                more => format!("{} and {more} more: {note}", tensors[0]),
            });
        }
    }
}
