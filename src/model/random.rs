//! Random weights, for running a model spec without a model.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;

use fastrand::Rng;

use super::stored::Dims;
use crate::checkpoint::Tensor;
use crate::ops::Outcome;
use crate::spec::Format;

/// Of a dim that the spec leaves to the file, such as the vocabulary.
const OPEN_SIZE: usize = 256;
/// In one model.
const MOST_WEIGHTS: usize = 1 << 24;
/// The weights of a tensor that may stay zero. It is longer than any norm.
const LARGE: usize = 1 << 16;
const LARGEST: usize = 1 << 26;

pub struct RandomTensors {
    /// It holds `f32` as they are.
    format: Arc<Format>,
    /// `None` leaves large tensors zero, which takes no memory until they are read.
    seed: Option<u64>,
    weights: usize,
}

impl RandomTensors {
    pub fn new(format: Arc<Format>, seed: Option<u64>) -> Self {
        Self {
            format,
            seed,
            weights: 0,
        }
    }

    /// A name always gets the same values. A matrix keeps the size of its input.
    pub fn make(&mut self, name: &str, dims: &Dims, typical: f32) -> Outcome<Tensor> {
        let dims = Vec::from_iter(dims.iter().map(|dim| dim.unwrap_or(OPEN_SIZE)));
        let count = dims.iter().copied().fold(1, usize::saturating_mul);
        if self.seed.is_none() && (LARGE..=LARGEST).contains(&count) {
            let zeros = vec![0; count * size_of::<f32>()];
            return Ok(Tensor::from_bytes(name, self.format.clone(), dims, zeros));
        }
        self.weights = self.weights.saturating_add(count);
        if self.weights > MOST_WEIGHTS {
            return Err(format!(
                "with {name} of {dims:?}, the tiny model has over {MOST_WEIGHTS} weights; give \
                 smaller sizes under `tiny`"
            ));
        }
        let mut hasher = DefaultHasher::new();
        (self.seed.unwrap_or(0), name).hash(&mut hasher);
        let mut rng = Rng::with_seed(hasher.finish());
        let reach = match dims[..] {
            [_] => 0.25,
            _ => (3.0 / dims[0] as f32).sqrt(),
        };
        let values = (0..count).map(|_| typical + reach * (2.0 * rng.f32() - 1.0));
        let bytes = values.flat_map(f32::to_le_bytes).collect();
        Ok(Tensor::from_bytes(name, self.format.clone(), dims, bytes))
    }
}
