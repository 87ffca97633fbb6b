//! Follows one choice of an answer: turns its tokens into updates.

use std::time::Instant;

use tokio::sync::MutexGuard;
use tokio::sync::mpsc::{self, UnboundedReceiver};
use tokio::task::spawn_blocking;

use super::answer::Answer;
use super::refusal::{Refusal, Result};
use super::request::{Controls, Ending, ScoredToken, TokenLogprobs, Update, Usage};
use super::service::{Service, Tokenized};
use super::worker::Command;
use crate::engine::{Event, Finish, Job, JobId, Rules};
use crate::error::Error;
use crate::sampling::{Adjuster, RowLogprobs, Sampling};
use crate::text::{Piece, ReplyParser, StopStrings, TextStream, masks_after};

/// A job in the engine. Dropping it cancels the job.
struct Submitted<'a> {
    service: &'a Service,
    id: JobId,
    events: UnboundedReceiver<Event>,
}

impl Submitted<'_> {
    fn command(&self, command: Command) {
        self.service.commands.send(command).ok();
    }
}

impl Drop for Submitted<'_> {
    fn drop(&mut self) {
        self.command(Command::Cancel(self.id));
    }
}

pub struct Choice<'a> {
    answer: &'a Answer,
    controls: &'a Controls,
    index: usize,
    prompt: &'a Tokenized,
    sampling: Sampling,
    stream: TextStream<'a>,
    parser: ReplyParser,
    stops: StopStrings,
    /// The reply so far, without a stop token.
    tokens: Vec<u32>,
    /// The tokens of the prompt whose logprobs have been sent.
    scored: usize,
    has_called: bool,
    usage: Usage,
    last_token: Option<Instant>,
}

impl<'a> Choice<'a> {
    pub fn new(answer: &'a Answer, index: usize) -> Self {
        let (request, tokenizer) = (&answer.request, &answer.service.model.text.tokenizer);
        let controls = &request.controls;
        let prompt = &request.prompts[index / controls.samples];
        let mut sampling = request.sampling.draw;
        sampling.seed = sampling
            .seed
            .wrapping_add((index % controls.samples) as u64);
        Self {
            answer,
            controls,
            index,
            prompt,
            sampling,
            stream: match request.reply.is_message {
                true => TextStream::message(tokenizer),
                false => TextStream::continuation(tokenizer),
            },
            parser: request.reply.parser.clone(),
            stops: StopStrings::new(controls.stops.clone()),
            tokens: Vec::new(),
            scored: 0,
            has_called: false,
            usage: Usage::default(),
            last_token: None,
        }
    }

    /// Holds `turn` until the prompt has been read.
    pub async fn follow(mut self, turn: MutexGuard<'_, ()>) -> Result<()> {
        let (mut job, mut turn, mut logprobs) = (self.submit(), Some(turn), None);
        let ending = loop {
            let stopped = || Refusal::internal("the engine has stopped; the server's log says why");
            let event = job.events.recv().await.ok_or_else(stopped)?;
            if !matches!(event, Event::Started { .. } | Event::PromptLogits(_)) {
                drop(turn.take());
            }
            match event {
                Event::Started { cached } if turn.is_some() => self.start(cached)?,
                Event::Started { .. } => {}
                Event::Failed(cause) => return Err(Refusal::internal(cause)),
                Event::Stuck(cause) => {
                    let message = format!("the schema or grammar cannot be followed: {cause}");
                    return Err(Error::Usage(message).into());
                }
                Event::PromptLogits(logits) => {
                    self.score(logits).await?;
                    job.command(Command::Proceed(job.id));
                }
                _ if self.controls.limit == Some(0) => break Ending::Cut,
                Event::Logprobs(next) => logprobs = Some(next),
                Event::Token(token) => {
                    if let Some(ending) = self.take(token, logprobs.take())? {
                        break ending;
                    }
                    // The engine has gone on meanwhile, so a new job takes over from here.
                    if self.must_end_reasoning() {
                        drop(job);
                        self.end_reasoning()?;
                        job = self.submit();
                    }
                }
                Event::Finished(Finish::StopToken) => {
                    break self.stop(logprobs, Ending::Finished)?;
                }
                Event::Finished(Finish::Limit) => break self.finish(Ending::Cut)?,
                Event::Finished(Finish::ContextFull) => break self.finish(Ending::ContextFull)?,
            }
        };
        self.send(Update::End(ending, self.usage))
    }

