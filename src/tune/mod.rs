//! Picks the fastest correct kernel for each product, on the card that will run it.
//!
//! The variants' cost models choose a shortlist. It is compiled, each kernel's output is checked
//! against the reference, and those that pass are timed in turns on weights too large for L2.

mod choices;
mod field;
mod finals;
mod fixture;
mod profile;
mod reference;
mod shipped;
mod survey;
mod synthetic;
mod twins;

use std::collections::{HashMap, HashSet};

use crate::codegen::{Candidate, Product};
use crate::device::Device;
use crate::error::{Error, Result};
use crate::kernels::ProductKernel;
use crate::report::Report;

pub use field::{Effort, Entrant, Field, TuneOptions};
pub use finals::Arena;
use finals::{Final, Finalist};
pub use fixture::Fixture;
pub use profile::{Profile, Store};
pub use reference::{Case, weights_and_sizes};
pub use survey::{Contest, Outcome, needless_spills, time_cold};
pub use synthetic::random_blocks;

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
        // A tuning file may come from another card or compiler.
        let (mut known, mut unknown, mut unproven) = (Vec::new(), Vec::new(), HashMap::new());
        for product in distinct(products) {
            let pinned = self.field.pinned(&product, self.report)?;
            if pinned.is_some() && self.field.options.effort > Effort::Off {
                unproven.insert(product.to_string(), product.clone());
            }
            match pinned.map_or_else(|| self.recall(&product), |it| Ok(Some(it)))? {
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
            let (candidate, kernel) = (entrant.candidate, kernel?);
            if let Some(product) = unproven.get(&key)
                && let Err(wrong) = self.check(product, &candidate, &kernel)?
            {
                return Err(Error::Tune(format!(
                    "the tuning file names {candidate} for {product}, which is wrong here: {wrong}; \
                     drop --tuning, or write the file again on this card"
                )));
            }
            chosen.insert(key, (candidate, kernel));
        }
        Ok(products
            .iter()
            .map(|it| chosen[&it.to_string()].clone())
            .collect())
    }

    /// Runs `kernel` once against the reference. Gives its first wrong element, if any.
    fn check(
        &self,
        product: &Product,
        candidate: &Candidate,
        kernel: &ProductKernel,
    ) -> Result<Result<(), String>> {
        let (case, generator) = (Case::for_tuning(product), self.field.generator);
        let fixture = Fixture::new(self.device, generator, case, &[kernel], 0, self.report)?;
        Ok(fixture
            .check(kernel, candidate.variant.precision())?
            .map(drop))
    }

    fn recall(&self, product: &Product) -> Result<Option<Entrant>> {
        let (field, options) = (&self.field, self.field.options);
        let forced = field.forced(product).map(|variant| variant.name.as_str());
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
        each: &mut dyn FnMut(&Contest) -> Result<()>,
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
            let survey = Contest::run(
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
