//! How a safetensors folder becomes a GGUF, by the `[write]` sections of a spec and its ancestors.

use std::collections::BTreeMap;

use super::write_section::{WritingSection, WrittenKey};
use super::{Definition, FileKind, Model, ModelFile, Statement, Syntax};
use crate::error::Result;

/// The sections of a spec and its ancestors.
pub struct Writing {
    pub architecture: String,
    /// The folder's model, with the section's settings. All expressions are in its terms.
    pub model: Model,
    pub keys: BTreeMap<String, WrittenKey>,
    /// Keys that have an entry for each layer.
    pub by_layer: Vec<String>,
    /// For the tensors that are not written as the folder has them.
    pub tensors: BTreeMap<String, Definition>,
    /// Tensors whose names take no `.weight`.
    pub bare: Vec<String>,
}

impl ModelFile {
    pub fn is_writable(&self) -> bool {
        self.writing.architecture.is_some()
    }

    /// `None` if the spec names no architecture to write. Its parents are among `all`.
    pub fn link_writing(&self, all: &[Self]) -> Result<Option<Writing>> {
        let Some(architecture) = self.writing.architecture.clone() else {
            return Ok(None);
        };
        let (lineage, model) = (self.lineage(all)?, self.link(FileKind::Safetensors, all)?);
        let read = (lineage.iter()).flat_map(|it| &it.sections[FileKind::Gguf as usize].settings);
        let keys = (read.filter(|it| model.definitions.contains_key(&it.name))).filter_map(derive);
        let mut writing = Writing {
            architecture,
            keys: keys.map(|it| (it.value.name.clone(), it)).collect(),
            model,
            by_layer: Vec::new(),
            tensors: BTreeMap::new(),
            bare: Vec::new(),
        };
        lineage.iter().try_for_each(|it| writing.add(&it.writing))?;
        Ok(Some(writing))
    }
}

impl Writing {
    fn add(&mut self, section: &WritingSection) -> Result<()> {
        let definitions = &mut self.model.definitions;
        for mut definition in section.settings.iter().cloned() {
            definition.inherited = definitions.remove(&definition.name).map(Box::new);
            definitions.insert(definition.name.clone(), definition);
        }
        for tensor in &section.tensors {
            if !self.model.tensors.contains_key(&tensor.name) {
                let message = format!("`{}` is not among the [tensors]", tensor.name);
                return Err(tensor.location.error(message));
            }
            self.tensors.insert(tensor.name.clone(), tensor.clone());
        }
        let keys = section.keys.iter().cloned();
        self.keys.extend(keys.map(|it| (it.value.name.clone(), it)));
        self.by_layer.extend_from_slice(&section.by_layer);
        self.bare.extend_from_slice(&section.bare);
        Ok(())
    }
}

/// `name = size('key')`, with or without a fallback, says that the key holds what the folder's
/// `name` comes to.
fn derive(setting: &Definition) -> Option<WrittenKey> {
    let ([statement], None) = (&*setting.body, &setting.parameters) else {
        return None;
    };
    let mut first = &statement.value;
    while let Syntax::Fallback(parts) = first {
        first = &parts[0];
    }
    let Syntax::Call {
        function,
        positional,
        ..
    } = first
    else {
        return None;
    };
    let [Syntax::Literal(key)] = &positional[..] else {
        return None;
    };
    let value = Statement {
        value: Syntax::Name(setting.name.clone()),
        ..statement.clone()
    };
    (["size", "number", "flag", "text"].contains(&&**function)).then(|| WrittenKey {
        value: Definition {
            name: key.to_string(),
            body: [value].into(),
            ..setting.clone()
        },
        is_size: function == "size",
        is_derived: true,
    })
}
