//! A conversation's turns, made into messages that a chat template takes.
//!
//! Templates throw at many histories that clients send, or drop parts of them. Each kind is tried on
//! the template once, and only the kinds that fail are rearranged.

use std::collections::HashMap;

use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::text::calls::{ID_LENGTH, ToolCall, invocation};
use crate::text::json::spaced;
use crate::text::syntax::{CLOSE_CALL, CallSyntax, OPEN_CALL};

/// Stands where a template insists on a turn that the history lacks. Some refuse an empty one.
const FILLER: &str = "(no message)";

pub enum Turn {
    System(String),
    User(String),
    Assistant {
        reasoning: String,
        content: String,
        calls: Vec<ToolCall>,
    },
    ToolResult {
        call_id: String,
        content: String,
    },
}

/// What a template takes.
#[derive(Clone, Copy)]
pub(super) struct Support {
    /// How its model writes calls.
    syntax: CallSyntax,
    system: bool,
    late_system: bool,
    no_user: bool,
    assistant_first: bool,
    assistant_twice: bool,
    calls: bool,
    results: bool,
    any_id: bool,
    several_calls: bool,
    user_after_result: bool,
    result_without_call: bool,
    /// Under which a message holds its reasoning.
    reasoning_key: &'static str,
    /// In a message with calls.
    content_beside_reasoning: bool,
    /// Some templates put it after the calls' results, and end the turn there.
    content_before_results: bool,
}

/// Makes a client's string safe to put in a prompt.
pub(super) type Clean<'a> = &'a dyn Fn(&str) -> String;

pub(super) fn cleaned(value: &Value, clean: Clean) -> Value {
    match value {
        Value::String(text) => clean(text).into(),
        Value::Array(items) => items.iter().map(|item| cleaned(item, clean)).collect(),
        Value::Object(entries) => (entries.iter())
            .map(|(key, value)| (clean(key), cleaned(value, clean)))
            .collect(),
        other => other.clone(),
    }
}

/// The name of the function that probes call, and a word that no template has.
pub const PROBE: &str = "kgen_probe";
/// Ends each result of a probe.
const RESULT_PROBE: &str = "kgen_result";

impl Support {
    /// `render` gives the template's prompt for some messages. `syntax` is the one that it teaches,
    /// if kgen knows it.
    pub fn probe(syntax: Option<CallSyntax>, render: impl Fn(Value) -> Option<String>) -> Self {
        let mut support = Self {
            syntax: syntax.unwrap_or(CallSyntax::Json),
            system: true,
            late_system: true,
            no_user: true,
            assistant_first: true,
            assistant_twice: true,
            calls: syntax.is_some(),
            results: syntax.is_some(),
            any_id: false,
            several_calls: true,
            user_after_result: true,
            result_without_call: true,
            reasoning_key: "reasoning_content",
            content_beside_reasoning: true,
            content_before_results: true,
        };
        // A turn is a letter: system, user, assistant, one call, two calls, a call after a thought, a call
        // after content, a call after both, or a result. A capital marks a turn whose text must reach
        // the prompt.
        let takes = |support: Self, turns: &str| {
            let history: Vec<_> = turns.chars().map(probe_turn).collect();
            let marked = turns.chars().filter(char::is_ascii_uppercase).count();
            render(support.messages(history.iter(), &|text| text.into()))
                .is_some_and(|prompt| prompt.matches(PROBE).count() >= marked)
        };
        // A template that takes nothing gets each history as it is, and can tell what it wants.
        if !takes(support, "u") {
            return support;
        }
        support.system = takes(support, "Su");
        support.late_system = support.system && takes(support, "uSu");
        support.no_user = takes(support, "S");
        support.assistant_first = takes(support, "Au");
        support.assistant_twice = takes(support, "uAAu");
        if syntax.is_some() {
            support.results = takes(support, "ucR")
                || takes(
                    Self {
                        calls: false,
                        ..support
                    },
                    "ucR",
                );
            support.calls = takes(support, "uCr");
            support.any_id = takes(
                Self {
                    any_id: true,
                    ..support
                },
                "ucr",
            );
            support.several_calls = takes(support, "uDrr");
            support.user_after_result = takes(support, "ucrU");
            support.result_without_call = takes(support, "uR");
            let other = Self {
                reasoning_key: "thinking",
                ..support
            };
            if !takes(support, "uTr") && takes(other, "uTr") {
                support = other;
            }
            support.content_beside_reasoning = takes(support, "ubr") || !takes(support, "utr");
            let history = Vec::from_iter("uKr".chars().map(probe_turn));
            let prompt =
                render(support.messages(history.iter(), &|text| text.into())).unwrap_or_default();
            support.content_before_results = prompt
                .split_once(PROBE)
                .is_none_or(|it| !it.0.contains(RESULT_PROBE));
        }
        support
    }

