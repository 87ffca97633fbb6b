//! Which candidates may compete for a product. None of this needs a card.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::profile::{self, Profile};
use crate::codegen::{Candidate, Generator, Product, ProductSource};
use crate::error::Result;
use crate::jit::digest;
use crate::report::Report;
use crate::spec::{Kind, Operation, Specs, Variant};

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

pub struct Field<'a> {
    pub specs: &'a Specs,
    pub generator: &'a Generator,
    pub options: &'a TuneOptions,
    pub sms: usize,
}

impl Field<'_> {
    pub(super) fn forced(&self, product: &Product) -> Option<&Arc<Variant>> {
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

    pub(super) fn enter(&self, product: &Product, candidate: Candidate) -> Result<Entrant> {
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
    pub(super) fn digest(&self, product: &Product, source: &ProductSource) -> String {
        let variants = self.specs.variants_for(self.generator.arch());
        let rivals = variants.iter().filter(|it| product.admits(it));
        let texts = source
            .kernels()
            .flat_map(|it| [&it.prelude, &it.body])
            .chain(rivals.map(|it| &it.text));
        digest(&texts.map(String::as_bytes).collect::<Vec<_>>())[..16].to_owned()
    }

    /// The candidate that a profile names, if the specs still allow it.
    pub(super) fn named(
        &self,
        product: &Product,
        entry: &profile::Entry,
    ) -> Result<Option<Entrant>> {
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
