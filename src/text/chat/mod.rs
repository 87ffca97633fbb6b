//! A client's conversation, made into a prompt by the model's chat template.

pub mod history;
mod jinja;
pub mod renderers;
pub mod template;
mod watchdog;

use std::cell::Cell;
use std::path::Path;

use serde_json::{Map, Value, json};

use super::TextSettings;
use super::calls::{Tool, invocation};
use super::controls::{ControlNames, Fragments};
use super::json::spaced;
use super::reply::{Piece, ReplyParser, Thinking};
use super::syntax::{CLOSE_CALL, CallSyntax, Marks, OPEN_CALL, ReplySyntax, THINK};
use crate::error::{Error, Result};
use crate::text_file::read_text;
use history::{Clean, PROBE, Support, Turn, cleaned};
use renderers::RendererCommand;
use template::ChatTemplate;

#[derive(Default)]
pub struct Conversation {
    pub turns: Vec<Turn>,
    pub tools: Vec<Tool>,
    /// What the reply should draw on, each with keys such as `title` and `text`.
    pub documents: Vec<Value>,
    /// Further variables for the template, such as `enable_thinking`.
    pub options: Map<String, Value>,
    /// How the reply begins.
    pub opening: String,
}

impl Conversation {
    /// Makes a last message of the assistant's the opening of the reply, if there is one without calls.
    pub fn continue_last_message(&mut self) -> bool {
        let is_open =
            |it: &mut Turn| matches!(it, Turn::Assistant { calls, .. } if calls.is_empty());
        let Some(Turn::Assistant { content, .. }) = self.turns.pop_if(is_open) else {
            return false;
        };
        // Otherwise the message has left no place for reasoning.
        let reasons = content.trim_start().starts_with(THINK.open);
        (self.options.entry("enable_thinking")).or_insert(reasons.into());
        self.opening = content;
        true
    }
}

pub struct ChatFormat {
    template: ChatTemplate,
    syntax: ReplySyntax,
    /// False if the template teaches no syntax of calls that kgen knows. Then kgen teaches JSON in tags.
    knows_tools: bool,
    support: Support,
    /// A template may take other histories when it is given tools.
    support_with_tools: Support,
    reasons: bool,
    controls: ControlNames,
}

impl ChatFormat {
    /// A template that runs away ends the process. Some vocabularies make control tokens of a
    /// reply's markers; `text` is told to show those, and not to stop at them.
    pub fn new(source: &str, text: &mut TextSettings) -> Result<Self> {
        Self::with_renderer(source, text, None)
    }

    /// With a `renderer`, a template that runs away fails only the prompt that it was making.
    pub fn with_renderer(
        source: &str,
        text: &mut TextSettings,
        renderer: Option<RendererCommand>,
    ) -> Result<Self> {
        let template = ChatTemplate::new(source, text.special_tokens.clone(), renderer)?;
        let own_syntax = CallSyntax::of_template(source).filter(|&it| writes_as(&template, it));
        let calls = own_syntax.unwrap_or(CallSyntax::Json);
        let with_reasoning = ReplySyntax::with_reasoning(source, calls);
        let support = Support::probe(own_syntax, |messages| probe(&template, messages, false));
        let format = Self {
            support_with_tools: match own_syntax {
                Some(_) => Support::probe(own_syntax, |it| probe(&template, it, true)),
                None => support,
            },
            support,
            template,
            syntax: with_reasoning.unwrap_or(calls.into()),
            knows_tools: own_syntax.is_some(),
            reasons: with_reasoning.is_some(),
            controls: ControlNames::new(&text.tokenizer)?,
        };
        for marker in format.syntax.markers() {
            text.tokenizer.reveal(marker);
        }
        if let Some(channels) = format.syntax.channels() {
            let token = |name: &str| text.tokenizer.named(name);
            text.stop_tokens
                .retain(|&it| Some(it) != token(channels.end));
            (text.stop_tokens).extend(channels.stops.iter().filter_map(|name| token(name)));
        }
        if let CallSyntax::Invocations(it) = calls {
            (text.stop_tokens).extend(it.stop.and_then(|name| text.tokenizer.named(name)));
        }
        Ok(format)
    }

