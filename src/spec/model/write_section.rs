//! The `[write]` section of one model spec, as it is written.

use serde::Deserialize;

use super::Definition;
use super::definition::{definition, definitions};
use crate::error::Result;
use crate::spec::source::{Entries, Formula, Source, in_file_order};

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct RawWriting {
    architecture: Option<String>,
    by_layer: Vec<String>,
    bare: Vec<String>,
    settings: Entries<Formula>,
    sizes: Entries<Formula>,
    keys: Entries<Formula>,
    tensors: Entries<Formula>,
}

/// The section of one spec.
#[derive(Debug)]
pub(super) struct WritingSection {
    pub architecture: Option<String>,
    pub by_layer: Vec<String>,
    pub bare: Vec<String>,
    pub settings: Vec<Definition>,
    pub keys: Vec<WrittenKey>,
    pub tensors: Vec<Definition>,
}

#[derive(Clone, Debug)]
pub struct WrittenKey {
    /// Its name is the key.
    pub value: Definition,
    /// Numbers are written as integers, which llama.cpp does not take for floats or the reverse.
    pub is_size: bool,
    /// It follows from `[gguf.settings]`, where a size of 0 counts as absent.
    pub is_derived: bool,
}

impl RawWriting {
    pub fn checked(self, source: &Source) -> Result<WritingSection> {
        let values = |entries| {
            let entries = in_file_order(entries).into_iter();
            entries.map(|(key, formula)| {
                definition((key.get_ref().clone(), None), (key, formula), source)
            })
        };
        let keys = |entries, is_size| {
            values(entries).map(move |value| {
                Ok(WrittenKey {
                    value: value?,
                    is_size,
                    is_derived: false,
                })
            })
        };
        Ok(WritingSection {
            settings: definitions(&self.settings, source)?,
            keys: (keys(&self.sizes, true).chain(keys(&self.keys, false)))
                .collect::<Result<_>>()?,
            tensors: values(&self.tensors).collect::<Result<_>>()?,
            architecture: self.architecture,
            by_layer: self.by_layer,
            bare: self.bare,
        })
    }
}
