//! One commit of a repository in the cache, whose files are fetched as they are needed.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use super::choice::{self, Choice};
use super::http::{Client, Lookup, Remote};
use super::name::is_plain_name;
use super::{Hub, HubName, Pick, Wanted};
use crate::checkpoint::folder::{
    self, CONFIG, INDEX, OPTIONAL_FILES, TOKENIZER, VOCABULARY_FILES, WEIGHTS,
};
use crate::checkpoint::gguf::{MAGIC as GGUF_MAGIC, needs_more_header};
use crate::checkpoint::pooling::{MODULES, POOLING};
use crate::checkpoint::shards::ShardName;
use crate::error::{Error, Result};
use crate::report::Report;
use crate::whole_file::write_whole;

/// The extension of a blob that is being downloaded.
pub(super) const PARTIAL: &str = "incomplete";

pub(super) struct Snapshot<'a> {
    repository: &'a str,
    pick: &'a Pick,
    commit: String,
    /// The repository's folder in the cache.
    root: PathBuf,
    locks: PathBuf,
    /// `None` when offline.
    client: Option<Client<'a>>,
    report: &'a dyn Report,
}

impl<'a> Snapshot<'a> {
    pub fn open(hub: &'a Hub, name: &'a HubName, report: &'a dyn Report) -> Result<Self> {
        let (repository, folder) = (name.repository.as_str(), name.folder());
        let mut snapshot = Self {
            repository,
            pick: &name.pick,
            commit: String::new(),
            root: hub.cache.join(&folder),
            locks: hub.cache.join(".locks").join(&folder),
            client: (!hub.offline).then(|| Client::new(hub, repository, report)),
            report,
        };
        snapshot.commit = snapshot.find_commit(&name.revision)?;
        Ok(snapshot)
    }

    fn find_commit(&self, revision: &str) -> Result<String> {
        if revision.len() == 40 && revision.bytes().all(|it| it.is_ascii_hexdigit()) {
            return Ok(revision.to_owned());
        }
        let reference = self.root.join("refs").join(revision);
        if let Ok(commit) = fs::read_to_string(&reference)
            && is_plain_name(commit.trim())
        {
            return Ok(commit.trim().to_owned());
        }
        let lookup = match (&self.client, self.pick) {
            (Some(client), Pick::Default) => client.describe(revision, CONFIG)?,
            (Some(client), Pick::File(file)) => client.describe(revision, file)?,
            _ => Lookup::NotServed,
        };
        let commit = match lookup {
            Lookup::Found(remote) => remote.commit,
            Lookup::Absent | Lookup::NotServed => self.fetch_list(revision)?.0,
        };
        write_whole(&reference, commit.as_bytes())?;
        Ok(commit)
    }

    fn folder(&self) -> PathBuf {
        self.root.join("snapshots").join(&self.commit)
    }

    /// Another program's download may be whole, yet not record which files are absent.
    pub fn or_from_cache<T>(mut self, fetch: impl Fn(&Self) -> Result<T>) -> Result<T> {
        let error = match fetch(&self) {
            Err(error @ Error::Download(_)) => error,
            outcome => return outcome,
        };
        self.client = None;
        let Ok(cached) = fetch(&self) else {
            return Err(error);
        };
        (self.report).note(&format!("{error}; using the files in the cache"));
        Ok(cached)
    }

    /// Repositories of GGUF files often have a config too, but no weights to go with it.
    pub fn is_safetensors(&self) -> Result<bool> {
        let is_cached = |file| self.folder().join(file).exists();
        let has = |file| Ok::<_, Error>(is_cached(file) || self.describe(file)?.is_some());
        if *self.pick != Pick::Default || !has(CONFIG)? {
            return Ok(false);
        }
        if self.client.is_none() {
            return Ok(is_cached(WEIGHTS)
                || is_cached(INDEX)
                || Choice::all(&self.files()?).is_empty());
        }
        Ok(is_cached(INDEX) || has(WEIGHTS)? || has(INDEX)?)
    }

