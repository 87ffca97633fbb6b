//! The values of a model spec's expressions.

use std::any::Any;
use std::sync::Arc;

use crate::ir::Weights;
use crate::ops::rows::Pending;

/// A result, or the cause of a fault in a spec.
pub type Outcome<T> = Result<T, String>;

/// What an expression of a model spec comes to.
#[derive(Clone)]
pub enum Term {
    None,
    Flag(bool),
    Number(f64),
    Text(Arc<str>),
    /// Constants. Operations round them to `f32`, apart from RoPE's frequencies.
    Vector(Arc<[f64]>),
    Weights(Weights),
    /// Numbers that differ for each token.
    Row(Pending),
    /// What one function makes for another, with the words for it.
    Object(&'static str, Arc<dyn Any + Send + Sync>),
}

impl Term {
    pub fn kind(&self) -> &'static str {
        match self {
            Self::None => "none",
            Self::Flag(_) => "true or false",
            Self::Number(_) => "a number",
            Self::Text(_) => "text",
            Self::Vector(_) => "a vector",
            Self::Weights(_) => "a matrix",
            Self::Row(_) => "a row",
            Self::Object(kind, _) => kind,
        }
    }
}
