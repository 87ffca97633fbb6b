//! Renders a product in WGSL, as prologue, core and epilogue.

use serde_json::json;

use super::PORTABLE_THREADS;
use crate::codegen::{
    Candidate, Extent, Generator, Head, Pass, Product, ProductSource, context_of,
};
use crate::error::{Error, Result};
use crate::spec::{Input, Kind};

const STAGE_THREADS: usize = 128;

/// Inline staging keeps this many loads of 32 bytes in flight in each thread.
const MOST_HELD_QUARTERS: usize = 4;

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
        let takes_int8 = product.matrices.iter().any(|it| !it.format.is_float());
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
        let routing = product.experts.map_or(0, |it| 5 * (it.used + 1));
        let ranks = (product.router().and(product.experts)).map_or(0, |it| it.count + 8);
        staged + 4 * (partials + routing + ranks + 32 * self.columns + self.threads) + 128
    }
}

impl Generator {
    /// Whether the adapter can run the candidate.
    pub(in crate::codegen) fn wgsl_fits(&self, product: &Product, candidate: &Candidate) -> bool {
        let geometry = Geometry::new(product, candidate);
        let tables = self.held_table_bytes(&product.formats());
        (geometry.threads <= PORTABLE_THREADS || self.arch.has("wide_blocks"))
            && (geometry.inline || geometry.record > 0)
            && geometry.shared_bytes(product) + tables + candidate.value("core_bytes")
                <= self.arch.shared_bytes_per_block
    }

    pub(in crate::codegen) fn wgsl_product(
        &self,
        product: &Product,
        candidate: &Candidate,
    ) -> Result<ProductSource> {
        if candidate.variant.precision() != (Kind::Matvec, Input::Int8) {
            return Err(Error::Compile(format!(
                "the variant {candidate} is not a matvec of int8, as WGSL cores must be"
            )));
        }
        let (formats, geometry) = (product.formats(), Geometry::new(product, candidate));
        let (threads, quarters) = (geometry.threads, 4 * geometry.records);
        let matrices = product.matrices.iter().enumerate().map(|(index, matrix)| {
            json!({
                "name": format!("weights{index}"),
                "format": formats.iter().position(|it| it.name == matrix.format.name),
                "bias": matrix.bias,
                "routed": index < product.tables(),
            })
        });
        let experts = product.experts.map(|it| {
            json!({
                "count": it.count, "used": it.used, "shared": it.shared, "tables": product.tables(),
                "router": product.router(), "own": it.count.div_ceil(threads),
            })
        });
        let parts = crate::codegen::product::parts(product, geometry.rows);
        let mut context = self.wgsl_decoders(&formats)?;
        context.extend(context_of(&product.facts(0))?);
        context.extend(context_of(&json!({
            "title": product.to_string(),
            "variant": candidate.to_string(),
            "summary": candidate.variant.summary,
            "values": candidate.configuration.values,
            "rows": geometry.rows,
            "slices": geometry.slices,
            "columns": geometry.columns,
            "inline": geometry.inline,
            "record": geometry.record,
            "takes_int8": geometry.takes_int8,
            "takes_floats": formats.iter().any(|it| it.is_float()),
            "held_quarters": quarters.div_ceil(threads).min(MOST_HELD_QUARTERS),
            "stages": true,
            "operation": product.operation,
            "matrices": matrices.collect::<Vec<_>>(),
            "parts": parts,
            "experts": experts,
            "norm": product.norm,
            "residual": product.residual,
            "gated": product.gated,
            "gates_result": product.gated && !product.experts.is_some_and(|it| it.shared),
            "clamped": product.clamped,
            "batched": product.m > 1,
        }))?);

        let mut passes = Vec::new();
        if !geometry.inline {
            passes.push(Pass {
                source: self.shader("product/stage", "stage", STAGE_THREADS, context.clone())?,
                blocks: Extent::chunked(quarters.div_ceil(STAGE_THREADS), geometry.columns),
            });
        }
        context.insert("stages", &(geometry.inline && geometry.record > 0));
        context.insert("core", &self.core(candidate, &context)?);
        let head = Head {
            name: product.kernel_name(),
            threads,
            shared_bytes: geometry.shared_bytes(product),
        };
        let blocks = product.slots() * parts.iter().map(|it| it.blocks).sum::<usize>();
        passes.push(Pass {
            source: self.kernel("product/product.wgsl.tera", head, context)?,
            blocks: Extent::chunked(blocks, geometry.columns),
        });
        let scratch = usize::from(!geometry.inline) * geometry.staged_bytes();
        Ok(ProductSource {
            main: passes.len() - 1,
            passes,
            pace: candidate.pace,
            order: candidate.order(),
            scratch: Extent::chunked(scratch, geometry.columns),
        })
    }
}
