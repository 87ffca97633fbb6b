//! `kgen run`: one answer, or a chat.

use std::io::{self, IsTerminal};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use clap::{Args, ValueEnum};

use super::console::{print_answer, print_to_stderr};
use super::load::{DeviceArgs, positive};
use super::{MODEL_HELP, Session};
use crate::backend::{Capacity, Draft};
use crate::engine::{Conversation, DraftStatistics, Engine, Finish, Generation, Request};
use crate::error::{Error, Result};
use crate::report::Report;
use crate::sampling::Sampling;
use crate::text::{
    self, ChatFormat, Piece, ReplyParser, SamplingChoices, TextSettings, TextStream, Turn,
};
use crate::text_file::{plain, read_text};

#[derive(Args)]
pub struct RunArgs {
    #[arg(help = MODEL_HELP)]
    model: String,
    /// The prompt; without it, each line of standard input is a turn of a chat
    #[arg(short, value_name = "PROMPT", allow_hyphen_values = true)]
    prompt: Option<String>,
    /// The most tokens in an answer [default: until a stop token or the end of the context]
    #[arg(short = 'n', value_name = "N", value_parser = positive, allow_negative_numbers = true)]
    limit: Option<usize>,
    /// Continue the prompt as it is, without the chat template
    #[arg(long, requires = "prompt", conflicts_with_all = ["system", "chat_template", "think"])]
    raw: bool,
    /// The system message
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    system: Option<String>,
    /// A Jinja template to use in place of the model's
    #[arg(long, value_name = "FILE")]
    chat_template: Option<PathBuf>,
    /// Whether a reasoning model thinks before it answers [default: as its template says]
    #[arg(long, value_enum)]
    think: Option<Switch>,
    /// Verify guessed tokens along with each step; the answer stays the same
    #[arg(long, value_enum, default_value_t = Draft::None)]
    draft: Draft,
    /// After each answer, print the SHA-256 of all that the sequence stores
    #[arg(long)]
    digest: bool,
    #[command(flatten)]
    sampling: SamplingArgs,
    #[command(flatten)]
    device: DeviceArgs,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Switch {
    On,
    Off,
}

#[derive(Args)]
#[command(next_help_heading = "Sampling (by default the model's own)")]
struct SamplingArgs {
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
    /// The same seed gives the same answer [default: random, and printed]
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    seed: Option<u64>,
}

fn temperature(text: &str) -> Result<f32, &'static str> {
    let value = text.parse().ok().filter(|t| (0.0..=f32::MAX).contains(t));
    value.ok_or("expected a number of 0 or more")
}

fn fraction(text: &str) -> Result<f32, &'static str> {
    let value = text.parse().ok().filter(|p| (0.0..=1.0).contains(p));
    value.ok_or("expected a number from 0 to 1")
}

impl SamplingArgs {
    fn resolve(&self, model: SamplingChoices) -> Result<Sampling> {
        let user = SamplingChoices {
            temperature: self.temp,
            top_k: self.top_k,
            top_p: self.top_p,
            min_p: self.min_p,
        };
        // Nine digits are enough to vary answers, and few enough to type again.
        let random = || fastrand::u64(..1_000_000_000);
        user.resolve(model, self.seed.unwrap_or_else(random))
    }
}

pub fn run(session: &Session, args: &RunArgs) -> Result<()> {
    let loader = args.device.resolve(session)?;
    let (_, plan, mut text) = session.open_with_text(&args.model, args.draft)?;
    let sampling = args.sampling.resolve(text.sampling)?;
    let chat = (!args.raw).then(|| Chat::new(session, args, &mut text));
    let chat = chat.transpose()?;

    let capacity = Capacity {
        kv: loader.kv,
        captures: usize::from(args.prompt.is_none() && plan.needs_slots()),
        draft: args.draft,
        ..Capacity::default()
    };
    let engine = loader.load(plan, capacity)?;
    session.report.note(&describe_sampling(&sampling));
    let load_time = session.started.elapsed().as_secs_f64();
    session.report.note(&format!("loaded in {load_time:.2} s"));
    let mut speaker = Speaker {
        report: &session.report,
        conversation: engine.conversation(),
        digest: args.digest,
        engine,
        text: &text,
        sampling,
        limit: args.limit,
        started: args.prompt.is_some().then_some(session.started),
    };
    match (chat, &args.prompt) {
        (Some(mut chat), Some(prompt)) => chat.turn(&mut speaker, prompt.clone()),
        (Some(mut chat), None) => {
            while let Some(line) = read_turn()? {
                chat.turn(&mut speaker, line)?;
            }
            Ok(())
        }
        (None, prompt) => {
            let stream = TextStream::continuation(&text.tokenizer);
            speaker.answer(prompt.as_deref().unwrap_or_default(), stream)?;
            Ok(())
        }
    }
}

struct Chat {
    format: ChatFormat,
    history: text::Conversation,
}

