//! Signals, handled on a thread of their own, where anything may be done about them.

use std::{io, thread};

use tokio::runtime::Builder;
use tokio::task::JoinSet;

use crate::error::{Error, Result};

/// Ctrl-C, which has this number everywhere.
pub const INTERRUPT: i32 = 2;

/// The signals with which people, shells and closing terminals end a command.
#[cfg(unix)]
pub const ENDING: &[i32] = &[INTERRUPT, libc::SIGTERM, libc::SIGHUP];
#[cfg(not(unix))]
pub const ENDING: &[i32] = &[INTERRUPT];

/// From now on each of these signals calls `handle` with its number, and does nothing else.
pub fn catch(numbers: &[i32], handle: fn(i32)) -> Result<()> {
    let start = || {
        let runtime = Builder::new_current_thread().enable_all().build()?;
        let mut listeners = JoinSet::new();
        let inside = runtime.enter();
        for &number in numbers.iter().filter(|&&number| !is_ignored(number)) {
            #[cfg(unix)]
            let mut signal = tokio::signal::unix::signal(number.into())?;
            #[cfg(not(unix))]
            let mut signal = tokio::signal::windows::ctrl_c()?;
            listeners.spawn(async move {
                while signal.recv().await.is_some() {
                    handle(number);
                }
            });
        }
        drop(inside);
        thread::Builder::new().spawn(move || runtime.block_on(listeners.join_all()))
    };
    let failed = |error: io::Error| Error::Device(format!("cannot catch signals: {error}"));
    start().map(drop).map_err(failed)
}

/// `nohup` and a shell's `&` ignore signals so that the command outlives them.
#[cfg(unix)]
fn is_ignored(number: i32) -> bool {
    // SAFETY: zeros are a valid `sigaction`, and without a new action the call only reads.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(number, std::ptr::null(), &mut action);
        action.sa_sigaction == libc::SIG_IGN
    }
}

#[cfg(not(unix))]
fn is_ignored(_: i32) -> bool {
    false
}
