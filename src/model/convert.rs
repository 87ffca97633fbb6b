//! Makes a GGUF of a safetensors folder, by its spec's `[write]` section. No matrix is copied.
//!
//! A GGUF has no key for much that a `config.json` can say. So the result is built as any GGUF is,
//! and refused unless its graph is the folder's.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use serde_json::Value;

use super::build::MOST_LAYERS;
use super::evaluate::Evaluator;
use super::fault::{Evaluated, Fault};
use super::names::Names;
use super::sameness::difference;
use super::settings::{Settings, Stated};
use super::tensors::Tensors;
use super::{Inspection, of_config};
use crate::checkpoint::{Checkpoint, GgufKeys, GgufMetadata, GgufValue, Tensor};
use crate::error::{Error, Result};
use crate::ir::{MOST_DRAFTS, Weights};
use crate::ops::Term;
use crate::spec::model::{FileKind, Model, ModelFile, Shape, TensorSpec, Writing, WrittenKey};
use crate::spec::{Format, Specs};

/// A name that ends with one of these is whole.
const SUFFIXES: [&str; 3] = [".weight", ".bias", ".scale"];

pub struct Converter<'a> {
    specs: &'a Specs,
    config: &'a Value,
    writing: Writing,
    /// The spec that will read the result.
    reader: Model,
    f32: Arc<Format>,
}

impl<'a> Converter<'a> {
    /// Refuses a family that cannot be written, from its `config.json` alone.
    pub fn new(config: &'a Value, specs: &'a Specs) -> Result<Self> {
        let (Model { location, .. }, _) = of_config(config, specs)?;
        let file = (specs.models().iter()).find(|it| it.location.file == location.file);
        let writing = file.map(|it| it.link_writing(specs.models())).transpose()?;
        let Some(writing) = writing.flatten() else {
            let writable = specs.models().iter().filter(|it| it.is_writable());
            let names = writable.flat_map(|it| ModelFile::names(it, FileKind::Safetensors));
            return Err(Error::Model(format!(
                "kgen cannot write a GGUF of the family {}, since {} has no `architecture` under \
                 [write]; start from a GGUF, or add that as docs/model-specs.md shows. It writes {}",
                config["model_type"],
                location.file,
                Vec::from_iter(names.cloned()).join(", ")
            )));
        };
        Ok(Self {
            reader: specs.model_for(FileKind::Gguf, &writing.architecture)?,
            f32: specs.format("F32")?,
            specs,
            config,
            writing,
        })
    }

    /// `folder` lies at `path`, and `keys` are those of its tokenizer.
    pub fn convert(
        &self,
        folder: &Checkpoint,
        path: &Path,
        mut keys: GgufKeys,
    ) -> Result<Checkpoint> {
        let Writing {
            architecture,
            model,
            ..
        } = &self.writing;
        let refuse = |cause: String| {
            Error::Model(format!(
                "{} cannot be written as a `{architecture}` GGUF: {cause}; run the folder as it \
                 is, or extend [write] in {}, where `NAME = \"none\"` under [write.tensors] leaves a tensor out",
                folder.name(),
                model.location.file
            ))
        };
        let failed = |fault: Fault| refuse(fault.to_string());
        let names = checked_names(&self.writing)?;
        let evaluator = || {
            let settings = Settings::new(Stated::Json(self.config, "config.json"), &model.defaults);
            Evaluator::new(&names, settings, Tensors::of(folder), self.specs)
        };

        let mut source = evaluator()?;
        let layers = source.layers().map_err(failed)?;
        let blocks = layers + (source.count("drafts", 0..=MOST_LAYERS - layers)).map_err(failed)?;
        for (name, key) in &self.writing.keys {
            let value = self.value_of(key, &mut source, blocks).map_err(failed)?;
            let name =
                (name.strip_prefix('/')).map_or(format!("{architecture}.{name}"), Into::into);
            keys.extend(value.map(|it| (name, it)));
        }
        for (key, text) in [
            ("general.architecture", &**architecture),
            ("general.type", "model"),
            ("general.name", folder.name()),
        ] {
            keys.insert(key.into(), GgufValue::Text(text.into()));
        }
        if let Some(pooling) = folder.metadata().pooling()? {
            let key = format!("{architecture}.pooling_type");
            keys.insert(key, GgufValue::Size(pooling as u32));
        }
        let metadata = GgufMetadata::of(&keys, path);

        let readers_names = Names::check(&self.reader)?;
        let settings = Settings::new(Stated::Gguf(&metadata, architecture), &self.reader.defaults);
        let mut reader = Evaluator::new(&readers_names, settings, Tensors::Absent, self.specs)?;
        let mut tensors = BTreeMap::new();
        for block in 0..blocks {
            source.enter(block);
            reader.enter(block);
            for (name, spec) in &model.tensors {
                let found = self.tensors_of((name, spec), &mut source, &mut reader);
                for tensor in found.map_err(failed)? {
                    tensors.entry(tensor.name.clone()).or_insert(tensor);
                }
            }
        }
        let gguf = folder.recast(metadata, tensors);

        let meant = evaluator()?.build(MOST_DRAFTS).map_err(failed)?.graph;
        let found = Inspection::new(&gguf, self.specs, !meant.drafter.blocks.is_empty());
        let problem = match &found.graph {
            Some(graph) if found.problems.is_empty() => difference(&meant, graph)
                .map(|it| format!("it has a setting that such a file cannot hold, so {it}")),
            _ => Some(found.problems.join("; ")),
        };
        problem.map_or(Ok(()), |it| Err(refuse(it)))?;
        Ok(gguf)
    }

