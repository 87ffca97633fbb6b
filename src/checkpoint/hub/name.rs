//! The ways to name a model on the hub, as typed or as pasted from a browser.

use std::path::Path;

use crate::error::{Error, Result};

const PREFIX: &str = "hf:";
const SITES: [&str; 3] = ["huggingface.co/", "www.huggingface.co/", "hf.co/"];
const MAIN: &str = "main";

#[derive(Debug, PartialEq)]
pub struct HubName {
    /// `owner/repo`.
    pub repository: String,
    /// A branch, a tag of git's or a commit.
    pub revision: String,
    pub pick: Pick,
}

/// Which of a repository's models is meant.
#[derive(Debug, PartialEq)]
pub enum Pick {
    /// The safetensors, or else the only GGUF.
    Default,
    /// The GGUF with these words in its path.
    Tag(String),
    /// The GGUF at this path, with its other shards.
    File(String),
}

impl HubName {
    /// `None` if `model` is a path. Whatever exists is one, unless it starts with `hf:`.
    pub fn of_model(model: &str, endpoint: &str) -> Result<Option<Self>> {
        let malformed = || {
            Error::Usage(format!(
                "{model} does not name a model; write hf:owner/repo[:tag], or paste the address \
                 of a model's page or of its GGUF file"
            ))
        };
        let name = match model.strip_prefix(PREFIX) {
            Some(name) => name.strip_prefix("//").unwrap_or(name),
            None if Path::new(model).symlink_metadata().is_ok() => return Ok(None),
            None => model,
        };
        if let Some(path) = path_on_site(name, endpoint) {
            return Self::parse(path).map(Some).ok_or_else(malformed);
        }
        if model.starts_with(PREFIX) {
            return Self::parse(name).map(Some).ok_or_else(malformed);
        }
        if model.starts_with("http://") || model.starts_with("https://") {
            return Err(Error::Usage(format!(
                "{model} is not on the hub; download the file, or set HF_ENDPOINT for a mirror"
            )));
        }
        let repository = model.split(':').next().unwrap_or(model);
        let is_file = [".gguf", ".safetensors"]
            .iter()
            .any(|it| repository.ends_with(it));
        Ok(Self::parse(model).filter(|name| name.repository == repository && !is_file))
    }

    /// `owner/repo`, and then `:tag`, or what follows in the address of a page or a file.
    pub fn parse(name: &str) -> Option<Self> {
        let name = name.split('#').next()?;
        let (name, query) = name.split_once('?').unwrap_or((name, ""));
        let (path, tag) = match name.split_once(':') {
            Some((_, "")) => return None,
            Some((path, tag)) => (path, Some(tag)),
            None => (name.trim_end_matches('/'), None),
        };
        let parts = Vec::from_iter(path.split('/'));
        let ([owner, repo], rest) = parts.split_first_chunk()?;
        // The page of a repository shows one of its files in a panel.
        let shown = query
            .split('&')
            .find_map(|it| it.strip_prefix("show_file_info="));
        let (revision, pick) = match (rest, tag) {
            ([], Some(tag)) => (MAIN, Pick::Tag(tag.into())),
            ([], None) => (
                MAIN,
                Pick::of_file(&shown.unwrap_or("").replace("%2F", "/")),
            ),
            (["tree", revision], None) => (*revision, Pick::Default),
            (["tree", revision, folder @ ..], None) => (*revision, Pick::Tag(folder.join("/"))),
            (["blob" | "resolve", revision, file @ ..], None) => {
                (*revision, Pick::of_file(&file.join("/")))
            }
            (file, None) if path.ends_with(".gguf") => (MAIN, Pick::File(file.join("/"))),
            _ => return None,
        };
        let is_safe = parts.iter().all(|part| is_plain_name(part))
            && !matches!(&pick, Pick::File(file) if !file.split('/').all(is_plain_name));
        is_safe.then(|| Self {
            repository: format!("{owner}/{repo}"),
            revision: revision.into(),
            pick,
        })
    }

    /// The repository's folder in the cache.
    pub(super) fn folder(&self) -> String {
        format!("models--{}", self.repository.replace('/', "--"))
    }
}

impl Pick {
    /// Any file but a GGUF stands for the model that it is a part of.
    fn of_file(path: &str) -> Self {
        match path.ends_with(".gguf") {
            true => Self::File(path.into()),
            false => Self::Default,
        }
    }
}

fn path_on_site<'a>(address: &'a str, endpoint: &str) -> Option<&'a str> {
    let bare = address.split_once("://").map_or(address, |(_, rest)| rest);
    let on_mirror = (address.strip_prefix(endpoint)).and_then(|it| it.strip_prefix('/'));
    on_mirror.or_else(|| SITES.iter().find_map(|site| bare.strip_prefix(site)))
}

/// Whether `name` is safe as one part of a path and of a URL.
pub(super) fn is_plain_name(name: &str) -> bool {
    let allowed = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
    !name.is_empty() && !name.starts_with('.') && name.chars().all(allowed)
}
