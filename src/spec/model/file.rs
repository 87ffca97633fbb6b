//! One model spec as it is written.

use serde::Deserialize;
use toml::Spanned;

use super::definition::definitions;
use super::syntax::Syntax;
use super::write_section::{RawWriting, WritingSection};
use super::{Definition, FileKind, Keys, Shape, Spelling};
use crate::error::Result;
use crate::spec::Location;
use crate::spec::source::{Entries, Formula, Source, in_file_order};

/// It bounds the work of the parser.
const MOST_BYTES: usize = 1 << 16;

#[derive(Debug)]
pub struct ModelFile {
    pub name: String,
    pub location: Location,
    pub(super) parents: Vec<(String, Location)>,
    pub(super) math: Vec<Definition>,
    pub(super) tensors: Vec<TensorEntry>,
    /// By [`FileKind`].
    pub(super) sections: [Section; 2],
    pub(super) writing: WritingSection,
}

/// What holds for one kind of file.
#[derive(Debug)]
pub(super) struct Section {
    pub names: Vec<String>,
    pub ignore: Vec<String>,
    pub defaults: Keys,
    pub tiny: Keys,
    pub settings: Vec<Definition>,
    pub checks: Vec<Definition>,
}

/// What it leaves out is inherited.
#[derive(Debug)]
pub(super) struct TensorEntry {
    pub name: String,
    pub location: Location,
    pub shape: Option<Shape>,
    /// By [`FileKind`].
    pub spellings: [Option<Vec<Spelling>>; 2],
    pub needs_bias: Option<bool>,
    pub typical: Option<f32>,
    pub role: Option<String>,
    pub expected: Option<Syntax>,
    pub any: Option<Syntax>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct RawModel {
    name: Spanned<String>,
    summary: Spanned<String>,
    #[serde(default)]
    extends: Vec<Spanned<String>>,
    #[serde(default)]
    math: Entries<Formula>,
    #[serde(default)]
    tensors: Entries<RawTensor>,
    #[serde(default)]
    gguf: RawSection,
    #[serde(default)]
    safetensors: RawSection,
    #[serde(default)]
    write: RawWriting,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct RawSection {
    names: Vec<String>,
    ignore: Vec<String>,
    defaults: Keys,
    tiny: Keys,
    settings: Entries<Formula>,
    checks: Entries<Formula>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct RawTensor {
    vector: Option<Spanned<String>>,
    matrix: Option<Spanned<String>>,
    parts: Option<Vec<String>>,
    gguf: Option<Spanned<RawSpellings>>,
    safetensors: Option<Spanned<RawSpellings>>,
    needs_bias: Option<bool>,
    typical: Option<f32>,
    expected: Option<Spanned<String>>,
    any: Option<Spanned<String>>,
}

#[derive(Deserialize)]
#[serde(
    untagged,
    expecting = "expected a name, a table of `name`, `transposed` and `groups`, or a list of \
                 these"
)]
enum RawSpellings {
    Several(Vec<RawSpelling>),
    One(RawSpelling),
}

#[derive(Deserialize)]
#[serde(untagged, deny_unknown_fields)]
enum RawSpelling {
    Plain(String),
    Arranged {
        name: String,
        #[serde(default)]
        transposed: bool,
        groups: Option<String>,
    },
}

impl ModelFile {
    pub fn parse(file: &str, text: &str) -> Result<Self> {
        let source = Source::new(file, text);
        if text.len() > MOST_BYTES {
            let (file, line) = (file.into(), 1);
            let message = format!("a model spec can have up to {MOST_BYTES} bytes");
            return Err(Location { file, line }.error(message));
        }
        let raw: RawModel = source.read()?;
        source.one_line(&raw.summary)?;
        let parent = |name: &Spanned<String>| (name.get_ref().clone(), source.locate(name));
        let tensors = in_file_order(&raw.tensors).into_iter();
        let tensors = tensors.map(|(name, raw)| raw.checked(name, &source));
        Ok(Self {
            name: source.name(&raw.name)?,
            location: source.locate(&raw.name),
            parents: raw.extends.iter().map(parent).collect(),
            math: definitions(&raw.math, &source)?,
            tensors: tensors.collect::<Result<_>>()?,
            sections: [
                raw.gguf.checked(&source)?,
                raw.safetensors.checked(&source)?,
            ],
            writing: raw.write.checked(&source)?,
        })
    }

