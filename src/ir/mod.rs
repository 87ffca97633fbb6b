//! What operations are described with: values, weights, elementwise expressions and state.

#[cfg(feature = "engine")]
mod batch;
mod bounds;
mod scalar;
#[cfg(feature = "engine")]
mod state;
#[cfg(feature = "engine")]
mod weights;

#[cfg(feature = "engine")]
pub use batch::{DeviceRow, MOST_DRAFTS, PAGE, Phase, Row, segments};
pub use bounds::Bounded;
pub use scalar::{Binary, Literal, Scalar, Unary};
#[cfg(feature = "engine")]
pub use state::{Heads, KvType, Recurrent, Room, State, Values};
#[cfg(feature = "engine")]
pub use weights::{Matrix, Norm, Weights};

/// A row of `f32` for each row of a batch, written by exactly one operation.
#[cfg(feature = "engine")]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Value(pub usize);
