//! Reads a Hugging Face folder: `config.json` and safetensors, in one file or in shards.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Component, Path, PathBuf};

use super::json::read_json;
use super::mapping::FileWatch;
use super::pooling::{MODULES, POOLING};
use super::stored::read_tensors;
use super::{Checkpoint, Metadata, Unreadable, bad_file, packed};
use crate::error::Result;
use crate::spec::Specs;

pub(super) const CONFIG: &str = "config.json";
pub(super) const WEIGHTS: &str = "model.safetensors";
pub(super) const INDEX: &str = "model.safetensors.index.json";
pub(super) const TOKENIZER: &str = "tokenizer.json";
/// What a folder may have in its place.
pub(super) const VOCABULARY_FILES: [&str; 5] = [
    "vocab.txt",
    "tokenizer.model",
    "vocab.json",
    "merges.txt",
    "added_tokens.json",
];
pub(super) const OPTIONAL_FILES: [&str; 4] = [
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
];

/// Older transformers saved these constants beside the weights, in types that are no format.
const BUFFER_SUFFIXES: [&str; 3] = [".position_ids", ".attn.bias", ".attn.masked_bias"];

pub(super) fn open(path: &Path, name: String, specs: &Specs) -> Result<Checkpoint> {
    let has = |file| path.join(file).exists();
    if has("adapter_config.json") && !has(WEIGHTS) && !has(INDEX) {
        return Err(bad_file(path, super::ADAPTER));
    }
    if !has(CONFIG) || !(has(WEIGHTS) || has(INDEX)) {
        let message = format!(
            "a model's folder holds {CONFIG}, and {WEIGHTS} or {INDEX}; for GGUF, name the file \
             itself"
        );
        return Err(bad_file(path, message));
    }
    let config = read_json(&path.join(CONFIG))?;
    let files = if has(WEIGHTS) {
        BTreeSet::from([WEIGHTS.to_owned()])
    } else {
        shards(&path.join(INDEX))?
    };
    let (mut stored, mut watch) = (BTreeMap::new(), FileWatch::default());
    for file in files {
        for (name, tensor) in read_tensors(&path.join(file), &mut watch)? {
            let is_buffer = BUFFER_SUFFIXES.iter().any(|end| name.ends_with(end));
            if is_buffer && specs.format_of_safetensors_type(&tensor.dtype).is_none() {
                continue;
            }
            if stored.insert(name.clone(), tensor).is_some() {
                return Err(bad_file(path, format!("two shards hold {name}")));
            }
        }
    }
    let (tensors, problems) = match packed::unsupported_method(&config, specs) {
        Some(problem) => (Vec::new(), vec![problem]),
        None => {
            let mut unreadable = Unreadable::default();
            let tensors = packed::assemble(stored, &config, specs, &mut unreadable);
            (tensors, unreadable.problems())
        }
    };
    let path = path.to_owned();
    Ok(Checkpoint {
        name,
        metadata: Metadata::Folder { path, config },
        tensors: (tensors.into_iter().map(|it| (it.name.clone(), it))).collect(),
        problems,
        watch,
    })
}

/// A folder with only a tokenizer has no config.
pub(super) fn metadata(path: &Path) -> Result<Metadata> {
    let config = Some(path.join(CONFIG)).filter(|file| file.exists());
    let config = config.map(|file| read_json(&file)).transpose()?;
    Ok(Metadata::Folder {
        path: path.to_owned(),
        config: config.unwrap_or_default(),
    })
}

/// The files that an index names. They all lie beside it, so a download cannot be led elsewhere.
pub(super) fn shards(index: &Path) -> Result<BTreeSet<String>> {
    let json = read_json(index)?;
    let Some(weight_map) = json["weight_map"].as_object() else {
        return Err(bad_file(index, "weight_map is missing"));
    };
    let is_file_name = |name: &str| {
        let parts: Vec<_> = Path::new(name).components().collect();
        matches!(parts[..], [Component::Normal(_)])
    };
    weight_map
        .values()
        .map(|file| match file.as_str() {
            Some(name) if is_file_name(name) => Ok(name.to_owned()),
            _ => Err(bad_file(index, format!("{file} is not a file's name"))),
        })
        .collect()
}

/// The paths that a model in this folder may be read from.
pub(super) fn files(path: &Path) -> Vec<PathBuf> {
    let shards = shards(&path.join(INDEX)).unwrap_or_default();
    let tokenizer = match path.join(TOKENIZER).exists() {
        true => &[TOKENIZER][..],
        false => &VOCABULARY_FILES,
    };
    let names = [CONFIG, WEIGHTS, INDEX, MODULES, POOLING]
        .into_iter()
        .chain(OPTIONAL_FILES);
    let names = names.chain(tokenizer.iter().copied());
    let names = names.chain(shards.iter().map(String::as_str));
    names.map(|name| path.join(name)).collect()
}
