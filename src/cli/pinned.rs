//! A second try with the NVRTC that kgen pins, after another has compiled nothing but wrong kernels.
//! A process keeps its first NVRTC for life, so the command starts again.

use std::process::{Command, ExitCode};
use std::{env, io};

use crate::device::Card;
use crate::error::{Error, Result};
use crate::jit::{CompilerOptions, LOADER_VARIABLE, cache_folder, install_pinned};
use crate::report::Report;

/// `None` if the pinned one is what failed.
pub fn try_again(offline: bool, report: &dyn Report) -> Result<Option<ExitCode>> {
    let options = CompilerOptions {
        cache: cache_folder()?,
        offline,
        driver_major: Some(Card::probe()?.driver_major),
    };
    let Some(folder) = install_pinned(&options, report)? else {
        return Ok(None);
    };
    let before = env::var_os(LOADER_VARIABLE).unwrap_or_default();
    // An empty entry would stand for the working folder.
    let others = Vec::from_iter(env::split_paths(&before).filter(|it| *it != *""));
    if others.first() == Some(&folder) {
        return Ok(None);
    }
    report.note(&format!(
        "trying again with the NVRTC in {}; put that folder first in {LOADER_VARIABLE} to keep it",
        folder.display()
    ));
    let path = env::join_paths([folder].into_iter().chain(others))
        .map_err(|error| Error::Usage(format!("{error}; choose another KGEN_CACHE")))?;
    let failed = || Error::io("start", "kgen".as_ref());
    let mut command = Command::new(env::current_exe().map_err(failed())?);
    command
        .args(env::args_os().skip(1))
        .env(LOADER_VARIABLE, path);
    hand_over(&mut command).map(Some).map_err(failed())
}

/// Keeps the process's id, so that signals reach the new command.
#[cfg(unix)]
fn hand_over(command: &mut Command) -> io::Result<ExitCode> {
    Err(std::os::unix::process::CommandExt::exec(command))
}

#[cfg(not(unix))]
fn hand_over(command: &mut Command) -> io::Result<ExitCode> {
    Ok(ExitCode::from(command.status()?.code().unwrap_or(1) as u8))
}
