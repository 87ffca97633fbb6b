//! The ways of computing a product that the variants offer.

use std::any::Any;
use std::collections::HashMap;
use std::sync::Arc;

use super::context::variant_of;
use super::{Case, Epilogue, Pairing, Product, ProductFixture, gemm, matvec, wgsl, wgsl_gemm};
use crate::codegen::{Candidate, Dialect, Extent, Generator, Pace, Rendered};
use crate::error::{Error, Result};
use crate::kernels::Compiled;
use crate::report::Report;
use crate::spec::{Kind, Lossy, Variant};
use crate::tune::{Effort, Fixture, Key, ONLY, Problem, SearchSpace, Testbed, TuneOptions};

/// Experts for one token. A lane of one warp describes each.
pub const MOST_SLOTS: usize = 32;

impl Problem for Product {
    fn key(&self) -> Key {
        Key::of(self)
    }

    fn tokens(&self) -> usize {
        self.m
    }

    fn candidates(&self, space: &SearchSpace) -> Result<Vec<Candidate>> {
        let all = space.specs.variants_for(space.generator.arch());
        let variants = self.forced(space.options).map_or(all, std::slice::from_ref);
        self.candidates_among(space.generator, variants, space.sms)
    }

    fn candidates_in_order(&self, space: &SearchSpace, order: &str) -> Result<Vec<Candidate>> {
        let all = space.specs.variants_for(space.generator.arch()).iter();
        let narrowed = |it: &Arc<Variant>| match self.prefill {
            true => Some(it.clone()),
            false => it.narrowed_to(order).map(Arc::new),
        };
        let variants = Vec::from_iter(all.filter_map(narrowed));
        let (mut candidates, _) = self.fitting(space.generator, &variants, space.sms)?;
        candidates.retain(|it| it.order == order);
        Ok(candidates)
    }

    fn render(&self, generator: &Generator, candidate: &Candidate) -> Result<Rendered> {
        match (generator.dialect(), variant_of(candidate).kind) {
            (Dialect::Wgsl, _) => wgsl::render(generator, self, candidate),
            (Dialect::Cuda, Kind::Matvec) => matvec::render(generator, self, candidate),
            (Dialect::Cuda, Kind::Gemm) => gemm::render(generator, self, candidate),
        }
    }

