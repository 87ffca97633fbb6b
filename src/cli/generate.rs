//! `kgen gen`: the CUDA or WGSL source of one kernel.

use std::path::PathBuf;

use clap::Args;

use super::Session;
use super::console::print;
use super::output::prepare_output;
use super::shapes::{Shape, product_of, variant_for};
use crate::codegen::Generator;
use crate::device::Card;
use crate::error::{Error, Result};
use crate::spec::Operation;
use crate::tune::Problem;
use crate::whole_file::write_whole;

/// For when there is no card to ask.
const DEFAULT_ARCH: &str = "sm_90a";

#[derive(Args)]
pub struct GenArgs {
    /// matmul, gate_up, moe_gate_up, moe_down or moe_matmul
    #[arg(long, value_name = "OP", default_value = "matmul")]
    op: Operation,
    /// The weights' format, such as Q4_K
    #[arg(long, value_name = "F", default_value = "Q4_K")]
    format: String,
    /// A variant, with any of its axes: `vsm2`, or `"dp4a slices=8 depth=2"` [default: the cheapest by the cost models]
    #[arg(long, value_name = "NAME")]
    variant: Option<String>,
    /// The GPU architecture, or wgsl with any of +subgroups, +packed_dot, +f16 and +wide_blocks [default: the card's, or sm_90a without one]
    #[arg(long, value_name = "ARCH")]
    arch: Option<String>,
    /// Tokens, output rows and row length
    #[arg(long, value_name = "M,N,K", default_value = "1,2048,2048")]
    shape: Shape,
    /// Write to FILE, not to stdout
    #[arg(long, value_name = "FILE")]
    out: Option<PathBuf>,
}

pub fn generate(session: &Session, args: &GenArgs) -> Result<()> {
    prepare_output(args.out.as_deref())?;
    let specs = &session.specs;
    let arch = match &args.arch {
        Some(name) => specs.arch(name)?,
        None => Card::probe().map_or_else(
            |_| specs.arch(DEFAULT_ARCH),
            |it| specs.arch_for(it.capability),
        )?,
    };
    let product = product_of(specs, args.op, &args.format, args.shape)?;
    let mut words = args.variant.iter().flat_map(|text| text.split_whitespace());
    let variants = match words.next() {
        Some(name) => vec![variant_for(specs, name, args.op)?],
        None => specs.variants_for(&arch).to_vec(),
    };
    let generator = Generator::new(specs, &arch)?;
    let candidates = product.candidates_among(&generator, &variants, arch.typical_sms)?;
    let has_axes = |name: String| {
        words
            .clone()
            .all(|axis| name.split(' ').any(|word| word == axis))
    };
    let Some(candidate) = candidates.iter().find(|it| has_axes(it.to_string())) else {
        return Err(Error::Usage(format!(
            "no candidate for {product} has those axes; one that exists is `{}`",
            candidates[0]
        )));
    };
    let source = product.render(&generator, candidate)?;
    let text = match arch.is_wgsl() {
        true => source.to_modules(),
        false => source.to_file(),
    };
    match &args.out {
        Some(path) => write_whole(path, text.as_bytes()),
        None => print(text),
    }
}
