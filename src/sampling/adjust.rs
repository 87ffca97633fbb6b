//! Penalties, biases and the least length of a reply: what changes logits before a draw.

use std::collections::HashMap;

/// A changed logit stays within this, so that a sampler never takes it for a fault of the model.
pub const LOGIT_LIMIT: f32 = 1e30;

/// Changes to the logits. The repetition penalty comes first.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Adjustments {
    /// Divides a positive logit, and multiplies a negative one, of any token in the text so far.
    pub repetition: Option<f32>,
    /// Taken off once for a token that the reply has used.
    pub presence: f32,
    /// Taken off for each time that the reply has used it.
    pub frequency: f32,
    /// Tokens of the vocabulary, and what is added to their logits.
    pub bias: Vec<(u32, f32)>,
    /// While the reply is shorter than this, `stop_tokens` get the least logit.
    pub min_tokens: usize,
    /// Tokens of the vocabulary.
    pub stop_tokens: Vec<u32>,
}

/// What is added to one token's logit, as kernels read it.
#[derive(Clone, Copy, bytemuck::NoUninit)]
#[repr(C)]
pub struct Shift {
    /// With [`Self::STOPS`] for a stop token.
    marked_token: u32,
    amount: f32,
}

impl Shift {
    pub const STOPS: u32 = 1 << 31;

    fn token(self) -> u32 {
        self.marked_token & !Self::STOPS
    }
}

/// All that decides a token's [`Shift`].
#[derive(Clone, Copy, Default)]
struct Tally {
    uses: u32,
    bias: f32,
    stops: bool,
}

/// [`Adjustments`] as they stand after some text. It keeps them in the form that kernels read, so a
/// step copies them, and never goes through the text again.
pub struct Adjuster {
    repetition: Option<f32>,
    presence: f32,
    frequency: f32,
    /// The tokens that the reply lacks before it may stop.
    missing: usize,
    seen: Vec<u32>,
    shifts: Vec<Shift>,
    /// Each with its index in `shifts`.
    tallies: HashMap<u32, (usize, Tally)>,
}

impl Adjuster {
    /// For the token after `prompt` and `reply`. `None` if `by` changes nothing.
    pub fn new(by: &Adjustments, prompt: &[u32], reply: &[u32]) -> Option<Self> {
        let mut adjuster = Self {
            repetition: by.repetition,
            presence: by.presence,
            frequency: by.frequency,
            missing: by.min_tokens,
            seen: Vec::new(),
            shifts: Vec::new(),
            tallies: HashMap::new(),
        };
        for &(token, bias) in &by.bias {
            adjuster.update(token, |tally| tally.bias += bias);
        }
        for &token in by.stop_tokens.iter().filter(|_| by.min_tokens > 0) {
            adjuster.update(token, |tally| tally.stops = true);
        }
        if by.repetition.is_none() && !adjuster.counts_uses() && adjuster.shifts.is_empty() {
            return None;
        }
        prompt.iter().for_each(|&token| adjuster.see(token));
        reply.iter().for_each(|&token| adjuster.accept(token));
        Some(adjuster)
    }

    /// Takes `token` as the reply's next.
    pub fn accept(&mut self, token: u32) {
        self.see(token);
        self.missing = self.missing.saturating_sub(1);
        if self.counts_uses() {
            self.update(token, |tally| tally.uses += 1);
        }
    }

    /// The logits to draw from, if the reply went on with `drafts`. Those that are not finite stay so.
    pub fn apply(&self, logits: &[f32], drafts: &[u32]) -> Vec<f32> {
        let (mut adjusted, penalty) = (logits.to_vec(), self.repetition());
        let mut change = |shift: Shift, repeats: bool| {
            let token = shift.token() as usize;
            // A short head lacks some tokens.
            let Some(&logit) = logits.get(token) else {
                return;
            };
            let logit = match logit {
                logit if !logit.is_finite() => return,
                _ if shift.marked_token & Shift::STOPS != 0 && self.bans_stops(drafts) => f32::MIN,
                logit if !repeats => logit,
                logit if logit > 0.0 => logit / penalty,
                logit => logit * penalty,
            };
            adjusted[token] = (logit + shift.amount).clamp(-LOGIT_LIMIT, LOGIT_LIMIT);
        };
        let words = (0..).zip(&self.seen).filter(|&(_, &bits)| bits != 0);
        for token in words.flat_map(|(word, _)| 32 * word..32 * (word + 1)) {
            if self.has_seen(token) {
                change(self.shift(token, Tally::default()), true);
            }
        }
        for &shift in &self.shifts {
            change(shift, self.has_seen(shift.token()));
        }
        for shift in self.draft_shifts(drafts) {
            change(shift, true);
        }
        adjusted
    }

    /// 1 if there is no penalty.
    pub fn repetition(&self) -> f32 {
        self.repetition.unwrap_or(1.0)
    }

    /// Under a repetition penalty, a bit for each token of the text, up to the last word that has any.
    pub fn seen(&self) -> &[u32] {
        &self.seen
    }

    /// At most one for a token.
    pub fn shifts(&self) -> &[Shift] {
        &self.shifts
    }

    /// What replaces the shifts of `drafts`, once the reply has used them.
    pub fn draft_shifts(&self, drafts: &[u32]) -> impl Iterator<Item = Shift> {
        drafts.iter().map(move |&token| {
            let mut tally = self.tallies.get(&token).map_or(Tally::default(), |it| it.1);
            tally.uses += drafts.iter().filter(|&&it| it == token).count() as u32;
            self.shift(token, tally)
        })
    }

    /// Whether the reply is too short to stop, even with `drafts`.
    pub fn bans_stops(&self, drafts: &[u32]) -> bool {
        drafts.len() < self.missing
    }

    fn counts_uses(&self) -> bool {
        self.presence != 0.0 || self.frequency != 0.0
    }

    fn see(&mut self, token: u32) {
        if self.repetition.is_some() {
            let word = token as usize / 32;
            self.seen.resize(self.seen.len().max(word + 1), 0);
            self.seen[word] |= 1 << (token % 32);
        }
    }

    fn has_seen(&self, token: u32) -> bool {
        (self.seen.get(token as usize / 32)).is_some_and(|bits| bits >> (token % 32) & 1 == 1)
    }

    fn shift(&self, token: u32, Tally { uses, bias, stops }: Tally) -> Shift {
        Shift {
            marked_token: token | if stops { Shift::STOPS } else { 0 },
            amount: match uses {
                0 => bias,
                _ => bias - (self.presence + self.frequency * uses as f32),
            },
        }
    }

    fn update(&mut self, token: u32, change: impl FnOnce(&mut Tally)) {
        let new = (self.shifts.len(), Tally::default());
        let entry = self.tallies.entry(token).or_insert(new);
        change(&mut entry.1);
        let (index, tally) = *entry;
        let shift = self.shift(token, tally);
        match self.shifts.get_mut(index) {
            Some(old) => *old = shift,
            None => self.shifts.push(shift),
        }
    }
}
