//! The CPU's building blocks: threads, SIMD, repacked weights and pages of keys and values.
//!
//! A value is its rows, one after another. No sum's order depends on the batch or on the threads,
//! so a row's result is always the same to the bit.

mod cores;
mod elements;
mod elementwise;
mod levels;
mod matmul;
mod options;
pub mod pages;
pub mod pool;
pub mod simd;
pub mod tile_format;
pub mod vector;
mod weights;

pub use cores::Cores;
pub use elementwise::Elements;
pub use matmul::Multiplier;
pub use options::{Activations, Options};
pub use weights::Repacked;
