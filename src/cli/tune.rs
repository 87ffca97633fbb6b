//! `kgen tune`: every candidate of every shape, timed on the card or only compiled for one.

use std::path::PathBuf;

use clap::Args;

use super::console::print_line;
use super::gpu::{EffortArgs, Gpu, GpuFlag};
use super::output::{prepare_output, spare_inputs};
use super::shapes::ShapeArgs;
use super::{MODEL_HELP, Session};
use crate::backend::gpu::{GpuBackend, problems_of};
use crate::backend::{Capacity, MOST_SEQUENCES};
use crate::codegen::{Dialect, Generator};
use crate::device::{Card, find_adapter};
use crate::error::{Error, Result};
use crate::jit::{Compiler, CompilerOptions, Cubin, cache_folder};
use crate::model;
use crate::ops::product::as_product;
use crate::report::Report;
use crate::spec::Arch;
use crate::tune::{
    Contest, Effort, Entrant, Problem, SearchSpace, TrialResult, TuneOptions, distinct, erased,
    needless_spills,
};

#[derive(Args)]
pub struct TuneArgs {
    #[arg(help = format!("{MODEL_HELP}, whose own shapes are tuned [default: the shape set 35b]"))]
    model: Option<String>,
    /// The GPU architecture, such as sm_120a. Without such a card, candidates are only compiled
    #[arg(long, value_name = "ARCH")]
    arch: Option<String>,
    /// Whose kernels are tuned
    #[arg(long, value_enum, default_value_t = GpuFlag::Cuda)]
    device: GpuFlag,
    /// With fp4, NVFP4 weights meet 4-bit activations on sm_120a; that is only for measuring
    #[arg(long, value_parser = ["int8", "fp4"], default_value = "int8")]
    activations: String,
    /// Also write the results to FILE, for --tuning
    #[arg(long, value_name = "FILE")]
    out: Option<PathBuf>,
    #[command(flatten)]
    shapes: ShapeArgs,
    #[command(flatten)]
    effort: EffortArgs,
}

pub fn tune(session: &Session, args: &TuneArgs) -> Result<()> {
    prepare_output(args.out.as_deref())?;
    let specs = &session.specs;
    let options = TuneOptions {
        fp4: args.activations == "fp4",
        retune: true,
        ..args.effort.resolve(specs)?
    };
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
        let checkpoint = session.open_checkpoint(model)?;
        spare_inputs(args.out.as_deref(), &checkpoint.files())?;
        model::graph(&checkpoint, &session.specs)
    };
    let graph = args.model.as_deref().map(open).transpose()?;
    let shapes = match graph {
        Some(_) => Vec::new(),
        None => args.shapes.products(session, "35b")?,
    };
    let problems_on = |arch: &Arch| match &graph {
        Some(graph) => problems_of(graph, Dialect::of(arch), Capacity::default(), options.fp4),
        None => Ok((shapes.iter())
            .map(|it| Box::new(it.clone().rounded(options.fp4)) as _)
            .collect()),
    };
    match (arch, Card::probe()) {
        (None, Err(error)) if !on_adapter => Err(Error::Device(format!(
            "{error}\nTo compile the candidates without a card, name one: --arch sm_90a"
        ))),
        (Some(arch), probe)
            if !probe
                .as_ref()
                .is_ok_and(|it| it.capability == arch.capability) =>
        {
            if args.out.is_some() {
                return Err(Error::Usage(format!(
                    "there is no {} card here, so there will be no timings to write; drop --out",
                    arch.name
                )));
            }
            compile_only(
                session,
                &arch,
                &options,
                &distinct(problems_on(&arch)?.iter().map(Box::as_ref)),
            )
        }
        _ if options.effort == Effort::Off => Err(Error::Usage(
            "--tune off leaves nothing to time; use quick or full".into(),
        )),
        _ => {
            let gpu = match on_adapter {
                true => Gpu::on_adapter(session, &find_adapter(true)?, None)?,
                false => Gpu::open(session, None)?,
            };
            let problems = problems_on(gpu.generator.arch())?;
            let problems = distinct(problems.iter().map(Box::as_ref));
            let mut tuner = gpu.tuner(&options);
            tuner.tune(&problems, &mut print_contest)?;
            // Loading the model runs the last round.
            if let Some(graph) = graph.as_ref().filter(|_| tuner.has_rematches()) {
                let capacity = Capacity {
                    context: Some(graph.context.min(1024)),
                    ..Capacity::default()
                };
                GpuBackend::new(gpu.card.clone(), &mut tuner, graph, capacity)?;
                print_line("in the model")?;
                for (problem, (candidate, _)) in problems.iter().zip(tuner.choose(&problems)?) {
                    print_line(format_args!("  {candidate:<76} {problem}"))?;
                }
            }
            // A server has kernels of its own, for every width of a step.
            if let Some(graph) = &graph {
                let context = Some(graph.context.min(1024));
                let capacity = Capacity::of_a_server(Some(MOST_SEQUENCES), context, false);
                GpuBackend::new(gpu.card.clone(), &mut tuner, graph, capacity)?;
            }
            args.out
                .as_ref()
                .map_or(Ok(()), |path| tuner.store.into_fresh().write(path))
        }
    }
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

