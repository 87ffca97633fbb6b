//! The tests of `kgen bench MODEL`, and how each is timed.
//!
//! The method is llama-bench's, so that figures compare: tokens are random. As in a server, each step
//! also draws its tokens and returns them to the host; the next step does not use them.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::time::{Duration, Instant};

use crate::backend::{Draft, MOST_DRAFTS, Output, SHARED_DRAFTS};
use crate::engine::{DraftStatistics, Engine, Sequence, Turn};
use crate::error::{Error, Result};
use crate::report::{Report, Silent};
use crate::sampling::{Draw, Sampling};

const PREFILL_RUNS: usize = 5;
const DECODE_RUNS: usize = 4;
const WARM_UP_STEPS: usize = 8;
/// A decode test that must first prefill more tokens than this runs only once.
const CHEAP_PREFILL: usize = 2048;
/// Text of so few different tokens always holds a match for prompt lookup.
const REPEATING_TOKENS: u32 = 2;
/// Most of a real text is among the first so many tokens, where draft blocks take their short heads.
const COMMON_TOKENS: usize = 32768;

/// What a decode step does for each sequence.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    Plain,
    /// `verify=V`: V rows, of which 0 to V - 1 are taken back in turn.
    Verify(usize),
    /// `draft=MODE`: a step of generation. Its draw is thrown away, so that drafts keep missing.
    Drafted(Draft),
    /// `draft=MODE accept=A`: a round of A + 1 drafts, or of the most that there can be, that keeps A.
    Forced(Draft, usize),
}

