//! Renders Jinja as transformers does, within bounds on its steps and its memory.

use std::fmt::Write;
use std::io;

use minijinja::syntax::SyntaxConfig;
use minijinja::value::Serde;
use minijinja::{AutoEscape, Environment, ErrorKind, State, Value, escape_formatter, filters};
use serde_json::Value as Json;

use super::watchdog::watched;
use crate::error::Result;
use crate::text::json;

const NAME: &str = "chat template";

/// Real templates have under 20 kB, and take about a hundred steps for a message.
const MOST_SOURCE_BYTES: usize = 1 << 20;
const MOST_STEPS: u64 = 5_000_000;
const MOST_PROMPT_BYTES: usize = 64 << 20;

/// A template that renders in this process, and ends it if it runs away.
pub(super) struct Jinja(Environment<'static>);

impl Jinja {
    pub fn new(source: &str) -> Result<Self, minijinja::Error> {
        if source.trim().is_empty() {
            return Err(refusal("it is empty"));
        }
        if source.len() > MOST_SOURCE_BYTES {
            return Err(refusal("it is over the limit of 1 MiB"));
        }
        bounded(|| compile(source)).map(Self)
    }

    pub fn render(&self, variables: &Json) -> Result<String, String> {
        let rendered = bounded(|| {
            let mut prompt = Prompt::default();
            (self.0.get_template(NAME)?).render_captured_to(Serde(variables), &mut prompt)?;
            Ok(String::from_utf8_lossy(&prompt.0).into_owned())
        });
        rendered.map_err(|error| error.to_string())
    }
}

fn compile(source: &str) -> Result<Environment<'static>, minijinja::Error> {
    let mut environment = Environment::new();
    environment.set_fuel(Some(MOST_STEPS));
    // Otherwise an error would carry the template's values out of their bounds.
    environment.set_debug(false);
    let syntax = SyntaxConfig::builder()
        .trim_blocks(true)
        .lstrip_blocks(true)
        .build();
    environment.set_syntax(syntax?);
    environment.set_auto_escape_callback(|_| AutoEscape::None);
    environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    environment.set_formatter(|output, state, value| {
        escape_formatter(output, state, python_float(value).as_ref().unwrap_or(value))
    });
    environment.add_filter("string", |state: &State, value: &Value| {
        python_float(value).map_or_else(|| filters::string(state, value), Ok)
    });
    environment.add_filter("tojson", json::to_json);
    environment.add_test("iterable", is_iterable);
    environment.add_function("raise_exception", raise_exception);
    environment.add_function("strftime_now", strftime_now);
    environment.add_template_owned(NAME, plain_jinja(source))?;
    Ok(environment)
}

/// Names the limit that `work` passes.
fn bounded<T: Send>(
    work: impl Fn() -> Result<T, minijinja::Error> + Sync,
) -> Result<T, minijinja::Error> {
    let result = watched(work).map_err(|error| refusal(&format!("it got no thread: {error}")))?;
    result.map_err(|error| match error.kind() {
        ErrorKind::WriteFailure => refusal("its prompt is over the limit of 64 MiB"),
        ErrorKind::OutOfFuel => refusal("it is over the limit of 5 million steps"),
        _ => error,
    })
}

#[derive(Default)]
struct Prompt(Vec<u8>);

impl io::Write for Prompt {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.0.len() + bytes.len() > MOST_PROMPT_BYTES {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        self.0.extend(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn refusal(message: &str) -> minijinja::Error {
    minijinja::Error::new(ErrorKind::InvalidOperation, message.to_owned())
}

/// Jinja reads every line ending as `\n`. transformers adds a `generation` block, which marks the
/// assistant's words for training and renders as its body.
fn plain_jinja(source: &str) -> String {
    let mut source = source.replace("\r\n", "\n");
    for open in ["{% ", "{%- "] {
        for (tag, plain) in [("generation", "if true"), ("endgeneration", "endif")] {
            for close in [" %}", " -%}"] {
                source =
                    source.replace(&[open, tag, close].concat(), &[open, plain, close].concat());
            }
        }
    }
    source
}

/// A float as the text that Python would print.
fn python_float(value: &Value) -> Option<Value> {
    let is_float = value.is_number() && !value.is_integer();
    let float = is_float.then(|| f64::try_from(value.clone()).ok())??;
    Some(json::float_text(float).into())
}

/// minijinja iterates over `None` and Python does not; templates ask before they count `tools`.
fn is_iterable(value: &Value) -> bool {
    !value.is_none() && value.try_iter().is_ok()
}

fn raise_exception(message: String) -> Result<String, minijinja::Error> {
    Err(refusal(&message))
}

fn strftime_now(format: &str) -> Result<String, minijinja::Error> {
    let mut text = String::new();
    match write!(text, "{}", chrono::Local::now().format(format)) {
        Ok(()) => Ok(text),
        Err(_) => raise_exception(format!("`{format}` is not a time format")),
    }
}
