//! Logprobs, and the host's way of computing them.

/// The most likeliest tokens that a back end reports.
pub const MOST_ALTERNATIVES: usize = 20;

/// Natural logarithms of the model's own probabilities, before any adjustment or filter.
#[derive(Debug, PartialEq)]
pub struct RowLogprobs {
    pub chosen: (u32, f32),
    /// Of the chosen token; the likeliest has 1.
    pub rank: usize,
    /// Of equally likely tokens, the lowest comes first.
    pub likeliest: Vec<(u32, f32)>,
}

/// Asks for the [`RowLogprobs`] of a row of finite logits.
#[derive(Clone, Copy)]
pub struct LogprobsQuery {
    pub row: usize,
    pub chosen: u32,
    /// At most [`MOST_ALTERNATIVES`].
    pub alternatives: usize,
}

impl RowLogprobs {
    /// With the `count` likeliest tokens.
    pub fn of(logits: &[f32], chosen: u32, count: usize) -> Self {
        let largest = logits.iter().copied().fold(f32::NEG_INFINITY, f32::max);
        let sum: f64 = logits
            .iter()
            .map(|it| f64::from((it - largest).exp()))
            .sum();
        let (own, normaliser) = (logits[chosen as usize], sum.ln() as f32);
        let entry = |(token, logit): (u32, f32)| (token, logit - largest - normaliser);
        let mut likeliest: Vec<(u32, f32)> = Vec::new();
        for (token, &logit) in (0..).zip(logits) {
            if likeliest.len() < count || likeliest.last().is_some_and(|last| logit > last.1) {
                let place = likeliest.partition_point(|it| it.1 >= logit);
                likeliest.insert(place, (token, logit));
                likeliest.truncate(count);
            }
        }
        Self {
            chosen: entry((chosen, own)),
            rank: 1 + logits.iter().filter(|&&it| it > own).count(),
            likeliest: likeliest.into_iter().map(entry).collect(),
        }
    }

    /// Whether the two differ by no more than the rounding of a device's sums.
    pub fn agrees_with(&self, other: &Self) -> bool {
        let agree = |(a, b): (&(u32, f32), &(u32, f32))| a.0 == b.0 && (a.1 - b.1).abs() <= 2e-5;
        (self.rank, self.likeliest.len()) == (other.rank, other.likeliest.len())
            && agree((&self.chosen, &other.chosen))
            && self.likeliest.iter().zip(&other.likeliest).all(agree)
    }
}
