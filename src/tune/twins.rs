//! Twins: kernels for other numbers of rows than a chosen one, which round exactly as it does. With
//! them a step's kernels follow the load, and its results do not.

use std::collections::{HashMap, HashSet};

use super::profile::Entry;
use super::{Contest, Effort, Entrant, FEW_ROWS, ONLY, Problem, Profile, Tuner};
use crate::codegen::Candidate;
use crate::error::Result;
use crate::kernels::Compiled;
use crate::spec::Kind;

/// From so many rows, a batch is slow to time.
const WIDE: usize = 64;

/// A problem, and the chosen kernel whose order of summation its own must have.
pub type Pair<'a> = (&'a dyn Problem, &'a Compiled);

/// The choice of one pair's twin.
struct Search<'p> {
    problem: &'p dyn Problem,
    chosen: &'p Compiled,
    /// They all have the order of `chosen`, so which of them wins changes no bit of a result.
    candidates: Vec<Candidate>,
    /// What a profile files the winner under.
    restriction: String,
}

impl Search<'_> {
    fn named(&self, entry: &Entry) -> Option<Candidate> {
        let candidate = self.candidates.iter().find(|it| entry.names(it))?;
        Some(candidate.at(entry.pace))
    }
}

enum Contenders {
    /// No candidate has the order.
    None,
    /// The stored winner or, with no effort, the tuning file's choice or the default.
    Settled(Entrant),
    Pinned(Entrant),
    Shipped(Entrant, Box<Entry>),
    Open(Vec<Entrant>),
}

