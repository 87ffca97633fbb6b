//! Every spec and template in force: the built-in ones, under those of `--specs DIR`.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::arch::WGSL;
use super::files::{Folder, Layer, stray_folders};
use super::lookup::{find_named, unknown};
use super::merge::{Spec, merge};
use super::model::{FileKind, Model, ModelFile};
use super::packing::Packing;
use super::{Arch, Format, Mix, ShapeSet, Variant};
use crate::error::{Error, Result};

#[derive(Debug)]
pub struct Specs {
    formats: Vec<Arc<Format>>,
    /// The names of the built-in ones that have a `ggml_type`, even where another takes their place.
    standard_formats: Vec<String>,
    /// CUDA's, and then from `first_wgsl` on WGSL's.
    variants: Vec<Arc<Variant>>,
    first_wgsl: usize,
    has_own_variants: bool,
    /// From the oldest to the newest.
    archs: Vec<Arch>,
    shapes: Vec<ShapeSet>,
    mixes: Vec<Mix>,
    packings: Vec<Packing>,
    models: Vec<ModelFile>,
    templates: BTreeMap<String, String>,
    shaders: BTreeMap<String, String>,
    /// The files of those templates that a folder has brought.
    own_templates: BTreeMap<String, String>,
    own_shaders: BTreeMap<String, String>,
    /// All that a folder has brought.
    own_files: Vec<PathBuf>,
    warnings: Vec<String>,
}

impl Specs {
    /// The built-in specs, with those in `extra` added, or put in the place of their namesakes.
    pub fn load(extra: Option<&Path>) -> Result<Self> {
        let mut all = vec![Layer::embedded()?];
        all.extend(extra.map(Layer::read).transpose()?);
        let built_in = &all[0].formats;
        let layers = || all.iter();

        let formats = merge(layers().map(|layer| &layer.formats), Format::parse)?;
        let formats: Vec<_> = formats.into_iter().map(Arc::new).collect();
        let mut standard_formats = Vec::new();
        for (file, format) in built_in.values().zip(&formats) {
            let is_standard = match format.text == *file.text {
                true => format.ggml_type.is_some(),
                false => Format::parse(&file.label, &file.text)?.ggml_type.is_some(),
            };
            standard_formats.extend(is_standard.then(|| format.name.clone()));
        }
        let mut variants = merge(layers().map(|layer| &layer.variants), Variant::parse)?;
        variants.sort_by_key(Variant::is_wgsl);
        let mut archs = merge(layers().map(|layer| &layer.archs), Arch::parse)?;
        archs.sort_by_key(|arch| arch.capability);
        let shapes = merge(layers().map(|layer| &layer.shapes), |file, text| {
            ShapeSet::parse(file, text, &formats)
        })?;
        let mixes = merge(layers().map(|layer| &layer.mixes), |file, text| {
            Mix::parse(file, text, &formats)
        })?;
        let models = merge(layers().map(|layer| &layer.models), ModelFile::parse)?;
        for model in &models {
            model.lineage(&models)?;
        }
        let texts = |folder: fn(&Layer) -> &Folder| -> BTreeMap<_, _> {
            let files = layers().flat_map(folder);
            files
                .map(|(path, file)| (path.clone(), file.text.clone()))
                .collect()
        };
        let (templates, shaders) = (texts(|it| &it.templates), texts(|it| &it.shaders));

        for variant in &variants {
            let (language, cores) = match variant.is_wgsl() {
                true => ("wgsl", &shaders),
                false => ("cuda", &templates),
            };
            if !cores.contains_key(&variant.core) {
                let core = &variant.core;
                let message = format!("there is no template {core:?} in templates/{language}");
                return Err(variant.core_location.error(message));
            }
        }
        let mut warnings = extra.map_or_else(Vec::new, stray_folders);
        if let [built_in, own] = &Vec::from_iter(layers())[..] {
            let cores = |wgsl| {
                variants
                    .iter()
                    .filter(move |it| it.is_wgsl() == wgsl)
                    .map(|it| &*it.core)
            };
            refuse_unused(&built_in.templates, &own.templates, cores(false))?;
            refuse_unused(&built_in.shaders, &own.shaders, cores(true))?;
            // A built-in twin gives the bits of the built-in matvec, and of no other of that name.
            let is_own = |it: &Variant| own.variants.values().any(|file| file.text == it.text);
            let is_edited = |core: &String| {
                built_in.templates.get(core).map(|it| &it.text) != templates.get(core)
            };
            let changed = (variants.iter()).filter(|it| is_own(it) || is_edited(&it.core));
            let changed = Vec::from_iter(changed.map(|it| Some(it.name.clone())));
            variants.retain(|it| is_own(it) || !changed.contains(&it.twin_of));
            for variant in variants.iter().filter(|it| is_own(it)) {
                let texts = if variant.is_wgsl() {
                    &shaders
                } else {
                    &templates
                };
                let is_read = |name: &str| texts.values().any(|text| reads_value(text, name));
                warnings.extend(variant.rules.unread(is_read));
            }
        }
        let own_labels = |folder: fn(&Layer) -> &Folder| {
            let files = layers().skip(1).flat_map(folder);
            BTreeMap::from_iter(files.map(|(path, file)| (path.clone(), file.label.clone())))
        };
        Ok(Self {
            own_templates: own_labels(|it| &it.templates),
            own_shaders: own_labels(|it| &it.shaders),
            warnings,
            formats,
            standard_formats,
            has_own_variants: layers().skip(1).any(|layer| !layer.variants.is_empty()),
            first_wgsl: variants.partition_point(|it| !it.is_wgsl()),
            variants: variants.into_iter().map(Arc::new).collect(),
            shaders,
            archs,
            shapes,
            mixes,
            packings: merge(layers().map(|layer| &layer.packings), Packing::parse)?,
            models,
            templates,
            own_files: Vec::from_iter(
                all.into_iter()
                    .skip(1)
                    .flat_map(Layer::into_files)
                    .map(|it| it.label.into()),
            ),
        })
    }

