//! The last round of tuning, inside the model. Kernels overlap their neighbours and share the card
//! with them, so the fastest alone is not always the fastest there.

use super::profile::Entry;
use super::{Key, Tuner};
use crate::codegen::{Candidate, Pace};
use crate::error::Result;
use crate::kernels::Compiled;
use crate::report::counted;

/// The widest step that gets this round. It verifies a lone request's drafts, and its kernels are
/// short enough for their neighbours to matter.
pub const FEW_ROWS: usize = 4;

/// A finalist must shorten the whole step by this share to unseat the leader.
const LEAST_GAIN: f64 = 0.002;

/// Choices interact, so each is looked at again once the others are made.
const ROUNDS: usize = 2;

#[derive(Clone)]
pub struct Finalist {
    pub candidate: Candidate,
    pub kernel: Compiled,
    pub source_digest: String,
}

/// The close contenders for one problem, with the leader first.
pub struct CloseRivals {
    pub key: Key,
    pub entry: Entry,
    pub finalists: Vec<Finalist>,
    /// Whether other paces are worth trying.
    pub paced: bool,
}

impl Finalist {
    fn at(&self, pace: Pace) -> Self {
        Self {
            candidate: self.candidate.at(pace),
            kernel: self.kernel.at(pace),
            source_digest: self.source_digest.clone(),
        }
    }
}

/// A model whose kernels can be swapped.
pub trait TimedModel {
    /// Of the step that is timed.
    fn rows(&self) -> usize;

    /// Uses `kernel` for every node of the step whose problem has this `key`. Says whether
    /// there is any.
    fn install(&mut self, key: &Key, kernel: &Compiled) -> Result<bool>;

    /// Microseconds for a whole step.
    fn time(&mut self) -> Result<f64>;
}

impl Tuner<'_> {
    /// Whether anything that was tuned afresh has close rivals.
    pub fn has_unconfirmed(&self) -> bool {
        !self.store.unconfirmed.is_empty()
    }

    /// For problems that no timed step has: the winners that `tune` finds are final.
    pub fn without_a_round<T>(&mut self, tune: impl FnOnce(&mut Self) -> T) -> T {
        let others = self.store.unconfirmed.len();
        let result = tune(self);
        self.store.unconfirmed.truncate(others);
        result
    }

    /// Leaves in `model` the finalists with which it runs fastest, and stores them as the winners.
    pub fn confirm(&mut self, model: &mut dyn TimedModel) -> Result<()> {
        let mut unconfirmed = Vec::new();
        for rivals in std::mem::take(&mut self.store.unconfirmed) {
            if model.install(&rivals.key, &rivals.finalists[0].kernel)? {
                unconfirmed.push(rivals);
            }
        }
        let before = model.time()?;
        set_common_pace(model, &mut unconfirmed, before)?;
        for round in 0..ROUNDS {
            for CloseRivals {
                key,
                entry,
                finalists,
                paced,
            } in &mut unconfirmed
            {
                if *paced {
                    let (own, polls) = (finalists[0].kernel.pace, !finalists[0].kernel.pace.polls);
                    // A later round changes one setting at a time.
                    let is_near = |it: &Pace| {
                        round == 0 || it.release == own.release || it.prefetch_mb == own.prefetch_mb
                    };
                    let paces = own
                        .and_others()
                        .filter(is_near)
                        .chain([Pace { polls, ..own }]);
                    let mut paces: Vec<_> = paces.map(|pace| finalists[0].at(pace)).collect();
                    pick_fastest(model, key, entry, &mut paces)?;
                    // What suits one kernel in this place is likely to suit its rivals.
                    (finalists.iter_mut()).for_each(|it| *it = it.at(paces[0].kernel.pace));
                }
                pick_fastest(model, key, entry, finalists)?;
            }
        }
        (unconfirmed.into_iter()).for_each(|it| self.store.add(it.entry));
        let after = model.time()?;
        self.report.note(&format!(
            "tried the closest kernels in the model: a step of {} takes {after:.0} us, from {before:.0}",
            counted(model.rows(), "row")
        ));
        self.keep();
        Ok(())
    }
}

/// Changing one pace at a time can miss that all should change, so they start from the best common
/// one, if any beats the time `before`.
fn set_common_pace(
    model: &mut dyn TimedModel,
    unconfirmed: &mut [CloseRivals],
    before: f64,
) -> Result<()> {
    let mut paced = Vec::from_iter(unconfirmed.iter_mut().filter(|it| it.paced));
    let mut best = (before, None);
    let paces = [false, true].map(|polls| Pace {
        polls,
        ..Pace::default()
    });
    let paces = paces.into_iter().flat_map(Pace::and_others);
    for pace in paces.filter(|_| !paced.is_empty()) {
        for rivals in &paced {
            model.install(&rivals.key, &rivals.finalists[0].kernel.at(pace))?;
        }
        let time = model.time()?;
        if time < best.0 {
            best = (time, Some(pace));
        }
    }
    for CloseRivals { key, finalists, .. } in &mut paced {
        finalists[0] = finalists[0].at(best.1.unwrap_or(finalists[0].kernel.pace));
        model.install(key, &finalists[0].kernel)?;
    }
    Ok(())
}

/// Moves the best of `finalists` to the front, and leaves it in `model` and in `entry`.
fn pick_fastest(
    model: &mut dyn TimedModel,
    key: &Key,
    entry: &mut Entry,
    finalists: &mut [Finalist],
) -> Result<()> {
    let mut times = Vec::new();
    for finalist in finalists.iter() {
        model.install(key, &finalist.kernel)?;
        let time = model.time()?;
        entry.add_step_time(&finalist.candidate, time);
        times.push(time);
    }
    let fastest = (0..times.len()).min_by(|&a, &b| times[a].total_cmp(&times[b]));
    let leader = fastest
        .filter(|&it| times[it] < (1.0 - LEAST_GAIN) * times[0])
        .unwrap_or(0);
    finalists.swap(0, leader);
    entry.set_winner(&finalists[0].candidate, &finalists[0].source_digest);
    model.install(key, &finalists[0].kernel).map(drop)
}
