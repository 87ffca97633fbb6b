//! Renders a product for a few tokens as prologue, core and epilogue.

use serde::Serialize;
use serde_json::json;

use super::decoder::Decoders;
use super::passes::{Extent, Pass, ProductSource};
use super::product::{Candidate, parts};
use super::{Generator, Head, Product, context_of};
use crate::error::Result;
use crate::spec::{Input, Operation};

const STAGE_THREADS: usize = 128;

/// Inline staging keeps this many loads of 32 bytes in flight in each thread.
const MOST_HELD_QUARTERS: usize = 4;

/// The forms in which a kernel's formats take activations.
#[derive(Serialize)]
struct Takes {
    int8: bool,
    f16: bool,
    f32: bool,
}

impl Takes {
    fn new(product: &Product, input: Input) -> Self {
        let any = |float| {
            product
                .matrices
                .iter()
                .any(|it| it.format.is_float() == float)
        };
        Self {
            int8: any(false) && input == Input::Int8,
            f16: any(false) && input == Input::F16,
            f32: any(true),
        }
    }
}

impl Generator {
    pub(super) fn matvec(&self, product: &Product, candidate: &Candidate) -> Result<ProductSource> {
        let decoders = Decoders::new(&product.formats());
        let [threads, columns] = ["threads", "columns"].map(|name| candidate.value(name));
        let inline = candidate.value("inline") != 0;
        let quarters = columns * product.inputs() * product.steps() * 16;
        let staged_bytes = staged_bytes(product, candidate);
        let parts = parts(product, candidate.value("rows"));
        let from_logits = product.router().is_some();
        let is_down = product.operation == Operation::MoeDown;
        let mut context = product.context(candidate, &decoders)?;
        context.extend(context_of(&json!({
            "bytes_per_step": product.weight_bytes().div_ceil(product.steps()).min(u32::MAX as usize),
            "parts": parts,
            "batched": product.m > 1,
            "takes": Takes::new(product, candidate.variant.input),
            "staged_bytes": staged_bytes,
            "stages": true,
            "held_quarters": quarters.div_ceil(threads).min(MOST_HELD_QUARTERS),
            "requests_early": product.experts.is_none() || from_logits && is_down,
            "releases_late": from_logits && !is_down,
        }))?);

        let mut passes = Vec::new();
        if !inline {
            let head = Head {
                name: "stage".into(),
                threads: STAGE_THREADS,
                shared_bytes: 0,
            };
            passes.push(Pass {
                source: self.kernel("product/stage.cu.tera", head, context.clone())?,
                blocks: Extent::chunked(quarters.div_ceil(STAGE_THREADS), columns),
            });
        }
        context.insert("stages", &inline);
        context.insert("core", &self.core(candidate, &context)?);
        let head = Head {
            name: product.kernel_name(),
            threads,
            shared_bytes: shared_bytes(product, candidate, decoders.grid_words),
        };
        let blocks = product.slots() * parts.iter().map(|it| it.blocks).sum::<usize>();
        passes.push(Pass {
            source: self.kernel("product/product.cu.tera", head, context)?,
            blocks: Extent::chunked(blocks, columns),
        });
        Ok(ProductSource {
            main: passes.len() - 1,
            passes,
            pace: candidate.pace,
            order: candidate.order(),
            scratch: Extent::chunked(if inline { 0 } else { staged_bytes }, columns),
        })
    }
}

/// `sizeof(Staged)`, which the template asserts.
fn staged_bytes(product: &Product, candidate: &Candidate) -> usize {
    let (takes, columns) = (
        Takes::new(product, candidate.variant.input),
        candidate.value("columns"),
    );
    let step_bytes = usize::from(takes.int8) * 192 * columns
        + usize::from(takes.f16) * (256 * columns + 32)
        + usize::from(takes.f32) * 576 * columns;
    product.steps() * (product.inputs() * step_bytes + usize::from(product.norm) * 16 * columns)
}

/// `sizeof(Shared)`, likewise.
pub fn shared_bytes(product: &Product, candidate: &Candidate, grid_words: usize) -> usize {
    let value = |name| candidate.value(name);
    let staged = if value("inline") != 0 {
        staged_bytes(product, candidate)
    } else {
        0
    };
    let routing = (product.experts).map_or(0, |it| 16 * (it.count + 1) * product.tables() + 256);
    let partials = 4 * product.sources() * value("slices") * value("columns") * value("rows");
    (staged + routing + value("core_bytes") + 4 * grid_words + partials + 32).next_multiple_of(16)
}
