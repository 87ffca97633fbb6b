//! Renders attention over the paged KV cache.

use serde::Serialize;
use serde_json::json;

use super::{Extent, Generator, Head, Pass, Source, context_of};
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

    /// A prompt's queries in f16.
    pub fn prefill_scratch(&self) -> Extent {
        Extent::chunked(2 * self.heads * self.head_size, 1)
    }

    fn check(&self) -> Result<()> {
        let size = self.head_size;
        if !size.is_multiple_of(16) || size > 256 {
            return Err(Error::Model(format!(
                "attention heads of {size} values cannot run on the GPU, which takes multiples of \
                 16 up to 256; use --device cpu"
            )));
        }
        Ok(())
    }
}

impl Generator {
    fn attend(&self, shape: &AttentionShape) -> Result<Source> {
        let size = shape.head_size;
        shape.check()?;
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

    /// The passes for rows of any sequences.
    pub fn attention(&self, shape: &AttentionShape) -> Result<Vec<Pass>> {
        let attend = Pass {
            source: self.attend(shape)?,
            blocks: Extent::chunked(shape.jobs() * shape.splits, 1),
        };
        let append = (!shape.appends).then(|| self.append(shape, false));
        append.into_iter().chain([Ok(attend)]).collect()
    }

    /// The passes for consecutive rows of one sequence.
    pub fn attention_prefill(&self, shape: &AttentionShape) -> Result<Vec<Pass>> {
        const WARPS: usize = 4;
        if self.is_wgsl() {
            return self.attention(shape);
        }
        shape.check()?;
        let bytes = |(tiles, keys)| (16 * WARPS * tiles + 2 * keys) * (2 * shape.head_size + 16);
        // Two tiles share what a warp reads, if its registers hold their sums.
        let fits = |it: &(usize, usize)| {
            it.0 * shape.head_size <= 256 && bytes(*it) <= self.arch.shared_bytes_per_block
        };
        let roomy = [(2, PAGE), (1, PAGE), (1, PAGE / 2)].into_iter().find(fits);
        let (tiles, keys) = roomy.unwrap_or((1, PAGE / 4));
        let head = Head {
            name: "attend_prompt".into(),
            threads: 32 * WARPS,
            shared_bytes: bytes((tiles, keys)),
        };
        let mut context = context_of(shape)?;
        context.extend(context_of(
            &json!({ "page": PAGE, "resident": 2, "tiles": tiles, "keys": keys }),
        )?);
        let mut source = self.kernel("attention/prefill.cu.tera", head, context)?;
        source.resident = 2;
        let blocks = Extent::chunked(shape.heads, 16 * WARPS * tiles);
        Ok(vec![self.append(shape, true)?, Pass { source, blocks }])
    }

    fn append(&self, shape: &AttentionShape, prefill: bool) -> Result<Pass> {
        let blocks = Extent::chunked(shape.kv_heads, 1);
        if self.is_wgsl() {
            let source = self.wgsl_append(shape)?;
            return Ok(Pass { source, blocks });
        }
        let query_warps = (shape.heads / shape.kv_heads).div_ceil(4).min(30);
        let head = Head {
            name: "append".into(),
            threads: 32 * (2 + usize::from(prefill) * query_warps),
            shared_bytes: 0,
        };
        let mut context = context_of(shape)?;
        context.insert("page", &PAGE);
        context.insert("prefill", &prefill);
        Ok(Pass {
            source: self.kernel("attention/append.cu.tera", head, context)?,
            blocks,
        })
    }
}
