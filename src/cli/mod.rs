//! The `kgen` command. Results go to stdout, and progress and statistics to stderr.

mod bench;
mod cache;
mod cards;
mod chat;
mod check;
mod console;
mod device_args;
mod doctor;
mod drafts;
mod editor;
mod embed;
mod export;
mod generate;
mod gpu;
mod imatrix;
mod inspect;
mod invocation;
mod load;
mod logits;
mod models;
mod numbers;
mod output;
mod perplexity;
mod pinned;
mod quantize;
mod ranking;
mod run;
mod sampling;
mod selection;
mod serve;
mod shapes;
mod shipping;
mod signals;
mod speaker;
mod specs;
mod subject;
mod tokenize;
mod tune;

use std::cell::RefCell;
use std::ffi::OsString;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Instant;

use clap::{CommandFactory, Parser, Subcommand};

use crate::backend::Draft;
use crate::checkpoint::{Checkpoint, FileWatch};
use crate::error::{Error, Result};
use crate::model;
use crate::ops::Graph;
use crate::report::Report;
use crate::spec::Specs;
use crate::text::TextSettings;
use console::Console;
use drafts::{DraftArgs, DraftModel};
#[cfg(feature = "python")]
pub use invocation::Hosted;

const MODEL_HELP: &str =
    "A GGUF file, a safetensors folder, or on the hub owner/repo, owner/repo:Q4_K_M or an address";

/// Runs quantized language models on GPU kernels that it generates and tunes.
#[derive(Parser)]
#[command(name = "kgen", version)]
struct CommandLine {
    #[command(subcommand)]
    command: Command,
    /// Add the specs and templates in DIR to the built-in ones, or override them
    #[arg(
        long,
        global = true,
        value_name = "DIR",
        help_heading = "Global options"
    )]
    specs: Option<PathBuf>,
    /// Download nothing
    #[arg(long, global = true, help_heading = "Global options")]
    offline: bool,
}

#[derive(Subcommand)]
enum Command {
    /// Answer a prompt, or chat
    Run(run::RunArgs),
    /// Serve a model over OpenAI's and Anthropic's APIs
    Serve(serve::ServeArgs),
    /// Print embeddings of texts, or a reranker's scores
    Embed(embed::EmbedArgs),
    /// Time every candidate kernel for each shape, and store the winners
    Tune(tune::TuneArgs),
    /// Print a kernel as CUDA, WGSL, PTX or machine code
    Gen(generate::GenArgs),
    /// Write tuned kernels for a model or for shapes, as CUDA files with C headers or as WGSL
    Export(export::ExportArgs),
    /// Write the logits after each of some tokens
    Logits(logits::LogitsArgs),
    /// Describe a model, the memory that it needs, and anything unsupported
    Inspect(inspect::InspectArgs),
    /// Print the token ids of the text on stdin
    Tokenize(tokenize::TokenizeArgs),
    /// Measure speed
    Bench(bench::BenchArgs),
    /// Validate specs, and test their kernels against the reference
    Check(check::CheckArgs),
    /// List, print or copy the built-in specs and templates
    Specs(specs::SpecsArgs),
    /// Encode a model's weights in another format
    Quantize(quantize::QuantizeArgs),
    /// Measure on a text how much each weight matters, for quantize
    Imatrix(imatrix::ImatrixArgs),
    /// Measure how well a model predicts a text, and how far it is from another model
    Perplexity(perplexity::PerplexityArgs),
    /// Check the driver, the compiler, the GPUs and the cache, or a model on the GPU
    Doctor(doctor::DoctorArgs),
    /// List or remove the models fetched from the hub
    Models(models::ModelsArgs),
    /// List or clear what kgen keeps between runs
    Cache(cache::CacheArgs),
    /// Print a shell's completions for kgen
    Completions { shell: clap_complete::Shell },
}

/// What every command works with.
struct Session {
    specs: Specs,
    offline: bool,
    report: Console,
    started: Instant,
    /// Of every model that the command has opened.
    files: RefCell<FileWatch>,
    /// See [`shipping::command_for`].
    shipping: Option<String>,
}

impl Session {
    fn open_checkpoint(&self, model: &str) -> Result<Checkpoint> {
        let checkpoint = model::open(model, &self.specs, self.offline, &self.report)?;
        self.files.borrow_mut().extend(checkpoint.watch());
        Ok(checkpoint)
    }

