//! How much of the prompts to read between two steps of the answers. It follows measured times,
//! which cannot change an answer: a prompt gives the same bits however it is cut into chunks.

use std::time::Duration;

use crate::backend::{PAGE, TimeSharing};

/// Answers wait this long for a chunk or, if that is longer, this many of their own steps.
const GAP: Duration = Duration::from_millis(48);
const GAP_STEPS: u32 = 8;

/// Where more requests read their prompts than answer, the gap grows with their ratio, up to this.
const MOST_CROWDING: f64 = 2.0;

/// About the depth at which attention doubles the cost of a prompt's row.
const DOUBLING_DEPTH: f64 = 24576.0;

/// A chunk of a multiple of these rows leaves the fewest of a card's tiles idle.
const WHOLE_TILES: usize = 512;

/// Until a chunk has been timed.
const FIRST_BUDGET: f64 = 8.0 * PAGE as f64;

/// The cost of a row at `position`, where that of a prompt's first is 1.
pub fn row_cost(position: usize) -> f64 {
    1.0 + position as f64 / DOUBLING_DEPTH
}

/// The running requests, by what they wait for.
#[derive(Clone, Copy)]
pub struct Load {
    pub prompts: usize,
    pub answers: usize,
}

pub struct ChunkBudget {
    sharing: TimeSharing,
    /// The cost of a chunk that fills the gap.
    budget: f64,
    step: Duration,
    /// The time that answers still have to themselves.
    owed: Duration,
}

impl ChunkBudget {
    pub fn new(sharing: TimeSharing) -> Self {
        Self {
            sharing,
            budget: FIRST_BUDGET,
            step: Duration::ZERO,
            owed: Duration::ZERO,
        }
    }

    /// The rows that a chunk may still take at `position`, if it has `rows` of this `cost`.
    pub fn rows_left(&self, load: Load, position: usize, rows: usize, cost: f64) -> usize {
        if load.answers == 0 {
            return usize::MAX;
        }
        if !self.owed.is_zero() {
            return 0;
        }
        let crowding = (load.prompts as f64 / load.answers as f64).clamp(1.0, MOST_CROWDING);
        let affordable = ((self.budget * crowding - cost) / row_cost(position)) as usize;
        let tiled = Some((rows + affordable) / WHOLE_TILES * WHOLE_TILES).filter(|&it| it > 0);
        let affordable = tiled.map_or(affordable, |it| it.saturating_sub(rows));
        affordable.max(self.sharing.least_rows.saturating_sub(rows))
    }

    pub fn record_chunk(&mut self, cost: f64, time: Duration, has_held_up_answers: bool) {
        let gap = GAP.max(self.step * GAP_STEPS);
        // A small chunk's time is mostly that of reading the weights, and says little of a large one's.
        if time > gap || 2.0 * cost >= self.budget {
            self.budget = cost * gap.div_duration_f64(time).min(2.0);
        }
        self.owed = match has_held_up_answers {
            true => time.mul_f64(self.sharing.answer_time),
            false => Duration::ZERO,
        };
    }

    pub fn record_step(&mut self, time: Duration) {
        self.step = time;
        self.owed = self.owed.saturating_sub(time);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const EVEN: Load = Load {
        prompts: 1,
        answers: 1,
    };

    fn milliseconds(count: f64) -> Duration {
        Duration::from_secs_f64(count / 1e3)
    }

    #[test]
    fn chunks_come_to_fill_the_gap_and_shrink_with_depth() {
        let mut budget = ChunkBudget::new(TimeSharing::ON_A_GPU);
        for _ in 0..10 {
            let rows = budget.rows_left(EVEN, 0, 0, 0.0) as f64;
            budget.record_chunk(rows, milliseconds(10.0 + 0.02 * rows), true);
            budget.record_step(milliseconds(2.0));
        }
        budget.record_chunk(10.0, milliseconds(5.0), true);
        assert_eq!(budget.rows_left(EVEN, 0, 0, 0.0), 1536);
        assert_eq!(budget.rows_left(EVEN, 24576, 0, 0.0), 512);
        assert_eq!(budget.rows_left(EVEN, 0, 1000, 1000.0), 536);
        assert_eq!(budget.rows_left(EVEN, 1 << 20, 0, 0.0), 256);
        let rows = |prompts, answers| budget.rows_left(Load { prompts, answers }, 0, 0, 0.0);
        assert_eq!([rows(1, 9), rows(3, 2), rows(9, 1)], [1536, 2560, 3584]);
    }

    #[test]
    fn on_the_cpu_answers_get_half_a_chunks_time_after_it() {
        let mut budget = ChunkBudget::new(TimeSharing::ON_THE_CPU);
        budget.record_chunk(64.0, milliseconds(1000.0), true);
        let mut steps = 0;
        while budget.rows_left(EVEN, 0, 0, 0.0) == 0 {
            budget.record_step(milliseconds(30.0));
            steps += 1;
        }
        assert_eq!((steps, budget.rows_left(EVEN, 0, 0, 0.0)), (17, PAGE));
    }
}
