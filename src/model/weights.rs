//! Finds tensors under any of their spellings, checks their shapes and remembers which were used.

use std::collections::{HashMap, HashSet};
use std::ops::Range;
use std::sync::Arc;

use super::names::{EXPERT, FeedForward, NESTED, Name, draft_as_layer};
use super::{Experts, Matrix};
use crate::checkpoint::{Checkpoint, Metadata, Tensor};
use crate::error::{Error, Result};

/// Back ends work through a row in groups of this many weights.
const ROW_MULTIPLE: usize = 32;

/// Tensors that have no effect: calibration for quantized activations, and a buffer that older
/// versions of transformers saved.
const IGNORED_SUFFIXES: [&str; 2] = [".input_scale", ".rotary_emb.inv_freq"];

pub struct Projection {
    pub matrix: Matrix,
    pub bias: Option<Arc<[f32]>>,
}

pub struct Weights<'c> {
    checkpoint: &'c Checkpoint,
    used: HashSet<&'c str>,
    nested: bool,
    /// A draft block's tensors, by the names of a further layer.
    aliases: HashMap<String, &'c Tensor>,
}

impl<'c> Weights<'c> {
    pub fn new(checkpoint: &'c Checkpoint) -> Self {
        let used = HashSet::new();
        let nested = checkpoint.tensors().any(|it| it.name.starts_with(NESTED));
        Self {
            checkpoint,
            used,
            nested,
            aliases: HashMap::new(),
        }
    }

    /// Lets a draft block that is stored apart from the layers be found as layer `first`.
    pub fn number_drafts_from(&mut self, first: usize) {
        let alias = |it: &'c Tensor| Some((draft_as_layer(&it.name, first, self.nested)?, it));
        self.aliases = self.checkpoint.tensors().filter_map(alias).collect();
    }

