//! The one request that every protocol is translated to, and the updates that answer it.

use std::collections::HashSet;
use std::ops::AddAssign;

use crate::sampling::Adjustments;
use crate::text::{Constraint, Conversation, Gap, Piece, SamplingChoices};

pub struct Request {
    pub input: Input,
    pub controls: Controls,
}

pub enum Input {
    Chat(Box<Chat>),
    Prompts(Vec<Prompt>),
}

pub enum Prompt {
    /// Continued as it is: the names of control tokens in it become those tokens.
    Text(String),
    Tokens(Vec<u32>),
    Gap(Gap),
}

pub struct Chat {
    pub conversation: Conversation,
    pub tool_choice: ToolChoice,
    pub several_calls: bool,
    /// For a template that knows this `reasoning_effort`.
    pub effort: Option<String>,
    /// Whether it is left to the template to reason if neither the request nor the server says.
    pub may_reason_unasked: bool,
}

pub struct ToolChoice {
    pub mode: ToolMode,
    /// The names of the tools that may be called, if not all may.
    pub only: Option<HashSet<String>>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum ToolMode {
    None,
    Auto,
    Required,
    /// Exactly one call.
    Named,
}

pub struct Controls {
    /// How many choices each prompt gets.
    pub samples: usize,
    /// The most tokens to generate.
    pub limit: Option<usize>,
    /// The most of them to spend on reasoning.
    pub reasoning_budget: Option<usize>,
    pub sampling: SamplingChoices,
    pub seed: Option<u64>,
    pub adjustments: Adjustments,
    /// How many of the likeliest tokens to report with each one drawn, if logprobs are wanted.
    pub alternatives: Option<usize>,
    /// The same for each token of the prompt.
    pub prompt_alternatives: Option<usize>,
    /// Whether a choice's text starts with its prompt.
    pub echo: bool,
    pub stops: Vec<String>,
    pub stop_tokens: Vec<u32>,
    /// Whether to go on past the model's own stop tokens.
    pub ignore_eos: bool,
    pub constraint: Option<Constraint>,
}

/// A choice is `Start`, any logprobs and pieces, and `End`. A drawn token's logprobs come before its text.
pub enum Update {
    Start(Usage),
    /// What the prompt's first token shows. It has no logprobs.
    PromptStart(Vec<u8>),
    PromptLogprobs(TokenLogprobs),
    Logprobs(TokenLogprobs),
    Piece(Piece),
    End(Ending, Usage),
}

pub struct TokenLogprobs {
    pub chosen: ScoredToken,
    /// Of the chosen token; the likeliest has 1.
    pub rank: usize,
    pub likeliest: Vec<ScoredToken>,
}

pub struct ScoredToken {
    pub token: u32,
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

/// Counts of tokens. A prompt counts for only the first of its choices.
#[derive(Clone, Copy, Default)]
pub struct Usage {
    pub prompt: usize,
    /// Of the prompt's.
    pub cached: usize,
    pub generated: usize,
    /// Of those generated.
    pub reasoning: usize,
}

impl AddAssign for Usage {
    fn add_assign(&mut self, other: Self) {
        self.prompt += other.prompt;
        self.cached += other.cached;
        self.generated += other.generated;
        self.reasoning += other.reasoning;
    }
}
