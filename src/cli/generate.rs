//! `kgen gen`: a kernel as source or as machine code.

use std::path::PathBuf;

use clap::{Args, ValueEnum};

use super::Session;
use super::console::print;
use super::gpu::compiler_without_card;
use super::output::prepare_output;
use super::selection::{SELECTION, Selection};
use super::shapes::{ActivationArgs, ShapeArgs};
use crate::codegen::{Generator, Rendered};
use crate::device::Card;
use crate::error::{Error, Result};
use crate::jit::disassemble;
use crate::spec::Arch;
use crate::tune::Problem;
use crate::whole_file::write_whole;

/// For when there is no card to ask.
const DEFAULT_ARCH: &str = "sm_90a";
const DEFAULT_FORMAT: &str = "Q4_K";
const DEFAULT_SHAPE: &str = "1,2048,2048";

#[derive(Args)]
#[command(after_help = format!("The format is {DEFAULT_FORMAT} and the shape {DEFAULT_SHAPE} unless they are given."))]
pub struct GenArgs {
    /// A variant, such as `vsm2` or `"dp4a slices=8 depth=2"` [default: the cheapest by the cost models]
    #[arg(long, value_name = SELECTION)]
    variant: Option<String>,
    /// The GPU architecture, or wgsl with any of +subgroups, +packed_dot, +f16, +wide_blocks, +matrices and +small_matrices [default: the card's, or sm_90a without one]
    #[arg(long, value_name = "ARCH")]
    arch: Option<String>,
    /// What to print of a CUDA kernel [default: cuda]
    #[arg(long, value_enum)]
    emit: Option<Emit>,
    /// Write to FILE, not to stdout
    #[arg(long, value_name = "FILE")]
    out: Option<PathBuf>,
    #[command(flatten)]
    activations: ActivationArgs,
    #[command(flatten)]
    shapes: ShapeArgs,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Emit {
    /// The source
    Cuda,
    /// NVRTC's PTX for each pass
    Ptx,
    /// The main pass, compiled; needs --out
    Cubin,
    /// Each pass's machine code; needs nvdisasm
    Sass,
}

pub fn generate(session: &Session, args: &GenArgs) -> Result<()> {
    prepare_output(args.out.as_deref(), &session.specs)?;
    let specs = &session.specs;
    let arch = match &args.arch {
        Some(name) => specs.arch(name)?,
        None => Card::probe().map_or_else(
            |_| specs.arch(DEFAULT_ARCH),
            |it| specs.arch_for(it.capability),
        )?,
    };
    if arch.is_wgsl() && args.emit.is_some() {
        return Err(Error::Usage(
            "WGSL is printed only as source; drop --emit".into(),
        ));
    }
    let kernels = render(session, args, &arch)?;
    let bytes = match (args.emit, &kernels[..]) {
        (Some(Emit::Cubin), [kernel]) if args.out.is_some() => {
            let compiler = compiler_without_card(session, &arch, true)?;
            let mut cubins = compiler.compile(&[kernel.main()], &arch, &session.report);
            cubins.remove(0)?.image
        }
        (Some(Emit::Cubin), _) => {
            return Err(Error::Usage(
                "a cubin is binary and holds one kernel, so give one shape and --out FILE".into(),
            ));
        }
        (emit, _) => texts(session, emit, &kernels, &arch)?.join("\n").into(),
    };
    match &args.out {
        Some(path) => write_whole(path, &bytes),
        None => print(String::from_utf8_lossy(&bytes)),
    }
}

/// The cheapest kernel for each shape that the variant is for.
fn render(session: &Session, args: &GenArgs, arch: &Arch) -> Result<Vec<Rendered>> {
    let specs = &session.specs;
    let selection = args.variant.as_ref().map(|it| Selection::parse(specs, it));
    let (selection, mut shapes) = (selection.transpose()?, args.shapes.clone());
    if shapes.shapes.is_none() {
        shapes.format.get_or_insert(DEFAULT_FORMAT.into());
        shapes
            .shape
            .get_or_insert(DEFAULT_SHAPE.parse().map_err(Error::Usage)?);
        shapes.op = shapes.op.or(selection.as_ref().and_then(|it| it.operation));
    }
    let mut products = (args.activations).round(shapes.products(session, "")?, &session.report);
    let variants = match &selection {
        Some(selection) => {
            selection.expect_among(specs, &products)?;
            products.retain(|it| selection.variant.operations.contains(&it.operation));
            std::slice::from_ref(&selection.variant)
        }
        None => specs.variants_for(arch),
    };
    let generator = Generator::new(specs, arch)?;
    let kernels = products.iter().map(|product| {
        let candidates = product.candidates_among(&generator, variants, arch.typical_sms)?;
        product.render(&generator, &candidates[0])
    });
    kernels.collect()
}

fn texts(
    session: &Session,
    emit: Option<Emit>,
    kernels: &[Rendered],
    arch: &Arch,
) -> Result<Vec<String>> {
    let passes = Vec::from_iter(kernels.iter().flat_map(Rendered::kernels));
    match emit {
        Some(Emit::Ptx) => {
            let compiler = compiler_without_card(session, arch, true)?;
            passes.iter().map(|it| compiler.ptx(it, arch)).collect()
        }
        Some(Emit::Sass) => {
            let cubins =
                compiler_without_card(session, arch, true)?.compile(&passes, arch, &session.report);
            cubins.into_iter().map(|it| disassemble(&it?)).collect()
        }
        _ if arch.is_wgsl() => Ok(kernels.iter().map(Rendered::to_modules).collect()),
        _ => Ok(kernels.iter().map(Rendered::to_file).collect()),
    }
}