    /// From the first layer that gives one, unless the key has an entry for each.
    fn value_of<'m>(
        &self,
        key: &'m WrittenKey,
        source: &mut Evaluator<'m>,
        blocks: usize,
    ) -> Evaluated<Option<GgufValue>> {
        let is_list = self.writing.by_layer.contains(&key.value.name);
        let mut terms = Vec::new();
        for block in 0..blocks {
            source.enter(block);
            match present(source.run(&key.value, None, Vec::new()))? {
                Term::None => {}
                Term::Number(0.0) if key.is_derived && key.is_size => {}
                term => terms.push(term),
            }
            if !is_list && !terms.is_empty() {
                break;
            }
        }
        let numbers = |all: &[f64]| match key.is_size {
            true => {
                (all.iter().map(|&it| integer(it)).collect::<Option<_>>()).map(GgufValue::Integers)
            }
            false => Some(GgufValue::Floats(all.iter().map(|&it| it as f32).collect())),
        };
        let value = match &terms[..] {
            [] => return Ok(None),
            _ if is_list && terms.len() < blocks => None,
            [Term::Flag(_), ..] if is_list => {
                let flag = |it: &Term| {
                    if let &Term::Flag(it) = it {
                        Some(it)
                    } else {
                        None
                    }
                };
                terms
                    .iter()
                    .map(flag)
                    .collect::<Option<_>>()
                    .map(GgufValue::Flags)
            }
            _ if is_list => {
                let number = |it: &Term| {
                    if let &Term::Number(it) = it {
                        Some(it)
                    } else {
                        None
                    }
                };
                (terms.iter().map(number).collect::<Option<Vec<_>>>()).and_then(|it| numbers(&it))
            }
            &[Term::Number(size)] if key.is_size => {
                integer(size).map(|it| GgufValue::Size(it as u32))
            }
            &[Term::Number(number)] => Some(GgufValue::Float(number as f32)),
            &[Term::Flag(flag)] => Some(GgufValue::Flag(flag)),
            [Term::Text(text)] => Some(GgufValue::Text(text.to_string())),
            [Term::Vector(vector)] => numbers(vector),
            _ => None,
        };
        value.map(Some).ok_or_else(|| {
            let wanted = match (is_list, key.is_size) {
                (true, _) => "a number in every layer, or true or false in every layer",
                (false, true) => "a whole number that is not negative, or a vector of such",
                (false, false) => "a number, a vector, text, true or false",
            };
            let message = format!("the key {} must be {wanted}", key.value.name);
            source.blame(&key.value.location)(message.into())
        })
    }

    /// What the GGUF holds for one of the spec's tensors, in the layer at hand.
    fn tensors_of<'m, 'r>(
        &'m self,
        (name, spec): (&str, &'m TensorSpec),
        source: &mut Evaluator<'m>,
        reader: &mut Evaluator<'r>,
    ) -> Evaluated<Vec<Tensor>> {
        let term = match (self.writing.tensors.get(name), &spec.shape) {
            (Some(definition), _) => present(source.run(definition, None, Vec::new()))?,
            (None, Shape::Parts(_)) => Term::None,
            (None, _) => present(source.entry(name, None))?,
        };
        let as_read = reader.names.model.tensors.get(name);
        let stem = match as_read.filter(|_| !matches!(term, Term::None)) {
            Some(spec) => reader.first_name(spec)?,
            None => None,
        };
        let Some(stem) = stem else {
            return Ok(Vec::new());
        };
        let is_bare = SUFFIXES.iter().any(|it| stem.ends_with(it))
            || self.writing.bare.iter().any(|it| it == name);
        let whole = if is_bare {
            stem.clone()
        } else {
            format!("{stem}.weight")
        };
        match (term, &spec.shape) {
            (Term::Vector(values), Shape::Vector(dims)) => {
                let dims = source.dims(dims)?;
                let stated: usize = dims.iter().flatten().product();
                let dims =
                    Vec::from_iter(dims.iter().map(|it| it.unwrap_or(values.len() / stated)));
                if dims.iter().product::<usize>() != values.len() {
                    return Err(format!("{whole} has {} values, not {dims:?}", values.len()).into());
                }
                Ok(vec![self.floats(
                    whole,
                    dims,
                    values.iter().map(|&it| it as f32),
                )])
            }
            (Term::Weights(weights), shape) => {
                let is_stack = matches!(shape, Shape::Matrix(dims) if dims.len() == 3);
                let stem = stem.strip_suffix(".weight").unwrap_or(&stem);
                self.matrices((stem, whole), &weights, is_stack)
            }
            (other, _) => Err(format!("`{name}` cannot be written as {}", other.kind()).into()),
        }
    }

    /// The matrices as one tensor, with any side scale and bias.
    fn matrices(
        &self,
        (stem, name): (&str, String),
        weights: &Weights,
        is_stack: bool,
    ) -> Evaluated<Vec<Tensor>> {
        let Weights { matrices, bias } = weights;
        let tensor = match &matrices[..] {
            [only] => Some(only.tensor.clone()),
            all => Tensor::stacked(all.iter().map(|it| it.tensor.clone()).collect()),
        };
        let mut tensor = tensor.ok_or_else(|| {
            format!("the experts of {name} differ in type, or in the order of their inputs")
        })?;
        (tensor.name, tensor.dims) = (name, vec![matrices[0].k(), matrices[0].n()]);
        (tensor.dims).extend((is_stack || matrices.len() > 1).then_some(matrices.len()));
        let bias = bias.as_ref().map(|values| {
            let dims = tensor.dims[1..].to_vec();
            self.floats(format!("{stem}.bias"), dims, values.iter().copied())
        });
        let scales = matrices.iter().map(|it| it.scale);
        let scales = (scales.clone().any(|it| it != 1.0))
            .then(|| self.floats(format!("{stem}.scale"), vec![matrices.len()], scales));
        Ok([Some(tensor), bias, scales].into_iter().flatten().collect())
    }

    fn floats(&self, name: String, dims: Vec<usize>, values: impl Iterator<Item = f32>) -> Tensor {
        let bytes = values.flat_map(f32::to_le_bytes).collect();
        Tensor::from_bytes(name, self.f32.clone(), dims, bytes)
    }
}

pub fn checked_names(writing: &Writing) -> Result<Names<'_>> {
    let mut names = Names::check(&writing.model)?;
    let values = writing.keys.values().map(|it| &it.value);
    (values.chain(writing.tensors.values())).try_for_each(|it| names.check_also(it))?;
    Ok(names)
}

/// What the folder lacks is left out.
fn present(result: Evaluated<Term>) -> Evaluated<Term> {
    match result {
        Err(fault) if fault.is_absence => Ok(Term::None),
        other => other,
    }
}

fn integer(number: f64) -> Option<i32> {
    (number.fract() == 0.0 && (0.0..=i32::MAX.into()).contains(&number)).then_some(number as i32)
}