    pub fn own_files(&self) -> &[PathBuf] {
        &self.own_files
    }

    /// What is likely a slip in the folder, though the specs are valid.
    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }

    pub fn format(&self, name: &str) -> Result<Arc<Format>> {
        find_named("format", name, &self.formats, |format| &format.name).cloned()
    }

    pub fn formats(&self) -> &[Arc<Format>] {
        &self.formats
    }

    /// One without a `ggml_type` does not count: it travels in files, as a user's format does.
    pub fn is_built_in_format(&self, name: &str) -> bool {
        (self.standard_formats.iter()).any(|it| it.eq_ignore_ascii_case(name))
    }

    pub fn format_of_ggml_type(&self, ggml_type: u32) -> Option<Arc<Format>> {
        let matches = |format: &&Arc<Format>| format.ggml_type == Some(ggml_type);
        self.formats.iter().find(matches).cloned()
    }

    pub fn format_of_safetensors_type(&self, dtype: &str) -> Option<Arc<Format>> {
        let matches = |format: &&Arc<Format>| {
            let own = format.safetensors_type.as_ref();
            own.is_some_and(|own| own.eq_ignore_ascii_case(dtype))
        };
        self.formats.iter().find(matches).cloned()
    }

    pub fn variant(&self, name: &str) -> Result<Arc<Variant>> {
        find_named("variant", name, &self.variants, |variant| &variant.name).cloned()
    }

    /// Whether a folder has added or replaced any.
    pub fn has_own_variants(&self) -> bool {
        self.has_own_variants
    }

    /// Those for CUDA.
    pub fn variants(&self) -> &[Arc<Variant>] {
        &self.variants[..self.first_wgsl]
    }

    pub fn wgsl_variants(&self) -> &[Arc<Variant>] {
        &self.variants[self.first_wgsl..]
    }

    /// Those in the language of `arch`.
    pub fn variants_for(&self, arch: &Arch) -> &[Arc<Variant>] {
        match arch.is_wgsl() {
            true => self.wgsl_variants(),
            false => self.variants(),
        }
    }

    /// Accepts `sm_120a`, `sm120a`, `sm_120` and `12.0a` alike, and `wgsl` with any `+feature`.
    pub fn arch(&self, name: &str) -> Result<Arch> {
        if let Some(arch) = Arch::wgsl_named(name) {
            return arch;
        }
        let found = self.archs().iter().find(|arch| arch.is_called(name));
        let known = self.archs().iter().map(Spec::name).chain([WGSL]);
        found
            .cloned()
            .ok_or_else(|| unknown("GPU architecture", name, known))
    }

    /// From the oldest to the newest.
    pub fn archs(&self) -> &[Arch] {
        &self.archs
    }

    /// The target for a card. One without a spec inherits what is safe from the nearest older one.
    pub fn arch_for(&self, capability: (u32, u32)) -> Result<Arch> {
        match self
            .archs
            .iter()
            .rfind(|arch| arch.capability <= capability)
        {
            Some(arch) if arch.capability == capability => Ok(arch.clone()),
            Some(older) => Ok(older.successor(capability)),
            None => {
                let oldest = self.archs[0].capability;
                Err(Error::Device(format!(
                    "this GPU has compute capability {}.{}, and kgen needs {}.{} or newer; \
                     use --device wgpu or cpu",
                    capability.0, capability.1, oldest.0, oldest.1
                )))
            }
        }
    }

    pub fn mix(&self, name: &str) -> Result<&Mix> {
        find_named("mix", name, &self.mixes, |mix| &mix.name)
    }

    pub fn packings(&self) -> &[Packing] {
        &self.packings
    }

    pub fn shapes(&self, name: &str) -> Result<&ShapeSet> {
        find_named("shape set", name, &self.shapes, |set| &set.name)
    }

    /// As they are written, without what they inherit.
    pub fn models(&self) -> &[ModelFile] {
        &self.models
    }

    pub fn model_file(&self, name: &str) -> Result<&ModelFile> {
        find_named("model spec", name, &self.models, |model| &model.name)
    }

    /// The model spec that files of this kind call `name`.
    pub fn model_for(&self, kind: FileKind, name: &str) -> Result<Model> {
        let is_it = |model: &&ModelFile| model.names(kind).iter().any(|it| it == name);
        let model = self.models.iter().find(is_it).ok_or_else(|| {
            let known = self.models.iter().flat_map(|model| model.names(kind));
            let likeness = |model: &ModelFile| {
                let each = model
                    .names(kind)
                    .iter()
                    .map(|it| strsim::jaro_winkler(it, name));
                each.fold(0.0, f64::max)
            };
            let nearest = (self.models.iter()).max_by(|a, b| likeness(a).total_cmp(&likeness(b)));
            Error::Model(format!(
                "unknown architecture {name}; kgen runs {}. To add it, write a model spec under \
                 --specs DIR, as docs/extending.md shows; by name, the nearest is {}",
                Vec::from_iter(known.cloned()).join(", "),
                nearest.map_or("none", |it| &it.location.file)
            ))
        })?;
        model.link(kind, &self.models)
    }

    /// Template texts by their path within `templates/cuda`.
    pub fn templates(&self) -> &BTreeMap<String, String> {
        &self.templates
    }

    /// The same for `templates/wgsl`.
    pub fn shaders(&self) -> &BTreeMap<String, String> {
        &self.shaders
    }

    /// The file of a template for `arch`, unless it is built in.
    pub fn own_template(&self, arch: &Arch, path: &str) -> Option<&String> {
        match arch.is_wgsl() {
            true => self.own_shaders.get(path),
            false => self.own_templates.get(path),
        }
    }
}

