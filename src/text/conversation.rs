//! A client's conversation, made into a prompt by the model's chat template.

use std::cell::Cell;

use serde_json::{Map, Value, json};

use super::TextSettings;
use super::calls::{CLOSE_CALL, CallSyntax, OPEN_CALL, Tool};
use super::controls::{ControlNames, Fragments};
use super::history::{Clean, PROBE, Support, Turn, cleaned};
use super::json::spaced;
use super::renderers::RendererCommand;
use super::reply::{CLOSE_THOUGHT, OPEN_THOUGHT, Thinking};
use super::template::ChatTemplate;
use crate::error::{Error, Result};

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
        let reasons = content.trim_start().starts_with(OPEN_THOUGHT);
        (self.options.entry("enable_thinking")).or_insert(reasons.into());
        self.opening = content;
        true
    }
}

pub struct ChatFormat {
    template: ChatTemplate,
    /// `None` if the template teaches no syntax that kgen knows. Then kgen teaches JSON in tags.
    own_syntax: Option<CallSyntax>,
    support: Support,
    /// A template may take other histories when it is given tools.
    support_with_tools: Support,
    reasons: bool,
    controls: ControlNames,
}

impl ChatFormat {
    /// A template that runs away ends the process. Some vocabularies make control tokens of a
    /// reply's markers; `text` is told to show those.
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
        let own_syntax = CallSyntax::of_template(source)
            .filter(|&syntax| syntax != CallSyntax::Json || !writes_other_calls(&template));
        let support = Support::probe(own_syntax, |messages| probe(&template, messages, false));
        let format = Self {
            support_with_tools: match own_syntax {
                Some(_) => Support::probe(own_syntax, |it| probe(&template, it, true)),
                None => support,
            },
            support,
            template,
            own_syntax,
            reasons: source.contains(OPEN_THOUGHT) || source.contains(CLOSE_THOUGHT),
            controls: ControlNames::new(&text.tokenizer)?,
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
        if !tools.is_empty() && !self.knows_tools() {
            additions.push(Turn::System(lesson(&std::mem::take(&mut tools))));
        }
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
        let messages = support.messages(systems.iter().chain(&additions).chain(rest), clean);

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
        let end = prompt.trim_end();
        let has_begun = self.reasons && end.ends_with(OPEN_THOUGHT);
        if opening.is_empty() {
            let thinking = match self.reasons && !end.ends_with(CLOSE_THOUGHT) {
                _ if has_begun => Thinking::Begun,
                true => Thinking::Maybe,
                false => Thinking::No,
            };
            return (prompt, thinking);
        }
        let reasons = self.reasons && opening.trim_start().starts_with(OPEN_THOUGHT);
        match (has_begun, reasons) {
            (true, true) => prompt.truncate(end.len() - OPEN_THOUGHT.len()),
            (true, false) => prompt += &format!("\n{CLOSE_THOUGHT}\n\n"),
            (false, _) => {}
        }
        let thinking = match reasons && !opening.contains(CLOSE_THOUGHT) {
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

/// Some templates put a form of their own between the tags that usually hold JSON.
fn writes_other_calls(template: &ChatTemplate) -> bool {
    let function = json!({"name": PROBE, "arguments": {"key": "text"}});
    let call = json!({"id": "123456789", "type": "function", "function": function});
    let messages = json!([
        {"role": "user", "content": "text"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
    ]);
    probe(template, messages, true)
        .is_some_and(|prompt| prompt.contains(PROBE) && !prompt.contains(&format!("\"{PROBE}\"")))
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
