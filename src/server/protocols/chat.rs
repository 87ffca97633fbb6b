//! OpenAI's `/v1/chat/completions`.

use serde_json::{Value, json};

use super::completions::{Envelope, finish_reason};
use super::{
    Events, MOST_ALTERNATIVES, Protocol, append, content, controls, format_schema, is_function,
    past_call, refuse_unless, require_some, template_options, tool, tool_choice, wants_thought,
};
use crate::server::field::Field;
use crate::server::refusal::Result;
use crate::server::request::{self, Input, Request, TokenOdds, Update};
use crate::text::{Conversation, Piece, Turn};

pub struct Chat {
    envelope: Envelope,
    message: Value,
    calls: Vec<Value>,
    /// `None` unless they were asked for.
    odds: Option<Vec<Value>>,
    streamed_odds: usize,
    finish_reason: Option<&'static str>,
}

fn turn(message: Field) -> Result<Turn> {
    let text = || content(&message.at("content"));
    let required_text = || content(&message.at("content").required()?);
    let call = |call: Field| {
        let function = call.at("function");
        past_call(
            &call.at("id"),
            &function.at("name"),
            &function.at("arguments"),
        )
    };
    Ok(match message.at("role").required_text()? {
        "system" | "developer" => Turn::System(required_text()?),
        "user" => Turn::User(required_text()?),
        "assistant" => Turn::Assistant {
            reasoning: content(&message.first_of(&["reasoning_content", "reasoning"]))?,
            content: text()?,
            calls: (message.at("tool_calls").items()?.map(call)).collect::<Result<_>>()?,
        },
        "tool" => Turn::ToolResult {
            call_id: message
                .at("tool_call_id")
                .text()?
                .unwrap_or_default()
                .into(),
            content: text()?,
        },
        _ => {
            let fault = "must be `system`, `developer`, `user`, `assistant` or `tool`";
            return Err(message.at("role").refusal(fault));
        }
    })
}

fn read_chat(body: &Field) -> Result<request::Chat> {
    let messages = body.at("messages");
    let turns: Vec<_> = messages.items()?.map(turn).collect::<Result<_>>()?;
    require_some(&turns, &messages)?;
    let tools = body.at("tools").items()?.filter(is_function);
    let tools = tools.map(|entry| tool(&entry.at("function"), "parameters"));
    let (choice, format) = (body.at("tool_choice"), body.at("response_format"));
    Ok(request::Chat {
        conversation: Conversation {
            turns,
            tools: tools.collect::<Result<_>>()?,
            options: template_options(body, wants_thought(&body.at("reasoning_effort"))?)?,
            opening: String::new(),
        },
        tool_choice: tool_choice(&choice, &choice.at("function").at("name"))?,
        several_calls: body.at("parallel_tool_calls").flag()? != Some(false),
        schema: format_schema(&format, &format.at("json_schema").at("schema"))?,
    })
}

fn token_odds(TokenOdds { bytes, logprob }: &TokenOdds) -> Value {
    json!({"token": String::from_utf8_lossy(bytes), "logprob": logprob, "bytes": bytes})
}

impl Chat {
    fn logprobs(&self, from: usize) -> Value {
        (self.odds.as_ref()).map_or(Value::Null, |odds| json!({"content": odds[from..]}))
    }

    fn chunk(&mut self, delta: Value, events: &mut Events) {
        let choice = json!({
            "index": 0, "delta": delta, "logprobs": self.logprobs(self.streamed_odds),
            "finish_reason": self.finish_reason,
        });
        self.streamed_odds = self.odds.as_ref().map_or(0, Vec::len);
        self.envelope.chunk(choice, events);
    }

    fn text(&mut self, key: &str, text: &str, events: &mut Events) {
        append(&mut self.message[key], text);
        self.chunk(json!({key: text}), events);
    }
}

impl Protocol for Chat {
    fn read(body: &Field, model: &str) -> Result<(Request, Self)> {
        refuse_unless(body.at("n"), json!(1), "send a request for each choice")?;
        refuse_unless(body.at("functions"), json!([]), "use `tools`")?;
        let mut controls = controls(body)?;
        let alternatives = body.at("top_logprobs").whole(0..=MOST_ALTERNATIVES)?;
        let wants_odds = body.at("logprobs").flag()? == Some(true);
        if alternatives > Some(0) && !wants_odds {
            return Err(body
                .at("top_logprobs")
                .refusal("needs `\"logprobs\": true`"));
        }
        controls.alternatives = wants_odds.then_some(alternatives.unwrap_or(0) as usize);
        let chat = Self {
            envelope: Envelope::new(body, model, "chatcmpl-", "chat.completion.chunk")?,
            message: json!({"role": "assistant", "content": ""}),
            calls: Vec::new(),
            odds: wants_odds.then(Vec::new),
            streamed_odds: 0,
            finish_reason: None,
        };
        let input = Input::Chat(Box::new(read_chat(body)?));
        Ok((Request { input, controls }, chat))
    }

    fn write(&mut self, update: Update, events: &mut Events) {
        match update {
            Update::Start(_) => self.chunk(self.message.clone(), events),
            Update::Odds { chosen, likeliest } => {
                let mut entry = token_odds(&chosen);
                entry["top_logprobs"] = likeliest.iter().map(token_odds).collect();
                self.odds.get_or_insert_default().push(entry);
            }
            Update::Piece(Piece::Reasoning(text)) => self.text("reasoning_content", &text, events),
            Update::Piece(Piece::Content(text)) => self.text("content", &text, events),
            Update::Piece(Piece::Call(call)) => {
                let function = json!({"name": call.name, "arguments": call.arguments.to_string()});
                let mut call = json!({"id": call.id, "type": "function", "function": function});
                self.calls.push(call.clone());
                call["index"] = (self.calls.len() - 1).into();
                self.chunk(json!({"tool_calls": [call]}), events);
            }
            Update::End(ending, usage) => {
                self.finish_reason = Some(finish_reason(&ending));
                self.chunk(json!({}), events);
                self.envelope.end(usage, events);
            }
        }
    }

    fn body(mut self) -> Value {
        if !self.calls.is_empty() {
            self.message["tool_calls"] = json!(self.calls);
            if self.message["content"] == "" {
                self.message["content"] = Value::Null;
            }
        }
        let choice = json!({
            "index": 0, "message": self.message, "logprobs": self.logprobs(0),
            "finish_reason": self.finish_reason,
        });
        self.envelope.whole("chat.completion", choice)
    }
}
