//! Continuous batching. A step reads one chunk of the prompts, and then decodes every job that has a
//! token, in one batch.

mod budget;
mod pool;
mod pooling;
mod prompts;

use std::collections::VecDeque;
use std::time::Instant;

use super::prefixes::Prefixes;
use super::speculate::Drawn;
use super::{Engine, Event, Finish, Guide, Job, JobId, Sequence, Statistics, Swapped, Turn};
use crate::error::Result;
use crate::sampling::{Draw, NO_TOKEN, RowLogprobs, not_finite};
use budget::ChunkBudget;
pub use pooling::PoolingJob;

#[derive(PartialEq)]
enum Status {
    Prefill,
    /// Between two parts of a prompt that is being scored.
    Paused,
    /// With the last token drawn, which the sequence does not hold yet.
    Decode(u32),
    /// With the logits of its next token, whose mask was late or whose prompt was scored.
    Held(Vec<f32>),
    Finished,
}

struct Running {
    job: Job,
    sequence: Sequence,
    guide: Option<Guide>,
    status: Status,
    marks: Vec<usize>,
    /// The tokens that it may still generate.
    allowance: usize,
    swapped: Option<Swapped>,
}

impl Running {
    fn is_at(&self, status: &Status) -> bool {
        self.swapped.is_none() && self.status == *status
    }

    /// What it gives the next decode step, if it takes part.
    fn next_token(&self) -> Option<u32> {
        match (&self.status, &self.swapped) {
            (&Status::Decode(token), None) => Some(token),
            _ => None,
        }
    }
}

/// The draw of a job's next token without drafts, in a run of so many sequences.
fn next_draw<'a>(job: &'a Job, guide: &'a mut Option<Guide>, sequences: usize) -> Draw<'a> {
    if let Some(guide) = guide {
        guide.start_waiting(sequences);
    }
    Draw {
        masks: guide.as_ref().map(|it| it as _),
        ..Draw::first(job.sampling, job.adjuster.as_ref())
    }
}

pub struct Scheduler {
    engine: Engine,
    stop_tokens: Vec<u32>,
    prefixes: Prefixes,
    waiting: VecDeque<Job>,
    pooling: VecDeque<PoolingJob>,
    /// Oldest first.
    running: Vec<Running>,
    /// No job can start or come back until another has left.
    is_full: bool,
    chunk_budget: ChunkBudget,
    chunks: usize,
    totals: Statistics,
}

impl Scheduler {
    pub fn new(engine: Engine, stop_tokens: Vec<u32>) -> Self {
        Self {
            chunk_budget: ChunkBudget::new(engine.backend.sharing()),
            engine,
            stop_tokens,
            prefixes: Prefixes::default(),
            waiting: VecDeque::new(),
            pooling: VecDeque::new(),
            running: Vec::new(),
            is_full: false,
            chunks: 0,
            totals: Statistics::default(),
        }
    }

    pub fn engine(&self) -> &Engine {
        &self.engine
    }

    #[cfg(test)]
    pub fn is_ahead(&self) -> bool {
        self.engine.is_ahead()
    }

    /// Drops the jobs and the prefix cache.
    #[cfg(test)]
    pub fn into_engine(self) -> Engine {
        self.engine
    }

    /// The most jobs that run at once.
    pub fn parallel(&self) -> usize {
        self.engine.room.sequences
    }

    pub fn statistics(&self) -> Statistics {
        let (free_pages, cached_pages) = (self.engine.free_pages(), self.prefixes.pages());
        let swapped = self.running.iter().flat_map(|it| &it.swapped).count();
        let mut used = vec![0u64; self.engine.room.pages.div_ceil(64)];
        for page in self.running.iter().flat_map(|it| it.sequence.pages.pages()) {
            used[*page as usize / 64] |= 1 << (page % 64);
        }
        Statistics {
            running: self.running.len() - swapped,
            swapped,
            waiting: self.waiting.len() + self.pooling.len(),
            free_pages,
            cached_pages,
            active_pages: self.engine.room.pages - free_pages - cached_pages,
            used_pages: used.iter().map(|it| it.count_ones() as usize).sum(),
            captures: self.prefixes.captures(),
            ..self.totals
        }
    }

    pub fn submit(&mut self, job: Job) {
        self.waiting.push_back(job);
    }

    /// Does nothing if the job has ended.
    pub fn cancel(&mut self, id: JobId) {
        self.waiting.retain(|job| job.id != id);
        self.pooling.retain(|job| job.id != id);
        self.running.retain(|running| running.job.id != id);
        self.is_full = false;
    }

    /// Lets a job go on after [`Event::PromptLogits`].
    pub fn proceed(&mut self, id: JobId) {
        let is_paused = |it: &&mut Running| it.job.id == id && it.status == Status::Paused;
        if let Some(running) = self.running.iter_mut().find(is_paused) {
            running.status = Status::Prefill;
        }
    }

    /// Tells whether there was anything to do. An error fails every job, and the scheduler is of no more use.
    pub fn step(&mut self) -> Result<bool> {
        self.try_step().inspect_err(|error| {
            let running = self.running.iter_mut().map(|it| &mut it.job);
            for job in running.chain(&mut self.waiting) {
                (job.tell)(Event::Failed(error.to_string()));
            }
        })
    }

    fn try_step(&mut self) -> Result<bool> {
        let mut has_worked = self.engine.is_ahead();
        if !has_worked {
            has_worked = self.pool_inputs()?;
            // An input that lacks room gets what the running jobs leave.
            if has_worked || self.pooling.is_empty() {
                self.admit()?;
            }
            has_worked |= self.read_prompts()?;
            self.drop_finished();
        }
        has_worked |= self.decode()?;
        has_worked |= self.draw_held(has_worked)?;
        self.drop_finished();
        Ok(has_worked)
    }

