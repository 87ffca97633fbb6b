//! The APIs that clients speak, and the fields that they have in common.

mod chat;
mod completions;
mod messages;
mod responses;

use std::fmt::{Display, Write};
use std::iter;

use serde_json::{Map, Value, json};

use super::field::Field;
use super::refusal::{Refusal, Result};
use super::request::{Controls, ToolChoice, Update};
use crate::text::{Adjustments, REPETITION_PENALTIES, SamplingChoices, Tool, ToolCall};

pub use chat::Chat;
pub use completions::Completions;
pub use messages::Messages;
pub use responses::Responses;

const MOST_STOPS: usize = 64;
const LONGEST_STOP: usize = 1024;
const MOST_ALTERNATIVES: i64 = 20;

/// One answer in the making. Its events and its body come from the same updates, and so agree.
pub trait Protocol: Sized + Send + 'static {
    fn read(body: &Field, model: &str) -> Result<(super::request::Request, Self)>;

    fn write(&mut self, update: Update, events: &mut Events);

    /// The response of a request that is not streamed, after the last update.
    fn body(self) -> Value;

    /// Ends a stream that has begun.
    fn fail(&mut self, refusal: &Refusal, events: &mut Events) {
        events.data(refusal.body());
    }
}

/// Server-sent events, as text.
pub struct Events(Option<String>);

impl Events {
    pub fn new() -> Self {
        Self(Some(String::new()))
    }

    pub fn unwanted() -> Self {
        Self(None)
    }

    pub fn into_text(self) -> String {
        self.0.unwrap_or_default()
    }

    pub fn keep_alive(&mut self) {
        self.push(": waiting");
    }

    fn data(&mut self, data: impl Display) {
        self.push(format_args!("data: {data}"));
    }

    /// An event that is named after its `type`.
    fn typed(&mut self, data: Value) {
        let name = data["type"].as_str().unwrap_or_default();
        self.push(format_args!("event: {name}\ndata: {data}"));
    }

    fn push(&mut self, event: impl Display) {
        if let Some(text) = &mut self.0 {
            write!(text, "{event}\n\n").ok();
        }
    }
}

fn new_id(prefix: &str) -> String {
    let random = iter::repeat_with(fastrand::alphanumeric).take(24);
    prefix.chars().chain(random).collect()
}

fn now() -> i64 {
    chrono::Utc::now().timestamp()
}

fn append(text: &mut Value, more: &str) {
    match text {
        Value::String(text) => *text += more,
        absent => *absent = more.into(),
    }
}

/// Every API takes every sampling field, by any of its names.
fn controls(body: &Field) -> Result<Controls> {
    let limit = body.first_of(&["max_completion_tokens", "max_output_tokens", "max_tokens"]);
    let penalty = |name| Ok::<_, Refusal>(body.at(name).number(-2.0..=2.0)?.unwrap_or(0.0));
    let top_k = body.at("top_k").whole(-1..=u32::MAX.into())?;
    let seed = body.at("seed");
    Ok(Controls {
        limit: limit.whole(1..=i64::MAX)?.map(|limit| limit as usize),
        sampling: SamplingChoices {
            temperature: body.at("temperature").number(0.0..=100.0)?,
            top_k: top_k.map(|count| count.max(0) as u32),
            top_p: body.at("top_p").number(0.0..=1.0)?,
            min_p: body.at("min_p").number(0.0..=1.0)?,
            repetition_penalty: body.at("repetition_penalty").number(REPETITION_PENALTIES)?,
        },
        seed: match seed.value.as_u64() {
            None => seed.whole(i64::MIN..=i64::MAX)?.map(i64::cast_unsigned),
            unsigned => unsigned,
        },
        adjustments: Adjustments {
            repetition: None,
            presence: penalty("presence_penalty")?,
            frequency: penalty("frequency_penalty")?,
            bias: bias(&body.at("logit_bias"))?,
        },
        alternatives: None,
        stops: stops(&body.first_of(&["stop", "stop_sequences"]))?,
    })
}

fn bias(field: &Field) -> Result<Vec<(u32, f32)>> {
    let entry = |key: &String| {
        let token = (key.parse()).map_err(|_| field.refusal("must have token ids as its keys"))?;
        Ok((token, field.at(key).number(-100.0..=100.0)?.unwrap_or(0.0)))
    };
    let keys = field.object()?.into_iter().flat_map(Map::keys);
    keys.map(entry).collect()
}

fn stops(field: &Field) -> Result<Vec<String>> {
    let stops: Vec<String> = match field.value.as_str() {
        Some(one) => vec![one.into()],
        None => {
            (field.items()?.map(|stop| Ok(stop.required_text()?.into()))).collect::<Result<_>>()?
        }
    };
    if stops.len() > MOST_STOPS || stops.iter().any(|stop| stop.len() > LONGEST_STOP) {
        return Err(field.refusal(&format!(
            "takes at most {MOST_STOPS} strings, of at most {LONGEST_STOP} bytes each"
        )));
    }
    Ok(stops)
}

