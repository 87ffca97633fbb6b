//! Twins: kernels for other numbers of rows than a chosen one, which round exactly as it does. With
//! them a step's kernels follow the load, and its results do not.

use std::collections::{HashMap, HashSet};

use super::profile::Entry;
use super::{Contest, Effort, Entrant, FEW_ROWS, Problem, Profile, Tuner};
use crate::codegen::Candidate;
use crate::error::Result;
use crate::kernels::Compiled;
use crate::spec::Kind;

/// From so many rows, a batch is slow to time.
const WIDE: usize = 64;

/// A problem, and the chosen kernel whose order of summation its own must have.
pub type Pair<'a> = (&'a dyn Problem, &'a Compiled);

enum Contenders {
    /// The stored winner or, with no effort, the default. With none, no candidate has the order.
    Settled(Option<Box<Entrant>>),
    /// A profile's choice, which has yet to be checked.
    Named(Box<(Entry, Entrant)>),
    Open(Vec<Entrant>),
}

impl Contenders {
    fn entrants(&self) -> &[Entrant] {
        match self {
            Self::Settled(entrant) => entrant.as_deref().map_or(&[], std::slice::from_ref),
            Self::Named(named) => std::slice::from_ref(&named.1),
            Self::Open(entrants) => entrants,
        }
    }
}

