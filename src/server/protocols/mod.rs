//! The APIs that clients speak, and what their responses have in common.

mod chat;
mod completions;
mod content;
mod controls;
mod envelope;
mod infill;
mod messages;
mod responses;
mod responses_input;
mod tools;

use std::fmt::{self, Display, Write};
use std::iter;

use serde_json::Value;

use super::parameter::Parameter;
use super::refusal::{Refusal, Result};
use super::request::{Request, Update};

pub use chat::Chat;
pub use completions::Completions;
pub use controls::token_ids;
pub use infill::Infill;
pub use messages::Messages;
pub use responses::Responses;

/// One answer in the making. Its events and its body come from the same updates, and so agree.
pub trait Protocol: Sized + Send + 'static {
    fn read(body: &Parameter, model: &str) -> Result<(Request, Self)>;

    fn write(&mut self, choice: usize, update: Update, events: &mut Events);

    /// The JSON response of a request that is not streamed, after the last update.
    fn body(self) -> String;

    /// Writes something that changes nothing. Clients time out on the events that they parse, so a
    /// comment serves only until the answer has started.
    fn keep_alive(&mut self, events: &mut Events);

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

    pub fn is_empty(&self) -> bool {
        self.0.as_ref().is_none_or(String::is_empty)
    }

    /// Otherwise the answer is kept for its body.
    fn are_wanted(&self) -> bool {
        self.0.is_some()
    }

    fn comment(&mut self) {
        self.push(": waiting");
    }

    fn data(&mut self, data: impl Display) {
        self.push(format_args!("data: {data}"));
    }

    /// An event that is named after its `type`.
    fn typed(&mut self, data: Value) {
        let name = data["type"].as_str().unwrap_or_default();
        self.named(name, &data);
    }

    fn named(&mut self, name: &str, data: impl Display) {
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

/// A list that is kept as JSON text, in a fraction of the memory that values would take.
#[derive(Default)]
pub struct JsonList {
    items: String,
}

impl JsonList {
    pub fn push(&mut self, item: impl Display) {
        let comma = if self.items.is_empty() { "" } else { "," };
        write!(self.items, "{comma}{item}").ok();
    }

    fn bytes(&self) -> usize {
        self.items.len()
    }
}

impl Display for JsonList {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "[{}]", self.items)
    }
}

/// The text of a JSON `object` that has members, with one more whose value is JSON text already.
pub fn extended(object: impl ToString, key: &str, value: impl Display) -> String {
    let mut text = object.to_string();
    text.pop();
    write!(text, ",\"{key}\":{value}}}").ok();
    text
}

/// Refuses a parameter that kgen knows but cannot honour, unless it has its `neutral` value.
fn refuse_unless(parameter: Parameter, neutral: Value, remedy: &str) -> Result<()> {
    match parameter.present() {
        Some(it) if *it.value != neutral => Err(it.refusal(&format!("is not supported; {remedy}"))),
        _ => Ok(()),
    }
}
