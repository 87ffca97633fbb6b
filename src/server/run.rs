//! Runs a request's choices, in a task of their own.

use std::panic::AssertUnwindSafe;

use futures_util::FutureExt;
use futures_util::future::try_join_all;
use tokio::sync::Mutex;

use super::answer::Answer;
use super::choice::Choice;
use super::refusal::{Cause, Refusal, Result};

/// `permits` are held until the last choice has ended.
pub fn start(answer: Answer, permits: impl Send + 'static) {
    tokio::spawn(async move {
        // Even a panic must tell the client, and free the jobs' places.
        let running = AssertUnwindSafe(run_choices(&answer).boxed()).catch_unwind();
        let broken = |_| {
            Err(Refusal::internal(
                "the answer broke off; the server's log says why",
            ))
        };
        tokio::select! {
            () = answer.client_left() => answer.entry.fail(&Cause::client_left()),
            outcome = running => if let Err(refusal) = outcome.unwrap_or_else(broken) {
                answer.fail(refusal);
            }
        }
        drop(permits);
    });
}

/// A choice joins the queue once the one before it has read its prompt. So it finds that in the
/// cache, and another request never waits behind more than one of them.
async fn run_choices(answer: &Answer) -> Result<()> {
    let queue = Mutex::new(());
    let count = answer.request.prompts.len() * answer.request.controls.samples;
    let choices = (0..count).map(async |index| {
        let turn = queue.lock().await;
        Choice::new(answer, index).follow(turn).await
    });
    try_join_all(choices).await.map(drop)
}
