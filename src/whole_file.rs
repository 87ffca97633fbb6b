//! Files that are written under a temporary name, and renamed when complete.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use tempfile::TempPath;

use crate::error::{Error, Result};

/// A reader finds the old contents or the new, never a part.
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
        // Left to itself, tempfile makes a file that only its owner can read.
        let temporary = tempfile::Builder::new().make_in(folder, |name| File::create_new(name))?;
        let (file, name) = temporary.into_parts();
        Ok(Self {
            file,
            rename: Some((name, path)),
        })
    }

    pub fn temporary_path(&self) -> Option<&Path> {
        self.rename.as_ref().map(|(name, _)| &**name)
    }

    pub fn finish(self) -> io::Result<()> {
        drop(self.file);
        match self.rename {
            Some((name, path)) => Ok(name.persist(path)?),
            None => Ok(()),
        }
    }
}

/// Creates the file's folder if need be.
pub fn write_whole(path: &Path, bytes: &[u8]) -> Result<()> {
    let folder = path.parent().unwrap_or(Path::new(""));
    fs::create_dir_all(folder).map_err(Error::io("create", folder))?;
    let write = |mut whole: WholeFile| whole.file.write_all(bytes).and_then(|()| whole.finish());
    (WholeFile::create(path).and_then(write)).map_err(Error::io("write", path))
}
