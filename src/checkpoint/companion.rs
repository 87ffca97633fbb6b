//! A second checkpoint beside a model's own, from which drafts come.

use super::metadata::{Entry, GgufMetadata, Values};
use super::{Checkpoint, Metadata};
use crate::error::{Error, Result};

const ARCHITECTURE: &str = "general.architecture";
const BLOCKS: &str = "block_count";
const DRAFT_BLOCKS: &str = "nextn_predict_layers";

/// What a GGUF says of its blocks.
struct Outline {
    architecture: String,
    layers: i64,
    draft_blocks: i64,
}

impl Outline {
    fn of(metadata: &GgufMetadata) -> Result<Self> {
        let architecture = metadata.string(ARCHITECTURE)?.unwrap_or_default();
        let count = |key: &str| metadata.integer(&format!("{architecture}.{key}"));
        let draft_blocks = count(DRAFT_BLOCKS)?.unwrap_or(0);
        Ok(Self {
            architecture: architecture.into(),
            layers: count(BLOCKS)?.unwrap_or(0).saturating_sub(draft_blocks),
            draft_blocks,
        })
    }
}

impl Checkpoint {
    /// Whether it is a GGUF with a model's MTP blocks, and without its layers.
    pub fn holds_only_draft_blocks(&self) -> Result<bool> {
        Ok(match &self.metadata {
            Metadata::Gguf(metadata) => {
                Outline::of(metadata)?.draft_blocks > 0 && !self.has_tensor_from("blk.0.")
            }
            Metadata::Folder { .. } => false,
        })
    }

    /// Takes the MTP blocks of `other`, which [holds only those](Self::holds_only_draft_blocks), in
    /// place of any of its own. Nothing changes that its layers or its head read.
    pub fn adopt_draft_blocks(&mut self, other: Self) -> Result<()> {
        let (name, other_name) = (&self.name, &other.name);
        let (Metadata::Gguf(own), Metadata::Gguf(given)) = (&mut self.metadata, other.metadata)
        else {
            return Err(Error::Usage(format!(
                "the MTP blocks in {other_name} go with a GGUF, and {name} is a folder; name the \
                 model's GGUF"
            )));
        };
        let (model, blocks) = (Outline::of(own)?, Outline::of(&given)?);
        if (&model.architecture, model.layers) != (&blocks.architecture, blocks.layers) {
            return Err(Error::Usage(format!(
                "{other_name} has MTP blocks for a {} model of {} layers, but {name} is a {} model \
                 of {}; name the file that was made from this model",
                blocks.architecture, blocks.layers, model.architecture, model.layers
            )));
        }
        for (key, entry) in given.entries {
            let Some(setting) = key.strip_prefix(&format!("{}.", model.architecture)) else {
                continue;
            };
            let goes_on = |it: &Entry| continues(it, &entry, model.layers as usize);
            if [BLOCKS, DRAFT_BLOCKS].contains(&setting)
                || own.entries.get(&key).is_some_and(goes_on)
            {
                own.entries.insert(key, entry);
            }
        }
        own.shards.extend(given.shards);
        let is_of_a_block = |name: &str| {
            let index = name.strip_prefix("blk.").and_then(|it| it.split_once('.'));
            index.is_some_and(|(index, _)| index.parse().is_ok_and(|it: i64| it >= model.layers))
        };
        self.tensors.retain(|name, _| !is_of_a_block(name));
        (self.tensors).extend(other.tensors.into_iter().filter(|it| is_of_a_block(&it.0)));
        Ok(())
    }

    /// Sizes of one family often pad one vocabulary to different lengths. This gives `wanted` rows to each
    /// matrix that has `own`.
    pub fn pad_vocabulary(&mut self, own: usize, wanted: usize) {
        let by_token = self.tensors.values_mut();
        for tensor in
            by_token.filter(|it| own != wanted && matches!(it.dims[..], [_, n] if n == own))
        {
            *tensor = tensor.resized(wanted);
        }
    }

    /// Back ends take matrices of one name for the same weights, so a second model's need other names.
    /// They are still found under their old ones.
    pub fn set_apart(&mut self) {
        (self.tensors.values_mut()).for_each(|it| it.name.insert_str(0, "draft model's "));
    }
}

/// Whether `longer` is a list by layer that agrees with `own` in all of the model's `layers`.
fn continues(own: &Entry, longer: &Entry, layers: usize) -> bool {
    fn agree<T: PartialEq>(own: &[T], longer: &[T], layers: usize) -> bool {
        let agrees = |start: &[T]| longer.len() > layers && longer.starts_with(start);
        own.get(..layers).is_some_and(agrees)
    }
    let (Entry::Array(own), Entry::Array(longer)) = (own, longer) else {
        return false;
    };
    match (own, longer) {
        (Values::Integers(own), Values::Integers(longer)) => agree(own, longer, layers),
        (Values::Floats(own), Values::Floats(longer)) => agree(own, longer, layers),
        (Values::Booleans(own), Values::Booleans(longer)) => agree(own, longer, layers),
        _ => false,
    }
}
