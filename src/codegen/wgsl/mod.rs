//! What WGSL needs beyond its templates: decoders with every index worked out, and bindings.

mod decoder;
mod interface;

use std::sync::Arc;

use tera::Context;

use super::{Generator, Rendered, Source, context_of};
use crate::error::Result;
use crate::spec::Format;
use decoder::{Decoders, table_words};

pub use interface::Binding;

impl Rendered {
    /// Its modules, one after the other.
    pub fn to_modules(&self) -> String {
        let modules = Vec::from_iter(self.kernels().map(Source::to_module));
        modules.join("\n// ---- A second module begins here. ----\n\n")
    }
}

impl Generator {
    /// What the formats' tables take of a block's shared memory. Large ones are read where they lie.
    pub fn held_table_bytes(&self, formats: &[Arc<Format>]) -> usize {
        let bytes = formats.iter().map(|it| 4 * table_words(it)).sum();
        if 2 * bytes <= self.arch.shared_bytes_per_block {
            bytes
        } else {
            0
        }
    }

    pub(super) fn wgsl_decoders(&self, formats: &[Arc<Format>]) -> Result<(Context, Vec<u32>)> {
        let decoders = Decoders::new(formats);
        let mut context = context_of(&decoders)?;
        context.insert("holds_tables", &(self.held_table_bytes(formats) > 0));
        Ok((context, decoders.table))
    }
}
