//! `kgen serve`: a model behind OpenAI's and Anthropic's APIs.

use std::path::PathBuf;
use std::process::{Command, ExitCode};
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::time::Duration;
use std::{env, io, thread};

use axum::http::Uri;
use clap::Args;
use clap::builder::NonEmptyStringValueParser;

use super::console::print_to_stderr;
use super::device_args::DeviceArgs;
use super::drafts::DraftArgs;
use super::embed::{self, PoolingArg};
use super::sampling::{SamplingArgs, ThinkArg};
use super::{MODEL_HELP, Session, invocation};
use crate::backend::{Capacity, MOST_SEQUENCES, PAGE};
use crate::engine::Scheduler;
use crate::error::{Error, Result};
use crate::report::Report;
use crate::server::{Access, Defaults, Model, Server};
use crate::text::{ChatFormat, TextSettings, read_template, render_for_parent};

/// With this as its only argument, kgen renders chat templates for the server that started it.
const RENDERER: &str = "--render-chat-templates";

/// The lines of the log that may wait to be printed, and how long the last get before the server exits.
const LOG_LINES: usize = 4096;
const LOG_TIME: Duration = Duration::from_secs(1);

#[derive(Args)]
pub struct ServeArgs {
    #[arg(help = MODEL_HELP)]
    model: String,
    /// The name under which the server lists the model [default: the model's own]
    #[arg(long, value_name = "NAME", value_parser = NonEmptyStringValueParser::new())]
    alias: Option<String>,
    /// The address to listen on; 0.0.0.0 lets other machines in
    #[arg(long, default_value = "127.0.0.1")]
    host: String,
    /// The port to listen on; 0 takes a free one
    #[arg(long, default_value_t = 8080, allow_negative_numbers = true)]
    port: u16,
    /// The most requests that run at once [default: as many as memory holds, up to 256]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=MOST_SEQUENCES as i64))]
    parallel: Option<u16>,
    /// Refuse requests without this key [default: $KGEN_API_KEY, or none]
    #[arg(long, value_name = "KEY", value_parser = key)]
    api_key: Option<String>,
    /// Let web pages from this origin use the server; * is any. May be repeated
    #[arg(long, value_name = "ORIGIN", value_parser = origin)]
    allow_origin: Vec<String>,
    /// A Jinja template to use in place of the model's
    #[arg(long, value_name = "FILE")]
    chat_template: Option<PathBuf>,
    #[command(flatten)]
    think: ThinkArg,
    #[command(flatten)]
    drafts: DraftArgs,
    #[command(flatten)]
    pooling: PoolingArg,
    #[command(flatten)]
    sampling: SamplingArgs,
    #[command(flatten)]
    device: DeviceArgs,
}

/// No client could send any other key in a header.
fn key(text: &str) -> Result<String, String> {
    match text.trim() {
        "" => Err("the key is empty".into()),
        key if key.bytes().all(|byte| matches!(byte, b' '..=b'~')) => Ok(key.into()),
        _ => Err("the key must be printable ASCII".into()),
    }
}

fn key_from_environment() -> Result<Option<String>> {
    let found = env::var_os("KGEN_API_KEY").map(|text| key(&text.to_string_lossy()));
    (found.transpose())
        .map_err(|fault| Error::Usage(format!("in KGEN_API_KEY, {fault}; change or unset it")))
}

/// As a browser writes it.
fn origin(text: &str) -> Result<String, String> {
    let text = text.trim_end_matches('/').to_ascii_lowercase();
    let is_origin =
        |uri: Uri| uri.scheme().is_some() && uri.path_and_query().is_some_and(|it| it == "/");
    match text == "*" || text == "null" || text.parse().is_ok_and(is_origin) {
        true => Ok(text),
        false => Err("expected * or a scheme and host, such as http://localhost:3000".into()),
    }
}

