//! Gathers the text of specs and templates, from the binary or from a user's folder.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use include_dir::{Dir, DirEntry, include_dir};

use super::lookup::nearest;
use super::source::Location;
use crate::error::{Error, Result};
use crate::text_file::{plain, read_bytes};

static SPECS: Dir = include_dir!("$CARGO_MANIFEST_DIR/specs");
static TEMPLATES: Dir = include_dir!("$CARGO_MANIFEST_DIR/templates/cuda");
static SHADERS: Dir = include_dir!("$CARGO_MANIFEST_DIR/templates/wgsl");

pub(super) struct File {
    /// The path, for messages.
    pub label: String,
    pub text: String,
}

/// Files by their path within a folder, which has `/` between its parts on every system.
pub(super) type Folder = BTreeMap<String, File>;

/// All the files of one origin.
pub(super) struct Layer {
    pub formats: Folder,
    pub mixes: Folder,
    pub packings: Folder,
    pub variants: Folder,
    pub archs: Folder,
    pub shapes: Folder,
    pub models: Folder,
    pub templates: Folder,
    /// The templates in WGSL.
    pub shaders: Folder,
}

impl Layer {
    pub fn embedded() -> Result<Self> {
        let specs = |kind| {
            let entries = SPECS.get_dir(kind).map_or(&[][..], Dir::entries);
            read_embedded(entries, "specs", is_spec)
        };
        Ok(Self {
            formats: specs("formats")?,
            mixes: specs("mixes")?,
            packings: specs("packings")?,
            variants: specs("variants")?,
            archs: specs("archs")?,
            shapes: specs("shapes")?,
            models: specs("models")?,
            templates: read_embedded(TEMPLATES.entries(), "templates/cuda", is_template)?,
            shaders: read_embedded(SHADERS.entries(), "templates/wgsl", is_template)?,
        })
    }

    pub fn read(root: &Path) -> Result<Self> {
        fs::read_dir(root).map_err(Error::io("read the specs in", root))?;
        let specs = |kind| read_folder(&root.join(kind), "", is_spec);
        let layer = Self {
            formats: specs("formats")?,
            mixes: specs("mixes")?,
            packings: specs("packings")?,
            variants: specs("variants")?,
            archs: specs("archs")?,
            shapes: specs("shapes")?,
            models: specs("models")?,
            templates: read_folder(&root.join("templates").join("cuda"), "", is_template)?,
            shaders: read_folder(&root.join("templates").join("wgsl"), "", is_template)?,
        };
        let specs = [
            &layer.formats,
            &layer.mixes,
            &layer.packings,
            &layer.variants,
            &layer.archs,
            &layer.shapes,
            &layer.models,
        ];
        let templates = [&layer.templates, &layer.shaders];
        if specs
            .iter()
            .chain(&templates)
            .all(|folder| folder.is_empty())
        {
            return Err(Error::Usage(format!(
                "{} holds no specs: put .toml files in its formats/, mixes/, variants/, \
                 models/, packings/, archs/ or shapes/, or templates in its templates/cuda/ or \
                 templates/wgsl/",
                root.display()
            )));
        }
        Ok(layer)
    }

    pub fn into_files(self) -> impl Iterator<Item = File> {
        let specs = [
            self.formats,
            self.mixes,
            self.packings,
            self.variants,
            self.models,
            self.archs,
            self.shapes,
        ];
        (specs.into_iter().chain([self.templates, self.shaders])).flat_map(Folder::into_values)
    }
}

/// A warning for each folder under `root` that [`Layer::read`] passes over.
pub(super) fn stray_folders(root: &Path) -> Vec<String> {
    let kinds = [
        "formats",
        "mixes",
        "packings",
        "variants",
        "models",
        "archs",
        "shapes",
        "templates",
    ];
    let mut warnings = Vec::new();
    for (parent, known) in [
        (root, &kinds[..]),
        (&root.join("templates"), &["cuda", "wgsl"]),
    ] {
        for entry in fs::read_dir(parent).into_iter().flatten().flatten() {
            let (path, name) = (entry.path(), entry.file_name());
            let name = name.to_string_lossy();
            if path.is_dir() && !is_litter(&name) && !known.contains(&&*name) {
                warnings.push(format!(
                    "kgen does not read {}; the nearest folder that it reads is {}",
                    path.display(),
                    nearest(&name, known)
                ));
            }
        }
    }
    warnings
}

/// Hidden files and editors' backups.
fn is_litter(name: &str) -> bool {
    name.starts_with(['.', '#']) || name.ends_with('~')
}

fn is_spec(name: &str) -> bool {
    is_template(name) && name.to_ascii_lowercase().ends_with(".toml")
}

fn is_template(name: &str) -> bool {
    !is_litter(name)
}

fn read_embedded(entries: &[DirEntry], root: &str, wanted: fn(&str) -> bool) -> Result<Folder> {
    let mut folder = Folder::new();
    for entry in entries {
        let path = entry.path().to_string_lossy().replace('\\', "/");
        let name = entry.path().file_name().unwrap_or_default();
        match entry {
            DirEntry::Dir(inner) => folder.extend(read_embedded(inner.entries(), root, wanted)?),
            DirEntry::File(file) if wanted(&name.to_string_lossy()) => {
                let file = File::new(format!("{root}/{path}"), file.contents())?;
                folder.insert(path, file);
            }
            DirEntry::File(_) => {}
        }
    }
    Ok(folder)
}

/// A folder that is absent counts as empty.
fn read_folder(path: &Path, prefix: &str, wanted: fn(&str) -> bool) -> Result<Folder> {
    let mut folder = Folder::new();
    if !path.try_exists().map_err(Error::io("read", path))? {
        return Ok(folder);
    }
    for entry in fs::read_dir(path).map_err(Error::io("read", path))? {
        let entry = entry.map_err(Error::io("read", path))?;
        let (path, name) = (entry.path(), entry.file_name());
        let name = name.to_string_lossy();
        if path.is_dir() {
            if !is_litter(&name) {
                folder.extend(read_folder(&path, &format!("{prefix}{name}/"), wanted)?);
            }
        } else if wanted(&name) {
            let file = File::new(path.display().to_string(), &read_bytes(&path)?)?;
            folder.insert(format!("{prefix}{name}"), file);
        }
    }
    Ok(folder)
}

impl File {
    /// Drops a byte-order mark and carriage returns, so that every system renders the same source.
    fn new(label: String, bytes: &[u8]) -> Result<Self> {
        match str::from_utf8(bytes) {
            Ok(text) => {
                let text = plain(text);
                Ok(Self { label, text })
            }
            Err(error) => {
                let valid = &bytes[..error.valid_up_to()];
                let line = valid.split(|&byte| byte == b'\n').count();
                Err(Location { file: label, line }
                    .error("this is not UTF-8; save the file as such"))
            }
        }
    }
}
