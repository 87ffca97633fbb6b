//! `kgen doctor`: what this machine offers, and whether it gives right answers.

use std::fmt::Display;

use clap::Args;

use super::console::print_line;
use super::device_args::DeviceArgs;
use super::gpu::Gpu;
use super::load::{DeviceChoice, Loader};
use super::{MODEL_HELP, Session};
use crate::backend::Backend;
use crate::backend::gpu::{Comparison, compare_opened};
use crate::check::{Checker, Draw, Size, Subject};
use crate::compile::fuse;
use crate::cpu::simd::Simd;
use crate::device::{Card, Link, adapters, find_adapter};
use crate::error::{Error, Result};
use crate::jit::{cache_folder, cache_limit};
use crate::model;
use crate::report::Silent;
use crate::whole_file::write_whole;

#[derive(Args)]
pub struct DoctorArgs {
    #[arg(long, help = format!("{MODEL_HELP}, whose every operation is compared with the CPU's"))]
    model: Option<String>,
    #[command(flatten)]
    device: DeviceArgs,
}

/// Prints a line for each finding. What is absent is no failure, unless `--device` names it.
#[derive(Default)]
struct Findings {
    failures: usize,
}

impl Findings {
    fn line(&self, subject: &str, verdict: &str, detail: impl Display) -> Result<()> {
        let detail = detail.to_string().replace('\n', &format!("\n{:16}", ""));
        print_line(format_args!("{subject:<9}{verdict:<7}{detail}"))
    }

    fn absent(&mut self, subject: &str, is_wanted: bool, error: Error) -> Result<()> {
        match is_wanted {
            true => self.verdict(subject, Err(error)),
            false => self.line(subject, "none", error),
        }
    }

    fn verdict(&mut self, subject: &str, outcome: Result<String>) -> Result<()> {
        self.failures += usize::from(outcome.is_err());
        match outcome {
            Ok(detail) => self.line(subject, "ok", detail),
            Err(error) => self.line(subject, "FAILED", error),
        }
    }
}

pub fn doctor(session: &Session, args: &DoctorArgs) -> Result<()> {
    let loader = args.device.resolve(session)?;
    if let Some(model) = &args.model {
        return compare(session, &loader, model);
    }
    let mut findings = Findings::default();
    findings.line("CPU", "found", Simd::best().name())?;
    findings.verdict("cache", try_cache())?;
    let wants_cuda = matches!(loader.device, DeviceChoice::Cuda);
    match Card::probe() {
        Err(error) => findings.absent("driver", wants_cuda || Card::has_driver(), error)?,
        Ok(probe) => {
            findings.line("driver", "found", format!("CUDA {}", probe.driver_major))?;
            try_cards(&loader, &probe.all_names()?, &mut findings)?;
        }
    }
    for (index, info) in adapters().iter().map(wgpu::Adapter::get_info).enumerate() {
        let (name, api, kind) = (info.name, info.backend, info.device_type);
        findings.line(
            "adapter",
            "found",
            format!("{index}: {name} ({api:?}, {kind:?})"),
        )?;
    }
    match (loader.named_adapter()?).map_or_else(|| find_adapter(true), Ok) {
        Ok(adapter) => {
            let gpu = Gpu::on_adapter(session, &adapter, None);
            findings.verdict("wgpu", gpu.and_then(|gpu| try_kernels(session, &gpu)))?;
        }
        Err(error) => findings.absent(
            "adapter",
            matches!(loader.device, DeviceChoice::Wgpu),
            error,
        )?,
    }
    match findings.failures {
        0 => Ok(()),
        count => Err(Error::Device(format!("{count} of the checks failed"))),
    }
}

