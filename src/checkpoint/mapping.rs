//! Mapped files, and noticing when one changes under its map.
//!
//! A map shows the file as it is now, so `cp` over a model in use would silently change its answers.
//! Work on mapped weights is therefore followed by [`FileWatch::check`]. A file that is renamed,
//! removed or replaced by a rename has not changed: the map keeps the old one.

use std::fs::File;
use std::io;
use std::ops::{Deref, Range};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use memmap2::Mmap;

use super::bad_file;
use super::bus_error::Guard;
use super::tensor::Blocks;
use crate::error::{Error, Result};

pub struct Mapping {
    map: Mmap,
    origin: Arc<Origin>,
}

/// A file as it was when it was mapped.
struct Origin {
    path: PathBuf,
    file: File,
    stamp: Stamp,
    guard: Guard,
}

/// The length and the time of the last write, which the system sets before it changes a byte.
type Stamp = (u64, SystemTime);

fn stamp(file: &File) -> io::Result<Stamp> {
    let metadata = file.metadata()?;
    Ok((metadata.len(), metadata.modified()?))
}

impl Origin {
    fn check(&self) -> Result<()> {
        let problem = if stamp(&self.file).ok() != Some(self.stamp) {
            "the file was changed while it was in use; start again, and replace a model by \
             renaming a new file to its name"
        } else if self.guard.has_faulted() {
            "a part of the file could not be read; check its disk, and start again"
        } else {
            return Ok(());
        };
        Err(bad_file(&self.path, problem))
    }
}

pub fn map_file(path: &Path) -> Result<Arc<Mapping>> {
    let file = File::open(path).map_err(Error::io("open", path))?;
    let stamp = stamp(&file).map_err(Error::io("open", path))?;
    // SAFETY: the map is only read. Should the file change, what was computed from its bytes is
    // thrown away, and should it be cut, the guard supplies zeros.
    let map = unsafe { Mmap::map(&file) }.map_err(Error::io("map", path))?;
    let origin = Arc::new(Origin {
        path: path.to_owned(),
        file,
        stamp,
        guard: Guard::new(&map),
    });
    Ok(Arc::new(Mapping { map, origin }))
}

impl Mapping {
    /// See [`FileWatch::check`].
    pub fn check(&self) -> Result<()> {
        self.origin.check()
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        self.origin.guard.end();
    }
}

impl Deref for Mapping {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.map
    }
}

impl AsRef<[u8]> for Mapping {
    fn as_ref(&self) -> &[u8] {
        &self.map
    }
}

impl Blocks for Mapping {
    fn release(&self, range: Range<usize>) {
        self.map.release(range);
    }
}

/// Some files that are or were mapped. It does not keep their maps.
#[derive(Clone, Default)]
pub struct FileWatch(Vec<Arc<Origin>>);

impl FileWatch {
    pub(super) fn add(&mut self, mapping: &Mapping) {
        self.0.push(mapping.origin.clone());
    }

    pub fn extend(&mut self, other: &Self) {
        self.0.extend_from_slice(&other.0);
    }

    /// Fails unless all that has been read from the files so far is what they held when mapped.
    pub fn check(&self) -> Result<()> {
        self.0.iter().try_for_each(|origin| origin.check())
    }
}
