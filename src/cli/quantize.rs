//! `kgen quantize`: any model in, and a GGUF of it in other formats out.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use clap::{ArgGroup, Args};
use regex::Regex;

use super::console::print_line;
use super::numbers::size;
use super::output::{prepare_output, spare_inputs};
use super::{MODEL_HELP, Session};
use crate::checkpoint::{Checkpoint, Metadata, hub_config};
use crate::error::{Error, Result};
use crate::model::{Converter, as_gguf};
use crate::quantize::{self, Budget, Choices, Encoder, Errors, Importance, Job, Recipe};
use crate::report::Report;
use crate::spec::{Mix, Specs};
use crate::whole_file::WholeFile;

/// The mix that serves a budget, unless another is named.
const BUDGET_MIX: &str = "budget";

#[derive(Args)]
#[command(group(ArgGroup::new("goal").args(["format", "mix", "bits", "size"]).required(true).multiple(true)))]
pub struct QuantizeArgs {
    #[arg(help = MODEL_HELP)]
    model: String,
    /// The format of every weight matrix, or a mix such as Q4_K_M if no format has that name; with
    /// --bits or --size, the formats to choose among, as A,B,C
    #[arg(long, value_name = "F")]
    format: Option<String>,
    /// A mix of formats; `kgen specs` lists them
    #[arg(long, value_name = "NAME", conflicts_with = "format")]
    mix: Option<String>,
    /// Choose each matrix's format for the least error within so many bits a weight, such as 4.25
    #[arg(long, value_name = "BITS", value_parser = parse_bits)]
    bits: Option<f64>,
    /// The same within a size of the file, such as 12GB
    #[arg(long, value_name = "SIZE", value_parser = size, conflicts_with = "bits")]
    size: Option<usize>,
    /// Another format for the tensors whose names contain a regular expression; the first match wins
    #[arg(long, value_name = "PATTERN=F", value_parser = parse_override)]
    tensor: Vec<(Regex, String)>,
    /// An importance matrix from `kgen imatrix` or llama-imatrix
    #[arg(long, value_name = "FILE")]
    imatrix: Option<PathBuf>,
    /// The GGUF file to write
    #[arg(short, long, value_name = "FILE")]
    out: PathBuf,
}

fn parse_bits(text: &str) -> Result<f64, String> {
    let bits = text.parse().ok().filter(|&bits| bits > 0.0 && bits <= 32.0);
    bits.ok_or_else(|| "expected a number above 0 and up to 32, such as 4.25".into())
}

fn parse_override(text: &str) -> Result<(Regex, String), String> {
    let (pattern, format) =
        (text.rsplit_once('=')).ok_or("expected PATTERN=F, such as ffn_down=Q6_K")?;
    let pattern = Regex::new(pattern).map_err(|error| error.to_string())?;
    Ok((pattern, format.to_owned()))
}

pub fn quantize(session: &Session, args: &QuantizeArgs) -> Result<()> {
    prepare_output(Some(&args.out), &session.specs)?;
    let Session { specs, report, .. } = session;
    let choices = choices(session, args)?;
    let checkpoint = open_as_gguf(session, &args.model)?;
    let Metadata::Gguf(metadata) = checkpoint.metadata() else {
        unreachable!("it was opened as a GGUF");
    };
    let mut inputs = checkpoint.files();
    inputs.extend(args.imatrix.clone());
    spare_inputs(Some(&args.out), &inputs)?;
    let recipe = Recipe::new((&checkpoint, metadata), &choices, specs, report)?;

    let mut out = WholeFile::create(&args.out).map_err(Error::io("write", &args.out))?;
    let names = checkpoint.tensors().map(|tensor| tensor.name.len());
    let mut table = Table::new(names.max().unwrap_or(0));
    let target = (&mut out.file, args.out.as_path());
    let written = quantize::write(
        &recipe.jobs,
        metadata,
        specs,
        target,
        report,
        |job, errors| table.add(job, errors),
    );
    checkpoint.watch().check().and(written)?;
    out.finish().map_err(Error::io("write", &args.out))?;
    table.total()?;
    report.note(&table.shares());
    report.note(&format!(
        "wrote {}: {:.1} MB of tensors in {:.1} s",
        args.out.display(),
        table.bytes as f64 / 1e6,
        session.started.elapsed().as_secs_f64()
    ));
    if let Some(warning) = &recipe.warning {
        report.note(&format!("warning: {warning}"));
    }
    Ok(())
}

