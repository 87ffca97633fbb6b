//! Model specs: all that is particular to a family of models. `docs/model-specs.md` is their
//! reference, and `crate::model` evaluates them.

mod definition;
mod file;
mod syntax;
mod write_section;
mod writing;

use std::collections::BTreeMap;
use std::sync::Arc;

use serde_json::Value;

use super::Location;
use super::lookup::find_named;
use crate::error::Result;
pub use file::ModelFile;
use file::TensorEntry;
pub use syntax::{Statement, Syntax};
pub use write_section::WrittenKey;
pub use writing::Writing;

const MOST_ANCESTORS: usize = 32;

/// Settings under the keys that a file would give them.
pub type Keys = serde_json::Map<String, Value>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FileKind {
    Gguf,
    Safetensors,
}

/// A spec with all that it inherits, for one kind of file.
pub struct Model {
    /// In the family's own file.
    pub location: Location,
    pub definitions: BTreeMap<String, Definition>,
    /// A definition of the same name hides one.
    pub tensors: BTreeMap<String, TensorSpec>,
    pub checks: BTreeMap<String, Definition>,
    /// Patterns for the tensors that have no part in the language model.
    pub ignore: Vec<String>,
    /// Never inherited: a family that resembles another rarely has its defaults.
    pub defaults: Value,
    pub tiny: Value,
}

#[derive(Clone, Debug)]
pub struct Definition {
    pub name: String,
    /// `None` for a value, which is not called.
    pub parameters: Option<Vec<String>>,
    /// At least one statement. The last gives the result.
    pub body: Arc<[Statement]>,
    /// The one that it replaces, which is what its own name means within it.
    pub inherited: Option<Box<Definition>>,
    pub location: Location,
}

pub struct TensorSpec {
    pub location: Location,
    pub shape: Shape,
    pub spellings: Vec<Spelling>,
    pub needs_bias: bool,
    /// What a vector's random values lie around.
    pub typical: f32,
    /// Its first name in GGUF, or else the entry's, by which a mix knows it. One outside the layers
    /// starts with a slash.
    pub role: String,
    /// With no file to tell: whether there is such a tensor, and the size that its shape leaves open.
    pub expected: Option<Syntax>,
    pub any: Option<Syntax>,
}

/// Dims have the row length first. One that is `None` is as large as the file has it.
#[derive(Clone, Debug)]
pub enum Shape {
    Vector(Vec<Option<Syntax>>),
    Matrix(Vec<Option<Syntax>>),
    /// The rows of these matrices, which a file may hold together.
    Parts(Vec<String>),
}

/// One name that a file may have for a tensor, without `.weight`.
#[derive(Clone, Debug)]
pub struct Spelling {
    pub name: Syntax,
    /// A row for each input, not for each output.
    pub transposed: bool,
    /// The rows come in this many groups, each with its share of every part.
    pub groups: Option<Syntax>,
}

impl FileKind {
    pub const ALL: [Self; 2] = [Self::Gguf, Self::Safetensors];

    /// Of its section in a spec.
    pub fn key(self) -> &'static str {
        match self {
            Self::Gguf => "gguf",
            Self::Safetensors => "safetensors",
        }
    }
}

impl Spelling {
    fn new(name: &str, transposed: bool, groups: Option<&str>) -> Result<Self, String> {
        let name = match name.strip_prefix('/') {
            Some(whole) => Syntax::text(whole)?,
            None => Syntax::text(&format!("{{layer_prefix}}{name}"))?,
        };
        let groups = groups.map(Syntax::expression).transpose()?;
        Ok(Self {
            name,
            transposed,
            groups,
        })
    }
}

impl ModelFile {
    /// Its ancestors and then itself. Each comes once, after its own parents.
    pub fn lineage<'a>(&'a self, all: &'a [Self]) -> Result<Vec<&'a Self>> {
        let mut lineage = Vec::new();
        self.trace(all, &mut Vec::new(), &mut lineage)?;
        Ok(lineage)
    }