    fn fixture<'a>(
        &self,
        testbed: Testbed<'a>,
        kernels: &[&Compiled],
        cold_bytes: usize,
    ) -> Result<Box<dyn Fixture + 'a>> {
        Ok(Box::new(ProductFixture::new(
            testbed,
            Case::for_tuning(self),
            kernels,
            cold_bytes,
        )?))
    }

    fn prefill_scratch(&self) -> Extent {
        gemm::prefill_scratch(self)
    }

    fn weight_bytes(&self) -> usize {
        self.bytes_per_token()
    }

    fn detail(&self) -> Option<String> {
        let is_bare = self.epilogue == Epilogue::bare(self.operation);
        let pairing = self.pairing.map(|it| match it {
            Pairing::HandsOn => "handed on".to_owned(),
            Pairing::TakesOver => "taken over".to_owned(),
        });
        let details = (!is_bare).then(|| self.epilogue.describe()).into_iter();
        let is_expanded = self.matrices.iter().any(|it| it.format.is_expanded);
        let layout = is_expanded.then(|| "expanded".to_owned());
        (details.chain(pairing).chain(layout)).reduce(|a, b| format!("{a}; {b}"))
    }

    /// The cheapest overall by the variants' cost models, and the cheapest of each variant.
    fn shortlist(&self, mut candidates: Vec<Candidate>, space: &SearchSpace) -> Vec<Candidate> {
        let variants = space.specs.variants_for(space.generator.arch());
        let has_twin = |it: &Candidate| {
            (variants.iter())
                .any(|twin| twin.twin_of.as_ref() == Some(&it.name) && self.admits(twin))
        };
        if self.widens && candidates.iter().any(has_twin) {
            candidates.retain(has_twin);
        }
        let keeps_f32 = |it: &Candidate| !variant_of(it).precision().floats_alike;
        if self.precise && self.m == 1 && candidates.iter().any(keeps_f32) {
            candidates.retain(keeps_f32);
        }
        if candidates.iter().any(|it| variant_of(it).twin_of.is_none()) {
            candidates.retain(|it| variant_of(it).twin_of.is_none());
        }
        let (overall, of_each) = match space.options.effort {
            // A large batch is slow to time, and the cost models rank it well.
            Effort::Off | Effort::Quick if self.m > 32 => (6, 1),
            Effort::Off | Effort::Quick => (12, 2),
            Effort::Full => (64, 16),
        };
        // With so many tokens, kernels for a few are several times slower, and not worth a compile.
        // WGSL keeps one, for drivers that get cooperative matrices wrong.
        let is_gemm = |it: &Candidate| variant_of(it).kind == Kind::Gemm;
        if self.m > 64 && is_gemm(&candidates[0]) && space.generator.dialect() == Dialect::Cuda {
            candidates.retain(is_gemm);
        }
        // Cost models judge a kernel alone. In a model, converting activations apart may still pay.
        let may_overlap =
            self.in_model && self.m == 1 && space.generator.arch().has("dependent_launch");
        let likeliest = candidates[0].name.clone();
        let (mut rank, mut taken) = (0, HashMap::new());
        candidates.retain(|candidate| {
            let tells_apart = may_overlap && candidate.name == likeliest;
            let kind = (
                candidate.name.clone(),
                tells_apart.then(|| candidate.value("inline")),
            );
            let count: &mut usize = taken.entry(kind).or_default();
            (rank, *count) = (rank + 1, *count + 1);
            rank <= overall || *count <= of_each
        });
        candidates
    }

    fn variants<'s>(&self, space: &SearchSpace<'s>) -> Option<Vec<&'s Arc<Variant>>> {
        let all = space.specs.variants_for(space.generator.arch());
        Some(all.iter().filter(|it| self.admits(it)).collect())
    }

    fn forced<'o>(&self, options: &'o TuneOptions) -> Option<&'o Arc<Variant>> {
        // Prompts and lossy activations have variants of their own, and so has a model's decode.
        let serves = |it: &&Arc<Variant>| {
            let is_for_prompts = self.in_model && self.m == 1 && it.kind == Kind::Gemm;
            !is_for_prompts && (self.admits(it) || !(self.prefill || self.lossy.is_some()))
        };
        options.forced.get(&self.operation).filter(serves)
    }

    fn restriction(&self, options: &TuneOptions) -> Option<String> {
        let forced = self.forced(options).map(|it| match it.fixed.is_empty() {
            true => it.name.clone(),
            false => format!("{ONLY} {}{}", it.name, it.fixed),
        });
        forced.or(self.widens.then(|| "any with a twin".into()))
    }

    /// A large batch keeps memory far from its limit.
    fn is_paced(&self) -> bool {
        self.m <= if self.experts.is_some() { 8 } else { 32 }
    }

    fn close_factor(&self) -> f64 {
        1.5
    }
}

/// `problem`, if it is a product.
pub fn as_product(problem: &dyn Problem) -> Option<&Product> {
    (problem as &dyn Any).downcast_ref()
}

/// Says how many of the products among `problems` take such activations, if any are wanted.
pub fn note_lossy(problems: &[&dyn Problem], lossy: Option<Lossy>, report: &dyn Report) {
    let Some(bits) = lossy.map(Lossy::bits) else {
        return;
    };
    let products = Vec::from_iter(problems.iter().filter_map(|&it| as_product(it)));
    let count = products.iter().filter(|it| it.lossy.is_some()).count();
    let all = products.len();
    report.note(&format!(
        "{count} of {all} products take {bits}-bit activations"
    ));
}

impl Product {
    /// Every configuration of `variants` that can run it here, the cheapest first. Twins come last, since
    /// a kernel that may sum in any order is faster.
    pub fn candidates_among(
        &self,
        generator: &Generator,
        variants: &[Arc<Variant>],
        sms: usize,
    ) -> Result<Vec<Candidate>> {
        let (mut candidates, mut obstacles) = self.fitting(generator, variants, sms)?;
        if obstacles.is_empty() {
            let named = |it: &Arc<Variant>| Some(format!("{} {}", it.name, self.objection(it)?));
            obstacles.extend(variants.iter().filter_map(named));
        }
        if candidates.is_empty() {
            return Err(Error::Tune(format!(
                "no variant can run {self} on {} ({})",
                generator.arch().name,
                obstacles.join("; ")
            )));
        }
        candidates.sort_by_key(|it| variant_of(it).twin_of.is_some());
        Ok(candidates)
    }

