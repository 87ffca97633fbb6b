//! OpenAI's `/v1/responses`, without stored state: each request brings its whole conversation.

use serde_json::{Value, json};

use super::{
    Events, Protocol, content, controls, format_schema, is_function, new_id, now, past_call,
    refuse_unless, require_some, template_options, tool, tool_choice, wants_thought,
};
use crate::server::field::Field;
use crate::server::refusal::{Refusal, Result};
use crate::server::request::{Chat, Ending, Input, Request, Update, Usage};
use crate::text::{Conversation, Piece, ToolCall, Turn};

pub struct Responses {
    response: Value,
    /// The finished items.
    output: Vec<Value>,
    open: Option<Draft>,
    sequence: usize,
}

/// An item whose text is still growing.
struct Draft {
    kind: Kind,
    item: Value,
    text: String,
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Reasoning,
    Message,
}

impl Kind {
    fn item(self) -> Value {
        match self {
            Self::Reasoning => {
                json!({"id": new_id("rs_"), "type": "reasoning", "summary": [], "content": []})
            }
            Self::Message => {
                json!({"id": new_id("msg_"), "type": "message", "role": "assistant", "content": []})
            }
        }
    }

    fn part_type(self) -> &'static str {
        match self {
            Self::Reasoning => "reasoning_text",
            Self::Message => "output_text",
        }
    }

    fn part(self, text: &str) -> Value {
        let mut part = json!({"type": self.part_type(), "text": text});
        if self == Self::Message {
            part["annotations"] = json!([]);
        }
        part
    }
}

/// A reply's reasoning, text and calls arrive as items in a row, and make one turn.
fn add_to_reply(turns: &mut Vec<Turn>, thought: String, text: String, call: Option<ToolCall>) {
    match turns.last_mut() {
        Some(Turn::Assistant { content, calls, .. }) if thought.is_empty() => {
            if !content.is_empty() && !text.is_empty() {
                content.push('\n');
            }
            *content += &text;
            calls.extend(call);
        }
        _ => turns.push(Turn::Assistant {
            reasoning: thought,
            content: text,
            calls: Vec::from_iter(call),
        }),
    }
}

fn read_item(item: &Field, turns: &mut Vec<Turn>) -> Result<()> {
    let (text, none) = (|| content(&item.at("content")), String::new);
    let required_text = || content(&item.at("content").required()?);
    match item.at("type").text()?.unwrap_or("message") {
        "message" => match item.at("role").required_text()? {
            "system" | "developer" => turns.push(Turn::System(required_text()?)),
            "user" => turns.push(Turn::User(required_text()?)),
            "assistant" => add_to_reply(turns, none(), text()?, None),
            _ => {
                let fault = "must be `system`, `developer`, `user` or `assistant`";
                return Err(item.at("role").refusal(fault));
            }
        },
        "reasoning" => add_to_reply(turns, text()?, none(), None),
        "function_call" => {
            let call = past_call(&item.at("call_id"), &item.at("name"), &item.at("arguments"))?;
            add_to_reply(turns, none(), none(), Some(call));
        }
        "function_call_output" => turns.push(Turn::ToolResult {
            call_id: item.at("call_id").required_text()?.into(),
            content: content(&item.at("output"))?,
        }),
        other => return Err(item.refusal(&format!("has the type `{other}`, which kgen lacks"))),
    }
    Ok(())
}

fn read_chat(body: &Field) -> Result<Chat> {
    let (input, mut turns) = (body.at("input"), Vec::new());
    match input.value.as_str() {
        Some(text) => turns.push(Turn::User(text.into())),
        None => (input.items()?).try_for_each(|item| read_item(&item, &mut turns))?,
    }
    require_some(&turns, &input)?;
    if let Some(instructions) = body.at("instructions").text()? {
        turns.insert(0, Turn::System(instructions.into()));
    }
    let tools = body.at("tools").items()?.filter(is_function);
    let (choice, format) = (body.at("tool_choice"), body.at("text").at("format"));
    Ok(Chat {
        conversation: Conversation {
            turns,
            tools: (tools.map(|it| tool(&it, "parameters"))).collect::<Result<_>>()?,
            options: template_options(body, wants_thought(&body.at("reasoning").at("effort"))?)?,
            opening: String::new(),
        },
        tool_choice: tool_choice(&choice, &choice.at("name"))?,
        several_calls: body.at("parallel_tool_calls").flag()? != Some(false),
        schema: format_schema(&format, &format.at("schema"))?,
    })
}

fn usage_json(usage: Usage) -> Value {
    json!({
        "input_tokens": usage.prompt,
        "input_tokens_details": {"cached_tokens": usage.cached},
        "output_tokens": usage.generated,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning},
        "total_tokens": usage.prompt + usage.generated,
    })
}

impl Responses {
    fn event(&mut self, name: &str, mut data: Value, events: &mut Events) {
        data["type"] = format!("response.{name}").into();
        data["sequence_number"] = self.sequence.into();
        self.sequence += 1;
        events.typed(data);
    }

    fn announce(&mut self, name: &str, events: &mut Events) {
        self.event(name, json!({"response": self.response}), events);
    }