/// Each card's kernels, and the copies from each that opens to the next.
fn try_cards(loader: &Loader, names: &[String], findings: &mut Findings) -> Result<()> {
    let (session, wants_cuda) = (loader.session, matches!(loader.device, DeviceChoice::Cuda));
    let mut before: Option<Gpu> = None;
    for (ordinal, name) in names.iter().enumerate() {
        findings.line("card", "found", format!("{ordinal}: {name}"))?;
        if let Err(error) =
            Card::probe_at(ordinal).and_then(|it| session.specs.arch_for(it.capability))
        {
            let is_taken =
                loader.gpus.contains(&ordinal) || (loader.gpus.is_empty() && ordinal == 0);
            findings.absent("CUDA", wants_cuda && is_taken, error)?;
            continue;
        }
        let gpu = match Gpu::open_card(session, ordinal, None) {
            Ok(gpu) => gpu,
            Err(error) => {
                findings.verdict("NVRTC", Err(error))?;
                continue;
            }
        };
        if before.is_none() {
            findings.line("NVRTC", "found", &gpu.card.info().compiler)?;
        }
        findings.verdict("CUDA", try_kernels(session, &gpu))?;
        if let Some(sender) = &before {
            let link = Link::new(sender.card.clone(), gpu.card.clone(), 0);
            let describe = |link| format!("from card {} to card {ordinal}, {link}", sender.ordinal);
            findings.verdict("copies", link.map(describe))?;
        }
        before = Some(gpu);
    }
    match loader.gpus.iter().find_map(|&it| Card::probe_at(it).err()) {
        Some(error) if wants_cuda => findings.verdict("card", Err(error)),
        _ => Ok(()),
    }
}

fn try_cache() -> Result<String> {
    let (folder, limit) = (cache_folder()?, cache_limit()?);
    let path = folder.join(format!("doctor-{}", std::process::id()));
    write_whole(&path, b"written")
        .and_then(|()| std::fs::remove_file(&path).map_err(Error::io("remove", &path)))
        .map_err(|error| Error::Usage(format!("{error}; set KGEN_CACHE to a writable folder")))?;
    let megabytes = limit / 1_000_000;
    Ok(format!(
        "{}, with up to {megabytes} MB of kernels",
        folder.display()
    ))
}

/// Each variant in each of its operations, with the formats taking turns.
fn try_kernels(session: &Session, gpu: &Gpu) -> Result<String> {
    let (specs, info) = (&session.specs, gpu.card.info());
    let (mut draws, mut formats) = (Vec::new(), specs.formats().iter().cycle());
    for variant in specs.variants_for(&info.arch) {
        for (&operation, format) in variant.operations.iter().zip(&mut formats) {
            let (format, variant, size) = (format.clone(), variant.clone(), Size::Small);
            draws.push(Draw {
                subject: Subject {
                    format,
                    variant,
                    operation,
                    size,
                },
                seed: draws.len() as u64,
                advice: "Update the driver, or use --device cpu".into(),
            });
        }
    }
    let checker = Checker {
        specs,
        device: &*gpu.card,
        generator: &gpu.generator,
        report: &Silent,
    };
    let refusals = checker.fuzz(&draws)?;
    match refusals.iter().filter(|it| it.is_none()).count() {
        0 => Err(Error::Device(format!("no variant runs on {}", info.name))),
        count => Ok(format!(
            "{count} kernels compiled for {} and gave right results on {}",
            info.arch.name, info.name
        )),
    }
}

fn compare(session: &Session, loader: &Loader, model: &str) -> Result<()> {
    loader.gpu_options("doctor --model")?;
    let graph = model::graph(&session.open_checkpoint(model)?, &session.specs)?;
    let gpu = loader.required_gpu()?;
    let mut cards = String::new();
    let open = |capacity| {
        let backend = loader.open_on_gpus(gpu, fuse(&graph), capacity);
        backend.inspect(|it| cards = it.device_name().into())
    };
    let comparisons = compare_opened(open, graph.clone(), loader.kv, loader.lossy())?;
    for phase in comparisons.chunk_by(|a, b| a.phase == b.phase) {
        let name = format!("{:?}", phase[0].phase).to_lowercase();
        if let Some(Comparison { step, error, .. }) = phase.iter().find(|it| it.differs()) {
            return Err(Error::Device(format!(
                "in {name} on {cards}, the first operation that differs from the CPU's is {step}, by \
                 {:.1}%; try --retune, another --variant or a newer driver",
                100.0 * error
            )));
        }
        let worst = phase.iter().max_by(|a, b| a.error.total_cmp(&b.error));
        let Comparison { step, error, .. } = worst.unwrap_or(&phase[0]);
        let (count, percent) = (phase.len(), 100.0 * error);
        let detail = format!("{count} operations agree; the furthest is {step}, by {percent:.2}%");
        Findings::default().line(&name, "ok", detail)?;
    }
    Ok(())
}
