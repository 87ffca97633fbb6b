//! The generation loop for one sequence.

use std::time::{Duration, Instant};

use super::{Capture, DraftStatistics, Engine, Sequence, Turn};
use crate::backend::{Output, PAGE};
use crate::error::{Error, Result};
use crate::report::Report;
use crate::sampling::{Adjuster, Adjustments, Draw, NO_TOKEN, Sampling, not_finite};

/// A template may end a prompt with a few tokens that the next turn's lacks, such as the opening
/// of a thought. A chat's capture stays this far before the end.
const OPENING_TOKENS: usize = 16;

/// One text after another, each of which may start as the last did.
pub struct Conversation {
    pub sequence: Sequence,
    /// Near the end of the last prompt, if the model needs captures and the engine has room.
    capture: Option<Capture>,
}

pub struct Request<'a> {
    pub prompt: &'a [u32],
    pub sampling: Sampling,
    pub repetition_penalty: Option<f32>,
    pub stop_tokens: &'a [u32],
    /// The most tokens to generate; at least 1.
    pub limit: Option<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Finish {
    StopToken,
    Limit,
    ContextFull,
}

#[derive(Debug)]
pub struct Generation {
    pub finish: Finish,
    /// The prompt's tokens that were not in the cache.
    pub prefilled: usize,
    pub prefill_time: Duration,
    /// When the prefill gave the first token.
    pub first_token: Instant,
    /// Each step gave one more token, the stop token included, and so did each accepted draft token.
    pub decode_steps: usize,
    pub drafts: DraftStatistics,
    pub decode_time: Duration,
}

impl Engine {
    pub fn conversation(&self) -> Conversation {
        Conversation {
            sequence: self.sequence(),
            capture: None,
        }
    }

    /// Returns to the last turn's capture if `prompt` can use it, and prefills up to this turn's.
    /// Gives the number of tokens that ran.
    fn move_capture(
        &mut self,
        Conversation { sequence, capture }: &mut Conversation,
        prompt: &[u32],
        report: &dyn Report,
    ) -> Result<usize> {
        self.check(0, prompt)?;
        if let Some(last) = capture.take().filter(|last| last.serves(prompt)) {
            *sequence = self.sequence();
            *sequence = self.restore(&last)?;
        }
        let end = prompt.len().saturating_sub(OPENING_TOKENS) / PAGE * PAGE;
        // The sequence's own slot comes first.
        self.make_room(sequence, 0)?;
        if end == 0 || !(self.needs_captures() && self.can_capture()) {
            return Ok(0);
        }
        let mut computed = 0;
        if !(sequence.continues_as(prompt) && sequence.tokens.len() >= end) {
            sequence.rewind_for(prompt);
            computed = (self.read_on(sequence, &prompt[..end], Output::Nothing, report)?).computed;
        }
        *capture = Some(self.capture(sequence)?);
        Ok(computed)
    }

    /// Answers the request, giving `emit` each token as it is drawn, but never a stop token.
    pub fn generate(
        &mut self,
        conversation: &mut Conversation,
        request: &Request,
        report: &dyn Report,
        mut emit: impl FnMut(u32) -> Result<()>,
    ) -> Result<Generation> {
        let adjustments = Adjustments {
            repetition: request.repetition_penalty,
            ..Adjustments::default()
        };
        let mut adjuster = Adjuster::new(&adjustments, request.prompt, &[]);
        let draw = [Draw::first(request.sampling, adjuster.as_ref())];
        let start = Instant::now();
        let before_capture = self.move_capture(conversation, request.prompt, report)?;
        let sequence = &mut conversation.sequence;
        let prefill = self.prefill(sequence, request.prompt, Output::Tokens(&draw), report)?;
        let first_token = Instant::now();
        let no_token = || Error::Device("the back end drew no token".into());
        let mut drawn = Vec::from_iter(prefill.drawn);
        let (mut decode_steps, mut drafts) = (0, DraftStatistics::default());
        let mut most = request.limit.unwrap_or(usize::MAX);
        let finish = loop {
            if drawn.contains(&NO_TOKEN) {
                return Err(not_finite());
            }
            most -= drawn.len();
            if let Some(adjuster) = &mut adjuster {
                drawn.iter().for_each(|&token| adjuster.accept(token));
            }
            let token = drawn.pop().ok_or_else(no_token)?;
            drawn.into_iter().try_for_each(&mut emit)?;
            if request.stop_tokens.contains(&token) {
                break Finish::StopToken;
            }
            emit(token)?;
            if most == 0 {
                break Finish::Limit;
            }
            if sequence.tokens.len() == self.context() {
                break Finish::ContextFull;
            }
            decode_steps += 1;
            if sequence.growth_left() == 0 {
                let text = [&sequence.tokens[..], &[token]].concat();
                let draw = [Draw::first(request.sampling, adjuster.as_ref())];
                let read = self.prefill(sequence, &text, Output::Tokens(&draw), report)?;
                drawn = Vec::from_iter(read.drawn);
                continue;
            }
            let turn = Turn {
                sequence,
                token,
                sampling: request.sampling,
                adjuster: adjuster.as_ref(),
                guide: None,
                most,
                stop_tokens: request.stop_tokens,
            };
            let step = self.step(&mut [turn])?.remove(0);
            drawn = step.tokens;
            drafts += step.drafts;
        };
        Ok(Generation {
            finish,
            prefilled: before_capture + prefill.computed,
            prefill_time: first_token - start,
            first_token,
            decode_steps,
            drafts,
            decode_time: first_token.elapsed(),
        })
    }
}