impl Tuner<'_> {
    /// For each problem, the fastest twin of the kernel beside it, if it has any.
    pub fn twins(&mut self, pairs: &[Pair]) -> Result<Vec<Option<Compiled>>> {
        const TASK: &str = "tuning for other batches";
        let contests = self.contests(pairs)?;
        let lists = || contests.iter().map(|(_, it)| it.entrants());
        let lone = self.compile(lists().filter(|it| it.len() == 1).flatten());
        self.start(lists().filter(|it| it.len() > 1).flatten());
        let (mut lone, mut winners) = (lone.into_iter(), HashMap::new());
        for (&(pair @ (problem, chosen), ref contenders), done) in contests.iter().zip(0..) {
            let mut kernels = match contenders.entrants() {
                [_] => Vec::from_iter(lone.next()),
                entrants => self.finish(entrants),
            };
            if !matches!(contenders, Contenders::Settled(_)) {
                self.report.progress(TASK, done, contests.len() as u64);
            }
            let winner = match contenders {
                Contenders::Settled(_) => kernels.pop().transpose()?,
                Contenders::Named(named) => {
                    Some(self.accept_twin(pair, named, kernels.remove(0))?)
                }
                Contenders::Open(entrants) => Some(self.tune_twin(pair, entrants, kernels)?),
            };
            winners.insert((problem.key(), &chosen.order), winner);
        }
        if (contests.iter()).any(|(_, it)| !matches!(it, Contenders::Settled(_))) {
            self.report.progress(TASK, 1, 1);
            self.keep();
        }
        let winner = |(problem, chosen): &Pair| winners[&(problem.key(), &chosen.order)].clone();
        Ok(pairs.iter().map(winner).collect())
    }

    /// The named twin or, if it is faulty, the winner of a contest.
    fn accept_twin(
        &mut self,
        pair @ (problem, _): Pair,
        (entry, entrant): &(Entry, Entrant),
        kernel: Result<Compiled>,
    ) -> Result<Compiled> {
        if let Some(kernel) = self.accept(problem, entry, entrant, kernel)? {
            return Ok(kernel);
        }
        let entrants = self.twin_shortlist(pair, &self.twin_candidates(pair)?)?;
        self.tune_twin(pair, &entrants, self.finish(&entrants))
    }

    fn tune_twin(
        &mut self,
        (problem, chosen): Pair,
        entrants: &[Entrant],
        kernels: Vec<Result<Compiled>>,
    ) -> Result<Compiled> {
        let candidates = entrants.iter().map(|it| it.candidate.clone());
        let contest = Contest::run(self.testbed(), problem, candidates.zip(kernels).collect())?;
        let rivals = self.store_winner(problem, &contest, entrants, Some(chosen.order.clone()));
        if entrants.len() > 1 && problem.is_paced() && problem.tokens() <= FEW_ROWS {
            self.store.unconfirmed.extend(rivals);
        }
        Ok(contest.finalists[0].1.clone())
    }

    /// They all have the order of `chosen`, so which of them wins changes no bit of a result.
    fn twin_candidates(&self, (problem, chosen): Pair) -> Result<Vec<Candidate>> {
        let candidates = problem.candidates_in_order(&self.space, &chosen.order)?;
        self.space.at_hand(problem, candidates)
    }

    fn twin_shortlist(&self, (problem, chosen): Pair, all: &[Candidate]) -> Result<Vec<Entrant>> {
        likeliest(all, problem.tokens(), self.space.options.effort)
            .map(|it| self.space.enter(problem, it.at(chosen.pace)))
            .collect()
    }

    /// One for each distinct pair.
    fn contests<'p>(&self, pairs: &[Pair<'p>]) -> Result<Vec<(Pair<'p>, Contenders)>> {
        let (mut seen, mut shipped) = (HashSet::new(), None);
        let distinct = pairs
            .iter()
            .filter(|it| seen.insert((it.0.key(), &it.1.order)));
        let contest = |&pair| Ok((pair, self.contenders(pair, &mut shipped)?));
        distinct.map(contest).collect()
    }

    /// `shipped` is read when it is first needed.
    fn contenders(
        &self,
        pair @ (problem, chosen): Pair,
        shipped: &mut Option<Option<Profile>>,
    ) -> Result<Contenders> {
        let (space, options, order) = (&self.space, self.space.options, &*chosen.order);
        let candidates = self.twin_candidates(pair)?;
        let named = |entry: &Entry| -> Option<(Entry, Candidate)> {
            let candidate = candidates.iter().find(|it| entry.names(it))?;
            Some((entry.as_twin(order), candidate.at(entry.pace)))
        };
        let pinned = options
            .standing()
            .filter(|_| problem.forced(options).is_none());
        let pinned = pinned.and_then(|it| it.find(problem, Some(order)).or(it.find(problem, None)));
        let mut known = pinned.and_then(named);
        if let (Some(entry), None) = (pinned, &known) {
            self.report.note(&format!(
                "the tuning file names {entry} for {problem}, which does not sum as its narrowest \
                 entry does ({order}); choosing again"
            ));
        }
        if options.effort == Effort::Off || candidates.is_empty() {
            let known = known.map(|(_, candidate)| candidate);
            let default = known.or(candidates.first().map(|it| it.at(chosen.pace)));
            let entrant = default.map(|it| space.enter(problem, it)).transpose()?;
            return Ok(Contenders::Settled(entrant.map(Box::new)));
        }
        if let Some(stored) = self.store.find(problem, Some(order), options)
            && let Some((_, candidate)) = named(stored)
            && (known.iter()).all(|(_, it)| stored.names(it) && stored.pace == it.pace)
        {
            let entrant = space.enter(problem, candidate)?;
            if space.digest(problem, &entrant.source) == stored.source {
                return Ok(Contenders::Settled(Some(entrant.into())));
            }
        }
        if known.is_none() {
            let profile = match shipped {
                Some(profile) => profile,
                None => shipped.insert(self.shipped()?),
            };
            known = (profile.as_ref()).and_then(|it| named(it.find(problem, Some(order))?));
        }
        Ok(match known {
            Some((entry, it)) => Contenders::Named((entry, space.enter(problem, it)?).into()),
            None => Contenders::Open(self.twin_shortlist(pair, &candidates)?),
        })
    }
}

/// Of `candidates`, which come cheapest first. Cost models compare their own variant's configurations
/// better than those of another, so matvecs and gemms are counted apart.
fn likeliest(
    candidates: &[Candidate],
    tokens: usize,
    effort: Effort,
) -> impl Iterator<Item = &Candidate> {
    let counts: [usize; 2] = match tokens {
        // Their rivals also meet in the model.
        ..=FEW_ROWS => [7, 2],
        WIDE.. => [2, 3],
        _ => [3, 3],
    };
    let mut left = counts.map(|it| if effort == Effort::Full { 3 * it } else { it });
    let mut seen = HashSet::new();
    candidates.iter().filter(move |candidate| {
        let Some(spec) = &candidate.spec else {
            return true;
        };
        let costs = (candidate.configuration.cost()).zip(candidates[0].configuration.cost());
        let left = &mut left[usize::from(spec.kind == Kind::Gemm)];
        let is_wanted = seen.insert(&candidate.name) | (*left > 0);
        *left = left.saturating_sub(1);
        is_wanted && costs.is_none_or(|(own, least)| 2 * own <= 3 * least)
    })
}
