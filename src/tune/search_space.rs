//! Which candidates may compete for a problem. None of this needs a card.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::Problem;
use super::profile::{Entry, Profile};
use crate::codegen::{Candidate, Generator, Pace, Rendered};
use crate::error::Result;
use crate::jit::{Shipment, digest};
use crate::report::Report;
use crate::spec::{Kind, Lossy, Operation, Specs, Variant};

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

pub struct TuneOptions {
    pub effort: Effort,
    /// Ignore the stored results.
    pub retune: bool,
    /// Choices that stand whatever the effort, if they were timed.
    pub pinned: Option<Profile>,
    pub forced: BTreeMap<Operation, Arc<Variant>>,
    /// Wherever the weights allow it.
    pub lossy: Option<Lossy>,
}

impl TuneOptions {
    /// The pinned choices, unless they are only defaults and there is effort to do better.
    pub fn standing(&self) -> Option<&Profile> {
        (self.pinned.as_ref()).filter(|it| self.effort == Effort::Off || it.is_timed())
    }
}

/// A candidate with its source.
pub struct Entrant {
    pub candidate: Candidate,
    pub source: Rendered,
}

pub struct SearchSpace<'a> {
    pub specs: &'a Specs,
    pub generator: &'a Generator,
    pub options: &'a TuneOptions,
    pub sms: usize,
    /// On a host with no compiler, only the candidates in this compete.
    pub shipment: Option<&'a Shipment>,
}

impl SearchSpace<'_> {
    pub fn enter(&self, problem: &dyn Problem, candidate: Candidate) -> Result<Entrant> {
        let mut source = problem.render(self.generator, &candidate)?;
        let label = (
            problem.to_string(),
            candidate.at(Pace::default()).to_string(),
        );
        source.passes[source.main].source.label = Some(label);
        Ok(Entrant { candidate, source })
    }

    /// The candidates worth the options' effort. The first is the default.
    pub fn shortlist(&self, problem: &dyn Problem, report: &dyn Report) -> Result<Vec<Entrant>> {
        let candidates = self.at_hand(problem, problem.candidates(self)?)?;
        let mut wanted = problem.shortlist(candidates, self);
        if self.options.effort == Effort::Off {
            wanted.truncate(1);
        }
        self.enter_all(problem, wanted, report)
    }

    /// Those of `wanted` that render. It fails if none does.
    pub(super) fn enter_all(
        &self,
        problem: &dyn Problem,
        wanted: Vec<Candidate>,
        report: &dyn Report,
    ) -> Result<Vec<Entrant>> {
        let (mut entrants, mut faults) = (Vec::new(), Vec::new());
        for candidate in wanted {
            match self.enter(problem, candidate) {
                Ok(entrant) => entrants.push(entrant),
                Err(fault) => faults.push(fault),
            }
        }
        if entrants.is_empty() {
            return Err(faults.swap_remove(0));
        }
        for fault in faults {
            report.note(&format!("dropped a candidate for {problem}: {fault}"));
        }
        Ok(entrants)
    }

    /// What serves where nothing is timed: the tuning file's choice, or else the default.
    pub fn untimed(&self, problem: &dyn Problem, report: &dyn Report) -> Result<Entrant> {
        match self.pinned(problem, report)? {
            Some(entrant) => Ok(entrant),
            None => Ok(self.shortlist(problem, report)?.swap_remove(0)),
        }
    }

    /// The tuning file's choice, unless a variant is forced. Says why, if it has none to give.
    pub fn pinned(&self, problem: &dyn Problem, report: &dyn Report) -> Result<Option<Entrant>> {
        if self.options.standing().is_none() || problem.forced(self.options).is_some() {
            return Ok(None);
        }
        let Some(entry) = self.pinned_entry(problem) else {
            // The other operations' few candidates are quick to tune.
            if problem.variants(self).is_some() {
                report.note(&format!("the tuning file has no entry for {problem}"));
            }
            return Ok(None);
        };
        let entrant = self.named(problem, entry)?;
        if entrant.is_none() {
            let cause = match self.shipment {
                Some(_) => "is not among the cache's kernels",
                None => "the specs do not allow here",
            };
            report.note(&format!(
                "the tuning file names {entry} for {problem}, which {cause}; choosing again"
            ));
        }
        Ok(entrant)
    }

    fn pinned_entry(&self, problem: &dyn Problem) -> Option<&Entry> {
        let (pinned, restriction) = (self.options.standing()?, problem.restriction(self.options));
        (pinned.find(problem, restriction.as_deref())).or(pinned.find(problem, None))
    }

    /// Of one operation's problems for ever more rows, the index of that whose kernel sets the order
    /// of summation: the first, unless the tuning file or a forced variant has only a later one.
    /// A gemm that is no twin is left to prompts.
    pub fn anchor(&self, problems: &[&dyn Problem]) -> usize {
        let is_offered = |&problem: &&dyn Problem| match problem.forced(self.options) {
            Some(it) if it.kind == Kind::Gemm && it.twin_of.is_none() => false,
            Some(_) => problem.candidates(self).is_ok(),
            None => self.pinned_entry(problem).is_some(),
        };
        problems.iter().position(is_offered).unwrap_or(0)
    }

    /// What a stored result depends on: the source that was checked and timed, and its rivals.
    pub(super) fn digest(&self, problem: &dyn Problem, source: &Rendered) -> String {
        let rivals = problem.variants(self).into_iter().flatten();
        let texts = source
            .kernels()
            .flat_map(|it| [&it.prelude, &it.body])
            .chain(rivals.map(|it| &it.text));
        digest(&texts.map(String::as_bytes).collect::<Vec<_>>())[..16].to_owned()
    }

    /// The candidate that a profile names, if the specs still allow it and it is at hand.
    pub(super) fn named(&self, problem: &dyn Problem, entry: &Entry) -> Result<Option<Entrant>> {
        let found = problem
            .candidates(self)?
            .into_iter()
            .find(|it| entry.names(it) && self.is_at_hand(problem, it));
        (found.map(|candidate| self.enter(problem, candidate.at(entry.pace)))).transpose()
    }
}
