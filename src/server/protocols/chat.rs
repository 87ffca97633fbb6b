//! OpenAI's `/v1/chat/completions`.

use std::mem;

use serde_json::{Value, json};

use super::content::{Unreadable, content, conversation, effort, messages, require_some, system};
use super::controls::{alternatives, completion_format, controls, prompt_alternatives, samples};
use super::envelope::{Envelope, MOST_UNSENT_BYTES, finish_reason, ranked};
use super::tools::{Nesting, Toolbox, past_call, past_custom_call};
use super::{Events, JsonList, Protocol, append, extended, refuse_unless};
use crate::server::parameter::Parameter;
use crate::server::refusal::Result;
use crate::server::request::{self, Input, Request, ScoredToken, Update};
use crate::text::{Call, Piece, ToolCall, Turn};

pub struct Chat {
    envelope: Envelope,
    toolbox: Toolbox,
    choices: Vec<Choice>,
    wants_logprobs: bool,
    /// The value of `prompt_logprobs`, and the answer to it.
    prompt_logprobs: Option<(usize, JsonList)>,
}

struct Choice {
    message: Value,
    calls: Vec<Value>,
    /// Those that no chunk has carried.
    logprobs: JsonList,
    finish_reason: Option<&'static str>,
}

fn call(entry: Parameter) -> Result<ToolCall> {
    match entry.at("type").value == "custom" {
        true => past_custom_call(&entry.at("id"), &entry.at("custom")),
        false => {
            let function = entry.at("function");
            past_call(&entry.at("id"), &function, &function.at("arguments"))
        }
    }
}

fn turn((message, unreadable): (Parameter, Unreadable)) -> Result<Turn> {
    let text = message.at("content");
    Ok(match message.at("role").required_text()? {
        "system" | "developer" => system(&text.required()?)?,
        "user" => Turn::User(content(&text.required()?, unreadable)?),
        "assistant" => Turn::Assistant {
            reasoning: content(
                &message.first_of(&["reasoning_content", "reasoning"]),
                unreadable,
            )?,
            content: content(&text, unreadable)?,
            calls: (message.at("tool_calls").items()?.map(call)).collect::<Result<_>>()?,
        },
        "tool" => Turn::ToolResult {
            call_id: (message.at("tool_call_id").text()?.unwrap_or_default()).into(),
            content: content(&text, unreadable)?,
        },
        _ => {
            let fault = "must be `system`, `developer`, `user`, `assistant` or `tool`";
            return Err(message.at("role").refusal(fault));
        }
    })
}

fn read_chat(body: &Parameter) -> Result<(request::Chat, Toolbox)> {
    let list = body.at("messages");
    let turns: Vec<_> = messages(&list)?.map(turn).collect::<Result<_>>()?;
    require_some(&turns, &list)?;
    let mut conversation = conversation(body, turns)?;
    let toolbox;
    (toolbox, conversation.tools) = Toolbox::read(body.at("tools").items()?, Nesting::UnderType)?;

    let (continues, opens) = (
        body.at("continue_final_message"),
        body.at("add_generation_prompt").flag()?,
    );
    if continues.flag()? == Some(true) {
        if conversation.turns.len() == 1 || !conversation.continue_last_message() {
            continues.ignore();
        }
    } else if let Some(opens) = opens {
        (conversation.options).insert("add_generation_prompt".into(), opens.into());
    }
    let chat = request::Chat {
        effort: effort(&mut conversation, &body.at("reasoning_effort"))?,
        conversation,
        tool_choice: toolbox.choice(&body.at("tool_choice"), Nesting::UnderType)?,
        several_calls: body.at("parallel_tool_calls").flag()? != Some(false),
        may_reason_unasked: true,
    };
    Ok((chat, toolbox))
}

fn candidate(ScoredToken { bytes, logprob, .. }: &ScoredToken) -> Value {
    json!({"token": String::from_utf8_lossy(bytes), "logprob": logprob, "bytes": bytes})
}

