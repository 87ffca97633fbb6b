//! What the cache holds, and keeping it within its limit.

use std::path::{Path, PathBuf};
use std::time::SystemTime;
use std::{env, fs};

use crate::error::{Error, Result};

const LIMIT_VARIABLE: &str = "KGEN_CACHE_MB";
const DEFAULT_LIMIT_MB: u64 = 2000;

/// Only these are ever removed: `KGEN_CACHE` may name a folder that holds other things too.
#[derive(Clone, Copy, PartialEq, Eq)]
#[cfg_attr(feature = "engine", derive(clap::ValueEnum))]
pub enum CachePart {
    /// Compiled kernels, for cards and for the emulator
    Kernels,
    /// What the tuner measured
    Profiles,
    /// The compiler, if kgen installed it
    Nvrtc,
}

pub struct CachedFile {
    path: PathBuf,
    pub bytes: u64,
    used: SystemTime,
}

impl CachePart {
    fn holds(self, folder: &str) -> bool {
        match self {
            Self::Kernels => matches!(folder, "cubins" | "emulator"),
            Self::Profiles => folder == "profiles",
            Self::Nvrtc => super::locate::is_installed_as(folder),
        }
    }

    fn folders(self, cache: &Path) -> impl Iterator<Item = PathBuf> {
        let entries = fs::read_dir(cache).into_iter().flatten().flatten();
        let own = entries.filter(move |it| self.holds(&it.file_name().to_string_lossy()));
        own.map(|it| it.path())
    }

    pub fn files(self, cache: &Path) -> Vec<CachedFile> {
        let (mut folders, mut files) = (Vec::from_iter(self.folders(cache)), Vec::new());
        while let Some(folder) = folders.pop() {
            // Another process may remove anything meanwhile.
            for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
                match entry.metadata() {
                    Ok(it) if it.is_dir() => folders.push(entry.path()),
                    Ok(it) => files.push(CachedFile {
                        path: entry.path(),
                        bytes: it.len(),
                        used: it.modified().unwrap_or(SystemTime::UNIX_EPOCH),
                    }),
                    Err(_) => {}
                }
            }
        }
        files
    }

    pub fn clear(self, cache: &Path) -> Result<()> {
        (self.folders(cache))
            .try_for_each(|it| fs::remove_dir_all(&it).map_err(Error::io("remove", &it)))
    }
}

/// In bytes, for [`CachePart::Kernels`].
pub fn cache_limit() -> Result<u64> {
    let Some(text) = env::var_os(LIMIT_VARIABLE).filter(|it| !it.is_empty()) else {
        return Ok(DEFAULT_LIMIT_MB * 1_000_000);
    };
    let megabytes = text.to_str().and_then(|it| it.parse::<u32>().ok());
    megabytes
        .map(|it| u64::from(it) * 1_000_000)
        .ok_or_else(|| {
            let message = format!("{LIMIT_VARIABLE} is {text:?}; set it to a number of megabytes");
            Error::Usage(message)
        })
}

/// Removes the kernels that were used longest ago, until the rest take at most `limit` bytes.
pub fn trim_cache(cache: &Path, limit: u64) {
    let mut files = CachePart::Kernels.files(cache);
    // The emulator's own few files are not kernels, and a running emulator needs them.
    files.retain(|it| {
        let name = it.path.file_name().unwrap_or_default().to_string_lossy();
        name.contains('-') || name.starts_with('.')
    });
    files.sort_by_key(|it| std::cmp::Reverse(it.used));
    let mut total = 0;
    for file in files {
        total += file.bytes;
        if total > limit {
            fs::remove_file(file.path).ok();
        }
    }
}

/// A cache that cannot be written is not trimmed either, so a failure costs nothing.
pub fn mark_used(path: &Path) {
    let file = fs::File::options().write(true).open(path);
    file.and_then(|it| it.set_modified(SystemTime::now())).ok();
}
