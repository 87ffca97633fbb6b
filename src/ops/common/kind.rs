//! What a folder of `ops` registers.

use super::{Function, Section};

/// What one folder adds to kgen.
pub struct Kind {
    /// For model specs to call.
    pub functions: &'static [Function],
    /// Each joins some nodes into fewer, and changes no result beyond its rounding.
    pub fusions: &'static [fn(&mut Section)],
}
