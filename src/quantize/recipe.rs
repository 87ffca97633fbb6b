//! Decides what becomes of each tensor, before anything is written.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use rayon::prelude::*;
use regex::Regex;

use super::budget::Offer;
use super::job::side_scale_name;
use super::stream::{file_size, sample_error};
use super::{Budget, Encoder, Importance, Job};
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

/// Tables whose rows are looked up. llama.cpp loads no side scale for them.
const EMBEDDINGS: [&str; 2] = ["token_embd.", "embed_tokens."];

const EMBEDDING: &str = "token_embd.weight";
const HEAD: &str = "output.weight";

/// Every back end needs rows of a multiple of this, and so a fallback has such blocks.
const SMALLEST_BLOCK: usize = 32;

/// What the user asked for.
pub struct Choices {
    mix: Mix,
    budget: Option<Budget>,
    /// For each format of the mix, by its name.
    encoders: BTreeMap<String, Arc<Encoder>>,
    /// The first whose pattern occurs in a tensor's name takes the place of the mix.
    pub overrides: Vec<(Regex, Arc<Encoder>)>,
    pub importance: Option<Importance>,
}

impl Choices {
    pub fn of(mix: Mix, budget: Option<Budget>) -> Result<Self> {
        if mix.needs_budget != budget.is_some() {
            let remedy = match budget {
                None => "leaves its formats to a budget; add --bits or --size",
                Some(_) => {
                    "has no `formats` for a budget to choose among; drop --mix, or the budget"
                }
            };
            return Err(Error::Usage(format!("the mix {} {remedy}", mix.name)));
        }
        let encoder = |it: &Arc<Format>| Ok((it.name.clone(), Arc::new(Encoder::new(it)?)));
        Ok(Self {
            encoders: mix.formats().map(encoder).collect::<Result<_>>()?,
            mix,
            budget,
            overrides: Vec::new(),
            importance: None,
        })
    }

    /// An embedding that `is_head` too counts as the head.
    fn facts<'t>(&self, tensor: &'t Tensor, layers: i64, is_head: bool) -> MatrixFacts<'t> {
        let (layer, role) = match in_layer(&tensor.name) {
            Some(place) => place,
            None if is_head && tensor.name == EMBEDDING => (-1, HEAD),
            None => (-1, &*tensor.name),
        };
        MatrixFacts {
            role,
            layer,
            layers,
            n: tensor.dims[1] as i64,
            k: tensor.dims[0] as i64,
            weighted: self.importance.is_some(),
        }
    }

    /// Those of the mix that suit the tensor, or else its widest, which will fall back.
    fn encoders_of(&self, tensor: &Tensor, facts: &MatrixFacts) -> Result<Vec<&Arc<Encoder>>> {
        let all = (self.mix.formats_of(facts)?.iter()).map(|it| &self.encoders[&it.name]);
        let mut suited = Vec::from_iter(all.clone().filter(|it| misfit(tensor, it).is_none()));
        if suited.is_empty() {
            suited.extend(all.max_by(|a, b| bits(a.format()).total_cmp(&bits(b.format()))));
        }
        Ok(suited)
    }
}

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
        check_patterns(choices, &tensors)?;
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

/// The layer of a tensor, and its name within that.
fn in_layer(name: &str) -> Option<(i64, &str)> {
    let (layer, role) = name.strip_prefix("blk.")?.split_once('.')?;
    Some((layer.parse::<u32>().ok()?.into(), role))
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

/// A pattern that changes nothing is more likely a slip than a wish.
fn check_patterns(choices: &Choices, tensors: &[&Tensor]) -> Result<()> {
    let matrices = || tensors.iter().filter(|tensor| is_quantizable(tensor));
    let Some(example) = matrices().next_back() else {
        return Err(Error::Model("the file has no weight matrices".into()));
    };
    for (pattern, _) in &choices.overrides {
        if !matrices().any(|tensor| pattern.is_match(&tensor.name)) {
            return Err(Error::Usage(format!(
                "--tensor {pattern} matches no tensor that can be quantized; their names look like \
                 {}, and norms and routers stay floats",
                example.name
            )));
        }
    }
    Ok(())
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

/// Why the format does not suit the tensor, if it does not.
fn misfit(tensor: &Tensor, encoder: &Encoder) -> Option<String> {
    let (format, k) = (encoder.format(), tensor.dims[0]);
    let (name, block) = (&format.name, format.block_values);
    if !k.is_multiple_of(block) {
        return Some(format!(
            "rows of {k} are not whole {name} blocks of {block}"
        ));
    }
    let is_foreign = encoder.narrow_reach().is_some()
        && format.ggml_type.is_some()
        && EMBEDDINGS.iter().any(|part| tensor.name.contains(part));
    is_foreign.then(|| {
        format!("{name} needs a side scale, which llama.cpp does not load for an embedding")
    })
}

fn bits(format: &Format) -> f32 {
    8.0 * format.block_bytes as f32 / format.block_values as f32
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
