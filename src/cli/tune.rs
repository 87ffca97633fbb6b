//! `kgen tune`: every candidate of every shape, timed on the card or only compiled for one.

use std::path::PathBuf;

use clap::Args;
use serde_json::json;

use super::console::print_line;
use super::device_args::KvFlag;
use super::drafts::{DRAFT_MODEL_HELP, check_flags};
use super::gpu::{EffortArgs, Gpu, GpuFlag};
use super::output::{prepare_output, spare_inputs};
use super::ranking::rank;
use super::shapes::{ActivationArgs, ShapeArgs};
use super::shipping::ship;
use super::subject::{RANDOM_HELP, Subject};
use super::{MODEL_HELP, Session};
use crate::backend::gpu::{GpuBackend, as_held_on, problems_of};
use crate::backend::{Capacity, Draft, MOST_SEQUENCES, PAGE};
use crate::codegen::Generator;
use crate::device::{Card, find_adapter};
use crate::error::{Error, Result};
use crate::ops::Graph;
use crate::report::Report;
use crate::spec::Arch;
use crate::tune::{Contest, Effort, Problem, SearchSpace, TrialResult, TuneOptions, distinct};

/// The context with which a model is loaded for tuning.
const TUNED_CONTEXT: usize = 1024;

#[derive(Args)]
pub struct TuneArgs {
    #[arg(help = format!("{MODEL_HELP}, whose own shapes are tuned [default: the shape set 35b]"))]
    model: Option<String>,
    /// The GPU architecture, such as sm_120a. Without such a card, candidates are only compiled
    #[arg(long, value_name = "ARCH")]
    arch: Option<String>,
    /// Only compile, for a card with this many multiprocessors [default: the architecture's usual]
    #[arg(long, value_name = "N", requires = "arch", value_parser = clap::value_parser!(u16).range(1..=1024))]
    sms: Option<u16>,
    /// The model's KV cache
    #[arg(long, value_enum, default_value_t = KvFlag::F16, requires = "model")]
    kv: KvFlag,
    /// Also take the kernels that the model needs for these drafts
    #[arg(long, value_enum, default_value_t = Draft::Auto, requires = "model")]
    draft: Draft,
    #[arg(long, value_name = "MODEL", help = DRAFT_MODEL_HELP, requires = "model", conflicts_with = "random_weights")]
    draft_model: Option<String>,
    #[arg(long, help = RANDOM_HELP, value_name = "FORMAT", requires = "model")]
    random_weights: Option<Option<String>>,
    /// Whose kernels are tuned
    #[arg(long, value_enum, default_value_t = GpuFlag::Cuda)]
    device: GpuFlag,
    /// Print a JSON object for each candidate
    #[arg(long)]
    json: bool,
    /// Also write the results to FILE, for --tuning
    #[arg(long, value_name = "FILE")]
    out: Option<PathBuf>,
    #[command(flatten)]
    activations: ActivationArgs,
    #[command(flatten)]
    shapes: ShapeArgs,
    #[command(flatten)]
    effort: EffortArgs,
}

