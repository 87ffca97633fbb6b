//! Carries the updates of a request's choices to its response.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use tokio::sync::mpsc::{self, UnboundedReceiver, UnboundedSender};

use super::log::Entry;
use super::refusal::{Refusal, Result};
use super::request::Update;
use super::service::{Prepared, Service};

/// The pieces of text and the log-probabilities that may wait in memory for one client. The engine
/// never waits for a client, since that would keep its place from the others.
const MOST_KEPT: usize = 500_000;

/// An update, and the index of its choice.
pub type Indexed = (usize, Update);

/// Dropping it cancels the request's jobs.
pub struct Updates {
    pub receiver: UnboundedReceiver<Result<Indexed>>,
    kept: Arc<AtomicUsize>,
}

impl Updates {
    /// Says that `update` takes no more memory.
    pub fn release(&self, update: &Update) {
        self.kept.fetch_sub(weight(update), Ordering::Relaxed);
    }
}

fn weight(update: &Update) -> usize {
    match update {
        Update::Logprobs(logprobs) | Update::PromptLogprobs(logprobs) => {
            1 + logprobs.likeliest.len()
        }
        _ => 1,
    }
}

/// What a request's choices share.
pub struct Answer {
    pub service: Arc<Service>,
    pub request: Prepared,
    pub entry: Arc<Entry>,
    sender: UnboundedSender<Result<Indexed>>,
    kept: Arc<AtomicUsize>,
}

impl Answer {
    pub fn new(service: Arc<Service>, request: Prepared, entry: Arc<Entry>) -> (Self, Updates) {
        let ((sender, receiver), kept) = (mpsc::unbounded_channel(), Arc::default());
        let answer = Self {
            service,
            request,
            entry,
            sender,
            kept: Arc::clone(&kept),
        };
        (answer, Updates { receiver, kept })
    }

    pub fn send(&self, choice: usize, update: Update) -> Result<()> {
        if self.kept.fetch_add(weight(&update), Ordering::Relaxed) > MOST_KEPT {
            return Err(Refusal::invalid(format!(
                "the answer is over the limit of {MOST_KEPT} tokens and log-probabilities that are \
                 kept for a client; use `stream`, and read the events as they come"
            )));
        }
        self.sender.send(Ok((choice, update))).ok();
        Ok(())
    }

    pub fn fail(&self, refusal: Refusal) {
        self.entry.fail(&refusal.cause());
        self.sender.send(Err(refusal)).ok();
    }

    /// Ends once the client has dropped its [`Updates`].
    pub async fn client_left(&self) {
        self.sender.closed().await;
    }
}