    /// What files of this kind call the architecture. A spec with none serves only as a parent.
    pub fn names(&self, kind: FileKind) -> &[String] {
        &self.sections[kind as usize].names
    }

    /// Those for which it has names.
    pub fn kinds(&self) -> impl Iterator<Item = FileKind> {
        (FileKind::ALL.into_iter()).filter(|&kind| !self.names(kind).is_empty())
    }
}

impl RawSection {
    fn checked(self, source: &Source) -> Result<Section> {
        let checks = definitions(&self.checks, source)?;
        if let Some(check) = checks.iter().find(|it| it.parameters.is_some()) {
            return Err(check.location.error("a check takes no parameters"));
        }
        Ok(Section {
            settings: definitions(&self.settings, source)?,
            checks,
            names: self.names,
            ignore: self.ignore,
            defaults: self.defaults,
            tiny: self.tiny,
        })
    }
}

impl RawTensor {
    fn checked(&self, name: &Spanned<String>, source: &Source) -> Result<TensorEntry> {
        let dims = |text: &Spanned<String>| {
            let dims = Syntax::list(text.get_ref()).or_else(|fault| source.fail(text, fault))?;
            let is_stated = |dim: &Syntax| !matches!(dim, Syntax::Name(name) if name == "any");
            Result::Ok(Vec::from_iter(
                dims.into_iter().map(|it| Some(it).filter(is_stated)),
            ))
        };
        let shape = match (&self.vector, &self.matrix, &self.parts) {
            (None, None, None) => None,
            (Some(text), None, None) => Some(Shape::Vector(dims(text)?)),
            (None, Some(text), None) => match dims(text)? {
                dims if matches!(dims[..], [Some(_), _] | [Some(_), _, Some(_)]) => {
                    Some(Shape::Matrix(dims))
                }
                _ => {
                    let message = "expected `inputs, outputs` or `inputs, outputs, experts`, where \
                                   only the outputs can be `any`";
                    return source.fail(text, message);
                }
            },
            (None, None, Some(parts)) => Some(Shape::Parts(parts.clone())),
            _ => return source.fail(name, "give only one of `vector`, `matrix` and `parts`"),
        };
        let spellings = |raw: &Option<Spanned<RawSpellings>>| {
            let checked = |raw: &Spanned<RawSpellings>| {
                (raw.get_ref().checked()).or_else(|fault| source.fail(raw, fault))
            };
            raw.as_ref().map(checked).transpose()
        };
        let expression = |text: &Spanned<String>| {
            Syntax::expression(text.get_ref()).or_else(|fault| source.fail(text, fault))
        };
        let in_gguf = self
            .gguf
            .as_ref()
            .and_then(|it| it.get_ref().list().first());
        Ok(TensorEntry {
            name: source.name(name)?,
            location: source.locate(name),
            shape,
            spellings: [spellings(&self.gguf)?, spellings(&self.safetensors)?],
            needs_bias: self.needs_bias,
            typical: self.typical,
            role: in_gguf.map(
                |(RawSpelling::Plain(name) | RawSpelling::Arranged { name, .. })| name.clone(),
            ),
            expected: self.expected.as_ref().map(expression).transpose()?,
            any: self.any.as_ref().map(expression).transpose()?,
        })
    }
}

impl RawSpellings {
    fn list(&self) -> &[RawSpelling] {
        match self {
            Self::Several(list) => list,
            Self::One(one) => std::slice::from_ref(one),
        }
    }

    fn checked(&self) -> Result<Vec<Spelling>, String> {
        let checked = |raw: &RawSpelling| match *raw {
            RawSpelling::Plain(ref name) => Spelling::new(name, false, None),
            RawSpelling::Arranged {
                ref name,
                transposed,
                ref groups,
            } => Spelling::new(name, transposed, groups.as_deref()),
        };
        self.list().iter().map(checked).collect()
    }
}
