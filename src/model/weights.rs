//! Finds a spec's tensor under any of its spellings, alone or as a part of a fused one, and makes a
//! vector or matrices of it.

use std::slice;
use std::sync::Arc;

use super::evaluate::{Evaluator, Frame};
use super::fault::{Evaluated, Fault};
use super::names::EXPERT;
use super::stand_ins::Place;
use super::stored::Dims;
use super::tensors::Tensors;
use crate::checkpoint::Tensor;
use crate::ir::{Matrix, Weights};
use crate::ops::Term;
use crate::spec::model::{Shape, Spelling, Syntax, TensorSpec};

/// Keeps the place of the expert's number, in checkpoints that have a tensor for each expert.
const EXPERT_MARK: &str = "{expert}";

/// A spelling for the layer at hand.
struct Stem<'m> {
    name: String,
    spelling: &'m Spelling,
    role: &'m str,
}

impl Stem<'_> {
    fn of_expert(&self, expert: usize) -> String {
        self.name.replace(EXPERT_MARK, &expert.to_string())
    }

    fn is_by_expert(&self) -> bool {
        self.name.contains(EXPERT_MARK)
    }
}

impl<'m> Evaluator<'m> {
    /// Only a tensor that the file lacks altogether is an absence.
    pub fn tensor(&mut self, name: &str, spec: &'m TensorSpec) -> Evaluated<Term> {
        let stems = self.stems(spec)?;
        if let Some(stem) = self.present(&stems) {
            return self.read(spec, stem, &stems).map_err(Fault::fatal);
        }
        let mut sought = Vec::from_iter(stems.iter().map(|it| it.name.clone()));
        for fused in self.names.model.tensors.values() {
            if let Shape::Parts(parts) = &fused.shape
                && let Some(index) = parts.iter().position(|part| part == name)
            {
                let fused_stems = self.stems(fused)?;
                if let Some(stem) = self.present(&fused_stems) {
                    let part = self.part(parts, index, stem, &stems);
                    return part.map(Term::Weights).map_err(Fault::fatal);
                }
                if stems.is_empty() {
                    sought.extend(fused_stems.into_iter().map(|it| it.name));
                }
            }
        }
        Err(Fault::absence(match sought.is_empty() {
            true => format!("the spec gives `{name}` no name in this kind of file"),
            false => format!(
                "the tensor {}.weight is missing",
                sought.join(".weight or ")
            ),
        }))
    }

    /// The first of its names for the layer at hand, if it has any in this kind of file.
    pub fn first_name(&mut self, spec: &'m TensorSpec) -> Evaluated<Option<String>> {
        Ok(self.stems(spec)?.into_iter().next().map(|it| it.name))
    }

