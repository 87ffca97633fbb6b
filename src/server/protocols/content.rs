//! The text of messages, and the options for the chat template.

use serde_json::{Map, Value};

use crate::server::parameter::Parameter;
use crate::server::refusal::Result;
use crate::text::{Conversation, Turn};

/// What to do with a part that is not text.
#[derive(Clone, Copy)]
pub enum Unreadable {
    /// Its sender is waiting, and can do without it.
    Refuse,
    /// An agent's tool made it, or it is in a history that comes back with every request.
    Mention,
}

/// Each message of a list, and what to do with its parts that are not text.
pub fn messages<'a>(
    list: &Parameter<'a>,
) -> Result<impl Iterator<Item = (Parameter<'a>, Unreadable)> + use<'a>> {
    let count = list.value.as_array().map_or(0, Vec::len);
    Ok((list.items()?.zip(1..)).map(move |(message, number)| {
        match number == count && message.value["role"] == "user" {
            true => (message, Unreadable::Refuse),
            false => (message, Unreadable::Mention),
        }
    }))
}

/// A string, or the text of a list of parts.
pub fn content(content: &Parameter, unreadable: Unreadable) -> Result<String> {
    if !content.value.is_array() {
        return Ok(content.text()?.unwrap_or_default().into());
    }
    let parts = content.items()?.map(|part| part_text(&part, unreadable));
    Ok(parts.collect::<Result<Vec<_>>>()?.join("\n"))
}

pub fn part_text(part: &Parameter, unreadable: Unreadable) -> Result<String> {
    let text = match (part.at("type").required_text()?, unreadable) {
        ("text" | "input_text" | "output_text" | "reasoning_text", _) => part.at("text"),
        ("refusal", _) => part.at("refusal"),
        ("document", _) if part.value["source"]["type"] == "text" => part.at("source").at("data"),
        // An agent's search for tools answers with these. kgen offers every tool from the start.
        ("tool_reference", _) => {
            return Ok(format!(
                "You can call {}.",
                part.at("tool_name").required_text()?
            ));
        }
        (other, Unreadable::Refuse) => {
            return Err(part.refusal(&format!(
                "is not text, and kgen reads only text: its type is `{other}`"
            )));
        }
        (other, Unreadable::Mention) => {
            part.ignore_type("content");
            return Ok(format!("[{other} left out: this model reads only text]"));
        }
    };
    Ok(text.required_text()?.into())
}

/// An agent may open its system message with a line for the vendor's billing. The line changes with
/// each request, and nothing after it would ever be found in the cache.
pub fn system(message: &Parameter) -> Result<Turn> {
    let text = content(message, Unreadable::Mention)?;
    let Some(mut rest) = text.strip_prefix("x-anthropic-billing-header:") else {
        return Ok(Turn::System(text));
    };
    let is_setting =
        |it: &str| it.contains('=') && !it.trim_start_matches(' ').contains(char::is_whitespace);
    while let Some((_, after)) = rest.split_once(';').filter(|(it, _)| is_setting(it)) {
        rest = after;
    }
    Ok(Turn::System(rest.trim_start().into()))
}

/// A conversation of `turns`, with the parameters for the template that every API takes.
pub fn conversation(body: &Parameter, turns: Vec<Turn>) -> Result<Conversation> {
    let document = |it: Parameter| match it.value {
        Value::String(_) => Ok(Map::from_iter([("text".into(), it.value.clone())]).into()),
        _ => it.clone().required()?.object().map(|_| it.value.clone()),
    };
    let options = body.at("chat_template_kwargs").object()?;
    Ok(Conversation {
        turns,
        documents: body
            .at("documents")
            .items()?
            .map(document)
            .collect::<Result<_>>()?,
        options: options.cloned().unwrap_or_default(),
        ..Conversation::default()
    })
}

/// Sets `enable_thinking`, unless the request has done so more directly.
pub fn ask_for_reasoning(conversation: &mut Conversation, wanted: Option<bool>) {
    if let Some(wanted) = wanted {
        (conversation.options.entry("enable_thinking")).or_insert(wanted.into());
    }
}

/// OpenAI's level of effort, which also tells whether to reason at all.
pub fn effort(conversation: &mut Conversation, level: &Parameter) -> Result<Option<String>> {
    let level = level.text()?;
    ask_for_reasoning(conversation, level.map(|it| it != "none"));
    Ok(level.map(Into::into))
}

pub fn require_some(turns: &[Turn], list: &Parameter) -> Result<()> {
    match turns {
        [] => Err(list.refusal("must hold at least one message")),
        _ => Ok(()),
    }
}
