//! OpenAI's `/v1/completions`.

use std::mem;

use serde_json::{Map, Value, json};

use super::controls::{
    alternatives, completion_format, controls, prompt_alternatives, samples, token_ids,
};
use super::envelope::{Envelope, MOST_UNSENT_BYTES, finish_reason, ranked};
use super::{Events, JsonList, Protocol, extended};
use crate::server::parameter::Parameter;
use crate::server::refusal::Result;
use crate::server::request::{Input, Prompt, Request, TokenLogprobs, Update};
use crate::text::{Gap, Piece};

const OBJECT: &str = "text_completion";
const MOST_CHOICES: usize = 1024;

pub struct Completions {
    envelope: Envelope,
    choices: Vec<Choice>,
    echo: bool,
    /// The values of `logprobs` and of `prompt_logprobs`.
    alternatives: Option<usize>,
    prompt_alternatives: Option<usize>,
}

/// The text and the logprobs are those that no chunk has carried.
#[derive(Default)]
struct Choice {
    text: String,
    logprobs: Columns,
    prompt_logprobs: JsonList,
    /// The characters of the tokens so far.
    offset: usize,
    finish_reason: Option<&'static str>,
}

#[derive(Default)]
struct Columns {
    tokens: JsonList,
    chosen: JsonList,
    likeliest: JsonList,
    offsets: JsonList,
}

impl Choice {
    fn add_token(&mut self, bytes: &[u8], logprob: Value, likeliest: Value) {
        self.logprobs
            .tokens
            .push(Value::from(String::from_utf8_lossy(bytes)));
        self.logprobs.chosen.push(logprob);
        self.logprobs.likeliest.push(likeliest);
        self.logprobs.offsets.push(self.offset);
        // A token may hold part of a character, which counts where it starts.
        self.offset += bytes.iter().filter(|&byte| byte & 0xC0 != 0x80).count();
    }

    fn add_logprobs(&mut self, logprobs: &TokenLogprobs, count: usize) {
        // Tokens that are parts of characters look alike; the likeliest keeps the name.
        let mut likeliest = Map::new();
        for candidate in logprobs.likeliest.iter().take(count) {
            let name = String::from_utf8_lossy(&candidate.bytes);
            likeliest.entry(name).or_insert(candidate.logprob.into());
        }
        self.add_token(
            &logprobs.chosen.bytes,
            logprobs.chosen.logprob.into(),
            likeliest.into(),
        );
    }
}

/// Text or token ids, or a list of those.
fn prompts(prompt: &Parameter) -> Result<Vec<Prompt>> {
    let one = |prompt: Parameter| match prompt.value.is_array() {
        true => token_ids(&prompt).map(Prompt::Tokens),
        false => Ok(Prompt::Text(prompt.required_text()?.into())),
    };
    match prompt.value.get(0) {
        Some(first) if !first.is_number() => prompt.items()?.map(one).collect(),
        _ => Ok(vec![one(prompt.clone())?]),
    }
}

/// Makes each prompt the text before a gap, if the request has a suffix.
fn with_suffix(prompts: Vec<Prompt>, suffix: &Parameter, echo: bool) -> Result<Vec<Prompt>> {
    let Some(text) = suffix.text()?.filter(|it| !it.is_empty()) else {
        return Ok(prompts);
    };
    match (<[Prompt; 1]>::try_from(prompts), echo) {
        (Ok([Prompt::Text(prefix)]), false) => Ok(vec![Prompt::Gap(Gap {
            prefix,
            suffix: text.into(),
            files: Vec::new(),
        })]),
        _ => Err(suffix.refusal("needs one `prompt` that is text, and no `echo`")),
    }
}