    /// Weights come last, so that a snapshot that has them is complete.
    pub fn fetch_folder(&self, wanted: Wanted) -> Result<PathBuf> {
        self.require(CONFIG)?;
        if wanted == Wanted::Headers {
            return Ok(self.folder());
        }
        for file in OPTIONAL_FILES {
            self.fetch(file)?;
        }
        if self.fetch(MODULES)?.is_some() {
            self.fetch(POOLING)?;
        }
        if self.fetch(TOKENIZER)?.is_none() {
            for file in VOCABULARY_FILES {
                self.fetch(file)?;
            }
        }
        if wanted == Wanted::Model && self.fetch(WEIGHTS)?.is_none() {
            let index = self.fetch(INDEX)?.ok_or_else(|| self.missing(WEIGHTS))?;
            for shard in folder::shards(&index)? {
                self.require(&shard)?;
            }
        }
        Ok(self.folder())
    }

    pub fn fetch_gguf(&self, wanted: Wanted) -> Result<PathBuf> {
        let files = match self.pick {
            Pick::Default => self.choose_gguf(None)?,
            Pick::Tag(tag) => self.choose_gguf(Some(tag))?,
            Pick::File(file) => match ShardName::parse(file).filter(|it| it.count > 0) {
                Some(shard) => shard.all().collect(),
                None => vec![file.clone()],
            },
        };
        if wanted == Wanted::Headers && !files.iter().all(|it| self.folder().join(it).exists()) {
            let starts = files.iter().map(|file| self.fetch_header(file));
            return Ok(starts.collect::<Result<Vec<_>>>()?.swap_remove(0));
        }
        let first = self.require(&files[0])?;
        if wanted == Wanted::Model {
            for file in &files[1..] {
                self.require(file)?;
            }
        }
        Ok(first)
    }

    /// The start of a GGUF. It lies outside the snapshot, where it would pass for the whole file.
    fn fetch_header(&self, file: &str) -> Result<PathBuf> {
        let path = (self.root.join(format!(".headers-{}", self.commit))).join(file);
        if !needs_more_header(&path) {
            return Ok(path);
        }
        let (Some(client), Some(remote)) = (&self.client, self.describe(file)?) else {
            return Err(self.missing(file));
        };
        let mut bytes = Vec::new();
        while (bytes.len() as u64) < remote.size && needs_more_header(&path) {
            client.download_more(&remote, &mut bytes)?;
            if !bytes.starts_with(GGUF_MAGIC) {
                return Err(client.failed(file, "what came is not a GGUF file"));
            }
            write_whole(&path, &bytes)?;
        }
        Ok(path)
    }

    /// The files of one model.
    fn choose_gguf(&self, tag: Option<&str>) -> Result<Vec<String>> {
        let choices = Choice::all(&self.files()?);
        if choices.is_empty() {
            let repository = self.repository;
            return Err(match tag.and(self.client.as_ref()) {
                Some(_) => Error::Usage(format!(
                    "hf:{repository} has no GGUF for a tag to choose; write hf:{repository} alone"
                )),
                None => self.missing("model"),
            });
        }
        let chosen = choice::choose(&choices, tag).map_err(|fitting| {
            let (problem, listed) = match tag {
                Some(tag) if fitting.is_empty() => {
                    (format!("no GGUF for {tag}"), Vec::from_iter(&choices))
                }
                Some(tag) => (format!("several GGUFs for {tag}"), fitting),
                None => ("several GGUFs".into(), fitting),
            };
            let names: Vec<_> = listed.into_iter().map(Choice::name).collect();
            let repository = self.repository;
            Error::Usage(format!(
                "hf:{repository} has {problem}; write hf:{repository}:TAG, with the end of one of \
                 these names: {}",
                names.join(", ")
            ))
        })?;
        Ok(chosen.files.clone())
    }

    /// Paths within the repository. Those that could lead out of the snapshot are left out.
    fn files(&self) -> Result<Vec<String>> {
        let mut files = match fs::read_to_string(self.list_path(&self.commit)) {
            Ok(list) => list.lines().map(Into::into).collect(),
            Err(_) if self.client.is_none() => cached_files(&self.folder()),
            Err(_) => self.fetch_list(&self.commit)?.1,
        };
        files.retain(|file| file.split('/').all(is_plain_name));
        Ok(files)
    }

    /// The commit and its files.
    fn fetch_list(&self, revision: &str) -> Result<(String, Vec<String>)> {
        let list = self.client.as_ref().map(|client| client.list(revision));
        let (commit, files) = (list.transpose()?.flatten()).ok_or_else(|| self.missing("model"))?;
        write_whole(&self.list_path(&commit), files.join("\n").as_bytes())?;
        Ok((commit, files))
    }