    fn stems(&mut self, spec: &'m TensorSpec) -> Evaluated<Vec<Stem<'m>>> {
        let frame = Frame {
            within: None,
            variables: vec![(EXPERT, Term::Text(EXPERT_MARK.into()))],
        };
        let mut stems = Vec::new();
        if self.tensors.follow_settings() && !self.is_expected(spec).map_err(Fault::fatal)? {
            return Ok(stems);
        }
        for spelling in &spec.spellings {
            let name = self.join(slice::from_ref(&spelling.name), &frame);
            stems.push(Stem {
                name: name.map_err(Fault::fatal)?,
                spelling,
                role: &spec.role,
            });
        }
        Ok(stems)
    }

    /// Whether a file with these settings would have the tensor.
    fn is_expected(&mut self, spec: &'m TensorSpec) -> Evaluated<bool> {
        match &spec.expected {
            Some(condition) => self.flag(condition, &Frame::default()),
            None => Ok(true),
        }
    }

    /// Of stand-ins, one that exists comes first, so that a tied head is the embedding.
    fn present<'s>(&self, stems: &'s [Stem<'m>]) -> Option<&'s Stem<'m>> {
        let name = |stem: &Stem| self.weight_name(&stem.of_expert(0));
        let made = match &self.tensors {
            Tensors::StandIns(random) if random.header.is_none() => {
                stems.iter().find(|stem| random.has_made(&name(stem)))
            }
            _ => None,
        };
        made.or_else(|| stems.iter().find(|stem| self.tensors.has(&name(stem))))
    }

    /// Stacks of experts, and some vectors, have no suffix.
    fn weight_name(&self, stem: &str) -> String {
        match self.tensors.has(stem) {
            true => stem.into(),
            false => format!("{stem}.weight"),
        }
    }

    pub fn dims(&mut self, dims: &'m [Option<Syntax>]) -> Evaluated<Vec<Option<usize>>> {
        let mut size = |dim| match self.number(dim, &Frame::default())? {
            size if size.fract() == 0.0 && (1.0..=i32::MAX.into()).contains(&size) => {
                Ok(size as usize)
            }
            other => Err(format!("a tensor cannot have a dimension of {other}").into()),
        };
        (dims.iter().map(|it| it.as_ref().map(&mut size).transpose())).collect()
    }

    /// As [`Self::dims`], with the spec's own size for one that no file gives.
    fn dims_of(
        &mut self,
        spec: &'m TensorSpec,
        dims: &'m [Option<Syntax>],
    ) -> Evaluated<Vec<Option<usize>>> {
        let mut dims = self.dims(dims)?;
        if self.tensors.follow_settings() {
            for open in dims.iter_mut().filter(|it| it.is_none()) {
                *open = self.dims(slice::from_ref(&spec.any))?[0];
            }
        }
        Ok(dims)
    }

    fn read(&mut self, spec: &'m TensorSpec, stem: &Stem, stems: &[Stem<'m>]) -> Evaluated<Term> {
        match &spec.shape {
            Shape::Vector(dims) => {
                let (name, dims) = (self.weight_name(&stem.name), self.dims_of(spec, dims)?);
                let typical = if dims.len() == 1 { spec.typical } else { 0.0 };
                let values = self.tensors.take(&name, &dims, typical)?.to_f32();
                Ok(Term::Vector(values.into_iter().map(f64::from).collect()))
            }
            Shape::Matrix(dims) => {
                let dims = self.dims_of(spec, dims)?;
                let matrices = self.matrices(stem, &dims)?;
                let bias = self.bias(stems, &matrices, spec.needs_bias)?;
                Ok(Term::Weights(Weights { matrices, bias }))
            }
            Shape::Parts(_) => Err("a tensor with `parts` is used through those parts".into()),
        }
    }

