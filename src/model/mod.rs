//! Turns a checkpoint into a [`Graph`], by evaluating the model spec of its family.
//!
//! `build` holds the outline of a model and `evaluate` runs the spec's definitions, which read the
//! file through `settings` and `weights`.

mod build;
mod convert;
mod evaluate;
mod fault;
mod functions;
mod matrices;
mod names;
mod random;
mod reorder;
mod sameness;
mod settings;
mod stand_ins;
mod stored;
mod tensors;
mod weights;

use serde_json::Value;

use crate::checkpoint::{self, Checkpoint, Metadata};
use crate::error::{Error, Result};
use crate::ir::MOST_DRAFTS;
use crate::ops::Graph;
use crate::report::Report;
use crate::spec::Specs;
use crate::spec::model::{FileKind, Model, ModelFile};
use crate::text::TextSettings;
pub use convert::Converter;
use evaluate::Evaluator;
use names::Names;
use random::RandomTensors;
use settings::{Settings, Stated};
pub use stand_ins::Formats;
use stand_ins::{Made, StandIns};
use stored::StoredTensors;
use tensors::Tensors;

/// The most elements of a `range`, or of a list among the settings.
const LONGEST_LIST: usize = 4096;

/// How many unknown tensors an error names.
const UNKNOWN_SHOWN: usize = 5;

const UNKNOWN_BLOCKS: &str =
    "this family's MTP blocks are not supported, so only n-grams or a --draft-model can draft";
const NO_BLOCKS: &str = "--draft mtp needs an MTP block, and this model has none; --draft-model \
                         names a file of them, and --draft ngram works with any model";

/// [`Checkpoint::open`], but unreadable tensors are an error, which names unsupported settings too.
pub fn open(model: &str, specs: &Specs, offline: bool, report: &dyn Report) -> Result<Checkpoint> {
    let checkpoint = open_partly(model, specs, offline, report)?;
    if checkpoint.problems().is_empty() {
        return Ok(checkpoint);
    }
    let problems = Inspection::of(&checkpoint, specs).problems;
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
    if let Some(config) = checkpoint::hub_config(model, specs, offline, report)? {
        let problems = config_problems(&config, specs).unwrap_or_else(|it| vec![it.to_string()]);
        if !problems.is_empty() {
            return Err(checkpoint::unsupported(model, &problems));
        }
    }
    Checkpoint::open(model, specs, offline, report)
}

pub fn graph(checkpoint: &Checkpoint, specs: &Specs) -> Result<Graph> {
    Inspection::of(checkpoint, specs).into_graph()
}

/// Any model as a GGUF, which is what mixes and importance matrices name their tensors by. A folder's
/// matrices stay in its files until they are read.
pub fn as_gguf(model: Checkpoint, specs: &Specs, report: &dyn Report) -> Result<Checkpoint> {
    let Metadata::Folder { path, config } = model.metadata() else {
        return Ok(model);
    };
    let converter = Converter::new(config, specs)?;
    let vocabulary = Inspection::of(&model, specs).into_graph()?.vocabulary();
    let keys = TextSettings::load(model.metadata())?.to_gguf(vocabulary, path, report)?;
    converter.convert(&model, path, keys)
}

/// The model of [`Checkpoint::open_headers`], and a description of its weights.
pub fn with_random_weights<'c>(
    checkpoint: &'c Checkpoint,
    specs: &Specs,
    mtp: bool,
    formats: &Formats,
) -> Result<(Inspection<'c>, String)> {
    let has_header = matches!(checkpoint.metadata(), Metadata::Gguf(_));
    let header = has_header.then(|| StoredTensors::new(checkpoint));
    let mut made = Made::default();
    let tensors = Tensors::StandIns(StandIns::new(header, formats, specs, &mut made)?.into());
    let inspection = Inspection::with(checkpoint, tensors, specs, mtp);
    Ok((inspection, made.describe()))
}

/// A spec's model with its tiny settings for one kind of file, random `f32` weights and, with
/// `mtp`, its draft blocks. Its parents are among `specs`.
pub fn tiny(
    file: &ModelFile,
    kind: FileKind,
    mtp: bool,
    specs: &Specs,
    seed: u64,
) -> Result<Graph> {
    if let Some(writing) = file.link_writing(specs.models())? {
        convert::checked_names(&writing)?;
    }
    let model = file.link(kind, specs.models())?;
    of_settings(&model, &model.tiny, mtp, specs, Some(seed))
}

/// As [`tiny`], but with other `settings`, and only for the shapes of its operations.
pub fn shapes_only(
    file: &ModelFile,
    kind: FileKind,
    settings: &Value,
    specs: &Specs,
) -> Result<Graph> {
    of_settings(
        &file.link(kind, specs.models())?,
        settings,
        true,
        specs,
        None,
    )
}

fn of_settings(
    model: &Model,
    settings: &Value,
    mtp: bool,
    specs: &Specs,
    seed: Option<u64>,
) -> Result<Graph> {
    let names = Names::check(model)?;
    let stated = Stated::Json(settings, "the tiny settings");
    let tensors = Tensors::Random(RandomTensors::new(specs.format("F32")?, seed));
    let mut evaluator = Evaluator::new(
        &names,
        Settings::new(stated, &model.defaults),
        tensors,
        specs,
    )?;
    let built = match evaluator.check().into_iter().next() {
        Some(fault) => Err(fault),
        None => evaluator.build(if mtp { MOST_DRAFTS } else { 0 }),
    };
    (built.map(|it| it.graph)).map_err(|fault| fault.into_spec_error(&model.location))
}