    pub fn messages<'a>(&self, turns: impl Iterator<Item = &'a Turn>, clean: Clean) -> Value {
        let mut messages = self.with_known_roles(turns);
        if !self.several_calls {
            messages = one_call_each(messages);
        }
        let messages = self.in_order(messages);
        (messages.iter().map(|message| self.written(message, clean))).collect()
    }

    /// What the template has no role for is said by the user, in place: moving it to the top would
    /// change the prompt's start, and so lose its cache.
    fn with_known_roles<'a>(&self, turns: impl Iterator<Item = &'a Turn>) -> Vec<Message<'a>> {
        let mut messages: Vec<Message> = Vec::new();
        for turn in turns {
            let last = messages.last();
            let takes_system = match messages.iter().all(|it| it.role == Role::System) {
                true => self.system,
                false => self.late_system,
            };
            let takes_result = self.results
                && (self.result_without_call || last.is_some_and(Message::is_in_tool_use));
            let message = match turn {
                Turn::System(text) if takes_system => Message::new(Role::System, text),
                Turn::System(text) | Turn::User(text) => Message::new(Role::User, text),
                Turn::ToolResult { call_id, content } if takes_result => Message {
                    call_id,
                    ..Message::new(Role::Tool, content)
                },
                Turn::ToolResult { content, .. } => {
                    let text = format!("<tool_response>\n{content}\n</tool_response>");
                    Message::new(Role::User, &text)
                }
                Turn::Assistant {
                    reasoning,
                    content,
                    calls,
                } => Message {
                    reasoning: reasoning.clone(),
                    calls: calls.iter().collect(),
                    ..Message::new(Role::Assistant, content)
                },
            };
            // Many templates insist that roles alternate.
            let joins = match message.role {
                Role::System | Role::User => true,
                Role::Assistant => !self.assistant_twice,
                Role::Tool => false,
            };
            match messages.last_mut() {
                Some(last) if joins && last.role == message.role => last.absorb(message),
                _ => messages.push(message),
            }
        }
        messages
    }

    /// Adds the turns that the template insists on.
    fn in_order<'a>(&self, mut messages: Vec<Message<'a>>) -> Vec<Message<'a>> {
        let lacks_user = !self.no_user && messages.iter().all(|it| it.role != Role::User);
        let first = messages.iter().position(|it| it.role != Role::System);
        match first {
            None if lacks_user => messages.iter_mut().for_each(|it| it.role = Role::User),
            Some(at)
                if lacks_user || (messages[at].role != Role::User && !self.assistant_first) =>
            {
                messages.insert(at, Message::new(Role::User, FILLER));
            }
            _ => {}
        }
        let mut ordered: Vec<Message> = Vec::new();
        for message in messages {
            let interrupts = |last: &Message| {
                message.role == Role::User
                    && (last.role == Role::Tool || (self.calls && last.is_in_tool_use()))
            };
            if !self.user_after_result && ordered.last().is_some_and(interrupts) {
                ordered.push(Message::new(Role::Assistant, FILLER));
            }
            ordered.push(message);
        }
        ordered
    }

    fn written(&self, message: &Message, clean: Clean) -> Value {
        let id = |id: &str| match self.any_id {
            true => clean(id),
            false => short_id(id),
        };
        let mut written = json!({"role": message.role.name()});
        if message.role == Role::Tool {
            written["tool_call_id"] = id(message.call_id).into();
        }
        let mut content = clean(&message.content);
        let function = |call: &&ToolCall| {
            let mut function = json!({"name": clean(&call.name)});
            function["arguments"] = cleaned(&call.arguments, clean);
            function
        };
        if !self.calls && !message.calls.is_empty() {
            let functions = message.calls.iter().map(function);
            content += &match self.syntax {
                CallSyntax::List(marker) => marker.to_owned() + &spaced(&functions.collect()),
                CallSyntax::Invocations(syntax) => invocation::write(functions, syntax),
                _ => functions
                    .map(|it| format!("\n{OPEN_CALL}\n{}\n{CLOSE_CALL}", spaced(&it)))
                    .collect(),
            };
            content = content.trim_start().into();
        }
        let mut reasoning = clean(&message.reasoning);
        let fits = (self.content_beside_reasoning || reasoning.is_empty())
            && (self.content_before_results || !self.calls);
        if !fits && !message.calls.is_empty() {
            append(&mut reasoning, &std::mem::take(&mut content));
        }
        written["content"] = content.into();
        if !reasoning.is_empty() {
            written[self.reasoning_key] = reasoning.into();
        }
        if self.calls && !message.calls.is_empty() {
            let entry = |call: &&ToolCall| {
                let mut entry = json!({"id": id(&call.id), "type": "function"});
                entry["function"] = function(call);
                entry
            };
            written["tool_calls"] = message.calls.iter().map(entry).collect();
        }
        written
    }
}

