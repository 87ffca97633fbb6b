//! Continuous batching. A step reads one chunk of one prompt, and then decodes every job that has a
//! token, in one batch.
//!
//! The pool has a whole context for each of the engine's sequences, and the prefix cache gives way.
//! So a job that has started never lacks a page, and the others wait their turn.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicU64, Ordering};

use super::prefixes::{Prefixes, Start};
use super::{DraftStatistics, Engine, Finish, Sequence, Turn};
use crate::backend::{Output, PAGE, Phase};
use crate::error::{Error, Result};
use crate::report::Silent;
use crate::sampling::{NO_TOKEN, Sampling, are_finite, not_finite};

/// The most rows of a chunk that other jobs wait for.
const SHARED_CHUNK: usize = 8 * PAGE;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct JobId(u64);

impl JobId {
    pub fn unique() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        Self(NEXT.fetch_add(1, Ordering::Relaxed))
    }
}

pub struct Job {
    pub id: JobId,
    /// Not empty, and passed by [`Engine::check`].
    pub prompt: Vec<u32>,
    /// With `None`, the job's owner chooses each token from [`Event::Logits`].
    pub sampling: Option<Sampling>,
    /// The most tokens to generate; at least 1.
    pub limit: Option<usize>,
    /// Whether to tell [`Event::PromptLogits`]. Such a job has no `sampling`, and no part in the prefix cache.
    pub scores_prompt: bool,
    /// Whether a stop token is just another token.
    pub ignores_stop_tokens: bool,
    /// Called between steps, so it must be quick.
    pub tell: Box<dyn FnMut(Event) + Send>,
}

impl Job {
    /// Those of the model's `stop_tokens` that end this job.
    fn stops<'a>(&self, stop_tokens: &'a [u32]) -> &'a [u32] {
        if self.ignores_stop_tokens {
            &[]
        } else {
            stop_tokens
        }
    }
}

#[derive(Debug, PartialEq)]
pub enum Event {
    /// This many tokens of the prompt were in the cache.
    Started {
        cached: usize,
    },
    /// The next rows of those that predict the prompt's tokens. The job sits out until
    /// [`Scheduler::proceed`], so that they do not pile up.
    PromptLogits(Vec<f32>),
    /// The job sits out until [`Scheduler::resume`], while the others go on.
    Logits(Vec<f32>),
    /// Never a stop token, unless the job ignores them.
    Token(u32),
    Finished(Finish),
    /// The last event, with the error's message.
    Failed(String),
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Statistics {
    pub running: usize,
    pub waiting: usize,
    pub free_pages: usize,
    /// In the prefix cache, whether or not a job uses them too.
    pub cached_pages: usize,
    /// The rest.
    pub active_pages: usize,
    pub captures: usize,
    pub prompt_tokens: usize,
    pub cached_tokens: usize,
    pub generated_tokens: usize,
    pub decode_steps: usize,
    pub drafts: DraftStatistics,
}

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Prefill,
    /// Between two parts of a prompt that is being scored.
    Paused,
    /// With the last token drawn, which the sequence does not hold yet.
    Decode(u32),
    AwaitingToken,
    Finished,
}

struct Running {
    job: Job,
    sequence: Sequence,
    stage: Stage,
    marks: Vec<usize>,
    /// The tokens that it may still generate.
    allowance: usize,
}

pub struct Scheduler {
    engine: Engine,
    stop_tokens: Vec<u32>,
    prefixes: Prefixes,
    waiting: VecDeque<Job>,
    /// Prompts are read in this order, and each goes to the back after a chunk.
    running: Vec<Running>,
    totals: Statistics,
}

impl Scheduler {
    pub fn new(engine: Engine, stop_tokens: Vec<u32>) -> Self {
        Self {
            engine,
            stop_tokens,
            prefixes: Prefixes::default(),
            waiting: VecDeque::new(),
            running: Vec::new(),
            totals: Statistics::default(),
        }
    }

