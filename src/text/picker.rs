//! Chooses tokens on the host, for requests that need more than a back end's sampler does.

use std::collections::{HashMap, HashSet};
use std::fmt::Display;

use llguidance::Matcher;

use crate::error::{Error, Result};
use crate::sampling::{Sampling, penalize_repeats, sample};

/// Changes to the logits, in the order of the fields, before [`Sampling`] applies.
#[derive(Clone, Default, PartialEq)]
pub struct Adjustments {
    /// Divides a positive logit, and multiplies a negative one, of any token in the text so far.
    pub repetition: Option<f32>,
    /// Taken off once for a token that the reply has used.
    pub presence: f32,
    /// Taken off for each time that the reply has used it.
    pub frequency: f32,
    /// Tokens of the vocabulary, and what is added to their logits.
    pub bias: Vec<(u32, f32)>,
}

/// Natural logarithms of the model's own probabilities, before any adjustment or filter.
pub struct Odds {
    pub chosen: (u32, f32),
    /// Of the chosen token; the likeliest has 1.
    pub rank: usize,
    pub likeliest: Vec<(u32, f32)>,
}

pub struct Picker {
    sampling: Sampling,
    adjustments: Adjustments,
    /// How many of the likeliest tokens to report, if odds are wanted.
    alternatives: Option<usize>,
    matcher: Option<Matcher>,
    seen: HashSet<u32>,
    uses: HashMap<u32, u32>,
    /// Of the row that gives the next logits.
    position: usize,
}

impl Picker {
    /// `None` if the back end can do it all. `prompt` is not empty.
    pub fn if_needed(
        prompt: &[u32],
        sampling: Sampling,
        adjustments: Adjustments,
        alternatives: Option<usize>,
        matcher: Option<Matcher>,
    ) -> Option<Self> {
        let adjusts = adjustments != Adjustments::default();
        (adjusts || alternatives.is_some() || matcher.is_some()).then(|| Self {
            sampling,
            adjustments,
            alternatives,
            matcher,
            seen: prompt.iter().copied().collect(),
            uses: HashMap::new(),
            position: prompt.len() - 1,
        })
    }

    pub fn pick(&mut self, logits: &[f32]) -> Result<(u32, Option<Odds>)> {
        let mut adjusted = self.adjusted(logits);
        if let Some(matcher) = &mut self.matcher {
            let allowed = matcher.compute_mask_or_eos().map_err(stuck)?;
            for (token, logit) in (0..).zip(&mut adjusted) {
                if !allowed.is_allowed(token) {
                    *logit = f32::NEG_INFINITY;
                }
            }
        }
        let token = sample(&adjusted, &self.sampling, self.position);
        self.accept(token)?;
        let odds = |count| Odds::of(logits, token, count);
        Ok((token, self.alternatives.map(odds)))
    }

    /// Takes `token` as the reply's next.
    pub fn accept(&mut self, token: u32) -> Result<()> {
        if let Some(matcher) = self.matcher.as_mut().filter(|it| !it.is_stopped()) {
            matcher.consume_token(token).map_err(stuck)?;
        }
        self.seen.insert(token);
        *self.uses.entry(token).or_default() += 1;
        self.position += 1;
        Ok(())
    }

    fn adjusted(&self, logits: &[f32]) -> Vec<f32> {
        let (mut logits, by) = (logits.to_vec(), &self.adjustments);
        if let Some(penalty) = by.repetition {
            penalize_repeats(&mut logits, &self.seen, penalty);
        }
        for (&token, &uses) in &self.uses {
            logits[token as usize] -= by.presence + by.frequency * uses as f32;
        }
        for &(token, bias) in &by.bias {
            logits[token as usize] += bias;
        }
        logits
    }
}

fn stuck(cause: impl Display) -> Error {
    Error::Usage(format!("the schema or grammar cannot be followed: {cause}"))
}

impl Odds {
    /// With the `count` likeliest tokens.
    pub fn of(logits: &[f32], chosen: u32, count: usize) -> Self {
        let largest = logits.iter().copied().fold(f32::NEG_INFINITY, f32::max);
        let sum: f64 = logits
            .iter()
            .map(|it| f64::from((it - largest).exp()))
            .sum();
        let entry = |token: u32| (token, logits[token as usize] - largest - sum.ln() as f32);
        let by_logit =
            |a: &u32, b: &u32| (logits[*b as usize].total_cmp(&logits[*a as usize])).then(a.cmp(b));
        let mut tokens: Vec<u32> = (0..logits.len() as u32).collect();
        if count < tokens.len() {
            tokens.select_nth_unstable_by(count, by_logit);
            tokens.truncate(count);
        }
        tokens.sort_unstable_by(by_logit);
        Self {
            chosen: entry(chosen),
            rank: 1 + logits
                .iter()
                .filter(|&&it| it > logits[chosen as usize])
                .count(),
            likeliest: tokens.into_iter().map(entry).collect(),
        }
    }
}
