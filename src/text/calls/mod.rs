//! Tools, and the calls to them that a reply holds.

pub mod invocation;
mod json_call;
pub mod reader;
pub mod signature;
mod tag_call;
mod xml_call;

use std::iter;

use serde_json::Value;

/// The strictest templates take no id but one of this many letters and digits.
pub(super) const ID_LENGTH: usize = 9;

#[derive(Clone)]
pub struct Tool {
    pub name: String,
    pub description: String,
    /// The JSON schema of the arguments.
    pub parameters: Value,
}

/// A call in a conversation's history.
#[derive(Clone, Debug, PartialEq)]
pub struct ToolCall {
    pub id: String,
    pub name: String,
    pub arguments: Value,
}

/// A call in a reply.
#[derive(Clone, Debug, PartialEq)]
pub struct Call {
    pub id: String,
    pub name: String,
    /// A JSON object. As text, its numbers keep all their digits.
    pub arguments: String,
}

impl Call {
    pub(super) fn new(name: &str, arguments: String) -> Self {
        Self {
            id: (iter::repeat_with(fastrand::alphanumeric).take(ID_LENGTH)).collect(),
            name: name.into(),
            arguments,
        }
    }
}
