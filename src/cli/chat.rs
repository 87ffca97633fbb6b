//! The chat of `kgen run`: its turns, and keeping them within the context.

use std::io::{self, IsTerminal};
use std::path::Path;
use std::sync::atomic::Ordering;

use serde_json::{Map, Value};

use super::console::INTERRUPTED;
use super::editor::{Editor, Input};
use super::signals::{INTERRUPT, catch};
use super::speaker::Speaker;
use crate::error::{Error, Result};
use crate::text::{ChatFormat, Conversation, Piece, ReplyParser, TextStream, Thinking, Turn};
use crate::text_file::plain;

/// An answer gets at least one part in so many of the context.
const ANSWER_SHARE: usize = 4;

pub struct Chat {
    format: ChatFormat,
    /// The system message, if any, and then each question with its answer.
    history: Conversation,
    /// The index of the first question.
    first: usize,
}

struct Prompt {
    tokens: Vec<u32>,
    thinking: Thinking,
}

impl Chat {
    /// `options` are variables for the template.
    pub fn new(format: ChatFormat, system: Option<String>, options: Map<String, Value>) -> Self {
        let turns = Vec::from_iter(system.map(Turn::System));
        Self {
            format,
            first: turns.len(),
            history: Conversation {
                turns,
                options,
                ..Default::default()
            },
        }
    }

    /// Takes turns from standard input until it ends.
    pub fn converse(mut self, speaker: &mut Speaker) -> Result<()> {
        if io::stdin().is_terminal() {
            return self.converse_at_terminal(speaker);
        }
        for line in io::stdin().lines() {
            let line = plain(&line.map_err(Error::io("read", Path::new("standard input")))?);
            if !line.trim().is_empty() {
                self.turn(speaker, line)?;
            }
        }
        Ok(())
    }

    fn converse_at_terminal(&mut self, speaker: &mut Speaker) -> Result<()> {
        catch(&[INTERRUPT], |_| INTERRUPTED.store(true, Ordering::Relaxed))?;
        let (mut editor, report) = (Editor::new()?, speaker.report);
        report.note("type a message, or /help");
        loop {
            match editor.read(report)? {
                Input::Exit => return Ok(()),
                Input::Clear => {
                    self.history.turns.truncate(self.first);
                    report.note("the chat is cleared");
                }
                Input::Message(question) => {
                    INTERRUPTED.store(false, Ordering::Relaxed);
                    match self.ask(speaker, question) {
                        Ok(prompt) => self.answer(speaker, prompt)?,
                        Err(error) => report.note(&format!("the message was not sent: {error}")),
                    }
                }
            }
        }
    }

    pub fn turn(&mut self, speaker: &mut Speaker, question: String) -> Result<()> {
        let prompt = self.ask(speaker, question)?;
        self.answer(speaker, prompt)
    }

    /// Adds the question to the history, which after an error is as it was.
    fn ask(&mut self, speaker: &Speaker, question: String) -> Result<Prompt> {
        self.history.turns.push(Turn::User(question));
        self.fit(speaker)
            .inspect_err(|_| drop(self.history.turns.pop()))
    }

    /// Drops the oldest exchanges if they leave the answer too little room.
    fn fit(&mut self, speaker: &Speaker) -> Result<Prompt> {
        let context = speaker.engine.context();
        let most = context - (context / ANSWER_SHARE).min(speaker.limit.unwrap_or(usize::MAX));
        let whole = self.prompt_without(0, speaker)?;
        if whole.tokens.len() <= most {
            return Ok(whole);
        }
        let exchanges = (self.history.turns.len() - self.first) / 2;
        let (mut dropped, mut prompt) = (exchanges, self.prompt_without(exchanges, speaker)?);
        speaker.engine.check(0, &prompt.tokens)?;
        // Dropping loses the cache, so half the room is freed at once.
        let target = prompt.tokens.len().midpoint(most);
        while dropped > 0 {
            let longer = self.prompt_without(dropped - 1, speaker)?;
            if longer.tokens.len() > target {
                break;
            }
            (dropped, prompt) = (dropped - 1, longer);
        }
        if dropped > 0 {
            self.history
                .turns
                .drain(self.first..self.first + 2 * dropped);
            speaker.report.note(&format!(
                "the context of {context} tokens is nearly full, so the oldest {dropped} of \
                 {exchanges} turns were dropped; --ctx sets its size"
            ));
        }
        Ok(prompt)
    }

    /// The prompt if the oldest `exchanges` were left out.
    fn prompt_without(&mut self, exchanges: usize, speaker: &Speaker) -> Result<Prompt> {
        let first = self.first;
        let left_out = Vec::from_iter(self.history.turns.drain(first..first + 2 * exchanges));
        let rendered = self.format.render(&self.history);
        self.history.turns.splice(first..first, left_out);
        let (text, thinking) = rendered.map_err(|error| {
            Error::Model(format!(
                "{error}; pass another with --chat-template FILE, or use --raw"
            ))
        })?;
        let tokens = speaker.text.tokenizer.encode(&text)?;
        Ok(Prompt { tokens, thinking })
    }

    /// A question that the user stops before its answer begins is taken back.
    fn answer(&mut self, speaker: &mut Speaker, prompt: Prompt) -> Result<()> {
        let stream = TextStream::message(&speaker.text.tokenizer);
        let Some(answer) = speaker.answer(&prompt.tokens, stream)? else {
            self.history.turns.pop();
            return Ok(());
        };
        let (mut reasoning, mut content) = (String::new(), String::new());
        let mut parser = ReplyParser::new(prompt.thinking, self.format.syntax(), Vec::new());
        for piece in parser.finish(&answer) {
            match piece {
                Piece::Reasoning(text) => reasoning += &text,
                Piece::Content(text) => content += &text,
                Piece::Call(_) => unreachable!("no tools were offered"),
            }
        }
        self.history.turns.push(Turn::Assistant {
            reasoning,
            content,
            calls: Vec::new(),
        });
        Ok(())
    }
}
