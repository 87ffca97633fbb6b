//! A model's sizes and constants, in one form whichever kind of file they came from.

mod gguf;
mod hugging_face;

use std::ops::Range;

use super::Scoring;
use super::rope::RopeSettings;
use crate::error::{Error, Result};

/// Far more than any model has. It bounds what a damaged header can make kgen allocate.
const MOST_LAYERS: usize = 4096;

/// A smaller clamp stands for none.
const LEAST_CLAMP: f64 = 1e-6;

/// Every size is from 1 to `i32::MAX`, so a product of two cannot overflow.
pub struct Settings {
    /// The weights went through conversion to GGUF, which reorders and adjusts some of them.
    pub converted: bool,
    /// The trunk's, and then those of the `drafts` blocks that draft further tokens.
    pub layers: Vec<Layer>,
    pub drafts: usize,
    pub hidden: usize,
    pub context: usize,
    pub epsilon: f32,
    pub head_size: usize,
    pub experts: Option<ExpertSettings>,
    pub shared_expert_width: Option<usize>,
    pub scales: Scales,
    /// Whether the embedding stands in for an absent head.
    pub may_tie_head: bool,
}

pub struct Layer {
    pub mixer: Mixer,
    pub dense_width: Option<usize>,
    /// For the dense block and the shared expert.
    pub dense_clamp: Option<f32>,
    pub expert_clamp: Option<f32>,
}

pub enum Mixer {
    Attention(AttentionSettings),
    DeltaNet(DeltaNetSizes),
}

pub struct AttentionSettings {
    pub heads: usize,
    pub kv_heads: usize,
    pub window: Option<usize>,
    pub rope: RopeSettings,
}

#[derive(Clone, Copy)]
pub struct DeltaNetSizes {
    pub key_heads: usize,
    pub value_heads: usize,
    pub head_size: usize,
    pub taps: usize,
}

#[derive(Clone, Copy)]
pub struct ExpertSettings {
    pub count: usize,
    pub used: usize,
    pub width: usize,
    pub scoring: Scoring,
    pub normalise: bool,
    pub scale: f32,
}

/// Granite's multipliers.
pub struct Scales {
    pub embedding: Option<f32>,
    pub attention: Option<f32>,
    pub residual: Option<f32>,
    pub logit_divisor: Option<f32>,
}

impl Settings {
    pub fn trunk(&self) -> Range<usize> {
        0..self.layers.len() - self.drafts
    }

    /// Checks what no tensor's shape would reveal.
    pub fn check(&self) -> Result<()> {
        let problem = match self.experts {
            Some(ExpertSettings { count, used, .. }) if used > count => {
                Some(format!("{used} of {count} experts cannot be used"))
            }
            _ if self.epsilon < 0.0 => {
                Some(format!("the norms' epsilon, {}, is negative", self.epsilon))
            }
            _ => self
                .layers
                .iter()
                .find_map(|layer| layer.mixer.problem(self.head_size)),
        };
        problem.map(Error::Model).map_or(Ok(()), Err)
    }
}

impl Mixer {
    fn problem(&self, head_size: usize) -> Option<String> {
        match *self {
            Self::Attention(AttentionSettings {
                heads, kv_heads, ..
            }) if !heads.is_multiple_of(kv_heads) => Some(format!(
                "{heads} heads cannot share {kv_heads} KV heads evenly"
            )),
            Self::Attention(AttentionSettings {
                rope: RopeSettings { rotated, .. },
                ..
            }) if rotated == 0 || rotated > head_size || !rotated.is_multiple_of(2) => Some(
                format!("RoPE cannot rotate {rotated} values of a head of {head_size}"),
            ),
            Self::DeltaNet(DeltaNetSizes {
                key_heads,
                value_heads,
                ..
            }) if !value_heads.is_multiple_of(key_heads) => Some(format!(
                "{value_heads} value heads cannot share {key_heads} key heads evenly"
            )),
            _ => None,
        }
    }
}

fn clamp_of(limit: Option<f64>) -> Option<f32> {
    limit
        .filter(|&limit| limit > LEAST_CLAMP)
        .map(|limit| limit as f32)
}

/// Of a hybrid model's layers, the last of every `interval` uses attention.
fn is_recurrent(layer: usize, interval: Option<usize>) -> bool {
    !(layer + 1).is_multiple_of(interval.unwrap_or(4))
}

/// One error with a line for each of `failures`, if there are any.
fn refuse_all(failures: impl IntoIterator<Item = Option<Error>>) -> Result<()> {
    let failures = failures.into_iter().flatten();
    let lines: Vec<String> = failures.map(|error| error.to_string()).collect();
    if lines.is_empty() {
        return Ok(());
    }
    Err(Error::Model(lines.join("\n")))
}

/// Numbers by key, with the checks that both kinds of file need.
trait Source {
    fn integer(&self, key: &str) -> Result<Option<i64>>;

    fn float(&self, key: &str) -> Result<Option<f64>>;

    /// The key as an error should show it.
    fn show(&self, key: &str) -> String;

    /// Files write 0 for a part that a model lacks, so that counts as absent.
    fn size(&self, key: &str) -> Result<Option<usize>> {
        self.as_size(key, self.integer(key)?)
    }

    fn as_size(&self, key: &str, integer: Option<i64>) -> Result<Option<usize>> {
        match integer {
            None | Some(0) => Ok(None),
            Some(size) if (1..=i32::MAX.into()).contains(&size) => Ok(Some(size as usize)),
            Some(size) => Err(self.error(key, &format!("is {size}, which is not a size"))),
        }
    }

    fn required_size(&self, key: &str) -> Result<usize> {
        (self.size(key)?).ok_or_else(|| self.error(key, "is missing or 0"))
    }

    fn layer_count(&self, key: &str) -> Result<usize> {
        match self.required_size(key)? {
            count @ ..=MOST_LAYERS => Ok(count),
            count => Err(self.unsupported(key, count, &format!("up to {MOST_LAYERS}"))),
        }
    }

    fn too_short(&self, key: &str, layer: usize) -> Error {
        self.error(key, &format!("has no entry for layer {layer}"))
    }

    fn number(&self, key: &str) -> Result<Option<f64>> {
        match self.float(key)? {
            Some(number) if !number.is_finite() => Err(self.error(key, &format!("is {number}"))),
            number => Ok(number),
        }
    }

    fn required_number(&self, key: &str) -> Result<f64> {
        (self.number(key)?).ok_or_else(|| self.error(key, "is missing"))
    }

    /// A scale of 0 counts as absent.
    fn scale(&self, key: &str) -> Result<Option<f32>> {
        Ok((self.number(key)?.map(|scale| scale as f32)).filter(|&scale| scale != 0.0))
    }

    fn unsupported(&self, key: &str, found: impl std::fmt::Display, supported: &str) -> Error {
        self.error(key, &format!("is {found}; kgen supports only {supported}"))
    }

    fn error(&self, key: &str, problem: &str) -> Error {
        Error::Model(format!("{} {problem}", self.show(key)))
    }
}
