//! A client's conversation, made into a prompt that the model's chat template accepts.

use regex::Regex;
use serde_json::{Map, Value, json};

use super::TextSettings;
use super::calls::{CLOSE_CALL, CallSyntax, OPEN_CALL, Tool, ToolCall};
use super::json::spaced;
use super::reply::{CLOSE_THOUGHT, OPEN_THOUGHT, Thinking};
use super::template::ChatTemplate;
use super::tokenizer::NAME_BREAK;
use crate::error::{Error, Result};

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

#[derive(Default)]
pub struct Conversation {
    pub turns: Vec<Turn>,
    pub tools: Vec<Tool>,
    /// Further variables for the template, such as `enable_thinking`.
    pub options: Map<String, Value>,
    /// How the reply begins.
    pub opening: String,
}

pub struct ChatFormat {
    template: ChatTemplate,
    /// `None` if the template teaches no syntax that kgen knows. Then kgen teaches JSON in tags.
    own_syntax: Option<CallSyntax>,
    writes_past_calls: bool,
    takes_late_system: bool,
    reasons: bool,
    control_names: Option<Regex>,
}

impl ChatFormat {
    /// Some vocabularies make control tokens of a reply's markers; `text` is told to show those.
    pub fn new(source: &str, text: &mut TextSettings) -> Result<Self> {
        let template = ChatTemplate::new(source, text.special_tokens.clone())?;
        let names: Vec<_> = text.tokenizer.control_names().map(regex::escape).collect();
        let control_names = (!names.is_empty()).then(|| Regex::new(&names.join("|")));
        let control_names = control_names.transpose().map_err(|error| {
            Error::Model(format!("cannot search for the control tokens: {error}"))
        })?;
        let own_syntax = CallSyntax::of_template(source);
        let format = Self {
            takes_late_system: takes_late_system(&template),
            template,
            own_syntax,
            writes_past_calls: own_syntax.is_some() && source.contains("tool_calls"),
            reasons: source.contains(OPEN_THOUGHT) || source.contains(CLOSE_THOUGHT),
            control_names,
        };
        let thought = [OPEN_THOUGHT, CLOSE_THOUGHT].map(Some);
        let call = [format.syntax().opener(), format.syntax().closer()];
        for marker in thought.into_iter().chain(call).flatten() {
            text.tokenizer.reveal(marker);
        }
        Ok(format)
    }

    pub fn knows_tools(&self) -> bool {
        self.own_syntax.is_some()
    }

    pub fn syntax(&self) -> CallSyntax {
        self.own_syntax.unwrap_or(CallSyntax::Json)
    }

    /// The prompt for the next reply. Only the template can put control tokens in it.
    pub fn render(&self, conversation: &Conversation) -> Result<(String, Thinking)> {
        let tools = conversation.tools.iter().map(|tool| {
            json!({"type": "function", "function": {
                "name": tool.name, "description": tool.description, "parameters": tool.parameters,
            }})
        });
        let mut tools: Vec<_> = tools.map(|tool| self.defused(tool)).collect();
        let lesson = (!tools.is_empty() && !self.knows_tools())
            .then(|| Turn::System(lesson(&std::mem::take(&mut tools))));
        let turns = &conversation.turns;
        let systems = turns.iter().take_while(|it| matches!(it, Turn::System(_)));
        let (systems, rest) = turns.split_at(systems.count());
        let messages = self.messages(systems.iter().chain(&lesson).chain(rest));

        let tools = Some(tools).filter(|tools| !tools.is_empty());
        let options = (conversation.options.iter())
            .map(|(name, value)| (name.clone(), self.defused(value.clone())))
            .collect();
        let rendered = (self.template).render(messages, tools.into(), options);
        let prompt = rendered.map_err(|error| {
            Error::Usage(format!("the chat template refused the messages: {error}"))
        })? + &self.defused_text(&conversation.opening);
        let end = prompt.trim_end();
        let thinking = if self.reasons && end.ends_with(OPEN_THOUGHT) {
            Thinking::Begun
        } else if self.reasons && !end.ends_with(CLOSE_THOUGHT) && conversation.opening.is_empty() {
            Thinking::Maybe
        } else {
            Thinking::No
        };
        Ok((prompt, thinking))
    }

