//! Output files, which replace no input and leave nothing behind after Ctrl-C.

use std::path::{Path, PathBuf};
use std::{fs, io, process, thread};

use futures_util::FutureExt;
use tokio::runtime::Builder;

use crate::error::{Error, Result};
use crate::whole_file::WholeFile;

pub fn spare_inputs(out: Option<&Path>, inputs: &[PathBuf]) -> Result<()> {
    let Some(Ok(out)) = out.map(fs::canonicalize) else {
        return Ok(());
    };
    let is_output = |input: &&PathBuf| fs::canonicalize(input).is_ok_and(|input| input == out);
    match inputs.iter().find(is_output) {
        Some(input) => Err(Error::Usage(format!(
            "the output would overwrite the input {}; write to another file",
            input.display()
        ))),
        None => Ok(()),
    }
}

pub fn create_output(path: &Path) -> io::Result<WholeFile> {
    let whole = WholeFile::create(path)?;
    if let Some(name) = whole.temporary_path() {
        remove_at_interrupt(name.to_owned())?;
    }
    Ok(whole)
}

/// Ctrl-C runs no destructors.
fn remove_at_interrupt(path: PathBuf) -> io::Result<()> {
    let runtime = Builder::new_current_thread().enable_all().build()?;
    let mut interrupt = Box::pin(tokio::signal::ctrl_c());
    // The first poll installs the handler.
    if let Some(outcome) = runtime.block_on(async { (&mut interrupt).now_or_never() }) {
        return outcome.and(Err(io::ErrorKind::Interrupted.into()));
    }
    let watch = move || {
        if runtime.block_on(interrupt).is_ok() {
            fs::remove_file(path).ok();
            process::exit(130);
        }
    };
    thread::Builder::new().spawn(watch).map(drop)
}
