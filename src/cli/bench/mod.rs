//! `kgen bench MODEL`: tokens a second, for prefill and for decode.

mod name;
mod ops;
mod profile;
mod test;

use std::fmt;
use std::path::PathBuf;
use std::time::Instant;

use clap::Args;
use serde::Serialize;

use super::console::print_line;
use super::device_args::DeviceArgs;
use super::drafts::DRAFT_MODEL_HELP;
use super::gpu::Gpu;
use super::output::{prepare_output, spare_inputs};
use super::shapes::ShapeArgs;
use super::subject::{RANDOM_HELP, Subject};
use super::{MODEL_HELP, Session};
use crate::backend::gpu::problems_of;
use crate::backend::{Capacity, Draft, ExpertReads};
use crate::device::{Device, Tracer};
use crate::error::{Error, Result};
use crate::ops::product::as_product;
use crate::report::Report;
use crate::spec::Lossy;
use ops::bench_ops;
use profile::{print_profile, write_trace};
use test::Test;

#[derive(Args)]
pub struct BenchArgs {
    #[arg(help = MODEL_HELP, required_unless_present = "ops", conflicts_with_all = ["shapes", "shape", "format", "op"])]
    model: Option<String>,
    /// Time single operations on the GPU, not a model [default shapes: targets]
    #[arg(long, conflicts_with_all = ["model", "tests", "ctx", "kv"])]
    ops: bool,
    #[arg(long, help = RANDOM_HELP, value_name = "FORMAT", conflicts_with = "ops")]
    random_weights: Option<Option<String>>,
    /// `ppN` or `tgN [depth=D] [batch=B] [verify=V | draft=MODE [accept=A]]`; may be repeated [default: the six standard tests]
    #[arg(long = "test", value_name = "T")]
    tests: Vec<Test>,
    #[arg(long, value_name = "MODEL", help = DRAFT_MODEL_HELP, conflicts_with_all = ["ops", "random_weights"])]
    draft_model: Option<String>,
    /// Print each result as a line of JSON
    #[arg(long)]
    json: bool,
    /// After each test, print every kernel's time within a step
    #[arg(long, conflicts_with = "ops")]
    profile: bool,
    /// Write the last test's last step as a timeline that Perfetto opens
    #[arg(long, value_name = "FILE", conflicts_with = "ops")]
    trace: Option<PathBuf>,
    #[command(flatten)]
    shapes: ShapeArgs,
    #[command(flatten)]
    device: DeviceArgs,
}

#[derive(Serialize)]
struct Measurement<'a> {
    gpu: &'a str,
    /// The target that `--arch` held the kernels to.
    #[serde(skip_serializing_if = "Option::is_none")]
    arch: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    activations: Option<&'static str>,
    model: &'a str,
    test: String,
    tok_s: f64,
    /// Weights and KV read, in GB a second. Given for one decoding sequence only: what a batch
    /// reads depends on which experts its rows share.
    #[serde(skip_serializing_if = "Option::is_none")]
    gb_s: Option<f64>,
    /// `gb_s` as a fraction of the device's measured bandwidth.
    #[serde(skip_serializing_if = "Option::is_none")]
    bandwidth_share: Option<f64>,
    /// For a prompt, the work of its products with weights. Attention and padding do not count.
    #[serde(skip_serializing_if = "Option::is_none")]
    tflop_s: Option<f64>,
    #[serde(flatten)]
    host: Option<HostTraffic>,
}

/// For decoding with some experts in host memory.
#[derive(Serialize)]
struct HostTraffic {
    /// Of all reads of experts.
    host_share: f64,
    host_mb_per_step: f64,
    pinned_gb_s: f64,
}

impl HostTraffic {
    fn measure(reads: ExpertReads, gpu: &Gpu) -> Result<Self> {
        Ok(Self {
            host_share: round(reads.from_host as f64 / reads.all as f64, 3),
            host_mb_per_step: round(reads.host_bytes as f64 / reads.steps as f64 / 1e6, 2),
            pinned_gb_s: round(gpu.pinned_bandwidth()? / 1e9, 2),
        })
    }
}

