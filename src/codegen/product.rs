//! The ways of computing a product that the variants offer, and what their templates have in common.

use std::fmt;
use std::sync::Arc;

use serde::Serialize;
use serde_json::json;
use tera::Context;

use super::decoder::Decoders;
use super::problem::Product;
use super::{Generator, Pace, ProductSource, context_of, gemm, matvec};
use crate::error::{Error, Result};
use crate::spec::{Configuration, Kind, Variant};

/// Experts for one token. A lane of one warp describes each.
pub const MOST_SLOTS: usize = 32;

/// A variant with a value for each of its axes.
#[derive(Clone, Debug)]
pub struct Candidate {
    pub variant: Arc<Variant>,
    pub configuration: Configuration,
    pub pace: Pace,
}

impl Candidate {
    pub(super) fn value(&self, name: &str) -> usize {
        self.configuration.values[name].max(0) as usize
    }

    /// What decides the order of its sums. Candidates that agree in it give the same bits at any m.
    pub fn order(&self) -> String {
        format!("{} slices={}", self.variant.name, self.value("slices"))
    }

    /// The variant's own estimate of its time, in nanoseconds.
    pub fn cost(&self) -> usize {
        self.value("cost")
    }
}

impl fmt::Display for Candidate {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let axes = self.configuration.axes.iter();
        let axes: String = axes
            .map(|(axis, value)| format!(" {axis}={value}"))
            .collect();
        formatter.pad(&format!("{}{axes}{}", self.variant.name, self.pace))
    }
}

/// The blocks that write one output.
#[derive(Serialize)]
pub(super) struct Part {
    n: usize,
    rows_before: usize,
    first_block: usize,
    pub blocks: usize,
}

impl Generator {
    /// Every configuration of `variants` that can run `product` here, the cheapest first.
    pub fn candidates(
        &self,
        product: &Product,
        variants: &[Arc<Variant>],
        sms: usize,
    ) -> Result<Vec<Candidate>> {
        let (candidates, mut obstacles) = self.fitting(product, variants, sms)?;
        if obstacles.is_empty() {
            let named = |it: &Arc<Variant>| Some(format!("{} {}", it.name, product.objection(it)?));
            obstacles.extend(variants.iter().filter_map(named));
        }
        if candidates.is_empty() {
            return Err(Error::Tune(format!(
                "no variant can run {product} on {} ({})",
                self.arch.name,
                obstacles.join("; ")
            )));
        }
        Ok(candidates)
    }

    /// The candidates, of which there may be none, and what would then stop each variant.
    pub fn fitting(
        &self,
        product: &Product,
        variants: &[Arc<Variant>],
        sms: usize,
    ) -> Result<(Vec<Candidate>, Vec<String>)> {
        if product.slots().max(product.inputs()) > MOST_SLOTS {
            return Err(Error::Tune(format!(
                "{product} cannot run on the GPU, where a token uses at most {MOST_SLOTS} experts"
            )));
        }
        let facts = product.facts_on(&self.arch, sms);
        let grid_words = facts.gemm.table_bytes as usize / 4;
        let (mut candidates, mut obstacles) = (Vec::new(), Vec::new());
        for variant in variants.iter().filter(|it| product.admits(it)) {
            if self.is_wgsl() && !variant.is_wgsl() {
                obstacles.push(format!("{} needs CUDA", variant.name));
                continue;
            }
            if let Some(feature) = variant.features.iter().find(|it| !self.arch.has(it)) {
                obstacles.push(format!("{} needs {feature}", variant.name));
                continue;
            }
            let configurations = variant.configurations(&facts)?;
            let obstacle = match configurations.is_empty() {
                true => variant.unmet(&facts).join(", or "),
                false => "it needs too much shared memory".to_owned(),
            };
            obstacles.push(format!("{}: {obstacle}", variant.name));
            for configuration in configurations {
                let candidate = Candidate {
                    variant: variant.clone(),
                    configuration,
                    pace: Pace::default(),
                };
                if product.quantized && candidate.value("inline") != 0
                    || product.prefill && candidate.value("slices") != 1
                {
                    continue;
                }
                check_geometry(product, &candidate)?;
                if self.is_wgsl() {
                    candidates.extend(self.wgsl_fits(product, &candidate).then_some(candidate));
                    continue;
                }
                let shared_bytes = match variant.kind {
                    Kind::Matvec => matvec::shared_bytes(product, &candidate, grid_words),
                    Kind::Gemm => gemm::shared_bytes(&candidate, grid_words),
                };
                if shared_bytes <= self.arch.shared_bytes_per_block {
                    candidates.push(candidate);
                }
            }
        }
        // Two instructions may round differently, so prompts keep to the most specific that is here.
        let needs = |it: &Candidate| it.variant.features.len();
        if let Some(most) = candidates
            .iter()
            .map(needs)
            .max()
            .filter(|_| product.prefill)
        {
            candidates.retain(|it| needs(it) == most);
        }
        candidates.sort_by_key(Candidate::cost);
        Ok((candidates, obstacles))
    }

