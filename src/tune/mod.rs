//! Picks the fastest correct kernel for each product, on the card that will run it.
//!
//! The variants' cost models choose a shortlist. It is compiled, each kernel's output is checked
//! against the reference, and those that pass are timed in turns on weights too large for L2.

mod choices;
mod finals;
mod fixture;
mod profile;
mod reference;
mod shipped;
mod survey;
mod synthetic;
mod twins;

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::codegen::{Candidate, Generator, Product, ProductSource};
use crate::device::Device;
use crate::error::Result;
use crate::jit::digest;
use crate::kernels::ProductKernel;
use crate::report::Report;
use crate::spec::{Kind, Operation, Specs, Variant};

pub use finals::Arena;
use finals::{Final, Finalist};
pub use fixture::Fixture;
pub use profile::{Profile, Store};
pub use reference::{Case, weights_and_sizes};
pub use survey::{Outcome, Survey, needless_spills, time_cold};
pub use synthetic::random_blocks;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[cfg_attr(feature = "engine", derive(clap::ValueEnum))]
#[serde(rename_all = "snake_case")]
pub enum Effort {
    /// Take each shape's default, and time nothing
    Off,
    /// Time the dozen likeliest candidates and the best of each variant
    Quick,
    /// Time about a hundred candidates
    Full,
}

impl Effort {
    /// How many candidates are tried for being cheapest overall, and cheapest of their variant.
    fn breadth(self, product: &Product) -> (usize, usize) {
        match self {
            Self::Off => (1, 0),
            // A large batch is slow to time, and the cost models rank it well.
            Self::Quick if product.m > 32 => (6, 1),
            Self::Quick => (12, 2),
            Self::Full => (64, 16),
        }
    }
}

pub struct TuneOptions {
    pub effort: Effort,
    /// Ignore the stored results.
    pub retune: bool,
    /// Choices that stand whatever the effort.
    pub pinned: Option<Profile>,
    pub forced: BTreeMap<Operation, Arc<Variant>>,
    /// Activations are rounded to four bits wherever the weights allow it.
    pub fp4: bool,
}

impl TuneOptions {
    /// The products as they will be computed.
    pub fn rounded(&self, products: &[Product]) -> Vec<Product> {
        let round = |it: &Product| it.in_fp4().filter(|_| self.fp4).unwrap_or(it.clone());
        products.iter().map(round).collect()
    }
}

/// A candidate with its source.
pub struct Entrant {
    pub candidate: Candidate,
    pub source: ProductSource,
}

/// Decides what may compete, with no need of a card.
pub struct Field<'a> {
    pub specs: &'a Specs,
    pub generator: &'a Generator,
    pub options: &'a TuneOptions,
    pub sms: usize,
}

