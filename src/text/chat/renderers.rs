//! Renders chat templates in child processes. A thread that runs away cannot be stopped, so a server
//! that rendered them itself would end with it.
//!
//! Each message is a line of JSON. A child is sent the template's source, and then answers each set
//! of variables with the prompt or the fault. It ends with its input.

use std::io::{self, BufRead, BufReader, BufWriter, Write};
use std::process::{Child, ChildStdin, ChildStdout, Command, Stdio};
use std::sync::{Mutex, MutexGuard, PoisonError};

use serde::Serialize;
use serde_json::Value;

use super::jinja::Jinja;
use super::watchdog::LIMITS;

/// Gives a command that runs [`render_for_parent`] on its standard streams.
pub type RendererCommand = fn() -> io::Result<Command>;

type Rendered = Result<String, String>;

pub(super) struct Renderers {
    command: RendererCommand,
    /// There are as many children as prompts were ever made at once.
    idle: Mutex<Vec<Renderer>>,
}

impl Renderers {
    pub fn new(command: RendererCommand) -> Self {
        Self {
            command,
            idle: Mutex::default(),
        }
    }

    /// `source` is the same each time.
    pub fn render(&self, source: &str, variables: Value) -> Rendered {
        let idle = {
            let mut idle = self.idle();
            idle.retain_mut(|it| matches!(it.child.try_wait(), Ok(None)));
            idle.pop()
        };
        let mut renderer = (idle.map_or_else(|| Renderer::start(self.command, source), Ok))
            .map_err(|error| format!("it got no process: {error}"))?;
        let rendered = (renderer.ask(variables)).map_err(|_| format!("it needs {LIMITS}"))?;
        self.idle().push(renderer);
        rendered
    }

    fn idle(&self) -> MutexGuard<'_, Vec<Renderer>> {
        self.idle.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

struct Renderer {
    child: Child,
    input: BufWriter<ChildStdin>,
    output: BufReader<ChildStdout>,
}

impl Renderer {
    fn start(command: RendererCommand, source: &str) -> io::Result<Self> {
        let mut command = command()?;
        // Ctrl-C goes to a whole group, and the server still has requests to finish after it.
        #[cfg(unix)]
        std::os::unix::process::CommandExt::process_group(&mut command, 0);
        let mut child = (command.stdin(Stdio::piped()).stdout(Stdio::piped()))
            .stderr(Stdio::null())
            .spawn()?;
        let mut renderer = Self {
            input: BufWriter::new(child.stdin.take().expect("it is piped")),
            output: BufReader::new(child.stdout.take().expect("it is piped")),
            child,
        };
        send(&mut renderer.input, source)?;
        Ok(renderer)
    }

    fn ask(&mut self, variables: Value) -> io::Result<Rendered> {
        send(&mut self.input, variables)?;
        let mut line = String::new();
        self.output.read_line(&mut line)?;
        Ok(serde_json::from_str(&line)?)
    }
}

impl Drop for Renderer {
    fn drop(&mut self) {
        self.child.kill().and_then(|()| self.child.wait()).ok();
    }
}

fn send(output: &mut impl Write, message: impl Serialize) -> io::Result<()> {
    serde_json::to_writer(&mut *output, &message)?;
    writeln!(output)?;
    output.flush()
}

/// The child's side.
pub fn render_for_parent(input: impl BufRead, output: impl Write) -> io::Result<()> {
    let (mut lines, mut output) = (input.lines(), BufWriter::new(output));
    let source: String = serde_json::from_str(&lines.next().transpose()?.unwrap_or_default())?;
    let template = Jinja::new(&source).map_err(io::Error::other)?;
    for line in lines {
        let variables = serde_json::from_str(&line?).map_err(|error| error.to_string());
        let rendered: Rendered = variables.and_then(|it| template.render(&it));
        send(&mut output, rendered)?;
    }
    Ok(())
}
