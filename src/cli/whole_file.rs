//! Output files, written under a temporary name and renamed when complete.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::{io, process, thread};

use futures_util::FutureExt;
use tempfile::TempPath;
use tokio::runtime::Builder;

/// A file that appears whole or not at all.
pub struct WholeFile {
    pub file: File,
    /// The temporary name and the final one. Pipes and devices are written in place.
    rename: Option<(TempPath, PathBuf)>,
}

impl WholeFile {
    pub fn create(path: &Path) -> io::Result<Self> {
        if path.exists() && !path.is_file() {
            let file = File::create(path)?;
            return Ok(Self { file, rename: None });
        }
        // A link keeps pointing at the file that it names.
        let path = fs::canonicalize(path).or_else(|_| std::path::absolute(path))?;
        let folder = path.parent().unwrap_or(&path);
        let temporary = tempfile::Builder::new().make_in(folder, |name| File::create_new(name))?;
        let (file, name) = temporary.into_parts();
        remove_at_interrupt(name.to_path_buf())?;
        Ok(Self {
            file,
            rename: Some((name, path)),
        })
    }

    pub fn finish(self) -> io::Result<()> {
        drop(self.file);
        match self.rename {
            Some((name, path)) => Ok(name.persist(path)?),
            None => Ok(()),
        }
    }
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