    /// What the template has no role for is said by the user, in place: moving it to the top would
    /// change the prompt's start, and so lose its cache.
    fn messages<'a>(&self, turns: impl Iterator<Item = &'a Turn>) -> Value {
        let mut messages: Vec<Value> = Vec::new();
        let mut at_start = true;
        for turn in turns {
            at_start &= matches!(turn, Turn::System(_));
            let (role, content) = match turn {
                Turn::System(text) if at_start || self.takes_late_system => {
                    ("system", text.clone())
                }
                Turn::System(text) | Turn::User(text) => ("user", text.clone()),
                Turn::ToolResult { content, .. } if !self.knows_tools() => {
                    let content = format!("<tool_response>\n{content}\n</tool_response>");
                    ("user", content)
                }
                Turn::ToolResult { call_id, content } => {
                    let message =
                        json!({"role": "tool", "tool_call_id": call_id, "content": content});
                    messages.push(self.defused(message));
                    continue;
                }
                Turn::Assistant {
                    reasoning,
                    content,
                    calls,
                } => {
                    messages.push(self.assistant(reasoning, content, calls));
                    continue;
                }
            };
            let content = self.defused_text(&content);
            // Many templates insist that roles alternate.
            let same = messages.last_mut().filter(|last| last["role"] == role);
            match same.map(|last| &mut last["content"]) {
                Some(Value::String(earlier)) => earlier.extend(["\n\n", &content]),
                _ => messages.push(json!({"role": role, "content": content})),
            }
        }
        messages.into()
    }

    fn assistant(&self, reasoning: &str, content: &str, calls: &[ToolCall]) -> Value {
        let content = self.defused_text(content);
        let mut message = json!({"role": "assistant", "content": content});
        if !reasoning.is_empty() {
            message["reasoning_content"] = self.defused_text(reasoning).into();
        }
        if calls.is_empty() {
            return message;
        }
        let function =
            |call: &ToolCall| self.defused(json!({"name": call.name, "arguments": call.arguments}));
        if self.writes_past_calls {
            let entry = |call: &ToolCall| json!({"id": self.defused_text(&call.id), "type": "function", "function": function(call)});
            message["tool_calls"] = calls.iter().map(entry).collect();
        } else {
            let functions = calls.iter().map(function);
            let written = match self.syntax() {
                CallSyntax::List(marker) => marker.to_owned() + &spaced(&functions.collect()),
                _ => functions
                    .map(|it| format!("\n{OPEN_CALL}\n{}\n{CLOSE_CALL}", spaced(&it)))
                    .collect(),
            };
            message["content"] = (content + &written).trim_start().into();
        }
        message
    }

    fn defused(&self, value: Value) -> Value {
        match value {
            Value::String(text) => self.defused_text(&text).into(),
            Value::Array(items) => items.into_iter().map(|item| self.defused(item)).collect(),
            Value::Object(entries) => (entries.into_iter())
                .map(|(key, value)| (self.defused_text(&key), self.defused(value)))
                .collect(),
            other => other,
        }
    }

    /// Breaks each control token's name after its first character.
    fn defused_text(&self, mut text: &str) -> String {
        let mut defused = String::with_capacity(text.len());
        while let Some(name) = self.control_names.as_ref().and_then(|it| it.find(text)) {
            let (before, after) = text.split_at(text.ceil_char_boundary(name.start() + 1));
            defused += before;
            defused.push(NAME_BREAK);
            text = after;
        }
        defused + text
    }
}

/// Some templates throw at a system message that is not the first, and some drop it.
fn takes_late_system(template: &ChatTemplate) -> bool {
    const PROBE: &str = "a late instruction";
    let turns = [("user", "a"), ("system", PROBE), ("user", "b")];
    let messages = turns.map(|(role, content)| json!({"role": role, "content": content}));
    let prompt = template.render(json!(messages), Value::Null, Map::new());
    prompt.is_ok_and(|prompt| prompt.contains(PROBE))
}

fn lesson(tools: &[Value]) -> String {
    let list: Vec<_> = tools.iter().map(|tool| spaced(&tool["function"])).collect();
    format!(
        "You can call these functions:\n{}\n\nTo call one, write:\n{OPEN_CALL}\n\
         {{\"name\": \"the function's name\", \"arguments\": {{...}}}}\n{CLOSE_CALL}\n\
         Its result will come in <tool_response> tags.",
        list.join("\n")
    )
}
