//! `kgen check`: runs the specs' test vectors, fuzzes their kernels against the reference, and runs
//! a tiny model of each model spec.

mod products;

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use clap::Args;

use super::Session;
use super::console::print_line;
use super::device_args::arch_misfit;
use super::gpu::{Gpu, GpuFlag};
use super::numbers::positive;
use super::selection::{SELECTION, Selection};
use super::shapes::{ActivationArgs, ShapeArgs};
use crate::backend::Capacity;
use crate::backend::gpu::decode_target;
use crate::check::{Checker, check_model, other_problems};
use crate::codegen::Dialect;
use crate::device::{Card, find_adapter, open_emulator};
use crate::error::{Error, Result};
use crate::jit::cache_folder;
use crate::model;
use crate::ops::Graph;
use crate::report::{Report, Silent};
use crate::spec::model::ModelFile;
use crate::spec::{Additions, Arch, Format, Specs, Variant};
use crate::tune::{Effort, TuneOptions};
use products::{Fuzzing, Pairing};

/// Each family gets one kernel at a real size, or more until there are so many in all.
const FEWEST_OPERATIONS: usize = 7;

#[derive(Args)]
pub struct CheckArgs {
    /// Formats, variants and model specs to check [default: what --specs adds or overrides, else all]
    #[arg(value_name = "NAME")]
    names: Vec<String>,
    /// A variant to check, such as `"vsm2 warps=8"`; may be repeated
    #[arg(long, value_name = SELECTION)]
    variant: Vec<String>,
    /// Kernels for each format under each variant, and for each family [default: one, or more if few are checked]
    #[arg(long, value_name = "N", value_parser = positive)]
    cases: Option<usize>,
    /// The number of the first case
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u32,
    /// Whose kernels are checked
    #[arg(long, value_enum, default_value_t = GpuFlag::Cuda)]
    device: GpuFlag,
    /// Hold the kernels to this target's features and limits, such as sm_89
    #[arg(long, value_name = "ARCH")]
    arch: Option<String>,
    #[command(flatten)]
    activations: ActivationArgs,
    #[command(flatten)]
    shapes: ShapeArgs,
}

