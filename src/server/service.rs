//! A loaded model as the HTTP side sees it. It turns a request into a job for the engine's thread.

use std::sync::mpsc::Sender;
use std::sync::{Arc, Mutex, OnceLock};

use llguidance::Matcher;

use super::refusal::{Refusal, Result};
use super::request::{Chat, Input, Request, ToolChoice};
use super::worker::Command;
use crate::engine::{Engine, Statistics};
use crate::sampling::Sampling;
use crate::text::{
    CallSyntax, ChatFormat, Grammar, Grammars, Picker, ReplyParser, StopStrings, TextSettings,
    Thinking,
};

pub struct Model {
    pub name: String,
    pub text: TextSettings,
    /// `None` for a model with no chat template.
    pub format: Option<ChatFormat>,
}

pub struct Service {
    pub model: Model,
    pub context: usize,
    vocabulary: usize,
    longest_token: usize,
    /// Indexing a large vocabulary takes a second, so it waits for the first schema.
    grammars: OnceLock<crate::error::Result<Grammars>>,
    pub commands: Sender<Command>,
    pub statistics: Arc<Mutex<Statistics>>,
}

/// A request that has passed every check.
pub struct Prepared {
    pub prompt: Vec<u32>,
    pub sampling: Sampling,
    pub limit: Option<usize>,
    pub picker: Option<Picker>,
    pub stops: StopStrings,
    pub reply: Reply,
}

/// How generated text is read.
pub struct Reply {
    /// Whether it starts a message, and does not continue a text.
    pub is_message: bool,
    pub parser: ReplyParser,
    pub several_calls: bool,
}

impl Reply {
    fn plain() -> Self {
        Self {
            is_message: false,
            parser: ReplyParser::new(Thinking::No, CallSyntax::Json, Vec::new()),
            several_calls: true,
        }
    }
}

impl Service {
    pub fn new(model: Model, engine: &Engine, commands: Sender<Command>) -> Self {
        Self {
            context: engine.context(),
            vocabulary: engine.vocabulary(),
            longest_token: model.text.tokenizer.longest_name(),
            model,
            grammars: OnceLock::new(),
            commands,
            statistics: Arc::default(),
        }
    }

    /// Takes as long as the prompt is, so it belongs on a thread that may block.
    pub fn prepare(&self, Request { input, controls }: Request) -> Result<Prepared> {
        let (prompt, reply, matcher) = match input {
            Input::Chat(chat) => self.prepare_chat(*chat)?,
            Input::Text(text) => (self.encode(&text)?, Reply::plain(), None),
            Input::Tokens(tokens) => (self.fitting(tokens)?, Reply::plain(), None),
        };
        if prompt.is_empty() {
            return Err(Refusal::invalid("the prompt is empty"));
        }
        let biased = controls.adjustments.bias.iter().map(|(token, _)| token);
        let vocabulary = self.vocabulary;
        if let Some(token) = (prompt.iter().chain(biased)).find(|&&it| it as usize >= vocabulary) {
            return Err(Refusal::invalid(format!(
                "token {token} is outside the model's vocabulary of {vocabulary} tokens"
            )));
        }
        let seed = controls.seed.unwrap_or_else(|| fastrand::u64(..));
        let settings = controls.sampling.resolve(self.model.text.sampling, seed)?;
        let (mut adjustments, alternatives) = (controls.adjustments, controls.alternatives);
        adjustments.repetition = settings.repetition_penalty;
        let sampling = settings.draw;
        Ok(Prepared {
            picker: Picker::if_needed(&prompt, sampling, adjustments, alternatives, matcher),
            prompt,
            sampling,
            limit: controls.limit,
            stops: StopStrings::new(controls.stops),
            reply,
        })
    }

    fn prepare_chat(&self, mut chat: Chat) -> Result<(Vec<u32>, Reply, Option<Matcher>)> {
        let format = self.model.format.as_ref().ok_or_else(|| {
            Refusal::invalid(
                "the model has no chat template; use /v1/completions, or start the server with \
                 --chat-template FILE",
            )
        })?;
        if chat.tool_choice == ToolChoice::None {
            chat.conversation.tools.clear();
        }
        let (text, thinking) = format.render(&chat.conversation)?;
        let prompt = self.encode(&text)?;

        let mut tools = chat.conversation.tools;
        if let ToolChoice::Named(name) = &chat.tool_choice {
            tools.retain(|tool| tool.name == *name);
        }
        let must_call = matches!(
            chat.tool_choice,
            ToolChoice::Required | ToolChoice::Named(_)
        );
        if must_call && tools.is_empty() {
            let fault = "asks for a function that is not among `tools`";
            return Err(Refusal::field("tool_choice".into(), fault));
        }
        let is_constrained = must_call || chat.schema.is_some();
        if is_constrained && !chat.conversation.opening.is_empty() {
            return Err(Refusal::invalid(
                "a schema or a required call cannot continue the assistant's message; end \
                 `messages` with the user's",
            ));
        }
        let several_calls = chat.several_calls && !matches!(chat.tool_choice, ToolChoice::Named(_));
        let grammar = Grammar {
            thinking,
            schema: chat.schema.as_ref().filter(|_| !must_call),
            tools: &tools,
            syntax: format.syntax(),
            several_calls,
        };
        let matcher = is_constrained.then(|| self.compile(&grammar));
        let reply = Reply {
            is_message: chat.conversation.opening.is_empty(),
            parser: ReplyParser::new(thinking, format.syntax(), tools),
            several_calls,
        };
        Ok((prompt, reply, matcher.transpose()?))
    }

    fn compile(&self, grammar: &Grammar) -> Result<Matcher> {
        let index = || Grammars::new(&self.model.text, self.vocabulary);
        let grammars = self.grammars.get_or_init(index).as_ref();
        Ok(grammars.map_err(Refusal::internal)?.compile(grammar)?)
    }

    fn encode(&self, text: &str) -> Result<Vec<u32>> {
        // Megabytes take seconds to tokenize, and their length alone may rule them out.
        if text.len() > self.context.saturating_mul(self.longest_token) {
            return Err(self.too_long(&format!("more than {}", self.context)));
        }
        self.fitting(self.model.text.tokenizer.encode(text)?)
    }

    fn fitting(&self, prompt: Vec<u32>) -> Result<Vec<u32>> {
        match prompt.len() > self.context {
            true => Err(self.too_long(&prompt.len().to_string())),
            false => Ok(prompt),
        }
    }

    /// Agents look for this code, or for these first words, and then compact their history.
    fn too_long(&self, tokens: &str) -> Refusal {
        let message = format!(
            "prompt is too long: it has {tokens} tokens, but the context holds {}; shorten it, or \
             start the server with a larger --ctx",
            self.context
        );
        Refusal::invalid(message).with_code("context_length_exceeded")
    }
}
