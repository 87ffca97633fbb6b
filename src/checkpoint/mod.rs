//! Model files: GGUF, safetensors folders and the hub.

mod bus_error;
mod companion;
mod composed;
mod embedded;
mod folder;
mod gguf;
mod gguf_writer;
pub mod hub;
mod json;
mod mapping;
mod metadata;
mod packed;
mod permuted;
mod pooling;
mod reordered;
mod shards;
mod stored;
mod tensor;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use crate::error::{Error, Result};
use crate::report::Report;
use crate::spec::Specs;
pub use composed::{GgufKeys, GgufValue};
pub use gguf::MAGIC as GGUF_MAGIC;
pub use gguf_writer::{GgufWriter, TensorHeader};
use hub::{Hub, HubName, Wanted};
pub use mapping::{FileWatch, map_file};
pub use metadata::GgufMetadata;
pub use pooling::Pooling;
pub use tensor::Cycle;
pub use tensor::Tensor;

/// The most tensors that are named for one problem. Separate experts may run to many thousands.
const NAMES_SHOWN: usize = 200;

const ADAPTER: &str = "it is a LoRA adapter, not a model; merge it into its base model first";
const PROJECTOR: &str = "it is a vision projector, not a language model; name the GGUF that has \
                         no `mmproj` in its name";

/// What to tell of a GGUF that only goes with a model.
pub fn other_than_a_model(metadata: &GgufMetadata) -> Result<Option<&'static str>> {
    let architecture = metadata.string("general.architecture")?;
    Ok(match (metadata.string("general.type")?, architecture) {
        (Some("adapter"), _) => Some(ADAPTER),
        (Some("mmproj"), _) | (_, Some("clip")) => Some(PROJECTOR),
        _ => None,
    })
}

/// A model's settings and tensors. Weights stay in the mapped files until they are read.
pub struct Checkpoint {
    name: String,
    metadata: Metadata,
    tensors: BTreeMap<String, Tensor>,
    /// Why some tensors are left out.
    problems: Vec<String>,
    watch: FileWatch,
}

pub enum Metadata {
    Gguf(GgufMetadata),
    /// A Hugging Face folder and its `config.json`. The tokenizer's files lie beside it.
    Folder {
        path: PathBuf,
        config: serde_json::Value,
    },
}

impl Metadata {
    /// Reads no tensors, and fetches none unless they share a file with the metadata.
    pub fn open(model: &str, offline: bool, report: &dyn Report) -> Result<Self> {
        let path = locate(model, Wanted::Text, offline, report)?;
        if path.is_dir() {
            folder::metadata(&path)
        } else {
            gguf::metadata(&path).map(Self::Gguf)
        }
    }
}

impl Checkpoint {
    /// `model` is a GGUF file or any of its shards, a safetensors folder, or a [`HubName`].
    /// Tensors that kgen cannot read are left out, and listed in
    /// [`Self::problems`].
    pub fn open(model: &str, specs: &Specs, offline: bool, report: &dyn Report) -> Result<Self> {
        let path = locate(model, Wanted::Model, offline, report)?;
        if !path.is_dir() {
            return gguf::open(&path, specs);
        }
        folder::open(&path, folder_name(model, &path)?, specs)
    }

    /// Needs, and fetches, only a folder's `config.json` or a GGUF's headers. The first then has no
    /// tensors, and those of the second must not be read.
    pub fn open_headers(
        model: &str,
        specs: &Specs,
        offline: bool,
        report: &dyn Report,
    ) -> Result<Self> {
        let path = locate(model, Wanted::Headers, offline, report)?;
        if !path.is_dir() {
            return gguf::open_headers(&path, specs);
        }
        if !path.join(folder::CONFIG).exists() {
            let message = "the folder has no config.json; for GGUF, name the file itself";
            return Err(bad_file(&path, message));
        }
        Ok(Self {
            name: folder_name(model, &path)?,
            metadata: folder::metadata(&path)?,
            tensors: BTreeMap::new(),
            problems: Vec::new(),
            watch: FileWatch::default(),
        })
    }

    /// For a GGUF that holds something other than a model.
    pub fn open_gguf(path: &Path, specs: &Specs) -> Result<Self> {
        gguf::open(path, specs)
    }

    /// The file's stem without shard numbers, or the name of the folder or repository.
    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn metadata(&self) -> &Metadata {
        &self.metadata
    }

    pub fn files(&self) -> Vec<PathBuf> {
        match &self.metadata {
            Metadata::Gguf(metadata) => metadata.shards.clone(),
            Metadata::Folder { path, .. } => folder::files(path),
        }
    }

    /// Of the files that hold the tensors.
    pub fn watch(&self) -> &FileWatch {
        &self.watch
    }

    /// One line for each reason why tensors were left out.
    pub fn problems(&self) -> &[String] {
        &self.problems
    }

    pub fn tensor(&self, name: &str) -> Option<&Tensor> {
        self.tensors.get(name)
    }

