//! `kgen check`: runs the specs' test vectors, fuzzes their kernels against the reference, and runs
//! a tiny model of each model spec.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use clap::Args;
use fastrand::Rng;

use super::Session;
use super::console::print_line;
use super::gpu::{Gpu, GpuFlag};
use super::load::arch_misfit;
use crate::check::{Checker, Subject, check_model};
use crate::device::{Card, find_adapter, open_emulator};
use crate::error::{Error, Result};
use crate::jit::cache_folder;
use crate::model;
use crate::ops::Graph;
use crate::report::{Report, Silent};
use crate::spec::model::ModelFile;
use crate::spec::{Additions, Arch, Format, Specs, Variant};
use crate::tune::{Effort, TuneOptions};

/// Each pair of a format and a variant gets one kernel, or more until there are so many in all.
const FEWEST_KERNELS: usize = 20;

#[derive(Args)]
pub struct CheckArgs {
    /// Formats, variants and model specs to check [default: what --specs adds or overrides, else all]
    #[arg(value_name = "NAME")]
    names: Vec<String>,
    /// Whose kernels are checked
    #[arg(long, value_enum, default_value_t = GpuFlag::Cuda)]
    device: GpuFlag,
    /// Hold the kernels to this target's features and limits, such as sm_89
    #[arg(long, value_name = "ARCH")]
    arch: Option<String>,
}

/// A format, and the variants to try it under.
type Pairing = (Arc<Format>, Vec<Arc<Variant>>);

pub fn check(session: &Session, args: &CheckArgs, folder: Option<&Path>) -> Result<()> {
    let Session { specs, report, .. } = session;
    let arch = args
        .arch
        .as_deref()
        .map(|name| specs.arch(name))
        .transpose()?;
    if (arch.iter()).any(|it| it.is_wgsl() != (args.device == GpuFlag::Wgpu)) {
        return Err(arch_misfit());
    }
    let (pairings, models) = match folder {
        Some(folder) if args.names.is_empty() => {
            let added = Additions::read(folder)?;
            let models = added.models.iter().map(|name| specs.model_file(name));
            let models = heirs_of(specs, &models.collect::<Result<Vec<_>>>()?)?;
            (touched_by(specs, &added, args.device), models)
        }
        _ => named(specs, &args.names, args.device)?,
    };
    let graphs = tiny_graphs(specs, &models)?;
    let formats = Vec::from_iter(pairings.iter().map(|(format, _)| format.clone()));
    let vectors: usize = formats
        .iter()
        .map(|it| it.check_vectors())
        .sum::<Result<_>>()?;
    print_line(format!(
        "the specs are valid; test vectors passed: {vectors}"
    ))?;
    if pairings.is_empty() && graphs.is_empty() {
        return Ok(());
    }

    let gpu = open_device(session, args.device, arch)?;
    let checker = Checker {
        specs,
        device: &*gpu.card,
        generator: &gpu.generator,
        report,
    };
    checker.prepare(&formats)?;
    fuzz(&checker, &pairings)?;
    let options = TuneOptions {
        effort: Effort::Off,
        retune: false,
        pinned: None,
        forced: BTreeMap::new(),
        fp4: false,
    };
    for (label, graph) in graphs {
        // Each back end would note its memory plan.
        let mut tuner = gpu.tuner(&options);
        tuner.report = &Silent;
        let outcome = check_model(&gpu.card, &mut tuner, &graph);
        let agreement = outcome.map_err(|fault| Error::Device(format!("{label}: {fault}")))?;
        print_line(format!("{label}: ok; {agreement}"))?;
    }
    Ok(())
}

/// A labelled graph for each kind of file that each family reads.
fn tiny_graphs(specs: &Specs, models: &[&ModelFile]) -> Result<Vec<(String, Graph)>> {
    let mut graphs = Vec::new();
    for file in models {
        for kind in file.kinds() {
            let label = format!("{} from {}", file.name, kind.key());
            graphs.push((label, model::tiny(file, kind, true, specs, 0)?));
        }
    }
    Ok(graphs)
}

/// The families that are among `parents` or extend one. Each of these must reach a family, since
/// nothing else could check it.
fn heirs_of<'s>(specs: &'s Specs, parents: &[&ModelFile]) -> Result<Vec<&'s ModelFile>> {
    let (mut heirs, mut unreached) = (Vec::new(), parents.to_vec());
    for family in (specs.models().iter()).filter(|it| it.kinds().next().is_some()) {
        let lineage = family.lineage(specs.models())?;
        let is_ancestor = |parent: &&ModelFile| lineage.iter().any(|it| it.name == parent.name);
        heirs.extend(parents.iter().any(is_ancestor).then_some(family));
        unreached.retain(|parent| !is_ancestor(parent));
    }
    match unreached.first() {
        None => Ok(heirs),
        Some(file) => Err(file.location.error(format!(
            "no model can use {}: give it `names` under [gguf] or [safetensors], or extend it",
            file.name
        ))),
    }
}