impl Step {
    fn rows(self) -> usize {
        match self {
            Self::Verify(rows) => rows,
            Self::Plain | Self::Drafted(_) | Self::Forced(..) => 1,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Test {
    /// `ppN`: a prompt into an empty cache.
    Prefill { tokens: usize },
    /// `tgN depth=D batch=B`: steps of B sequences, each after a prompt of D tokens.
    Decode {
        steps: usize,
        depth: usize,
        batch: usize,
        step: Step,
    },
}

impl Test {
    pub const DEFAULTS: [Self; 6] = [
        Self::tg128(512, 1),
        Self::Prefill { tokens: 512 },
        Self::Prefill { tokens: 4096 },
        Self::tg128(32768, 1),
        Self::tg128(512, 4),
        Self::tg128(512, 32),
    ];

    const fn tg128(depth: usize, batch: usize) -> Self {
        Self::Decode {
            steps: 128,
            depth,
            batch,
            step: Step::Plain,
        }
    }

    /// What the engine must be opened for.
    pub fn draft(self) -> Draft {
        match self {
            Self::Decode {
                step: Step::Verify(_),
                ..
            } => Draft::Ngram,
            Self::Decode {
                step: Step::Drafted(draft) | Step::Forced(draft, _),
                ..
            } => draft,
            _ => Draft::None,
        }
    }

    pub fn batch(self) -> usize {
        match self {
            Self::Prefill { .. } => 1,
            Self::Decode { batch, .. } => batch,
        }
    }

    /// What the engine must be opened for, so that a step has all the rows.
    pub fn sequences(self) -> usize {
        let (batch, rows) = match self {
            Self::Decode {
                batch,
                step: Step::Verify(rows),
                ..
            } => (batch, rows),
            Self::Decode {
                batch,
                step: Step::Forced(_, kept),
                ..
            } => (batch, 1 + MOST_DRAFTS.min(kept + 1)),
            _ => (self.batch(), 1),
        };
        batch.max((batch * rows).div_ceil(1 + SHARED_DRAFTS))
    }

    /// The positions that each sequence needs.
    pub fn context(self) -> usize {
        match self {
            Self::Prefill { tokens } => tokens,
            Self::Decode {
                steps,
                depth,
                step: Step::Forced(_, kept),
                ..
            } => depth + WARM_UP_STEPS + steps.next_multiple_of(1 + kept) + 1,
            Self::Decode {
                steps, depth, step, ..
            } => depth + WARM_UP_STEPS + steps * step.rows(),
        }
    }

    /// For one decoding sequence, the mean number of positions that a timed step attends to.
    pub fn mean_positions(self) -> Option<f64> {
        match self {
            Self::Decode {
                steps,
                batch: 1,
                step: Step::Plain,
                ..
            } => Some(self.context() as f64 - (steps - 1) as f64 / 2.0),
            _ => None,
        }
    }

    /// Tokens a second, summed over the batch, from the median run.
    pub fn measure(self, engine: &mut Engine, report: &dyn Report) -> Result<f64> {
        let mut runner = Runner {
            vocabulary: match self {
                Self::Decode {
                    step: Step::Forced(Draft::Ngram, _),
                    ..
                } => REPEATING_TOKENS as usize,
                Self::Decode {
                    step: Step::Forced(..),
                    ..
                } => engine.vocabulary().min(COMMON_TOKENS),
                _ => engine.vocabulary(),
            },
            engine,
            drawn: 0,
            drafts: DraftStatistics::default(),
        };
        let (tokens, warm_up_runs, timed_runs) = match self {
            Self::Prefill { tokens } => (tokens, 1, PREFILL_RUNS),
            Self::Decode {
                steps,
                depth,
                batch,
                step,
            } => {
                let cheap = depth * batch <= CHEAP_PREFILL;
                let each = match step {
                    Step::Forced(_, kept) => steps.next_multiple_of(1 + kept),
                    _ => steps * step.rows(),
                };
                (each * batch, 0, if cheap { DECODE_RUNS } else { 1 })
            }
        };
        let (name, runs) = (self.to_string(), warm_up_runs + timed_runs);
        let mut times = Vec::new();
        for run in 0..runs {
            report.progress(&name, run as u64, runs as u64);
            times.push(match self {
                Self::Prefill { tokens } => runner.prefill(tokens, &Silent)?.1,
                Self::Decode {
                    steps,
                    depth,
                    batch,
                    step,
                } => runner.decode(steps, depth, batch, step, report)?,
            });
        }
        report.progress(&name, runs as u64, runs as u64);
        if let DraftStatistics {
            verified: verified @ 1..,
            accepted,
            ..
        } = runner.drafts
        {
            report.note(&format!(
                "{name}: {accepted} of {verified} draft tokens accepted in {runs} runs"
            ));
        }
        // This refuses logits that are not finite, with which a speed would mean nothing.
        engine.logits()?;
        Ok(tokens as f64 / median(&mut times[warm_up_runs..]).as_secs_f64())
    }
}

fn median(times: &mut [Duration]) -> Duration {
    times.sort();
    (times[(times.len() - 1) / 2] + times[times.len() / 2]) / 2
}

struct Runner<'a> {
    engine: &'a mut Engine,
    /// Random tokens are below this.
    vocabulary: usize,
    /// How many random tokens have been drawn. Each is a hash of this count.
    drawn: u64,
    drafts: DraftStatistics,
}

impl Runner<'_> {
    fn random_tokens(&mut self, count: usize) -> Vec<u32> {
        let hasher = BuildHasherDefault::<DefaultHasher>::default();
        let vocabulary = self.vocabulary as u64;
        let first = self.drawn;
        self.drawn += count as u64;
        (first..self.drawn)
            .map(|index| (hasher.hash_one(index) % vocabulary) as u32)
            .collect()
    }

    fn prefill(&mut self, tokens: usize, report: &dyn Report) -> Result<(Sequence, Duration)> {
        let prompt = self.random_tokens(tokens);
        let mut sequence = self.engine.sequence();
        let start = Instant::now();
        if tokens > 0 {
            self.engine
                .prefill(&mut sequence, &prompt, Output::Logits, report)?;
        }
        Ok((sequence, start.elapsed()))
    }

    fn decode(
        &mut self,
        steps: usize,
        depth: usize,
        batch: usize,
        step: Step,
        report: &dyn Report,
    ) -> Result<Duration> {
        let mut sequences = (0..batch)
            .map(|_| Ok(self.prefill(depth, report)?.0))
            .collect::<Result<Vec<_>>>()?;
        self.steps(&mut sequences, WARM_UP_STEPS, 1)?;
        match step {
            Step::Drafted(_) => self.drafted_steps(&mut sequences, steps),
            Step::Forced(_, kept) => self.forced_rounds(&mut sequences, steps, kept),
            Step::Plain | Step::Verify(_) => self.steps(&mut sequences, steps, step.rows()),
        }
    }

    fn steps(&mut self, sequences: &mut [Sequence], steps: usize, rows: usize) -> Result<Duration> {
        let tokens = self.random_tokens(steps * sequences.len() * rows);
        let draws = vec![Draw::from(Sampling::GREEDY); sequences.len() * rows];
        let start = Instant::now();
        for (index, step) in tokens.chunks(sequences.len() * rows).enumerate() {
            let mut batch: Vec<_> = sequences.iter_mut().zip(step.chunks(rows)).collect();
            self.engine.decode(&mut batch, Output::Tokens(&draws))?;
            for (sequence, _) in batch {
                self.engine.take_back(sequence, index % rows)?;
            }
        }
        Ok(start.elapsed())
    }

    /// Until each sequence has `count` more tokens.
    fn drafted_steps(&mut self, sequences: &mut [Sequence], count: usize) -> Result<Duration> {
        let (tokens, mut left) = (self.random_tokens(count), vec![count; sequences.len()]);
        let start = Instant::now();
        while left.iter().any(|&most| most > 0) {
            let unfinished = sequences
                .iter_mut()
                .zip(&left)
                .filter(|(_, most)| **most > 0);
            let mut turns: Vec<Turn> = unfinished
                .map(|(sequence, &most)| {
                    greedy_turn(sequence, tokens[most - 1] % REPEATING_TOKENS, most)
                })
                .collect();
            let drawn = self.engine.step(&mut turns)?;
            for (most, drawn) in left.iter_mut().filter(|most| **most > 0).zip(drawn) {
                *most -= drawn.tokens.len();
                self.drafts += drawn.drafts;
            }
        }
        Ok(start.elapsed())
    }

    /// Until each sequence has at least `count` more tokens.
    fn forced_rounds(
        &mut self,
        sequences: &mut [Sequence],
        count: usize,
        kept: usize,
    ) -> Result<Duration> {
        let tokens = self.random_tokens(count.div_ceil(1 + kept) * sequences.len());
        let start = Instant::now();
        for tokens in tokens.chunks(sequences.len()) {
            let turn = |(sequence, &token)| greedy_turn(sequence, token, usize::MAX);
            let mut turns = Vec::from_iter(sequences.iter_mut().zip(tokens).map(turn));
            for drawn in self.engine.forced_round(&mut turns, kept + 1, Some(kept))? {
                let DraftStatistics { verified, .. } = drawn.drafts;
                if verified < kept.max(1) {
                    return Err(Error::Usage(format!(
                        "a round got {verified} drafts, too few for accept={kept}; lower that or the \
                         batch, or give n-grams a depth of 64 to find matches in"
                    )));
                }
                self.drafts += drawn.drafts;
            }
        }
        Ok(start.elapsed())
    }
}

fn greedy_turn(sequence: &mut Sequence, token: u32, most: usize) -> Turn<'_> {
    Turn {
        adjuster: None,
        guide: None,
        sequence,
        token,
        sampling: Sampling::GREEDY,
        most,
        stop_tokens: &[],
    }
}
