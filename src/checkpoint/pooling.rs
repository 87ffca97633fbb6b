//! How a model's files say that the rows of an input become one.

use std::path::Path;

use serde_json::Value;

use super::json::read_json;
use super::{Metadata, bad_file};
use crate::error::{Error, Result};

/// sentence-transformers lists in this what follows the model, and keeps the pooling's settings in the other.
pub(super) const MODULES: &str = "modules.json";
pub(super) const POOLING: &str = "1_Pooling/config.json";

/// With the numbers of a GGUF's `pooling_type`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Pooling {
    /// The mean over all tokens
    Mean = 1,
    /// The first token
    Cls = 2,
    /// The last token
    Last = 3,
}

impl Metadata {
    pub fn pooling(&self) -> Result<Option<Pooling>> {
        let metadata = match self {
            Self::Gguf(metadata) => metadata,
            Self::Folder { path, .. } => return of_folder(path),
        };
        let architecture = metadata.string("general.architecture")?.unwrap_or_default();
        let key = format!("{architecture}.pooling_type");
        Ok(match metadata.integer(&key)? {
            // 4 marks a reranker, which its tensors show too.
            None | Some(-1 | 0 | 4) => None,
            Some(1) => Some(Pooling::Mean),
            Some(2) => Some(Pooling::Cls),
            Some(3) => Some(Pooling::Last),
            Some(other) => {
                let message = format!("{key} is {other}; kgen supports only 0 to 4");
                return Err(Error::Model(message));
            }
        })
    }
}

fn of_folder(folder: &Path) -> Result<Option<Pooling>> {
    let (path, mut pooling) = (folder.join(MODULES), None);
    if !path.exists() {
        return Ok(None);
    }
    let modules = read_json(&path)?;
    for module in modules.as_array().into_iter().flatten() {
        let kind = module["type"].as_str().unwrap_or_default();
        match kind.rsplit('.').next() {
            Some("Transformer" | "Normalize") => {}
            Some("Pooling") => pooling = Some(mode(&folder.join(POOLING))?),
            _ => {
                let message = format!(
                    "it lists a module of type {kind:?}; kgen supports only Transformer, Pooling and Normalize"
                );
                return Err(bad_file(&path, message));
            }
        }
    }
    Ok(pooling)
}

/// Older files have a flag for each mode, and newer ones its name.
fn mode(path: &Path) -> Result<Pooling> {
    let config = read_json(path)?;
    let flagged = (config.as_object().into_iter().flatten())
        .filter(|(_, value)| **value == Value::Bool(true))
        .filter_map(|(key, _)| key.strip_prefix("pooling_mode_"));
    match Vec::from_iter(flagged.chain(config["pooling_mode"].as_str()))[..] {
        ["mean" | "mean_tokens"] => Ok(Pooling::Mean),
        ["cls" | "cls_token"] => Ok(Pooling::Cls),
        ["lasttoken"] => Ok(Pooling::Last),
        ref modes => Err(bad_file(
            path,
            format!(
                "it asks for the pooling {modes:?}; kgen supports only one of mean, cls and lasttoken"
            ),
        )),
    }
}
