//! The flags for sampling and reasoning, which `run` obeys and `serve` takes as defaults.

use clap::{Args, ValueEnum};
use serde_json::{Map, Value};

use crate::error::Result;
use crate::report::Report;
use crate::sampling::Sampling;
use crate::text::{REPETITION_PENALTIES, SamplingChoices, SamplingSettings};

#[derive(Args)]
pub struct ThinkArg {
    /// Whether a reasoning model thinks before it answers [default: as its template says]
    #[arg(long, value_enum)]
    think: Option<Switch>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Switch {
    On,
    Off,
}

impl ThinkArg {
    /// The variables that the flag sets in the chat template `source`.
    pub fn template_options(&self, source: &str, report: &dyn Report) -> Map<String, Value> {
        if self.think.is_some() && !source.contains("enable_thinking") {
            report.note("--think has no effect: the chat template does not use enable_thinking");
        }
        let option = |switch| ("enable_thinking".into(), (switch == Switch::On).into());
        Map::from_iter(self.think.map(option))
    }
}

#[derive(Args)]
#[command(next_help_heading = "Sampling (by default the model's own)")]
pub struct SamplingArgs {
    /// Temperature; 0 always takes the likeliest token
    #[arg(long, value_name = "T", value_parser = temperature, allow_negative_numbers = true)]
    temp: Option<f32>,
    /// Keep the K likeliest tokens; 0 keeps all
    #[arg(long, value_name = "K", allow_negative_numbers = true)]
    top_k: Option<u32>,
    /// Keep the fewest tokens whose probabilities reach P; 1 keeps all
    #[arg(long, value_name = "P", value_parser = fraction, allow_negative_numbers = true)]
    top_p: Option<f32>,
    /// Keep tokens at least P times as likely as the likeliest; 0 keeps all
    #[arg(long, value_name = "P", value_parser = fraction, allow_negative_numbers = true)]
    min_p: Option<f32>,
    /// Weaken by this factor the logits of tokens that the text already has; 1 leaves them
    #[arg(long, value_name = "R", value_parser = penalty, allow_negative_numbers = true)]
    repeat_penalty: Option<f32>,
    /// The same seed gives the same answer; -1 takes a random one
    #[arg(long, value_name = "N", default_value = "-1", value_parser = seed, allow_negative_numbers = true)]
    seed: Seed,
}

/// `None` is a random one.
#[derive(Clone, Copy)]
struct Seed(Option<u64>);

fn seed(text: &str) -> Result<Seed, &'static str> {
    match (text, text.parse()) {
        ("-1", _) => Ok(Seed(None)),
        (_, Ok(seed)) => Ok(Seed(Some(seed))),
        (_, Err(_)) => Err("expected a whole number of 0 or more, or -1 for a random seed"),
    }
}

fn temperature(text: &str) -> Result<f32, &'static str> {
    let value = text.parse().ok().filter(|t| (0.0..=f32::MAX).contains(t));
    value.ok_or("expected a number of 0 or more")
}

fn fraction(text: &str) -> Result<f32, &'static str> {
    let value = text.parse().ok().filter(|p| (0.0..=1.0).contains(p));
    value.ok_or("expected a number from 0 to 1")
}

fn penalty(text: &str) -> Result<f32, String> {
    let (least, most) = REPETITION_PENALTIES.into_inner();
    let value = text.parse().ok().filter(|r| (least..=most).contains(r));
    value.ok_or_else(|| format!("expected a number from {least} to {most}"))
}

impl SamplingArgs {
    pub fn choices(&self) -> SamplingChoices {
        SamplingChoices {
            temperature: self.temp,
            top_k: self.top_k,
            top_p: self.top_p,
            min_p: self.min_p,
            repetition_penalty: self.repeat_penalty,
        }
    }

    /// `None` if it is to be random.
    pub fn seed(&self) -> Option<u64> {
        self.seed.0
    }

    pub fn resolve(&self, model: SamplingChoices) -> Result<SamplingSettings> {
        // Nine digits are enough to vary answers, and few enough to type again.
        let random = || fastrand::u64(..1_000_000_000);
        (self.choices()).resolve(model, self.seed().unwrap_or_else(random))
    }
}

/// The flags that would repeat an answer.
pub fn describe_sampling(settings: &SamplingSettings) -> String {
    let Sampling {
        temperature,
        top_k,
        top_p,
        min_p,
        seed,
    } = settings.draw;
    let mut line = format!("sampling: --temp {temperature}");
    if temperature != 0.0 {
        line += &format!(" --top-k {top_k} --top-p {top_p} --min-p {min_p} --seed {seed}");
    }
    if let Some(penalty) = settings.repetition_penalty {
        line += &format!(" --repeat-penalty {penalty}");
    }
    line
}
