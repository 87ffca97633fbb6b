//! The real binary, on tiny models, on the CPU.

mod drafts;
mod refusals;
mod run;
#[cfg(unix)]
mod serve;
#[path = "../support/mod.rs"]
mod support;
mod tools;
mod workspace;
