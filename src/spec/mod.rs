//! The spec language: formats, mixes, variants, models, GPU architectures and shape sets, read from
//! TOML. `docs/specs.md` is its reference.

mod arch;
mod built_in;
mod catalog;
mod code_file;
mod decode;
mod expr;
mod files;
mod format;
mod format_file;
mod mix;
pub mod model;
pub mod packing;
mod placement;
mod redundant;
mod rotation;
mod rules;
mod shapes;
mod source;
mod syntax;
mod unpack;
mod variant;
mod vector;

pub use arch::Arch;
pub use built_in::BuiltIn;
pub use catalog::{Additions, Specs};
pub use expr::{BinaryOp, Expr};
pub use format::{Code, Field, FieldKind, Format, Piece, Sharing, Stored};
pub use mix::{MatrixFacts, Mix};
pub use rotation::Rotation;
pub use shapes::{LONGEST_ROW, MOST_ROWS, MOST_TOKENS, ShapeCase, ShapeSet};
pub use source::Location;
pub use variant::{Configuration, Facts, GemmFacts, Input, Kind, Lossy, Operation, Precision, Variant};
