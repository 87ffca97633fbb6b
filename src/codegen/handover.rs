//! Renders the kernels that hand hidden rows over to the blocks that draft tokens.

use tera::Context;

use super::{Generator, Head, MOST_DRAFTS, Source};
use crate::error::Result;

/// The hidden rows that a slot remembers: any row of a step may turn out to be its last.
pub const REMEMBERED_ROWS: usize = 1 + MOST_DRAFTS;

const THREADS: usize = 1024;
const WGSL_THREADS: usize = 64;

impl Generator {
    /// A block for each row. It joins an embedding and a hidden row, or remembers a hidden row.
    pub fn handover(&self, joins: bool) -> Result<Source> {
        let name = if joins { "join" } else { "remember" };
        let mut context = Context::new();
        context.insert("joins", &joins);
        context.insert("ring", &REMEMBERED_ROWS);
        if self.is_wgsl() {
            return self.shader("handover", name, WGSL_THREADS, context);
        }
        let head = Head {
            name: name.into(),
            threads: THREADS,
            shared_bytes: 4 * THREADS / 32,
        };
        self.kernel("handover.cu.tera", head, context)
    }
}