    fn submit(&self) -> Submitted<'a> {
        let ((sender, events), id) = (mpsc::unbounded_channel(), JobId::unique());
        let service = &*self.answer.service;
        let submitted = Submitted {
            service,
            id,
            events,
        };
        let adjustments = &self.controls.adjustments;
        submitted.command(Command::Submit(Job {
            id,
            prompt: [&self.prompt.tokens[..], &self.tokens].concat(),
            sampling: self.sampling,
            adjuster: Adjuster::new(adjustments, &self.prompt.tokens, &self.tokens),
            rules: self.rules(),
            alternatives: self.controls.alternatives,
            limit: (self.controls.limit).map(|limit| (limit - self.tokens.len()).max(1)),
            scores_prompt: self.controls.prompt_alternatives.is_some() && self.tokens.is_empty(),
            ignores_stop_tokens: self.controls.ignore_eos,
            tell: Box::new(move |event| drop(sender.send(event))),
        }));
        submitted
    }

    /// The request's grammar, from the end of the reply so far. It is copied on the thread that follows it.
    fn rules(&self) -> Option<Rules> {
        let (start, mut own) = (self.answer.request.matcher.clone()?, None);
        let mut said = self.tokens.clone();
        Some(Box::new(move |tokens, drafts| {
            said.extend(tokens);
            let matcher = own.get_or_insert_with(|| start.deep_clone());
            masks_after(matcher, &std::mem::take(&mut said), drafts)
        }))
    }

    fn send(&self, update: Update) -> Result<()> {
        self.answer.send(self.index, update)
    }

    fn start(&mut self, cached: usize) -> Result<()> {
        if self.index.is_multiple_of(self.controls.samples) {
            (self.usage.prompt, self.usage.cached) = (self.prompt.tokens.len(), cached);
        }
        if self.index == 0 {
            self.answer.entry.leave_queue();
        }
        self.answer.entry.start(self.usage);
        self.send(Update::Start(self.usage))?;
        self.send_content(self.prompt.echo.clone().unwrap_or_default())?;
        if self.controls.prompt_alternatives.is_some() {
            let tokenizer = &self.answer.service.model.text.tokenizer;
            let first = self.prompt.tokens[0];
            // A BOS token that the text did not name is no part of it.
            let mut shown = tokenizer.spelling_of(first);
            if !(self.prompt.echo.iter()).all(|text| text.as_bytes().starts_with(&shown)) {
                shown = tokenizer.bytes(first);
            }
            self.scored = 1;
            self.send(Update::PromptStart(shown))?;
        }
        Ok(())
    }

    /// A sort over the vocabulary takes milliseconds, which the other answers must not wait.
    async fn score(&mut self, logits: Vec<f32>) -> Result<()> {
        let vocabulary = self.answer.service.vocabulary;
        let tokens = self.prompt.tokens[self.scored..][..logits.len() / vocabulary].to_vec();
        self.scored += tokens.len();
        let count = self.controls.prompt_alternatives.unwrap_or(0);
        let task = spawn_blocking(move || {
            let rows = logits.chunks(vocabulary).zip(tokens);
            Vec::from_iter(rows.map(|(row, token)| RowLogprobs::of(row, token, count)))
        });
        let all = task.await.map_err(Refusal::internal)?;
        (all.into_iter())
            .try_for_each(|logprobs| self.send(Update::PromptLogprobs(self.spelt(logprobs))))
    }

    fn spelt(&self, logprobs: RowLogprobs) -> TokenLogprobs {
        let tokenizer = &self.answer.service.model.text.tokenizer;
        let candidate = |(token, logprob)| ScoredToken {
            token,
            bytes: tokenizer.spelling_of(token),
            logprob,
        };
        TokenLogprobs {
            chosen: candidate(logprobs.chosen),
            rank: logprobs.rank,
            likeliest: logprobs.likeliest.into_iter().map(candidate).collect(),
        }
    }

    fn count_token(&mut self) {
        self.usage.generated += 1;
        self.answer.entry.count_token(&mut self.last_token);
    }

    /// Gives the ending, if `token` ends the choice.
    fn take(&mut self, token: u32, logprobs: Option<RowLogprobs>) -> Result<Option<Ending>> {
        let mut stop_tokens = self.answer.request.stop_tokens.iter();
        if let Some((_, named_by)) = stop_tokens.find(|it| it.0 == token) {
            let ending = named_by
                .clone()
                .map_or(Ending::Finished, Ending::StopString);
            return self.stop(logprobs, ending).map(Some);
        }
        self.send_logprobs(logprobs)?;
        self.append(token)
    }

    fn send_logprobs(&self, logprobs: Option<RowLogprobs>) -> Result<()> {
        match logprobs {
            Some(logprobs) => self.send(Update::Logprobs(self.spelt(logprobs))),
            None => Ok(()),
        }
    }

    fn append(&mut self, token: u32) -> Result<Option<Ending>> {
        self.count_token();
        self.tokens.push(token);
        let pieces = self.parser.push(&self.stream.push(token));
        self.pass(pieces)
    }

    /// Only if there is room for the end of the reasoning and a token after it.
    fn must_end_reasoning(&self) -> bool {
        let (service, length) = (&self.answer.service, self.tokens.len());
        let closed = length + self.answer.request.reply.end_of_reasoning.len();
        (self.controls.reasoning_budget).is_some_and(|budget| length >= budget)
            && self.parser.is_reasoning()
            && !self.stream.is_inside_character()
            && self.controls.limit.is_none_or(|limit| closed < limit)
            && self.prompt.tokens.len() + closed < service.context
    }

    fn end_reasoning(&mut self) -> Result<()> {
        for &token in &self.answer.request.reply.end_of_reasoning {
            self.append(token)?;
        }
        Ok(())
    }

    /// Ends at a stop token. Those who score a text drop the logprobs of the one token that they asked for
    /// after it, so an echo has those of a stop token too.
    fn stop(&mut self, logprobs: Option<RowLogprobs>, ending: Ending) -> Result<Ending> {
        self.count_token();
        self.send_logprobs(logprobs.filter(|_| self.controls.echo))?;
        self.finish(ending)
    }

    fn finish(&mut self, ending: Ending) -> Result<Ending> {
        let (rest, is_cut) = (
            self.stream.finish(),
            matches!(ending, Ending::Cut | Ending::ContextFull),
        );
        let pieces = match is_cut {
            true => self.parser.cut(&rest),
            false => self.parser.finish(&rest),
        };
        if let Some(earlier) = self.pass(pieces)? {
            return Ok(earlier);
        }
        self.flush()?;
        Ok(if self.has_called && !is_cut {
            Ending::Called
        } else {
            ending
        })
    }

    /// Gives the ending, if one of the pieces ends the choice.
    fn pass(&mut self, pieces: Vec<Piece>) -> Result<Option<Ending>> {
        for piece in pieces {
            match piece {
                Piece::Reasoning(_) => {
                    self.usage.reasoning = self.usage.generated;
                    self.send(Update::Piece(piece))?;
                }
                Piece::Content(text)
                    if self.tokens.len() < self.controls.adjustments.min_tokens =>
                {
                    self.send_content(text)?;
                }
                Piece::Content(text) => {
                    let (text, stop) = self.stops.push(&text);
                    self.send_content(text)?;
                    if let Some(stop) = stop {
                        return Ok(Some(Ending::StopString(stop)));
                    }
                }
                Piece::Call(_) => {
                    self.flush()?;
                    self.send(Update::Piece(piece))?;
                    self.has_called = true;
                    if !self.answer.request.reply.several_calls {
                        return Ok(Some(Ending::Called));
                    }
                }
            }
        }
        Ok(None)
    }

    fn flush(&mut self) -> Result<()> {
        let held = self.stops.flush();
        self.send_content(held)
    }

    fn send_content(&self, text: String) -> Result<()> {
        match text.is_empty() {
            true => Ok(()),
            false => self.send(Update::Piece(Piece::Content(text))),
        }
    }
}
