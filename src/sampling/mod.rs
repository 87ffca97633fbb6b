//! How a token is drawn from logits, and the host's way of doing it.

mod adjust;
mod logprobs;

use std::borrow::Cow;

use crate::error::Error;

pub use adjust::{Adjuster, Adjustments, LOGIT_LIMIT, Shift};
pub use logprobs::{LogprobsQuery, MOST_ALTERNATIVES, RowLogprobs};

/// Filters apply in the order of the fields, each to what the one before has left.
///
/// The draw is the kept token with the largest `logit / temperature - ln(-ln(u))`. With `mix` as
/// SplitMix64's output function and G = 0x9E3779B97F4A7C15, a row's key is
/// `mix(seed + G * (position + 1))` and `u = ((mix(key + G * (token + 1)) >> 41) + 0.5) / 2^23`.
/// So a seed gives the same draws on every back end and in every batch.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Sampling {
    /// 0 takes the largest logit, and of equal ones the lowest token. NaN counts as the least.
    pub temperature: f32,
    /// 0 keeps all. Tokens that tie with the last one kept stay too, here and for `top_p`.
    pub top_k: u32,
    /// Keeps the fewest tokens whose share reaches this; 1 keeps all.
    pub top_p: f32,
    /// Keeps tokens at least this likely, relative to the likeliest; 0 keeps all.
    pub min_p: f32,
    pub seed: u64,
}

impl Sampling {
    /// The cheapest draw.
    pub const GREEDY: Self = Self {
        temperature: 0.0,
        top_k: 0,
        top_p: 1.0,
        min_p: 0.0,
        seed: 0,
    };
}

/// A bit for each token that a grammar allows. Tokens beyond its end are not allowed.
pub type Mask = Vec<u32>;

/// What a token gets that is not allowed: less than any that is.
pub const MASKED_LOGIT: f32 = -2.0 * LOGIT_LIMIT;

/// A sequence's masks for one step. A back end asks as late as it can, since they may be waited for.
pub trait Masks: Sync {
    /// For the row after so many drafts. With `None`, that row's token will not be used.
    fn after(&self, drafts: usize) -> Option<&Mask>;
}

/// How a back end draws one row's token.
#[derive(Clone, Copy)]
pub struct Draw<'a> {
    pub sampling: Sampling,
    pub adjuster: Option<&'a Adjuster>,
    pub masks: Option<&'a dyn Masks>,
    /// The tokens up to the row's own that the adjuster has not accepted.
    pub drafts: &'a [u32],
}

impl From<Sampling> for Draw<'_> {
    fn from(sampling: Sampling) -> Self {
        Self::first(sampling, None)
    }
}

impl<'a> Draw<'a> {
    /// With no drafts before it.
    pub fn first(sampling: Sampling, adjuster: Option<&'a Adjuster>) -> Self {
        Self {
            sampling,
            adjuster,
            masks: None,
            drafts: &[],
        }
    }

    /// For a guess at its token. Masks come too late for that.
    pub fn unmasked(self) -> Self {
        Self {
            masks: None,
            ..self
        }
    }

    pub fn changes_logits(&self) -> bool {
        self.adjuster.is_some() || self.masks.is_some()
    }

    pub fn mask(&self) -> Option<&'a Mask> {
        self.masks?.after(self.drafts.len())
    }

    /// Logits that are not finite stay so.
    pub fn adjusted<'l>(&self, logits: &'l [f32]) -> Cow<'l, [f32]> {
        let mut adjusted: Cow<[f32]> = match self.adjuster {
            Some(adjuster) => adjuster.apply(logits, self.drafts).into(),
            None => logits.into(),
        };
        if let Some(mask) = self.mask() {
            for (token, logit) in adjusted.to_mut().iter_mut().enumerate() {
                let bits = mask.get(token / 32).unwrap_or(&0);
                if bits >> (token % 32) & 1 == 0 && logit.is_finite() {
                    *logit = MASKED_LOGIT;
                }
            }
        }
        adjusted
    }

    /// From the model's own `logits` at `position`.
    pub fn token(&self, logits: &[f32], position: usize) -> u32 {
        sample_finite(&self.adjusted(logits), &self.sampling, position)
    }
}

/// SplitMix64's increment.
const GAMMA: u64 = 0x9E37_79B9_7F4A_7C15;

/// What a back end draws from logits that are not all finite.
pub const NO_TOKEN: u32 = u32::MAX;

/// As [`sample`], for logits that come straight from a model.
pub fn sample_finite(logits: &[f32], sampling: &Sampling, position: usize) -> u32 {
    match are_finite(logits) {
        true => sample(logits, sampling, position),
        false => NO_TOKEN,
    }
}

