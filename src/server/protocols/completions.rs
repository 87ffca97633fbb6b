//! OpenAI's `/v1/completions`, and the envelope that chat completions share with it.

use serde_json::{Map, Value, json};

use super::{Events, MOST_ALTERNATIVES, Protocol, controls, new_id, now, refuse_unless};
use crate::server::field::Field;
use crate::server::refusal::Result;
use crate::server::request::{Ending, Input, Request, TokenOdds, Update, Usage};
use crate::text::Piece;

const OBJECT: &str = "text_completion";

/// What surrounds the one choice.
pub struct Envelope {
    head: Value,
    streams_usage: bool,
    usage: Value,
}

impl Envelope {
    /// `object` is what a chunk calls itself.
    pub fn new(body: &Field, model: &str, prefix: &str, object: &str) -> Result<Self> {
        Ok(Self {
            head: json!({"id": new_id(prefix), "object": object, "created": now(), "model": model}),
            streams_usage: body.at("stream_options").at("include_usage").flag()? == Some(true),
            usage: Value::Null,
        })
    }

    pub fn chunk(&mut self, choice: Value, events: &mut Events) {
        self.head["choices"] = vec![choice].into();
        events.data(&self.head);
    }

    pub fn end(&mut self, usage: Usage, events: &mut Events) {
        self.usage = json!({
            "prompt_tokens": usage.prompt,
            "completion_tokens": usage.generated,
            "total_tokens": usage.prompt + usage.generated,
            "prompt_tokens_details": {"cached_tokens": usage.cached},
            "completion_tokens_details": {"reasoning_tokens": usage.reasoning},
        });
        if self.streams_usage {
            self.head["choices"] = json!([]);
            self.head["usage"] = self.usage.clone();
            events.data(&self.head);
        }
        events.data("[DONE]");
    }

    pub fn whole(mut self, object: &str, choice: Value) -> Value {
        self.head["object"] = object.into();
        self.head["choices"] = vec![choice].into();
        self.head["usage"] = self.usage;
        self.head
    }
}

pub fn finish_reason(ending: &Ending) -> &'static str {
    match ending {
        Ending::Finished | Ending::StopString(_) => "stop",
        Ending::Called => "tool_calls",
        Ending::Cut | Ending::ContextFull => "length",
    }
}

pub struct Completions {
    envelope: Envelope,
    text: String,
    /// `None` unless they were asked for.
    odds: Option<Vec<Step>>,
    streamed_odds: usize,
    /// The characters of the tokens so far.
    offset: usize,
    finish_reason: Option<&'static str>,
}

struct Step {
    token: String,
    logprob: f32,
    likeliest: Map<String, Value>,
    offset: usize,
}

/// Text or token ids, alone or as the only member of a list.
fn input(prompt: &Field) -> Result<Input> {
    let token = |token: Field| {
        let id = token.whole(0..=u32::MAX.into())?;
        Ok(id.ok_or_else(|| token.refusal("must be a token id"))? as u32)
    };
    if !prompt.value.is_array() {
        return Ok(Input::Text(prompt.required_text()?.into()));
    }
    let mut items = prompt.items()?;
    match (items.next(), items.next()) {
        (Some(only), None) if !only.value.is_number() => input(&only),
        (Some(first), _) if !first.value.is_number() => {
            Err(prompt.refusal("holds several prompts; send a request for each"))
        }
        _ => Ok(Input::Tokens(
            prompt.items()?.map(token).collect::<Result<_>>()?,
        )),
    }
}

impl Completions {
    fn choice(&self, text: &str, first_odds: usize) -> Value {
        let logprobs = self.odds.as_ref().map(|steps| {
            let column =
                |cell: fn(&Step) -> Value| Value::from_iter(steps[first_odds..].iter().map(cell));
            json!({
                "tokens": column(|step| json!(step.token)),
                "token_logprobs": column(|step| json!(step.logprob)),
                "top_logprobs": column(|step| json!(step.likeliest)),
                "text_offset": column(|step| json!(step.offset)),
            })
        });
        json!({"index": 0, "text": text, "logprobs": logprobs, "finish_reason": self.finish_reason})
    }

    fn chunk(&mut self, text: &str, events: &mut Events) {
        self.text += text;
        (self.envelope).chunk(self.choice(text, self.streamed_odds), events);
        self.streamed_odds = self.odds.as_ref().map_or(0, Vec::len);
    }
}

impl Protocol for Completions {
    fn read(body: &Field, model: &str) -> Result<(Request, Self)> {
        for name in ["n", "best_of"] {
            refuse_unless(body.at(name), json!(1), "send a request for each choice")?;
        }
        refuse_unless(body.at("echo"), json!(false), "leave it out")?;
        let remedy = "write the model's fill-in-the-middle tokens into `prompt`";
        refuse_unless(body.at("suffix"), json!(""), remedy)?;
        let format = body.at("response_format");
        refuse_unless(format, json!({"type": "text"}), "use /v1/chat/completions")?;
        let mut controls = controls(body)?;
        let alternatives = body.at("logprobs").whole(0..=MOST_ALTERNATIVES)?;
        controls.alternatives = alternatives.map(|count| count as usize);
        let completions = Self {
            envelope: Envelope::new(body, model, "cmpl-", OBJECT)?,
            text: String::new(),
            odds: alternatives.map(|_| Vec::new()),
            streamed_odds: 0,
            offset: 0,
            finish_reason: None,
        };
        let input = input(&body.at("prompt"))?;
        Ok((Request { input, controls }, completions))
    }

    fn write(&mut self, update: Update, events: &mut Events) {
        let name = |odds: &TokenOdds| String::from_utf8_lossy(&odds.bytes).into_owned();
        match update {
            Update::Odds { chosen, likeliest } => {
                let mut step = Step {
                    token: name(&chosen),
                    logprob: chosen.logprob,
                    likeliest: Map::new(),
                    offset: self.offset,
                };
                // Tokens that are parts of characters look alike; the likeliest keeps the name.
                for odds in likeliest {
                    (step.likeliest.entry(name(&odds))).or_insert(odds.logprob.into());
                }
                // A token may hold part of a character, which counts where it starts.
                let starts = chosen.bytes.iter().filter(|&byte| byte & 0xC0 != 0x80);
                self.offset += starts.count();
                self.odds.get_or_insert_default().push(step);
            }
            Update::Piece(Piece::Content(text)) => self.chunk(&text, events),
            Update::Start(_) | Update::Piece(_) => {}
            Update::End(ending, usage) => {
                self.finish_reason = Some(finish_reason(&ending));
                self.chunk("", events);
                self.envelope.end(usage, events);
            }
        }
    }

    fn body(self) -> Value {
        let choice = self.choice(&self.text, 0);
        self.envelope.whole(OBJECT, choice)
    }
}
