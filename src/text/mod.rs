//! Text in and out of a model: its tokenizer, chat template, stop tokens and sampling defaults.

mod calls;
mod chat;
mod controls;
mod files;
mod frame;
mod grammar;
mod infill;
mod json;
mod json_text;
mod reply;
mod sampling;
mod schema;
mod stops;
mod stream;
mod syntax;
mod tokenizer;

use crate::checkpoint::{Metadata, Pooling};
use crate::error::Result;
pub use calls::{Call, Tool, ToolCall};
pub use chat::history::Turn;
pub use chat::renderers::render_for_parent;
pub use chat::template::SpecialTokens;
pub use chat::{ChatFormat, Conversation, read_template};
pub use controls::ControlNames;
use files::{folder, gguf};
pub use frame::Frame;
pub use grammar::masks::masks_after;
pub use grammar::{Constraint, Grammar, Grammars};
pub use infill::{Gap, InfillFormat};
pub use json_text::{compact_json, count_values};
pub use reply::{Piece, ReplyParser, Thinking};
pub use sampling::{REPETITION_PENALTIES, SamplingChoices, SamplingSettings};
pub use stops::StopStrings;
pub use stream::TextStream;
#[cfg(test)]
pub use syntax::{ATEM, HARMONY, INVOKE_TAGS, KEY_VALUE_TAGS, Marks, Tags};
pub use syntax::{CallSyntax, ReplySyntax};
pub use tokenizer::Tokenizer;

/// What a model's files say about text.
pub struct TextSettings {
    pub tokenizer: Tokenizer,
    /// Any of these ends an answer.
    pub stop_tokens: Vec<u32>,
    /// Jinja source. It is compiled on use, so that a damaged one does not block raw prompts.
    pub chat_template: Option<String>,
    /// The one for conversations with tools, if the model has a second.
    pub tool_template: Option<String>,
    pub special_tokens: SpecialTokens,
    pub sampling: SamplingChoices,
    pub frame: Frame,
    pub pooling: Option<Pooling>,
}

impl TextSettings {
    pub fn load(metadata: &Metadata) -> Result<Self> {
        let mut settings = match metadata {
            Metadata::Gguf(metadata) => gguf::load(metadata)?,
            Metadata::Folder { path, config } => folder::load(path, config)?,
        };
        settings.pooling = metadata.pooling()?;
        (settings.chat_template).take_if(|source| source.trim().is_empty());
        (settings.tool_template).take_if(|source| source.trim().is_empty());
        (settings.stop_tokens).extend(infill::end_tokens(&settings.tokenizer));
        Ok(settings)
    }

    /// What ends a text whose special tokens are asked for. A prompt has none, since it goes on.
    pub fn closing_tokens(&self) -> &[u32] {
        match self.tokenizer.spelling {
            tokenizer::Spelling::WordPiece => &self.frame.end,
            _ => &[],
        }
    }
}
