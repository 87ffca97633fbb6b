//! Reads `<function=NAME><parameter=KEY>VALUE</parameter></function>`.
//!
//! Nothing in a value is escaped, and models drop or misspell tags. A tag that is missing is supplied
//! where there is only one place for it. Where a value may have taken in another's text, there is no call.

use std::collections::HashSet;

use serde_json::Value;

use super::Call;
use super::signature::ToolSignature;
use crate::text::syntax::{CLOSE_FUNCTION, CLOSE_PARAMETER, OPEN_FUNCTION, OPEN_PARAMETER};

/// The call that `text` starts with, and the text after it. `closed` says that a closing tag for
/// the whole call follows `text`.
pub(super) fn read<'a>(
    text: &'a str,
    tools: &[ToolSignature],
    closed: bool,
) -> Option<(Call, &'a str)> {
    let (tool, inside) = function(text, tools)?;
    let reader = ValueReader {
        tool,
        tools,
        closed,
    };
    let (mut keys, mut members) = (HashSet::new(), Vec::new());
    let (mut rest, mut has_stray_tags) = (inside.trim_start(), false);
    while let Some((key, inside)) = tag(rest, OPEN_PARAMETER) {
        let value = reader.read(inside)?;
        if !keys.insert(key) || is_split_key(tool, key, inside) {
            return None;
        }
        let types = tool.arguments.get(key).unwrap_or(&tool.further);
        members.push(format!(
            "{}:{}",
            Value::from(key),
            types.json_for(value.text)
        ));
        has_stray_tags |= value.has_stray_tags;
        rest = value.rest;
    }
    let after = (rest.strip_prefix(CLOSE_FUNCTION)).or((closed && rest.is_empty()).then_some(""))?;
    // The stray tags may be what is left of an argument that is missing.
    let is_whole = !has_stray_tags || tool.arguments.keys().all(|key| keys.contains(&**key));
    is_whole.then(|| {
        (
            Call::new(&tool.name, format!("{{{}}}", members.join(","))),
            after,
        )
    })
}

/// The name in the tag that `text` starts with, and the text after the tag.
fn tag<'a>(text: &'a str, opening: &str) -> Option<(&'a str, &'a str)> {
    let text = text.strip_prefix(opening)?;
    let (name, rest) = text.split_at(text.find(['>', '<', '\n'])?);
    Some((name, rest.strip_prefix('>')?))
}

fn function<'a, 't>(
    text: &'a str,
    tools: &'t [ToolSignature],
) -> Option<(&'t ToolSignature, &'a str)> {
    let (name, inside) = tag(text, OPEN_FUNCTION)?;
    Some((tools.iter().find(|tool| tool.name == name)?, inside))
}

/// Whether a stray `>` has cut one of the tool's keys in two, and left its end in the value.
fn is_split_key(tool: &ToolSignature, key: &str, inside: &str) -> bool {
    let end = inside.split('>').next().unwrap_or_default();
    let is_whole = |own: &String| own.starts_with(key) && own.ends_with(end);
    !tool.arguments.contains_key(key) && tool.arguments.keys().any(is_whole)
}

struct ValueReader<'t> {
    tool: &'t ToolSignature,
    tools: &'t [ToolSignature],
    closed: bool,
}

struct WrittenValue<'a> {
    text: &'a str,
    /// From the next tag on.
    rest: &'a str,
    /// Whether it holds tags that look like part of the call.
    has_stray_tags: bool,
}

impl ValueReader<'_> {
    /// `inside` follows a parameter's opening tag.
    fn read<'a>(&self, inside: &'a str) -> Option<WrittenValue<'a>> {
        let first_break = inside.find('\n').unwrap_or(inside.len());
        let is_inline = first_break > 0;
        let (mut nested, mut has_stray_tags) = (0, false);
        for (at, _) in inside.match_indices('<') {
            let (before, here) = inside.split_at(at);
            // Templates give each tag a line, and some models write the whole call on one.
            let fits_layout = before.ends_with('\n') || at < first_break;
            let ending = |rest| WrittenValue {
                text: without_layout(before),
                rest,
                has_stray_tags,
            };
            let unclosed = || (!ends_in_damaged_closer(before)).then(|| ending(here));
            if let Some(after) = here.strip_prefix(CLOSE_PARAMETER) {
                let next = after.trim_start();
                let goes_on = next.starts_with(OPEN_PARAMETER) || next.starts_with(CLOSE_FUNCTION);
                if goes_on || (self.closed && fits_layout && next.is_empty()) {
                    return Some(ending(next));
                }
                match nested {
                    0 => has_stray_tags |= fits_layout || is_inline || after.starts_with('\n'),
                    _ => nested -= 1,
                }
            } else if here.starts_with("<parameter>") || here.starts_with("<parameter ") {
                nested += 1;
            } else if let Some((key, _)) = tag(here, OPEN_PARAMETER) {
                let is_named = self.tool.arguments.contains_key(key);
                match (fits_layout, is_named || self.tool.arguments.is_empty()) {
                    (true, true) => return unclosed(),
                    (true, false) => return None,
                    (false, _) => has_stray_tags |= is_named,
                }
            } else if let Some(after) = here.strip_prefix(CLOSE_FUNCTION) {
                if fits_layout && after.trim_start().is_empty() {
                    return unclosed();
                }
            } else if function(here, self.tools).is_some() {
                return None;
            }
        }
        None
    }
}

fn without_layout(value: &str) -> &str {
    let value = value.strip_prefix('\n').unwrap_or(value);
    value.strip_suffix('\n').unwrap_or(value)
}

/// A closing tag that is cut short, or misspelt in one of its halves, must not pass for text.
fn ends_in_damaged_closer(value: &str) -> bool {
    let value = value.trim_end();
    let end = &value[value.floor_char_boundary(value.len().saturating_sub(16))..];
    let (head, tail) = CLOSE_PARAMETER.split_at(CLOSE_PARAMETER.len() / 2);
    let is_cut = |line: &str| !line.is_empty() && CLOSE_PARAMETER.starts_with(line);
    end.contains(head) || end.contains(tail) || end.lines().last().is_some_and(is_cut)
}
