//! The tests of `kgen bench MODEL`: their names, and how each is timed.
//!
//! The method is llama-bench's, so that figures compare: tokens are random. As in a server, each step
//! also draws its tokens and returns them to the host; the next step does not use them.

use std::fmt;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::str::FromStr;
use std::time::{Duration, Instant};

use clap::ValueEnum;

use super::load::positive;
use crate::backend::{Draft, MOST_DRAFTS, Output};
use crate::engine::{DraftStatistics, Engine, Sequence, Turn};
use crate::error::Result;
use crate::report::{Report, Silent};
use crate::sampling::{Draw, Sampling};

const PREFILL_RUNS: usize = 5;
const DECODE_RUNS: usize = 4;
const WARM_UP_STEPS: usize = 8;
/// A decode test that must first prefill more tokens than this runs only once.
const CHEAP_PREFILL: usize = 2048;
/// Over all sequences. No device caches more, and the random tokens alone could exhaust memory.
const MOST_POSITIONS: usize = 1 << 26;
/// Text of so few different tokens always holds a match for prompt lookup.
const REPEATING_TOKENS: u32 = 2;

/// What a decode step does for each sequence.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    Plain,
    /// `verify=V`: V rows, of which 0 to V - 1 are taken back in turn.
    Verify(usize),
    /// `draft=MODE`: a step of generation. Its draw is thrown away, so that drafts keep missing.
    Drafted(Draft),
}

impl Step {
    fn rows(self) -> usize {
        match self {
            Self::Verify(rows) => rows,
            Self::Plain | Self::Drafted(_) => 1,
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
                step: Step::Drafted(draft),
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

    /// The positions that each sequence needs.
    pub fn context(self) -> usize {
        match self {
            Self::Prefill { tokens } => tokens,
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
                (
                    steps * batch * step.rows(),
                    0,
                    if cheap { DECODE_RUNS } else { 1 },
                )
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
    /// How many random tokens have been drawn. Each is a hash of this count.
    drawn: u64,
    drafts: DraftStatistics,
}

impl Runner<'_> {
    fn random_tokens(&mut self, count: usize) -> Vec<u32> {
        let hasher = BuildHasherDefault::<DefaultHasher>::default();
        let vocabulary = self.engine.vocabulary() as u64;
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
                .map(|(sequence, &most)| Turn {
                    adjuster: None,
                    guide: None,
                    sequence,
                    token: tokens[most - 1] % REPEATING_TOKENS,
                    sampling: Sampling::GREEDY,
                    most,
                    stop_tokens: &[],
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
}

impl FromStr for Test {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let test = parse(text)?;
        if test.context().saturating_mul(test.batch()) > MOST_POSITIONS {
            return Err(format!("a test holds at most {MOST_POSITIONS} positions"));
        }
        Ok(test)
    }
}

fn parse(text: &str) -> Result<Test, String> {
    let malformed =
        || "expected `ppN` or `tgN [depth=D] [batch=B] [verify=V | draft=MODE]`".to_owned();
    let mut words = text.split_whitespace().peekable();
    match words.next().and_then(|word| word.split_at_checked(2)) {
        Some(("pp", tokens)) if words.peek().is_none() => Ok(Test::Prefill {
            tokens: positive(tokens)?,
        }),
        Some(("tg", steps)) => {
            let (mut depth, mut batch, mut step) = (None, None, None);
            for word in words {
                match word.split_once('=') {
                    Some(("depth", "0")) if depth.is_none() => depth = Some(0),
                    Some(("depth", value)) if depth.is_none() => depth = Some(positive(value)?),
                    Some(("batch", value)) if batch.is_none() => batch = Some(positive(value)?),
                    Some(("verify", value)) if step.is_none() => {
                        let most = 1 + MOST_DRAFTS;
                        let rows = value.parse().ok().filter(|it| (1..=most).contains(it));
                        step = Some(Step::Verify(
                            rows.ok_or(format!("verify takes 1 to {most} rows"))?,
                        ));
                    }
                    Some(("draft", value)) if step.is_none() => {
                        let draft = Draft::from_str(value, false);
                        step = Some(Step::Drafted(
                            draft.or(Err("draft takes none, ngram or mtp"))?,
                        ));
                    }
                    _ => return Err(malformed()),
                }
            }
            Ok(Test::Decode {
                steps: positive(steps)?,
                depth: depth.unwrap_or(0),
                batch: batch.unwrap_or(1),
                step: step.unwrap_or(Step::Plain),
            })
        }
        _ => Err(malformed()),
    }
}

impl fmt::Display for Test {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Prefill { tokens } => write!(formatter, "pp{tokens}"),
            Self::Decode {
                steps,
                depth,
                batch,
                step,
            } => {
                write!(formatter, "tg{steps} depth={depth} batch={batch}")?;
                match step {
                    Step::Plain => Ok(()),
                    Step::Verify(rows) => write!(formatter, " verify={rows}"),
                    Step::Drafted(draft) => {
                        write!(formatter, " draft={}", format!("{draft:?}").to_lowercase())
                    }
                }
            }
        }
    }
}
