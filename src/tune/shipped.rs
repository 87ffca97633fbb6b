//! Starting from a profile that was measured on the same kind of card.

use super::{Entrant, Profile, Tuner};
use crate::codegen::Product;
use crate::error::Result;
use crate::kernels::ProductKernel;

impl Tuner<'_> {
    /// Takes from `wanted` each product whose winner in `profile` gives the right result on this card,
    /// and stores that winner. Gives them by their names.
    pub fn adopt(
        &mut self,
        profile: &Profile,
        wanted: &mut Vec<Product>,
    ) -> Result<Vec<(String, Entrant)>> {
        let mut offers = Vec::new();
        for product in wanted.iter().filter(|it| self.field.forced(it).is_none()) {
            if let Some(entry) = profile.find(product, None) {
                offers.extend(
                    self.field
                        .named(product, entry)?
                        .map(|entrant| (product, entry, entrant)),
                );
            }
        }
        let sources: Vec<_> = offers
            .iter()
            .map(|(_, _, entrant)| &entrant.source)
            .collect();
        let kernels = ProductKernel::compile_all(self.device, &sources, self.report);
        let mut adopted = Vec::new();
        for ((product, entry, entrant), kernel) in offers.into_iter().zip(kernels) {
            // A faulty one is left to the tuner, which meets it again and reports it.
            let Ok(kernel) = kernel else { continue };
            if self.check(product, &entrant.candidate, &kernel)?.is_ok() {
                let mut entry = entry.clone();
                entry.source = self.field.digest(product, &entrant.source);
                self.store.add(entry);
                adopted.push((product.to_string(), entrant));
            }
        }
        wanted.retain(|product| adopted.iter().all(|(name, _)| *name != product.to_string()));
        if !adopted.is_empty() {
            self.report.note(&format!(
                "checked {} kernels that kgen's profile for {} names; --retune measures afresh",
                adopted.len(),
                profile.gpu
            ));
            self.keep();
        }
        Ok(adopted)
    }

    /// Saves the stored profile. Failing to costs only a later tune.
    pub(super) fn keep(&mut self) {
        if let Err(error) = self.store.save() {
            self.report
                .note(&format!("the results are not kept: {error}"));
        }
    }
}
