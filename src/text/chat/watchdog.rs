//! The last bound on a chat template. Fuel pays for steps and for most data, but printing or dropping a
//! value is free, and a value can share its parts, nest without end or contain itself.

use std::io::{self, Write};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;
use std::{panic, process, thread};

use crate::host::resident_bytes;

const MOST_TIME: Duration = Duration::from_secs(10);
const MOST_BYTES: usize = 1 << 30;
pub(super) const LIMITS: &str = "more than 10 s or 1 GiB";
const TICK: Duration = Duration::from_millis(20);

/// Only reserved. With the first, endless recursion meets the limit on memory before it overflows.
/// The second is for machines that refuse so much.
const STACK_BYTES: [usize; 2] = [2 * MOST_BYTES, 8 << 20];

/// Ends the process if `work` passes a limit, since a thread cannot be stopped.
pub fn watched<T: Send>(work: impl Fn() -> T + Sync) -> io::Result<T> {
    let work = &work;
    thread::scope(|scope| {
        let (running, ended) = mpsc::channel::<()>();
        let start = |bytes| {
            let running = running.clone();
            let builder = thread::Builder::new().stack_size(bytes);
            builder.spawn_scoped(scope, move || (work(), running).0)
        };
        let worker = start(STACK_BYTES[0]).or_else(|_| start(STACK_BYTES[1]))?;
        drop(running);
        // Ticks are counted, since a clock would go on while the process is suspended.
        let (mut waited, mut before) = (Duration::ZERO, None);
        while ended.recv_timeout(TICK) == Err(RecvTimeoutError::Timeout) {
            let now = resident_bytes().unwrap_or(0);
            waited += TICK;
            if waited > MOST_TIME || now > *before.get_or_insert(now) + MOST_BYTES {
                let remedy = "pass another with --chat-template FILE";
                writeln!(
                    io::stderr(),
                    "error: the chat template needs {LIMITS}; {remedy}"
                )
                .ok();
                process::exit(1);
            }
        }
        Ok((worker.join()).unwrap_or_else(|cause| panic::resume_unwind(cause)))
    })
}