pub fn bench(session: &Session, args: &BenchArgs) -> Result<()> {
    prepare_output(args.trace.as_deref(), &session.specs)?;
    spare_inputs(args.trace.as_deref(), &args.device.files())?;
    let mut loader = args.device.resolve_for_measuring(session)?;
    loader.traced = args.profile || args.trace.is_some();
    let Some(model) = &args.model else {
        let products = args.shapes.products(session, "targets")?;
        let options = loader.gpu_options("--ops")?;
        return bench_ops(
            session,
            loader.required_gpu()?,
            products,
            options,
            args.json,
        );
    };
    let may_take_it = |it: &Test| !matches!(it.draft(), Draft::None | Draft::Ngram);
    if args.draft_model.is_some() && !args.tests.iter().any(may_take_it) {
        return Err(Error::Usage(
            "no test has a use for --draft-model; add one such as --test 'tg128 draft=auto', or \
             drop the flag"
                .into(),
        ));
    }
    let random = args.random_weights.as_ref().map(Option::as_deref);
    let subject = Subject::open(session, model, random, args.draft_model.as_deref())?;
    let checkpoint = &subject.checkpoint;
    spare_inputs(args.trace.as_deref(), &checkpoint.files())?;
    let graph = subject.graph()?;
    let tests = match args.tests.as_slice() {
        [] => default_tests(loader.context.unwrap_or(graph.context), &session.report),
        tests => tests.to_vec(),
    };
    check_fit(&tests, loader.context)?;
    let bandwidth = loader.bandwidth()?;
    if loader.traced && loader.gpu()?.is_none() {
        return Err(Error::Usage("--profile and --trace need a GPU".into()));
    }
    let weight_bytes = graph.bytes_per_token() as f64;
    // Recurrent state is read and written.
    let sequence_bytes = |positions: f64| {
        (graph.kv_bytes_read(loader.kv, positions as usize) + 2 * graph.state_bytes()) as f64
    };

    // Each batch size gets a back end with just the memory for it, and so does each kind of draft.
    for tests in group_by_batch(tests) {
        let started = Instant::now();
        let (loaded, draft) = match tests[0].draft() {
            draft @ (Draft::None | Draft::Ngram) => (graph.clone(), draft),
            draft => subject.drafting_graph(draft)?,
        };
        let capacity = Capacity {
            context: tests.iter().map(|test| test.context()).max(),
            sequences: tests[0].sequences(),
            serves_many: true,
            kv: loader.kv,
            draft,
            ..Capacity::default()
        };
        let mut engine = loader.load(loaded, capacity)?;
        let seconds = started.elapsed().as_secs_f64();
        session.report.note(&format!("loaded in {seconds:.1} s"));
        // The model may have gone to the CPU.
        let bandwidth = loader.gpu()?.and(bandwidth);
        for test in tests {
            let rate = test.measure(&mut engine, &session.report)?;
            let traffic = test
                .mean_positions()
                .map(|positions| rate * (weight_bytes + sequence_bytes(positions)));
            let share = traffic.zip(bandwidth).map(|(read, most)| read / most);
            let flops = match test {
                Test::Prefill { tokens } => Some(graph.prompt_flops(tokens) * rate / tokens as f64),
                Test::Decode { .. } => None,
            };
            let reads = engine.take_expert_reads().filter(|reads| reads.steps > 0);
            let host =
                (reads.zip(loader.gpu()?)).map(|(reads, gpu)| HostTraffic::measure(reads, gpu));
            let measurement = Measurement {
                gpu: engine.device_name(),
                arch: (loader.gpu()?).and_then(|gpu| gpu.generator.arch().held_to.as_deref()),
                activations: loader.lossy().map(Lossy::name),
                model: checkpoint.name(),
                test: test.to_string(),
                tok_s: round(rate, 2),
                gb_s: traffic.map(|bytes| round(bytes / 1e9, 3)),
                bandwidth_share: share.map(|share| round(share, 3)),
                tflop_s: flops.map(|flops| round(flops / 1e12, 4)),
                host: host.transpose()?,
            };
            if args.json {
                print_line(serde_json::json!(measurement))?;
            } else {
                print_line(measurement)?;
            }
            if let Some(bandwidth) = bandwidth.filter(|_| loader.traced) {
                let tracers = loader.tracers.borrow();
                (tracers.iter()).for_each(|it| it.start(matches!(test, Test::Prefill { .. })));
                test.measure(&mut engine, &session.report)?;
                let stages = Vec::from_iter(tracers.iter().map(Tracer::stop));
                engine.take_expert_reads();
                for (tracer, replays) in tracers.iter().zip(&stages).filter(|_| args.profile) {
                    let problems =
                        problems_of(&graph, &tracer.info().arch, capacity, loader.lossy())?;
                    // With more tokens, the experts that are read depend on the routing.
                    let products = (problems.iter().filter_map(|it| as_product(&**it)))
                        .filter(|it| it.m == 1 || it.experts.is_none());
                    let bytes = products.map(|it| (it.to_string(), it.bytes_per_token()));
                    print_profile(replays, &bytes.collect(), bandwidth);
                }
                if let Some(path) = &args.trace {
                    write_trace(
                        &Vec::from_iter(stages.iter().filter_map(|it| it.last())),
                        path,
                    )?;
                }
            }
        }
    }
    Ok(())
}

