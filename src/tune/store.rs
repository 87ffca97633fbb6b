//! The tuning results that the cache keeps between runs.

use std::io;
use std::path::{Path, PathBuf};

use super::in_model::CloseRivals;
use super::profile::{Entry, Profile};
use super::{Problem, TuneOptions};
use crate::device::DeviceInfo;
use crate::error::{Error, Result};
use crate::jit::profile_name;
use crate::report::Report;

/// The cache's profile for one card and compiler.
pub struct Store {
    path: PathBuf,
    profile: Profile,
    /// What this process has tuned.
    fresh: Profile,
    /// The fresh results that a model has yet to confirm.
    pub(super) unconfirmed: Vec<CloseRivals>,
}

impl Store {
    pub fn open(cache: &Path, device: &DeviceInfo, report: &dyn Report) -> Self {
        let name = profile_name(
            &device.name,
            device.sms,
            &device.arch.label(),
            &device.compiler,
        );
        let path = cache.join("profiles").join(name);
        let profile = Profile::read(&path).unwrap_or_else(|error| {
            if !matches!(&error, Error::Io { source, .. } if source.kind() == io::ErrorKind::NotFound) {
                report.note(&format!("cannot use {}; tuning again", path.display()));
            }
            Profile::new(device)
        });
        Self {
            path,
            profile,
            fresh: Profile::new(device),
            unconfirmed: Vec::new(),
        }
    }

    /// Whether both are of one kind of card and compiler.
    pub fn is_like(&self, other: &Self) -> bool {
        self.path == other.path
    }

    /// The results that stand under `options`. With `retune`, only those of this process do.
    pub(super) fn find(
        &self,
        problem: &dyn Problem,
        forced: Option<&str>,
        options: &TuneOptions,
    ) -> Option<&Entry> {
        let profile = if options.retune {
            &self.fresh
        } else {
            &self.profile
        };
        (profile.find(problem, forced)).filter(|it| it.effort >= options.effort)
    }

    pub(super) fn add(&mut self, entry: Entry) {
        self.profile.add(entry.clone());
        self.fresh.add(entry);
    }

    /// Adds the fresh results to the file as it is now, since another process may have written it.
    pub(super) fn save(&mut self) -> Result<&Path> {
        if let Ok(current) = Profile::read(&self.path) {
            self.profile = current;
            self.profile.add_all(&self.fresh);
        }
        self.profile.write(&self.path)?;
        Ok(&self.path)
    }

    /// The fresh results alone, to be pinned. A forced variant's count as any other.
    pub fn into_fresh(mut self) -> Profile {
        self.fresh.forget_forcing();
        self.fresh
    }
}
