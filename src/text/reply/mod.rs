//! Parts a reply, as it arrives, into reasoning, content and tool calls. The parts are the same
//! however the text was cut up.

mod channels;
mod inline;

use super::calls::signature::ToolSignature;
use super::calls::{Call, Tool};
use super::syntax::ReplySyntax;
use channels::ChannelParser;
use inline::InlineParser;

/// Whether a reply starts with reasoning.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Thinking {
    No,
    /// If the model opens it.
    Maybe,
    /// The prompt has opened it.
    Begun,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Piece {
    Reasoning(String),
    Content(String),
    Call(Call),
}

/// What comes after some text of a reply.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Then {
    More,
    /// The model has ended its turn.
    End,
    /// A limit has cut the reply short.
    Cut,
}

#[derive(Clone)]
pub struct ReplyParser(Parser);

#[derive(Clone)]
enum Parser {
    Inline(InlineParser),
    Channels(ChannelParser),
}

impl ReplyParser {
    pub fn new(
        thinking: Thinking,
        syntax: impl Into<ReplySyntax>,
        tools: impl AsRef<[Tool]>,
    ) -> Self {
        let (syntax, tools) = (syntax.into(), tools.as_ref().iter().map(ToolSignature::of));
        Self(match syntax.channels() {
            Some(channels) => {
                Parser::Channels(ChannelParser::new(thinking, channels, tools.collect()))
            }
            None => Parser::Inline(InlineParser::new(thinking, syntax, tools.collect())),
        })
    }

    /// Whether the text so far ends in reasoning, and not inside a call.
    pub fn is_reasoning(&self) -> bool {
        match &self.0 {
            Parser::Inline(parser) => parser.is_reasoning(),
            Parser::Channels(parser) => parser.is_reasoning(),
        }
    }

    pub fn push(&mut self, text: &str) -> Vec<Piece> {
        self.take(text, Then::More)
    }

    /// Takes the last text of a reply that the model has ended. A damaged call comes out as content.
    pub fn finish(&mut self, text: &str) -> Vec<Piece> {
        self.take(text, Then::End)
    }

    /// Takes the last text of a reply that a limit has cut short.
    pub fn cut(&mut self, text: &str) -> Vec<Piece> {
        self.take(text, Then::Cut)
    }

    fn take(&mut self, text: &str, then: Then) -> Vec<Piece> {
        match &mut self.0 {
            Parser::Inline(parser) => parser.take(text, then),
            Parser::Channels(parser) => parser.take(text, then),
        }
    }
}

/// Whether a text starts in some way.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Starts {
    No,
    /// More text will tell.
    Maybe,
    Yes,
}

/// Whether `text` starts with `words`, each after any white space.
pub(super) fn starts(mut text: &str, words: &[&str]) -> Starts {
    for word in words {
        text = text.trim_start();
        match text.strip_prefix(word) {
            Some(rest) => text = rest,
            None if word.starts_with(text) => return Starts::Maybe,
            None => return Starts::No,
        }
    }
    Starts::Yes
}