impl Completions {
    /// Takes what the choice holds.
    fn take(&mut self, index: usize) -> String {
        let choice = &mut self.choices[index];
        let head = json!({
            "index": index, "text": mem::take(&mut choice.text), "finish_reason": choice.finish_reason,
        });
        let Columns {
            tokens,
            chosen,
            likeliest,
            offsets,
        } = mem::take(&mut choice.logprobs);
        let head = match self.alternatives {
            Some(_) => extended(
                head,
                "logprobs",
                format_args!(
                    r#"{{"tokens":{tokens},"token_logprobs":{chosen},"top_logprobs":{likeliest},"text_offset":{offsets}}}"#
                ),
            ),
            None => extended(head, "logprobs", Value::Null),
        };
        match self.prompt_alternatives {
            Some(_) => extended(
                head,
                "prompt_logprobs",
                mem::take(&mut choice.prompt_logprobs),
            ),
            None => head,
        }
    }

    fn chunk(&mut self, index: usize, events: &mut Events) {
        if events.are_wanted() {
            let choice = self.take(index);
            self.envelope.chunk(choice, events);
        }
    }
}

impl Protocol for Completions {
    fn read(body: &Parameter, model: &str) -> Result<(Request, Self)> {
        let mut controls = controls(body, 0, completion_format(body)?)?;
        controls.samples = samples(body)?;
        controls.echo = body.at("echo").flag()? == Some(true);
        controls.alternatives = alternatives(&body.at("logprobs"))?;
        let prompt_alternatives = prompt_alternatives(body)?;
        controls.prompt_alternatives =
            prompt_alternatives.max(controls.alternatives.filter(|_| controls.echo));
        let best_of = body.at("best_of");
        if best_of.whole(1..=i64::MAX)? > Some(controls.samples as i64) {
            return Err(
                best_of.refusal("is not supported above `n`; ask for `n` choices and compare them")
            );
        }
        let prompts = with_suffix(
            prompts(&body.at("prompt"))?,
            &body.at("suffix"),
            controls.echo,
        )?;
        let count = prompts.len() * controls.samples;
        if count > MOST_CHOICES {
            let fault = format!("times `n` is over the limit of {MOST_CHOICES} choices");
            return Err(body.at("prompt").refusal(&fault));
        }
        let completions = Self {
            envelope: Envelope::new(body, model, "cmpl-", OBJECT, count)?,
            choices: (0..count).map(|_| Choice::default()).collect(),
            echo: controls.echo,
            alternatives: controls.alternatives,
            prompt_alternatives,
        };
        let input = Input::Prompts(prompts);
        Ok((Request { input, controls }, completions))
    }

    fn write(&mut self, index: usize, update: Update, events: &mut Events) {
        let (choice, echoed) = (
            &mut self.choices[index],
            self.alternatives.filter(|_| self.echo),
        );
        match update {
            Update::Start(_) => self.envelope.start(index),
            Update::PromptStart(bytes) => {
                choice.prompt_logprobs.push(Value::Null);
                if echoed.is_some() {
                    choice.add_token(&bytes, Value::Null, Value::Null);
                }
            }
            Update::PromptLogprobs(logprobs) => {
                if let Some(count) = self.prompt_alternatives {
                    choice.prompt_logprobs.push(ranked(&logprobs, count));
                }
                if let Some(count) = echoed {
                    choice.add_logprobs(&logprobs, count);
                }
            }
            Update::Logprobs(logprobs) => choice.add_logprobs(&logprobs, usize::MAX),
            Update::Piece(Piece::Content(text)) => {
                choice.text += &text;
                self.chunk(index, events);
            }
            Update::Piece(_) => {}
            Update::End(ending, usage) => {
                choice.finish_reason = Some(finish_reason(&ending));
                self.chunk(index, events);
                self.envelope.end(index, usage, events);
            }
        }
        if self.choices[index].logprobs.likeliest.bytes() > MOST_UNSENT_BYTES {
            self.chunk(index, events);
        }
    }

    fn body(mut self) -> String {
        let choices: Vec<_> = (0..self.choices.len()).map(|it| self.take(it)).collect();
        self.envelope.whole(OBJECT, choices.into_iter())
    }

    fn keep_alive(&mut self, events: &mut Events) {
        match self.envelope.any_running() {
            Some(index) => self.chunk(index, events),
            None => events.comment(),
        }
    }
}