pub fn serve(session: &Session, args: &ServeArgs) -> Result<()> {
    let (loader, report) = (args.device.resolve(session)?, &session.report);
    let access = Access {
        api_key: match &args.api_key {
            Some(key) => Some(key.clone()),
            None => key_from_environment()?,
        },
        origins: args.allow_origin.clone(),
    };
    let is_open = access.api_key.is_none();
    let (log, printed) = print_log();
    // A port that is taken shows before the minutes of loading.
    let server = Server::listen(&args.host, args.port, access, log)?;
    if is_open && !server.address().ip().is_loopback() {
        report.note("anyone who can reach this machine can use the server; --api-key guards it");
    }

    let (name, plan, mut text, draft) = session.open_with_text(&args.model, &args.drafts)?;
    // A default out of range would otherwise fail each request that leaves it open.
    if let Err(error) = args.sampling.resolve(text.sampling) {
        report.note(&format!("{error}, or set it in each request"));
    }
    let (source, tool_source) = match &args.chat_template {
        Some(path) => (Some(read_template(path)?), None),
        None => (text.chat_template.clone(), text.tool_template.clone()),
    };
    let defaults = Defaults {
        sampling: args.sampling.choices(),
        seed: args.sampling.seed(),
        template_options: (args.think)
            .template_options(source.as_deref().unwrap_or_default(), report),
    };
    let (format, tool_format) = (
        chat_format(source, &mut text)?,
        chat_format(tool_source, &mut text)?,
    );
    if let (Some(format), Some(path)) = (&format, &args.chat_template) {
        format.expect_message_shown(path)?;
    }
    let (is_encoder, readout) = (plan.is_encoder(), args.pooling.readout(&plan, &text));
    match tool_format.as_ref().or(format.as_ref()) {
        _ if is_encoder => {}
        None => report.note(
            "the model has no chat template, so only /v1/completions answers; \
             --chat-template FILE gives it one",
        ),
        Some(format) if !format.knows_tools() => report.note(
            "the chat template has no tool syntax that kgen knows, so tools will be described in \
             the system message",
        ),
        Some(_) => {}
    }
    let parallel = args.parallel.map(usize::from);
    let capacity = Capacity {
        kv: loader.kv,
        draft,
        ..Capacity::of_a_server(parallel, loader.context, plan.needs_slots())
    };
    let engine = embed::load(session, &loader, plan, capacity, readout)?;
    report.note(&match is_encoder {
        true => format!(
            "an encoder, for inputs of up to {} tokens",
            engine.longest_input()
        ),
        false => format!(
            "up to {} requests at once, in a pool of {} tokens",
            engine.room().sequences,
            engine.room().pages * PAGE
        ),
    });
    let scheduler = Scheduler::new(engine, text.stop_tokens.clone());

    let signals = server.signals()?;
    let load_time = session.started.elapsed().as_secs_f64();
    report.note(&format!("loaded in {load_time:.2} s"));
    report.note(&format!("serving at http://{}/v1", server.address()));
    let name = args.alias.clone().unwrap_or(name);
    let outcome = server.run(
        Model {
            name,
            text,
            format,
            tool_format,
            defaults,
        },
        scheduler,
        signals,
    );
    printed.recv_timeout(LOG_TIME).ok();
    outcome
}

/// Prints the lines that it is sent on a thread of its own. The receiver's end comes after the last.
fn print_log() -> (SyncSender<String>, Receiver<()>) {
    let ((log, lines), (printing, printed)) = (mpsc::sync_channel(LOG_LINES), mpsc::channel());
    thread::spawn(move || {
        lines
            .iter()
            .for_each(|line: String| print_to_stderr(&(line + "\n")));
        drop(printing);
    });
    (log, printed)
}

fn chat_format(source: Option<String>, text: &mut TextSettings) -> Result<Option<ChatFormat>> {
    let format = |source: String| ChatFormat::with_renderer(&source, text, Some(renderer));
    source.map(format).transpose()
}

fn renderer() -> io::Result<Command> {
    let mut command = invocation::again(|| {
        // This stays the running program when an upgrade replaces its file.
        let itself = PathBuf::from("/proc/self/exe");
        match itself.exists() {
            true => Ok(itself),
            false => env::current_exe(),
        }
    })?;
    command.arg(RENDERER);
    Ok(command)
}

/// `None` unless a server started this process as its renderer.
pub fn run_as_renderer() -> Option<ExitCode> {
    (invocation::arguments() == [RENDERER]).then(|| {
        let outcome = render_for_parent(io::stdin().lock(), io::stdout().lock());
        outcome.map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
    })
}
