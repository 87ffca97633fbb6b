//! Files that are written under a temporary name, and renamed when complete.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};

use tempfile::TempPath;

use crate::error::{Error, Result};

const PREFIX: &str = ".kgen-";
const SUFFIX: &str = ".partial";
/// As in Linux.
const MOST_LINKS: usize = 40;

/// The temporary names in use, for [`discard_unfinished`].
static UNFINISHED: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());

/// A reader finds the old contents or the new, never a part. As after a shell's `>`, a link still
/// leads to the file, and the file has the permissions that it had.
pub struct WholeFile {
    pub file: File,
    /// `None` for pipes, devices and open descriptors, which are written in place.
    rename: Option<Rename>,
}

struct Rename {
    from: TempPath,
    to: PathBuf,
    _listed: Listed,
}

/// An entry of [`UNFINISHED`].
struct Listed(PathBuf);

impl Drop for Listed {
    fn drop(&mut self) {
        unfinished().retain(|path| *path != self.0);
    }
}

impl WholeFile {
    pub fn create(path: &Path) -> io::Result<Self> {
        if path.to_string_lossy().ends_with(std::path::is_separator) {
            return Err(io::Error::other("that names a folder; add the file's name"));
        }
        let Some(to) = replaceable(path)? else {
            let file = File::options().append(true).open(path)?;
            return Ok(Self { file, rename: None });
        };
        let old = fs::metadata(&to).ok();
        let mut unfinished = unfinished();
        let temporary = (tempfile::Builder::new().prefix(PREFIX).suffix(SUFFIX))
            .make_in(to.parent().unwrap_or(&to), |it| {
                create_like(it, old.as_ref())
            })?;
        let (file, from) = temporary.into_parts();
        unfinished.push(from.to_path_buf());
        let _listed = Listed(from.to_path_buf());
        let rename = Some(Rename { from, to, _listed });
        Ok(Self { file, rename })
    }

    /// The contents reach the disk first, or a power cut could leave neither the old nor the new.
    pub fn finish(self) -> io::Result<()> {
        if self.rename.is_some() {
            self.file.sync_all()?;
        }
        self.finish_unsynced()
    }

    fn finish_unsynced(self) -> io::Result<()> {
        drop(self.file);
        match self.rename {
            Some(Rename { from, to, .. }) => Ok(from.persist(to)?),
            None => Ok(()),
        }
    }
}

/// Where the links from `path` end, if that is a plain file or nothing yet.
fn replaceable(path: &Path) -> io::Result<Option<PathBuf>> {
    let mut path = std::path::absolute(path)?;
    for _ in 0..MOST_LINKS {
        let folder = fs::canonicalize(path.parent().unwrap_or(&path))?;
        // Whoever holds such a descriptor would not see a file that took its name.
        if folder.starts_with("/proc") || folder == Path::new("/dev/fd") {
            return Ok(None);
        }
        if !path.is_symlink() {
            return Ok((path.is_file() || !path.exists()).then_some(path));
        }
        path = folder.join(fs::read_link(&path)?);
    }
    Err(io::Error::other("its links run in a circle"))
}

#[cfg(unix)]
fn create_like(path: &Path, old: Option<&fs::Metadata>) -> io::Result<File> {
    use std::os::unix::fs::{MetadataExt, OpenOptionsExt, fchown};

    let Some(old) = old else {
        return File::create_new(path);
    };
    let mut options = File::options();
    let file = (options.write(true).create_new(true).mode(old.mode())).open(path)?;
    // Not every user may give a file away, and not every file system has modes. The file is then
    // still no more open than the old one.
    fchown(&file, None, Some(old.gid())).ok();
    fchown(&file, Some(old.uid()), None).ok();
    file.set_permissions(old.permissions()).ok();
    Ok(file)
}

#[cfg(not(unix))]
fn create_like(path: &Path, _: Option<&fs::Metadata>) -> io::Result<File> {
    File::create_new(path)
}

fn unfinished() -> MutexGuard<'static, Vec<PathBuf>> {
    UNFINISHED.lock().unwrap_or_else(PoisonError::into_inner)
}

/// For a process that is about to end without its destructors. No file can be begun afterwards.
pub fn discard_unfinished() {
    let paths = unfinished();
    paths.iter().for_each(|path| drop(fs::remove_file(path)));
    std::mem::forget(paths);
}

/// Whether a process that was killed in a write would leave a file of this name.
pub fn is_temporary(name: &str) -> bool {
    name.starts_with(PREFIX) && name.ends_with(SUFFIX)
}

/// Creates the file's folder if need be.
pub fn write_whole(path: &Path, bytes: &[u8]) -> Result<()> {
    write(path, bytes, WholeFile::finish)
}

/// [`write_whole`] without the wait for the disk, for the many files that can be made again.
pub fn write_unsynced(path: &Path, bytes: &[u8]) -> Result<()> {
    write(path, bytes, WholeFile::finish_unsynced)
}

fn write(path: &Path, bytes: &[u8], finish: fn(WholeFile) -> io::Result<()>) -> Result<()> {
    let folder = path.parent().unwrap_or(Path::new(""));
    fs::create_dir_all(folder).map_err(Error::io("create", folder))?;
    let write = |mut whole: WholeFile| whole.file.write_all(bytes).and_then(|()| finish(whole));
    (WholeFile::create(path).and_then(write)).map_err(Error::io("write", path))
}