pub fn tune(session: &Session, args: &TuneArgs) -> Result<()> {
    prepare_output(args.out.as_deref(), &session.specs)?;
    check_flags(args.draft, args.draft_model.as_deref())?;
    let specs = &session.specs;
    let arch = args
        .arch
        .as_deref()
        .map(|name| specs.arch(name))
        .transpose()?;
    let on_adapter = args.device == GpuFlag::Wgpu;
    if arch
        .as_ref()
        .is_some_and(|arch| on_adapter || arch.is_wgsl())
    {
        return Err(Error::Usage(
            "WGSL is tuned on an adapter only; use --device wgpu, without --arch".into(),
        ));
    }
    if args.model.is_some() && args.shapes.given() {
        return Err(Error::Usage(
            "give a model or shapes, not both: a model has its own".into(),
        ));
    }
    let open = |model| {
        let random = args.random_weights.as_ref().map(Option::as_deref);
        let subject = Subject::open(session, model, random, args.draft_model.as_deref())?;
        spare_inputs(args.out.as_deref(), &subject.checkpoint.files())?;
        let drafting = (args.draft != Draft::None).then(|| subject.drafting_graph(args.draft));
        Result::Ok((subject.graph()?, drafting.transpose()?))
    };
    let (graph, drafting) = args.model.as_deref().map(open).transpose()?.unzip();
    let drafting = drafting.flatten();
    let alone = Capacity {
        kv: args.kv.into(),
        ..Capacity::default()
    };
    // One sequence, and a server, which has kernels of its own for every width of a step.
    let mut loads = Vec::new();
    let plain = graph.iter().map(|it| (it, Draft::None));
    for (graph, draft) in plain.chain(drafting.iter().map(|(it, draft)| (it, *draft))) {
        let server = Capacity::of_a_server(Some(MOST_SEQUENCES), None, false);
        let kinds = [alone, server].map(|it| Capacity {
            kv: alone.kv,
            draft,
            ..it
        });
        // Without draft blocks, a server's steps have every width anyway.
        let count = match (draft, graph.is_encoder()) {
            (Draft::None, true) => 1,
            (_, true) => 0,
            (Draft::None, false) => 2,
            (_, false) => 1 + usize::from(!graph.drafter.blocks.is_empty()),
        };
        loads.extend(kinds[..count].iter().map(|&it| (graph, it)));
    }
    let shapes = match graph {
        Some(_) => Vec::new(),
        None => args.shapes.products(session, "35b")?,
    };
    let options = TuneOptions {
        lossy: args.activations.lossy(),
        retune: true,
        ..args.effort.resolve(specs, &shapes)?
    };
    let problems_on = |graph: &Option<Graph>, arch: &Arch| match graph {
        Some(graph) => problems_of(graph, arch, alone, options.lossy),
        None => Ok((shapes.iter())
            .map(|it| Box::new(it.clone().rounded(options.lossy)) as _)
            .collect()),
    };
    match (arch, Card::probe()) {
        (None, Err(error)) if !on_adapter => Err(Error::Device(format!(
            "{error}\nTo compile the candidates without a card, name one: --arch sm_90a"
        ))),
        (Some(arch), probe)
            if args.sms.is_some()
                || !probe
                    .as_ref()
                    .is_ok_and(|it| it.capability == arch.capability) =>
        {
            session.report.note(&format!(
                "there is no {} card here: candidates are compiled, but not timed",
                args.sms.map_or(&*arch.name, |_| "such")
            ));
            let space = SearchSpace {
                specs,
                generator: &Generator::new(specs, &arch)?,
                options: &options,
                sms: args.sms.map_or(arch.typical_sms, usize::from),
                shipment: None,
            };
            if !loads.is_empty() {
                ship(session, &space, &loads)?;
            }
            let problems = problems_on(&graph, &arch)?;
            let problems = distinct(problems.iter().map(Box::as_ref));
            let defaults = rank(session, &space, &problems, args.json)?;
            args.out.as_ref().map_or(Ok(()), |it| defaults.write(it))
        }
        _ if options.effort == Effort::Off => Err(Error::Usage(
            "--tune off leaves nothing to time; use quick or full".into(),
        )),
        _ => {
            let gpu = match on_adapter {
                true => Gpu::on_adapter(session, &find_adapter(true)?, None)?,
                false => Gpu::open(session, None)?,
            };
            let trial = |graph: &Graph| Capacity {
                context: Some(graph.context.min(TUNED_CONTEXT)),
                ..alone
            };
            let graph = graph
                .as_ref()
                .map(|it| as_held_on(&*gpu.card, it, trial(it)));
            let graph = graph.transpose()?;
            let problems = problems_on(&graph, gpu.generator.arch())?;
            let problems = distinct(problems.iter().map(Box::as_ref));
            let mut tuner = gpu.tuner(&options);
            let mut print = if args.json {
                print_as_json
            } else {
                print_contest
            };
            tuner.tune(&problems, &mut print)?;
            // Loading the model runs the last round.
            if let Some(graph) = graph.as_ref().filter(|_| tuner.has_unconfirmed()) {
                GpuBackend::new(gpu.card.clone(), &mut tuner, graph, trial(graph))?;
                if !args.json {
                    print_line("in the model")?;
                }
                for (problem, (candidate, _)) in problems.iter().zip(tuner.choose(&problems)?) {
                    print_line(match args.json {
                        true => json!({ "product": problem.to_string(), "in_the_model": candidate.to_string() }).to_string(),
                        false => format!("  {candidate:<76} {problem}"),
                    })?;
                }
            }
            for &(graph, capacity) in loads.iter().skip(1) {
                let context = graph.context.min(TUNED_CONTEXT);
                let capacity = Capacity {
                    context: Some(context),
                    pool: capacity
                        .pool
                        .map(|_| MOST_SEQUENCES * context.div_ceil(PAGE)),
                    ..capacity
                };
                GpuBackend::new(gpu.card.clone(), &mut tuner, graph, capacity)?;
            }
            args.out
                .as_ref()
                .map_or(Ok(()), |path| tuner.store.into_fresh().write(path))
        }
    }
}

fn print_as_json(problem: &dyn Problem, contest: &Contest) -> Result<()> {
    for (index, trial) in contest.trials.iter().enumerate() {
        let (microseconds, identical, dropped) = match &trial.result {
            TrialResult::Dropped(reason) => (None, None, Some(reason)),
            TrialResult::Timed {
                microseconds,
                identical,
            } => (Some(microseconds), Some(identical), None),
        };
        print_line(json!({
            "product": problem.to_string(),
            "candidate": trial.candidate.to_string(),
            "us": microseconds,
            "identical": identical,
            "dropped": dropped,
            "winner": index == contest.finalists[0].0,
        }))?;
    }
    Ok(())
}

fn print_contest(problem: &dyn Problem, contest: &Contest) -> Result<()> {
    print_line(problem)?;
    let mut default = "default";
    for (index, trial) in contest.trials.iter().enumerate() {
        let result = match &trial.result {
            TrialResult::Dropped(reason) => format!("dropped: {reason}"),
            TrialResult::Timed {
                microseconds,
                identical,
            } => {
                let rate = match problem.weight_bytes() {
                    0 => String::new(),
                    bytes => format!("{:.0} GB/s", bytes as f64 / microseconds / 1e3),
                };
                let bits = match (std::mem::take(&mut default), identical) {
                    ("", true) => "bit-identical",
                    ("", false) => "rounds differently",
                    (default, _) => default,
                };
                let winner = if index == contest.finalists[0].0 {
                    ", winner"
                } else {
                    ""
                };
                format!("{microseconds:>9.2} us {rate:>12}  {bits}{winner}")
            }
        };
        print_line(format_args!("  {:<76} {result}", trial.candidate))?;
    }
    Ok(())
}
