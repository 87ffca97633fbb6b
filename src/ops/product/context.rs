//! What all of a product's templates see.

use serde::Serialize;
use serde_json::json;
use tera::Context;

use super::Product;
use crate::codegen::{Candidate, Extent, Generator, Pace, context_of};
use crate::error::{Error, Result};
use crate::spec::Variant;

/// The blocks that write one output.
#[derive(Serialize)]
pub(super) struct Part {
    n: usize,
    rows_before: usize,
    first_block: usize,
    pub blocks: usize,
}

pub(super) fn variant_of(candidate: &Candidate) -> &Variant {
    candidate
        .spec
        .as_ref()
        .expect("a product's candidates come from variant specs")
}

impl Product {
    pub(super) fn kernel_name(&self) -> String {
        let formats = self.formats();
        let names = Vec::from_iter(formats.iter().map(|format| format.name.to_lowercase()));
        format!("{}_{}", self.operation, names.join("_"))
    }

    /// What all its templates see, and the table of a kernel that decodes weights.
    pub(super) fn context(
        &self,
        generator: &Generator,
        candidate: &Candidate,
    ) -> Result<(Context, Vec<u32>)> {
        let formats = self.formats();
        let matrices = self.matrices.iter().enumerate().map(|(index, matrix)| {
            json!({
                "name": format!("weights{index}"),
                "format": formats.iter().position(|it| it.name == matrix.format.name),
                "bias": matrix.bias,
                "routed": index < self.tables(),
            })
        });
        let experts = self.experts.map(|it| {
            json!({
                "count": it.count, "used": it.used, "shared": self.has_shared_expert(), "tables": self.tables(),
                "from_logits": self.router().is_some(), "router": self.router(),
                "own": it.count.div_ceil(candidate.value("threads")),
            })
        });
        let (mut context, table) = generator.decoders(&formats)?;
        for name in [
            "rows",
            "slices",
            "columns",
            "resident",
            "inline",
            "core_bytes",
        ] {
            context.insert(name, &candidate.value(name));
        }
        context.extend(context_of(&self.facts(0))?);
        context.extend(context_of(&json!({
            "title": self.to_string(),
            "variant": candidate.at(Pace::default()).to_string(),
            "summary": variant_of(candidate).summary,
            "values": candidate.configuration.values,
            "operation": self.operation,
            "matrices": matrices.collect::<Vec<_>>(),
            "parts": parts(self, candidate.value("rows")),
            "experts": experts,
            "batched": self.m > 1,
            "norm": self.norm,
            "biased": self.experts.is_none() && self.matrices.iter().any(|matrix| matrix.bias),
            "epilogue": self.epilogue.context(generator.dialect(), self.factors()),
            "helpers": self.epilogue.helpers(),
        }))?);
        Ok((context, table))
    }

    /// The blocks of a kernel for a few tokens, for each chunk of them.
    pub(super) fn matvec_blocks(&self, candidate: &Candidate) -> Extent {
        let blocks = parts(self, candidate.value("rows"))
            .into_iter()
            .map(|it| it.blocks);
        Extent::chunked(
            self.slots() * blocks.sum::<usize>(),
            candidate.value("columns"),
        )
    }
}

/// Adds the variant's own part of the kernel to `context`.
pub(super) fn insert_core(
    generator: &Generator,
    candidate: &Candidate,
    context: &mut Context,
) -> Result<()> {
    let core = (generator.render_part(&variant_of(candidate).core, context)).map_err(|error| {
        Error::Compile(format!("the variant {candidate} does not render: {error}"))
    })?;
    context.insert("core", core.trim_end());
    Ok(())
}

pub(super) fn parts(product: &Product, rows: usize) -> Vec<Part> {
    let (mut rows_before, mut first_block) = (0, 0);
    let part = |n: usize| {
        let part = Part {
            n,
            rows_before,
            first_block,
            blocks: n.div_ceil(rows),
        };
        rows_before += n;
        first_block += part.blocks;
        part
    };
    product.outputs().into_iter().map(part).collect()
}
