//! Renders WGSL. Its kernels take the parameters and the blocks of their CUDA namesakes, so
//! everything that launches those launches these.

mod decoder;
mod export;
mod interface;
mod product;

use std::slice;
use std::sync::Arc;

use serde_json::json;
use tera::Context;

use super::layout::Layout;
use super::support::{MOST_SAMPLE_BLOCKS, repack_context, ue4m3_places};
use super::{
    AttentionShape, Generator, Head, PAGE, ProductSource, READ_BLOCK_BYTES, SAMPLE_ROW_BYTES,
    Source, context_of,
};
use crate::error::Result;
use crate::spec::Format;
use decoder::{Decoders, table_words};

pub use interface::{Binding, Interface, Kind};

/// The most that every adapter allows in a block.
const PORTABLE_THREADS: usize = 256;

/// Each thread of the merge holds a quarter of the splits' parts.
const MOST_SPLITS: usize = 32;

impl Source {
    pub fn is_wgsl(&self) -> bool {
        self.body.contains("\n@compute ")
    }

    /// A WGSL kernel as a whole module, for operands that each fit one binding.
    pub fn to_module(&self) -> Result<String> {
        let interface = Interface::of(self)?;
        Ok(interface.link(self, &interface.plain(), 0))
    }
}

impl ProductSource {
    /// Its modules, one after the other.
    pub fn to_modules(&self) -> Result<String> {
        let modules = self.kernels().map(Source::to_module);
        let divider = "\n// ---- A second module begins here. ----\n\n";
        Ok(modules.collect::<Result<Vec<_>>>()?.join(divider))
    }
}

impl Generator {
    pub fn is_wgsl(&self) -> bool {
        self.arch.is_wgsl()
    }

    pub(super) fn shader(
        &self,
        stem: &str,
        name: &str,
        threads: usize,
        context: Context,
    ) -> Result<Source> {
        let head = Head {
            name: name.to_lowercase(),
            threads,
            shared_bytes: 0,
        };
        self.kernel(&format!("{stem}.wgsl.tera"), head, context)
    }

    /// What the formats' tables take of a block's shared memory. Large ones are read where they lie.
    fn held_table_bytes(&self, formats: &[Arc<Format>]) -> usize {
        let bytes = formats.iter().map(|it| 4 * table_words(it)).sum();
        if 2 * bytes <= self.arch.shared_bytes_per_block {
            bytes
        } else {
            0
        }
    }

    fn wgsl_decoders(&self, formats: &[Arc<Format>]) -> Result<Context> {
        let mut context = context_of(&Decoders::new(formats))?;
        context.insert("holds_tables", &(self.held_table_bytes(formats) > 0));
        Ok(context)
    }

    pub(super) fn wgsl_repack(&self, format: &Arc<Format>) -> Result<Source> {
        let layout = Layout::new(format);
        let mut context = repack_context(format, &layout);
        context.extend(self.wgsl_decoders(slice::from_ref(format))?);
        context.insert("flips", &layout.flips(format));
        context.insert("ue4m3_places", &ue4m3_places(format, &layout));
        self.shader("repack", &format!("repack_{}", format.name), 64, context)
    }

    pub(super) fn wgsl_embed(&self, format: &Arc<Format>) -> Result<Source> {
        let mut context = self.wgsl_decoders(slice::from_ref(format))?;
        context.insert("matrices", &json!([{ "name": "weights", "format": 0 }]));
        self.shader("embed", &format!("embed_{}", format.name), 64, context)
    }

    pub(super) fn wgsl_sample(&self) -> Result<Source> {
        let sizes =
            json!({ "most_blocks": MOST_SAMPLE_BLOCKS, "progress_bytes": SAMPLE_ROW_BYTES });
        self.shader("sample", "sample", PORTABLE_THREADS, context_of(&sizes)?)
    }

    pub(super) fn wgsl_read(&self) -> Result<Source> {
        let sizes = json!({ "ahead": READ_BLOCK_BYTES / 16 / PORTABLE_THREADS });
        self.shader("read", "read_memory", PORTABLE_THREADS, context_of(&sizes)?)
    }

    pub(super) fn wgsl_attend(&self, shape: &AttentionShape) -> Result<Source> {
        let siblings = shape.heads / shape.kv_heads;
        let queries = siblings.div_ceil(shape.jobs() / shape.kv_heads);
        let mut context = context_of(shape)?;
        context.extend(context_of(&json!({
            "page": PAGE,
            "queries": queries,
            "own_queries": queries.div_ceil(PAGE / (shape.head_size / 4)),
            "used_splits": shape.splits.min(MOST_SPLITS),
        }))?);
        self.shader("attention/attend", "attend", 4 * PAGE, context)
    }

    pub(super) fn wgsl_append(&self, shape: &AttentionShape) -> Result<Source> {
        let mut context = context_of(shape)?;
        context.extend(context_of(&json!({ "page": PAGE, "queries": 0 }))?);
        self.shader("attention/append", "append", 64, context)
    }
}