    /// For a template from the user's file at `path`. Jinja takes a mistyped name for an empty value.
    pub fn expect_message_shown(&self, path: &Path) -> Result<()> {
        let asked = |text| {
            probe(
                &self.template,
                json!([{"role": "user", "content": text}]),
                false,
            )
        };
        match asked(PROBE).is_some_and(|it| Some(it) == asked("text")) {
            true => Err(Error::Usage(format!(
                "{} leaves the user's message out of the prompt; make it print the `content` of \
                 each of `messages`",
                path.display()
            ))),
            false => Ok(()),
        }
    }

    pub fn knows_tools(&self) -> bool {
        self.knows_tools
    }

    pub fn syntax(&self) -> ReplySyntax {
        self.syntax
    }

    /// Whether the template has any use for a variable of this name.
    pub fn reads(&self, variable: &str) -> bool {
        self.template.source().contains(variable)
    }

    /// The prompt for the next reply. Only the template can put control tokens in it.
    pub fn render(&self, conversation: &Conversation) -> Result<(String, Thinking)> {
        let defused = |text: &str| self.controls.defused(text);
        let first = self.prompt(self.variables(conversation, &defused))?;

        // A template that writes `<` ~ key ~ `>` makes a name of a key that holds none. A break can
        // also mislead a template's tests, so the prompt with more breaks counts only if it undoes a name.
        let fragments = Fragments::of(self.controls.found_in(&first));
        let has_fragments = Cell::new(false);
        let variables = self.variables(conversation, &|text| {
            let text = defused(text);
            let sealed = fragments.sealed(&text);
            has_fragments.set(has_fragments.get() || sealed.is_some());
            sealed.unwrap_or(text)
        });
        let names = |prompt: &str| self.controls.found_in(prompt).count();
        let second = has_fragments.get().then(|| self.prompt(variables));
        let second = second.transpose()?.filter(|it| names(it) != names(&first));
        Ok(self.opened(second.unwrap_or(first), &defused(&conversation.opening)))
    }

    fn prompt(&self, variables: Map<String, Value>) -> Result<String> {
        self.template.render(variables).map_err(|error| {
            Error::Usage(format!("the chat template refused the messages: {error}"))
        })
    }

    /// Absent `tools` and `documents` are `None`: that is how transformers passes them, and templates
    /// can tell it from undefined.
    fn variables(&self, conversation: &Conversation, clean: Clean) -> Map<String, Value> {
        let describe = |tool: &Tool| {
            let function =
                json!({"name": clean(&tool.name), "description": clean(&tool.description)});
            let mut described = json!({"type": "function", "function": function});
            described["function"]["parameters"] = cleaned(&tool.parameters, clean);
            described
        };
        let mut tools: Vec<_> = conversation.tools.iter().map(describe).collect();
        let documents = conversation.documents.iter();
        let mut documents: Vec<_> = documents.map(|it| cleaned(it, clean)).collect();

        // What the template has no place for goes in the system message.
        let mut additions = Vec::new();
        let has_calls = !tools.is_empty() && self.knows_tools();
        let is_taught =
            self.knows_tools() && (self.reads("tools") || self.syntax.channels().is_some());
        let lesson = (!tools.is_empty() && !is_taught)
            .then(|| lesson(&std::mem::take(&mut tools), self.syntax.calls));
        additions.extend(lesson.clone().map(Turn::System));
        // The lesson's tools are clean already, and its marks may be control tokens.
        let clean_around_lesson = |text: &str| match lesson
            .as_ref()
            .and_then(|it| Some((it, text.split_once(it)?)))
        {
            Some((lesson, (before, after))) if has_calls => clean(before) + lesson + &clean(after),
            _ => clean(text),
        };
        if !documents.is_empty() && !self.reads("documents") {
            let list: Vec<_> = documents.drain(..).map(|it| spaced(&it)).collect();
            let text = format!("Draw on these documents:\n{}", list.join("\n"));
            additions.push(Turn::System(text));
        }
        let turns = &conversation.turns;
        let systems = turns.iter().take_while(|it| matches!(it, Turn::System(_)));
        let (systems, rest) = turns.split_at(systems.count());
        let support = match tools.is_empty() {
            true => &self.support,
            false => &self.support_with_tools,
        };
        let messages = support.messages(
            systems.iter().chain(&additions).chain(rest),
            &clean_around_lesson,
        );

        let listed = |list: Vec<Value>| Value::from(Some(list).filter(|it| !it.is_empty()));
        let mut variables = Map::from_iter([("documents".into(), listed(documents))]);
        for (name, value) in &conversation.options {
            variables.insert(name.clone(), cleaned(value, clean));
        }
        variables.insert("messages".into(), messages);
        variables.insert("tools".into(), listed(tools));
        variables
    }

