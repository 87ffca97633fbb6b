//! How often drafts have been right.

/// Guesses of one kind are about equally likely to be right, given that those before them were.
#[derive(Clone, Copy)]
pub enum Kind {
    /// They follow a match of up to three tokens, up to seven, or more.
    ShortMatch,
    Match,
    LongMatch,
    Block,
}

/// For each [`Kind`], before anything is measured.
const FIRST_RATES: [f32; 4] = [0.3, 0.5, 0.7, 0.7];
/// A sequence's first rate counts as so many guesses. That of matches can fall fast, since it
/// recovers with no draft being verified.
const FIRST_WEIGHTS: [f32; 4] = [2.0, 2.0, 2.0, 4.0];
/// And all its past counts as at most so many.
const MOST_WEIGHT: f32 = 16.0;

#[derive(Clone, Copy)]
pub struct Acceptance {
    rates: [f32; 4],
    weights: [f32; 4],
}

impl Default for Acceptance {
    fn default() -> Self {
        Self {
            rates: FIRST_RATES,
            weights: FIRST_WEIGHTS,
        }
    }
}

impl Acceptance {
    /// For a new sequence. It takes over the rates of matches, which it can correct for free. The
    /// blocks get a new trial.
    pub fn handed_on(mut self) -> Self {
        self.rates[Kind::Block as usize] = FIRST_RATES[Kind::Block as usize];
        Self {
            rates: self.rates,
            ..Self::default()
        }
    }

    pub fn rate(&self, kind: Kind) -> f32 {
        self.rates[kind as usize]
    }

    /// Whether the rate rests on as many guesses as it ever will.
    pub fn is_settled(&self, kind: Kind) -> bool {
        self.weights[kind as usize] == MOST_WEIGHT
    }

    /// For each of a draft's tokens, the chance that it is kept.
    pub fn chances(&self, kinds: &[Kind]) -> impl Iterator<Item = f32> {
        kinds.iter().scan(1.0, |chance, &kind| {
            *chance *= self.rate(kind);
            Some(*chance)
        })
    }

    /// A guess need not have been verified to count: a step also draws the token after its last.
    pub fn record(&mut self, kinds: &[Kind], guesses: &[u32], drawn: &[u32]) {
        for ((&kind, guess), token) in kinds.iter().zip(guesses).zip(drawn) {
            let (rate, weight) = (
                &mut self.rates[kind as usize],
                &mut self.weights[kind as usize],
            );
            *weight = MOST_WEIGHT.min(*weight + 1.0);
            *rate += (f32::from(u8::from(guess == token)) - *rate) / *weight;
            if guess != token {
                break;
            }
        }
    }
}

/// How a sequence's drafts have fared.
#[derive(Clone, Copy)]
pub(super) struct DraftHistory {
    pub acceptance: Acceptance,
    /// The blocks' caches hold all its positions. Once false, it stays so.
    pub has_blocks: bool,
    /// Steps since the blocks last guessed.
    pub idle: usize,
}

impl DraftHistory {
    /// Whether the blocks should guess once, only to see if they would be right again.
    pub fn is_due_a_probe(&self) -> bool {
        let least = if self.acceptance.is_settled(Kind::Block) {
            16.0
        } else {
            4.0
        };
        self.idle as f32 >= (self.acceptance.rate(Kind::Block).powi(-2)).clamp(least, 64.0)
    }
}
