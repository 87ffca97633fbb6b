//! Which files in the cache's folder are kgen's.
//!
//! `KGEN_CACHE` may name a folder that holds other things, even under `cubins` or `profiles`. So a
//! file is kgen's only if its place, its name and what lies in it or beside it all say so.

use std::fs;
use std::path::{Path, PathBuf};

use serde::Deserialize;

use super::cache::is_sidecar;
use super::files::{is_digest, profile_name};
use super::release::is_installation;
use super::shipment::{self, Shipment};
use crate::text_file::read_text;
use crate::whole_file::is_temporary;

/// Files that are of use only together, in the order in which to remove them.
pub type Group = Vec<PathBuf>;

pub fn cubins(cache: &Path) -> Vec<Group> {
    let folders = children(&cache.join("cubins"));
    let group = |path: PathBuf| {
        if is_temporary(name(&path)) {
            return Some(vec![path]);
        }
        let is_own = is_keyed(&path, &["json"]) && is_sidecar(&path);
        is_own.then(|| vec![path.with_extension("cubin"), path])
    };
    (folders.flat_map(|it| children(&it)).filter_map(group)).collect()
}

pub fn shipments(cache: &Path) -> Vec<Group> {
    let records = children(&cache.join("cubins")).map(|it| it.join(shipment::FILE));
    (records
        .filter(|it| Shipment::read(it).is_some())
        .map(|it| vec![it]))
    .collect()
}

/// The emulator's kernels, and what an interrupted build left.
pub fn emulated_kernels(cache: &Path) -> Vec<Group> {
    let is_own =
        |path: &PathBuf| is_keyed(path, &["so", "cpp", "partial"]) || is_temporary(name(path));
    (emulator_files(cache).filter(is_own).map(|it| vec![it])).collect()
}

/// What the emulator's kernels are built and run with.
pub fn emulator_runtimes(cache: &Path) -> Vec<Group> {
    let is_own = |path: &PathBuf| name(path).starts_with("runtime.") || name(path).ends_with(".h");
    vec![emulator_files(cache).filter(is_own).collect()]
}

fn emulator_files(cache: &Path) -> impl Iterator<Item = PathBuf> {
    let is_own = |folder: &PathBuf| is_digest(name(folder)) && folder.join("runtime.cpp").exists();
    let folders = children(&cache.join("emulator")).filter(is_own);
    folders.flat_map(|it| children(&it))
}

/// A profile that `kgen tune --out` put there under another name is the user's.
pub fn profiles(cache: &Path) -> Vec<Group> {
    let is_own = |path: &PathBuf| is_temporary(name(path)) || is_named_for_its_card(path);
    let own = children(&cache.join("profiles")).filter(is_own);
    own.map(|it| vec![it]).collect()
}

fn is_named_for_its_card(path: &Path) -> bool {
    #[derive(Deserialize)]
    struct Card {
        gpu: String,
        arch: String,
        compiler: String,
    }
    let read = || toml::from_str(&read_text(path).ok()?).ok();
    let card: Option<Card> = (name(path).ends_with(".toml") && path.is_file())
        .then(read)
        .flatten();
    // Only the name tells the number of SMs.
    let mut numbers = name(path).split('-').filter_map(|it| it.parse().ok());
    card.is_some_and(|it| {
        numbers.any(|sms| profile_name(&it.gpu, sms, &it.arch, &it.compiler) == name(path))
    })
}

pub fn compilers(cache: &Path) -> Vec<Group> {
    let mut folders = Vec::from_iter(children(cache).filter(|it| is_installation(it)));
    let mut files = Vec::new();
    while let Some(folder) = folders.pop() {
        for path in children(&folder) {
            match path.is_dir() && !path.is_symlink() {
                true => folders.push(path),
                false => files.push(path),
            }
        }
    }
    vec![files]
}

/// Whether the file is named `KERNEL-DIGEST`, with one of `extensions`.
fn is_keyed(path: &Path, extensions: &[&str]) -> bool {
    let key = name(path).rsplit('-').next().unwrap_or_default();
    let mut parts = key.split('.');
    parts.next().is_some_and(is_digest)
        && parts.next_back().is_some_and(|it| extensions.contains(&it))
}

/// Another process may remove anything meanwhile, so what cannot be read is left out.
fn children(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.map(|entry| entry.path())
}

fn name(path: &Path) -> &str {
    (path.file_name().and_then(|it| it.to_str())).unwrap_or_default()
}
