//! `kgen export`: tuned kernels as files for projects that have no Rust and no JIT.

use std::collections::HashSet;
use std::path::PathBuf;

use clap::Args;
use serde_json::{Map, Value, json};

use super::console::print_line;
use super::gpu::{Gpu, TuningArgs, compiler_without_card};
use super::output::prepare_output;
use super::shapes::{ActivationArgs, ShapeArgs};
use super::subject::{RANDOM_HELP, Subject};
use super::{MODEL_HELP, Session};
use crate::codegen::{Candidate, Generator};
use crate::compile::fuse;
use crate::device::{Card, find_adapter, validate_wgsl};
use crate::error::{Error, Result};
use crate::ops::product::{Dtype, Multiply, Product, export_name};
use crate::report::Report;
use crate::spec::{Arch, Lossy, MOST_TOKENS};
use crate::tune::{Effort, Problem, SearchSpace, TuneOptions, erased};
use crate::whole_file::write_whole;

/// Says which of a model's tensors each kernel takes.
const MANIFEST: &str = "tensors.json";

const SHAPE_FLAGS: [&str; 4] = ["shapes", "format", "shape", "op"];

#[derive(Args)]
pub struct ExportArgs {
    #[arg(help = format!("{MODEL_HELP}, whose own shapes are exported [default: the shape set 35b]"))]
    #[arg(conflicts_with_all = SHAPE_FLAGS)]
    model: Option<String>,
    /// The numbers of tokens that a model's kernels are tuned for
    #[arg(
        long,
        value_name = "M,...",
        value_delimiter = ',',
        default_value = "1,512",
        requires = "model",
        conflicts_with_all = SHAPE_FLAGS
    )]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=MOST_TOKENS as i64))]
    tokens: Vec<u32>,
    #[arg(long, help = RANDOM_HELP, value_name = "FORMAT", requires = "model", conflicts_with_all = SHAPE_FLAGS)]
    random_weights: Option<Option<String>>,
    /// The type of the kernels' input and output: f32, f16 or bf16
    #[arg(long, value_name = "TYPE", default_value = "f32")]
    dtype: Dtype,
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
    prepare_output(Some(&args.out), &session.specs)?;
    let specs = &session.specs;
    let arch = args.arch.as_deref().map(|name| specs.arch(name));
    let arch = arch.transpose()?;
    if args.dtype != Dtype::F32 && arch.as_ref().is_some_and(Arch::is_wgsl) {
        let message = "WGSL kernels take f32 only; drop --dtype, or name a CUDA card with --arch";
        return Err(Error::Usage(message.into()));
    }
    let (products, manifest) = match &args.model {
        Some(model) => of_model(session, model, args).map(|it| (it.0, Some(it.1)))?,
        None => (args.shapes.products(session, "35b")?, None),
    };
    let (mut products, mut seen) = (
        args.activations.round(products, &session.report),
        HashSet::new(),
    );
    products.retain(|it| seen.insert(it.key()));
    let options = args.tuning.resolve(specs, &products)?;
    let (generator, candidates) = match (arch, Card::probe()) {
        (None, Err(error)) => {
            return Err(Error::Device(format!(
                "{error}\nTo export without a card, name one: --arch sm_90a"
            )));
        }
        (Some(arch), _) if arch.is_wgsl() => {
            match find_adapter(false).and_then(|it| Gpu::on_adapter(session, &it, Some(&arch))) {
                Ok(gpu) => timed(gpu, &options, &products)?,
                Err(_) => untimed(session, &arch, options, &products, args.dtype)?,
            }
        }
        (Some(arch), probe)
            if !(probe.as_ref()).is_ok_and(|it| it.capability == arch.capability) =>
        {
            untimed(session, &arch, options, &products, args.dtype)?
        }
        _ => timed(Gpu::open(session, None)?, &options, &products)?,
    };
    let write = |name: &str, text: &str| {
        let path = args.out.join(name);
        write_whole(&path, text.as_bytes()).and_then(|()| print_line(path.display()))
    };
    for (product, candidate) in products.iter().zip(&candidates) {
        let files = if generator.arch().is_wgsl() {
            generator.export_wgsl(product, candidate)?
        } else {
            let export = generator.export(product, candidate, args.dtype)?;
            let name = |extension| format!("{}.{extension}", export.name);
            vec![(name("h"), export.header), (name("cu"), export.source)]
        };
        session.report.note(&format!("{product}: {candidate}"));
        (files.iter()).try_for_each(|(name, text)| write(name, text))?;
    }
    manifest.map_or(Ok(()), |it| write(MANIFEST, &format!("{it:#}\n")))
}

/// The model's products, with repeats, and the manifest.
fn of_model(session: &Session, model: &str, args: &ExportArgs) -> Result<(Vec<Product>, Value)> {
    let random = args.random_weights.as_ref().map(Option::as_deref);
    let graph = fuse(&Subject::open(session, model, random, None)?.graph()?);
    let (mut products, mut kernels) = (Vec::new(), Map::new());
    for &tokens in &args.tokens {
        let multiplies = graph.nodes().filter_map(|it| it.as_a::<Multiply>());
        for (product, tensors) in multiplies.flat_map(|it| it.bare_products(tokens as usize)) {
            let name = export_name(
                &product.clone().rounded(args.activations.lossy()),
                args.dtype,
            );
            let (calls, tensors) = (kernels.entry(name).or_insert(json!([])), json!(tensors));
            if let Some(calls) = calls.as_array_mut().filter(|it| !it.contains(&tensors)) {
                calls.push(tensors);
            }
            products.push(product);
        }
    }
    Ok((products, json!({ "version": 1, "kernels": kernels })))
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
    dtype: Dtype,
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
    let choose = |product: &Product| {
        let candidate = space.untimed(product, &session.report)?.candidate;
        let (source, _) = product.render_in(&generator, &candidate, dtype)?;
        Ok((candidate, source))
    };
    let (candidates, rendered): (Vec<_>, Vec<_>) =
        products.iter().map(choose).collect::<Result<_>>()?;
    let sources = Vec::from_iter(rendered.iter().flat_map(|it| it.kernels()));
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
    Ok((generator, candidates))
}
