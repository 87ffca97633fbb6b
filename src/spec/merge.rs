//! Lays a folder's specs over the built-in ones, and refuses two that would answer one look-up.

use super::files::{File, Folder};
use super::model::{FileKind, ModelFile};
use super::packing::Packing;
use super::source::Source;
use super::{Arch, Format, Mix, ShapeSet, Variant};
use crate::error::{Error, Result};

/// Parses each folder's specs. One takes the place of its namesake from an earlier folder.
pub(super) fn merge<'a, T: Spec>(
    folders: impl Iterator<Item = &'a Folder>,
    parse: impl Fn(&str, &str) -> Result<T>,
) -> Result<Vec<T>> {
    let same_name = |one: &T, other: &T| one.name().eq_ignore_ascii_case(other.name());
    let mut merged: Vec<T> = Vec::new();
    for folder in folders {
        let mut added: Vec<(T, &File)> = Vec::new();
        for file in folder.values() {
            let spec = parse(&file.label, &file.text)?;
            if let Some((_, namesake)) = added.iter().find(|(other, _)| same_name(&spec, other)) {
                let message = format!("{} also defines {}; keep one", namesake.label, spec.name());
                return Err(error_at(file, "name", message));
            }
            added.push((spec, file));
        }
        let mut placed = Vec::new();
        for (spec, file) in added {
            let namesake = merged.iter().position(|other| same_name(&spec, other));
            placed.push((namesake.unwrap_or(merged.len()), file));
            match namesake {
                Some(index) => merged[index] = spec,
                None => merged.push(spec),
            }
        }
        for (index, file) in placed.into_iter().rev() {
            let spec = &merged[index];
            for other in merged.iter().filter(|other| !same_name(spec, other)) {
                if let Some(key) = spec.clash(other) {
                    let other = other.name();
                    let message = format!(
                        "this `{key}` clashes with {other}; to replace that spec, take its name"
                    );
                    return Err(error_at(file, key, message));
                }
            }
        }
    }
    Ok(merged)
}

/// What merging needs to know of each kind of spec.
pub(super) trait Spec {
    fn name(&self) -> &str;

    /// A key, other than the name, by which both would answer the same look-up.
    fn clash(&self, _other: &Self) -> Option<&'static str> {
        None
    }
}

impl Spec for Format {
    fn name(&self) -> &str {
        &self.name
    }

    fn clash(&self, other: &Self) -> Option<&'static str> {
        if self.ggml_type.is_some() && self.ggml_type == other.ggml_type {
            return Some("ggml_type");
        }
        let (own, others) = (
            self.safetensors_type.as_ref()?,
            other.safetensors_type.as_ref()?,
        );
        own.eq_ignore_ascii_case(others)
            .then_some("safetensors_type")
    }
}

impl Spec for Arch {
    fn name(&self) -> &str {
        &self.name
    }

    fn clash(&self, other: &Self) -> Option<&'static str> {
        (self.capability == other.capability).then_some("name")
    }
}

impl Spec for Variant {
    fn name(&self) -> &str {
        &self.name
    }
}

impl Spec for ModelFile {
    fn name(&self) -> &str {
        &self.name
    }

    fn clash(&self, other: &Self) -> Option<&'static str> {
        let is_shared = |&kind: &FileKind| {
            (self.names(kind).iter()).any(|name| other.names(kind).contains(name))
        };
        FileKind::ALL.into_iter().find(is_shared).map(FileKind::key)
    }
}

impl Spec for Mix {
    fn name(&self) -> &str {
        &self.name
    }
}

impl Spec for Packing {
    fn name(&self) -> &str {
        &self.name
    }
}

impl Spec for ShapeSet {
    fn name(&self) -> &str {
        &self.name
    }
}

fn error_at(file: &File, key: &str, message: String) -> Error {
    let source = Source::new(&file.label, &file.text);
    source.locate_key(key).error(message)
}
