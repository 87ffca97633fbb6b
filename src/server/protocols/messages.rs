//! Anthropic's `/v1/messages`.

use serde_json::{Value, json};

use super::{
    Events, Protocol, append, content, controls, format_schema, is_function, new_id, part_text,
    past_call, require_some, template_options, tool,
};
use crate::server::field::Field;
use crate::server::refusal::{Refusal, Result};
use crate::server::request::{Chat, Ending, Input, Request, ToolChoice, Update, Usage};
use crate::text::{Conversation, Piece, Turn};

pub struct Messages {
    message: Value,
    /// The last is still open.
    blocks: Vec<Value>,
}

/// A message's tool results become turns of their own, before its text.
fn read_message(message: &Field, turns: &mut Vec<Turn>) -> Result<()> {
    let (mut texts, mut thoughts, mut calls) = (Vec::new(), Vec::new(), Vec::new());
    let (blocks, earlier) = (message.at("content").required()?, turns.len());
    match blocks.value.as_str() {
        Some(text) => texts.push(text),
        None => {
            for block in blocks.items()? {
                match block.at("type").required_text()? {
                    "thinking" => thoughts.push(block.at("thinking").required_text()?),
                    "redacted_thinking" => {}
                    "tool_use" => {
                        calls.push(past_call(
                            &block.at("id"),
                            &block.at("name"),
                            &block.at("input"),
                        )?);
                    }
                    "tool_result" => turns.push(Turn::ToolResult {
                        call_id: block.at("tool_use_id").required_text()?.into(),
                        content: content(&block.at("content"))?,
                    }),
                    _ => texts.push(part_text(&block)?),
                }
            }
        }
    }
    match message.at("role").required_text()? {
        "user" if texts.is_empty() && turns.len() > earlier => {}
        "user" => turns.push(Turn::User(texts.join("\n"))),
        "system" => turns.push(Turn::System(texts.join("\n"))),
        "assistant" => turns.push(Turn::Assistant {
            reasoning: thoughts.join("\n"),
            content: texts.join("\n"),
            calls,
        }),
        _ => return Err(message.at("role").refusal("must be `user` or `assistant`")),
    }
    Ok(())
}

fn read_chat(body: &Field) -> Result<Chat> {
    let mut turns = Vec::new();
    for message in body.at("messages").items()? {
        read_message(&message, &mut turns)?;
    }
    // A last message from the assistant is continued, which leaves no place for reasoning.
    let unfinished =
        |turn: &mut Turn| matches!(turn, Turn::Assistant { calls, .. } if calls.is_empty());
    let (opening, think) = match turns.pop_if(unfinished) {
        Some(Turn::Assistant { content, .. }) => (content, Some(false)),
        _ => {
            let thinking = body.at("thinking").at("type").text()?;
            (
                String::new(),
                Some(thinking.is_some_and(|kind| kind != "disabled")),
            )
        }
    };
    require_some(&turns, &body.at("messages"))?;
    if let Some(system) = body.at("system").present() {
        turns.insert(0, Turn::System(content(&system)?));
    }
    let tools = body.at("tools").items()?;
    let tools = tools.filter(|tool| is_function(tool) || tool.value["type"] == "custom");
    let format = body.at("output_config").at("format").present();
    let format = format.unwrap_or_else(|| body.at("output_format"));
    let choice = body.at("tool_choice");
    choice.object()?;
    Ok(Chat {
        conversation: Conversation {
            turns,
            tools: (tools.map(|it| tool(&it, "input_schema"))).collect::<Result<_>>()?,
            options: template_options(body, think)?,
            opening,
        },
        tool_choice: match choice.at("type").text()? {
            None | Some("auto") => ToolChoice::Auto,
            Some("none") => ToolChoice::None,
            Some("any") => ToolChoice::Required,
            Some("tool") => ToolChoice::Named(choice.at("name").required_text()?.into()),
            Some(_) => {
                return Err(choice
                    .at("type")
                    .refusal("must be `none`, `auto`, `any` or `tool`"));
            }
        },
        several_calls: choice.at("disable_parallel_tool_use").flag()? != Some(true),
        schema: format_schema(&format, &format.at("schema"))?,
    })
}

