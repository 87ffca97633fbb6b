//! Reads the JSON files of a folder, as Python writes them.

use std::path::Path;

use super::bad_file;
use crate::error::Result;
use crate::text_file::read_text;

pub(super) fn read_json(path: &Path) -> Result<serde_json::Value> {
    let text = read_text(path)?;
    serde_json::from_str(&text)
        .or_else(|error| serde_json::from_str(&spell_infinities(&text)).map_err(|_| error))
        .map_err(|error| bad_file(path, format!("bad JSON: {error}")))
}

/// Python writes a bare `Infinity`, which is not JSON. This gives it the form that transformers 5 does.
fn spell_infinities(text: &str) -> String {
    let (mut spelled, mut rest) = (String::new(), text);
    let (mut is_quoted, mut is_escaped) = (false, false);
    while let Some(next) = rest.chars().next() {
        let word = ["Infinity", "-Infinity"]
            .into_iter()
            .find(|it| !is_quoted && rest.starts_with(it));
        match word {
            Some(word) => spelled += &format!(r#"{{"__float__":"{word}"}}"#),
            None => spelled.push(next),
        }
        rest = &rest[word.map_or(next.len_utf8(), str::len)..];
        is_quoted ^= next == '"' && !is_escaped;
        is_escaped = next == '\\' && !is_escaped;
    }
    spelled
}
