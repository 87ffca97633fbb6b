//! An answer on stdout as it is drawn, and its statistics on stderr.

use std::time::{Duration, Instant};

use super::console::print_answer;
use crate::engine::{Conversation, DraftStatistics, Engine, Finish, Generation, Request};
use crate::error::{Error, Result};
use crate::report::Report;
use crate::text::{SamplingSettings, TextSettings, TextStream};

pub struct Speaker<'a> {
    pub report: &'a dyn Report,
    pub engine: Engine,
    pub conversation: Conversation,
    pub digest: bool,
    pub text: &'a TextSettings,
    pub sampling: SamplingSettings,
    pub limit: Option<usize>,
    /// When the command started; `None` in a chat, where the time since then includes typing.
    pub started: Option<Instant>,
}

impl Speaker<'_> {
    /// Gives the answer as far as it came. `None` if the user stopped it before any text.
    pub fn answer(&mut self, prompt: &[u32], mut stream: TextStream) -> Result<Option<String>> {
        let request = Request {
            prompt,
            sampling: self.sampling.draw,
            repetition_penalty: self.sampling.repetition_penalty,
            stop_tokens: &self.text.stop_tokens,
            limit: self.limit,
        };
        let mut answer = String::new();
        let emit = |token| {
            if self.report.is_interrupted() {
                return Err(Error::Interrupted);
            }
            let piece = stream.push(token);
            answer += &piece;
            print_answer(&piece)
        };
        let generation =
            match (self.engine).generate(&mut self.conversation, &request, self.report, emit) {
                Err(Error::Interrupted) => {
                    print_answer("\n")?;
                    self.report.note("the answer was stopped");
                    return Ok(Some(answer).filter(|text| !text.is_empty()));
                }
                outcome => outcome?,
            };
        print_answer(&(stream.finish() + "\n"))?;
        self.report_statistics(prompt.len(), &generation);
        if self.digest {
            let digest = self.engine.digest(&self.conversation.sequence)?;
            self.report.note(&format!("state digest: {digest}"));
        }
        Ok(Some(answer))
    }

    fn report_statistics(&self, prompt_length: usize, generation: &Generation) {
        if generation.finish == Finish::ContextFull {
            self.report.note(&format!(
                "the answer was cut off: the context of {} tokens is full; --ctx sets its size",
                self.engine.context()
            ));
        }
        if let Some(started) = self.started {
            let wait = (generation.first_token - started).as_secs_f64();
            self.report
                .note(&format!("first token {wait:.2} s after start"));
        }
        let cached = match prompt_length - generation.prefilled {
            0 => String::new(),
            cached => format!(" ({cached} cached)"),
        };
        let DraftStatistics {
            verified,
            accepted,
            rounds,
        } = generation.drafts;
        let decoded = generation.decode_steps + accepted;
        self.report.note(&format!(
            "prompt: {prompt_length} tokens{cached}{}; generated: {} tokens{}",
            rate(generation.prefilled, generation.prefill_time),
            decoded + 1,
            rate(decoded, generation.decode_time),
        ));
        if verified > 0 {
            self.report.note(&format!(
                "drafts: {accepted} of {verified} tokens accepted ({:.0}%), {:.2} tokens a round, \
                 {:.2} a step",
                100.0 * accepted as f64 / verified as f64,
                1.0 + accepted as f64 / rounds as f64,
                decoded as f64 / generation.decode_steps as f64,
            ));
        }
    }
}

fn rate(tokens: usize, time: Duration) -> String {
    match tokens {
        0 => String::new(),
        _ => format!(", {:.1} tok/s", tokens as f64 / time.as_secs_f64()),
    }
}