impl Chat {
    fn new(session: &Session, args: &RunArgs, text: &mut TextSettings) -> Result<Self> {
        let source = match &args.chat_template {
            Some(path) => read_text(path)?,
            None => text.chat_template.clone().ok_or_else(|| {
                Error::Model(format!(
                    "{} has no chat template; use --raw to continue a prompt as it is, \
                     or pass --chat-template FILE",
                    args.model
                ))
            })?,
        };
        if args.think.is_some() && !source.contains("enable_thinking") {
            let warning = "--think has no effect: the chat template does not use enable_thinking";
            session.report.note(warning);
        }
        let think = |switch| ("enable_thinking".into(), (switch == Switch::On).into());
        Ok(Self {
            format: ChatFormat::new(&source, text)?,
            history: text::Conversation {
                turns: Vec::from_iter(args.system.clone().map(Turn::System)),
                options: args.think.map(think).into_iter().collect(),
                ..Default::default()
            },
        })
    }

    fn turn(&mut self, speaker: &mut Speaker, question: String) -> Result<()> {
        self.history.turns.push(Turn::User(question));
        let (prompt, thinking) = self.format.render(&self.history).map_err(|error| {
            Error::Model(format!(
                "{error}; pass another with --chat-template FILE, or use --raw"
            ))
        })?;
        let answer = speaker.answer(&prompt, TextStream::message(&speaker.text.tokenizer))?;
        let (mut reasoning, mut content) = (String::new(), String::new());
        for piece in ReplyParser::new(thinking, self.format.syntax(), Vec::new()).finish(&answer) {
            match piece {
                Piece::Reasoning(text) => reasoning += &text,
                Piece::Content(text) => content += &text,
                Piece::Call(_) => unreachable!("no tools were offered"),
            }
        }
        self.history.turns.push(Turn::Assistant {
            reasoning,
            content,
            calls: Vec::new(),
        });
        Ok(())
    }
}

/// The next line of standard input that is not blank, or `None` at its end.
fn read_turn() -> Result<Option<String>> {
    loop {
        if io::stdin().is_terminal() {
            print_to_stderr("> ");
        }
        let line = io::stdin().lines().next().transpose();
        let line = line.map_err(Error::io("read", Path::new("standard input")))?;
        match line.as_deref().map(plain) {
            Some(line) if line.trim().is_empty() => {}
            line => return Ok(line),
        }
    }
}

/// Streams answers to stdout, and their statistics to stderr.
struct Speaker<'a> {
    report: &'a dyn Report,
    engine: Engine,
    conversation: Conversation,
    digest: bool,
    text: &'a TextSettings,
    sampling: Sampling,
    limit: Option<usize>,
    /// When the command started; `None` in a chat, where the time since then includes typing.
    started: Option<Instant>,
}

impl Speaker<'_> {
    fn answer(&mut self, prompt: &str, mut stream: TextStream) -> Result<String> {
        let request = Request {
            prompt: &self.text.tokenizer.encode(prompt)?,
            sampling: self.sampling,
            stop_tokens: &self.text.stop_tokens,
            limit: self.limit,
        };
        let mut answer = String::new();
        let emit = |token| {
            let piece = stream.push(token);
            answer += &piece;
            print_answer(&piece)
        };
        let generation =
            self.engine
                .generate(&mut self.conversation, &request, self.report, emit)?;
        print_answer(&(stream.finish() + "\n"))?;
        self.report_statistics(request.prompt.len(), &generation);
        if self.digest {
            let digest = self.engine.digest(&self.conversation.sequence)?;
            self.report.note(&format!("state digest: {digest}"));
        }
        Ok(answer)
    }

    fn report_statistics(&self, prompt_length: usize, generation: &Generation) {
        if generation.finish == Finish::ContextFull {
            self.report.note(&format!(
                "the answer was cut off: the context of {} tokens is full; --ctx sets its size",
                self.engine.context()
            ));
        }
        if let Some(started) = self.started {
            let wait = (generation.first_token - started).as_secs_f64();
            self.report
                .note(&format!("first token {wait:.2} s after start"));
        }
        let cached = match prompt_length - generation.prefilled {
            0 => String::new(),
            cached => format!(" ({cached} cached)"),
        };
        let DraftStatistics { verified, accepted } = generation.drafts;
        let decoded = generation.decode_steps + accepted;
        self.report.note(&format!(
            "prompt: {prompt_length} tokens{cached}{}; generated: {} tokens{}",
            rate(generation.prefilled, generation.prefill_time),
            decoded + 1,
            rate(decoded, generation.decode_time),
        ));
        if verified > 0 {
            self.report.note(&format!(
                "drafts: {accepted} of {verified} tokens accepted ({:.0}%), {:.2} tokens a step",
                100.0 * accepted as f64 / verified as f64,
                decoded as f64 / generation.decode_steps as f64,
            ));
        }
    }
}

fn rate(tokens: usize, time: Duration) -> String {
    match tokens {
        0 => String::new(),
        _ => format!(", {:.1} tok/s", tokens as f64 / time.as_secs_f64()),
    }
}

fn describe_sampling(sampling: &Sampling) -> String {
    let Sampling {
        temperature,
        top_k,
        top_p,
        min_p,
        seed,
    } = *sampling;
    if temperature == 0.0 {
        return "sampling: --temp 0".into();
    }
    format!(
        "sampling: --temp {temperature} --top-k {top_k} --top-p {top_p} --min-p {min_p} --seed {seed}"
    )
}
