//! Sampling settings: the user's come first, then the model's, then kgen's.

use std::ops::RangeInclusive;

use crate::error::{Error, Result};
use crate::sampling::Sampling;

pub const REPETITION_PENALTIES: RangeInclusive<f32> = 0.01..=100.0;

/// The settings that a user or a model states.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct SamplingChoices {
    pub temperature: Option<f32>,
    pub top_k: Option<u32>,
    pub top_p: Option<f32>,
    pub min_p: Option<f32>,
    pub repetition_penalty: Option<f32>,
}

/// The settings in use.
#[derive(Clone, Copy, Debug)]
pub struct SamplingSettings {
    pub draw: Sampling,
    /// Applies before the draw, on the host. `None` in place of 1, which changes nothing.
    pub repetition_penalty: Option<f32>,
}

/// For a model that states nothing.
const CAUTIOUS: Sampling = Sampling {
    temperature: 0.7,
    top_k: 40,
    top_p: 0.95,
    min_p: 0.05,
    seed: 0,
};

/// A model that states some settings leaves out those that equal transformers' defaults.
const TRANSFORMERS: Sampling = Sampling {
    temperature: 1.0,
    top_k: 50,
    top_p: 1.0,
    min_p: 0.0,
    seed: 0,
};

impl SamplingChoices {
    /// Files turn the filter off with 0 or with -1.
    pub(super) fn top_k_from_file(top_k: i64) -> u32 {
        top_k.try_into().unwrap_or(0)
    }

    /// These choices, and `other`'s where they leave one open.
    pub fn or(self, other: Self) -> Self {
        Self {
            temperature: self.temperature.or(other.temperature),
            top_k: self.top_k.or(other.top_k),
            top_p: self.top_p.or(other.top_p),
            min_p: self.min_p.or(other.min_p),
            repetition_penalty: self.repetition_penalty.or(other.repetition_penalty),
        }
    }

    /// Fills in what the user, `self`, left open. The user's values are in range already.
    pub fn resolve(self, model: Self, seed: u64) -> Result<SamplingSettings> {
        let silent = model == Self::default();
        let fallback = if silent { CAUTIOUS } else { TRANSFORMERS };
        let stated = self.or(model);
        let draw = stated.over(Sampling { seed, ..fallback });
        let penalty = stated.repetition_penalty.unwrap_or(1.0);
        for (flag, value, range) in [
            ("--temp", draw.temperature, 0.0..=f32::MAX),
            ("--top-p", draw.top_p, 0.0..=1.0),
            ("--min-p", draw.min_p, 0.0..=1.0),
            ("--repeat-penalty", penalty, REPETITION_PENALTIES),
        ] {
            if !range.contains(&value) {
                return Err(Error::Model(format!(
                    "the model's default for {flag} is {value}, which is out of range; pass {flag}"
                )));
            }
        }
        Ok(SamplingSettings {
            draw,
            repetition_penalty: (penalty != 1.0).then_some(penalty),
        })
    }

    fn over(self, base: Sampling) -> Sampling {
        Sampling {
            temperature: self.temperature.unwrap_or(base.temperature),
            top_k: self.top_k.unwrap_or(base.top_k),
            top_p: self.top_p.unwrap_or(base.top_p),
            min_p: self.min_p.unwrap_or(base.min_p),
            seed: base.seed,
        }
    }
}
