//! What is typed at a terminal: messages, and the chat's commands.

use std::io::{self, IsTerminal};
use std::path::Path;

use rustyline::error::ReadlineError;
use rustyline::{Behavior, Cmd, Config, DefaultEditor, KeyCode, KeyEvent, Modifiers};

use crate::error::{Error, Result};
use crate::report::Report;

const HELP: &str = "\
/clear     Forget the chat so far
/exit      Leave; so does Ctrl-D
/help      Show this
Ctrl-C     Stop an answer, or discard what is typed
Alt-Enter  Start a new line; a paste keeps its lines
Up, Down   Bring back earlier messages";

pub enum Input {
    Message(String),
    Clear,
    Exit,
}

pub struct Editor(DefaultEditor);

impl Editor {
    pub fn new() -> Result<Self> {
        // When stdout is kept in a file, it gets the answers and none of the editing.
        let behavior = match io::stdout().is_terminal() {
            true => Behavior::Stdio,
            false => Behavior::PreferTerm,
        };
        let config = Config::builder().behavior(behavior).auto_add_history(true);
        let mut editor = DefaultEditor::with_config(config.build()).map_err(unreadable)?;
        editor.bind_sequence(KeyEvent(KeyCode::Enter, Modifiers::ALT), Cmd::Newline);
        editor.bind_sequence(
            KeyEvent(KeyCode::Tab, Modifiers::NONE),
            Cmd::Insert(1, "\t".into()),
        );
        Ok(Self(editor))
    }

    pub fn read(&mut self, report: &dyn Report) -> Result<Input> {
        loop {
            let text = match self.0.readline("> ") {
                Ok(text) => text,
                Err(ReadlineError::Eof) => return Ok(Input::Exit),
                Err(ReadlineError::Interrupted) => {
                    report.note("/exit or Ctrl-D ends the chat");
                    continue;
                }
                Err(ReadlineError::Io(error)) if error.kind() == io::ErrorKind::InvalidData => {
                    report.note("that was not UTF-8; set the terminal to it, and type it again");
                    continue;
                }
                Err(error) => return Err(unreadable(error)),
            };
            match text.trim() {
                "" => {}
                "/clear" => return Ok(Input::Clear),
                "/exit" => return Ok(Input::Exit),
                "/help" | "/?" => report.note(HELP),
                word if is_command(word) => {
                    report.note(&format!("{word} is no command; /help lists them"));
                }
                _ => return Ok(Input::Message(text)),
            }
        }
    }
}

/// A message may well start with a slash, as a path does.
fn is_command(text: &str) -> bool {
    (text.strip_prefix('/')).is_some_and(|word| word.chars().all(|it| it.is_ascii_alphabetic()))
}

fn unreadable(error: ReadlineError) -> Error {
    Error::io("read", Path::new("the terminal"))(io::Error::other(error))
}
