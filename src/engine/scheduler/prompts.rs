//! Reads prompts, several in a chunk.

use std::time::Instant;

use super::budget::{Load, row_cost};
use super::{Running, Scheduler, Status};
use crate::backend::{Output, PAGE, Phase};
use crate::engine::speculate::Drawn;
use crate::engine::{DraftStatistics, Event};
use crate::error::{Error, Result};

/// A job's part of a chunk.
#[derive(Clone, Copy)]
struct Part {
    index: usize,
    end: usize,
    ends_prompt: bool,
}

impl Scheduler {
    /// Reads one chunk, and tells whether there was one.
    pub(super) fn read_prompts(&mut self) -> Result<bool> {
        let is_reading = |&index: &usize| self.running[index].is_at(&Status::Prefill);
        let mut order = Vec::from_iter((0..self.running.len()).filter(is_reading));
        // By turns, so that short prompts and long ones cannot starve each other.
        if self.chunks.is_multiple_of(2) {
            let left = |it: &Running| it.job.prompt.len() - it.sequence.tokens.len();
            order.sort_by_key(|&index| left(&self.running[index]));
        }
        let load = Load {
            prompts: order.len(),
            answers: self.running.iter().filter_map(Running::next_token).count(),
        };
        let (parts, cost) = self.plan_chunk(&order, load);
        let Some(first) = parts.first() else {
            return Ok(false);
        };
        let start = Instant::now();
        match self.running[first.index].job.scores_prompt {
            true => self.score(*first)?,
            false => self.read(parts)?,
        }
        self.chunks += 1;
        self.chunk_budget
            .record_chunk(cost, start.elapsed(), load.answers > 0);
        Ok(true)
    }

    /// The parts, and their cost. Each ends a page or its prompt. A scored prompt is read alone.
    fn plan_chunk(&self, order: &[usize], load: Load) -> (Vec<Part>, f64) {
        let most = self.engine.backend.prompt_rows();
        let (mut parts, mut rows, mut cost) = (Vec::new(), 0, 0.0);
        for &index in order {
            let Running {
                job,
                sequence,
                marks,
                ..
            } = &self.running[index];
            if job.scores_prompt && rows > 0 {
                continue;
            }
            let start = sequence.tokens.len();
            // A page's logits take as much memory as a job may hold.
            let left = if job.scores_prompt { PAGE } else { most - rows };
            let left = left.min(self.chunk_budget.rows_left(load, start, rows, cost));
            let mark = marks.iter().copied().find(|&mark| mark > start);
            let goal = mark.unwrap_or(job.prompt.len());
            let end = match goal - start <= left {
                true => goal,
                false => start + left / PAGE * PAGE,
            };
            if end == start {
                continue;
            }
            parts.push(Part {
                index,
                end,
                ends_prompt: end == job.prompt.len(),
            });
            rows += end - start;
            cost += (end - start) as f64 * row_cost(start);
            if job.scores_prompt {
                break;
            }
        }
        (parts, cost)
    }

    fn read(&mut self, mut parts: Vec<Part>) -> Result<()> {
        parts.sort_by_key(|part| part.ends_prompt);
        let mut unused = Vec::from_iter(self.running.iter_mut().map(Some));
        let (mut batch, mut draws) = (Vec::new(), Vec::new());
        for part in &parts {
            let running = unused[part.index].take().expect("a job has one part");
            let (start, job) = (running.sequence.tokens.len(), &running.job);
            if part.ends_prompt {
                draws.push(super::next_draw(job, &mut running.guide, parts.len()));
            }
            batch.push((&mut running.sequence, &job.prompt[start..part.end]));
        }
        let output = match draws.is_empty() {
            true => Output::Nothing,
            false => Output::Tokens(&draws),
        };
        let tokens = self.engine.read(&mut batch, output)?;
        for part in &parts {
            let running = &self.running[part.index];
            if running.marks.contains(&part.end) || !self.engine.needs_captures() {
                self.prefixes.keep(&mut self.engine, &running.sequence)?;
            }
        }
        let ended = parts.iter().filter(|part| part.ends_prompt).zip(tokens);
        let results = ended.enumerate().map(|(first_row, (part, token))| {
            let mut guide = self.running[part.index].guide.iter();
            let drawn = Drawn {
                tokens: Vec::from_iter(guide.all(|it| it.has_masked()).then_some(token)),
                first_row,
                drafts: DraftStatistics::default(),
            };
            (part.index, drawn)
        });
        self.take(results.collect())
    }

    fn score(&mut self, part: Part) -> Result<()> {
        let Running {
            job,
            sequence,
            status,
            ..
        } = &mut self.running[part.index];
        let tokens = &job.prompt[sequence.tokens.len()..part.end];
        let mut logits = match self.engine.score(sequence, tokens, Phase::Prefill) {
            // With its files unchanged, all that a model can do wrong is give logits that are not finite.
            Err(Error::Model(_)) if self.engine.files.check().is_ok() => {
                self.fail_as_not_finite(part.index);
                return Ok(());
            }
            scored => scored?,
        };
        *status = match part.ends_prompt {
            true => Status::Held(logits.split_off(logits.len() - self.engine.vocabulary)),
            false => Status::Paused,
        };
        (job.tell)(Event::PromptLogits(logits));
        Ok(())
    }
}