impl Contenders {
    fn entrants(&self) -> &[Entrant] {
        match self {
            Self::None => &[],
            Self::Settled(it) | Self::Pinned(it) | Self::Shipped(it, _) => std::slice::from_ref(it),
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
        let is_work = |it: &Contenders| !matches!(it, Contenders::None | Contenders::Settled(_));
        let (mut lone, mut winners) = (lone.into_iter(), HashMap::new());
        for ((search, contenders), done) in contests.iter().zip(0..) {
            let kernels = match contenders.entrants() {
                [_] => Vec::from_iter(lone.next()),
                entrants => self.finish(entrants),
            };
            if is_work(contenders) {
                self.report.progress(TASK, done, contests.len() as u64);
            }
            let winner = self.decide(search, contenders, kernels)?;
            winners.insert((search.problem.key(), &search.chosen.order), winner);
        }
        if contests.iter().any(|(_, it)| is_work(it)) {
            self.report.progress(TASK, 1, 1);
            self.keep();
        }
        let winner = |(problem, chosen): &Pair| winners[&(problem.key(), &chosen.order)].clone();
        Ok(pairs.iter().map(winner).collect())
    }

    /// `kernels` are those of the `contenders`.
    fn decide(
        &mut self,
        search: &Search,
        contenders: &Contenders,
        mut kernels: Vec<Result<Compiled>>,
    ) -> Result<Option<Compiled>> {
        let problem = search.problem;
        Ok(Some(match contenders {
            Contenders::None => return Ok(None),
            Contenders::Settled(_) => kernels.remove(0)?,
            Contenders::Pinned(entrant) => {
                let kernel = kernels.remove(0)?;
                self.check_pinned(problem, &entrant.candidate, &kernel)?;
                kernel
            }
            Contenders::Shipped(entrant, entry) => {
                match self.accept(problem, entry, entrant, kernels.remove(0))? {
                    Some(kernel) => kernel,
                    None => {
                        let entrants = self.twin_shortlist(search)?;
                        self.tune_twin(search, &entrants, self.finish(&entrants))?
                    }
                }
            }
            Contenders::Open(entrants) => self.tune_twin(search, entrants, kernels)?,
        }))
    }

    fn tune_twin(
        &mut self,
        search: &Search,
        entrants: &[Entrant],
        kernels: Vec<Result<Compiled>>,
    ) -> Result<Compiled> {
        let (problem, restriction) = (search.problem, search.restriction.clone());
        let candidates = entrants.iter().map(|it| it.candidate.clone());
        let contest = Contest::run(self.testbed(), problem, candidates.zip(kernels).collect())?;
        let rivals = self.store_winner(problem, &contest, entrants, Some(restriction));
        if entrants.len() > 1 && problem.is_paced() && problem.tokens() <= FEW_ROWS {
            self.store.unconfirmed.extend(rivals);
        }
        Ok(contest.finalists[0].1.clone())
    }

    /// One for each distinct pair.
    fn contests<'p>(&self, pairs: &[Pair<'p>]) -> Result<Vec<(Search<'p>, Contenders)>> {
        let (mut seen, mut shipped) = (HashSet::new(), None);
        let distinct = pairs
            .iter()
            .filter(|it| seen.insert((it.0.key(), &it.1.order)));
        let contest = |&pair| {
            let search = self.search(pair)?;
            let contenders = self.contenders(&search, &mut shipped)?;
            Ok((search, contenders))
        };
        distinct.map(contest).collect()
    }

    /// A forced twin competes alone wherever it can serve. A forced matvec only sets the order.
    fn search<'p>(&self, (problem, chosen): Pair<'p>) -> Result<Search<'p>> {
        let (space, order) = (&self.space, &chosen.order);
        let forced = problem.forced(space.options);
        let forced = forced.filter(|it| it.twin_of.is_some()).and_then(|twin| {
            let mut candidates = problem.candidates(space).ok()?;
            candidates.retain(|it| it.order == *order);
            let restriction = format!("{ONLY} {}{} as {order}", twin.name, twin.fixed);
            (!candidates.is_empty()).then_some((candidates, restriction))
        });
        let (candidates, restriction) = match forced {
            Some(forced) => forced,
            None => (problem.candidates_in_order(space, order)?, order.clone()),
        };
        Ok(Search {
            problem,
            chosen,
            candidates: space.at_hand(problem, candidates)?,
            restriction,
        })
    }

    /// `shipped` is read when it is first needed.
    fn contenders(
        &self,
        search: &Search,
        shipped: &mut Option<Option<Profile>>,
    ) -> Result<Contenders> {
        let (space, options, problem) = (&self.space, self.space.options, search.problem);
        let (pinned, restriction) = (self.pinned_twin(search), Some(&*search.restriction));
        let Some(cheapest) = search.candidates.first() else {
            return Ok(Contenders::None);
        };
        if options.effort == Effort::Off {
            let candidate = pinned.unwrap_or_else(|| cheapest.at(search.chosen.pace));
            return space.enter(problem, candidate).map(Contenders::Settled);
        }
        if let Some(candidate) = pinned {
            return space.enter(problem, candidate).map(Contenders::Pinned);
        }
        if let Some(stored) = self.store.find(problem, restriction, options)
            && let Some(candidate) = search.named(stored)
        {
            let entrant = space.enter(problem, candidate)?;
            if space.digest(problem, &entrant.source) == stored.source {
                return Ok(Contenders::Settled(entrant));
            }
        }
        let shipped = match shipped {
            Some(profile) => profile,
            None => shipped.insert(self.shipped()?),
        };
        if let Some(entry) = shipped
            .as_ref()
            .and_then(|it| it.find(problem, restriction))
            && let Some(candidate) = search.named(entry)
        {
            let entrant = space.enter(problem, candidate)?;
            return Ok(Contenders::Shipped(entrant, entry.clone().into()));
        }
        self.twin_shortlist(search).map(Contenders::Open)
    }

    /// The tuning file's choice, unless a variant is forced. Says why, if it has one that cannot serve.
    fn pinned_twin(&self, search: &Search) -> Option<Candidate> {
        let (options, problem, order) = (self.space.options, search.problem, &search.chosen.order);
        let pinned = (options.standing()).filter(|_| problem.forced(options).is_none())?;
        let entry = (pinned.find(problem, Some(order))).or(pinned.find(problem, None))?;
        let candidate = search.named(entry);
        if candidate.is_none() {
            self.report.note(&format!(
                "the tuning file names {entry} for {problem}, which is not available here, or does \
                 not sum as its narrowest entry does ({order}); choosing again"
            ));
        }
        candidate
    }

    fn twin_shortlist(&self, search: &Search) -> Result<Vec<Entrant>> {
        let (space, problem) = (&self.space, search.problem);
        let likeliest = likeliest(&search.candidates, problem.tokens(), space.options.effort);
        let wanted = likeliest.map(|it| it.at(search.chosen.pace)).collect();
        space.enter_all(problem, wanted, self.report)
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
