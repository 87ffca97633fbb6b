//! Encodes models in any format whose spec can be inverted. `docs/quantize.md` is the reference.
//!
//! From the `choices`, `recipe` sets each tensor's format, and `stream` encodes and writes them. An `encoder` knows a
//! format from its spec alone: `factored` reads its scale and offset, `ladder` rounds to what a field
//! can hold, `search` fits weights, and `pack` places the bits. `grid` does the search for grids.
//! `collector` gathers importance, and `budget` spends a size.

mod band;
mod budget;
mod choices;
mod collector;
mod encoder;
mod factored;
mod grid;
mod importance;
mod job;
mod ladder;
mod pack;
mod recipe;
mod search;
mod stream;
mod zero;

pub use budget::Budget;
pub use choices::Choices;
pub use collector::Collector;
pub use encoder::Encoder;
pub use importance::Importance;
pub use job::Job;
pub use recipe::{Recipe, format_for};
pub use stream::{Errors, write};
#[cfg(feature = "python")]
pub use stream::{encode_rows, side_scale_of};