fn default_tests(context: usize, report: &dyn Report) -> Vec<Test> {
    let (fitting, skipped): (Vec<_>, Vec<_>) = Test::DEFAULTS
        .into_iter()
        .partition(|test| test.context() <= context);
    for test in skipped {
        report.note(&format!(
            "skipping {test}: it needs {} positions, and the context has {context}",
            test.context()
        ));
    }
    fitting
}

fn check_fit(tests: &[Test], context: Option<usize>) -> Result<()> {
    match (tests.iter().max_by_key(|test| test.context()), context) {
        (None, _) => Err(Error::Usage(
            "no standard test fits the context; name a shorter one with --test".into(),
        )),
        (Some(test), Some(context)) if test.context() > context => Err(Error::Usage(format!(
            "{test} needs {} positions, but --ctx is {context}",
            test.context()
        ))),
        _ => Ok(()),
    }
}

/// Keeps the tests' order as far as it can.
fn group_by_batch(tests: Vec<Test>) -> Vec<Vec<Test>> {
    let mut groups: Vec<Vec<Test>> = Vec::new();
    for test in tests {
        match groups
            .iter_mut()
            .find(|g| (g[0].sequences(), g[0].draft()) == (test.sequences(), test.draft()))
        {
            Some(group) => group.push(test),
            None => groups.push(vec![test]),
        }
    }
    groups
}

pub fn round(value: f64, decimals: i32) -> f64 {
    let scale = 10_f64.powi(decimals);
    (value * scale).round() / scale
}

impl fmt::Display for Measurement<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{:<28} {:>10.1} tok/s", self.test, self.tok_s)?;
        if let Some(gb_s) = self.gb_s {
            write!(formatter, " {gb_s:>8.1} GB/s")?;
        }
        if let Some(share) = self.bandwidth_share {
            write!(formatter, ", {:.0}% of measured bandwidth", 100.0 * share)?;
        }
        if let Some(tflop_s) = self.tflop_s {
            write!(formatter, " {tflop_s:>8.3} TFLOP/s")?;
        }
        if let Some(host) = &self.host {
            write!(
                formatter,
                "; {:.0}% of expert reads from host memory, {:.1} MB a step, at up to {:.1} GB/s",
                100.0 * host.host_share,
                host.host_mb_per_step,
                host.pinned_gb_s
            )?;
        }
        Ok(())
    }
}
