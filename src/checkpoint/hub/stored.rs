//! The models in the cache, and their removal.
//!
//! Other programs share the cache. A model is only the files that kgen would fetch for it, so the
//! rest of its repository, such as weights for another framework, stays.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::path::{Path, PathBuf};

use super::Hub;
use super::choice::{Choice, choose};
use super::name::{HubName, Pick};
use super::snapshot::{PARTIAL, cached_files};
use crate::checkpoint::folder::{self, INDEX, WEIGHTS};
use crate::error::{Error, Result};

pub struct StoredModel {
    /// As a command takes it.
    pub name: String,
    pub bytes: u64,
    /// Whether all its weights are there.
    pub is_whole: bool,
    /// Of all its revisions.
    files: Vec<PathBuf>,
}

impl Hub {
    /// In the order of their names.
    pub fn stored_models(&self) -> Vec<StoredModel> {
        let name = |root: PathBuf| {
            let folder = root.file_name()?.to_str()?.strip_prefix("models--")?;
            HubName::parse(&folder.replacen("--", "/", 1))
        };
        let names = children(&self.cache).into_iter().filter_map(name);
        (names.flat_map(|name| Repository::new(self, &name).models())).collect()
    }

    /// Gives what was removed.
    pub fn remove(&self, name: &HubName) -> Result<StoredModel> {
        let repository = Repository::new(self, name);
        let model = repository.find(&name.pick)?;
        repository.remove(&model.files)?;
        Ok(model)
    }
}

struct Repository {
    /// `hf:owner/repo`.
    name: String,
    root: PathBuf,
    locks: PathBuf,
}

impl Repository {
    fn new(hub: &Hub, name: &HubName) -> Self {
        Self {
            name: format!("hf:{}", name.repository),
            root: hub.cache.join(name.folder()),
            locks: hub.cache.join(".locks").join(name.folder()),
        }
    }

    fn snapshots(&self) -> Vec<PathBuf> {
        children(&self.root.join("snapshots"))
    }

    /// Downloads that broke off have no file's name, so they count under the repository's own.
    fn models(&self) -> Vec<StoredModel> {
        let mut partial = children(&self.root.join("blobs"));
        partial.retain(|it| it.extension().is_some_and(|it| it == PARTIAL));
        let mut found = BTreeMap::from([(self.name.clone(), (partial, false))]);
        let mut add = |name, files: Vec<PathBuf>, is_whole| {
            let (all, any_is_whole) = found.entry(name).or_default();
            all.extend(files.into_iter().filter(|it| it.symlink_metadata().is_ok()));
            *any_is_whole |= is_whole;
        };
        for snapshot in self.snapshots() {
            let has = |file: &String| snapshot.join(file).exists();
            let is_whole = snapshot.join(WEIGHTS).exists()
                || folder::shards(&snapshot.join(INDEX)).is_ok_and(|it| it.iter().all(has));
            add(self.name.clone(), folder::files(&snapshot), is_whole);
            for choice in Choice::all(&cached_files(&snapshot)) {
                let files = choice.files.iter().map(|it| snapshot.join(it)).collect();
                add(self.tagged(&choice), files, choice.files.iter().all(has));
            }
        }
        found.retain(|_, (files, _)| !files.is_empty());
        let model = |(name, (files, is_whole)): (_, (Vec<PathBuf>, _))| StoredModel {
            name,
            bytes: (targets(&files).iter())
                .filter_map(|it| Some(it.metadata().ok()?.len()))
                .sum(),
            is_whole,
            files,
        };
        found.into_iter().map(model).collect()
    }

    fn tagged(&self, choice: &Choice) -> String {
        format!("{}:{}", self.name, choice.stem)
    }

    fn find(&self, pick: &Pick) -> Result<StoredModel> {
        let mut models = self.models();
        let files = Vec::from_iter(self.snapshots().iter().flat_map(|it| cached_files(it)));
        let choices = Choice::all(&files);
        let tagged = |choice: Option<&Choice>| Some(self.tagged(choice?));
        let name = match pick {
            Pick::Default if models.iter().any(|it| it.name == self.name) => {
                Some(self.name.clone())
            }
            Pick::Default => tagged(choose(&choices, None).ok()),
            Pick::Tag(tag) => tagged(choose(&choices, Some(tag)).ok()),
            Pick::File(file) => tagged(choices.iter().find(|it| it.files.contains(file))),
        };
        if let Some(index) = models.iter().position(|it| Some(&it.name) == name.as_ref()) {
            return Ok(models.swap_remove(index));
        }
        let names = Vec::from_iter(models.into_iter().map(|it| it.name));
        Err(Error::Usage(match names.is_empty() {
            true => format!(
                "{} has not been fetched; `kgen models` lists what has",
                self.name
            ),
            false => format!(
                "that is not one fetched model; name one of these: {}",
                names.join(", ")
            ),
        }))
    }

    fn remove(&self, files: &[PathBuf]) -> Result<()> {
        let is_held = |lock: &PathBuf| File::open(lock).is_ok_and(|it| it.try_lock().is_err());
        if children(&self.locks).iter().any(is_held) {
            let message = format!("{} is being downloaded; stop that first", self.name);
            return Err(Error::Download(message));
        }
        let remove = |path: &PathBuf| fs::remove_file(path).map_err(Error::io("remove", path));
        let blobs = targets(files);
        files.iter().try_for_each(remove)?;
        let within = |it: PathBuf| cached_files(&it).into_iter().map(move |file| it.join(file));
        let left = Vec::from_iter(self.snapshots().into_iter().flat_map(within));
        // A link that leads out of the repository's blobs is the user's own, and so is its target.
        let folder = fs::canonicalize(self.root.join("blobs")).ok();
        let is_own = |it: &&PathBuf| it.exists() && it.parent() == folder.as_deref();
        (blobs.difference(&targets(&left)).filter(is_own)).try_for_each(remove)?;
        // What is known about the repository goes with its last file, so that a new fetch is current.
        if left.is_empty() && children(&self.root.join("blobs")).is_empty() {
            fs::remove_dir_all(&self.root).map_err(Error::io("remove", &self.root))?;
        }
        Ok(())
    }
}

/// The distinct files that `paths` lead to.
fn targets(paths: &[PathBuf]) -> BTreeSet<PathBuf> {
    paths.iter().flat_map(fs::canonicalize).collect()
}

fn children(folder: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let mut paths = Vec::from_iter(entries.map(|entry| entry.path()));
    paths.sort();
    paths
}
