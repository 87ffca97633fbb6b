//! Renders a product in WGSL: for a few tokens, as prologue, core and epilogue.

use serde_json::json;

use super::context::{insert_core, variant_of};
use super::matvec::{MOST_HELD_QUARTERS, STAGE_THREADS};
use super::{Product, wgsl_gemm};
use crate::codegen::{
    Candidate, Dialect, Extent, Generator, Head, Pass, Rendered, Type, common, context_of,
};
use crate::error::{Error, Result};
use crate::spec::{Input, Kind};

/// What a candidate's values mean for a product.
struct Geometry {
    threads: usize,
    rows: usize,
    slices: usize,
    columns: usize,
    inline: bool,
    takes_int8: bool,
    /// Vectors that staging leaves for each group of input. Floats are read where they lie, so
    /// without a norm they need none.
    record: usize,
    /// Groups of input in a chunk of tokens.
    records: usize,
}

impl Geometry {
    fn new(product: &Product, candidate: &Candidate) -> Self {
        let takes_int8 = product
            .matrices
            .iter()
            .any(|it| !it.format.has_float_codes());
        Self {
            threads: candidate.value("threads"),
            rows: candidate.value("rows"),
            slices: candidate.value("slices"),
            columns: candidate.value("columns"),
            inline: candidate.value("inline") != 0,
            takes_int8,
            record: if takes_int8 { 3 } else { product.norm.into() },
            records: candidate.value("columns") * product.inputs() * product.steps() * 4,
        }
    }

    fn staged_bytes(&self) -> usize {
        16 * self.record * self.records
    }

    /// All but the formats' tables. It leaves room for each array's alignment.
    fn shared_bytes(&self, product: &Product) -> usize {
        let staged = if self.inline { self.staged_bytes() } else { 0 };
        let partials = product.sources() * self.slices * self.columns * self.rows;
        let routing = product.experts.map_or(0, |it| 7 * (it.used + 1));
        let ranks = (product.router().and(product.experts)).map_or(0, |it| it.count + 8);
        let groups = (product.router().and_then(|it| it.groups)).map_or(0, |it| it.count + 4);
        staged + 4 * (partials + routing + ranks + groups + 32 * self.columns + self.threads) + 128
    }
}

/// Whether the adapter can run the candidate.
pub fn fits(generator: &Generator, product: &Product, candidate: &Candidate) -> bool {
    let (geometry, arch) = (Geometry::new(product, candidate), generator.arch());
    let tables = generator.held_table_bytes(&product.formats());
    (geometry.threads <= Dialect::PORTABLE_THREADS || arch.has("wide_blocks"))
        && (geometry.inline || geometry.record > 0)
        && geometry.shared_bytes(product) + tables + candidate.value("core_bytes")
            <= arch.shared_bytes_per_block
}

pub fn render(generator: &Generator, product: &Product, candidate: &Candidate) -> Result<Rendered> {
    let variant = variant_of(candidate);
    match (variant.kind, variant.input) {
        (Kind::Matvec, Input::Int8) => render_matvec(generator, product, candidate),
        (Kind::Gemm, Input::F16) if variant.twin_of.is_none() && generator.arch().has("f16") => {
            wgsl_gemm::render(generator, product, candidate)
        }
        _ => Err(Error::Compile(format!(
            "the variant {candidate} must be a matvec of int8, or a gemm of f16 that lists the \
             feature f16 and is no twin, as WGSL has no other cores"
        ))),
    }
}

fn render_matvec(
    generator: &Generator,
    product: &Product,
    candidate: &Candidate,
) -> Result<Rendered> {
    let geometry = Geometry::new(product, candidate);
    let (threads, quarters) = (geometry.threads, 4 * geometry.records);
    let takes_floats = product
        .matrices
        .iter()
        .any(|it| it.format.has_float_codes());
    let (mut context, table) = product.context(generator, candidate)?;
    context.extend(context_of(&json!({
        "record": geometry.record,
        "takes_int8": geometry.takes_int8,
        "takes_floats": takes_floats,
        "held_quarters": quarters.div_ceil(threads).min(MOST_HELD_QUARTERS),
        "stages": true,
    }))?);

    let (mut passes, staged) = (Vec::new(), Type::wgsl("vec4<u32>"));
    if !geometry.inline {
        let signature =
            product.take_input(generator.signature().integer(common::TOKENS, Type::SIGNED));
        let head = Head::new(
            "stage",
            STAGE_THREADS,
            signature.write(common::SCRATCH, staged),
        );
        passes.push(Pass::new(
            generator.kernel("product/matvec/stage", head, context.clone())?,
            Extent::chunked(quarters.div_ceil(STAGE_THREADS), geometry.columns),
        ));
    }
    let stages = geometry.inline && geometry.record > 0;
    context.insert("stages", &stages);
    insert_core(generator, candidate, &mut context)?;
    let signature = product.take_biases(product.take_scales(generator.signature()));
    let signature = product.take_operands(signature.when(product.norm, |it| it.float("epsilon")));
    let signature = (product.take_weights(product.take_outputs(signature)))
        .integer(common::TOKENS, Type::SIGNED)
        .when(stages || takes_floats, |it| product.take_input(it))
        .when(!geometry.inline, |it| it.read(common::SCRATCH, staged));
    let head = Head::new(
        product.kernel_name(),
        threads,
        product.take_routes(signature),
    );
    let mut head = head.shared(geometry.shared_bytes(product));
    head.table = table;
    let source = generator.kernel("product/matvec/product", head, context)?;
    passes.push(Pass::new(source, product.matvec_blocks(candidate)));
    let scratch = usize::from(!geometry.inline) * geometry.staged_bytes();
    Ok(Rendered {
        scratch: Extent::chunked(scratch, geometry.columns),
        ..Rendered::new(candidate, passes)
    })
}
