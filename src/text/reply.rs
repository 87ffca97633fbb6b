//! Parts a reply, as it arrives, into reasoning, content and tool calls. The parts are the same
//! however the text was cut up.

use super::calls::{CallSyntax, OPEN_CALL, Tool, ToolCall};
use super::stops::start_of_doubt;

pub(super) const OPEN_THOUGHT: &str = "<think>";
pub(super) const CLOSE_THOUGHT: &str = "</think>";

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
    Call(ToolCall),
}

#[derive(Clone, Copy)]
enum State {
    BeforeReasoning,
    Reasoning,
    BeforeContent,
    Content,
    /// The pending text starts with a call, of which `searched` bytes hold no closer that ends it.
    Call {
        syntax: CallSyntax,
        searched: usize,
    },
}

pub struct ReplyParser {
    /// `None` if no tools are offered.
    syntax: Option<CallSyntax>,
    tools: Vec<Tool>,
    state: State,
    pending: String,
    /// White space after a marker is layout, and not text.
    after_marker: bool,
    has_called: bool,
    ended: bool,
    pieces: Vec<Piece>,
}

impl ReplyParser {
    pub fn new(thinking: Thinking, syntax: CallSyntax, tools: Vec<Tool>) -> Self {
        Self {
            syntax: (!tools.is_empty()).then_some(syntax),
            tools,
            state: match thinking {
                Thinking::No => State::BeforeContent,
                Thinking::Maybe => State::BeforeReasoning,
                Thinking::Begun => State::Reasoning,
            },
            pending: String::new(),
            after_marker: thinking == Thinking::Begun,
            has_called: false,
            ended: false,
            pieces: Vec::new(),
        }
    }

    pub fn push(&mut self, text: &str) -> Vec<Piece> {
        self.pending += text;
        while let Some(next) = self.advance() {
            self.state = next;
        }
        std::mem::take(&mut self.pieces)
    }

    /// Takes the reply's last text. A call that is damaged or cut short comes out as content.
    pub fn finish(&mut self, text: &str) -> Vec<Piece> {
        self.ended = true;
        self.push(text)
    }

    /// The next state, or `None` if that takes more text.
    fn advance(&mut self) -> Option<State> {
        if self.after_marker {
            self.pending = self.pending.trim_start().into();
            self.after_marker = self.pending.is_empty();
        }
        let start = self.pending.trim_start();
        match self.state {
            State::BeforeReasoning if start.starts_with(OPEN_THOUGHT) => {
                self.skip_marker(OPEN_THOUGHT);
                Some(State::Reasoning)
            }
            State::BeforeReasoning => {
                (self.ended || !OPEN_THOUGHT.starts_with(start)).then_some(State::BeforeContent)
            }
            State::Reasoning => self.emit_until(CLOSE_THOUGHT, Piece::Reasoning).then(|| {
                self.skip_marker(CLOSE_THOUGHT);
                State::BeforeContent
            }),
            State::BeforeContent => match self.syntax {
                Some(CallSyntax::Bare) if start.is_empty() && !self.ended => None,
                Some(syntax @ CallSyntax::Bare) if start.starts_with('{') => Some(State::Call {
                    syntax,
                    searched: 0,
                }),
                // Granite often spells out this tag in place of its own marker.
                Some(CallSyntax::List(_)) if start.starts_with(OPEN_CALL) => Some(State::Call {
                    syntax: CallSyntax::Json,
                    searched: 0,
                }),
                Some(CallSyntax::List(_)) if OPEN_CALL.starts_with(start) && !self.ended => None,
                _ => Some(State::Content),
            },
            State::Content => self.content(),
            State::Call { syntax, searched } => self.call(syntax, searched),
        }
    }

    fn content(&mut self) -> Option<State> {
        let Some((syntax, opener)) = self.syntax.and_then(|it| Some((it, it.opener()?))) else {
            self.emit(self.pending.len(), Piece::Content);
            return None;
        };
        if self.ended && self.has_called && self.pending.trim().is_empty() {
            return None;
        }
        (self.emit_until(opener, Piece::Content)).then_some(State::Call {
            syntax,
            searched: 0,
        })
    }

    /// A closer may stand inside an argument, so each is tried until the text before it is a call.
    fn call(&mut self, syntax: CallSyntax, searched: usize) -> Option<State> {
        let length = self.pending.len();
        let body = length - self.pending.trim_start().len() + syntax.opener().map_or(0, str::len);
        let closers = |from: usize| {
            let text = &self.pending[from..];
            let found = syntax.closer().map(|closer| text.match_indices(closer));
            (found.into_iter().flatten()).map(move |(at, it)| (from + at, from + at + it.len()))
        };
        let mut ends = closers(searched.max(body)).chain(self.ended.then_some((length, length)));
        let parsed = ends.find_map(|(end, after)| {
            Some((syntax.parse(&self.pending[body..end], &self.tools)?, after))
        });
        let first_end = || closers(body).next().map_or(length, |(_, after)| after);
        drop(ends);
        match parsed {
            Some((calls, after)) => {
                self.pending.drain(..after);
                self.pieces.extend(calls.into_iter().map(Piece::Call));
                self.has_called = true;
            }
            None if self.ended => self.emit(first_end(), Piece::Content),
            None => {
                let closer = syntax.closer()?;
                let searched = start_of_doubt(&self.pending, closer);
                self.state = State::Call { syntax, searched };
                return None;
            }
        }
        Some(State::Content)
    }

    /// Emits what is known to come before `marker` and the white space that leads to it. Tells
    /// whether the marker has come.
    fn emit_until(&mut self, marker: &str, piece: fn(String) -> Piece) -> bool {
        let found = self.pending.find(marker);
        let length = match found {
            None if self.ended => self.pending.len(),
            _ => {
                let end = found.unwrap_or_else(|| start_of_doubt(&self.pending, marker));
                self.pending[..end].trim_end().len()
            }
        };
        self.emit(length, piece);
        found.is_some()
    }

    fn emit(&mut self, length: usize, piece: fn(String) -> Piece) {
        if length > 0 {
            self.pieces
                .push(piece(self.pending.drain(..length).collect()));
        }
    }

    fn skip_marker(&mut self, marker: &str) {
        self.pending = self.pending.trim_start()[marker.len()..].into();
        self.after_marker = true;
    }
}
