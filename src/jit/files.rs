//! What all of kgen's caches share: their folder, their names and their digests.

use std::path::{Path, PathBuf};
use std::time::SystemTime;
use std::{env, fs};

use sha2::{Digest, Sha256};

use crate::error::{Error, Result};

/// `KGEN_CACHE`, or else `kgen` in the platform's cache folder. It need not exist yet.
pub fn cache_folder() -> Result<PathBuf> {
    env::var_os("KGEN_CACHE")
        .filter(|folder| !folder.is_empty())
        .map(PathBuf::from)
        .or_else(|| Some(dirs::cache_dir()?.join("kgen")))
        .ok_or_else(|| Error::Usage("this user has no cache folder; set KGEN_CACHE".into()))
}

/// 128 bits of SHA-256 in hexadecimal. Moving a boundary between parts changes it.
pub fn digest(parts: &[&[u8]]) -> String {
    let mut hasher = Sha256::new();
    for part in parts {
        hasher.update((part.len() as u64).to_le_bytes());
        hasher.update(part);
    }
    format!("{:.32x}", hasher.finalize())
}

pub fn is_digest(text: &str) -> bool {
    text.len() == 32 && text.bytes().all(|it| it.is_ascii_hexdigit())
}

/// The file in the cache's `profiles` for a card and a compiler.
pub fn profile_name(gpu: &str, sms: usize, arch: &str, compiler: &str) -> String {
    let name = format!("{gpu} {sms} {arch} {compiler}");
    name.replace(|it: char| !it.is_ascii_alphanumeric(), "-") + ".toml"
}

/// A cache that cannot be written is not trimmed either, so a failure costs nothing.
pub fn mark_used(path: &Path) {
    let file = fs::File::options().write(true).open(path);
    file.and_then(|it| it.set_modified(SystemTime::now())).ok();
}
