//! `kgen check`: runs the specs' test vectors, and fuzzes their kernels against the reference.

use std::collections::BTreeMap;
use std::path::Path;
use std::rc::Rc;
use std::sync::Arc;

use clap::Args;
use fastrand::Rng;

use super::Session;
use super::console::print_line;
use super::gpu::{Gpu, GpuFlag};
use crate::check::{Checker, Subject};
use crate::codegen::Generator;
use crate::device::{Card, Device, find_adapter, open_emulator};
use crate::error::{Error, Result};
use crate::jit::cache_folder;
use crate::report::Report;
use crate::spec::{Additions, Format, Specs, Variant};

/// Each pair of a format and a variant gets one kernel, or more until there are so many in all.
const FEWEST_KERNELS: usize = 20;

#[derive(Args)]
pub struct CheckArgs {
    /// Formats and variants to check [default: what --specs adds or overrides, else all]
    #[arg(value_name = "NAME")]
    names: Vec<String>,
    /// Whose kernels are checked
    #[arg(long, value_enum, default_value_t = GpuFlag::Cuda)]
    device: GpuFlag,
}

/// A format, and the variants to try it under.
type Pairing = (Arc<Format>, Vec<Arc<Variant>>);

pub fn check(session: &Session, args: &CheckArgs, folder: Option<&Path>) -> Result<()> {
    let Session { specs, report, .. } = session;
    let pairings = match folder {
        Some(folder) if args.names.is_empty() => {
            touched_by(specs, &Additions::read(folder)?, args.device)
        }
        _ => named(specs, &args.names, args.device)?,
    };
    let formats = Vec::from_iter(pairings.iter().map(|(format, _)| format.clone()));
    let vectors: usize = formats
        .iter()
        .map(|it| it.check_vectors())
        .sum::<Result<_>>()?;
    print_line(format!(
        "the specs are valid; test vectors passed: {vectors}"
    ))?;
    if pairings.is_empty() {
        return Ok(());
    }

    let device = open_device(session, args.device)?;
    let checker = Checker {
        specs,
        device: &*device,
        generator: &Generator::new(specs, &device.info().arch)?,
        report,
    };
    checker.prepare(&formats)?;
    fuzz(&checker, &pairings)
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

fn open_device(session: &Session, flag: GpuFlag) -> Result<Rc<dyn Device>> {
    if flag == GpuFlag::Wgpu {
        let adapter = Gpu::on_adapter(session, &find_adapter(true)?, None)?.card;
        (session.report).note(&format!("checking on {}", adapter.info().name));
        return Ok(adapter);
    }
    let Err(error) = Card::probe() else {
        let card = Gpu::open(session)?.card;
        session
            .report
            .note(&format!("checking on {}", card.info().name));
        return Ok(card);
    };
    let error = error.to_string();
    let cause = error.lines().next().unwrap_or_default();
    (session.report).note(&format!(
        "no GPU found, so checking in the emulator: {cause}"
    ));
    // Hopper has every feature but for 4-bit activations.
    open_emulator(session.specs.arch_for((9, 0))?, &cache_folder()?)
}

fn variants_of(specs: &Specs, flag: GpuFlag) -> &[Arc<Variant>] {
    match flag {
        GpuFlag::Cuda => specs.variants(),
        GpuFlag::Wgpu => specs.wgsl_variants(),
    }
}

/// The named formats under the named variants. Naming none of a kind means all of it.
fn named(specs: &Specs, names: &[String], flag: GpuFlag) -> Result<Vec<Pairing>> {
    let (mut formats, mut variants) = (Vec::new(), Vec::new());
    for name in names {
        match (specs.format(name), specs.variant(name)) {
            (Ok(format), _) => formats.push(format),
            (_, Ok(variant)) if variant.is_wgsl() != (flag == GpuFlag::Wgpu) => {
                let device = if variant.is_wgsl() { "wgpu" } else { "cuda" };
                return Err(Error::Usage(format!("{name} needs --device {device}")));
            }
            (_, Ok(variant)) => variants.push(variant),
            (Err(one), Err(other)) => return Err(Error::Usage(format!("{one}\n{other}"))),
        }
    }
    if formats.is_empty() {
        formats = specs.formats().to_vec();
    }
    if variants.is_empty() {
        variants = variants_of(specs, flag).to_vec();
    }
    Ok(formats
        .into_iter()
        .map(|format| (format, variants.clone()))
        .collect())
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
