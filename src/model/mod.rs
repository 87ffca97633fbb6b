//! Architectures: each turns a checkpoint into a [`Graph`].
//!
//! `settings` and `names` know how files spell things, `weights` finds and checks tensors, and
//! `architectures` holds the mathematics, written with `builder`.

mod architectures;
mod builder;
mod memory;
mod names;
mod plan;
mod rope;
mod settings;
mod weights;

use crate::checkpoint::{self, Checkpoint, Metadata};
use crate::codegen::MOST_DRAFTS;
use crate::error::{Error, Result};
use crate::report::Report;
use crate::spec::Specs;
use architectures::Architecture;
use builder::Builder;
pub use plan::{
    Attention, DeltaNet, DraftBlock, Drafter, Experts, Gate, Graph, Handover, Join, Matrix, Norm,
    Op, Rope, RopeStyle, Routing, Scoring, Value,
};
use settings::Settings;
use weights::Weights;

/// How many unused tensors a note names.
const UNUSED_SHOWN: usize = 5;

/// [`Checkpoint::open`], but unreadable tensors are an error, which names unsupported settings too.
pub fn open(model: &str, specs: &Specs, offline: bool, report: &dyn Report) -> Result<Checkpoint> {
    let checkpoint = open_partly(model, specs, offline, report)?;
    if checkpoint.problems().is_empty() {
        return Ok(checkpoint);
    }
    let problems = Inspection::of(&checkpoint).problems;
    Err(checkpoint::unsupported(checkpoint.name(), &problems))
}

/// [`Checkpoint::open`], but a model on the hub that could not run is refused before its weights
/// are fetched.
pub fn open_partly(
    model: &str,
    specs: &Specs,
    offline: bool,
    report: &dyn Report,
) -> Result<Checkpoint> {
    if let Some(config) = checkpoint::hub_config(model, offline, report)? {
        Architecture::of_config(&config)
            .and_then(|it| Settings::from_config(&config, it.gguf_name, 0))
            .map_err(|error| checkpoint::unsupported(model, &lines(&error)))?;
    }
    Checkpoint::open(model, specs, offline, report)
}

pub fn plan(checkpoint: &Checkpoint, report: &dyn Report) -> Result<Graph> {
    Inspection::of(checkpoint).into_plan(report)
}

/// What came of planning a checkpoint.
pub struct Inspection<'c> {
    name: &'c str,
    /// `None` only if there are problems.
    pub plan: Option<Graph>,
    /// Tensors that the plan does not read.
    pub unused: Vec<String>,
    /// One line for each thing that keeps the model from running.
    pub problems: Vec<String>,
}

impl<'c> Inspection<'c> {
    pub fn of(checkpoint: &'c Checkpoint) -> Self {
        Self::new(checkpoint, false)
    }

    /// With `mtp`, the plan has the blocks that draft further tokens, and lacking them is a problem.
    pub fn new(checkpoint: &'c Checkpoint, mtp: bool) -> Self {
        let mut weights = Weights::new(checkpoint);
        let mut problems = checkpoint.problems().to_vec();
        let drafts = if mtp { MOST_DRAFTS } else { 0 };
        let plan =
            read_settings(checkpoint.metadata(), drafts).and_then(|(architecture, settings)| {
                // Tensors that could not be read would only be reported again, as missing.
                let build =
                    || (architecture.build)(Builder::new(&settings, &mut weights)?, &settings);
                problems.is_empty().then(build).transpose()
            });
        problems.extend(plan.as_ref().err().into_iter().flat_map(lines));
        let plan = plan.ok().flatten();
        if mtp && plan.as_ref().is_some_and(|it| it.drafter.blocks.is_empty()) {
            let problem = "--draft mtp needs the MTP block of a qwen35, qwen35moe or step35 model, \
                           and this one has none; --draft ngram works with any";
            problems.push(problem.into());
        }
        let unused = plan.iter().flat_map(|_| weights.unused());
        Self {
            name: checkpoint.name(),
            unused: unused.map(Into::into).collect(),
            plan,
            problems,
        }
    }

    /// Fails with all the problems, or notes the unused tensors.
    pub fn into_plan(self, report: &dyn Report) -> Result<Graph> {
        let Some(plan) = self.plan.filter(|_| self.problems.is_empty()) else {
            return Err(checkpoint::unsupported(self.name, &self.problems));
        };
        let unused = self.unused;
        if !unused.is_empty() {
            let mut list = unused[..unused.len().min(UNUSED_SHOWN)].join(", ");
            if unused.len() > UNUSED_SHOWN {
                list += &format!(" and {} more", unused.len() - UNUSED_SHOWN);
            }
            report.note(&format!("{}: unused tensors: {list}", self.name));
        }
        Ok(plan)
    }
}

fn read_settings(metadata: &Metadata, drafts: usize) -> Result<(&'static Architecture, Settings)> {
    let (architecture, settings) = match metadata {
        Metadata::Gguf(metadata) => {
            let architecture = Architecture::of_gguf(metadata)?;
            let settings = Settings::from_gguf(metadata, architecture.gguf_name, drafts)?;
            (architecture, settings)
        }
        Metadata::Folder { config, .. } => {
            let architecture = Architecture::of_config(config)?;
            let settings = Settings::from_config(config, architecture.gguf_name, drafts)?;
            (architecture, settings)
        }
    };
    settings.check()?;
    Ok((architecture, settings))
}

fn lines(error: &Error) -> Vec<String> {
    error.to_string().lines().map(Into::into).collect()
}
