//! Text in and out of a model: its tokenizer, chat template, stop tokens and sampling defaults.

mod calls;
mod conversation;
mod folder;
mod gguf;
mod grammar;
mod json;
mod picker;
mod pieces;
mod reply;
mod sampling;
mod split;
mod stops;
mod stream;
mod template;
mod tokenizer;
mod watchdog;
mod words;

use crate::checkpoint::Metadata;
use crate::error::Result;

pub use calls::{CallSyntax, Tool, ToolCall};
pub use conversation::{ChatFormat, Conversation, Turn};
pub use grammar::{Grammar, Grammars};
pub use picker::{Adjustments, Odds, Picker};
pub use reply::{Piece, ReplyParser, Thinking};
pub use sampling::{REPETITION_PENALTIES, SamplingChoices, SamplingSettings};
pub use stops::StopStrings;
pub use stream::TextStream;
pub use template::SpecialTokens;
pub use tokenizer::Tokenizer;

/// What a model's files say about text.
pub struct TextSettings {
    pub tokenizer: Tokenizer,
    /// Any of these ends an answer.
    pub stop_tokens: Vec<u32>,
    /// Jinja source. It is compiled on use, so that a damaged one does not block raw prompts.
    pub chat_template: Option<String>,
    pub special_tokens: SpecialTokens,
    pub sampling: SamplingChoices,
}

impl TextSettings {
    pub fn load(metadata: &Metadata) -> Result<Self> {
        let mut settings = match metadata {
            Metadata::Gguf(metadata) => gguf::load(metadata)?,
            Metadata::Folder { path, config } => folder::load(path, config)?,
        };
        (settings.chat_template).take_if(|source| source.trim().is_empty());
        Ok(settings)
    }
}
