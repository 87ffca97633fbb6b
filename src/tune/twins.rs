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
    /// A profile's choice. It is checked, and keeps the pace that it won with in a model.
    Named(Box<Entrant>),
    Open(Vec<Entrant>),
}

impl Contenders {
    fn entrants(&self) -> &[Entrant] {
        match self {
            Self::Settled(entrant) => entrant.as_deref().map_or(&[], std::slice::from_ref),
            Self::Named(entrant) => std::slice::from_ref(entrant),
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
        for (&((problem, chosen), ref contenders), done) in contests.iter().zip(0..) {
            let mut kernels = match contenders.entrants() {
                [_] => Vec::from_iter(lone.next()),
                entrants => self.finish(entrants),
            };
            let winner = match contenders {
                Contenders::Settled(_) => kernels.pop().transpose()?,
                Contenders::Named(_) | Contenders::Open(_) => {
                    let entrants = contenders.entrants();
                    self.report.progress(TASK, done, contests.len() as u64);
                    let candidates = entrants.iter().map(|it| it.candidate.clone());
                    let entries = candidates.zip(kernels).collect();
                    let contest = match contenders {
                        Contenders::Named(_) => {
                            Contest::run_at_own_paces(self.testbed(), problem, entries)
                        }
                        _ => Contest::run(self.testbed(), problem, entries),
                    }?;
                    let order = Some(chosen.order.clone());
                    let rivals = self.store_winner(problem, &contest, entrants, order);
                    if entrants.len() > 1 && problem.is_paced() && problem.tokens() <= FEW_ROWS {
                        self.store.unconfirmed.extend(rivals);
                    }
                    Some(contest.finalists[0].1.clone())
                }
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

    /// One for each distinct pair.
    fn contests<'p>(&self, pairs: &[Pair<'p>]) -> Result<Vec<(Pair<'p>, Contenders)>> {
        let (mut seen, mut shipped) = (HashSet::new(), None);
        let distinct = pairs
            .iter()
            .filter(|it| seen.insert((it.0.key(), &it.1.order)));
        let contest = |&pair| Ok((pair, self.contenders(pair, &mut shipped)?));
        distinct.map(contest).collect()
    }

    /// They all have the order of `chosen`, so which of them wins changes no bit of a result.
    /// `shipped` is read when it is first needed.
    fn contenders(
        &self,
        (problem, chosen): Pair,
        shipped: &mut Option<Option<Profile>>,
    ) -> Result<Contenders> {
        let (space, options, order) = (&self.space, self.space.options, &*chosen.order);
        let candidates = space.at_hand(problem, problem.candidates_in_order(space, order)?)?;
        let named = |entry: &Entry| -> Option<Candidate> {
            let candidate = candidates.iter().find(|it| entry.names(it))?;
            Some(candidate.at(entry.pace))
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
            let default = known.or(candidates.first().map(|it| it.at(chosen.pace)));
            let entrant = default.map(|it| space.enter(problem, it)).transpose()?;
            return Ok(Contenders::Settled(entrant.map(Box::new)));
        }
        if let Some(entry) = self.store.find(problem, Some(order), options)
            && let Some(candidate) = named(entry)
            && known.as_ref().is_none_or(|it| entry.names(it))
        {
            let entrant = space.enter(problem, candidate)?;
            if space.digest(problem, &entrant.source) == entry.source {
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
        if let Some(candidate) = known {
            return Ok(Contenders::Named(space.enter(problem, candidate)?.into()));
        }
        let likeliest = likeliest(&candidates, problem.tokens(), options.effort);
        let entrants = likeliest.map(|it| space.enter(problem, it.at(chosen.pace)));
        entrants.collect::<Result<_>>().map(Contenders::Open)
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
