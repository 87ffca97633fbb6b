//! Renders attention over the paged KV cache.

use serde::Serialize;

use super::{Generator, Head, Source, context_of};
use crate::error::{Error, Result};

/// Positions in a page of the KV cache. A page number stands for that page in every layer.
pub const PAGE: usize = 64;

/// How the KV cache holds one head of a key or a value.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize)]
pub enum KvType {
    #[default]
    F16,
    /// A byte for each value, then an `f32` scale, padded so that heads can be read in eights.
    Q8,
}

impl KvType {
    pub fn head_bytes(self, head_size: usize) -> usize {
        match self {
            Self::F16 => 2 * head_size,
            Self::Q8 => head_size + 8,
        }
    }
}

/// Query heads that share one pass over a KV head: the columns of `mma`.
const BUNDLE: usize = 8;

/// Where the gates are, whose sigmoid multiplies the result.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
pub enum GateShape {
    /// One for each value, after each head of the query.
    InQuery,
    PerHead,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct AttentionShape {
    pub heads: usize,
    pub kv_heads: usize,
    pub head_size: usize,
    pub rotated_pairs: usize,
    /// RoPE pairs value i with value i + `rotated_pairs`, and not with its neighbour.
    pub halves: bool,
    /// Each query and key head goes through RMSNorm.
    pub norms: bool,
    /// How many positions a row sees. The cache is then a ring of pages for each slot.
    pub window: Option<usize>,
    pub gate: Option<GateShape>,
    pub kv: KvType,
    /// One kernel also writes the row's key and value. No row may then need another's.
    pub appends: bool,
    /// The most blocks that share one head's positions.
    pub splits: usize,
}

impl AttentionShape {
    /// Sets of blocks that merge their results, for each row.
    pub fn jobs(&self) -> usize {
        self.kv_heads * (self.heads / self.kv_heads).div_ceil(BUNDLE)
    }

    /// `sizeof(Part)`: what one block leaves for the merge.
    pub fn part_bytes(&self) -> usize {
        4 * BUNDLE * (self.head_size + 2)
    }
}

impl Generator {
    /// A block for each split of each job of each row.
    pub fn attend(&self, shape: &AttentionShape) -> Result<Source> {
        let size = shape.head_size;
        if !size.is_multiple_of(16) || size > 256 {
            return Err(Error::Model(format!(
                "attention heads of {size} values cannot run on the GPU, which takes multiples of \
                 16 up to 256; use --device cpu"
            )));
        }
        if self.is_wgsl() {
            return self.wgsl_attend(shape);
        }
        // Two blocks on a multiprocessor let the next kernel start early. Large heads need more
        // than the 128 registers that 256 threads could then have.
        let warps = if size <= 128 { 8 } else { 4 };
        let gate_bytes = match shape.gate {
            Some(GateShape::InQuery) => BUNDLE * (4 * size + 16),
            _ => 0,
        };
        let head = Head {
            name: "attend".into(),
            threads: 32 * warps,
            shared_bytes: warps * shape.part_bytes()
                + (BUNDLE + 2) * (2 * size + 64)
                + gate_bytes
                + 16,
        };
        let mut context = context_of(shape)?;
        context.insert("page", &PAGE);
        context.insert("resident", &2);
        context.insert("part_bytes", &shape.part_bytes());
        self.kernel("attention/attend.cu.tera", head, context)
    }

    /// A block for each KV head of each row. It precedes an `attend` that does not append.
    pub fn append(&self, shape: &AttentionShape) -> Result<Source> {
        if self.is_wgsl() {
            return self.wgsl_append(shape);
        }
        let head = Head {
            name: "append".into(),
            threads: 64,
            shared_bytes: 0,
        };
        let mut context = context_of(shape)?;
        context.insert("page", &PAGE);
        self.kernel("attention/append.cu.tera", head, context)
    }
}
