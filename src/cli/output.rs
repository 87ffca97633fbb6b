//! Output files, which replace no input, have nothing printed into them, and leave no part behind
//! when a signal ends the command.

use std::path::{Path, PathBuf};
use std::{fs, io, process};

use super::console::{divert_stdout, outlast_stdout};
use super::signals::{ENDING, catch};
use crate::error::{Error, Result};
use crate::spec::Specs;
use crate::whole_file::discard_unfinished;

/// Comes before a command that writes to `out` prints anything.
pub fn prepare_output(out: Option<&Path>, specs: &Specs) -> Result<()> {
    spare_inputs(out, specs.own_files())?;
    let Some(out) = out else {
        return Ok(());
    };
    if receives(out, io::stderr()) {
        return Err(Error::Usage(format!(
            "standard error goes to {}, so notes would end up in the output; send one elsewhere",
            out.display()
        )));
    }
    if receives(out, io::stdout()) {
        divert_stdout();
    }
    outlast_stdout();
    catch(ENDING, |number| {
        discard_unfinished();
        process::exit(128 + number);
    })
}

/// Whether what is printed to `stream` would be kept as part of `path`. A terminal keeps nothing.
#[cfg(unix)]
fn receives(path: &Path, stream: impl std::os::fd::AsFd) -> bool {
    use std::os::unix::fs::{FileTypeExt, MetadataExt};

    let stream = stream.as_fd().try_clone_to_owned();
    let stream = stream.and_then(|it| fs::File::from(it).metadata());
    let (Ok(stream), Ok(file)) = (stream, fs::metadata(path)) else {
        return false;
    };
    (stream.dev(), stream.ino()) == (file.dev(), file.ino()) && !file.file_type().is_char_device()
}

#[cfg(not(unix))]
fn receives(_: &Path, _: impl io::Write) -> bool {
    false
}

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
