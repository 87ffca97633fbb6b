//! Sampling settings: the user's come first, then the model's, then kgen's.

use crate::error::{Error, Result};
use crate::sampling::Sampling;

/// The settings that a user or a model states.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct SamplingChoices {
    pub temperature: Option<f32>,
    pub top_k: Option<u32>,
    pub top_p: Option<f32>,
    pub min_p: Option<f32>,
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

    /// Fills in what the user, `self`, left open. The user's values are in range already.
    pub fn resolve(self, model: Self, seed: u64) -> Result<Sampling> {
        let silent = model == Self::default();
        let fallback = if silent { CAUTIOUS } else { TRANSFORMERS };
        let sampling = self.over(model.over(Sampling { seed, ..fallback }));
        for (flag, value, most) in [
            ("--temp", sampling.temperature, f32::MAX),
            ("--top-p", sampling.top_p, 1.0),
            ("--min-p", sampling.min_p, 1.0),
        ] {
            if !(0.0..=most).contains(&value) {
                return Err(Error::Model(format!(
                    "the model's default for {flag} is {value}, which is out of range; pass {flag}"
                )));
            }
        }
        Ok(sampling)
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