fn compile_only(
    session: &Session,
    arch: &Arch,
    options: &TuneOptions,
    problems: &[&dyn Problem],
) -> Result<()> {
    let report = &session.report;
    report.note(&format!(
        "there is no {} card here: candidates are compiled, but not timed",
        arch.name
    ));
    let space = SearchSpace {
        specs: &session.specs,
        generator: &Generator::new(&session.specs, arch)?,
        options,
        sms: arch.typical_sms,
    };
    let compiler_options = CompilerOptions {
        cache: cache_folder()?,
        offline: session.offline,
        driver_major: None,
    };
    let compiler = Compiler::open(&compiler_options, report)?;
    let mut failure = Ok(());
    // Unless they are all that is wanted, the candidates for 4-bit activations come as extras.
    let extras = problems.iter().filter_map(|&it| as_product(it)?.in_fp4());
    let extras =
        extras.filter(|_| arch.has("fp4_mma") && !options.fp4 && options.forced.is_empty());
    let extras = Vec::from_iter(extras);
    for &problem in problems.iter().chain(&erased(&extras)) {
        let shortlist = space.shortlist(problem, report)?;
        let sources: Vec<_> = shortlist
            .iter()
            .flat_map(|it| it.source.kernels())
            .collect();
        let mut cubins = compiler.compile(&sources, arch, report).into_iter();
        print_line(problem)?;
        let compiled = |it: &Entrant| {
            let own = Vec::from_iter(cubins.by_ref().take(it.source.kernels().count()));
            own.into_iter().collect::<Result<Vec<Cubin>>>()
        };
        let compiled = Vec::from_iter(shortlist.iter().map(compiled));
        let spilled = |own: &Vec<Cubin>| own.iter().map(|it| it.spilled_bytes).sum::<usize>();
        let spills = (shortlist.iter().zip(&compiled))
            .map(|(it, own)| (&it.candidate, own.as_ref().ok().map(spilled)));
        let dropped = needless_spills(&Vec::from_iter(spills));
        for ((Entrant { candidate, source }, own), dropped) in
            shortlist.iter().zip(compiled).zip(dropped)
        {
            let result = match own {
                Ok(own) => format!(
                    "{:>3} registers {:>6} bytes shared {:>4} spilled  {}not timed",
                    own.iter().map(|cubin| cubin.registers).max().unwrap_or(0),
                    source.main().shared_bytes,
                    spilled(&own),
                    if dropped { "dropped, " } else { "" },
                ),
                Err(error) => {
                    failure = failure.and(Err(error));
                    "does not compile".into()
                }
            };
            print_line(format_args!("  {candidate:<76} {result}"))?;
        }
    }
    report.note(&format!(
        "the cubins are in {}",
        compiler_options.cache.display()
    ));
    failure
}
