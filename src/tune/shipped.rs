//! Starting from a profile that was measured on the same kind of card.

use super::profile::Entry;
use super::{Effort, Entrant, Problem, Profile, Tuner};
use crate::error::Result;
use crate::kernels::Compiled;
use crate::report::counted;

impl Tuner<'_> {
    /// The profile to start from, if kgen has one and the options allow it.
    pub(super) fn shipped(&self) -> Result<Option<Profile>> {
        let options = self.space.options;
        match options.effort != Effort::Quick
            || options.retune
            || self.space.specs.has_own_variants()
        {
            true => Ok(None),
            false => Profile::shipped(&self.device.info().name),
        }
    }

    /// Takes from `wanted` each problem whose winner in `profile` gives the right result on this card,
    /// and stores that winner.
    pub fn adopt<'p>(
        &mut self,
        profile: &Profile,
        wanted: &mut Vec<&'p dyn Problem>,
    ) -> Result<Vec<(&'p dyn Problem, Entrant)>> {
        let mut offers = Vec::new();
        for &problem in wanted
            .iter()
            .filter(|it| it.forced(self.space.options).is_none())
        {
            if let Some(entry) =
                profile.find(problem, problem.restriction(self.space.options).as_deref())
            {
                let entrant = self.space.named(problem, entry)?;
                offers.extend(entrant.map(|entrant| (problem, entry, entrant)));
            }
        }
        let kernels = self.compile(offers.iter().map(|(_, _, entrant)| entrant));
        let mut adopted = Vec::new();
        for ((problem, entry, entrant), kernel) in offers.into_iter().zip(kernels) {
            if self.accept(problem, entry, &entrant, kernel)?.is_some() {
                adopted.push((problem, entrant));
            }
        }
        wanted.retain(|problem| adopted.iter().all(|(it, _)| it.key() != problem.key()));
        if !adopted.is_empty() {
            self.report.note(&format!(
                "checked {} that kgen's profile for {} names; --retune measures afresh",
                counted(adopted.len(), "kernel"),
                profile.gpu
            ));
            self.keep();
        }
        Ok(adopted)
    }

    /// Stores a profile's `entry` untimed, if its `kernel` gives the right result on this card. A faulty
    /// one is left to the tuner.
    pub(super) fn accept(
        &mut self,
        problem: &dyn Problem,
        entry: &Entry,
        entrant: &Entrant,
        kernel: Result<Compiled>,
    ) -> Result<Option<Compiled>> {
        let Ok(kernel) = kernel else { return Ok(None) };
        if self.check(problem, &entrant.candidate, &kernel)?.is_err() {
            return Ok(None);
        }
        let (mut entry, digest) = (entry.clone(), self.space.digest(problem, &entrant.source));
        entry.set_winner(&entrant.candidate, &digest);
        entry.computes = problem.detail();
        self.store.add(entry);
        Ok(Some(kernel))
    }

    /// Saves the stored profile. Failing to costs only a later tune.
    pub(super) fn keep(&mut self) {
        if let Err(error) = self.store.save() {
            self.report
                .note(&format!("the results are not kept: {error}"));
        }
    }
}