/// What came of building a checkpoint's graph.
pub struct Inspection<'c> {
    name: &'c str,
    /// `None` only if there are problems.
    pub graph: Option<Graph>,
    /// Tensors that the graph does not read. Those that its spec does not know are a problem too.
    pub unused: Vec<String>,
    /// One line for each thing that keeps the model from running.
    pub problems: Vec<String>,
}

impl<'c> Inspection<'c> {
    pub fn of(checkpoint: &'c Checkpoint, specs: &Specs) -> Self {
        Self::new(checkpoint, specs, false)
    }

    /// With `mtp`, the graph has the blocks that draft further tokens, and lacking them is a problem.
    pub fn new(checkpoint: &'c Checkpoint, specs: &Specs, mtp: bool) -> Self {
        Self::with(checkpoint, Tensors::of(checkpoint), specs, mtp)
    }

    fn with(checkpoint: &'c Checkpoint, tensors: Tensors, specs: &Specs, mtp: bool) -> Self {
        let mut inspection = Self {
            name: checkpoint.name(),
            graph: None,
            unused: Vec::new(),
            problems: checkpoint.problems().to_vec(),
        };
        if let Err(error) = inspection.evaluate(checkpoint, tensors, specs, mtp) {
            inspection.problems.push(error.to_string());
        }
        inspection
    }

    fn evaluate(
        &mut self,
        checkpoint: &Checkpoint,
        tensors: Tensors,
        specs: &Specs,
        mtp: bool,
    ) -> Result<()> {
        let (model, stated) = match checkpoint.metadata() {
            Metadata::Gguf(metadata) => {
                let key = "general.architecture";
                let name = metadata.string(key)?.ok_or_else(|| missing(key))?;
                if let Some(other) = checkpoint::other_than_a_model(metadata)? {
                    return Err(Error::Model(other.into()));
                }
                let model = specs.model_for(FileKind::Gguf, name)?;
                (model, Stated::Gguf(metadata, name))
            }
            Metadata::Folder { config, .. } => of_config(config, specs)?,
        };
        let (names, settings) = (
            Names::check(&model)?,
            Settings::new(stated, &model.defaults),
        );
        let mut evaluator = Evaluator::new(&names, settings, tensors, specs)?;
        (self.problems).extend(evaluator.check().iter().map(ToString::to_string));
        // Tensors that could not be read would only be reported again, as missing.
        if !self.problems.is_empty() {
            return Ok(());
        }
        let built = evaluator.build(if mtp { MOST_DRAFTS } else { 0 });
        let built = built.map_err(|fault| Error::Model(fault.to_string()))?;
        if !built.unknown.is_empty() {
            self.problems.push(unknown_tensors(&built.unknown, &model));
        }
        if mtp && built.has_unknown_blocks {
            self.problems.push(UNKNOWN_BLOCKS.into());
        } else if mtp && built.graph.drafter.blocks.is_empty() {
            self.problems.push(NO_BLOCKS.into());
        }
        self.unused = Vec::from_iter(
            [built.unknown, built.ignored]
                .concat()
                .into_iter()
                .map(Into::into),
        );
        self.graph = Some(built.graph);
        Ok(())
    }

    /// Lacking MTP blocks is then no problem.
    pub fn without_need_of_blocks(mut self) -> Self {
        self.problems.retain(|it| it != NO_BLOCKS);
        self
    }

    /// Fails with all the problems.
    pub fn into_graph(self) -> Result<Graph> {
        let graph = self.graph.filter(|_| self.problems.is_empty());
        graph.ok_or_else(|| checkpoint::unsupported(self.name, &self.problems))
    }
}

fn of_config<'c>(config: &'c Value, specs: &Specs) -> Result<(Model, Stated<'c>)> {
    let key = "model_type";
    let name = config[key].as_str().ok_or_else(|| missing(key))?;
    let model = specs.model_for(FileKind::Safetensors, name)?;
    Ok((model, Stated::Json(config, "config.json")))
}

/// What a spec's checks find without the weights.
fn config_problems(config: &Value, specs: &Specs) -> Result<Vec<String>> {
    let (model, stated) = of_config(config, specs)?;
    let (names, settings) = (
        Names::check(&model)?,
        Settings::new(stated, &model.defaults),
    );
    let faults = Evaluator::new(&names, settings, Tensors::Absent, specs)?.check();
    Ok(faults.iter().map(ToString::to_string).collect())
}

fn missing(key: &str) -> Error {
    Error::Model(format!("{key} is missing"))
}

fn unknown_tensors(names: &[&str], model: &Model) -> String {
    let mut list = names[..names.len().min(UNKNOWN_SHOWN)].join(", ");
    if names.len() > UNKNOWN_SHOWN {
        list += &format!(" and {} more", names.len() - UNKNOWN_SHOWN);
    }
    format!(
        "{} has no use for {list}, and the model could be wrong without; a spec under --specs DIR \
         can use such tensors or list them under `ignore`",
        model.location.file
    )
}