/// Here the input does not include what was cached.
fn usage_json(usage: Usage) -> Value {
    json!({
        "input_tokens": usage.prompt - usage.cached,
        "cache_read_input_tokens": usage.cached,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.generated,
    })
}

impl Messages {
    fn close(&self, events: &mut Events) {
        if let Some(index) = self.blocks.len().checked_sub(1) {
            events.typed(json!({"type": "content_block_stop", "index": index}));
        }
    }

    fn open(&mut self, block: Value, events: &mut Events) {
        self.close(events);
        let index = self.blocks.len();
        events
            .typed(json!({"type": "content_block_start", "index": index, "content_block": block}));
        self.blocks.push(block);
    }

    /// Streams `delta`, and gives the open block.
    fn extend(&mut self, delta: Value, events: &mut Events) -> &mut Value {
        let index = self.blocks.len() - 1;
        events.typed(json!({"type": "content_block_delta", "index": index, "delta": delta}));
        &mut self.blocks[index]
    }

    /// `kind` is both the block's type and the key of its text.
    fn text(&mut self, kind: &str, text: &str, events: &mut Events) {
        if self.blocks.last().is_none_or(|block| block["type"] != kind) {
            let mut block = json!({"type": kind, kind: ""});
            if kind == "thinking" {
                block["signature"] = "".into();
            }
            self.open(block, events);
        }
        let delta = json!({"type": format!("{kind}_delta"), kind: text});
        append(&mut self.extend(delta, events)[kind], text);
    }
}

impl Protocol for Messages {
    fn read(body: &Field, model: &str) -> Result<(Request, Self)> {
        let request = Request {
            input: Input::Chat(Box::new(read_chat(body)?)),
            controls: controls(body)?,
        };
        let message = json!({
            "id": new_id("msg_"), "type": "message", "role": "assistant", "model": model,
            "content": [], "stop_reason": null, "stop_sequence": null,
        });
        let blocks = Vec::new();
        Ok((request, Self { message, blocks }))
    }

    fn write(&mut self, update: Update, events: &mut Events) {
        match update {
            Update::Start(usage) => {
                self.message["usage"] = usage_json(usage);
                events.typed(json!({"type": "message_start", "message": self.message}));
            }
            Update::Odds { .. } => {}
            Update::Piece(Piece::Reasoning(text)) => self.text("thinking", &text, events),
            Update::Piece(Piece::Content(text)) => self.text("text", &text, events),
            Update::Piece(Piece::Call(call)) => {
                let block =
                    json!({"type": "tool_use", "id": call.id, "name": call.name, "input": {}});
                self.open(block, events);
                let delta =
                    json!({"type": "input_json_delta", "partial_json": call.arguments.to_string()});
                self.extend(delta, events)["input"] = call.arguments;
            }
            Update::End(ending, usage) => {
                self.close(events);
                let (reason, sequence) = match ending {
                    Ending::Finished => ("end_turn", None),
                    Ending::Called => ("tool_use", None),
                    Ending::StopString(string) => ("stop_sequence", Some(string)),
                    Ending::Cut => ("max_tokens", None),
                    Ending::ContextFull => ("model_context_window_exceeded", None),
                };
                self.message["stop_reason"] = reason.into();
                self.message["stop_sequence"] = json!(sequence);
                self.message["usage"] = usage_json(usage);
                events.typed(json!({
                    "type": "message_delta", "usage": self.message["usage"],
                    "delta": {"stop_reason": reason, "stop_sequence": sequence},
                }));
                events.typed(json!({"type": "message_stop"}));
            }
        }
    }

    fn body(mut self) -> Value {
        self.message["content"] = self.blocks.into();
        self.message
    }

    fn fail(&mut self, refusal: &Refusal, events: &mut Events) {
        events.typed(refusal.body());
    }
}
