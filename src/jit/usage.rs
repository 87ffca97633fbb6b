//! What the cache holds, and keeping it within its limit.

use std::io::ErrorKind;
use std::path::Path;
use std::{env, fs};

use super::contents::{self, Group};
use crate::error::{Error, Result};

const LIMIT_VARIABLE: &str = "KGEN_CACHE_MB";
const DEFAULT_LIMIT_MB: u64 = 2000;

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

impl CachePart {
    fn groups(self, cache: &Path) -> Vec<Group> {
        match self {
            Self::Kernels => [
                contents::shipments(cache),
                kernels(cache),
                contents::emulator_runtimes(cache),
            ]
            .concat(),
            Self::Profiles => contents::profiles(cache),
            Self::Nvrtc => contents::compilers(cache),
        }
    }

    /// The bytes of each file.
    pub fn sizes(self, cache: &Path) -> Vec<u64> {
        let groups = self.groups(cache);
        let files = groups.iter().flat_map(metadata);
        files.map(|it| it.len()).collect()
    }

    pub fn clear(self, cache: &Path) -> Result<()> {
        for path in self.groups(cache).concat() {
            match fs::remove_file(&path) {
                Err(error) if error.kind() == ErrorKind::NotFound => {}
                outcome => outcome.map_err(Error::io("remove", &path))?,
            }
            // Only an empty folder can be removed.
            for folder in path.ancestors().skip(1).take_while(|it| *it != cache) {
                fs::remove_dir(folder).ok();
            }
        }
        Ok(())
    }
}

/// Without the emulator's runtime, which a running emulator needs.
fn kernels(cache: &Path) -> Vec<Group> {
    [contents::cubins(cache), contents::emulated_kernels(cache)].concat()
}

fn metadata(group: &Group) -> impl Iterator<Item = fs::Metadata> {
    group.iter().filter_map(|path| path.symlink_metadata().ok())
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
    let mut groups = kernels(cache);
    groups.sort_by_cached_key(|it| metadata(it).filter_map(|it| it.modified().ok()).max());
    let mut total = 0;
    for group in groups.iter().rev() {
        total += metadata(group).map(|it| it.len()).sum::<u64>();
        if total > limit {
            group.iter().for_each(|path| drop(fs::remove_file(path)));
        }
    }
}
