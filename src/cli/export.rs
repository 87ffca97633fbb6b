//! `kgen export`: tuned kernels as files for projects that have no Rust and no JIT.

use std::collections::HashSet;
use std::path::PathBuf;

use clap::Args;

use super::Session;
use super::console::print_line;
use super::gpu::{Gpu, TuningArgs};
use super::output::prepare_output;
use super::shapes::ShapeArgs;
use crate::codegen::{Candidate, Generator};
use crate::device::{Card, find_adapter};
use crate::error::{Error, Result};
use crate::ops::product::Product;
use crate::report::Report;
use crate::spec::Arch;
use crate::tune::{Problem, SearchSpace, TuneOptions, erased};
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
    shapes: ShapeArgs,
    #[command(flatten)]
    tuning: TuningArgs,
}

pub fn export(session: &Session, args: &ExportArgs) -> Result<()> {
    prepare_output(Some(&args.out))?;
    let specs = &session.specs;
    let options = args.tuning.resolve(specs)?;
    let arch = args.arch.as_deref().map(|name| specs.arch(name));
    let (mut products, mut seen) = (args.shapes.products(session, "35b")?, HashSet::new());
    products.retain(|it| seen.insert(it.key()));
    let (generator, candidates) = match (arch.transpose()?, Card::probe()) {
        (None, Err(error)) => {
            return Err(Error::Device(format!(
                "{error}\nTo export without a card, name one: --arch sm_90a"
            )));
        }
        (Some(arch), _) if arch.is_wgsl() => {
            match find_adapter(false).and_then(|it| Gpu::on_adapter(session, &it, Some(&arch))) {
                Ok(gpu) => timed(gpu, &options, &products)?,
                Err(_) => untimed(session, &arch, &options, &products)?,
            }
        }
        (Some(arch), probe)
            if !(probe.as_ref()).is_ok_and(|it| it.capability == arch.capability) =>
        {
            untimed(session, &arch, &options, &products)?
        }
        _ => timed(Gpu::open(session, None)?, &options, &products)?,
    };
    let mut paths = Vec::new();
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
            paths.push(path);
        }
    }
    // Last, because a closed stdout ends the command as a success.
    paths.iter().try_for_each(|path| print_line(path.display()))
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
    options: &TuneOptions,
    products: &[Product],
) -> Result<(Generator, Vec<Candidate>)> {
    let choices = match &options.pinned {
        Some(pinned) => format!("the choices that were made on {}", pinned.gpu),
        None => "the defaults; --tuning takes a file from `kgen tune --out`".into(),
    };
    session.report.note(&format!(
        "there is no {} card here, so nothing is timed or checked: exporting {choices}",
        arch.name
    ));
    let generator = Generator::new(&session.specs, arch)?;
    let space = SearchSpace {
        specs: &session.specs,
        generator: &generator,
        options,
        sms: arch.typical_sms,
    };
    let choose = |product: &Product| match space.pinned(product, &session.report)? {
        Some(entrant) => Ok(entrant.candidate),
        None => Ok(product.candidates(&space)?.remove(0)),
    };
    let candidates = products.iter().map(choose).collect::<Result<_>>()?;
    Ok((generator, candidates))
}
