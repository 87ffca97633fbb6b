//! `kgen run`: one answer, or a chat.

use std::path::PathBuf;

use clap::Args;

use super::chat::Chat;
use super::device_args::DeviceArgs;
use super::drafts::DraftArgs;
use super::numbers::positive;
use super::sampling::{SamplingArgs, ThinkArg, describe_sampling};
use super::speaker::Speaker;
use super::{MODEL_HELP, Session};
use crate::backend::Capacity;
use crate::error::{Error, Result};
use crate::report::Report;
use crate::text::{ChatFormat, TextSettings, TextStream, read_template};

#[derive(Args)]
pub struct RunArgs {
    #[arg(help = MODEL_HELP)]
    model: String,
    /// The prompt; without it, kgen chats, and takes each line of a pipe for a turn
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
    #[command(flatten)]
    think: ThinkArg,
    #[command(flatten)]
    drafts: DraftArgs,
    /// After each answer, print the SHA-256 of all that the sequence stores
    #[arg(long)]
    digest: bool,
    #[command(flatten)]
    sampling: SamplingArgs,
    #[command(flatten)]
    device: DeviceArgs,
}

pub fn run(session: &Session, args: &RunArgs) -> Result<()> {
    let loader = args.device.resolve(session)?;
    let (_, plan, mut text, draft) = session.open_with_text(&args.model, &args.drafts)?;
    let sampling = args.sampling.resolve(text.sampling)?;
    let chat = (!args.raw).then(|| new_chat(session, args, &mut text));
    let chat = chat.transpose()?;

    let capacity = Capacity {
        kv: loader.kv,
        captures: usize::from(args.prompt.is_none() && plan.needs_slots()),
        draft,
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
        (Some(chat), None) => chat.converse(&mut speaker),
        (None, prompt) => {
            let prompt = (text.tokenizer).encode(prompt.as_deref().unwrap_or_default())?;
            let stream = TextStream::continuation(&text.tokenizer);
            speaker.answer(&prompt, stream).map(drop)
        }
    }
}

fn new_chat(session: &Session, args: &RunArgs, text: &mut TextSettings) -> Result<Chat> {
    let source = match &args.chat_template {
        Some(path) => read_template(path)?,
        None => text.chat_template.clone().ok_or_else(|| {
            Error::Model(format!(
                "{} has no chat template; use --raw to continue a prompt as it is, \
                 or pass --chat-template FILE",
                args.model
            ))
        })?,
    };
    let options = args.think.template_options(&source, &session.report);
    let format = ChatFormat::new(&source, text)?;
    if let Some(path) = &args.chat_template {
        format.expect_message_shown(path)?;
    }
    Ok(Chat::new(format, args.system.clone(), options))
}