    /// An event within `item`, which is the one after those finished.
    fn within(&mut self, item: &Value, name: &str, mut data: Value, events: &mut Events) {
        data["item_id"] = item["id"].clone();
        data["output_index"] = self.output.len().into();
        if item.get("content").is_some() {
            data["content_index"] = 0.into();
        }
        if name.starts_with("output_text") {
            data["logprobs"] = json!([]);
        }
        self.event(name, data, events);
    }

    fn add(&mut self, item: &mut Value, events: &mut Events) {
        item["status"] = "in_progress".into();
        let data = json!({"output_index": self.output.len(), "item": item});
        self.event("output_item.added", data, events);
    }

    fn finish(&mut self, mut item: Value, status: &str, events: &mut Events) {
        item["status"] = status.into();
        let data = json!({"output_index": self.output.len(), "item": item});
        self.event("output_item.done", data, events);
        self.output.push(item);
    }

    fn close(&mut self, status: &str, events: &mut Events) {
        if let Some(Draft {
            kind,
            mut item,
            text,
        }) = self.open.take()
        {
            let (name, part) = (format!("{}.done", kind.part_type()), kind.part(&text));
            self.within(&item, &name, json!({"text": text}), events);
            self.within(&item, "content_part.done", json!({"part": part}), events);
            item["content"] = vec![part].into();
            self.finish(item, status, events);
        }
    }

    fn text(&mut self, kind: Kind, delta: &str, events: &mut Events) {
        let mut draft = self.open.take_if(|it| it.kind == kind).unwrap_or_else(|| {
            self.close("completed", events);
            let (mut item, text) = (kind.item(), String::new());
            self.add(&mut item, events);
            self.within(
                &item,
                "content_part.added",
                json!({"part": kind.part("")}),
                events,
            );
            Draft { kind, item, text }
        });
        draft.text += delta;
        let name = format!("{}.delta", kind.part_type());
        self.within(&draft.item, &name, json!({"delta": delta}), events);
        self.open = Some(draft);
    }

    fn call(&mut self, call: ToolCall, events: &mut Events) {
        self.close("completed", events);
        let mut item = json!({
            "id": new_id("fc_"), "type": "function_call", "call_id": call.id, "name": call.name,
            "arguments": "",
        });
        self.add(&mut item, events);
        let arguments = call.arguments.to_string();
        let delta = json!({"delta": arguments});
        self.within(&item, "function_call_arguments.delta", delta, events);
        let whole = json!({"name": call.name, "arguments": arguments});
        self.within(&item, "function_call_arguments.done", whole, events);
        item["arguments"] = arguments.into();
        self.finish(item, "completed", events);
    }

    fn end(&mut self, status: &str, events: &mut Events) {
        self.response["status"] = status.into();
        self.response["output"] = json!(self.output);
        self.announce(status, events);
    }
}

impl Protocol for Responses {
    fn read(body: &Field, model: &str) -> Result<(Request, Self)> {
        let remedy = "nothing is stored, so send the whole conversation as `input`";
        for name in ["previous_response_id", "conversation"] {
            refuse_unless(body.at(name), Value::Null, remedy)?;
        }
        refuse_unless(body.at("background"), json!(false), "use `stream`")?;
        let request = Request {
            input: Input::Chat(Box::new(read_chat(body)?)),
            controls: controls(body)?,
        };
        let echo = |name, default| {
            body.at(name)
                .present()
                .map_or(default, |it| it.value.clone())
        };
        let responses = Self {
            response: json!({
                "id": new_id("resp_"), "object": "response", "created_at": now(), "model": model,
                "status": "in_progress", "error": null, "incomplete_details": null, "output": [],
                "usage": null, "store": false,
                "tools": echo("tools", json!([])),
                "tool_choice": echo("tool_choice", json!("auto")),
                "parallel_tool_calls": echo("parallel_tool_calls", json!(true)),
            }),
            output: Vec::new(),
            open: None,
            sequence: 0,
        };
        Ok((request, responses))
    }

    fn write(&mut self, update: Update, events: &mut Events) {
        match update {
            Update::Start(_) => {
                self.announce("created", events);
                self.announce("in_progress", events);
            }
            Update::Odds { .. } => {}
            Update::Piece(Piece::Reasoning(text)) => self.text(Kind::Reasoning, &text, events),
            Update::Piece(Piece::Content(text)) => self.text(Kind::Message, &text, events),
            Update::Piece(Piece::Call(call)) => self.call(call, events),
            Update::End(ending, usage) => {
                let mut status = "completed";
                if let Ending::Cut | Ending::ContextFull = ending {
                    status = "incomplete";
                    self.response["incomplete_details"] = json!({"reason": "max_output_tokens"});
                }
                self.close(status, events);
                self.response["usage"] = usage_json(usage);
                self.end(status, events);
            }
        }
    }

    fn body(self) -> Value {
        self.response
    }

    fn fail(&mut self, refusal: &Refusal, events: &mut Events) {
        self.response["error"] = json!({"code": "server_error", "message": refusal.message});
        self.end("failed", events);
    }
}
