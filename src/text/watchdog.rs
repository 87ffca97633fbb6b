//! The last bound on a chat template. Fuel counts its steps, but one step can double a string.

use std::io::{self, Write};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};
use std::{process, thread};

use crate::host::resident_bytes;

const MOST_TIME: Duration = Duration::from_secs(10);
const MOST_BYTES: usize = 1 << 30;
const TICK: Duration = Duration::from_millis(20);

/// Ends the process if `render` passes a limit, since a thread cannot be stopped.
pub fn watched<T>(render: impl FnOnce() -> T) -> T {
    let (running, ended) = mpsc::channel::<()>();
    let watch = move || {
        let (started, mut before) = (Instant::now(), None);
        while ended.recv_timeout(TICK) == Err(RecvTimeoutError::Timeout) {
            let now = resident_bytes().unwrap_or(0);
            if started.elapsed() > MOST_TIME || now > *before.get_or_insert(now) + MOST_BYTES {
                let message = "error: the chat template needs more than 10 s or 1 GiB; \
                               pass another with --chat-template FILE";
                writeln!(io::stderr(), "{message}").ok();
                process::exit(1);
            }
        }
    };
    // With no thread to spare, fuel is still a bound.
    thread::Builder::new().spawn(watch).ok();
    let result = render();
    drop(running);
    result
}
