//! `kgen perplexity`: how well a model predicts a text, and how far it is from a base model.
//!
//! Windows and scored tokens are those of llama.cpp's `llama-perplexity`, so the numbers compare.

use std::path::{Path, PathBuf};

use clap::Args;
use rayon::prelude::*;

use super::console::print_line;
use super::device_args::DeviceArgs;
use super::load::Loader;
use super::logits::SCORED_AT_ONCE;
use super::numbers::positive;
use super::{MODEL_HELP, Session};
use crate::backend::{Capacity, Output, Phase};
use crate::engine::{Engine, Sequence};
use crate::error::{Error, Result};
use crate::model;
use crate::ops::Graph;
use crate::report::{Report, Silent};
use crate::text::{TextSettings, Tokenizer};
use crate::text_file::read_text;

pub const DEFAULT_WINDOW: usize = 512;
/// The shortest window whose second half has a token to predict.
const LEAST_WINDOW: usize = 3;

#[derive(Args)]
#[command(mut_arg("ctx", |arg| arg.help("Tokens in a window [default: 512]")))]
pub struct PerplexityArgs {
    #[arg(help = MODEL_HELP)]
    model: String,
    /// A text in UTF-8
    file: PathBuf,
    /// Also measure the KL divergence from this model, which must have the same vocabulary
    #[arg(long, value_name = "BASE")]
    against: Option<String>,
    /// Stop after so many windows
    #[arg(long, value_name = "N", value_parser = positive)]
    windows: Option<usize>,
    /// The kernels that take the text
    #[arg(long, value_enum, default_value_t = Phase::Prefill)]
    path: Phase,
    #[command(flatten)]
    device: DeviceArgs,
}

pub fn perplexity(session: &Session, args: &PerplexityArgs) -> Result<()> {
    let loader = args.device.resolve_for_measuring(session)?;
    let text = read_sample(&args.file)?;
    let model = Model::open(session, &args.model)?;
    let base = (args.against.as_ref().map(|base| Model::open(session, base))).transpose()?;
    if let Some(base) = &base {
        model.check_vocabulary(base)?;
    }
    let length = (loader.context).unwrap_or(DEFAULT_WINDOW.min(model.graph.context));
    let windows = windows(&model.tokenizer, (&args.file, &text), length, args.windows)?;
    let length = windows[0].len();
    let mut model = Reader::new(&loader, model, length, args.path)?;
    let mut base = (base.map(|base| Reader::new(&loader, base, length, args.path))).transpose()?;

    let mut scores = Scores::default();
    for (index, window) in windows.iter().enumerate() {
        scores.add_window(window, &mut model, base.as_mut(), |position| {
            let (done, total) = (index * length + position, windows.len() * length);
            (session.report).progress("reading the text", done as u64, total as u64);
        })?;
    }
    session.report.note(&format!(
        "scored {} tokens in the second halves of {} windows of {length}",
        scores.loss.count,
        windows.len()
    ));
    scores.print()
}

/// Refuses a model that was given in the text's place.
pub fn read_sample(file: &Path) -> Result<String> {
    if file.is_dir() || file.extension().is_some_and(|it| it == "gguf") {
        return Err(Error::Usage(format!(
            "{} is not a text; give the model first, and then the text",
            file.display()
        )));
    }
    read_text(file)
}

/// Up to `count` whole windows, or one short one. Each starts with BOS, if the model wants that.
pub fn windows(
    tokenizer: &Tokenizer,
    (file, text): (&Path, &str),
    length: usize,
    count: Option<usize>,
) -> Result<Vec<Vec<u32>>> {
    if length < LEAST_WINDOW {
        let message = format!("a window needs at least {LEAST_WINDOW} tokens; raise --ctx");
        return Err(Error::Usage(message));
    }
    let most = length.saturating_mul(count.unwrap_or(usize::MAX));
    let (tokens, start) = (tokenizer.encode_start(text, most)?, tokenizer.encode("")?);
    if tokens.len() < LEAST_WINDOW {
        return Err(Error::Usage(format!(
            "{} has {} tokens, and at least {LEAST_WINDOW} are needed",
            file.display(),
            tokens.len()
        )));
    }
    let windows = tokens.chunks_exact(length.min(tokens.len()));
    Ok((windows.map(|window| [&start, &window[start.len()..]].concat())).collect())
}

struct Model<'a> {
    name: &'a str,
    graph: Graph,
    tokenizer: Tokenizer,
}

impl<'a> Model<'a> {
    fn open(session: &Session, name: &'a str) -> Result<Self> {
        let checkpoint = session.open_checkpoint(name)?;
        Ok(Self {
            name,
            graph: model::graph(&checkpoint, &session.specs)?,
            tokenizer: TextSettings::load(checkpoint.metadata())?.tokenizer,
        })
    }

    fn check_vocabulary(&self, base: &Self) -> Result<()> {
        let (own, others) = (self.graph.vocabulary(), base.graph.vocabulary());
        let difference = match self.tokenizer.first_difference(&base.tokenizer) {
            _ if own != others => format!("they have {own} and {others} tokens"),
            Some(token) => format!("they differ at token {token}"),
            None => return Ok(()),
        };
        Err(Error::Usage(format!(
            "{} and {} need the same vocabulary, but {difference}; compare a model with the one \
             that it was made from",
            self.name, base.name
        )))
    }
}

