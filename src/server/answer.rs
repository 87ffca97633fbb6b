//! Runs a request's choices, and carries their updates to its response.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use futures_util::FutureExt;
use futures_util::future::try_join_all;
use tokio::sync::Mutex;
use tokio::sync::mpsc::{self, UnboundedReceiver, UnboundedSender};

use super::choice::Choice;
use super::log::Entry;
use super::refusal::{Cause, Refusal, Result};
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
        Update::Odds(odds) | Update::PromptOdds(odds) => 1 + odds.likeliest.len(),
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

    /// A choice joins the queue once the one before it has read its prompt. So it finds that in the
    /// cache, and another request never waits behind more than one of them.
    async fn run(&self) -> Result<()> {
        let queue = Mutex::new(());
        let count = self.request.prompts.len() * self.request.controls.samples;
        let choices = (0..count).map(async |index| {
            let turn = queue.lock().await;
            Choice::new(self, index).follow(turn).await
        });
        try_join_all(choices).await.map(drop)
    }
}

/// `permits` are held until the last choice has ended.
pub fn start(
    service: Arc<Service>,
    request: Prepared,
    entry: Arc<Entry>,
    permits: impl Send + 'static,
) -> Updates {
    let ((sender, receiver), kept) = (mpsc::unbounded_channel(), Arc::default());
    let answer = Answer {
        service,
        request,
        entry,
        sender,
        kept: Arc::clone(&kept),
    };
    tokio::spawn(async move {
        // Even a panic must tell the client, and free the jobs' places.
        let running = AssertUnwindSafe(answer.run().boxed()).catch_unwind();
        let broken = |_| {
            Err(Refusal::internal(
                "the answer broke off; the server's log says why",
            ))
        };
        tokio::select! {
            () = answer.sender.closed() => answer.entry.fail(&Cause::client_left()),
            outcome = running => if let Err(refusal) = outcome.unwrap_or_else(broken) {
                answer.entry.fail(&refusal.cause());
                answer.sender.send(Err(refusal)).ok();
            }
        }
        drop(permits);
    });
    Updates { receiver, kept }
}