fn probe_turn(letter: char) -> Turn {
    let text = match letter.is_ascii_uppercase() {
        true => PROBE,
        false => "text",
    };
    let call = |name: &str| ToolCall {
        id: "call_of_a_client".into(),
        name: name.into(),
        arguments: json!({"key": "text"}),
    };
    let assistant = |reasoning: &str, content: &str, calls| Turn::Assistant {
        reasoning: reasoning.into(),
        content: content.into(),
        calls,
    };
    match letter.to_ascii_lowercase() {
        's' => Turn::System(text.into()),
        'u' => Turn::User(text.into()),
        'a' => assistant("", text, Vec::new()),
        'c' => assistant("", "", vec![call(text)]),
        'd' => assistant("", "", vec![call("text"), call(text)]),
        't' => assistant(text, "", vec![call("text")]),
        'k' => assistant("", text, vec![call("text")]),
        'b' => assistant(text, text, vec![call("text")]),
        _ => Turn::ToolResult {
            call_id: call(text).id,
            content: format!("{text} {RESULT_PROBE}"),
        },
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Role {
    System,
    User,
    Assistant,
    Tool,
}

impl Role {
    fn name(self) -> &'static str {
        match self {
            Self::System => "system",
            Self::User => "user",
            Self::Assistant => "assistant",
            Self::Tool => "tool",
        }
    }
}

struct Message<'a> {
    role: Role,
    content: String,
    reasoning: String,
    calls: Vec<&'a ToolCall>,
    /// Of the call that a tool's message answers.
    call_id: &'a str,
}

impl Message<'_> {
    fn new(role: Role, content: &str) -> Self {
        Self {
            role,
            content: content.into(),
            reasoning: String::new(),
            calls: Vec::new(),
            call_id: "",
        }
    }

    fn is_in_tool_use(&self) -> bool {
        self.role == Role::Tool || !self.calls.is_empty()
    }

    fn absorb(&mut self, next: Self) {
        append(&mut self.content, &next.content);
        append(&mut self.reasoning, &next.reasoning);
        self.calls.extend(next.calls);
    }
}

fn append(text: &mut String, paragraph: &str) {
    if !text.is_empty() && !paragraph.is_empty() {
        *text += "\n\n";
    }
    *text += paragraph;
}

/// Gives each call a message of its own, which its result follows.
fn one_call_each(messages: Vec<Message>) -> Vec<Message> {
    let (mut split, mut messages) = (Vec::new(), messages.into_iter().peekable());
    while let Some(mut message) = messages.next() {
        if message.calls.len() < 2 {
            split.push(message);
            continue;
        }
        let calls = std::mem::take(&mut message.calls);
        let places: HashMap<&str, usize> = (calls.iter().map(|it| &*it.id).zip(0..)).collect();
        let has_ids = places.len() == calls.len();
        let mut rounds: Vec<Vec<Message>> = calls.iter().map(|_| Vec::new()).collect();
        for order in 0.. {
            let Some(result) = messages.next_if(|it| it.role == Role::Tool) else {
                break;
            };
            let place = places.get(result.call_id).filter(|_| has_ids);
            rounds[place.map_or(order.min(calls.len() - 1), |&it| it)].push(result);
        }
        let mut first = Some(message);
        for (call, results) in calls.into_iter().zip(rounds) {
            let mut message = (first.take()).unwrap_or_else(|| Message::new(Role::Assistant, ""));
            message.calls.push(call);
            split.push(message);
            split.extend(results);
        }
    }
    split
}

/// The same for the same id, so that a result finds its call and a prompt its cache.
fn short_id(id: &str) -> String {
    match id.len() == ID_LENGTH && id.bytes().all(|byte| byte.is_ascii_alphanumeric()) {
        true => id.into(),
        false => format!("{:x}", Sha256::digest(id))[..ID_LENGTH].into(),
    }
}
