//! Reads a request to OpenAI's `/v1/responses`. Nothing is stored, so each brings its whole conversation.

use serde_json::{Value, json};

use super::content::{Unreadable, content, conversation, effort, messages, require_some, system};
use super::controls::{controls, response_format};
use super::refuse_unless;
use super::tools::{Nesting, Toolbox, past_call, past_custom_call};
use crate::server::parameter::Parameter;
use crate::server::refusal::Result;
use crate::server::request::{Chat, Input, Request};
use crate::text::{ToolCall, Turn};

const NOT_STORED: &str = "nothing is stored, so send the whole conversation as `input`";

pub fn read(body: &Parameter) -> Result<(Request, Toolbox)> {
    for name in ["previous_response_id", "conversation"] {
        refuse_unless(body.at(name), Value::Null, NOT_STORED)?;
    }
    refuse_unless(body.at("background"), json!(false), "use `stream`")?;
    let (input, mut turns) = (body.at("input"), Vec::new());
    let mut tools: Vec<_> = body.at("tools").items()?.collect();
    match input.value.as_str() {
        Some(text) => turns.push(Turn::User(text.into())),
        None => {
            for (item, unreadable) in messages(&input)? {
                match item.at("type").value == "additional_tools" {
                    true => tools.extend(item.at("tools").items()?),
                    false => read_item(&item, unreadable, &mut turns)?,
                }
            }
        }
    }
    require_some(&turns, &input)?;
    if let Some(instructions) = body.at("instructions").present() {
        turns.insert(0, system(&instructions)?);
    }
    let mut conversation = conversation(body, turns)?;
    let toolbox;
    (toolbox, conversation.tools) = Toolbox::read(tools.into_iter(), Nesting::Flat)?;
    let chat = Chat {
        effort: effort(&mut conversation, &body.at("reasoning").at("effort"))?,
        conversation,
        tool_choice: toolbox.choice(&body.at("tool_choice"), Nesting::Flat)?,
        several_calls: body.at("parallel_tool_calls").flag()? != Some(false),
        may_reason_unasked: true,
    };
    let format = body.at("text").at("format");
    let request = Request {
        input: Input::Chat(Box::new(chat)),
        controls: controls(body, 1, response_format(&format, &format.at("schema"))?)?,
    };
    Ok((request, toolbox))
}

fn read_item(item: &Parameter, unreadable: Unreadable, turns: &mut Vec<Turn>) -> Result<()> {
    let (text, id, none) = (item.at("content"), item.at("call_id"), String::new);
    match item.at("type").text()?.unwrap_or("message") {
        "message" => match item.at("role").required_text()? {
            "system" | "developer" => turns.push(system(&text.required()?)?),
            "user" => {
                // An agent may hand on a tool's image as the user's.
                let unreadable = match turns.last() {
                    Some(Turn::ToolResult { .. }) => Unreadable::Mention,
                    _ => unreadable,
                };
                turns.push(Turn::User(content(&text.required()?, unreadable)?));
            }
            "assistant" => add_to_reply(turns, none(), content(&text, unreadable)?, None),
            _ => {
                let fault = "must be `system`, `developer`, `user` or `assistant`";
                return Err(item.at("role").refusal(fault));
            }
        },
        "reasoning" => add_to_reply(turns, content(&text, unreadable)?, none(), None),
        "function_call" => {
            let call = past_call(&id, item, &item.at("arguments"))?;
            add_to_reply(turns, none(), none(), Some(call));
        }
        "custom_tool_call" => {
            add_to_reply(turns, none(), none(), Some(past_custom_call(&id, item)?))
        }
        "function_call_output" | "custom_tool_call_output" => turns.push(Turn::ToolResult {
            call_id: id.required_text()?.into(),
            content: content(&item.at("output"), unreadable)?,
        }),
        // These stand for parts of the conversation that only the vendor can read.
        "item_reference" | "compaction" => {
            return Err(item.refusal(&format!("is not supported; {NOT_STORED}")));
        }
        // The rest is the work of the vendor's own tools.
        _ => item.ignore_type("input items"),
    }
    Ok(())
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
