//! What surrounds the choices in OpenAI's two kinds of completion.

use std::collections::BTreeSet;
use std::fmt::Display;

use serde_json::{Map, Value, json};

use super::{Events, JsonList, extended, new_id, now};
use crate::server::parameter::Parameter;
use crate::server::refusal::Result;
use crate::server::request::{Ending, ScoredToken, TokenLogprobs, Usage};

/// Logprobs go out with their text, or by themselves when this many bytes have gathered.
pub const MOST_UNSENT_BYTES: usize = 16 << 10;

pub struct Envelope {
    head: Value,
    streams_usage: bool,
    usage: Usage,
    /// The choices that have started and not ended.
    running: BTreeSet<usize>,
    unfinished: usize,
}

impl Envelope {
    /// `object` is what a chunk calls itself.
    pub fn new(
        body: &Parameter,
        model: &str,
        prefix: &str,
        object: &str,
        choices: usize,
    ) -> Result<Self> {
        Ok(Self {
            head: json!({"id": new_id(prefix), "object": object, "created": now(), "model": model}),
            streams_usage: body.at("stream_options").at("include_usage").flag()? == Some(true),
            usage: Usage::default(),
            running: BTreeSet::new(),
            unfinished: choices,
        })
    }

    pub fn start(&mut self, choice: usize) {
        self.running.insert(choice);
    }

    pub fn any_running(&self) -> Option<usize> {
        self.running.first().copied()
    }

    pub fn chunk(&self, choice: impl Display, events: &mut Events) {
        events.data(extended(&self.head, "choices", format_args!("[{choice}]")));
    }

    pub fn end(&mut self, choice: usize, usage: Usage, events: &mut Events) {
        self.running.remove(&choice);
        self.usage += usage;
        self.unfinished -= 1;
        if self.unfinished == 0 {
            if self.streams_usage {
                self.head["usage"] = usage_json(self.usage);
                self.chunk("", events);
            }
            events.data("[DONE]");
        }
    }

    pub fn whole(mut self, object: &str, choices: impl Iterator<Item = String>) -> String {
        self.head["object"] = object.into();
        self.head["usage"] = usage_json(self.usage);
        let mut list = JsonList::default();
        choices.for_each(|choice| list.push(choice));
        extended(self.head, "choices", list)
    }
}

fn usage_json(usage: Usage) -> Value {
    json!({
        "prompt_tokens": usage.prompt,
        "completion_tokens": usage.generated,
        "total_tokens": usage.prompt + usage.generated,
        "prompt_tokens_details": {"cached_tokens": usage.cached},
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning},
    })
}

pub fn finish_reason(ending: &Ending) -> &'static str {
    match ending {
        Ending::Finished | Ending::StopString(_) => "stop",
        Ending::Called => "tool_calls",
        Ending::Cut | Ending::ContextFull => "length",
    }
}

/// An entry of vLLM's `prompt_logprobs`: the `count` likeliest tokens and the prompt's own, by their ids.
pub fn ranked(logprobs: &TokenLogprobs, count: usize) -> Value {
    let entry = |(candidate, rank): (&ScoredToken, usize)| {
        let text = String::from_utf8_lossy(&candidate.bytes);
        let entry = json!({"logprob": candidate.logprob, "rank": rank, "decoded_token": text});
        (candidate.token.to_string(), entry)
    };
    let likeliest = logprobs.likeliest.iter().zip(1..=count);
    Map::from_iter(
        [(&logprobs.chosen, logprobs.rank)]
            .into_iter()
            .chain(likeliest)
            .map(entry),
    )
    .into()
}
