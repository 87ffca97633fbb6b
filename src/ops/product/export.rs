//! A product's kernels with host code to launch them, for a C++ compiler.

use serde_json::json;

use super::{Dtype, Product};
use crate::codegen::{Candidate, Extent, Generator, Layout, Source, context_of, repack_threads};
use crate::error::{Error, Result};
use crate::spec::Operation;

/// Bounds a launcher's scratch memory. More tokens take several launches.
const MOST_AT_ONCE: usize = 4096;

/// The parameters that a launcher has values for, by these names.
const ARGUMENTS: [&str; 24] = [
    "weights0",
    "weights1",
    "scale0",
    "scale1",
    "table0",
    "table1",
    "ids",
    "shares",
    "fault",
    "x",
    "staged",
    "tokens",
    "out0",
    "x_f32",
    "out_f32",
    "blocks",
    "tiles",
    "tops",
    "phase",
    "matrices",
    "n",
    "k",
    "release",
    "prefetch_mb",
];

/// The texts of `{name}.h` and `{name}.cu`. Every symbol in them starts with `name`.
pub struct Export {
    pub name: String,
    pub header: String,
    pub source: String,
}

impl Generator {
    /// `product` is a bare operation in one format, as [`Product::from_case`] gives.
    pub fn export(&self, product: &Product, candidate: &Candidate, dtype: Dtype) -> Result<Export> {
        let (format, n, k) = (
            &product.matrices[0].format,
            product.matrices[0].n,
            product.k,
        );
        let experts = product.experts;
        let name = export_name(product, dtype);
        let (source, scratch) = product.render_in(self, candidate, dtype)?;
        let fits = |&tokens: &usize| {
            (source.passes.iter()).all(|pass| pass.blocks.of(tokens) <= i32::MAX as usize)
        };
        let passes = (source.passes.iter()).map(|it| describe(&it.source, Some(it.blocks)));
        let (repack, balance) = (self.repack(format)?, self.balance(format)?);
        let roles: &[&str] = match product.operation {
            Operation::GateUp | Operation::MoeGateUp => &["gate", "up"],
            _ => &["weights"],
        };
        let (major, minor) = self.arch().capability;
        let context = context_of(&json!({
            "name": name,
            "capitals": name.to_uppercase(),
            "title": product.to_string(),
            "variant": candidate.to_string(),
            "version": env!("CARGO_PKG_VERSION"),
            "arch": self.arch().name,
            "cuda_arch": 100 * major + 10 * minor,
            "overlaps": self.arch().has("dependent_launch"),
            "operation": product.operation,
            "format": format.name,
            "roles": roles,
            "n": n,
            "k": k,
            "experts": experts.map(|it| json!({ "count": it.count, "used": it.used })),
            "inputs": product.inputs(),
            "slots": product.slots(),
            "block_bytes": n * k / format.block_values * format.block_bytes,
            "weight_bytes": Layout::new(format).matrix_bytes(n, k),
            "repack_threads": repack_threads(n, k),
            "release": candidate.pace.release as u8,
            "prefetch_mb": candidate.pace.prefetch_mb,
            "at_once": match product.m {
                1 => 1,
                _ => (1..=MOST_AT_ONCE).rev().find(fits).unwrap_or(1),
            },
            "scratch": (scratch.bytes(1) > 0).then_some(scratch.own),
            "copies": (scratch.copies != [0, 0]).then_some(scratch.copies),
            "dtype": dtype.context(),
            "element": if dtype == Dtype::F32 { "float" } else { "uint16_t" },
            "prelude": self.prelude().trim_end(),
            "repack": describe(&repack, None)?,
            "balance": balance.map(|it| describe(&it, None)).transpose()?,
            "passes": passes.collect::<Result<Vec<_>>>()?,
        }))?;
        Ok(Export {
            header: self.render("export/header.h.tera", &context)?,
            source: self.render("export/source.cu.tera", &context)?,
            name,
        })
    }
}

pub fn export_name(product: &Product, dtype: Dtype) -> String {
    let (matrix, experts) = (&product.matrices[0], product.experts);
    format!(
        "kgen_{}_{}_m{}_n{}_k{}{}{}{}",
        product.operation,
        matrix.format.name.to_lowercase(),
        product.m,
        matrix.n,
        product.k,
        experts.map_or(String::new(), |it| format!("_{}of{}", it.used, it.count)),
        if product.lossy.is_some() { "_fp4" } else { "" },
        match dtype {
            Dtype::F32 => String::new(),
            _ => format!("_{}", dtype.name()),
        }
    )
}

fn describe(kernel: &Source, blocks: Option<Extent>) -> Result<serde_json::Value> {
    let parameters = Vec::from_iter(kernel.signature.parameters.iter().map(|it| &it.argument));
    if let Some(other) = (parameters.iter()).find(|it| !ARGUMENTS.contains(&it.as_str())) {
        return Err(Error::Compile(format!(
            "the template of {} takes `{other}`, which an exported launcher does not pass",
            kernel.name
        )));
    }
    let arguments: Vec<_> = parameters.iter().map(|it| format!("&a.{it}")).collect();
    Ok(json!({
        "name": kernel.name,
        "body": kernel.body.trim_end(),
        "threads": kernel.threads,
        "shared_bytes": kernel.shared_bytes,
        "blocks": blocks,
        "arguments": arguments.join(", "),
    }))
}
