//! The spec language: formats, mixes, variants, models, GPU architectures and shape sets, read from
//! TOML. `docs/specs.md` is its reference.

mod arch;
mod built_in;
mod catalog;
mod expr;
mod facts;
mod files;
mod format;
mod lookup;
mod merge;
mod mix;
pub mod model;
mod operation;
pub mod packing;
mod rules;
mod shapes;
mod source;
mod syntax;
mod variant;

pub use arch::Arch;
pub use built_in::BuiltIn;
pub use catalog::{Additions, Specs};
pub use expr::{BinaryOp, Expr};
pub use facts::{Facts, GemmFacts};
pub use format::{Code, Field, FieldKind, Format, Piece, Rotation, Sharing, Stored};
pub use mix::{MatrixFacts, Mix};
pub use operation::{Input, Kind, Lossy, Operation, Precision};
pub use rules::Configuration;
pub use shapes::{LONGEST_ROW, MOST_ROWS, MOST_TOKENS, ShapeCase, ShapeSet};
pub use source::Location;
pub use variant::Variant;
