//! Twins: kernels that take more rows than a chosen one, and round exactly as it does. With them a
//! draft is verified in one pass over the weights, and gets the logits of plain decode.

use std::collections::HashMap;
use std::collections::hash_map::Entry::Vacant;

use super::profile::Entry;
use super::{Contest, Effort, Entrant, Tuner};
use crate::codegen::{Candidate, Product};
use crate::error::{Error, Result};
use crate::kernels::ProductKernel;

/// How many of the cheapest twins are timed.
const CONTENDERS: usize = 8;

enum Contenders {
    /// The stored winner, or a default that cannot or need not be checked.
    Settled(Box<Entrant>),
    Open(Vec<Entrant>),
}

impl Contenders {
    fn entrants(&self) -> &[Entrant] {
        match self {
            Self::Settled(entrant) => std::slice::from_ref(entrant),
            Self::Open(entrants) => entrants,
        }
    }
}

impl Tuner<'_> {
    /// For each product, the fastest kernel with the [order](Candidate::order) of the one beside it.
    pub fn twins(&mut self, pairs: &[(Product, &ProductKernel)]) -> Result<Vec<ProductKernel>> {
        let mut contests = HashMap::new();
        for (product, kernel) in pairs {
            if let Vacant(contest) = contests.entry(product.to_string()) {
                contest.insert((product, &kernel.order, self.contenders(product, kernel)?));
            }
        }
        let entrants = contests.values().flat_map(|(_, _, it)| it.entrants());
        let sources: Vec<_> = entrants.map(|it| &it.source).collect();
        let mut kernels = ProductKernel::compile_all(self.device, &sources, self.report);
        let (mut twins, mut timed) = (HashMap::new(), false);
        for (done, (name, (product, order, contenders))) in contests.iter().enumerate() {
            let twin = match contenders {
                Contenders::Settled(_) => kernels.remove(0)?,
                Contenders::Open(entrants) => {
                    timed = true;
                    let total = contests.len() as u64;
                    self.report
                        .progress("tuning for drafts", done as u64, total);
                    self.race(product, order, entrants, kernels.drain(..entrants.len()))?
                }
            };
            twins.insert(name, twin);
        }
        if timed {
            self.report.progress("tuning for drafts", 1, 1);
            self.keep();
        }
        let twin = |(product, _): &(Product, _)| twins[&product.to_string()].clone();
        Ok(pairs.iter().map(twin).collect())
    }

    /// Any of them gives the same bits.
    fn contenders(&self, product: &Product, narrow: &ProductKernel) -> Result<Contenders> {
        let (field, options) = (&self.field, self.field.options);
        let mut candidates = field.candidates(product)?;
        candidates.retain(|it| it.order() == narrow.order);
        if candidates.is_empty() {
            return Err(Error::Tune(format!(
                "no kernel for {product} rounds as {} does; use --draft none",
                narrow.order
            )));
        }
        let enter = |candidate: &Candidate, pace| {
            let candidate = candidate.clone();
            field.enter(product, Candidate { pace, ..candidate })
        };
        let stored = self.store.profile.find(product, Some(&narrow.order));
        if let Some(entry) = stored.filter(|_| !options.retune && options.effort > Effort::Off)
            && let Some(candidate) = candidates.iter().find(|it| entry.names(it))
        {
            let entrant = enter(candidate, entry.pace)?;
            if field.digest(product, &entrant.source) == entry.source {
                return Ok(Contenders::Settled(entrant.into()));
            }
        }
        // The model is on the card by now, and timing needs copies of the weights beside it.
        let needed = 2 * product.weight_bytes() * product.m + 4 * self.device.info().l2_bytes;
        if options.effort > Effort::Off {
            if needed < self.device.free_bytes()? {
                let cheapest = candidates.iter().take(CONTENDERS);
                let entrants = cheapest.map(|candidate| enter(candidate, narrow.pace));
                return entrants.collect::<Result<_>>().map(Contenders::Open);
            }
            self.report.note(&format!(
                "drafts take an unchecked kernel for {product}: the GPU has no room to test it; \
                 a smaller --ctx makes some"
            ));
        }
        Ok(Contenders::Settled(
            enter(&candidates[0], narrow.pace)?.into(),
        ))
    }

    /// Stores the winner as that of a contest that was forced to `order`.
    fn race(
        &mut self,
        product: &Product,
        order: &str,
        entrants: &[Entrant],
        kernels: impl Iterator<Item = Result<ProductKernel>>,
    ) -> Result<ProductKernel> {
        let candidates = entrants.iter().map(|it| it.candidate.clone());
        let entries = candidates.zip(kernels).collect();
        let (generator, effort) = (self.field.generator, self.field.options.effort);
        let survey = Contest::run(self.device, generator, product, entries, self.report)?;
        let (winner, kernel) = &survey.finalists[0];
        let source = self.field.digest(product, &entrants[*winner].source);
        (self.store).add(Entry::new(&survey, effort, Some(order.into()), source));
        Ok(kernel.clone())
    }
}