    pub fn engine(&self) -> &Engine {
        &self.engine
    }

    /// The most jobs that run at once.
    pub fn parallel(&self) -> usize {
        self.engine.capacity.sequences
    }

    pub fn statistics(&self) -> Statistics {
        let pages = self.engine.capacity.pages(self.engine.context());
        let (free_pages, cached_pages) = (self.engine.no_pages.free_pages(), self.prefixes.pages());
        Statistics {
            running: self.running.len(),
            waiting: self.waiting.len(),
            free_pages,
            cached_pages,
            active_pages: pages - free_pages - cached_pages,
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
        self.running.retain(|running| running.job.id != id);
    }

    /// Gives a job the token that was chosen from its last logits.
    pub fn resume(&mut self, id: JobId, token: u32) {
        if let Some(index) = self.running.iter().position(|it| it.job.id == id) {
            self.accept(index, &[token]);
            self.drop_finished();
        }
    }

    /// Lets a job go on after [`Event::PromptLogits`].
    pub fn proceed(&mut self, id: JobId) {
        let is_paused = |it: &&mut Running| it.job.id == id && it.stage == Stage::Paused;
        if let Some(running) = self.running.iter_mut().find(is_paused) {
            running.stage = Stage::Prefill;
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
        while self.running.len() < self.parallel()
            && let Some(job) = self.waiting.pop_front()
        {
            self.admit(job)?;
        }
        let has_worked = self.prefill()? | self.decode()?;
        self.drop_finished();
        Ok(has_worked)
    }

    fn drop_finished(&mut self) {
        self.running.retain(|it| it.stage != Stage::Finished);
    }

    fn admit(&mut self, mut job: Job) -> Result<()> {
        let Start { sequence, marks } = match job.scores_prompt {
            true => Start {
                sequence: self.engine.sequence(),
                marks: Vec::new(),
            },
            false => (self.prefixes).start(&mut self.engine, &job.prompt, &self.stop_tokens)?,
        };
        let cached = sequence.prefilled;
        self.totals.prompt_tokens += job.prompt.len();
        self.totals.cached_tokens += cached;
        (job.tell)(Event::Started { cached });
        self.running.push(Running {
            allowance: job.limit.unwrap_or(usize::MAX),
            job,
            sequence,
            stage: Stage::Prefill,
            marks,
        });
        Ok(())
    }

    fn prefill(&mut self) -> Result<bool> {
        let Some(next) = self
            .running
            .iter()
            .position(|it| it.stage == Stage::Prefill)
        else {
            return Ok(false);
        };
        self.running[next..].rotate_left(1);
        let index = self.running.len() - 1;
        if self.running[index].job.scores_prompt {
            return self.score(index).map(|()| true);
        }
        let mut chunk = self.engine.backend.max_rows(Phase::Prefill) / PAGE * PAGE;
        if index > 0 {
            chunk = chunk.min(SHARED_CHUNK);
        }
        let running = &mut self.running[index];
        let (prompt, start) = (&running.job.prompt, running.sequence.prefilled);
        let mark = running.marks.iter().copied().find(|&mark| mark > start);
        let end = (start + 1)
            .next_multiple_of(chunk)
            .min(mark.unwrap_or(prompt.len()));
        let sampling = running.job.sampling.as_slice();
        let output = match sampling {
            _ if end < prompt.len() => Output::Nothing,
            [] => Output::Logits,
            _ => Output::Tokens(sampling),
        };

        (self.prefixes).free(&self.engine, (end - start).div_ceil(PAGE));
        let prefill =
            (self.engine).prefill(&mut running.sequence, &prompt[..end], output, &Silent)?;
        if mark == Some(end) || !self.engine.needs_captures() {
            self.prefixes.keep(&mut self.engine, &running.sequence)?;
        }
        match prefill.drawn {
            Some(token) => self.accept(index, &[token]),
            None if end == prompt.len() => self.hand_over_logits(index, 0)?,
            None => {}
        }
        Ok(true)
    }

    /// Reads one page of a prompt, whose logits take as much memory as a job may hold.
    fn score(&mut self, index: usize) -> Result<()> {
        let Running {
            job,
            sequence,
            stage,
            ..
        } = &mut self.running[index];
        let start = sequence.tokens.len();
        let end = job.prompt.len().min(start + PAGE);
        self.prefixes.free(&self.engine, 1);
        let mut logits =
            match (self.engine).score(sequence, &job.prompt[start..end], Phase::Prefill) {
                // With its files unchanged, all that a model can do wrong is give logits that are not finite.
                Err(Error::Model(_)) if self.engine.files.check().is_ok() => {
                    self.fail_as_not_finite(index);
                    return Ok(());
                }
                scored => scored?,
            };
        let after_prompt = (end == job.prompt.len())
            .then(|| logits.split_off(logits.len() - self.engine.vocabulary));
        *stage = Stage::Paused;
        (job.tell)(Event::PromptLogits(logits));
        if let Some(logits) = after_prompt {
            *stage = Stage::AwaitingToken;
            (job.tell)(Event::Logits(logits));
        }
        Ok(())
    }

    fn decode(&mut self) -> Result<bool> {
        let (context, rows) = (self.engine.context(), 1 + self.engine.capacity.drafts());
        let (mut indices, mut turns, mut pages) = (Vec::new(), Vec::new(), 0);
        for (index, running) in self.running.iter_mut().enumerate() {
            let Stage::Decode(token) = running.stage else {
                continue;
            };
            let sequence = &mut running.sequence;
            let longest = context.min(sequence.tokens.len() + rows);
            pages += (longest.div_ceil(PAGE)).saturating_sub(sequence.pages.pages().len());
            indices.push(index);
            turns.push(Turn {
                sequence,
                token,
                sampling: running.job.sampling.unwrap_or(Sampling::GREEDY),
                most: running.job.sampling.map_or(1, |_| running.allowance),
                stop_tokens: running.job.stops(&self.stop_tokens),
            });
        }
        if turns.is_empty() {
            return Ok(false);
        }
        self.prefixes.free(&self.engine, pages);
        let results = self.engine.step(&mut turns)?;
        self.totals.decode_steps += 1;
        for (index, drawn) in indices.into_iter().zip(results) {
            self.totals.drafts += drawn.drafts;
            match self.running[index].job.sampling {
                Some(_) => self.accept(index, &drawn.tokens),
                None => self.hand_over_logits(index, drawn.first_row)?,
            }
        }
        Ok(true)
    }

    fn hand_over_logits(&mut self, index: usize, row: usize) -> Result<()> {
        let logits = (self.engine.backend).logits_of(row, self.engine.vocabulary)?;
        if !are_finite(&logits) {
            self.fail_as_not_finite(index);
            return Ok(());
        }
        let running = &mut self.running[index];
        running.stage = Stage::AwaitingToken;
        (running.job.tell)(Event::Logits(logits));
        Ok(())
    }

    /// What is cached of the job's prompt may be the cause, and would fail later prompts too.
    fn fail_as_not_finite(&mut self, index: usize) {
        let running = &mut self.running[index];
        self.prefixes.forget(&running.job.prompt);
        running.stage = Stage::Finished;
        (running.job.tell)(Event::Failed(not_finite().to_string()));
    }

    /// Of `tokens`, only the last can be a stop token.
    fn accept(&mut self, index: usize, tokens: &[u32]) {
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
        for &token in tokens {
            running.stage = Stage::Decode(token);
            match running.job.stops(&self.stop_tokens).contains(&token) {
                true => finish = Some(Finish::StopToken),
                false => (running.job.tell)(Event::Token(token)),
            }
        }
        if let Some(finish) = finish {
            running.stage = Stage::Finished;
            (running.job.tell)(Event::Finished(finish));
        }
    }
}
