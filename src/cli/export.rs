//! `kgen export`: tuned kernels as files for projects that have no Rust and no JIT.

use std::collections::HashSet;
use std::path::PathBuf;

use clap::Args;

use super::Session;
use super::console::print_line;
use super::gpu::{Gpu, TuningArgs, compiler_without_card};
use super::output::prepare_output;
use super::shapes::{ActivationArgs, ShapeArgs};
use crate::codegen::{Candidate, Generator};
use crate::device::{Card, find_adapter, validate_wgsl};
use crate::error::{Error, Result};
use crate::ops::product::Product;
use crate::report::Report;
use crate::spec::{Arch, Lossy};
use crate::tune::{Effort, Problem, SearchSpace, TuneOptions, erased};
use crate::whole_file::write_whole;

#[derive(Args)]
pub struct ExportArgs {
    /// The folder that gets a .cu and a .h file for each shape, or its .wgsl files and a .json
    #[arg(long, value_name = "DIR")]
    out: PathBuf,
    /// The GPU architecture, such as sm_120a or wgsl. Without such a card, nothing is timed
    #[arg(long, value_name = "ARCH")]
    arch: Option<String>,
    #[command(flatten)]
    activations: ActivationArgs,
    #[command(flatten)]
    shapes: ShapeArgs,
    #[command(flatten)]
    tuning: TuningArgs,
}

pub fn export(session: &Session, args: &ExportArgs) -> Result<()> {
    if args.activations.lossy() == Some(Lossy::Fp8) {
        return Err(Error::Usage(
            "exported kernels cannot bring their weights into fp8's range; drop --activations fp8"
                .into(),
        ));
    }
    prepare_output(Some(&args.out))?;
    let specs = &session.specs;
    let arch = args.arch.as_deref().map(|name| specs.arch(name));
    let products = args.shapes.products(session, "35b")?;
    let (mut products, mut seen) = (
        args.activations.round(products, &session.report),
        HashSet::new(),
    );
    products.retain(|it| seen.insert(it.key()));
    let options = args.tuning.resolve(specs, &products)?;
    let (generator, candidates) = match (arch.transpose()?, Card::probe()) {
        (None, Err(error)) => {
            return Err(Error::Device(format!(
                "{error}\nTo export without a card, name one: --arch sm_90a"
            )));
        }
        (Some(arch), _) if arch.is_wgsl() => {
            match find_adapter(false).and_then(|it| Gpu::on_adapter(session, &it, Some(&arch))) {
                Ok(gpu) => timed(gpu, &options, &products)?,
                Err(_) => untimed(session, &arch, options, &products)?,
            }
        }
        (Some(arch), probe)
            if !(probe.as_ref()).is_ok_and(|it| it.capability == arch.capability) =>
        {
            untimed(session, &arch, options, &products)?
        }
        _ => timed(Gpu::open(session, None)?, &options, &products)?,
    };
    for (product, candidate) in products.iter().zip(&candidates) {
        let files = if generator.arch().is_wgsl() {
            generator.export_wgsl(product, candidate)?
        } else {
            let export = generator.export(product, candidate)?;
            let name = |extension| format!("{}.{extension}", export.name);
            vec![(name("h"), export.header), (name("cu"), export.source)]
        };
        session.report.note(&format!("{product}: {candidate}"));
        for (name, text) in files {
            let path = args.out.join(name);
            write_whole(&path, text.as_bytes())?;
            print_line(path.display())?;
        }
    }
    Ok(())
}

fn timed(
    gpu: Gpu,
    options: &TuneOptions,
    products: &[Product],
) -> Result<(Generator, Vec<Candidate>)> {
    let chosen = gpu.tuner(options).choose(&erased(products))?;
    let candidates = chosen.into_iter().map(|(candidate, _)| candidate);
    Ok((gpu.generator, candidates.collect()))
}

fn untimed(
    session: &Session,
    arch: &Arch,
    mut options: TuneOptions,
    products: &[Product],
) -> Result<(Generator, Vec<Candidate>)> {
    let choices = match &options.pinned {
        Some(pinned) => format!("the choices that were made on {}", pinned.gpu),
        None => "the defaults; --tuning takes a file from `kgen tune --out`".into(),
    };
    session.report.note(&format!(
        "there is no {} card here, so nothing is timed or run: exporting {choices}",
        arch.name
    ));
    let generator = Generator::new(&session.specs, arch)?;
    options.effort = Effort::Off;
    let space = SearchSpace {
        specs: &session.specs,
        generator: &generator,
        options: &options,
        sms: arch.typical_sms,
        shipment: None,
    };
    let chosen = products.iter().map(|it| space.untimed(it, &session.report));
    let chosen = chosen.collect::<Result<Vec<_>>>()?;
    let sources = Vec::from_iter(chosen.iter().flat_map(|it| it.source.kernels()));
    if arch.is_wgsl() {
        sources.into_iter().try_for_each(validate_wgsl)?;
    } else if let Ok(compiler) = compiler_without_card(session, arch, false) {
        let cubins = compiler.compile(&sources, arch, &session.report);
        cubins.into_iter().try_for_each(|it| it.map(drop))?;
    } else {
        (session.report).note(
            "the kernels are not compiled, since NVRTC is absent; `kgen tune --arch` installs it",
        );
    }
    let candidates = chosen.into_iter().map(|it| it.candidate).collect();
    Ok((generator, candidates))
}
