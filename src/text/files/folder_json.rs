//! Reads a folder's small files, any of which may be missing.

use std::fmt::Display;
use std::io::ErrorKind;
use std::path::Path;

use serde_json::Value;

use crate::error::{Error, Result};
use crate::text_file::read_text;

pub(super) fn optional_text(path: &Path) -> Result<Option<String>> {
    match read_text(path) {
        Err(Error::Io { source, .. }) if source.kind() == ErrorKind::NotFound => Ok(None),
        result => result.map(Some),
    }
}

/// A missing file is null, in which every key is null too.
pub(super) fn optional_json(path: &Path) -> Result<Value> {
    match optional_text(path)? {
        Some(text) => serde_json::from_str(&text).map_err(damaged(path)),
        None => Ok(Value::Null),
    }
}

pub(super) fn damaged<E: Display>(path: &Path) -> impl FnOnce(E) -> Error {
    move |cause| {
        let path = path.display();
        Error::Model(format!("{path} is damaged: {cause}; download it again"))
    }
}

/// A special token is a string, or an object with its `content`.
pub(super) fn token_name(token: &Value) -> Option<String> {
    let name = token.as_str().or_else(|| token["content"].as_str());
    name.map(Into::into)
}
