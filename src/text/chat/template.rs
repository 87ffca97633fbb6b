//! A model's chat template, rendered in this process or in child processes.

use serde::Serialize;
use serde_json::{Map, Value as Json, json};

use super::jinja::Jinja;
use super::renderers::{RendererCommand, Renderers};
use crate::error::{Error, Result};

/// The names of special tokens, as templates know them. An absent one is undefined.
#[derive(Clone, Default, Serialize)]
pub struct SpecialTokens {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub bos_token: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub eos_token: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub unk_token: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pad_token: Option<String>,
}

pub struct ChatTemplate {
    source: String,
    compiled: Jinja,
    /// With these, `compiled` has only shown that the source is valid.
    renderers: Option<Renderers>,
    special_tokens: SpecialTokens,
}

impl ChatTemplate {
    pub fn new(
        source: &str,
        special_tokens: SpecialTokens,
        renderer: Option<RendererCommand>,
    ) -> Result<Self> {
        Ok(Self {
            source: source.into(),
            compiled: Jinja::new(source).map_err(failed)?,
            renderers: renderer.map(Renderers::new),
            special_tokens,
        })
    }

    pub fn source(&self) -> &str {
        &self.source
    }

    /// The prompt, or what is wrong. `variables` may override the special tokens and `add_generation_prompt`.
    pub fn render(&self, variables: Map<String, Json>) -> Result<String, String> {
        let mut all = json!(self.special_tokens);
        all["add_generation_prompt"] = true.into();
        for (name, value) in variables {
            all[name] = value;
        }
        match &self.renderers {
            Some(renderers) => renderers.render(&self.source, all),
            None => self.compiled.render(&all),
        }
    }
}

fn failed(error: minijinja::Error) -> Error {
    Error::Model(format!(
        "the chat template failed: {error}; pass another with --chat-template FILE"
    ))
}
