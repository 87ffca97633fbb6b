//! Kernels that take more rows than a chosen one, and round exactly as it does. With them a draft
//! is verified in one pass over the weights, and gets the logits of plain decode.

use std::collections::HashMap;
use std::collections::hash_map::Entry::Vacant;

use super::profile::Entry;
use super::{Contest, Effort, Entrant, Problem, Tuner};
use crate::error::{Error, Result};
use crate::kernels::Compiled;

/// How many of the cheapest are timed.
const CONTENDERS: usize = 8;

impl Tuner<'_> {
    /// For each problem, the fastest kernel that sums in the order of the narrow one beside it.
    pub fn widen(&mut self, pairs: &[(&dyn Problem, &Compiled)]) -> Result<Vec<Compiled>> {
        let (mut contests, mut indices) = (Vec::new(), HashMap::new());
        for &(problem, narrow) in pairs {
            if let Vacant(index) = indices.entry(problem.key()) {
                index.insert(contests.len());
                contests.push((problem, narrow, self.contenders(problem, narrow)?));
            }
        }
        let entrants = contests.iter().flat_map(|(_, _, it)| &it.entrants);
        let mut kernels = self.compile(entrants);
        let mut winners = Vec::new();
        for ((problem, narrow, contenders), done) in contests.iter().zip(0..) {
            let Contenders { entrants, is_open } = contenders;
            winners.push(if *is_open {
                (self.report).progress("tuning for drafts", done, contests.len() as u64);
                self.race(
                    *problem,
                    &narrow.order,
                    entrants,
                    kernels.drain(..entrants.len()),
                )?
            } else {
                kernels.remove(0)?
            });
        }
        if contests.iter().any(|(_, _, it)| it.is_open) {
            self.report.progress("tuning for drafts", 1, 1);
            self.keep();
        }
        let winner = |(problem, _): &(&dyn Problem, _)| winners[indices[&problem.key()]].clone();
        Ok(pairs.iter().map(winner).collect())
    }

    /// They all have the order of `narrow`, so which of them wins changes no bit of a result.
    fn contenders(&self, problem: &dyn Problem, narrow: &Compiled) -> Result<Contenders> {
        let (space, options) = (&self.space, self.space.options);
        let mut candidates = problem.candidates(space)?;
        candidates.retain(|it| it.order == narrow.order);
        if candidates.is_empty() {
            return Err(Error::Tune(format!(
                "no kernel for {problem} rounds as {} does; use --draft none",
                narrow.order
            )));
        }
        let settled = |entrant| Contenders {
            entrants: vec![entrant],
            is_open: false,
        };
        let stored = self.store.profile.find(problem, Some(&narrow.order));
        if let Some(entry) = stored.filter(|_| !options.retune && options.effort > Effort::Off)
            && let Some(candidate) = candidates.iter().find(|it| entry.names(it))
        {
            let entrant = space.enter(problem, candidate.at(entry.pace))?;
            if space.digest(problem, &entrant.source) == entry.source {
                return Ok(settled(entrant));
            }
        }
        let mut entrants = (candidates.iter()).map(|it| space.enter(problem, it.at(narrow.pace)));
        // The model is on the card by now, and timing needs copies of the weights beside it.
        let needed =
            2 * problem.weight_bytes() * problem.tokens() + 4 * self.device.info().l2_bytes;
        if options.effort > Effort::Off {
            if needed < self.device.free_bytes()? {
                return Ok(Contenders {
                    entrants: entrants.take(CONTENDERS).collect::<Result<_>>()?,
                    is_open: true,
                });
            }
            self.report.note(&format!(
                "drafts take an unchecked kernel for {problem}: the GPU has no room to test it; \
                 a smaller --ctx makes some"
            ));
        }
        entrants.next().expect("there is a candidate").map(settled)
    }

    /// Stores the winner as that of a contest that was forced to `order`.
    fn race(
        &mut self,
        problem: &dyn Problem,
        order: &str,
        entrants: &[Entrant],
        kernels: impl Iterator<Item = Result<Compiled>>,
    ) -> Result<Compiled> {
        let candidates = entrants.iter().map(|it| it.candidate.clone());
        let contest = Contest::run(self.testbed(), problem, candidates.zip(kernels).collect())?;
        let (winner, kernel) = &contest.finalists[0];
        let source = self.space.digest(problem, &entrants[*winner].source);
        let effort = self.space.options.effort;
        (self.store).add(Entry::new(
            problem,
            &contest,
            effort,
            Some(order.into()),
            source,
        ));
        Ok(kernel.clone())
    }
}

struct Contenders {
    entrants: Vec<Entrant>,
    /// Otherwise there is one: the stored winner, or a default that cannot or need not be checked.
    is_open: bool,
}
