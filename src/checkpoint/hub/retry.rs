//! Trying again after faults that pass: a busy hub, a broken connection.

use std::thread;
use std::time::Duration;

use chrono::{DateTime, Utc};

use crate::error::{Error, Result};
use crate::report::Report;

const MOST_RETRIES: u32 = 5;
/// The hub counts requests over five minutes, so its limit never asks for longer.
const LONGEST_PAUSE: Duration = Duration::from_secs(300);

pub(super) enum Fault {
    Lasting(Error),
    /// With the pause that the server asked for, if any.
    Passing(Error, Option<Duration>),
}

impl From<Error> for Fault {
    fn from(error: Error) -> Self {
        Self::Lasting(error)
    }
}

/// Counts the faults in a row, and doubles the pause after each.
pub(super) struct Retries<'a> {
    first_pause: Duration,
    report: &'a dyn Report,
    used: u32,
}

impl<'a> Retries<'a> {
    pub fn new(first_pause: Duration, report: &'a dyn Report) -> Self {
        Self {
            first_pause,
            report,
            used: 0,
        }
    }

    pub fn run<T>(mut self, attempt: impl Fn() -> Result<T, Fault>) -> Result<T> {
        loop {
            match attempt() {
                Ok(value) => return Ok(value),
                Err(fault) => self.pause_after(fault)?,
            }
        }
    }

    /// For an attempt that failed, but got further than the last.
    pub fn reset(&mut self) {
        self.used = 0;
    }

    /// Returns when it is time for the next attempt, or with the error if there is to be none.
    pub fn pause_after(&mut self, fault: Fault) -> Result<()> {
        let (error, asked) = match fault {
            Fault::Lasting(error) => return Err(error),
            Fault::Passing(error, asked) => (error, asked.unwrap_or_default()),
        };
        let give_up = |remedy: &str| Err(Error::Download(format!("{error}; {remedy}")));
        if asked > LONGEST_PAUSE {
            let minutes = asked.as_secs().div_ceil(60);
            return give_up(&format!("it asks to be left alone for {minutes} minutes"));
        }
        if self.used == MOST_RETRIES {
            return give_up("check the network, and run again to resume");
        }
        let pause = asked.max(self.first_pause * (1 << self.used));
        self.used += 1;
        let seconds = pause.as_secs_f64();
        (self.report).note(&format!("{error}; trying again in {seconds:.0} s"));
        thread::sleep(pause);
        Ok(())
    }
}

/// The value of `Retry-After`: seconds, or a date.
pub(super) fn parse_retry_after(value: &str) -> Option<Duration> {
    if let Ok(seconds) = value.parse() {
        return Some(Duration::from_secs(seconds));
    }
    let date = DateTime::parse_from_rfc2822(value).ok()?;
    date.signed_duration_since(Utc::now()).to_std().ok()
}
