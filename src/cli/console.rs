//! The two output streams. Nothing here panics when one of them is closed.

use std::fmt::Display;
use std::io::{self, ErrorKind, IsTerminal, Write};
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use crate::error::{Error, Result};
use crate::report::Report;

const STDOUT: &str = "standard output";

/// A task that ends sooner than this draws no bar.
const BAR_DELAY: Duration = Duration::from_millis(200);

/// The time between progress lines in a log.
const LINE_INTERVAL: Duration = Duration::from_secs(3);

static DIVERTED: AtomicBool = AtomicBool::new(false);

static HAS_OUTPUT_FILE: AtomicBool = AtomicBool::new(false);

/// Set by Ctrl-C in a chat, where it stops the answer and not the command.
pub static INTERRUPTED: AtomicBool = AtomicBool::new(false);

/// Sends to stderr what would go to stdout, which from now on carries only an output file.
pub fn divert_stdout() {
    DIVERTED.store(true, Ordering::Relaxed);
}

/// A file is the command's result, so a reader of stdout that stops listening must not end the work.
pub fn outlast_stdout() {
    HAS_OUTPUT_FILE.store(true, Ordering::Relaxed);
}

/// Much of what kgen prints comes from a model's files, and must not drive the terminal.
fn harmless(text: &str) -> String {
    let is_command = |it: char| it.is_control() && !matches!(it, '\n' | '\t');
    text.replace('\r', "").replace(is_command, "\u{fffd}")
}

/// Writes to stdout at once.
pub fn print(text: impl Display) -> Result<()> {
    print_exactly(&harmless(&text.to_string()))
}

/// A program that reads a model's answer gets every character of it.
pub fn print_answer(text: &str) -> Result<()> {
    match io::stdout().is_terminal() {
        true => print(text),
        false => print_exactly(text),
    }
}

fn print_exactly(text: &str) -> Result<()> {
    if DIVERTED.load(Ordering::Relaxed) {
        print_to_stderr(text);
        return Ok(());
    }
    let mut stdout = io::stdout().lock();
    let written = write!(stdout, "{text}").and_then(|()| stdout.flush());
    match written.map_err(Error::io("write to", Path::new(STDOUT))) {
        Err(error) if is_closed_stdout(&error) && HAS_OUTPUT_FILE.load(Ordering::Relaxed) => Ok(()),
        outcome => outcome,
    }
}

pub fn print_line(text: impl Display) -> Result<()> {
    print(format_args!("{text}\n"))
}

pub fn is_closed_stdout(error: &Error) -> bool {
    matches!(error, Error::Io { path, source, .. }
        if path == Path::new(STDOUT) && source.kind() == ErrorKind::BrokenPipe)
}

/// Writes to stderr. A failure is dropped: there is nowhere left to report it.
pub fn print_to_stderr(text: &str) {
    io::stderr().write_all(harmless(text).as_bytes()).ok();
}

/// Reports on stderr: with a bar on a terminal, and otherwise with a line now and then.
pub struct Console {
    terminal: bool,
    task: Mutex<Option<Task>>,
}

struct Task {
    name: String,
    /// When the task began, or when its last line was written.
    quiet_since: Instant,
    /// Cleared from the screen when dropped.
    bar: Option<ProgressBar>,
}

impl Console {
    pub fn new() -> Self {
        Self {
            terminal: io::stderr().is_terminal(),
            task: Mutex::new(None),
        }
    }

    fn task(&self) -> MutexGuard<'_, Option<Task>> {
        self.task.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Report for Console {
    fn note(&self, message: &str) {
        let write = || print_to_stderr(&format!("{message}\n"));
        match self.task().as_ref().and_then(|task| task.bar.as_ref()) {
            Some(bar) => bar.suspend(write),
            None => write(),
        }
    }

    fn is_interrupted(&self) -> bool {
        INTERRUPTED.load(Ordering::Relaxed)
    }

    fn progress(&self, name: &str, done: u64, total: u64) {
        let mut current = self.task();
        current.take_if(|task| task.name != name || done >= total);
        if done >= total {
            return;
        }
        let task = current.get_or_insert_with(|| Task {
            name: name.to_owned(),
            quiet_since: Instant::now(),
            bar: None,
        });
        let quiet = task.quiet_since.elapsed();
        if self.terminal && quiet >= BAR_DELAY {
            let bar = task
                .bar
                .get_or_insert_with(|| new_bar(name).with_elapsed(quiet));
            bar.update(|state| {
                state.set_len(total);
                state.set_pos(done);
            });
        } else if !self.terminal && quiet >= LINE_INTERVAL {
            task.quiet_since = Instant::now();
            let percent = 100.0 * done as f64 / total as f64;
            print_to_stderr(&format!("{name}: {percent:.0}%\n"));
        }
    }
}

fn new_bar(name: &str) -> ProgressBar {
    let style = ProgressStyle::with_template("{msg} [{wide_bar}] {percent:>3}% {elapsed}")
        .expect("the template is well formed");
    ProgressBar::no_length()
        .with_style(style.progress_chars("=> "))
        .with_message(harmless(name))
        .with_finish(ProgressFinish::AndClear)
}
