//! What a round costs, in plain steps of the same sequences. That depends on the model, the device and
//! the depth, so it is measured as the engine runs. It decides only how long drafts are, never an answer.

use std::collections::HashMap;
use std::time::Duration;

/// Until a round is timed: what a draft adds for its row, and for its step of the blocks. They are low,
/// so that longer drafts get tried.
const ROW_COST: f32 = 0.15;
const BLOCK_COST: f32 = 0.08;

/// A plain step is timed again after so many steps, and a round's times are forgotten after so many.
const PLAIN_LIFE: u64 = 128;
const ROUND_LIFE: u64 = 1024;

/// The work of a step.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Load {
    pub sequences: usize,
    /// Of all the sequences together.
    pub drafts: usize,
    pub runs_blocks: bool,
}

struct Timed<T> {
    /// The latest last.
    samples: Vec<T>,
    step: u64,
}

#[derive(Default)]
pub struct Costs {
    steps: u64,
    /// With its number of sequences. The lesser of two times counts.
    plain: Option<(usize, Timed<Duration>)>,
    /// The median of three costs counts, since a first round also records its launches.
    rounds: HashMap<Load, Timed<f32>>,
}

impl Costs {
    pub fn of(&self, load: Load) -> f32 {
        let assumed =
            (ROW_COST + if load.runs_blocks { BLOCK_COST } else { 0.0 }) / load.sequences as f32;
        let timed = |drafts: usize| {
            let mut samples = self.rounds.get(&Load { drafts, ..load })?.samples.clone();
            samples.sort_by(f32::total_cmp);
            Some((drafts, samples[1]))
        };
        let (drafts, cost) = (1..=load.drafts).rev().find_map(timed).unwrap_or((0, 1.0));
        cost + assumed * (load.drafts - drafts) as f32
    }

    /// Whether a round of so many sequences would have nothing to be compared with.
    pub fn lacks_plain(&self, sequences: usize) -> bool {
        self.plain_time(sequences).is_none()
    }

    fn plain_time(&self, sequences: usize) -> Option<Duration> {
        let (_, timed) = self.plain.as_ref().filter(|it| it.0 == sequences)?;
        let is_fresh = timed.samples.len() == 2 && self.steps - timed.step < PLAIN_LIFE;
        timed.samples.iter().copied().min().filter(|_| is_fresh)
    }

    /// For when the sequences have changed, and with them their depths.
    pub fn forget_plain(&mut self) {
        self.plain = None;
    }

    /// Counts a step, which has a `time` unless it overlapped another.
    pub fn record(&mut self, load: Load, time: Option<Duration>) {
        self.steps += 1;
        let step = self.steps;
        self.rounds.retain(|_, it| step - it.step < ROUND_LIFE);
        let Some(time) = time else {
            return;
        };
        if load.drafts == 0 {
            let before = self.plain.take().filter(|it| it.0 == load.sequences);
            let last = before.and_then(|(_, mut it)| it.samples.pop());
            let samples = last.into_iter().chain([time]).collect();
            self.plain = Some((load.sequences, Timed { samples, step }));
        } else if let Some(plain) = self.plain_time(load.sequences) {
            let expected = self.of(load);
            let before = self.rounds.remove(&load);
            let mut samples = before.map_or(vec![expected; 3], |it| it.samples);
            samples.remove(0);
            samples.push(time.div_duration_f32(plain).max(1.0));
            self.rounds.insert(load, Timed { samples, step });
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn load(drafts: usize) -> Load {
        Load {
            sequences: 1,
            drafts,
            runs_blocks: false,
        }
    }

    fn record(costs: &mut Costs, drafts: usize, milliseconds: &[u64]) {
        for &time in milliseconds {
            costs.record(load(drafts), Some(Duration::from_millis(time)));
        }
    }

    #[test]
    fn costs_follow_the_clock_but_not_one_slow_step_and_are_forgotten() {
        let mut costs = Costs::default();
        let assumed = costs.of(load(2));
        record(&mut costs, 2, &[50, 50]);
        record(&mut costs, 0, &[900]);
        assert!(costs.lacks_plain(1) && costs.of(load(2)) == assumed);
        record(&mut costs, 0, &[10]);
        assert!(!costs.lacks_plain(1) && costs.lacks_plain(2));
        record(&mut costs, 2, &[900]);
        assert_eq!(costs.of(load(2)), assumed);
        record(&mut costs, 2, &[30, 30]);
        assert!((costs.of(load(2)) - 3.0).abs() < 1e-3);
        assert!(costs.of(load(3)) > 3.1 && costs.of(load(1)) < assumed);
        (0..ROUND_LIFE).for_each(|_| costs.record(load(0), None));
        assert!(costs.lacks_plain(1) && costs.of(load(2)) == assumed);
    }
}
