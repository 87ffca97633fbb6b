//! A second try with the NVRTC that kgen pins, after another has compiled nothing but wrong kernels.
//! The command starts again, with that one as its toolkit.

use std::process::{Command, ExitCode};
use std::{env, io};

use super::invocation;
use crate::device::Card;
use crate::error::{Error, Result};
use crate::jit::{CompilerOptions, HOME_VARIABLE, cache_folder, install_pinned};
use crate::report::Report;

/// `None` if the pinned one is what failed.
pub fn try_again(offline: bool, report: &dyn Report) -> Result<Option<ExitCode>> {
    let options = CompilerOptions {
        cache: cache_folder()?,
        offline,
        driver_major: Some(Card::probe()?.driver_major),
        capability: None,
    };
    let home = env::var_os(HOME_VARIABLE).unwrap_or_default();
    let Some(folder) = install_pinned(&options, report)?.filter(|it| *it != home) else {
        return Ok(None);
    };
    report.note(&format!(
        "trying again with the NVRTC in {}; set {HOME_VARIABLE} to that folder to keep it",
        folder.display()
    ));
    let failed = || Error::io("start", "kgen".as_ref());
    let mut command = invocation::again(env::current_exe).map_err(failed())?;
    command
        .args(invocation::arguments())
        .env(HOME_VARIABLE, folder);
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