impl Field<'_> {
    fn forced(&self, product: &Product) -> Option<&Arc<Variant>> {
        // Prompts and 4-bit activations have variants of their own.
        let serves = |it: &&Arc<Variant>| product.admits(it) || !(product.prefill || product.fp4);
        self.options.forced.get(&product.operation).filter(serves)
    }

    /// The first is the default.
    pub fn candidates(&self, product: &Product) -> Result<Vec<Candidate>> {
        let all = self.specs.variants_for(self.generator.arch());
        let variants = self.forced(product).map_or(all, std::slice::from_ref);
        self.generator.candidates(product, variants, self.sms)
    }

    fn enter(&self, product: &Product, candidate: Candidate) -> Result<Entrant> {
        let source = self.generator.product(product, &candidate)?;
        Ok(Entrant { candidate, source })
    }

    /// The candidates worth the options' effort. The first is the default.
    pub fn shortlist(&self, product: &Product, report: &dyn Report) -> Result<Vec<Entrant>> {
        let (overall, of_each) = self.options.effort.breadth(product);
        let mut taken: HashMap<String, usize> = HashMap::new();
        let mut candidates = self.candidates(product)?;
        // With so many tokens, kernels for a few are several times slower, and not worth a compile.
        if product.m > 64 && candidates[0].variant.kind == Kind::Gemm {
            candidates.retain(|it| it.variant.kind == Kind::Gemm);
        }
        let wanted = candidates
            .into_iter()
            .enumerate()
            .filter(|(rank, candidate)| {
                let count = taken.entry(candidate.variant.name.clone()).or_default();
                *count += 1;
                *rank < overall || *count <= of_each
            });
        let (mut entrants, mut faults) = (Vec::new(), Vec::new());
        for (_, candidate) in wanted {
            match self.enter(product, candidate) {
                Ok(entrant) => entrants.push(entrant),
                Err(fault) => faults.push(fault),
            }
        }
        if entrants.is_empty() {
            return Err(faults.swap_remove(0));
        }
        for fault in faults {
            report.note(&format!("dropped a candidate for {product}: {fault}"));
        }
        Ok(entrants)
    }

    /// The tuning file's choice, unless a variant is forced. Says why, if it has none to give.
    pub fn pinned(&self, product: &Product, report: &dyn Report) -> Result<Option<Entrant>> {
        let (Some(pinned), None) = (&self.options.pinned, self.forced(product)) else {
            return Ok(None);
        };
        let Some(entry) = pinned.find(product, None) else {
            report.note(&format!("the tuning file has no entry for {product}"));
            return Ok(None);
        };
        let entrant = self.named(product, entry)?;
        if entrant.is_none() {
            report.note(&format!(
                "the tuning file names {entry} for {product}, which the specs do not allow here; \
                 choosing again"
            ));
        }
        Ok(entrant)
    }

    /// What a stored result depends on: the source that was checked and timed, and its rivals.
    fn digest(&self, product: &Product, source: &ProductSource) -> String {
        let variants = self.specs.variants_for(self.generator.arch());
        let rivals = variants.iter().filter(|it| product.admits(it));
        let texts = source
            .kernels()
            .flat_map(|it| [&it.prelude, &it.body])
            .chain(rivals.map(|it| &it.text));
        digest(&texts.map(String::as_bytes).collect::<Vec<_>>())[..16].to_owned()
    }

    /// The candidate that a profile names, if the specs still allow it.
    fn named(&self, product: &Product, entry: &profile::Entry) -> Result<Option<Entrant>> {
        let found = self
            .candidates(product)?
            .into_iter()
            .find(|it| entry.names(it));
        found
            .map(|candidate| {
                self.enter(
                    product,
                    Candidate {
                        pace: entry.pace,
                        ..candidate
                    },
                )
            })
            .transpose()
    }
}

/// Each product once, in order of appearance.
pub fn distinct(products: &[Product]) -> Vec<Product> {
    let mut seen = HashSet::new();
    let firsts = products
        .iter()
        .filter(|product| seen.insert(product.to_string()));
    firsts.cloned().collect()
}

pub struct Tuner<'a> {
    pub device: &'a dyn Device,
    pub field: Field<'a>,
    pub store: Store,
    pub report: &'a dyn Report,
}