fn fuzz(checker: &Checker, pairings: &[Pairing]) -> Result<()> {
    let pairs: usize = pairings.iter().map(|(_, variants)| variants.len()).sum();
    let rounds = FEWEST_KERNELS.div_ceil(pairs.max(1));
    let rng = &mut Rng::with_seed(0);
    // For each variant, its refusal for as long as it has run nothing.
    let mut refusals: BTreeMap<String, (Arc<Variant>, Option<Error>)> = BTreeMap::new();
    for (index, (format, variants)) in pairings.iter().enumerate() {
        checker.embedding(format)?;
        let mut subjects = Vec::new();
        for variant in variants {
            let operations = variant.operations.iter().cycle().skip(index * rounds);
            subjects.extend(operations.take(rounds).map(|&operation| Subject {
                format: format.clone(),
                variant: variant.clone(),
                operation,
            }));
        }
        let outcomes = checker.fuzz(&subjects, rng)?;
        let count = outcomes.iter().filter(|it| it.is_none()).count();
        print_line(format!(
            "{}: ok in the embedding and {count} products",
            format.name
        ))?;
        for (Subject { variant, .. }, refusal) in subjects.into_iter().zip(outcomes) {
            if !matches!(refusals.get(&variant.name), Some((_, None))) {
                refusals.insert(variant.name.clone(), (variant, refusal));
            }
        }
    }
    // A variant may be meant for other formats or cards than those at hand.
    let tried_all = pairings.len() == checker.specs.formats().len();
    let arch = &checker.device.info().arch;
    for (variant, refusal) in refusals.into_values() {
        let Some(refusal) = refusal else { continue };
        match variant.features.iter().find(|it| !arch.has(it)) {
            Some(feature) => print_line(format!(
                "the variant {} is not run, as {} lacks {feature}",
                variant.name, arch.name
            ))?,
            None if tried_all => return Err(refusal),
            None => print_line(format!("{}: not run: {refusal}", variant.name))?,
        }
    }
    Ok(())
}

fn open_device(session: &Session, flag: GpuFlag, arch: Option<Arch>) -> Result<Gpu<'_>> {
    if flag == GpuFlag::Wgpu {
        let adapter = Gpu::on_adapter(session, &find_adapter(true)?, arch.as_ref())?;
        (session.report).note(&format!("checking on {}", adapter.card.info().name));
        return Ok(adapter);
    }
    let Err(error) = Card::probe() else {
        let gpu = Gpu::open(session, arch.as_ref())?;
        session
            .report
            .note(&format!("checking on {}", gpu.card.info().name));
        return Ok(gpu);
    };
    let error = error.to_string();
    let cause = error.lines().next().unwrap_or_default();
    (session.report).note(&format!(
        "no GPU found, so checking in the emulator: {cause}"
    ));
    // Hopper has every feature but for 4-bit activations.
    let arch = arch.map_or_else(|| session.specs.arch_for((9, 0)), Ok)?;
    let emulator = open_emulator(arch, &cache_folder()?)?;
    Gpu::new(session, emulator)
}

fn variants_of(specs: &Specs, flag: GpuFlag) -> &[Arc<Variant>] {
    match flag {
        GpuFlag::Cuda => specs.variants(),
        GpuFlag::Wgpu => specs.wgsl_variants(),
    }
}

/// The named formats under the named variants, and the named model specs. Naming only formats or
/// only variants means all of the other kind, and naming nothing means everything.
fn named<'s>(
    specs: &'s Specs,
    names: &[String],
    flag: GpuFlag,
) -> Result<(Vec<Pairing>, Vec<&'s ModelFile>)> {
    let (mut formats, mut variants, mut models) = (Vec::new(), Vec::new(), Vec::new());
    for name in names {
        match (
            specs.format(name),
            specs.variant(name),
            specs.model_file(name),
        ) {
            (Ok(format), ..) => formats.push(format),
            (_, Ok(variant), _) if variant.is_wgsl() != (flag == GpuFlag::Wgpu) => {
                let device = if variant.is_wgsl() { "wgpu" } else { "cuda" };
                return Err(Error::Usage(format!("{name} needs --device {device}")));
            }
            (_, Ok(variant), _) => variants.push(variant),
            (.., Ok(family)) if family.kinds().next().is_some() => models.push(family),
            (.., Ok(parent)) => models.extend(heirs_of(specs, &[parent])?),
            (Err(a), Err(b), Err(c)) => return Err(Error::Usage(format!("{a}\n{b}\n{c}"))),
        }
    }
    if names.is_empty() {
        models.extend(specs.models());
    } else if formats.is_empty() && variants.is_empty() {
        return Ok((Vec::new(), models));
    }
    if formats.is_empty() {
        formats = specs.formats().to_vec();
    }
    if variants.is_empty() {
        variants = variants_of(specs, flag).to_vec();
    }
    let pairings = formats.into_iter().map(|format| (format, variants.clone()));
    Ok((pairings.collect(), models))
}

/// The pairs whose kernels a folder can change. Any template but a core may reach them all.
fn touched_by(specs: &Specs, added: &Additions, flag: GpuFlag) -> Vec<Pairing> {
    let (all, templates) = match flag {
        GpuFlag::Cuda => (specs.variants(), &added.templates),
        GpuFlag::Wgpu => (specs.wgsl_variants(), &added.shaders),
    };
    let is_core = |path: &String| all.iter().any(|it| it.core == *path);
    let touches_all = !templates.iter().all(is_core);
    let pair = |format: &Arc<Format>| {
        let is_touched = |variant: &&Arc<Variant>| {
            touches_all
                || added.formats.contains(&format.name)
                || added.variants.contains(&variant.name)
                || templates.contains(&variant.core)
        };
        let variants = Vec::from_iter(all.iter().filter(is_touched).cloned());
        (!variants.is_empty()).then(|| (format.clone(), variants))
    };
    specs.formats().iter().filter_map(pair).collect()
}