/// Refuses a field that kgen knows but cannot honour, unless it has its `neutral` value.
fn refuse_unless(field: Field, neutral: Value, remedy: &str) -> Result<()> {
    match field.present() {
        Some(field) if *field.value != neutral => {
            Err(field.refusal(&format!("is not supported; {remedy}")))
        }
        _ => Ok(()),
    }
}

/// A string, or the text of a list of parts.
fn content(field: &Field) -> Result<String> {
    if !field.value.is_array() {
        return Ok(field.text()?.unwrap_or_default().into());
    }
    let parts: Result<Vec<_>> = field.items()?.map(|part| part_text(&part)).collect();
    Ok(parts?.join("\n"))
}

fn part_text<'a>(part: &Field<'a>) -> Result<&'a str> {
    match part.at("type").required_text()? {
        "text" | "input_text" | "output_text" | "reasoning_text" => part.at("text").required_text(),
        "refusal" => part.at("refusal").required_text(),
        other => Err(part.refusal(&format!("has the type `{other}`, but kgen reads only text"))),
    }
}

/// Tools of other types are built into a vendor's models or servers.
fn is_function(tool: &Field) -> bool {
    (tool.value["type"].as_str()).is_none_or(|kind| kind == "function")
}

fn tool(function: &Field, schema: &str) -> Result<Tool> {
    let name = function.at("name");
    let text = name.required_text()?;
    if text.is_empty() || text.contains(['<', '>', '\n']) {
        return Err(name.refusal("must be a name without angle brackets or line breaks"));
    }
    let no_arguments = || json!({"type": "object", "properties": {}});
    let parameters = function.at(schema).object()?.cloned();
    Ok(Tool {
        name: text.into(),
        description: function
            .at("description")
            .text()?
            .unwrap_or_default()
            .into(),
        parameters: parameters.map_or_else(no_arguments, Value::from),
    })
}

/// OpenAI sends arguments as JSON inside a string, and templates want the object.
fn past_call(id: &Field, name: &Field, arguments: &Field) -> Result<ToolCall> {
    let object = match arguments.value.as_str().map(str::trim) {
        Some("") => Map::new(),
        Some(encoded) => serde_json::from_str(encoded)
            .map_err(|error| arguments.refusal(&format!("must hold a JSON object: {error}")))?,
        None => arguments.object()?.cloned().unwrap_or_default(),
    };
    Ok(ToolCall {
        id: id.text()?.unwrap_or_default().into(),
        name: name.required_text()?.into(),
        arguments: object.into(),
    })
}

/// OpenAI's `tool_choice`. `name` is where it would name a function.
fn tool_choice(choice: &Field, name: &Field) -> Result<ToolChoice> {
    if choice.value.is_object() {
        return Ok(ToolChoice::Named(name.required_text()?.into()));
    }
    match choice.text()? {
        None | Some("auto") => Ok(ToolChoice::Auto),
        Some("none") => Ok(ToolChoice::None),
        Some("required") => Ok(ToolChoice::Required),
        Some(_) => Err(choice.refusal("must be `none`, `auto`, `required` or a function")),
    }
}

/// The schema that a response format asks for. `schema` is where it would give one.
fn format_schema(format: &Field, schema: &Field) -> Result<Option<Value>> {
    if format.object()?.is_none() {
        return Ok(None);
    }
    match format.at("type").required_text()? {
        "text" => Ok(None),
        // llama.cpp's clients give their schema here.
        "json_object" => Ok(Some(match format.at("schema").object()? {
            Some(schema) => schema.clone().into(),
            None => json!({"type": "object"}),
        })),
        "json_schema" => match schema.object()? {
            Some(_) => Ok(Some(schema.value.clone())),
            None => Err(schema.refusal("is required")),
        },
        _ => Err((format.at("type")).refusal("must be `text`, `json_object` or `json_schema`")),
    }
}

/// `chat_template_kwargs`, over what the API's own field for reasoning implies.
fn template_options(body: &Field, think: Option<bool>) -> Result<Map<String, Value>> {
    let mut options = Map::from_iter(think.map(|it| ("enable_thinking".into(), it.into())));
    let stated = body.at("chat_template_kwargs").object()?;
    options.extend(stated.cloned().unwrap_or_default());
    Ok(options)
}

fn wants_thought(effort: &Field) -> Result<Option<bool>> {
    Ok(effort.text()?.map(|effort| effort != "none"))
}

fn require_some<T>(turns: &[T], field: &Field) -> Result<()> {
    match turns {
        [] => Err(field.refusal("must hold at least one message")),
        _ => Ok(()),
    }
}
