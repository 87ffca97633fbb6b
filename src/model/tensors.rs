//! Takes tensors from a checkpoint, checks their shapes and remembers which were used.

use std::collections::HashSet;

use super::random::RandomTensors;
use super::stand_ins::StandIns;
use crate::checkpoint::{Checkpoint, Tensor};
use crate::ops::Outcome;

/// The row length comes first. `None` is any size.
pub type Dims = [Option<usize>];

pub enum Tensors<'c> {
    /// With the names of those that were taken.
    Stored(&'c Checkpoint, HashSet<&'c str>),
    /// Has every weight that is asked for, and no side scale.
    Random(RandomTensors),
    /// Random, at a real model's sizes.
    StandIns(Box<StandIns<'c>>),
    /// For a model whose weights are not fetched yet.
    Absent,
}

impl<'c> Tensors<'c> {
    pub fn of(checkpoint: &'c Checkpoint) -> Self {
        Self::Stored(checkpoint, HashSet::new())
    }

    pub fn has(&self, name: &str) -> bool {
        match self {
            Self::Stored(checkpoint, _) => checkpoint.tensor(name).is_some(),
            Self::StandIns(random) if let Some(header) = &random.header => header.has(name),
            Self::Random(_) | Self::StandIns(_) => name.ends_with(".weight"),
            Self::Absent => false,
        }
    }

    /// See [`Tensor::is_oriented`].
    pub fn is_oriented(&self, name: &str) -> bool {
        matches!(self, Self::Stored(all, _) if all.tensor(name).is_some_and(Tensor::is_oriented))
    }

    /// Whether any tensor's name begins with `start`.
    pub fn has_any_from(&self, start: &str) -> bool {
        matches!(self.listed(), Self::Stored(all, _) if all.has_tensor_from(start))
    }

    /// Whether only a real model's settings say which tensors there are.
    pub fn follow_settings(&self) -> bool {
        matches!(self.listed(), Self::StandIns(_))
    }

    /// Those that give the names and shapes.
    fn listed(&self) -> &Self {
        match self {
            Self::StandIns(random) if let Some(header) = &random.header => header,
            _ => self,
        }
    }

    /// The tensor, in exactly as many dims. Were it random, its values would lie around `typical`.
    pub fn take(&mut self, name: &str, dims: &Dims, typical: f32) -> Outcome<Tensor> {
        let missing = || format!("the tensor {name} is missing");
        let (checkpoint, used) = match self {
            Self::Stored(checkpoint, used) => (*checkpoint, used),
            Self::Random(random) => return random.make(name, dims, typical),
            Self::StandIns(random) => return random.vector(name, dims, typical),
            Self::Absent => return Err(missing()),
        };
        let tensor = checkpoint.tensor(name).ok_or_else(missing)?;
        let Some(dims) = fit(&tensor.dims, dims) else {
            let show = |dim: &Option<usize>| dim.map_or("any".into(), |it| it.to_string());
            return Err(format!(
                "{name} has the shape {:?}, but the model's settings call for [{}] (row length first)",
                tensor.dims,
                Vec::from_iter(dims.iter().map(show)).join(", ")
            ));
        };
        used.insert(&tensor.name);
        let mut tensor = tensor.clone();
        tensor.dims = dims;
        Ok(tensor)
    }

    pub fn unused(&self) -> Vec<&'c str> {
        let Self::Stored(checkpoint, used) = self.listed() else {
            return Vec::new();
        };
        let tensors = checkpoint.named_tensors();
        let unused = tensors.filter(|(_, it)| !used.contains(&*it.name));
        unused.map(|(name, _)| name).collect()
    }
}

/// `wanted` with its open sizes filled in, if `stored` has that shape. Writers differ in which
/// outer dims of 1 they keep, so those do not count, and in how they fold a plain vector.
fn fit(stored: &[usize], wanted: &Dims) -> Option<Vec<usize>> {
    if let &[Some(length)] = wanted {
        return (stored.iter().product::<usize>() == length).then(|| vec![length]);
    }
    let (&row, outer) = stored.split_first().unwrap_or((&1, &[]));
    let mut outer = outer.iter().copied().filter(|&dim| dim != 1);
    let mut dims = vec![row];
    for &dim in &wanted[1..] {
        let found = if dim == Some(1) { None } else { outer.next() };
        dims.push(found.unwrap_or(1));
    }
    let agrees = |(&dim, wanted): (&usize, &Option<usize>)| wanted.map_or(dim > 0, |it| it == dim);
    (outer.next().is_none() && dims.iter().zip(wanted).all(agrees)).then_some(dims)
}

/// In `pattern`, `*` stands for any run of characters.
pub fn matches(pattern: &str, name: &str) -> bool {
    let Some((start, rest)) = pattern.split_once('*') else {
        return pattern == name;
    };
    let (middle, end) = rest.rsplit_once('*').unwrap_or(("", rest));
    let inner = name.strip_prefix(start).and_then(|it| it.strip_suffix(end));
    let after =
        |inner| (middle.split('*')).try_fold(inner, |rest: &str, it| Some(rest.split_once(it)?.1));
    inner.and_then(after).is_some()
}