impl Chat {
    /// A choice with `message` under `key`. It takes the logprobs that the choice holds.
    fn written(&mut self, index: usize, key: &str, message: Value) -> String {
        let choice = &mut self.choices[index];
        let head = json!({"index": index, key: message, "finish_reason": choice.finish_reason});
        let logprobs = mem::take(&mut choice.logprobs);
        match self.wants_logprobs {
            true => extended(
                head,
                "logprobs",
                format_args!(r#"{{"content":{logprobs}}}"#),
            ),
            false => extended(head, "logprobs", Value::Null),
        }
    }

    fn chunk(&mut self, index: usize, delta: Value, events: &mut Events) {
        if events.are_wanted() {
            let choice = self.written(index, "delta", delta);
            self.envelope.chunk(choice, events);
        }
    }

    fn text(&mut self, index: usize, key: &str, text: &str, events: &mut Events) {
        match events.are_wanted() {
            true => self.chunk(index, json!({key: text}), events),
            false => append(&mut self.choices[index].message[key], text),
        }
    }

    fn call(&mut self, index: usize, call: Call, events: &mut Events) {
        // This API has no place for a namespace.
        let name = call.name.clone();
        let call = self.toolbox.for_client(call);
        let (kind, key) = match call.is_custom {
            true => ("custom", "input"),
            false => ("function", "arguments"),
        };
        let mut entry = json!({"id": call.id, "type": kind, kind: {"name": name, key: call.text}});
        let calls = &mut self.choices[index].calls;
        calls.push(entry.clone());
        entry["index"] = (calls.len() - 1).into();
        self.chunk(index, json!({"tool_calls": [entry]}), events);
    }
}

impl Protocol for Chat {
    fn read(body: &Parameter, model: &str) -> Result<(Request, Self)> {
        refuse_unless(body.at("functions"), json!([]), "use `tools`")?;
        let mut controls = controls(body, 1, completion_format(body)?)?;
        let count = alternatives(&body.at("top_logprobs"))?;
        let wants_logprobs = body.at("logprobs").flag()? == Some(true);
        if count > Some(0) && !wants_logprobs {
            return Err((body.at("top_logprobs")).refusal("needs `logprobs` to be true"));
        }
        controls.samples = samples(body)?;
        controls.alternatives = wants_logprobs.then_some(count.unwrap_or(0));
        controls.prompt_alternatives = prompt_alternatives(body)?;
        let (chat, toolbox) = read_chat(body)?;
        let choice = |_| Choice {
            message: json!({"role": "assistant", "content": ""}),
            calls: Vec::new(),
            logprobs: JsonList::default(),
            finish_reason: None,
        };
        let protocol = Self {
            envelope: Envelope::new(
                body,
                model,
                "chatcmpl-",
                "chat.completion.chunk",
                controls.samples,
            )?,
            toolbox,
            choices: (0..controls.samples).map(choice).collect(),
            wants_logprobs,
            prompt_logprobs: (controls.prompt_alternatives)
                .map(|count| (count, JsonList::default())),
        };
        let input = Input::Chat(Box::new(chat));
        Ok((Request { input, controls }, protocol))
    }

    fn write(&mut self, index: usize, update: Update, events: &mut Events) {
        let (choice, prompt_logprobs) = (
            &mut self.choices[index],
            self.prompt_logprobs.as_mut().filter(|_| index == 0),
        );
        match (update, prompt_logprobs) {
            (Update::Start(_), _) => {
                let opening = choice.message.clone();
                self.envelope.start(index);
                self.chunk(index, opening, events);
            }
            (Update::PromptStart(_), Some((_, list))) => list.push(Value::Null),
            (Update::PromptLogprobs(logprobs), Some((count, list))) => {
                list.push(ranked(&logprobs, *count))
            }
            (Update::PromptStart(_) | Update::PromptLogprobs(_), None) => {}
            (Update::Logprobs(logprobs), _) => {
                let mut entry = candidate(&logprobs.chosen);
                entry["top_logprobs"] = logprobs.likeliest.iter().map(candidate).collect();
                choice.logprobs.push(entry);
                if choice.logprobs.bytes() > MOST_UNSENT_BYTES {
                    self.chunk(index, json!({}), events);
                }
            }
            (Update::Piece(Piece::Reasoning(text)), _) => {
                self.text(index, "reasoning_content", &text, events)
            }
            (Update::Piece(Piece::Content(text)), _) => self.text(index, "content", &text, events),
            (Update::Piece(Piece::Call(call)), _) => self.call(index, call, events),
            (Update::End(ending, usage), _) => {
                choice.finish_reason = Some(finish_reason(&ending));
                self.chunk(index, json!({}), events);
                self.envelope.end(index, usage, events);
            }
        }
    }

    fn body(mut self) -> String {
        let mut choices = Vec::new();
        for index in 0..self.choices.len() {
            let Choice { message, calls, .. } = &mut self.choices[index];
            let mut message = message.take();
            if !calls.is_empty() {
                message["tool_calls"] = mem::take(calls).into();
                if message["content"] == "" {
                    message["content"] = Value::Null;
                }
            }
            choices.push(self.written(index, "message", message));
        }
        let body = self.envelope.whole("chat.completion", choices.into_iter());
        match self.prompt_logprobs {
            Some((_, list)) => extended(body, "prompt_logprobs", list),
            None => body,
        }
    }

    fn keep_alive(&mut self, events: &mut Events) {
        match self.envelope.any_running() {
            Some(index) => self.chunk(index, json!({}), events),
            None => events.comment(),
        }
    }
}
