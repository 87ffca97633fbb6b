//! Renders a product as prologue, core and epilogue. The core and its geometry come from a variant.

use std::fmt;
use std::sync::Arc;

use serde::Serialize;
use serde_json::json;

use super::decoder::Decoders;
use super::problem::Product;
use super::{Generator, Head, Pace, Source, context_of};
use crate::error::{Error, Result};
use crate::spec::{Configuration, Input, Operation, Variant};

/// Experts for one token. A lane of one warp describes each.
pub const MOST_SLOTS: usize = 32;

const STAGE_THREADS: usize = 128;

/// Inline staging keeps this many loads of 32 bytes in flight in each thread.
const MOST_HELD_QUARTERS: usize = 4;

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

/// The one or two kernels of a product. Tokens are taken in chunks of `columns`.
#[derive(Clone, PartialEq, Eq)]
pub struct ProductSource {
    /// Converts the activations first, where the main kernel does not.
    pub stage: Option<Source>,
    pub main: Source,
    pub pace: Pace,
    /// See [`Candidate::order`].
    pub order: String,
    pub columns: usize,
    pub stage_blocks_per_chunk: usize,
    pub main_blocks_per_chunk: usize,
    /// What `stage` writes; 0 without one.
    pub scratch_bytes_per_chunk: usize,
}

impl ProductSource {
    pub fn kernels(&self) -> impl Iterator<Item = &Source> {
        self.stage.iter().chain([&self.main])
    }

    /// Everything as one file that a CUDA compiler takes.
    pub fn to_file(&self) -> String {
        let Source { prelude, body, .. } = &self.main;
        match &self.stage {
            // The two repeat some declarations, since each is compiled alone.
            Some(stage) => format!(
                "{prelude}namespace first {{\n\n{}\n}}\n\n{body}",
                stage.body
            ),
            None => format!("{prelude}{body}"),
        }
    }
}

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

/// The blocks that write one output.
#[derive(Serialize)]
pub(super) struct Part {
    n: usize,
    first_block: usize,
    blocks: usize,
}

