//! Anthropic's `/v1/messages`.

use serde_json::{Value, json};

use super::content::{
    Unreadable, ask_for_reasoning, content, conversation, messages, part_text, require_some, system,
};
use super::controls::{controls, response_format};
use super::tools::{past_call, tool};
use super::{Events, JsonList, Protocol, append, extended, new_id};
use crate::server::parameter::Parameter;
use crate::server::refusal::{Refusal, Result};
use crate::server::request::{Chat, Ending, Input, Request, ToolChoice, ToolMode, Update, Usage};
use crate::text::{Piece, Tool, Turn};

pub struct Messages {
    /// Without its content.
    message: Value,
    /// Each with its input, if it is a call. The last is still open.
    blocks: Vec<(Value, Option<String>)>,
}

/// A message's tool results become turns of their own, before its text.
fn read_message(message: &Parameter, unreadable: Unreadable, turns: &mut Vec<Turn>) -> Result<()> {
    let (mut texts, mut thoughts, mut calls) = (Vec::new(), Vec::new(), Vec::new());
    let (blocks, earlier) = (message.at("content").required()?, turns.len());
    match blocks.value.as_str() {
        Some(text) => texts.push(text.into()),
        None => {
            for block in blocks.items()? {
                match block.at("type").required_text()? {
                    "thinking" => thoughts.push(block.at("thinking").required_text()?),
                    "redacted_thinking" => block.ignore_type("content"),
                    "tool_use" => {
                        calls.push(past_call(&block.at("id"), &block, &block.at("input"))?)
                    }
                    "tool_result" => turns.push(Turn::ToolResult {
                        call_id: block.at("tool_use_id").required_text()?.into(),
                        content: content(&block.at("content"), Unreadable::Mention)?,
                    }),
                    // Beside a tool's result, it comes from the tool too.
                    _ if turns.len() > earlier => {
                        texts.push(part_text(&block, Unreadable::Mention)?)
                    }
                    _ => texts.push(part_text(&block, unreadable)?),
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

/// Tools of other types are built into the vendor's models or servers.
fn read_tools(list: &Parameter) -> Result<Vec<Tool>> {
    let mut tools = Vec::new();
    for entry in list.items()? {
        match entry.at("type").value.as_str() {
            None | Some("function" | "custom") => tools.push(tool(&entry, "input_schema")?),
            Some(_) => entry.ignore_type("tools"),
        }
    }
    Ok(tools)
}

fn tool_choice(choice: &Parameter) -> Result<ToolChoice> {
    choice.object()?;
    let (mode, only) = match choice.at("type").text()? {
        None | Some("auto") => (ToolMode::Auto, None),
        Some("none") => (ToolMode::None, None),
        Some("any") => (ToolMode::Required, None),
        Some("tool") => (
            ToolMode::Named,
            Some([choice.at("name").required_text()?.into()].into()),
        ),
        Some(_) => {
            return Err((choice.at("type")).refusal("must be `none`, `auto`, `any` or `tool`"));
        }
    };
    Ok(ToolChoice { mode, only })
}

fn read_chat(body: &Parameter) -> Result<Chat> {
    let (list, mut turns) = (body.at("messages"), Vec::new());
    for (message, unreadable) in messages(&list)? {
        read_message(&message, unreadable, &mut turns)?;
    }
    let mut conversation = conversation(body, turns)?;
    conversation.continue_last_message();
    require_some(&conversation.turns, &list)?;
    if let Some(message) = body.at("system").present() {
        conversation.turns.insert(0, system(&message)?);
    }
    conversation.tools = read_tools(&body.at("tools"))?;
    let thinking = body.at("thinking").at("type").text()?;
    ask_for_reasoning(&mut conversation, thinking.map(|kind| kind != "disabled"));
    let choice = body.at("tool_choice");
    Ok(Chat {
        conversation,
        tool_choice: tool_choice(&choice)?,
        several_calls: choice.at("disable_parallel_tool_use").flag()? != Some(true),
        effort: body
            .at("output_config")
            .at("effort")
            .text()?
            .map(Into::into),
        may_reason_unasked: false,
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
        self.blocks.push((block, None));
    }

    /// Streams `delta`, and gives the open block.
    fn extend(&mut self, delta: Value, events: &mut Events) -> &mut (Value, Option<String>) {
        let index = self.blocks.len() - 1;
        events.typed(json!({"type": "content_block_delta", "index": index, "delta": delta}));
        &mut self.blocks[index]
    }

    /// `kind` is both the block's type and the key of its text.
    fn text(&mut self, kind: &str, text: &str, events: &mut Events) {
        if self
            .blocks
            .last()
            .is_none_or(|(block, _)| block["type"] != kind)
        {
            let mut block = json!({"type": kind, kind: ""});
            if kind == "thinking" {
                block["signature"] = "".into();
            }
            self.open(block, events);
        }
        let delta = json!({"type": format!("{kind}_delta"), kind: text});
        append(&mut self.extend(delta, events).0[kind], text);
    }
}

impl Protocol for Messages {
    fn read(body: &Parameter, model: &str) -> Result<(Request, Self)> {
        let format = body.at("output_config").at("format").present();
        let format = format.unwrap_or_else(|| body.at("output_format"));
        let request = Request {
            input: Input::Chat(Box::new(read_chat(body)?)),
            controls: controls(body, 1, response_format(&format, &format.at("schema"))?)?,
        };
        let message = json!({
            "id": new_id("msg_"), "type": "message", "role": "assistant", "model": model,
            "stop_reason": null, "stop_sequence": null,
        });
        let blocks = Vec::new();
        Ok((request, Self { message, blocks }))
    }

    fn write(&mut self, _: usize, update: Update, events: &mut Events) {
        match update {
            Update::Start(usage) => {
                self.message["usage"] = usage_json(usage);
                let mut start = json!({"type": "message_start", "message": self.message});
                start["message"]["content"] = json!([]);
                events.typed(start);
            }
            Update::PromptStart(_) | Update::PromptLogprobs(_) | Update::Logprobs(_) => {}
            Update::Piece(Piece::Reasoning(text)) => self.text("thinking", &text, events),
            Update::Piece(Piece::Content(text)) => self.text("text", &text, events),
            Update::Piece(Piece::Call(call)) => {
                let block =
                    json!({"type": "tool_use", "id": call.id, "name": call.name, "input": {}});
                self.open(block, events);
                let delta = json!({"type": "input_json_delta", "partial_json": call.arguments});
                self.extend(delta, events).1 = Some(call.arguments);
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

    fn body(self) -> String {
        let mut content = JsonList::default();
        for (block, input) in self.blocks {
            content.push(match input {
                Some(input) => {
                    let call =
                        json!({"type": block["type"], "id": block["id"], "name": block["name"]});
                    extended(call, "input", input)
                }
                None => block.to_string(),
            });
        }
        extended(self.message, "content", content)
    }

    /// The official clients drop a ping before their callers see it, so an open block gets an empty delta too.
    fn keep_alive(&mut self, events: &mut Events) {
        events.typed(json!({"type": "ping"}));
        let open = self
            .blocks
            .last()
            .filter(|_| self.message["stop_reason"].is_null());
        match open.and_then(|(block, _)| block["type"].as_str()) {
            Some("text") => self.text("text", "", events),
            Some("thinking") => self.text("thinking", "", events),
            Some(_) => {
                self.extend(
                    json!({"type": "input_json_delta", "partial_json": ""}),
                    events,
                );
            }
            None => {}
        }
    }

    fn fail(&mut self, refusal: &Refusal, events: &mut Events) {
        events.typed(refusal.body());
    }
}
