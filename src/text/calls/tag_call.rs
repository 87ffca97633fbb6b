//! Reads a call that is written in [`Tags`].
//!
//! Nothing in a value is escaped. So a value ends only at a closing tag that the next tag follows, and
//! where it may have taken in another's text, there is no call.

use std::collections::HashSet;

use serde_json::Value;

use super::Call;
use super::signature::ToolSignature;
use crate::text::syntax::{Marks, Tags};

/// The call that `text` starts with, and the text after it. `closed` says that the block's closing
/// tag follows `text`.
pub(super) fn read<'a>(
    text: &'a str,
    tags: &Tags,
    tools: &[ToolSignature],
    closed: bool,
) -> Option<(Call, &'a str)> {
    let (name, rest) = word(text, tags.name)?;
    let tool = tools.iter().find(|tool| tool.name == name)?;
    let after_call = |text: &'a str| match tags.end {
        "" => (closed && text.is_empty()).then_some(text),
        end => text.strip_prefix(end),
    };
    let (mut keys, mut members) = (HashSet::new(), Vec::new());
    let (mut rest, mut has_stray_tags) = (rest.trim_start(), false);
    while let Some((key, after_key)) = word(rest, tags.key) {
        let (after_key, is_string) = match tags.kinds {
            Some([string, _]) if let Some(rest) = after_key.strip_prefix(string) => (rest, true),
            Some([_, json]) => (after_key.strip_prefix(json)?, false),
            None => (after_key, false),
        };
        let inside = match tags.value.open {
            "" => after_key,
            open => after_key.trim_start().strip_prefix(open)?,
        };
        let mut endings = (inside.match_indices(tags.value.close))
            .map(|(at, close)| (&inside[..at], inside[at + close.len()..].trim_start()));
        let (value, next) = endings
            .find(|&(_, next)| next.starts_with(tags.key.open) || after_call(next).is_some())?;
        let holds = |tag: &str| !tag.is_empty() && value.contains(tag);
        if holds(tags.key.open) || holds(tags.name.open) || !keys.insert(key) {
            return None;
        }
        has_stray_tags |= holds(tags.value.close);
        let types = tool.arguments.get(key).unwrap_or(&tool.further);
        let json = match is_string {
            true => Value::from(value).to_string(),
            false => types.json_for(value),
        };
        members.push(format!("{}:{json}", Value::from(key)));
        rest = next;
    }
    // The stray tags may be what is left of an argument that is missing.
    if has_stray_tags && !tool.arguments.keys().all(|key| keys.contains(&**key)) {
        return None;
    }
    let arguments = format!("{{{}}}", members.join(","));
    Some((Call::new(name, arguments), after_call(rest)?))
}

/// The name between `marks` that `text` starts with, and the text after them.
fn word(text: &str, marks: Marks) -> Option<(&str, &str)> {
    let text = text.strip_prefix(marks.open)?;
    let (word, rest) = text.split_at(text.find(['<', '>', '"', '\n']).unwrap_or(text.len()));
    Some((word.trim(), rest.strip_prefix(marks.close)?))
}
