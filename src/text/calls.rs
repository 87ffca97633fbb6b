//! Tools, and the ways in which models write calls to them.

use std::iter;

use serde_json::{Deserializer, Map, Value};

pub(super) const OPEN_CALL: &str = "<tool_call>";
pub(super) const CLOSE_CALL: &str = "</tool_call>";

#[derive(Clone)]
pub struct Tool {
    pub name: String,
    pub description: String,
    /// The JSON schema of the arguments.
    pub parameters: Value,
}

#[derive(Clone, Debug, PartialEq)]
pub struct ToolCall {
    pub id: String,
    pub name: String,
    pub arguments: Value,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CallSyntax {
    /// `<tool_call>{"name": …, "arguments": {…}}</tool_call>`
    Json,
    /// `<tool_call><function=NAME><parameter=KEY>VALUE</parameter></function></tool_call>`
    Xml,
    /// This marker, then a JSON list of calls to the end of the reply.
    List(&'static str),
    /// The whole reply is `{"name": …, "parameters": {…}}`.
    Bare,
}

impl CallSyntax {
    /// The syntax that a chat template teaches its model, if kgen knows it.
    pub(super) fn of_template(source: &str) -> Option<Self> {
        let has = |text| source.contains(text);
        if !has("tools") {
            None
        } else if has(OPEN_CALL) && has("<function=") {
            Some(Self::Xml)
        } else if has(OPEN_CALL) {
            Some(Self::Json)
        } else if has("<|tool_call|>") {
            Some(Self::List("<|tool_call|>"))
        } else if has("[TOOL_CALLS]") && !has("[ARGS]") {
            Some(Self::List("[TOOL_CALLS]"))
        } else {
            has("ipython").then_some(Self::Bare)
        }
    }

    pub(super) fn opener(self) -> Option<&'static str> {
        match self {
            Self::Json | Self::Xml => Some(OPEN_CALL),
            Self::List(marker) => Some(marker),
            Self::Bare => None,
        }
    }

    pub(super) fn closer(self) -> Option<&'static str> {
        matches!(self, Self::Json | Self::Xml).then_some(CLOSE_CALL)
    }

    /// The calls in the text between opener and closer, or `None` if it is anything else.
    pub(super) fn parse(self, body: &str, tools: &[Tool]) -> Option<Vec<ToolCall>> {
        let calls = match self {
            // A model that was taught one style sometimes slips into the other.
            Self::Json | Self::Xml => json_calls(body).or_else(|| xml_calls(body, tools))?,
            Self::List(_) | Self::Bare => json_calls(body)?,
        };
        // With no marker, only the name tells a call from an answer in JSON.
        let offered = |call: &ToolCall| tools.iter().any(|tool| tool.name == call.name);
        let meant = self != Self::Bare || calls.iter().all(offered);
        (meant && !calls.is_empty()).then_some(calls)
    }
}

impl ToolCall {
    fn new(name: &str, arguments: Map<String, Value>) -> Self {
        Self {
            // Mistral's templates refuse any id but nine letters and digits.
            id: iter::repeat_with(fastrand::alphanumeric).take(9).collect(),
            name: name.into(),
            arguments: arguments.into(),
        }
    }
}

impl Tool {
    /// The schema of one argument, looking through a reference to the tool's definitions.
    pub(super) fn argument(&self, name: &str) -> &Value {
        let schema = &self.parameters["properties"][name];
        let pointer = schema["$ref"].as_str().and_then(|to| to.strip_prefix('#'));
        (pointer.and_then(|pointer| self.parameters.pointer(pointer))).unwrap_or(schema)
    }
}

/// Whether `schema` names the type `wanted` as one that it takes.
pub(super) fn takes_type(schema: &Value, wanted: &str) -> bool {
    let list = |key| schema[key].as_array().into_iter().flatten();
    schema["type"] == wanted
        || list("type").any(|name| name == wanted)
        || (list("anyOf").chain(list("oneOf"))).any(|choice| takes_type(choice, wanted))
}

fn json_calls(body: &str) -> Option<Vec<ToolCall>> {
    let mut calls = Vec::new();
    for value in Deserializer::from_str(body).into_iter() {
        match value.ok()? {
            Value::Array(list) => calls.extend(list),
            one => calls.push(one),
        }
    }
    calls.iter().map(json_call).collect()
}

fn json_call(call: &Value) -> Option<ToolCall> {
    let arguments = match call.get("arguments").or(call.get("parameters")) {
        None => Map::new(),
        Some(Value::String(encoded)) => serde_json::from_str(encoded).ok()?,
        Some(arguments) => arguments.as_object()?.clone(),
    };
    Some(ToolCall::new(call["name"].as_str()?, arguments))
}

fn xml_calls(body: &str, tools: &[Tool]) -> Option<Vec<ToolCall>> {
    let mut calls = Vec::new();
    let mut rest = body.trim_start();
    while !rest.is_empty() {
        let (name, inside) = rest.strip_prefix("<function=")?.split_once('>')?;
        let tool = tools.iter().find(|tool| tool.name == name);
        let mut arguments = Map::new();
        rest = inside.trim_start();
        while let Some(parameter) = rest.strip_prefix("<parameter=") {
            let (key, inside) = parameter.split_once('>')?;
            let (text, after) = split_at_end_of_value(inside)?;
            let schema = tool.map_or(&Value::Null, |tool| tool.argument(key));
            arguments.insert(key.into(), typed(text, schema));
            rest = after;
        }
        rest = rest.strip_prefix("</function>")?.trim_start();
        calls.push(ToolCall::new(name, arguments));
    }
    Some(calls)
}

/// Nothing in a value is escaped, so a closing tag counts only if the call goes on properly.
fn split_at_end_of_value(text: &str) -> Option<(&str, &str)> {
    text.match_indices("</parameter>").find_map(|(at, tag)| {
        let after = text[at + tag.len()..].trim_start();
        let value = text[..at].strip_prefix('\n').unwrap_or(&text[..at]);
        (after.starts_with("<parameter=") || after.starts_with("</function>"))
            .then(|| (value.strip_suffix('\n').unwrap_or(value), after))
    })
}

/// Strings are written without quotes, so only the schema tells `"12"` from `12`. Templates print
/// the other simple values as Python does, and models copy that.
fn typed(text: &str, schema: &Value) -> Value {
    let value = match text.trim() {
        "True" => Some(true.into()),
        "False" => Some(false.into()),
        "None" => Some(Value::Null),
        json => serde_json::from_str(json).ok(),
    };
    match value {
        Some(Value::Null) if takes_type(schema, "null") => Value::Null,
        Some(value) if !takes_type(schema, "string") => value,
        _ => text.into(),
    }
}
