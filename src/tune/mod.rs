//! Picks the fastest correct kernels for each problem, on the card that will run them.
//!
//! A problem gives a shortlist of candidates. It is compiled, each kernel's output is checked
//! against the reference, and those that pass are timed in turns on operands too large for L2.

mod contest;
mod in_model;
mod problem;
mod profile;
mod search_space;
mod shipped;
mod shipping;
mod store;
mod synthetic;
mod twins;

use std::collections::{HashMap, HashSet};

use crate::codegen::Candidate;
use crate::device::Device;
use crate::error::{Error, Result};
use crate::kernels::Compiled;
use crate::report::{OnlyNotes, Report, Silent, counted};

pub use contest::{Contest, TrialResult, needless_spills, time_cold};
use in_model::{CloseRivals, Finalist};
pub use in_model::{FEW_ROWS, TimedModel};
pub use problem::{Fixture, Key, Problem, Stretch, Testbed, Verdict, write_name};
use profile::Entry;
pub use profile::{ONLY, Profile};
pub use search_space::{Effort, Entrant, SearchSpace, TuneOptions};
pub use store::Store;
pub use synthetic::{
    Activations, make_subnormal, random_blocks, random_blocks_near, random_values, usual_size,
    weights_and_sizes,
};
pub use twins::Pair;

/// Each problem once, in order of appearance.
pub fn distinct<'p>(problems: impl Iterator<Item = &'p dyn Problem>) -> Vec<&'p dyn Problem> {
    let mut seen = HashSet::new();
    problems.filter(|it| seen.insert(it.key())).collect()
}

/// Problems of one type, as the tuner takes them.
pub fn erased<P: Problem>(problems: &[P]) -> Vec<&dyn Problem> {
    problems.iter().map(|it| it as &dyn Problem).collect()
}

pub struct Tuner<'a> {
    pub device: &'a dyn Device,
    pub space: SearchSpace<'a>,
    pub store: Store,
    pub report: &'a dyn Report,
}