    pub fn product(&self, product: &Product, candidate: &Candidate) -> Result<ProductSource> {
        match candidate.variant.kind {
            _ if self.is_wgsl() => self.wgsl_product(product, candidate),
            Kind::Matvec => self.matvec(product, candidate),
            Kind::Gemm => self.gemm(product, candidate),
        }
    }

    pub(super) fn core(&self, candidate: &Candidate, context: &Context) -> Result<String> {
        match self.render(&candidate.variant.core, context) {
            Ok(core) => Ok(core.trim_end().to_owned()),
            Err(error) => Err(Error::Compile(format!(
                "the variant {candidate} does not render: {error}"
            ))),
        }
    }
}

impl Product {
    pub(super) fn kernel_name(&self) -> String {
        let formats = self.formats();
        let names = Vec::from_iter(formats.iter().map(|format| format.name.to_lowercase()));
        format!("{}_{}", self.operation, names.join("_"))
    }

    /// What the templates of either kind see.
    pub(super) fn context(&self, candidate: &Candidate, decoders: &Decoders) -> Result<Context> {
        let formats = self.formats();
        let matrices = self.matrices.iter().enumerate().map(|(index, matrix)| {
            let format = formats.iter().position(|it| it.name == matrix.format.name);
            json!({ "format": format, "bias": matrix.bias, "routed": index < self.tables() })
        });
        let experts = self.experts.map(|it| {
            json!({
                "count": it.count, "used": it.used, "shared": it.shared, "tables": self.tables(),
                "from_logits": self.router().is_some(), "router": self.router(),
            })
        });
        let mut context = context_of(decoders)?;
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
            "variant": Candidate { pace: Pace::default(), ..candidate.clone() }.to_string(),
            "summary": candidate.variant.summary,
            "values": candidate.configuration.values,
            "operation": self.operation,
            "matrices": matrices.collect::<Vec<_>>(),
            "experts": experts,
            "norm": self.norm,
            "residual": self.residual,
            "gated": self.gated,
            "gates_result": self.gated && !self.experts.is_some_and(|it| it.shared),
            "clamped": self.clamped,
            "biased": self.matrices.iter().any(|matrix| matrix.bias),
        }))?);
        Ok(context)
    }
}

/// Refuses what no template could make sense of, whatever its core.
fn check_geometry(product: &Product, candidate: &Candidate) -> Result<()> {
    let dense = product.experts.is_none();
    let threads = candidate.configuration.values["threads"];
    let [rows, slices, columns] = match candidate.variant.kind {
        Kind::Matvec => [
            (1, 1 << 16, 1),
            (1, 32, 1),
            (1, if dense { 8 } else { 1 }, 1),
        ],
        Kind::Gemm => {
            // A warp has one tile or two.
            let (least, most) = (threads / 2, threads / product.factors() as i64);
            let slices = if dense { product.steps().min(32) } else { 1 };
            [(least, most, least), (1, slices as i64, 1), (8, 256, 8)]
        }
    };
    let limits = [
        ("threads", (32, 1024, 32)),
        ("rows", rows),
        ("slices", slices),
        ("columns", columns),
        ("resident", (1, 32, 1)),
        ("core_bytes", (0, 1 << 30, 16)),
    ];
    for (name, (least, most, unit)) in limits {
        let value = candidate.configuration.values[name];
        if !(least..=most).contains(&value) || value % unit != 0 {
            return Err(Error::Tune(format!(
                "the variant {candidate} gives {name} = {value} for {product}, but it must be a \
                 multiple of {unit} from {least} to {most}; add a [[require]] to its spec"
            )));
        }
    }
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