impl CheckArgs {
    /// The start of a command that opens the same specs and the same device.
    fn replay(&self, folder: Option<&Path>) -> Vec<String> {
        let flags = [
            ("--specs", folder.map(|it| it.display().to_string())),
            (
                "--device",
                (self.device == GpuFlag::Wgpu).then(|| "wgpu".into()),
            ),
            ("--arch", self.arch.clone()),
            ("--shapes", self.shapes.shapes.clone()),
            ("--shape", self.shapes.shape.map(|it| it.to_string())),
        ];
        let given = flags
            .into_iter()
            .filter_map(|(flag, value)| Some([flag.into(), value?]));
        ["kgen".into(), "check".into()]
            .into_iter()
            .chain(given.flatten())
            .collect()
    }
}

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
    let (named, mut models) = Named::parse(specs, args)?;
    let is_about_products = args.shapes.given() || args.activations.lossy().is_some();
    let mut pairings = match folder {
        _ if !named.is_empty() => named.pairings(specs, args.device),
        _ if !models.is_empty() && !is_about_products => Vec::new(),
        Some(folder) if !is_about_products => {
            let added = Additions::read(folder)?;
            let files = added.models.iter().map(|name| specs.model_file(name));
            models = heirs_of(specs, &files.collect::<Result<Vec<_>>>()?)?;
            for family in users_of(specs, &added, args.device)? {
                models.extend(
                    models
                        .iter()
                        .all(|it| it.name != family.name)
                        .then_some(family),
                );
            }
            touched_by(specs, &added, args.device)
        }
        _ => {
            models.extend(specs.models().iter().filter(|_| !is_about_products));
            named.pairings(specs, args.device)
        }
    };
    if let Some(lossy) = args.activations.lossy() {
        let takes_it = |variant: &Arc<Variant>| variant.input.lossy() == Some(lossy);
        if let Some(other) = named.variants.iter().find(|it| !takes_it(it)) {
            return Err(Error::Usage(format!(
                "{} takes no {}-bit floats; drop --activations {}",
                other.name,
                lossy.bits(),
                lossy.name()
            )));
        }
        for (_, variants) in &mut pairings {
            variants.retain(takes_it);
        }
    }
    let shapes = &args.shapes;
    let operation = shapes.op.or(named
        .variants
        .iter()
        .find_map(|it| match it.operations[..] {
            [only] if shapes.shape.is_some() => Some(only),
            _ => None,
        }));
    let products = match shapes.shape.is_some() || shapes.shapes.is_some() {
        true => Some(shapes.products_in(session, &named.formats, operation)?),
        false => None,
    };
    let fuzzing = Fuzzing {
        pairings: &pairings,
        named_formats: &named.formats,
        named_variants: &named.variants,
        operation,
        products: products.as_deref(),
        cases: args.cases,
        seed: args.seed,
        replay: args.replay(folder),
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
    fuzzing.run(&checker)?;
    let options = TuneOptions {
        effort: Effort::Off,
        retune: false,
        pinned: None,
        forced: BTreeMap::new(),
        lossy: None,
    };
    for (label, graph) in graphs {
        // Each back end would note its memory plan.
        let mut tuner = gpu.tuner(&options);
        tuner.report = &Silent;
        let outcome = check_model(&gpu.card, &mut tuner, &graph);
        let agreement = outcome.map_err(|fault| Error::Device(format!("{label}: {fault}")))?;
        print_line(format!("{label}: ok; {agreement}"))?;
    }
    let (space, families) = (
        gpu.tuner(&options).space,
        Vec::from_iter(models.iter().filter(|it| it.kinds().next().is_some())),
    );
    let cases = (args.cases).unwrap_or(FEWEST_OPERATIONS.div_ceil(families.len().max(1)));
    for family in families {
        let mut count = 0;
        for number in (0..cases).map(|it| args.seed.wrapping_add(it as u32)) {
            let has_run = checker.operation(&space, family, number).map_err(|fault| {
                let words = fuzzing.replay.iter().chain([&family.name]);
                let command = shlex::try_join(words.map(String::as_str)).unwrap_or_default();
                Error::Device(format!(
                    "{fault}\nTo replay it: {command} --seed {number} --cases 1"
                ))
            })?;
            count += usize::from(has_run);
        }
        print_line(format!(
            "{}: ok in {count} operations at real sizes",
            family.name
        ))?;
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

fn open_device(session: &Session, flag: GpuFlag, arch: Option<Arch>) -> Result<Gpu<'_>> {
    if flag == GpuFlag::Wgpu {
        let adapter = Gpu::on_adapter(session, &find_adapter(true)?, arch.as_ref())?;
        (session.report).note(&format!("checking on {}", adapter.card.info().name));
        return Ok(adapter);
    }
    let can_hold = |own: Arch| arch.as_ref().is_none_or(|it| own.hold_to(it).is_ok());
    let cause = match Card::probe() {
        Ok(_) if can_hold(Card::supported(&session.specs)?) => {
            let gpu = Gpu::open(session, arch.as_ref())?;
            (session.report).note(&format!("checking on {}", gpu.card.info().name));
            return Ok(gpu);
        }
        Ok(card) => format!("{} lacks features of that --arch", card.name),
        Err(error) => error.to_string(),
    };
    (session.report).note(&format!(
        "no GPU can run the kernels, so checking in the emulator: {}",
        cause.lines().next().unwrap_or_default()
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

/// What the user has asked for by name.
#[derive(Default)]
struct Named {
    formats: Vec<Arc<Format>>,
    variants: Vec<Arc<Variant>>,
}

impl Named {
    /// With the named model specs.
    fn parse<'s>(specs: &'s Specs, args: &CheckArgs) -> Result<(Self, Vec<&'s ModelFile>)> {
        let (mut named, mut models) = (Self::default(), Vec::new());
        let format = (args.shapes.format.as_ref()).filter(|it| !it.eq_ignore_ascii_case("all"));
        named
            .formats
            .extend(format.map(|it| specs.format(it)).transpose()?);
        for name in &args.names {
            match (
                specs.format(name),
                Selection::parse(specs, name),
                specs.model_file(name),
            ) {
                (Ok(format), ..) => named.formats.push(format),
                (_, Ok(selection), _) => named.variants.push(selection.variant),
                (.., Ok(family)) if family.kinds().next().is_some() => models.push(family),
                (.., Ok(parent)) => models.extend(heirs_of(specs, &[parent])?),
                (_, Err(error), _) if name.contains([' ', '=']) => return Err(error),
                _ if specs.packings().iter().any(|it| it.name == *name) => {
                    return Err(Error::Usage(format!(
                        "{name} is a packing, which has no kernels of its own; `kgen inspect MODEL` \
                         tries it on a checkpoint"
                    )));
                }
                (Err(a), Err(b), Err(c)) => return Err(Error::Usage(format!("{a}\n{b}\n{c}"))),
            }
        }
        for text in &args.variant {
            named.variants.push(Selection::parse(specs, text)?.variant);
        }
        let is_misplaced = |it: &&Arc<Variant>| it.is_wgsl() != (args.device == GpuFlag::Wgpu);
        if let Some(variant) = named.variants.iter().find(is_misplaced) {
            let device = if variant.is_wgsl() { "wgpu" } else { "cuda" };
            return Err(Error::Usage(format!(
                "{} needs --device {device}",
                variant.name
            )));
        }
        Ok((named, models))
    }

    fn is_empty(&self) -> bool {
        self.formats.is_empty() && self.variants.is_empty()
    }

    /// Naming none of a kind means all of it.
    fn pairings(&self, specs: &Specs, flag: GpuFlag) -> Vec<Pairing> {
        fn or_all<'a, T>(named: &'a [T], all: &'a [T]) -> &'a [T] {
            if named.is_empty() { all } else { named }
        }
        let variants = or_all(&self.variants, variants_of(specs, flag));
        let formats = or_all(&self.formats, specs.formats()).iter();
        formats.map(|it| (it.clone(), variants.to_vec())).collect()
    }
}

/// The operation whose folder holds a template, unless products or their checks use it.
fn operation_of(template: &str) -> Option<&str> {
    let (folder, _) = template.split_once('/')?;
    (!["cores", "product", "export", "embed"].contains(&folder)).then_some(folder)
}

/// For each operation with a template in the folder, the first family that has it.
fn users_of<'s>(specs: &'s Specs, added: &Additions, flag: GpuFlag) -> Result<Vec<&'s ModelFile>> {
    let (templates, dialect) = match flag {
        GpuFlag::Cuda => (&added.templates, Dialect::Cuda),
        GpuFlag::Wgpu => (&added.shaders, Dialect::Wgsl),
    };
    let mut sought = Vec::from_iter(templates.iter().filter_map(|it| operation_of(it)));
    let (target, mut users) = (
        decode_target(dialect, Capacity::default(), None),
        Vec::new(),
    );
    for family in specs.models() {
        let Some(kind) = family.kinds().next().filter(|_| !sought.is_empty()) else {
            continue;
        };
        let problems = other_problems(&model::tiny(family, kind, true, specs, 0)?, &target)?;
        let before = sought.len();
        // Every family draws tokens.
        sought.retain(|&name| {
            name != "sample" && !problems.iter().any(|it| it.to_string().starts_with(name))
        });
        users.extend((sought.len() < before).then_some(family));
    }
    Ok(users)
}

/// The pairs whose kernels a folder can change. Any template but a core or another operation's may
/// reach them all.
fn touched_by(specs: &Specs, added: &Additions, flag: GpuFlag) -> Vec<Pairing> {
    let (all, templates) = match flag {
        GpuFlag::Cuda => (specs.variants(), &added.templates),
        GpuFlag::Wgpu => (specs.wgsl_variants(), &added.shaders),
    };
    let is_core = |path: &String| all.iter().any(|it| it.core == *path);
    let touches_all = (templates.iter()).any(|it| !is_core(it) && operation_of(it).is_none());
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
