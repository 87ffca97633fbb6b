//! How the command was started: as a program of its own, or inside Python, whose executable and
//! arguments the process then has.

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::Command;
use std::sync::OnceLock;
use std::{env, io};

static HOSTED: OnceLock<Hosted> = OnceLock::new();

pub struct Hosted {
    pub interpreter: PathBuf,
    /// The interpreter's own arguments, up to those of the command.
    pub script: Vec<OsString>,
    pub arguments: Vec<OsString>,
}

#[cfg(feature = "python")]
impl Hosted {
    /// Runs the command, which a process does once.
    pub fn run(self) -> std::process::ExitCode {
        HOSTED.get_or_init(|| self);
        super::run_command_line()
    }
}

/// What follows the command's name.
pub fn arguments() -> Vec<OsString> {
    match HOSTED.get() {
        Some(hosted) => hosted.arguments.clone(),
        None => env::args_os().skip(1).collect(),
    }
}

/// Starts the command anew, with no arguments yet. `program` finds it where it is one of its own.
pub fn again(program: fn() -> io::Result<PathBuf>) -> io::Result<Command> {
    let Some(hosted) = HOSTED.get() else {
        return program().map(Command::new);
    };
    let mut command = Command::new(&hosted.interpreter);
    command.args(&hosted.script);
    Ok(command)
}