impl Tuner<'_> {
    /// A kernel for each product: pinned, stored, newly tuned or, with no effort, the default.
    pub fn choose(&mut self, products: &[Product]) -> Result<Vec<(Candidate, ProductKernel)>> {
        let products = &self.field.options.rounded(products);
        if self.field.options.fp4 {
            let (count, all) = (products.iter().filter(|it| it.fp4).count(), products.len());
            (self.report).note(&format!("{count} of {all} products take 4-bit activations"));
        }
        let (mut known, mut unknown) = (Vec::new(), Vec::new());
        for product in distinct(products) {
            match self.recall(&product)? {
                Some(entrant) => known.push((product.to_string(), entrant)),
                None => unknown.push(product),
            }
        }

        if !unknown.is_empty()
            && self.field.options.effort == Effort::Quick
            && !self.field.options.retune
            && !self.field.specs.has_own_variants()
            && let Some(shipped) = Profile::shipped(&self.device.info().name)?
        {
            known.extend(self.adopt(&shipped, &mut unknown)?);
        }

        let mut chosen = HashMap::new();
        self.survey(&unknown, &mut |survey| {
            let choice = (
                survey.winner().candidate.clone(),
                survey.finalists[0].1.clone(),
            );
            chosen.insert(survey.product.to_string(), choice);
            Ok(())
        })?;
        let sources: Vec<_> = known.iter().map(|(_, entrant)| &entrant.source).collect();
        let kernels = ProductKernel::compile_all(self.device, &sources, self.report);
        for ((key, entrant), kernel) in known.into_iter().zip(kernels) {
            chosen.insert(key, (entrant.candidate, kernel?));
        }
        Ok(products
            .iter()
            .map(|it| chosen[&it.to_string()].clone())
            .collect())
    }

    fn recall(&self, product: &Product) -> Result<Option<Entrant>> {
        let (field, options) = (&self.field, self.field.options);
        let forced = field.forced(product).map(|variant| variant.name.as_str());
        if let Some(entrant) = field.pinned(product, self.report)? {
            return Ok(Some(entrant));
        }
        if options.effort == Effort::Off {
            return Ok(field.shortlist(product, self.report)?.pop());
        }
        let stored = self.store.profile.find(product, forced);
        let Some(entry) = stored.filter(|it| !options.retune && it.effort >= options.effort) else {
            return Ok(None);
        };
        Ok(field
            .named(product, entry)?
            .filter(|it| field.digest(product, &it.source) == entry.source))
    }

    /// Tunes each product whatever is stored, stores the results, and hands on each as it ends.
    pub fn survey(
        &mut self,
        products: &[Product],
        each: &mut dyn FnMut(&Survey) -> Result<()>,
    ) -> Result<()> {
        if products.is_empty() {
            return Ok(());
        }
        let started = std::time::Instant::now();
        let shortlists = products
            .iter()
            .map(|product| self.field.shortlist(product, self.report));
        let shortlists = shortlists.collect::<Result<Vec<_>>>()?;
        let sources: Vec<_> = shortlists.iter().flatten().map(|it| &it.source).collect();
        let mut kernels =
            ProductKernel::compile_all(self.device, &sources, self.report).into_iter();

        for (done, (product, shortlist)) in products.iter().zip(&shortlists).enumerate() {
            self.report
                .progress("tuning", done as u64, products.len() as u64);
            let candidates = shortlist.iter().map(|entrant| entrant.candidate.clone());
            let entries = candidates.zip(&mut kernels).collect();
            let survey = Survey::run(
                self.device,
                self.field.generator,
                product,
                entries,
                self.report,
            )?;
            let forced = self
                .field
                .forced(product)
                .map(|variant| variant.name.clone());
            let finalist = |(trial, kernel): &(usize, ProductKernel)| Finalist {
                candidate: shortlist[*trial].candidate.clone(),
                kernel: kernel.clone(),
                source_digest: self.field.digest(product, &shortlist[*trial].source),
            };
            let finalists: Vec<_> = survey.finalists.iter().map(finalist).collect();
            let digest = finalists[0].source_digest.clone();
            self.store.add(profile::Entry::new(
                &survey,
                self.field.options.effort,
                forced,
                digest,
            ));
            self.store.finals.push(Final {
                product: product.to_string(),
                paced: survey::is_paced(self.device, product),
                finalists,
            });
            each(&survey)?;
        }
        self.report
            .progress("tuning", products.len() as u64, products.len() as u64);
        let seconds = started.elapsed().as_secs_f64();
        let place = match self.store.save() {
            Ok(path) => format!("the profile is {}", path.display()),
            Err(error) => format!("the results are not kept: {error}"),
        };
        self.report.note(&format!(
            "tuned {} shapes in {seconds:.1} s; {place}",
            products.len()
        ));
        Ok(())
    }
}
