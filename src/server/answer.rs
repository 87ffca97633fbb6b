//! Follows one job: picks its tokens if the host must, and turns them into updates.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use futures_util::FutureExt;
use tokio::sync::OwnedSemaphorePermit;
use tokio::sync::mpsc::{self, UnboundedReceiver, UnboundedSender};

use super::refusal::{Refusal, Result};
use super::request::{Ending, TokenOdds, Update, Usage};
use super::service::{Prepared, Service};
use super::worker::Command;
use crate::engine::{Event, Finish, Job, JobId};
use crate::text::{Odds, Picker, Piece, StopStrings, TextStream};

/// Dropping it cancels the job. The context bounds what can pile up in it, so a client that reads
/// slowly holds up nobody.
pub type Updates = UnboundedReceiver<Result<Update>>;

/// `place` is held until the job ends.
pub fn start(service: Arc<Service>, request: Prepared, place: OwnedSemaphorePermit) -> Updates {
    let (sender, updates) = mpsc::unbounded_channel();
    tokio::spawn(async move {
        let id = JobId::unique();
        // Even a panic must tell the client, and free the job's slot.
        let following = AssertUnwindSafe(follow(&service, id, request, &sender)).catch_unwind();
        let broken = |_| {
            Err(Refusal::internal(
                "the answer broke off; the server's log says why",
            ))
        };
        tokio::select! {
            () = sender.closed() => {}
            last = following => drop(sender.send(last.unwrap_or_else(broken))),
        }
        service.commands.send(Command::Cancel(id)).ok();
        drop(place);
    });
    updates
}

/// Sends every update but the last, which it returns.
async fn follow(
    service: &Service,
    id: JobId,
    request: Prepared,
    updates: &UnboundedSender<Result<Update>>,
) -> Result<Update> {
    let (mut picker, mut reply) = (request.picker, request.reply);
    let mut outlet = Outlet {
        updates,
        stops: request.stops,
        several_calls: reply.several_calls,
        has_called: false,
        usage: Usage {
            prompt: request.prompt.len(),
            ..Usage::default()
        },
    };
    let (sender, mut events) = mpsc::unbounded_channel();
    let job = Job {
        id,
        prompt: request.prompt,
        sampling: picker.is_none().then_some(request.sampling),
        limit: request.limit,
        tell: Box::new(move |event| drop(sender.send(event))),
    };
    service.commands.send(Command::Submit(job)).ok();

    let tokenizer = &service.model.text.tokenizer;
    let mut stream = match reply.is_message {
        true => TextStream::message(tokenizer),
        false => TextStream::continuation(tokenizer),
    };
    let spelt = |(token, logprob)| TokenOdds {
        bytes: tokenizer.bytes(token),
        logprob,
    };
    let mut odds = None;
    let ending = loop {
        let stopped = || Refusal::internal("the engine has stopped; the server's log says why");
        match events.recv().await.ok_or_else(stopped)? {
            Event::Started { cached } => {
                outlet.usage.cached = cached;
                outlet.send(Update::Start(outlet.usage));
            }
            Event::Logits(logits) => {
                let token;
                (token, odds) = pick(&mut picker, logits).await?;
                service.commands.send(Command::Resume(id, token)).ok();
            }
            Event::Token(token) => {
                outlet.usage.generated += 1;
                if let Some(Odds { chosen, likeliest }) = odds.take() {
                    outlet.send(Update::Odds {
                        chosen: spelt(chosen),
                        likeliest: likeliest.into_iter().map(spelt).collect(),
                    });
                }
                if let Some(ending) = outlet.pass(reply.parser.push(&stream.push(token))) {
                    break ending;
                }
            }
            Event::Finished(finish) => {
                outlet.usage.generated += usize::from(finish == Finish::StopToken);
                let ending = outlet.pass(reply.parser.finish(&stream.finish()));
                break ending.unwrap_or_else(|| outlet.finish(finish));
            }
        }
    };
    Ok(Update::End(ending, outlet.usage))
}

/// A mask or a sort over the vocabulary takes milliseconds, which the other answers must not wait.
async fn pick(picker: &mut Option<Picker>, logits: Vec<f32>) -> Result<(u32, Option<Odds>)> {
    let mut own = picker.take().expect("only a job with a picker gets logits");
    let task = tokio::task::spawn_blocking(move || (own.pick(&logits), own));
    let (picked, own) = task.await.map_err(Refusal::internal)?;
    *picker = Some(own);
    Ok(picked?)
}

struct Outlet<'a> {
    updates: &'a UnboundedSender<Result<Update>>,
    stops: StopStrings,
    several_calls: bool,
    has_called: bool,
    usage: Usage,
}

impl Outlet<'_> {
    fn send(&self, update: Update) {
        self.updates.send(Ok(update)).ok();
    }

    fn send_content(&self, text: String) {
        if !text.is_empty() {
            self.send(Update::Piece(Piece::Content(text)));
        }
    }

    /// Gives the ending, if one of the pieces ends the answer.
    fn pass(&mut self, pieces: Vec<Piece>) -> Option<Ending> {
        pieces.into_iter().find_map(|piece| match piece {
            Piece::Reasoning(_) => {
                self.usage.reasoning = self.usage.generated;
                self.send(Update::Piece(piece));
                None
            }
            Piece::Content(text) => {
                let (text, stop) = self.stops.push(&text);
                self.send_content(text);
                stop.map(Ending::StopString)
            }
            Piece::Call(_) => {
                self.flush();
                self.send(Update::Piece(piece));
                self.has_called = true;
                (!self.several_calls).then_some(Ending::Called)
            }
        })
    }

    fn flush(&mut self) {
        let held = self.stops.flush();
        self.send_content(held);
    }

    fn finish(&mut self, finish: Finish) -> Ending {
        self.flush();
        match finish {
            Finish::StopToken if self.has_called => Ending::Called,
            Finish::StopToken => Ending::Finished,
            Finish::Limit => Ending::Cut,
            Finish::ContextFull => Ending::ContextFull,
        }
    }
}
