//! Fetches models from the Hugging Face hub into the cache that `huggingface_hub` uses.
//!
//! A repository's folder holds `refs/<revision>` (a commit), `blobs/<etag>` (contents),
//! `snapshots/<commit>/<file>` (links to blobs) and `.no_exist/<commit>/<file>` (files known to be
//! absent). To these kgen adds `.files-<commit>`, the list from which it picks a GGUF, and
//! `.headers-<commit>/<file>`, the starts of GGUFs whose weights were not wanted. The hub is
//! asked only about what the cache cannot answer, so a fetched model starts with no network, and
//! stays at its commit.

mod choice;
mod download;
mod http;
mod name;
mod retry;
mod snapshot;
mod stored;

use std::path::PathBuf;
use std::time::Duration;
use std::{env, fs};

use super::folder::CONFIG;
use crate::error::{Error, Result};
use crate::report::Report;
pub use name::{HubName, Pick};
use snapshot::Snapshot;

const DEFAULT_ENDPOINT: &str = "https://huggingface.co";

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Wanted {
    Model,
    /// The tokenizer, with as little else as possible.
    Text,
    /// A folder's config, or the start of each file of a GGUF.
    Headers,
}

pub struct Hub {
    /// With no slash at the end.
    pub endpoint: String,
    pub token: Option<String>,
    pub cache: PathBuf,
    pub offline: bool,
    /// Before a failed request is repeated. Each further pause is twice as long.
    pub first_pause: Duration,
}

fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

pub(super) fn endpoint() -> String {
    let endpoint = variable("HF_ENDPOINT").unwrap_or_else(|| DEFAULT_ENDPOINT.into());
    endpoint.trim_end_matches('/').to_owned()
}

impl Hub {
    pub fn from_environment(offline: bool) -> Result<Self> {
        let home = variable("HF_HOME").map(PathBuf::from).or_else(|| {
            let caches = variable("XDG_CACHE_HOME").map(PathBuf::from);
            let caches = caches.or_else(|| Some(dirs::home_dir()?.join(".cache")))?;
            Some(caches.join("huggingface"))
        });
        let cache = variable("HF_HUB_CACHE")
            .map(PathBuf::from)
            .or_else(|| Some(home.as_ref()?.join("hub")))
            .ok_or_else(|| Error::Download("there is no home folder; set HF_HOME".into()))?;
        let token = variable("HF_TOKEN").or_else(|| fs::read_to_string(home?.join("token")).ok());
        let is_on = |value: String| matches!(&*value.to_lowercase(), "1" | "on" | "yes" | "true");
        Ok(Self {
            endpoint: endpoint(),
            token: token.map(|token| token.trim().to_owned()),
            cache,
            offline: offline || variable("HF_HUB_OFFLINE").is_some_and(is_on),
            first_pause: Duration::from_secs(1),
        })
    }

    /// The path of `config.json`, if `name` means a safetensors model.
    pub fn fetch_config(&self, name: &HubName, report: &dyn Report) -> Result<Option<PathBuf>> {
        let fetch = |snapshot: &Snapshot| match snapshot.is_safetensors()? {
            true => snapshot.require(CONFIG).map(Some),
            false => Ok(None),
        };
        Snapshot::open(self, name, report)?.or_from_cache(fetch)
    }

    /// A folder of config, tokenizer and safetensors, or the first file of a GGUF.
    pub fn fetch(&self, name: &HubName, wanted: Wanted, report: &dyn Report) -> Result<PathBuf> {
        let fetch = |snapshot: &Snapshot| match snapshot.is_safetensors()? {
            true => snapshot.fetch_folder(wanted),
            false => snapshot.fetch_gguf(wanted),
        };
        Snapshot::open(self, name, report)?.or_from_cache(fetch)
    }
}
