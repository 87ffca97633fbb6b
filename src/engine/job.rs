//! What a scheduler is asked to do, and what it tells of it.

use std::sync::atomic::{AtomicU64, Ordering};

use super::{DraftStatistics, Finish, Rules};
use crate::sampling::{Adjuster, LogprobsQuery, NO_TOKEN, RowLogprobs, Sampling};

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
    /// Not empty, and passed by [`Engine::check`](super::Engine::check).
    pub prompt: Vec<u32>,
    pub sampling: Sampling,
    /// Its penalties and biases, as they stand after `prompt`.
    pub adjuster: Option<Adjuster>,
    /// The grammar that the reply must follow.
    pub rules: Option<Rules>,
    /// How many of the likeliest tokens to tell in [`Event::Logprobs`], if those are wanted.
    pub alternatives: Option<usize>,
    /// The most tokens to generate; at least 1.
    pub limit: Option<usize>,
    /// Whether to tell [`Event::PromptLogits`]. Such a job has no part in the prefix cache.
    pub scores_prompt: bool,
    /// Whether a stop token is just another token.
    pub ignores_stop_tokens: bool,
    /// Called between steps, so it must be quick.
    pub tell: Box<dyn FnMut(Event) + Send>,
}

impl Job {
    /// Those of the model's `stop_tokens` that end this job.
    pub(super) fn stops<'a>(&self, stop_tokens: &'a [u32]) -> &'a [u32] {
        if self.ignores_stop_tokens {
            &[]
        } else {
            stop_tokens
        }
    }

    /// What it asks about `tokens`, which were drawn from the logits of `first_row` and the next.
    pub(super) fn queries(&self, first_row: usize, tokens: &[u32]) -> Vec<LogprobsQuery> {
        let Some(alternatives) = self.alternatives.filter(|_| !tokens.contains(&NO_TOKEN)) else {
            return Vec::new();
        };
        let query = |(row, &chosen)| LogprobsQuery {
            row,
            chosen,
            alternatives,
        };
        (first_row..).zip(tokens).map(query).collect()
    }
}

#[derive(Debug, PartialEq)]
pub enum Event {
    /// This many tokens of the prompt were in the cache.
    Started {
        cached: usize,
    },
    /// The next rows of those that predict the prompt's tokens. The job sits out until
    /// [`Scheduler::proceed`](super::Scheduler::proceed), so that they do not pile up.
    PromptLogits(Vec<f32>),
    /// Of the token that comes next, or of the stop token that finishes the job.
    Logprobs(RowLogprobs),
    /// Never a stop token, unless the job ignores them.
    Token(u32),
    Finished(Finish),
    /// The last event, with the reason why the job's rules cannot be followed.
    Stuck(String),
    /// The last event, with the error's message.
    Failed(String),
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Statistics {
    pub running: usize,
    /// Started, and copied to the host until the pool has room again.
    pub swapped: usize,
    pub waiting: usize,
    pub free_pages: usize,
    /// In the prefix cache, whether or not a job uses them too.
    pub cached_pages: usize,
    /// The rest.
    pub active_pages: usize,
    /// Held by a job, cached or not, and so not to be had for another.
    pub used_pages: usize,
    pub captures: usize,
    pub prompt_tokens: usize,
    pub cached_tokens: usize,
    pub generated_tokens: usize,
    pub decode_steps: usize,
    pub swaps: usize,
    pub drafts: DraftStatistics,
}