    /// The candidates, of which there may be none, and what would then stop each variant.
    pub fn fitting(
        &self,
        generator: &Generator,
        variants: &[Arc<Variant>],
        sms: usize,
    ) -> Result<(Vec<Candidate>, Vec<String>)> {
        if self.slots().max(self.inputs()) > MOST_SLOTS {
            return Err(Error::Tune(format!(
                "{self} cannot run on the GPU, where a token uses at most {MOST_SLOTS} experts"
            )));
        }
        let facts = self.facts_on(generator.arch(), sms);
        let grid_words = facts.gemm.table_bytes as usize / 4;
        let (mut candidates, mut obstacles) = (Vec::new(), Vec::new());
        for variant in variants.iter().filter(|it| self.admits(it)) {
            if generator.dialect() == Dialect::Wgsl && !variant.is_wgsl() {
                obstacles.push(format!("{} needs CUDA", variant.name));
                continue;
            }
            if let Some(feature) = variant.features.iter().find(|it| !generator.arch().has(it)) {
                obstacles.push(format!("{} needs {feature}", variant.name));
                continue;
            }
            let configurations = variant.configurations(&facts)?;
            let obstacle = match configurations.is_empty() {
                true => variant.unmet(&facts).join(", or "),
                false => "it needs too much shared memory".to_owned(),
            };
            obstacles.push(format!("{}{}: {obstacle}", variant.name, variant.fixed));
            for configuration in configurations {
                let candidate = Candidate {
                    name: variant.name.clone(),
                    order: match self.prefill {
                        true => format!("prompts in {:?}", variant.input),
                        false => variant.order(&configuration),
                    },
                    configuration,
                    pace: Pace::default(),
                    spec: Some(variant.clone()),
                };
                if self.quantized && candidate.value("inline") != 0
                    || self.prefill && candidate.value("slices") != 1
                    || self.pairing == Some(Pairing::HandsOn)
                        && !candidate.value("threads").is_multiple_of(128)
                {
                    continue;
                }
                if variant.is_wgsl() && variant.kind == Kind::Gemm {
                    let fits = wgsl_gemm::fits(generator, self, &candidate)?;
                    candidates.extend(fits.then_some(candidate));
                    continue;
                }
                check_geometry(self, &candidate)?;
                if generator.dialect() == Dialect::Wgsl {
                    candidates.extend(wgsl::fits(generator, self, &candidate).then_some(candidate));
                    continue;
                }
                let shared_bytes = match variant.kind {
                    Kind::Matvec => matvec::shared_bytes(self, &candidate, grid_words),
                    Kind::Gemm if !gemm::suits_formats(self, &candidate) => continue,
                    Kind::Gemm => gemm::shared_bytes(self, &candidate, grid_words),
                };
                if shared_bytes <= generator.arch().shared_bytes_per_block {
                    candidates.push(candidate);
                }
            }
        }
        // Two instructions may round differently, so prompts keep to the most specific that is here.
        let needs = |it: &Candidate| variant_of(it).features.len();
        if let Some(most) = candidates.iter().map(needs).max().filter(|_| self.prefill) {
            candidates.retain(|it| needs(it) == most);
        }
        candidates.sort_by_key(|it| it.value("cost"));
        Ok((candidates, obstacles))
    }
}

/// Refuses what no template could make sense of, whatever its core.
fn check_geometry(product: &Product, candidate: &Candidate) -> Result<()> {
    let dense = product.experts.is_none();
    let threads = candidate.configuration.values["threads"];
    let [rows, slices, columns] = match variant_of(candidate).kind {
        Kind::Matvec => [
            (1, 1 << 16, 1),
            (1, 32, 1),
            (1, if dense { 8 } else { 1 }, 1),
        ],
        Kind::Gemm => {
            // A warp has one tile or two. Only a twin may give gate and up a warp each.
            let most = threads / product.factors() as i64;
            let least = match variant_of(candidate).twin_of {
                Some(_) => most / 2,
                None => threads / 2,
            };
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
    let values = &candidate.configuration.values;
    if variant_of(candidate).twin_of.is_some()
        && !((1..=product.steps() as i64).contains(&values["strands"])
            && [1, values["strands"]].contains(&values["slices"]))
    {
        return Err(Error::Tune(format!(
            "the variant {candidate} must have a step of {product} for each of its strands, and one \
             slice for all or for each of them; add a [[require]] to its spec"
        )));
    }
    let of_persistent = [
        ("threads", (128, 896, 128)),
        ("slices", (1, 1, 1)),
        ("columns", (16, 256, 16)),
        ("blocks", (1, 1 << 16, 1)),
        ("stages", (2, 32, 1)),
        ("slot_bytes", (16, 1 << 16, 16)),
        ("feeder_registers", (24, 256, 8)),
        ("own_registers", (24, 256, 8)),
    ];
    let of_persistent = (of_persistent.into_iter()).filter(|_| variant_of(candidate).persistent);
    let limits = limits.into_iter().chain(of_persistent);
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