/// The error for logits that are not.
pub fn not_finite() -> Error {
    Error::Model(
        "the model's logits are not finite: its weights are damaged, or a query, a key or a value is \
         beyond the 65,504 that attention holds in f16; try another file of this model"
            .into(),
    )
}

pub fn are_finite(logits: &[f32]) -> bool {
    // Without an early end, this vectorises.
    logits
        .iter()
        .fold(true, |all, logit| all & logit.is_finite())
}

/// `position` is that of the row that gave the logits. Each filter comes down to a least logit to keep.
pub fn sample(logits: &[f32], sampling: &Sampling, position: usize) -> u32 {
    let top = largest(logits);
    if sampling.temperature <= 0.0 || !top.is_finite() {
        let first = logits.iter().position(|&logit| comparable(logit) == top);
        return first.unwrap_or(0) as u32;
    }
    // From the top down, so that a tiny temperature cannot lift several logits to infinity.
    let scaled: Vec<f32> = (logits.iter())
        .map(|logit| comparable((logit - top) / sampling.temperature))
        .collect();
    let least = top_k_bound(&scaled, sampling.top_k as usize);
    let least = top_p_bound(&scaled, least, sampling.top_p);
    let key = draw(sampling.seed, position as u64);
    let kept = ((0..).zip(scaled))
        .filter(|&(_, logit)| logit >= least && logit.exp() >= sampling.min_p.min(1.0));
    best(kept.map(|(token, logit)| (token, logit + gumbel(draw(key, token.into())))))
}

/// Passes over NaN. It keeps several maxima, since each comparison waits for the one before.
fn largest(logits: &[f32]) -> f32 {
    let larger = |top: f32, logit: f32| if logit > top { logit } else { top };
    let (runs, rest) = logits.as_chunks::<16>();
    let tops = (runs.iter()).fold([f32::NEG_INFINITY; 16], |tops, run| {
        std::array::from_fn(|lane| larger(tops[lane], run[lane]))
    });
    (tops.iter().chain(rest).copied()).fold(f32::NEG_INFINITY, larger)
}

/// Turns NaN into the least value and -0 into 0, after which `total_cmp` orders as `<` does.
pub fn comparable(logit: f32) -> f32 {
    if logit.is_nan() {
        f32::NEG_INFINITY
    } else {
        logit + 0.0
    }
}

/// The first token with the largest score.
fn best(scores: impl Iterator<Item = (u32, f32)>) -> u32 {
    let best = scores.reduce(|best, next| if next.1 > best.1 { next } else { best });
    best.map_or(0, |(token, _)| token)
}

fn top_k_bound(logits: &[f32], top_k: usize) -> f32 {
    if top_k == 0 || top_k >= logits.len() {
        return f32::NEG_INFINITY;
    }
    let mut logits = logits.to_vec();
    *(logits.select_nth_unstable_by(top_k - 1, |a, b| b.total_cmp(a))).1
}

/// Shares are among the logits from `least` up to the largest, which is 0.
fn top_p_bound(logits: &[f32], least: f32, top_p: f32) -> f32 {
    if top_p >= 1.0 {
        return least;
    }
    let mut kept: Vec<(f32, f64)> = (logits.iter().filter(|&&logit| logit >= least))
        .map(|&logit| (logit, logit.exp().into()))
        .collect();
    let total: f64 = kept.iter().map(|(_, odds)| odds).sum();
    let mut missing = f64::from(top_p.max(0.0)) * total;
    // All the tokens below this are less than the share to be dropped, so they need no sorting.
    let negligible = (total - missing) / kept.len() as f64;
    kept.retain(|&(_, odds)| odds >= negligible);
    kept.sort_unstable_by(|(a, _), (b, _)| b.total_cmp(a));
    let mut bound = 0.0;
    for (logit, odds) in kept {
        if missing <= 0.0 {
            break;
        }
        bound = logit;
        missing -= odds;
    }
    bound
}

/// The output of SplitMix64 from `seed` that has this index.
fn draw(seed: u64, index: u64) -> u64 {
    let state = seed.wrapping_add(GAMMA.wrapping_mul(index + 1));
    let state = (state ^ (state >> 30)).wrapping_mul(0xBF58_476D_1CE4_E5B9);
    let state = (state ^ (state >> 27)).wrapping_mul(0x94D0_49BB_1331_11EB);
    state ^ (state >> 31)
}

fn gumbel(bits: u64) -> f32 {
    let uniform = ((bits >> 41) as f32 + 0.5) / (1 << 23) as f32;
    -(-uniform.ln()).ln()
}
