//! llama.cpp's `/infill`, which editors use to complete code between a prefix and a suffix.

use serde_json::{Value, json};

use super::controls::controls;
use super::{Events, Protocol};
use crate::server::parameter::Parameter;
use crate::server::refusal::{Refusal, Result};
use crate::server::request::{Ending, Input, Prompt, Request, Update};
use crate::text::{Gap, Piece};

pub struct Infill {
    content: String,
    /// What the body and the last event say besides.
    outcome: Value,
}

impl Protocol for Infill {
    fn read(body: &Parameter, model: &str) -> Result<(Request, Self)> {
        let text = |it: Parameter| Ok::<_, Refusal>(it.text()?.unwrap_or_default().to_owned());
        let file = |it: Parameter| {
            Ok((
                text(it.at("filename"))?,
                it.at("text").required_text()?.into(),
            ))
        };
        let gap = Gap {
            prefix: text(body.at("input_prefix").required()?)? + &text(body.at("prompt"))?,
            suffix: text(body.at("input_suffix").required()?)?,
            files: body
                .at("input_extra")
                .items()?
                .map(file)
                .collect::<Result<_>>()?,
        };
        let request = Request {
            input: Input::Prompts(vec![Prompt::Gap(gap)]),
            controls: controls(body, 0, None)?,
        };
        let (content, outcome) = (String::new(), json!({"model": model}));
        Ok((request, Self { content, outcome }))
    }

    fn write(&mut self, _: usize, update: Update, events: &mut Events) {
        match update {
            Update::Piece(Piece::Content(text)) => {
                self.content += &text;
                events.data(json!({"content": text, "stop": false}));
            }
            Update::End(ending, usage) => {
                let (kind, word) = match ending {
                    Ending::Finished | Ending::Called => ("eos", String::new()),
                    Ending::StopString(word) => ("word", word),
                    Ending::Cut | Ending::ContextFull => ("limit", String::new()),
                };
                self.outcome = json!({
                    "content": "", "stop": true, "stop_type": kind, "stopping_word": word,
                    "model": self.outcome["model"], "truncated": false, "tokens_evaluated": usage.prompt,
                    "tokens_cached": usage.cached, "tokens_predicted": usage.generated,
                });
                events.data(&self.outcome);
            }
            _ => {}
        }
    }

    fn body(mut self) -> String {
        self.outcome["content"] = self.content.into();
        self.outcome.to_string()
    }

    fn keep_alive(&mut self, events: &mut Events) {
        events.data(json!({"content": "", "stop": false}));
    }
}