impl Generator {
    /// Every configuration of `variants` that can run `product` here, the cheapest first.
    pub fn candidates(
        &self,
        product: &Product,
        variants: &[Arc<Variant>],
        sms: usize,
    ) -> Result<Vec<Candidate>> {
        let (candidates, obstacles) = self.fitting(product, variants, sms)?;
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
        let (facts, grid_words) = (
            product.facts(sms),
            Decoders::new(&product.formats()).grid_words,
        );
        let (mut candidates, mut obstacles) = (Vec::new(), Vec::new());
        for variant in variants
            .iter()
            .filter(|it| it.operations.contains(&product.operation))
            .filter(|it| !product.quantized || it.input == Input::Int8)
        {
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
                if product.quantized && candidate.value("inline") != 0 {
                    continue;
                }
                check_geometry(product, &candidate)?;
                if self.is_wgsl() {
                    candidates.extend(self.wgsl_fits(product, &candidate).then_some(candidate));
                    continue;
                }
                if shared_bytes(product, &candidate, grid_words) <= self.arch.shared_bytes_per_block
                {
                    candidates.push(candidate);
                }
            }
        }
        candidates.sort_by_key(Candidate::cost);
        Ok((candidates, obstacles))
    }

    pub fn product(&self, product: &Product, candidate: &Candidate) -> Result<ProductSource> {
        if self.is_wgsl() {
            return self.wgsl_product(product, candidate);
        }
        let formats = product.formats();
        let decoders = Decoders::new(&formats);
        let [threads, columns] = ["threads", "columns"].map(|name| candidate.value(name));
        let inline = candidate.value("inline") != 0;
        let quarters = columns * product.inputs() * product.steps() * 16;
        let staged_bytes = staged_bytes(product, candidate);
        let parts = parts(product, candidate.value("rows"));
        let from_logits = product.router().is_some();
        let is_down = product.operation == Operation::MoeDown;
        let matrices = product.matrices.iter().enumerate().map(|(index, matrix)| {
            let format = formats.iter().position(|it| it.name == matrix.format.name);
            json!({ "format": format, "bias": matrix.bias, "routed": index < product.tables() })
        });
        let has_shared = product.experts.is_some_and(|it| it.shared);
        let experts = product.experts.map(|it| {
            json!({
                "count": it.count, "used": it.used, "shared": it.shared, "tables": product.tables(),
                "from_logits": from_logits, "router": product.router(),
            })
        });

        let mut context = context_of(&decoders)?;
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
        context.extend(context_of(&product.facts(0))?);
        context.extend(context_of(&json!({
            "title": product.to_string(),
            "variant": Candidate { pace: Pace::default(), ..candidate.clone() }.to_string(),
            "bytes_per_step": product.weight_bytes().div_ceil(product.steps()).min(u32::MAX as usize),
            "summary": candidate.variant.summary,
            "values": candidate.configuration.values,
            "operation": product.operation,
            "matrices": matrices.collect::<Vec<_>>(),
            "parts": parts,
            "experts": experts,
            "norm": product.norm,
            "residual": product.residual,
            "gated": product.gated,
            "gates_result": product.gated && !has_shared,
            "clamped": product.clamped,
            "biased": product.matrices.iter().any(|matrix| matrix.bias),
            "batched": product.m > 1,
            "takes": Takes::new(product, candidate.variant.input),
            "staged_bytes": staged_bytes,
            "stages": true,
            "held_quarters": quarters.div_ceil(threads).min(MOST_HELD_QUARTERS),
            "requests_early": product.experts.is_none() || from_logits && is_down,
            "releases_late": from_logits && !is_down,
        }))?);

        let stage_head = Head {
            name: "stage".into(),
            threads: STAGE_THREADS,
            shared_bytes: 0,
        };
        let stage =
            (!inline).then(|| self.kernel("product/stage.cu.tera", stage_head, context.clone()));
        context.insert("stages", &inline);
        let blame =
            |error| Error::Compile(format!("the variant {candidate} does not render: {error}"));
        let core = self
            .render(&candidate.variant.core, &context)
            .map_err(blame)?;
        context.insert("core", core.trim_end());
        let names = formats.iter().map(|format| format.name.to_lowercase());
        let head = Head {
            name: format!(
                "{}_{}",
                product.operation,
                names.collect::<Vec<_>>().join("_")
            ),
            threads,
            shared_bytes: shared_bytes(product, candidate, decoders.grid_words),
        };
        Ok(ProductSource {
            stage: stage.transpose()?,
            main: self.kernel("product/product.cu.tera", head, context)?,
            pace: candidate.pace,
            order: candidate.order(),
            columns,
            stage_blocks_per_chunk: quarters.div_ceil(STAGE_THREADS),
            main_blocks_per_chunk: product.slots()
                * parts.iter().map(|it| it.blocks).sum::<usize>(),
            scratch_bytes_per_chunk: if inline { 0 } else { staged_bytes },
        })
    }
}

/// Refuses what no template could make sense of, whatever its core.
fn check_geometry(product: &Product, candidate: &Candidate) -> Result<()> {
    let widest = if product.experts.is_some() { 1 } else { 8 };
    let limits = [
        ("threads", 32, 1024, 32),
        ("rows", 1, 1 << 16, 1),
        ("slices", 1, 32, 1),
        ("columns", 1, widest, 1),
        ("resident", 1, 32, 1),
        ("core_bytes", 0, 1 << 30, 16),
    ];
    for (name, least, most, unit) in limits {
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
    let mut first_block = 0;
    let part = |n: usize| {
        let part = Part {
            n,
            first_block,
            blocks: n.div_ceil(rows),
        };
        first_block += part.blocks;
        part
    };
    product.outputs().into_iter().map(part).collect()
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
fn shared_bytes(product: &Product, candidate: &Candidate, grid_words: usize) -> usize {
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
