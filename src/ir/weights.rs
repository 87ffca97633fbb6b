//! The learned constants of operations.

use std::sync::Arc;

use crate::checkpoint::Tensor;

/// `n` rows of `k` weights, with `k` a multiple of 32.
#[derive(Clone)]
pub struct Matrix {
    /// Its dims are `[k, n]`. Matrices with the same tensor name are the same weights.
    pub tensor: Tensor,
    /// Multiplies the finished sum, before any bias.
    pub scale: f32,
}

impl Matrix {
    pub fn n(&self) -> usize {
        self.tensor.dims[1]
    }

    pub fn k(&self) -> usize {
        self.tensor.dims[0]
    }

    /// Back ends work through a row in groups of 32 weights.
    pub fn check_row_length(&self) -> Result<(), String> {
        match self.k() {
            k if k.is_multiple_of(32) => Ok(()),
            k => Err(format!(
                "{} has rows of {k} weights, and kgen needs a multiple of 32",
                self.tensor.name
            )),
        }
    }
}

/// One affine map, or one for each expert.
#[derive(Clone)]
pub struct Weights {
    /// At least one, all of one shape and format.
    pub matrices: Arc<[Matrix]>,
    /// `n` values for each matrix.
    pub bias: Option<Arc<[f32]>>,
}

impl Weights {
    pub fn first(&self) -> &Matrix {
        &self.matrices[0]
    }
}

/// `weight * x / sqrt(mean(x^2) + epsilon)`.
#[derive(Clone)]
pub struct Norm {
    pub weight: Arc<[f32]>,
    pub epsilon: f32,
}