pub fn open_as_gguf(session: &Session, model: &str) -> Result<Checkpoint> {
    // Before opening, which would download a model that cannot be used.
    if let Some(config) = hub_config(model, &session.specs, session.offline, &session.report)? {
        Converter::new(&config, &session.specs)?;
    }
    as_gguf(
        session.open_checkpoint(model)?,
        &session.specs,
        &session.report,
    )
}

fn mix(specs: &Specs, args: &QuantizeArgs, has_budget: bool) -> Result<Mix> {
    match &args.format {
        None => specs
            .mix(args.mix.as_deref().unwrap_or(BUDGET_MIX))
            .cloned(),
        Some(list) if has_budget => {
            let formats = list.split(',').map(|name| specs.format(name.trim()));
            Ok(specs
                .mix(BUDGET_MIX)?
                .among(formats.collect::<Result<_>>()?))
        }
        Some(list) if list.contains(',') => Err(Error::Usage(
            "--format takes a list only with --bits or --size; add one of them".into(),
        )),
        Some(name) => match (specs.format(name), specs.mix(name)) {
            (Ok(format), _) => Ok(Mix::pure(format)),
            (_, Ok(mix)) => Ok(mix.clone()),
            (Err(a), Err(b)) => Err(Error::Usage(format!("{a}\n{b}"))),
        },
    }
}

fn choices(session: &Session, args: &QuantizeArgs) -> Result<Choices> {
    let specs = &session.specs;
    let budget = args.bits.map(Budget::Bits).or(args.size.map(Budget::Bytes));
    let mut choices = Choices::of(mix(specs, args, budget.is_some())?, budget)?;
    for (pattern, name) in &args.tensor {
        let encoder = Arc::new(Encoder::new(&specs.format(name)?)?);
        choices.overrides.push((pattern.clone(), encoder));
    }
    let read = |path: &PathBuf| Importance::read(path, specs);
    choices.importance = args.imatrix.as_ref().map(read).transpose()?;
    Ok(choices)
}

/// A line for each tensor that is encoded, and one for the whole model.
struct Table {
    name_width: usize,
    has_heading: bool,
    weights: usize,
    weights_by_format: BTreeMap<String, usize>,
    bytes: usize,
    errors: Errors,
}

impl Table {
    fn new(name_width: usize) -> Self {
        Self {
            name_width,
            has_heading: false,
            weights: 0,
            weights_by_format: BTreeMap::new(),
            bytes: 0,
            errors: Errors::default(),
        }
    }

    fn add(&mut self, job: &Job, errors: Errors) -> Result<()> {
        self.weights += job.weights();
        *self
            .weights_by_format
            .entry(job.format().name.clone())
            .or_default() += job.weights();
        self.bytes += job.bytes();
        self.errors = self.errors + errors;
        if job.is_copy() {
            return Ok(());
        }
        let bits = 8.0 * job.bytes() as f64 / job.weights() as f64;
        self.row(&job.tensor.name, &job.format().name, bits, errors)
    }

    fn shares(&self) -> String {
        let mut formats = Vec::from_iter(&self.weights_by_format);
        formats.sort_by_key(|it| Reverse(it.1));
        let share = |(name, &weights)| {
            format!(
                "{:.1}% {name}",
                100.0 * weights as f64 / self.weights as f64
            )
        };
        format!(
            "the weights are {}",
            Vec::from_iter(formats.into_iter().map(share)).join(", ")
        )
    }

    fn total(&mut self) -> Result<()> {
        let bits = 8.0 * self.bytes as f64 / self.weights as f64;
        self.row("total", "", bits, self.errors)
    }

    fn row(&mut self, name: &str, format: &str, bits: f64, errors: Errors) -> Result<()> {
        if !std::mem::replace(&mut self.has_heading, true) {
            self.line(["tensor", "format", "bits/weight", "RMS error", "relative"])?;
        }
        let (bits, rms) = (format!("{bits:.3}"), format!("{:.3e}", errors.rms()));
        let relative = format!("{:.3}%", 100.0 * errors.relative());
        self.line([name, format, &bits, &rms, &relative])
    }

    fn line(&self, [name, format, bits, rms, relative]: [&str; 5]) -> Result<()> {
        let width = self.name_width;
        print_line(format!(
            "{name:width$}  {format:8}  {bits:>11}  {rms:>9}  {relative:>8}"
        ))
    }
}