/// A model on its way through a window.
struct Reader<'a> {
    name: &'a str,
    path: Phase,
    engine: Engine,
    sequence: Sequence,
}

impl<'a> Reader<'a> {
    fn new(loader: &Loader, model: Model<'a>, length: usize, path: Phase) -> Result<Self> {
        let capacity = Capacity {
            context: Some(length),
            kv: loader.kv,
            ..Capacity::default()
        };
        let engine = loader.load(model.graph, capacity)?;
        Ok(Self {
            name: model.name,
            path,
            sequence: engine.sequence(),
            engine,
        })
    }

    /// Starts a window with `context`.
    fn begin(&mut self, context: &[u32]) -> Result<()> {
        let (engine, sequence) = (&mut self.engine, &mut self.sequence);
        *sequence = engine.sequence_for(engine.context());
        match self.path {
            Phase::Prefill => engine
                .read_on(sequence, context, Output::Nothing, &Silent)
                .map(drop),
            Phase::Decode => (context.chunks(engine.decode_width())).try_for_each(|tokens| {
                engine
                    .decode(&mut [(sequence, tokens)], Output::Nothing)
                    .map(drop)
            }),
        }
    }

    /// The logarithm of each token's probability, after each of `tokens`.
    fn predict(&mut self, tokens: &[u32]) -> Result<Vec<f32>> {
        let logits = (self.engine).score(&mut self.sequence, tokens, self.path);
        let mut logits = logits.map_err(|error| match error {
            Error::Model(cause) => Error::Model(format!("{}: {cause}", self.name)),
            other => other,
        })?;
        (logits.par_chunks_mut(self.engine.vocabulary())).for_each(|row| {
            let most = row[likeliest(row)];
            let sum: f64 = row.iter().map(|logit| f64::from(logit - most).exp()).sum();
            let excess = sum.ln() as f32;
            row.iter_mut().for_each(|it| *it = *it - most - excess);
        });
        Ok(logits)
    }
}

/// Means over the scored tokens. Losses and divergences are in nats.
#[derive(Default)]
struct Scores {
    loss: Mean,
    base_loss: Mean,
    divergence: Mean,
    agreement: Mean,
}

impl Scores {
    /// The first half of a window is only context, so that no scored token lacks one.
    fn add_window<'a>(
        &mut self,
        window: &[u32],
        model: &mut Reader<'a>,
        mut base: Option<&mut Reader<'a>>,
        reached: impl Fn(usize),
    ) -> Result<()> {
        let (middle, last) = (window.len() / 2, window.len() - 1);
        model.begin(&window[..middle])?;
        (base.iter_mut()).try_for_each(|base| base.begin(&window[..middle]))?;
        let vocabulary = model.engine.vocabulary();
        for start in (middle..last).step_by(SCORED_AT_ONCE) {
            let end = last.min(start + SCORED_AT_ONCE);
            let (tokens, next) = (&window[start..end], &window[start + 1..=end]);
            model.engine.check(0, next)?;
            let own = model.predict(tokens)?;
            let others = base.as_mut().map(|base| base.predict(tokens)).transpose()?;
            for (row, &token) in next.iter().enumerate() {
                let span = row * vocabulary..(row + 1) * vocabulary;
                let base = others.as_ref().map(|others| &others[span.clone()]);
                self.add_token(token as usize, &own[span], base);
            }
            reached(end + 1);
        }
        Ok(())
    }

    fn add_token(&mut self, token: usize, own: &[f32], base: Option<&[f32]>) {
        self.loss.add(-f64::from(own[token]));
        let Some(base) = base else { return };
        self.base_loss.add(-f64::from(base[token]));
        let terms = base.iter().zip(own);
        let terms = terms.map(|(base, own)| f64::from(base.exp() * (base - own)));
        // Rounding alone can take the sum below zero.
        self.divergence.add(terms.sum::<f64>().max(0.0));
        (self.agreement).add(f64::from(likeliest(own) == likeliest(base)));
    }

    fn print(&self) -> Result<()> {
        let perplexity = |loss: &Mean| {
            let value = loss.value().exp();
            format!("{value:.4} +/- {:.4}", value * loss.standard_error())
        };
        print_line(format_args!("perplexity: {}", perplexity(&self.loss)))?;
        if self.base_loss.count == 0 {
            return Ok(());
        }
        print_line(format_args!(
            "base perplexity: {}\nKL divergence: {:.6} +/- {:.6}\nsame top token: {:.2}%",
            perplexity(&self.base_loss),
            self.divergence.value(),
            self.divergence.standard_error(),
            100.0 * self.agreement.value()
        ))
    }
}

fn likeliest(row: &[f32]) -> usize {
    (1..row.len()).fold(
        0,
        |best, token| if row[token] > row[best] { token } else { best },
    )
}

#[derive(Default)]
struct Mean {
    count: usize,
    sum: f64,
    sum_of_squares: f64,
}

impl Mean {
    fn add(&mut self, sample: f64) {
        self.count += 1;
        self.sum += sample;
        self.sum_of_squares += sample * sample;
    }

    fn value(&self) -> f64 {
        self.sum / self.count as f64
    }

    fn standard_error(&self) -> f64 {
        let variance = self.sum_of_squares / self.count as f64 - self.value().powi(2);
        (variance.max(0.0) / (self.count - 1).max(1) as f64).sqrt()
    }
}
