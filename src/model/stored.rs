//! Takes tensors from a checkpoint, checks their shapes and remembers which were used.

use std::collections::HashSet;

use crate::checkpoint::{Checkpoint, Tensor};
use crate::ops::Outcome;

/// The row length comes first. `None` is any size.
pub type Dims = [Option<usize>];

pub struct StoredTensors<'c> {
    pub checkpoint: &'c Checkpoint,
    /// The names of those that were taken.
    used: HashSet<&'c str>,
}

impl<'c> StoredTensors<'c> {
    pub fn new(checkpoint: &'c Checkpoint) -> Self {
        let used = HashSet::new();
        Self { checkpoint, used }
    }

    /// The tensor, in exactly as many dims.
    pub fn take(&mut self, name: &str, dims: &Dims) -> Outcome<Tensor> {
        let tensor = self.checkpoint.tensor(name).ok_or_else(|| missing(name))?;
        let Some(dims) = fit(&tensor.dims, dims) else {
            let show = |dim: &Option<usize>| dim.map_or("any".into(), |it| it.to_string());
            return Err(format!(
                "{name} has the shape {:?}, but the model's settings call for [{}] (row length first)",
                tensor.dims,
                Vec::from_iter(dims.iter().map(show)).join(", ")
            ));
        };
        self.used.insert(&tensor.name);
        let mut tensor = tensor.clone();
        tensor.dims = dims;
        Ok(tensor)
    }

    pub fn unused(&self) -> Vec<&'c str> {
        let tensors = self.checkpoint.named_tensors();
        let unused = tensors.filter(|(_, it)| !self.used.contains(&*it.name));
        unused.map(|(name, _)| name).collect()
    }
}

pub fn missing(name: &str) -> String {
    format!("the tensor {name} is missing")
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
