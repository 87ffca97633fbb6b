//! Answers a request to OpenAI's `/v1/responses`, item by item.

use serde_json::{Value, json};

use super::tools::Toolbox;
use super::{Events, Protocol, extended, new_id, now, responses_input};
use crate::server::parameter::Parameter;
use crate::server::refusal::{Refusal, Result};
use crate::server::request::{Ending, Request, Update, Usage};
use crate::text::{Call, Piece};

pub struct Responses {
    /// Without the members of `echoed`.
    response: Value,
    /// The request's parameters that a response repeats, as JSON text.
    echoed: [(&'static str, String); 3],
    toolbox: Toolbox,
    /// The finished items.
    output: Vec<Value>,
    open: Option<OpenItem>,
    sequence: usize,
}

/// An item whose text is still growing.
struct OpenItem {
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

fn usage_json(usage: Usage) -> Value {
    json!({
        "input_tokens": usage.prompt,
        "input_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": 0},
        "output_tokens": usage.generated,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning},
        "total_tokens": usage.prompt + usage.generated,
    })
}

impl Responses {
    /// `data` with the type and the number of the next event.
    fn stamped(&mut self, name: &str, mut data: Value) -> Value {
        data["type"] = format!("response.{name}").into();
        data["sequence_number"] = self.sequence.into();
        self.sequence += 1;
        data
    }

    fn event(&mut self, name: &str, data: Value, events: &mut Events) {
        events.typed(self.stamped(name, data));
    }

    /// The response so far.
    fn snapshot(&mut self) -> String {
        let open = self.open.as_ref().map(|OpenItem { kind, item, text }| {
            let mut item = item.clone();
            item["content"] = json!([kind.part(text)]);
            item
        });
        self.response["output"] = self.output.iter().cloned().chain(open).collect();
        let echoed = self.echoed.iter();
        echoed.fold(self.response.to_string(), |text, (key, value)| {
            extended(text, key, value)
        })
    }

    fn announce(&mut self, name: &str, events: &mut Events) {
        if events.are_wanted() {
            let data = extended(self.stamped(name, json!({})), "response", self.snapshot());
            events.named(&format!("response.{name}"), data);
        }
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
        if let Some(OpenItem {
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
        let mut open_item = self.open.take_if(|it| it.kind == kind).unwrap_or_else(|| {
            self.close("completed", events);
            let (mut item, text) = (kind.item(), String::new());
            self.add(&mut item, events);
            self.within(
                &item,
                "content_part.added",
                json!({"part": kind.part("")}),
                events,
            );
            OpenItem { kind, item, text }
        });
        open_item.text += delta;
        let name = format!("{}.delta", kind.part_type());
        self.within(&open_item.item, &name, json!({"delta": delta}), events);
        self.open = Some(open_item);
    }

    fn call(&mut self, call: Call, events: &mut Events) {
        self.close("completed", events);
        let call = self.toolbox.for_client(call);
        let (prefix, kind, key) = match call.is_custom {
            true => ("ctc_", "custom_tool_call", "input"),
            false => ("fc_", "function_call", "arguments"),
        };
        let mut item = json!({"id": new_id(prefix), "type": kind, "call_id": call.id, "name": call.name, key: ""});
        if let Some(namespace) = call.namespace {
            item["namespace"] = namespace.into();
        }
        self.add(&mut item, events);
        self.within(
            &item,
            &format!("{kind}_{key}.delta"),
            json!({"delta": call.text}),
            events,
        );
        let whole = json!({"name": call.name, key: call.text});
        self.within(&item, &format!("{kind}_{key}.done"), whole, events);
        item[key] = call.text.into();
        self.finish(item, "completed", events);
    }

    fn end(&mut self, status: &str, events: &mut Events) {
        self.response["status"] = status.into();
        self.announce(status, events);
    }
}

impl Protocol for Responses {
    fn read(body: &Parameter, model: &str) -> Result<(Request, Self)> {
        let (request, toolbox) = responses_input::read(body)?;
        let echo = |name, default: &str| {
            let given = body.at(name).present();
            (
                name,
                given.map_or(default.into(), |it| it.value.to_string()),
            )
        };
        let responses = Self {
            response: json!({
                "id": new_id("resp_"), "object": "response", "created_at": now(), "model": model,
                "status": "in_progress", "error": null, "incomplete_details": null, "output": [],
                "usage": null, "store": false,
            }),
            echoed: [
                echo("tools", "[]"),
                echo("tool_choice", "\"auto\""),
                echo("parallel_tool_calls", "true"),
            ],
            toolbox,
            output: Vec::new(),
            open: None,
            sequence: 0,
        };
        Ok((request, responses))
    }

    fn write(&mut self, _: usize, update: Update, events: &mut Events) {
        match update {
            Update::Start(_) => {
                self.announce("created", events);
                self.announce("in_progress", events);
            }
            Update::PromptStart(_) | Update::PromptLogprobs(_) | Update::Logprobs(_) => {}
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

    fn body(mut self) -> String {
        self.snapshot()
    }

    fn keep_alive(&mut self, events: &mut Events) {
        match self.sequence > 0 && self.response["status"] == "in_progress" {
            true => self.announce("in_progress", events),
            false => events.comment(),
        }
    }

    fn fail(&mut self, refusal: &Refusal, events: &mut Events) {
        self.response["error"] = json!({"code": "server_error", "message": refusal.message});
        self.end("failed", events);
    }
}