    /// Part `index` of the fused tensor at `stem`. Its bias may lie apart, under `own_stems`.
    fn part(
        &mut self,
        parts: &[String],
        index: usize,
        stem: &Stem<'m>,
        own_stems: &[Stem<'m>],
    ) -> Evaluated<Weights> {
        let (model, mut shapes) = (self.names.model, Vec::new());
        for part in parts {
            if let Shape::Matrix(dims) = &model.tensors[part].shape {
                shapes.push(self.dims(dims)?);
            }
        }
        let rows = Vec::from_iter(shapes.iter().filter_map(|dims| dims[1]));
        let (start, total): (usize, usize) = (rows[..index].iter().sum(), rows.iter().sum());
        let groups = self.dims(slice::from_ref(&stem.spelling.groups))?[0].unwrap_or(1);
        if rows.iter().any(|count| !count.is_multiple_of(groups)) {
            return Err(format!("parts of {rows:?} rows do not make {groups} groups").into());
        }
        let run = start / groups..(start + rows[index]) / groups;
        shapes[index][1] = Some(total);
        let whole = self.matrices(stem, &shapes[index])?;
        let slice = |whole: &Matrix| Matrix {
            tensor: whole.tensor.rows_of_groups(groups, run.clone()),
            scale: whole.scale,
        };
        let matrices: Arc<[Matrix]> = whole.iter().map(slice).collect();
        let is_own = |row: usize| run.contains(&(row % (total / groups)));
        let needs_bias = model.tensors[&parts[index]].needs_bias;
        let bias = match self.bias(
            slice::from_ref(stem),
            &whole,
            needs_bias && own_stems.is_empty(),
        )? {
            Some(bias) => Some(
                (0..bias.len())
                    .filter(|&it| is_own(it))
                    .map(|it| bias[it])
                    .collect(),
            ),
            None => self.bias(own_stems, &matrices, needs_bias)?,
        };
        Ok(Weights { matrices, bias })
    }

    /// One, or one for each expert.
    fn matrices(&mut self, stem: &Stem, dims: &Dims) -> Evaluated<Arc<[Matrix]>> {
        if !stem.is_by_expert() {
            return self.stack(&stem.name, stem, dims).map(Into::into);
        }
        let mut matrices = Vec::new();
        for expert in 0..dims.get(2).copied().flatten().unwrap_or(1) {
            matrices.extend(self.stack(&stem.of_expert(expert), stem, &dims[..2])?);
        }
        let first = &matrices[0].tensor;
        let mut tensors = matrices.iter().map(|matrix| &matrix.tensor);
        match tensors.find(|tensor| !Arc::ptr_eq(&tensor.format, &first.format)) {
            None => Ok(matrices.into()),
            Some(other) => Err(Fault::from(format!(
                "{} is {} and {} is {}, but a layer's experts must share a type",
                first.name, first.format.name, other.name, other.format.name
            ))),
        }
    }

    /// The matrices of one tensor, with their side scales.
    fn stack(&mut self, stem: &str, of: &Stem, dims: &Dims) -> Evaluated<Vec<Matrix>> {
        let (name, mut stored_dims) = (self.weight_name(stem), dims.to_vec());
        if let Some(matrices) = self.stand_ins(&name, stem, of, dims)? {
            return Ok(matrices);
        }
        let transposed = of.spelling.transposed && !self.tensors.is_oriented(&name);
        if transposed {
            stored_dims.swap(0, 1);
        }
        let mut tensor = self.tensors.take(&name, &stored_dims, 0.0)?;
        if transposed {
            tensor = tensor.transposed().ok_or_else(|| {
                format!("{name} has a row for each input, which kgen reads only as plain floats")
            })?;
        }
        let count = tensor.dims.get(2).copied();
        let (side, mut scales) = (format!("{stem}.scale"), vec![1.0; count.unwrap_or(1)]);
        if self.tensors.has(&side) {
            scales = self
                .tensors
                .take(&side, &[Some(scales.len())], 1.0)?
                .to_f32();
        }
        Ok(unstack(&tensor, scales))
    }

    /// `None` unless the weights are stand-ins.
    fn stand_ins(
        &mut self,
        name: &str,
        stem: &str,
        of: &Stem,
        dims: &Dims,
    ) -> Evaluated<Option<Vec<Matrix>>> {
        if !matches!(self.tensors, Tensors::StandIns(_)) {
            return Ok(None);
        }
        let (role, layer) = match of.role.strip_prefix('/') {
            Some(role) => (role, -1),
            None => (of.role, self.settings.layer() as i64),
        };
        let (Term::Number(layers), Tensors::StandIns(random)) =
            (self.entry("layers", None)?, &mut self.tensors)
        else {
            return Ok(None);
        };
        let place = Place {
            role,
            layer,
            layers: layers as i64,
        };
        let (tensor, scale) = random.matrices(name, dims, of.spelling.transposed, &place)?;
        let (side, count) = (
            format!("{stem}.scale"),
            tensor.dims.get(2).map_or(1, |it| *it),
        );
        if self.tensors.has(&side) {
            self.tensors.take(&side, &[Some(count)], 1.0)?;
        }
        Ok(Some(unstack(&tensor, vec![scale; count])))
    }

    /// The bias that lies under any of `stems`.
    fn bias(
        &mut self,
        stems: &[Stem<'m>],
        matrices: &[Matrix],
        is_needed: bool,
    ) -> Evaluated<Option<Arc<[f32]>>> {
        let suffixed = |stem: &Stem<'m>| {
            [".bias", "_bias"].map(|suffix| Stem {
                name: format!("{}{suffix}", stem.name),
                ..*stem
            })
        };
        let names = Vec::from_iter(stems.iter().flat_map(suffixed));
        let found = names.iter().find(|it| self.tensors.has(&it.of_expert(0)));
        let Some(name) = found.or(names.first().filter(|_| is_needed)) else {
            return match is_needed {
                true => Err(format!("{} lacks its bias", matrices[0].tensor.name).into()),
                false => Ok(None),
            };
        };
        let (tensors, rows) = match name.is_by_expert() {
            true => (matrices.len(), 1),
            false => (1, matrices.len()),
        };
        let (dims, mut bias) = ([Some(matrices[0].n()), Some(rows)], Vec::new());
        for expert in 0..tensors {
            bias.extend(
                self.tensors
                    .take(&name.of_expert(expert), &dims, 0.0)?
                    .to_f32(),
            );
        }
        Ok(Some(bias.into()))
    }
}

/// One matrix for each of `scales`.
fn unstack(tensor: &Tensor, scales: Vec<f32>) -> Vec<Matrix> {
    let n = tensor.dims[1];
    let matrix = |(index, scale)| Matrix {
        tensor: match tensor.dims.get(2) {
            Some(_) => tensor.slice_rows(index * n..(index + 1) * n),
            None => tensor.clone(),
        },
        scale,
    };
    scales.into_iter().enumerate().map(matrix).collect()
}
