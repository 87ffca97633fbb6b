//! The one request that every protocol is translated to, and the updates that answer it.

use serde_json::Value;

use crate::text::{Adjustments, Conversation, Piece, SamplingChoices};

pub struct Request {
    pub input: Input,
    pub controls: Controls,
}

pub enum Input {
    Chat(Box<Chat>),
    /// Continued as it is: the names of control tokens in it become those tokens.
    Text(String),
    Tokens(Vec<u32>),
}

pub struct Chat {
    pub conversation: Conversation,
    pub tool_choice: ToolChoice,
    pub several_calls: bool,
    /// What the content must fit.
    pub schema: Option<Value>,
}

#[derive(PartialEq)]
pub enum ToolChoice {
    None,
    Auto,
    Required,
    Named(String),
}

pub struct Controls {
    /// The most tokens to generate; at least 1.
    pub limit: Option<usize>,
    pub sampling: SamplingChoices,
    pub seed: Option<u64>,
    pub adjustments: Adjustments,
    /// How many of the likeliest tokens to report with each one drawn, if odds are wanted.
    pub alternatives: Option<usize>,
    pub stops: Vec<String>,
}

/// An answer is `Start`, any odds and pieces, and `End`. A token's odds come before its text.
pub enum Update {
    Start(Usage),
    Odds {
        chosen: TokenOdds,
        likeliest: Vec<TokenOdds>,
    },
    Piece(Piece),
    End(Ending, Usage),
}

pub struct TokenOdds {
    pub bytes: Vec<u8>,
    pub logprob: f32,
}

pub enum Ending {
    Finished,
    Called,
    StopString(String),
    /// By the request's limit.
    Cut,
    ContextFull,
}

/// Counts of tokens.
#[derive(Clone, Copy, Default)]
pub struct Usage {
    pub prompt: usize,
    /// Of the prompt's.
    pub cached: usize,
    pub generated: usize,
    /// Of those generated.
    pub reasoning: usize,
}