    /// Whether any tensor's name begins with `start`.
    pub fn has_tensor_from(&self, start: &str) -> bool {
        let next = self.tensors.range(start.to_owned()..).next();
        next.is_some_and(|(name, _)| name.starts_with(start))
    }

    /// Each with the name under which it is found.
    pub fn named_tensors(&self) -> impl Iterator<Item = (&str, &Tensor)> {
        self.tensors.iter().map(|(name, it)| (&**name, it))
    }

    /// In the order of their names.
    pub fn tensors(&self) -> impl Iterator<Item = &Tensor> {
        self.tensors.values()
    }
}

/// The `config.json` of a safetensors model on the hub, without fetching its weights. `None` for
/// any other model.
pub fn hub_config(
    model: &str,
    specs: &Specs,
    offline: bool,
    report: &dyn Report,
) -> Result<Option<serde_json::Value>> {
    let config = from_hub(model, offline, |hub, name| hub.fetch_config(name, report))?;
    let Some(path) = config.flatten() else {
        return Ok(None);
    };
    let config = json::read_json(&path)?;
    match packed::unsupported_method(&config, specs) {
        Some(problem) => Err(unsupported(model, &[problem])),
        None => Ok(Some(config)),
    }
}

/// One error that names all of a model's `problems`.
pub fn unsupported(model: &str, problems: &[String]) -> Error {
    Error::Model(match problems {
        [only] => format!("{model}: {only}"),
        _ => format!("{model} cannot run:\n  {}", problems.join("\n  ")),
    })
}

/// `path` is where `model` lies.
fn folder_name(model: &str, path: &Path) -> Result<String> {
    let named = match hub_name(model)? {
        Some(name) => name.repository.into(),
        None => path.canonicalize().map_err(Error::io("open", path))?,
    };
    Ok((named.file_name().unwrap_or_default().to_string_lossy()).into_owned())
}

fn hub_name(model: &str) -> Result<Option<HubName>> {
    HubName::of_model(model, &hub::endpoint())
}

/// `None` if `model` is a path.
fn from_hub<T>(
    model: &str,
    offline: bool,
    fetch: impl FnOnce(&Hub, &HubName) -> Result<T>,
) -> Result<Option<T>> {
    let Some(name) = hub_name(model)? else {
        return Ok(None);
    };
    match fetch(&Hub::from_environment(offline)?, &name) {
        // It may have been meant as a path.
        Err(Error::Download(problem)) if model == name.repository => Err(Error::Download(format!(
            "{model} is no file or folder here, so it was taken for a model on the hub: {problem}"
        ))),
        outcome => outcome.map(Some),
    }
}

/// A link stays as it is: the other shards lie beside it, not beside its target.
fn locate(model: &str, wanted: Wanted, offline: bool, report: &dyn Report) -> Result<PathBuf> {
    if let Some(path) = from_hub(model, offline, |hub, name| hub.fetch(name, wanted, report))? {
        return Ok(path);
    }
    match Path::new(model).metadata() {
        Ok(_) => Ok(model.into()),
        Err(error) => Err(Error::Model(format!(
            "cannot open {model}: {error}; a model is a GGUF file, a safetensors folder or \
             owner/repo on the hub"
        ))),
    }
}

/// An error about the file or folder at `path`.
fn bad_file(path: &Path, message: impl AsRef<str>) -> Error {
    Error::Model(format!("{}: {}", path.display(), message.as_ref()))
}

/// Recognises what a failed download leaves in place of a model.
fn check_not_placeholder(path: &Path, bytes: &[u8]) -> Result<()> {
    let start = bytes[..bytes.len().min(64)].to_ascii_lowercase();
    let opens_with = |text: &str| start.trim_ascii_start().starts_with(text.as_bytes());
    let problem = if bytes.is_empty() {
        "the file is empty; download it again"
    } else if opens_with("version https://git-lfs") {
        "this is a Git LFS pointer, not the model; run `git lfs pull`"
    } else if opens_with("<!doctype") || opens_with("<html") {
        "this is an HTML page, not the model; download the raw file"
    } else {
        return Ok(());
    };
    Err(bad_file(path, problem))
}

fn cut_short(size: usize, needed: usize) -> String {
    format!(
        "the file is cut short: it has {size} bytes and needs at least {needed}; download it again"
    )
}

/// The names of tensors that cannot be read, by cause, so that one error names them all.
#[derive(Default)]
struct Unreadable(BTreeMap<String, Vec<String>>);

impl Unreadable {
    fn add(&mut self, cause: String, tensor: String) {
        self.0.entry(cause).or_default().push(tensor);
    }

    fn problems(&self) -> Vec<String> {
        let describe = |(cause, tensors): (&String, &Vec<String>)| {
            let mut list = tensors[..tensors.len().min(NAMES_SHOWN)].join(", ");
            if tensors.len() > NAMES_SHOWN {
                list += &format!(" and {} more", tensors.len() - NAMES_SHOWN);
            }
            let remedy =
                "choose another quantization, or add a format or a packing with --specs DIR";
            format!("kgen cannot read {cause} ({list}); {remedy}")
        };
        self.0.iter().map(describe).collect()
    }
}