    /// A model's name, graph and text settings, and its mode of drafts. The faults of all show together,
    /// before a back end opens.
    fn open_with_text(
        &self,
        model: &str,
        drafts: &DraftArgs,
    ) -> Result<(String, Graph, TextSettings, Draft)> {
        let draft = drafts.checked()?;
        let mut checkpoint = model::open_partly(model, &self.specs, self.offline, &self.report)?;
        self.files.borrow_mut().extend(checkpoint.watch());
        let text = TextSettings::load(checkpoint.metadata());
        let draft_model = DraftModel::open(self, drafts.model(), &mut checkpoint)?;
        let draft = draft_model.mode(draft)?;
        let graph = draft_model.graph(self, (&checkpoint, draft), |mtp| {
            let mut inspection = model::Inspection::new(&checkpoint, &self.specs, mtp);
            (inspection.problems).extend(text.as_ref().err().map(ToString::to_string));
            Ok(inspection)
        })?;
        Ok((checkpoint.name().to_owned(), graph, text?, draft))
    }
}

/// Runs the command given in the process's arguments.
pub fn run_command_line() -> ExitCode {
    if let Some(status) = serve::run_as_renderer() {
        return status;
    }
    quiet_wayland();
    let command_line = CommandLine::parse_from(words());
    let offline = command_line.offline;
    let Err(error) = execute(command_line) else {
        return ExitCode::SUCCESS;
    };
    // A reader such as `head` has seen all that it wants.
    if console::is_closed_stdout(&error) {
        return ExitCode::SUCCESS;
    }
    let console = Console::new();
    console.note(&format!("error: {error}"));
    if let Error::Miscompiled(_) = error {
        match pinned::try_again(offline, &console) {
            Ok(Some(status)) => return status,
            Ok(None) => {}
            Err(error) => console.note(&format!("the pinned NVRTC was not tried: {error}")),
        }
    }
    match error {
        Error::Usage(_) => ExitCode::from(2),
        _ => ExitCode::FAILURE,
    }
}

fn words() -> impl Iterator<Item = OsString> {
    ["kgen".into()].into_iter().chain(invocation::arguments())
}

/// Mesa's Vulkan layer looks for a Wayland display. Outside a desktop session, as in a container,
/// Wayland's library then prints an error, unless it is given a whole path to find nothing at.
fn quiet_wayland() {
    let is_unset = |name| std::env::var_os(name).is_none_or(|value| value.is_empty());
    if cfg!(target_os = "linux") && is_unset("XDG_RUNTIME_DIR") && is_unset("WAYLAND_DISPLAY") {
        // SAFETY: the command has started no other thread yet.
        unsafe { std::env::set_var("WAYLAND_DISPLAY", "/dev/null") };
    }
}

fn execute(command_line: CommandLine) -> Result<()> {
    let session = Session {
        started: Instant::now(),
        specs: Specs::load(command_line.specs.as_deref())?,
        offline: command_line.offline,
        report: Console::new(),
        files: RefCell::default(),
        shipping: shipping::command_for(&CommandLine::command().get_matches_from(words())),
    };
    for warning in session.specs.warnings() {
        session.report.note(&format!("warning: {warning}"));
    }
    match command_line.command {
        Command::Run(args) => run::run(&session, &args),
        Command::Serve(args) => serve::serve(&session, &args),
        Command::Embed(args) => embed::embed(&session, &args),
        Command::Tune(args) => tune::tune(&session, &args),
        Command::Gen(args) => generate::generate(&session, &args),
        Command::Export(args) => export::export(&session, &args),
        Command::Logits(args) => logits::logits(&session, &args),
        Command::Inspect(args) => inspect::inspect(&session, &args),
        Command::Tokenize(args) => tokenize::tokenize(&session, &args),
        Command::Bench(args) => bench::bench(&session, &args),
        Command::Check(args) => check::check(&session, &args, command_line.specs.as_deref()),
        Command::Specs(args) => specs::specs(&session, &args),
        Command::Quantize(args) => quantize::quantize(&session, &args),
        Command::Imatrix(args) => imatrix::imatrix(&session, &args),
        Command::Perplexity(args) => perplexity::perplexity(&session, &args),
        Command::Doctor(args) => doctor::doctor(&session, &args),
        Command::Models(args) => models::models(&session, &args),
        Command::Cache(args) => cache::cache(&args),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut CommandLine::command(), "kgen", &mut script);
            console::print(String::from_utf8_lossy(&script))
        }
    }
}
