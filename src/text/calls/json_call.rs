//! Reads calls, or only their arguments, in JSON.

use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::value::RawValue;

use super::Call;
use super::signature::ToolSignature;
use crate::text::json_text::{compact_json, container_length};

/// A call of `name` with the JSON object that `text` starts with, and the text after it.
pub fn with_arguments<'a>(
    name: &str,
    text: &'a str,
    tools: &[ToolSignature],
) -> Option<(Call, &'a str)> {
    let (arguments, rest) = leading_json(text.trim_start())?;
    Some((checked(name, arguments, tools)?, rest))
}

/// `None` unless the tool is among `tools`, and `arguments` are an object.
pub fn checked(name: &str, arguments: String, tools: &[ToolSignature]) -> Option<Call> {
    let is_offered = tools.iter().any(|tool| tool.name == name);
    (is_offered && arguments.starts_with('{')).then(|| Call::new(name, arguments))
}

/// With no marker, only its arguments tell a call from an answer that has a name.
pub fn read(json: &str, is_marked: bool, tools: &[ToolSignature]) -> Option<Vec<Call>> {
    let written: Vec<JsonCall> = match json.starts_with('[') {
        true => serde_json::from_str(json).ok()?,
        false => vec![serde_json::from_str(json).ok()?],
    };
    let read_one = |call: JsonCall| {
        let arguments = match call.arguments.map(RawValue::get) {
            None => is_marked.then(|| "{}".into())?,
            Some(encoded) if encoded.starts_with('"') => {
                compact_json(&serde_json::from_str::<String>(encoded).ok()?)?
            }
            Some(arguments) => arguments.into(),
        };
        checked(&call.name, arguments, tools)
    };
    written.into_iter().map(read_one).collect()
}

/// Any other key would be an argument out of place, or a misspelling that loses them all.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct JsonCall<'a> {
    name: String,
    #[serde(borrow, alias = "parameters")]
    arguments: Option<&'a RawValue>,
    #[serde(rename = "id")]
    _id: Option<IgnoredAny>,
    #[serde(rename = "type")]
    _type: Option<IgnoredAny>,
}

/// The object or list that `text` starts with, and the text after it. Some templates show their
/// example in doubled braces, and models copy one or both.
pub(super) fn leading_json(text: &str) -> Option<(String, &str)> {
    let doubled = text.starts_with("{{");
    let text = &text[usize::from(doubled)..];
    let (json, rest) = text.split_at(container_length(text)?);
    let rest = rest.strip_prefix('}').filter(|_| doubled).unwrap_or(rest);
    Some((compact_json(json)?, rest))
}