    fn trace<'a>(
        &'a self,
        all: &'a [Self],
        heirs: &mut Vec<&'a str>,
        lineage: &mut Vec<&'a Self>,
    ) -> Result<()> {
        heirs.push(&self.name);
        for (name, location) in &self.parents {
            let parent = find_named("model spec", name, all, |it| &it.name)
                .map_err(|unknown| location.error(unknown.to_string()))?;
            if heirs.contains(&&*parent.name) {
                let cycle = heirs.join(" extends ");
                let message = format!("a cycle of inheritance: {cycle} extends {}", parent.name);
                return Err(location.error(message));
            }
            if lineage.iter().any(|it| it.name == parent.name) {
                continue;
            }
            if heirs.len() + lineage.len() > MOST_ANCESTORS {
                let message = format!("{} has more than {MOST_ANCESTORS} ancestors", heirs[0]);
                return Err(location.error(message));
            }
            parent.trace(all, heirs, lineage)?;
        }
        heirs.pop();
        lineage.push(self);
        Ok(())
    }

    /// Its parents are among `all`.
    pub fn link(&self, kind: FileKind, all: &[Self]) -> Result<Model> {
        let mut model = Model {
            location: self.location.clone(),
            definitions: BTreeMap::new(),
            tensors: BTreeMap::new(),
            checks: BTreeMap::new(),
            ignore: Vec::new(),
            defaults: self.sections[kind as usize].defaults.clone().into(),
            tiny: Value::Null,
        };
        for file in self.lineage(all)? {
            let section = &file.sections[kind as usize];
            for entry in &file.tensors {
                model.add_tensor(entry, kind)?;
            }
            for definition in file.math.iter().chain(&section.settings) {
                let mut definition = definition.clone();
                definition.inherited = model.definitions.remove(&definition.name).map(Box::new);
                (model.definitions).insert(definition.name.clone(), definition);
            }
            let checks = section.checks.iter().cloned();
            model.checks.extend(checks.map(|it| (it.name.clone(), it)));
            model.ignore.extend_from_slice(&section.ignore);
            overlay(&mut model.tiny, &section.tiny);
        }
        Ok(model)
    }
}

impl Model {
    fn add_tensor(&mut self, entry: &TensorEntry, kind: FileKind) -> Result<()> {
        let TensorEntry { name, location, .. } = entry;
        let inherited = match (self.tensors.remove(name), &entry.shape) {
            (Some(inherited), _) => inherited,
            _ if self.definitions.contains_key(name) => {
                let message = format!("a parent defines `{name}`, so no tensor can be called so");
                return Err(location.error(message));
            }
            (None, Some(shape)) => TensorSpec {
                location: location.clone(),
                shape: shape.clone(),
                spellings: Vec::from_iter(match kind {
                    FileKind::Gguf => Spelling::new(name, false, None).ok(),
                    FileKind::Safetensors => None,
                }),
                needs_bias: false,
                typical: 1.0,
                role: name.clone(),
                expected: None,
                any: None,
            },
            (None, None) => {
                let message = format!("no parent has `{name}`, so give its `vector` or `matrix`");
                return Err(location.error(message));
            }
        };
        let tensor = TensorSpec {
            location: location.clone(),
            shape: entry.shape.clone().unwrap_or(inherited.shape),
            spellings: (entry.spellings[kind as usize].clone()).unwrap_or(inherited.spellings),
            needs_bias: entry.needs_bias.unwrap_or(inherited.needs_bias),
            typical: entry.typical.unwrap_or(inherited.typical),
            role: entry.role.clone().unwrap_or(inherited.role),
            expected: entry.expected.clone().or(inherited.expected),
            any: entry.any.clone().or(inherited.any),
        };
        self.tensors.insert(name.clone(), tensor);
        Ok(())
    }
}

fn overlay(base: &mut Value, keys: &Keys) {
    for (key, value) in keys {
        match (&mut base[key], value) {
            (table @ Value::Object(_), Value::Object(inner)) => overlay(table, inner),
            (entry, _) => *entry = value.clone(),
        }
    }
}