    fn absence_path(&self, file: &str) -> PathBuf {
        self.root.join(".no_exist").join(&self.commit).join(file)
    }

    fn list_path(&self, commit: &str) -> PathBuf {
        self.root.join(format!(".files-{commit}"))
    }

    /// The hub is asked even if the file is on record as absent, since nothing works without it.
    pub fn require(&self, file: &str) -> Result<PathBuf> {
        if self.client.is_some() {
            fs::remove_file(self.absence_path(file)).ok();
        }
        self.fetch(file)?.ok_or_else(|| self.missing(file))
    }

    fn missing(&self, file: &str) -> Error {
        let repository = self.repository;
        Error::Download(match self.client {
            Some(_) => format!(
                "the hub has no {file} for {repository}; check the name, and that the repository \
                 holds safetensors or GGUF"
            ),
            None => format!(
                "there is no {file} for {repository} in {}; run once without --offline and \
                 HF_HUB_OFFLINE to fetch it",
                self.root.display()
            ),
        })
    }

    /// `None` if the repository lacks the file or, offline, if the cache does.
    fn fetch(&self, file: &str) -> Result<Option<PathBuf>> {
        let path = self.folder().join(file);
        if path.exists() {
            return Ok(Some(path));
        }
        let (Some(client), Some(remote)) = (&self.client, self.describe(file)?) else {
            return Ok(None);
        };
        self.store(client, &remote, &path)?;
        Ok(Some(path))
    }

    /// `None` if the repository lacks the file, or when offline.
    fn describe(&self, file: &str) -> Result<Option<Remote>> {
        let absent = self.absence_path(file);
        let Some(client) = self.client.as_ref().filter(|_| !absent.exists()) else {
            return Ok(None);
        };
        match client.describe(&self.commit, file)? {
            Lookup::Found(remote) => Ok(Some(remote)),
            Lookup::Absent => write_whole(&absent, b"").map(|()| None),
            Lookup::NotServed => Ok(None),
        }
    }

    fn store(&self, client: &Client, remote: &Remote, path: &Path) -> Result<()> {
        let blobs = self.root.join("blobs");
        for folder in [&blobs, &self.locks, path.parent().unwrap_or(path)] {
            fs::create_dir_all(folder).map_err(Error::io("create", folder))?;
        }
        let lock_path = self.locks.join(format!("{}.lock", remote.etag));
        let lock = File::create(&lock_path).map_err(Error::io("create", &lock_path))?;
        if lock.try_lock().is_err() {
            let message = format!("waiting for another download of {}", remote.file);
            self.report.note(&message);
            lock.lock().map_err(Error::io("lock", &lock_path))?;
        }
        if path.exists() {
            return Ok(());
        }
        let blob = blobs.join(&remote.etag);
        if !blob.exists() {
            let partial = blobs.join(format!("{}.{PARTIAL}", remote.etag));
            client.download(remote, &partial)?;
            fs::rename(&partial, &blob).map_err(Error::io("create", &blob))?;
        }
        // A link whose blob was deleted may be in the way.
        fs::remove_file(path).ok();
        let to_root = "../".repeat(2 + remote.file.matches('/').count());
        symlink(Path::new(&to_root).join("blobs").join(&remote.etag), path)
            .or_else(|_| fs::rename(&blob, path))
            .map_err(Error::io("create", path))
    }
}

/// The files in a snapshot and in its folders.
pub(super) fn cached_files(folder: &Path) -> Vec<String> {
    let mut files = Vec::new();
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        let name = entry.file_name().to_string_lossy().into_owned();
        if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
            let within = cached_files(&entry.path());
            files.extend(within.iter().map(|file| format!("{name}/{file}")));
        } else {
            files.push(name);
        }
    }
    files
}

#[cfg(unix)]
use std::os::unix::fs::symlink;

/// Elsewhere links need privileges, so snapshots hold the files themselves.
#[cfg(not(unix))]
fn symlink(_: PathBuf, _: &Path) -> std::io::Result<()> {
    Err(std::io::ErrorKind::Unsupported.into())
}