/// What a folder of specs adds or overrides.
pub struct Additions {
    pub formats: Vec<String>,
    pub variants: Vec<String>,
    pub models: Vec<String>,
    /// Paths within `templates/cuda`, and within `templates/wgsl`.
    pub templates: Vec<String>,
    pub shaders: Vec<String>,
}

impl Additions {
    pub fn read(folder: &Path) -> Result<Self> {
        let layer = Layer::read(folder)?;
        let formats = merge([&layer.formats].into_iter(), Format::parse)?;
        let variants = merge([&layer.variants].into_iter(), Variant::parse)?;
        let models = merge([&layer.models].into_iter(), ModelFile::parse)?;
        Ok(Self {
            models: models.into_iter().map(|it| it.name).collect(),
            formats: formats.into_iter().map(|it| it.name).collect(),
            variants: variants.into_iter().map(|it| it.name).collect(),
            templates: layer.templates.into_keys().collect(),
            shaders: layer.shaders.into_keys().collect(),
        })
    }
}

/// Whether `template` may read this value of a variant. One that indexes them may read any.
fn reads_value(template: &str, name: &str) -> bool {
    let wanted = format!("values.{name}");
    let mut rests = template.split(&wanted).skip(1);
    let goes_on = |it: char| it.is_ascii_alphanumeric() || it == '_';
    rests.any(|rest| !rest.starts_with(goes_on)) || template.contains("{{ values[")
}

/// A template that was meant to replace a built-in one would otherwise do nothing, unnoticed, once
/// that one has moved.
fn refuse_unused<'a>(
    built_in: &Folder,
    own: &Folder,
    cores: impl Iterator<Item = &'a str>,
) -> Result<()> {
    let cores = Vec::from_iter(cores);
    let is_rendered = |path: &String| built_in.contains_key(path) || cores.contains(&&**path);
    let (mut used, mut unused): (Vec<_>, Vec<_>) = own.iter().partition(|it| is_rendered(it.0));
    while let Some((_, user)) = used.pop() {
        let names = |path| {
            ['"', '\'', '`']
                .iter()
                .any(|it| user.text.contains(&format!("{it}{path}{it}")))
        };
        used.extend(unused.extract_if(.., |it| names(it.0)));
    }
    match unused.first() {
        None => Ok(()),
        Some((_, file)) => Err(Error::Usage(format!(
            "nothing uses the template {}: it replaces no built-in one, is no variant's core, and \
             no template in use includes it; CHANGELOG.md says where templates have moved",
            file.label
        ))),
    }
}