    fn drop_finished(&mut self) {
        let count = self.running.len();
        self.running.retain(|it| it.status != Status::Finished);
        self.is_full &= self.running.len() == count;
    }

    fn decode(&mut self) -> Result<bool> {
        self.clear_room_for_step()?;
        let goes_on = self.will_only_decode();
        let (mut indices, mut turns) = (Vec::new(), Vec::new());
        for (index, running) in self.running.iter_mut().enumerate() {
            let Some(token) = running.next_token() else {
                continue;
            };
            indices.push(index);
            turns.push(Turn {
                sequence: &mut running.sequence,
                token,
                sampling: running.job.sampling,
                adjuster: running.job.adjuster.as_ref(),
                guide: running.guide.as_mut(),
                most: running.allowance,
                stop_tokens: running.job.stops(&self.stop_tokens),
            });
        }
        let start = Instant::now();
        let results = self.engine.step_before(&mut turns, goes_on)?;
        if results.is_empty() {
            return Ok(false);
        }
        self.chunk_budget.record_step(start.elapsed());
        self.totals.decode_steps += 1;
        self.take(indices.into_iter().zip(results).collect())?;
        Ok(true)
    }

    /// Whether the step after this one can be queued with it: no job will join, and none may need logits.
    fn will_only_decode(&mut self) -> bool {
        let is_plain = |it: &Running| match it.swapped {
            Some(_) => self.is_full,
            None => {
                it.next_token().is_some() && it.guide.is_none() && it.job.alternatives.is_none()
            }
        };
        (self.waiting.is_empty() || self.is_full || self.running.len() == self.parallel())
            && self.pooling.is_empty()
            && self.running.iter().all(is_plain)
            && self.engine.can_run_ahead()
    }

    /// Draws for the held jobs whose masks have come. Tells whether any job was held.
    fn draw_held(&mut self, others_wait: bool) -> Result<bool> {
        let mut any = false;
        for index in 0..self.running.len() {
            let running = &mut self.running[index];
            let Status::Held(logits) = &running.status else {
                continue;
            };
            let waits = usize::from(!others_wait && !any);
            any = true;
            if let Some(guide) = &mut running.guide {
                guide.start_waiting(waits);
                match guide.answer() {
                    Some(Ok(_)) => {}
                    Some(Err(cause)) => {
                        running.status = Status::Finished;
                        (running.job.tell)(Event::Stuck(cause.clone()));
                        continue;
                    }
                    None => continue,
                }
            }
            let draw = next_draw(&running.job, &mut running.guide, 0);
            let drawn = self.engine.draw_from(logits, &running.sequence, draw)?;
            self.take(vec![(index, drawn)])?;
        }
        Ok(any)
    }

    /// Passes on what the engine's last run drew for the jobs with these indices.
    fn take(&mut self, results: Vec<(usize, Drawn)>) -> Result<()> {
        let queries = Vec::from_iter(results.iter().map(|(index, drawn)| {
            (self.running[*index].job).queries(drawn.first_row, &drawn.tokens)
        }));
        let mut logprobs = self.engine.logprobs(&queries.concat())?.into_iter();
        for ((index, drawn), queries) in results.into_iter().zip(queries) {
            self.totals.drafts += drawn.drafts;
            if drawn.tokens.is_empty() {
                let logits = (self.engine.backend).logits_of(drawn.first_row)?;
                self.running[index].status = Status::Held(logits);
            } else {
                let logprobs = logprobs.by_ref().take(queries.len()).collect();
                self.accept(index, &drawn.tokens, logprobs);
            }
        }
        Ok(())
    }

    /// What is cached of the job's prompt may be the cause, and would fail later prompts too.
    fn fail_as_not_finite(&mut self, index: usize) {
        let running = &mut self.running[index];
        self.prefixes.forget(&running.job.prompt);
        running.status = Status::Finished;
        (running.job.tell)(Event::Failed(not_finite().to_string()));
    }

    /// Of `tokens`, only the last can be a stop token. `logprobs` are theirs, or empty.
    fn accept(&mut self, index: usize, tokens: &[u32], logprobs: Vec<RowLogprobs>) {
        if tokens.contains(&NO_TOKEN) {
            return self.fail_as_not_finite(index);
        }
        let running = &mut self.running[index];
        self.totals.generated_tokens += tokens.len();
        running.allowance -= tokens.len();
        let mut finish = match running.allowance {
            0 => Some(Finish::Limit),
            _ => (running.sequence.tokens.len() == self.engine.context())
                .then_some(Finish::ContextFull),
        };
        let mut logprobs = logprobs.into_iter();
        for &token in tokens {
            running.status = Status::Decode(token);
            if let Some(adjuster) = &mut running.job.adjuster {
                adjuster.accept(token);
            }
            if let Some(guide) = &mut running.guide {
                guide.accept(token);
            }
            if let Some(logprobs) = logprobs.next() {
                (running.job.tell)(Event::Logprobs(logprobs));
            }
            match running.job.stops(&self.stop_tokens).contains(&token) {
                true => finish = Some(Finish::StopToken),
                false => (running.job.tell)(Event::Token(token)),
            }
        }
        if let Some(finish) = finish {
            running.status = Status::Finished;
            (running.job.tell)(Event::Finished(finish));
        } else if let (0, Some(&token)) = (running.sequence.growth_left(), tokens.last()) {
            self.read_again(index, token);
        }
    }
}