    pub fn unused(&self) -> Vec<&'c str> {
        (self.checkpoint.tensors())
            .map(|tensor| tensor.name.as_str())
            .filter(|name| !self.used.contains(name))
            .filter(|name| !IGNORED_SUFFIXES.iter().any(|end| name.ends_with(end)))
            .collect()
    }

    pub fn has(&self, name: &Name) -> bool {
        self.stem(name).is_ok()
    }

    pub fn vector(&mut self, name: &Name, length: usize) -> Result<Arc<[f32]>> {
        self.values(name, &[length])
    }

    /// A vector that may go on beyond `length`.
    pub fn leading(&mut self, name: &Name, length: usize) -> Result<Arc<[f32]>> {
        let stored = self.weight(self.stem(name)?)?.dims.first().copied();
        self.vector(name, length.max(stored.unwrap_or(0)))
    }

    pub fn values(&mut self, name: &Name, dims: &[usize]) -> Result<Arc<[f32]>> {
        let tensor = self.weight(self.stem(name)?)?;
        Ok(self.take(tensor, dims)?.to_f32().into())
    }

    /// A matrix with as many rows as the file gives it.
    pub fn table(&mut self, name: &Name, k: usize) -> Result<Matrix> {
        let stem = self.stem(name)?;
        let rows = self.weight(stem)?.dims.get(1).map_or(1, |&n| n.max(1));
        self.matrix(stem, k, rows)
    }

    pub fn projection(&mut self, name: &Name, k: usize, n: usize) -> Result<Projection> {
        Ok(Projection {
            matrix: self.matrix(self.stem(name)?, k, n)?,
            bias: self.bias(name, n)?,
        })
    }

    /// Projections of one input, each with its `n`. The file may hold them as the rows of `fused`.
    pub fn projections<const N: usize>(
        &mut self,
        parts: [(Name, usize); N],
        fused: &Name,
        k: usize,
    ) -> Result<[Projection; N]> {
        let is_fused = self.has(fused) || self.spellings(&parts[0].0).is_empty();
        let total = parts.iter().map(|(_, n)| n).sum();
        let whole = (is_fused.then(|| self.projection(fused, k, total))).transpose()?;
        let mut projections = Vec::new();
        let mut start = 0;
        for (name, n) in parts {
            let rows = start..start + n;
            start += n;
            projections.push(match &whole {
                None => self.projection(&name, k, n)?,
                Some(Projection { matrix, bias }) => Projection {
                    matrix: slice(matrix, rows.clone()),
                    bias: match bias {
                        Some(bias) => Some(bias[rows].into()),
                        None => self.bias(&name, n)?,
                    },
                },
            });
        }
        Ok((projections.try_into().ok()).expect("each part gave a projection"))
    }

    pub fn experts(&mut self, name: &Name, [k, n, count]: [usize; 3]) -> Result<Experts> {
        let stem = self.stem(name)?;
        let bias = format!("{}.bias", stem.replace(EXPERT, "0"));
        if self.tensor(&bias).is_some() {
            let message = format!("{bias} is a bias on experts, which kgen does not support");
            return Err(Error::Model(message));
        }
        if stem.contains(EXPERT) {
            return self.separate_experts(stem, [k, n, count]);
        }
        let stack = self.take(self.weight(stem)?, &[k, n, count])?;
        check_row_length(stack)?;
        let scales = self.side(stem, "scale", count)?;
        let expert = |index: usize| Matrix {
            tensor: stack.slice_rows(index * n..(index + 1) * n),
            scale: scales.as_ref().map_or(1.0, |scales| scales[index]),
        };
        Ok(Experts((0..count).map(expert).collect()))
    }

    fn separate_experts(&mut self, stem: &str, [k, n, count]: [usize; 3]) -> Result<Experts> {
        let matrices: Arc<[Matrix]> = (0..count)
            .map(|expert| self.matrix(&stem.replace(EXPERT, &expert.to_string()), k, n))
            .collect::<Result<_>>()?;
        let first = &matrices[0].tensor;
        let mut tensors = matrices.iter().map(|matrix| &matrix.tensor);
        match tensors.find(|tensor| !Arc::ptr_eq(&tensor.format, &first.format)) {
            None => Ok(Experts(matrices)),
            Some(other) => Err(Error::Model(format!(
                "{} is {} and {} is {}, but a layer's experts must share a type",
                first.name, first.format.name, other.name, other.format.name
            ))),
        }
    }

    pub fn gate_up_experts(
        &mut self,
        names: &FeedForward,
        layer: usize,
        [k, n, count]: [usize; 3],
    ) -> Result<[Experts; 2]> {
        let fused = names.gate_up.at(layer);
        if !self.has(&fused) {
            let gate = self.experts(&names.gate.at(layer), [k, n, count])?;
            return Ok([gate, self.experts(&names.up.at(layer), [k, n, count])?]);
        }
        let Experts(both) = self.experts(&fused, [k, 2 * n, count])?;
        Ok([0..n, n..2 * n]
            .map(|rows| Experts(both.iter().map(|it| slice(it, rows.clone())).collect())))
    }

    fn matrix(&mut self, stem: &str, k: usize, n: usize) -> Result<Matrix> {
        let mut tensor = self.take(self.weight(stem)?, &[k, n])?.clone();
        tensor.dims = vec![k, n];
        check_row_length(&tensor)?;
        let scale = self.side(stem, "scale", 1)?.map_or(1.0, |scale| scale[0]);
        Ok(Matrix { tensor, scale })
    }

    fn bias(&mut self, name: &Name, n: usize) -> Result<Option<Arc<[f32]>>> {
        for stem in self.spellings(name) {
            if let Some(bias) = self.side(stem, "bias", n)? {
                return Ok(Some(bias));
            }
        }
        Ok(None)
    }

    /// An optional vector that goes with a weight.
    fn side(&mut self, stem: &str, suffix: &str, length: usize) -> Result<Option<Arc<[f32]>>> {
        let tensor = self.tensor(&format!("{stem}.{suffix}"));
        (tensor.map(|tensor| Ok(self.take(tensor, &[length])?.to_f32().into()))).transpose()
    }

    /// Writers differ in whether they keep trailing dims of 1, so those do not count.
    fn take(&mut self, tensor: &'c Tensor, dims: &[usize]) -> Result<&'c Tensor> {
        let dim = |dims: &[usize], axis| dims.get(axis).copied().unwrap_or(1);
        let rank = dims.len().max(tensor.dims.len());
        if (0..rank).any(|axis| dim(dims, axis) != dim(&tensor.dims, axis)) {
            return Err(Error::Model(format!(
                "{} has the shape {:?}, but the model's settings call for {dims:?} (row length first)",
                tensor.name, tensor.dims
            )));
        }
        self.used.insert(&tensor.name);
        Ok(tensor)
    }

    fn tensor(&self, name: &str) -> Option<&'c Tensor> {
        (self.checkpoint.tensor(name)).or_else(|| self.aliases.get(name).copied())
    }

    /// Stacks of experts in Hugging Face checkpoints may have no suffix.
    fn weight(&self, stem: &str) -> Result<&'c Tensor> {
        (self.tensor(&format!("{stem}.weight")))
            .or_else(|| self.tensor(stem))
            .ok_or_else(|| Error::Model(format!("the tensor {stem}.weight is missing")))
    }

    /// The spelling that this checkpoint uses.
    fn stem<'n>(&self, name: &'n Name) -> Result<&'n str> {
        let stems = self.spellings(name);
        let is_present = |stem: &&String| self.weight(&stem.replace(EXPERT, "0")).is_ok();
        (stems.iter().find(is_present).map(String::as_str)).ok_or_else(|| {
            let names = stems.join(".weight or ");
            Error::Model(format!("the tensor {names}.weight is missing"))
        })
    }

    fn spellings<'n>(&self, name: &'n Name) -> &'n [String] {
        match self.checkpoint.metadata() {
            Metadata::Gguf(_) => &name.gguf,
            Metadata::Folder { .. } if self.nested => &name.nested,
            Metadata::Folder { .. } => &name.hugging_face,
        }
    }
}

fn slice(matrix: &Matrix, rows: Range<usize>) -> Matrix {
    Matrix {
        tensor: matrix.tensor.slice_rows(rows),
        scale: matrix.scale,
    }
}

fn check_row_length(tensor: &Tensor) -> Result<()> {
    match tensor.dims[0] {
        k if k.is_multiple_of(ROW_MULTIPLE) => Ok(()),
        k => Err(Error::Model(format!(
            "{} has rows of {k} weights, and kgen needs a multiple of {ROW_MULTIPLE}",
            tensor.name
        ))),
    }
}