impl<'a> Tuner<'a> {
    pub fn testbed(&self) -> Testbed<'a> {
        Testbed {
            device: self.device,
            generator: self.space.generator,
            report: self.report,
            stretch: Stretch::default(),
        }
    }

    /// Kernels for each problem: pinned, stored, newly tuned or, with no effort, the default.
    pub fn choose(&mut self, problems: &[&dyn Problem]) -> Result<Vec<(Candidate, Compiled)>> {
        let options = self.space.options;
        let (mut known, mut unknown, mut unproven) = (Vec::new(), Vec::new(), HashSet::new());
        for problem in distinct(problems.iter().copied()) {
            let pinned = self.space.pinned(problem, self.report)?;
            if pinned.is_some() && options.effort > Effort::Off {
                unproven.insert(problem.key());
            }
            match pinned.map_or_else(|| self.recall(problem), |it| Ok(Some(it)))? {
                Some(entrant) => known.push((problem, entrant)),
                None => unknown.push(problem),
            }
        }

        if !unknown.is_empty()
            && let Some(shipped) = self.shipped()?
        {
            known.extend(self.adopt(&shipped, &mut unknown)?);
        }

        let mut chosen = HashMap::new();
        self.tune(&unknown, &mut |problem, contest| {
            let kernel = contest.finalists[0].1.clone();
            chosen.insert(problem.key(), (contest.winner().candidate.clone(), kernel));
            Ok(())
        })?;
        let kernels = self.compile(known.iter().map(|(_, entrant)| entrant));
        for ((problem, entrant), kernel) in known.into_iter().zip(kernels) {
            let (candidate, kernel) = (entrant.candidate, kernel?);
            if unproven.contains(&problem.key()) {
                self.check_pinned(problem, &candidate, &kernel)?;
            }
            chosen.insert(problem.key(), (candidate, kernel));
        }
        Ok(problems
            .iter()
            .map(|it| chosen[&it.key()].clone())
            .collect())
    }

    fn compile<'e>(&self, entrants: impl Iterator<Item = &'e Entrant>) -> Vec<Result<Compiled>> {
        let sources = Vec::from_iter(entrants.map(|entrant| &entrant.source));
        Compiled::all(self.device, &sources, self.report)
    }

    /// Has them compiled in the background.
    fn start<'e>(&self, entrants: impl Iterator<Item = &'e Entrant>) {
        if let Some(compiler) = self.device.compiler() {
            let sources = Vec::from_iter(entrants.flat_map(|it| it.source.kernels()));
            compiler.start(&sources, &self.device.info().arch);
        }
    }

    /// The kernels for one contest of several, whose progress it does not interrupt.
    fn finish(&self, entrants: &[Entrant]) -> Vec<Result<Compiled>> {
        let sources = Vec::from_iter(entrants.iter().map(|entrant| &entrant.source));
        Compiled::all(self.device, &sources, &OnlyNotes(self.report))
    }

    /// Starts to compile the candidates of those problems for which no profile has a winner.
    pub fn expect(&self, problems: &[&dyn Problem]) -> Result<()> {
        let (options, shipped) = (self.space.options, self.shipped()?);
        for problem in distinct(problems.iter().copied()) {
            let restriction = problem.restriction(options);
            let forced = restriction.as_deref();
            let mut profiles = options.standing().into_iter().chain(&shipped);
            if self.store.find(problem, forced, options).is_none()
                && profiles.all(|it| it.find(problem, forced).is_none())
            {
                self.start(self.space.shortlist(problem, &Silent)?.iter());
            }
        }
        Ok(())
    }

    /// Runs `kernel` once against the reference.
    fn check(
        &self,
        problem: &dyn Problem,
        candidate: &Candidate,
        kernel: &Compiled,
    ) -> Result<Verdict> {
        (problem.fixture(self.testbed(), &[kernel], 0)?).check(kernel, candidate)
    }

    /// A tuning file may come from another card or compiler. Its choices are never stored, so they
    /// bear on no start without it.
    fn check_pinned(
        &self,
        problem: &dyn Problem,
        candidate: &Candidate,
        kernel: &Compiled,
    ) -> Result<()> {
        self.check(problem, candidate, kernel)?.map(drop).map_err(|wrong| {
            Error::Tune(format!(
                "the tuning file names {candidate} for {problem}, which is wrong here: {wrong}; \
                 drop --tuning, or write the file again on this card"
            ))
        })
    }

    fn recall(&self, problem: &dyn Problem) -> Result<Option<Entrant>> {
        let (space, options) = (&self.space, self.space.options);
        if options.effort == Effort::Off {
            return Ok(space.shortlist(problem, self.report)?.pop());
        }
        let restriction = problem.restriction(options);
        let Some(entry) = self.store.find(problem, restriction.as_deref(), options) else {
            return Ok(None);
        };
        let entrant = space.named(problem, entry)?;
        Ok(entrant.filter(|it| space.digest(problem, &it.source) == entry.source))
    }

    /// Gives what is left to decide inside a model, if anything.
    fn store_winner(
        &mut self,
        problem: &dyn Problem,
        contest: &Contest,
        entrants: &[Entrant],
        forced: Option<String>,
    ) -> Option<CloseRivals> {
        let finalist = |(trial, kernel): &(usize, Compiled)| Finalist {
            candidate: entrants[*trial].candidate.clone(),
            kernel: kernel.clone(),
            source_digest: self.space.digest(problem, &entrants[*trial].source),
        };
        let finalists: Vec<_> = contest.finalists.iter().map(finalist).collect();
        let digest = finalists[0].source_digest.clone();
        let entry = Entry::new(problem, contest, self.space.options.effort, forced, digest);
        self.store.add(entry.clone());
        let paced = contest::is_paced(self.device, problem);
        (paced || finalists.len() > 1).then(|| CloseRivals {
            key: problem.key(),
            entry,
            paced,
            finalists,
        })
    }

    /// Tunes each problem whatever is stored, stores the results, and hands on each as it ends.
    pub fn tune(
        &mut self,
        problems: &[&dyn Problem],
        each: &mut dyn FnMut(&dyn Problem, &Contest) -> Result<()>,
    ) -> Result<()> {
        if problems.is_empty() {
            return Ok(());
        }
        let (started, total) = (std::time::Instant::now(), problems.len() as u64);
        let mut shortlists = Vec::new();
        for &problem in problems {
            let shortlist = self.space.shortlist(problem, self.report)?;
            self.start(shortlist.iter());
            shortlists.push(shortlist);
        }

        for ((&problem, shortlist), done) in problems.iter().zip(&shortlists).zip(0..) {
            self.report.progress("tuning", done, total);
            let candidates = shortlist.iter().map(|entrant| entrant.candidate.clone());
            let entries = candidates.zip(self.finish(shortlist)).collect();
            let contest = Contest::run(self.testbed(), problem, entries)?;
            let forced = problem.restriction(self.space.options);
            let rivals = self.store_winner(problem, &contest, shortlist, forced);
            self.store.unconfirmed.extend(rivals);
            each(problem, &contest)?;
        }
        self.report.progress("tuning", total, total);
        let seconds = started.elapsed().as_secs_f64();
        let place = match self.store.save() {
            Ok(path) => format!("the profile is {}", path.display()),
            Err(error) => format!("the results are not kept: {error}"),
        };
        let shapes = counted(problems.len(), "shape");
        (self.report).note(&format!("tuned {shapes} in {seconds:.1} s; {place}"));
        Ok(())
    }
}