    /// The prompt with the reply's `opening`, and whether reasoning follows it.
    fn opened(&self, mut prompt: String, opening: &str) -> (String, Thinking) {
        match self.syntax.channels() {
            Some(_) if opening.is_empty() => return (prompt, Thinking::Maybe),
            Some(channels) => return (prompt + channels.answer + opening, Thinking::No),
            None => {}
        }
        let Marks { open, close } = self.syntax.thought;
        let end = prompt.trim_end();
        let has_begun = self.reasons && end.ends_with(open);
        if opening.is_empty() {
            let thinking = match self.reasons && !end.ends_with(close) {
                _ if has_begun => Thinking::Begun,
                true => Thinking::Maybe,
                false => Thinking::No,
            };
            return (prompt, thinking);
        }
        let reasons = self.reasons && opening.trim_start().starts_with(open);
        match (has_begun, reasons) {
            (true, true) => prompt.truncate(end.len() - open.len()),
            (true, false) => prompt += &format!("\n{close}\n\n"),
            (false, _) => {}
        }
        let thinking = match reasons && !opening.contains(close) {
            true => Thinking::Begun,
            false => Thinking::No,
        };
        (prompt + opening, thinking)
    }
}

fn probe(template: &ChatTemplate, messages: Value, with_tools: bool) -> Option<String> {
    let key = json!({"type": "string", "description": "text"});
    let parameters = json!({"type": "object", "properties": {"key": key}, "required": ["key"]});
    let function = json!({"name": "text", "description": "text", "parameters": parameters});
    let tools = with_tools.then(|| json!([{"type": "function", "function": function}]));
    let variables = [
        ("documents", Value::Null),
        ("messages", messages),
        ("tools", tools.into()),
    ];
    let variables = variables.map(|(name, value)| (name.into(), value));
    template.render(Map::from_iter(variables)).ok()
}

/// A template that a user has saved by itself.
pub fn read_template(path: &Path) -> Result<String> {
    let source = read_text(path)?;
    match serde_json::from_str::<Map<String, Value>>(&source) {
        Ok(_) => Err(Error::Usage(format!(
            "{} is JSON, not a Jinja template; save the text of its `chat_template` as a file",
            path.display()
        ))),
        Err(_) => Ok(source),
    }
}

/// Whether the template writes a call in `syntax`. Some put a form of their own between the same tags.
fn writes_as(template: &ChatTemplate, syntax: CallSyntax) -> bool {
    let function = json!({"name": PROBE, "arguments": {"key": "text"}});
    let call = json!({"id": "123456789", "type": "function", "function": function});
    let messages = json!([
        {"role": "user", "content": "text"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
    ]);
    let Some(prompt) = probe(template, messages, true).filter(|it| it.contains(PROBE)) else {
        return true;
    };
    match syntax {
        CallSyntax::Json => prompt.contains(&format!("\"{PROBE}\"")),
        CallSyntax::Tags(_) | CallSyntax::Invocations(_) => {
            let tool = Tool {
                name: PROBE.into(),
                description: String::new(),
                parameters: Value::Null,
            };
            let pieces = ReplyParser::new(Thinking::No, syntax, [tool]).finish(&prompt);
            pieces.iter().any(|it| matches!(it, Piece::Call(_)))
        }
        _ => true,
    }
}

fn lesson(tools: &[Value], syntax: CallSyntax) -> String {
    let list: Vec<_> = tools.iter().map(|tool| spaced(&tool["function"])).collect();
    if let CallSyntax::Invocations(syntax) = syntax {
        let example = json!({"name": "function_name", "arguments": {"argument_name": "value"}});
        return format!(
            "You can call these functions:\n{}\n\nTo call one, write:\n{}",
            list.join("\n"),
            invocation::write([example].into_iter(), syntax)
        );
    }
    format!(
        "You can call these functions:\n{}\n\nTo call one, write:\n{OPEN_CALL}\n\
         {{\"name\": \"the function's name\", \"arguments\": {{...}}}}\n{CLOSE_CALL}\n\
         Its result will come in <tool_response> tags.",
        list.join("\n")
    )
}
