//! What is baked into attention's kernels, and the parameters that they share.

use serde::Serialize;
use tera::Context;

use super::{Gate, Sparse};
use crate::codegen::{Access, Extent, Generator, Head, Pass, Signature, Type, common, context_of};
use crate::error::Result;
use crate::ir::{KvType, PAGE};

#[derive(Clone, Copy, Debug, Serialize)]
pub struct AttentionShape {
    pub heads: usize,
    pub kv_heads: usize,
    pub head_size: usize,
    pub rotated_pairs: usize,
    /// RoPE pairs value i with value i + `rotated_pairs`, and not with its neighbour.
    pub halves: bool,
    /// Each query and key head goes through RMSNorm.
    pub norms: bool,
    /// As [`Keys`](super::Keys) has them.
    pub normed_values: bool,
    pub borrows: bool,
    pub latent: bool,
    pub capped: bool,
    pub window: Option<usize>,
    pub sparse: Option<Sparse>,
    pub sinks: bool,
    pub gate: Option<Gate>,
    pub kv: KvType,
    /// Of a decode step. Without them, the rows are a chunk of a prompt.
    pub sequences: Option<usize>,
    /// One kernel also writes the row's key and value. No row may then need another's.
    pub appends: bool,
}

impl AttentionShape {
    pub(super) fn value_size(&self) -> usize {
        self.head_size - usize::from(self.latent) * 2 * self.rotated_pairs
    }

    /// Of a key and its value, how many the cache holds.
    pub(super) fn sides(&self) -> usize {
        2 - usize::from(self.latent)
    }

    pub(super) fn context(&self) -> Result<Context> {
        let mut context = context_of(self)?;
        context.insert("page", &PAGE);
        context.insert("sides", &self.sides());
        context.insert("value_size", &self.value_size());
        Ok(context)
    }

    /// What finds a position in the cache.
    pub(super) fn cache(&self, generator: &Generator, access: Access) -> Signature {
        (generator.signature().read(common::ROWS, Type::ROW))
            .when(self.window.is_some(), |it| {
                it.integer(common::RING, Type::UNSIGNED)
            })
            .with(
                access,
                common::STATE,
                "cache",
                Type::new("u32", "vec2<u32>"),
            )
    }

    /// What takes the queries, or the keys and values, through their norms and RoPE.
    pub(super) fn heads(&self, signature: Signature, queries: bool, keys: bool) -> Signature {
        (signature
            .read("turns", Type::new("double", "vec2<u32>"))
            .float("magnitude"))
        .when(queries, |it| {
            (it.read("query", Type::F32))
                .when(self.latent, |it| it.read("rotated_query", Type::F32))
                .when(self.norms, |it| it.norm("query_"))
        })
        .when(keys && !self.borrows, |it| {
            let second = if self.latent { "rotated_key" } else { "value" };
            (it.read("key", Type::F32).read(second, Type::F32))
                .when(self.norms || self.latent, |it| it.norm("key_"))
        })
    }

    /// What turns scores into the output.
    pub(super) fn results(&self, signature: Signature) -> Signature {
        (signature.float("scale"))
            .when(self.capped, |it| it.float("cap"))
            .when(self.sparse.is_some(), |it| it.read("chosen", Type::F32))
            .when(self.sinks, |it| it.read("sinks", Type::F32))
            .when(self.gate == Some(Gate::PerHead), |it| {
                it.read("gates", Type::F32)
            })
            .write("out", Type::F32)
    }

    /// Of a kernel for prompts, which follows [`Self::append`].
    pub(super) fn prompt_signature(&self, generator: &Generator) -> Signature {
        (self.results(self.cache(generator, Access::Read)).count())
            .with(Access::Read, common::SCRATCH, "queries", Type::U32)
            .when(self.gate == Some(Gate::InQuery), |it| {
                it.read("query", Type::F32)
            })
    }

    /// With `queries`, it also leaves those in `f16` for the prompt's kernel.
    pub(super) fn append(&self, generator: &Generator, queries: bool) -> Result<Pass> {
        let query_warps = usize::from(queries) * (self.heads / self.kv_heads).div_ceil(4).min(30);
        let signature =
            (self.heads(self.cache(generator, Access::Write), queries, true)).when(queries, |it| {
                it.count()
                    .with(Access::Write, common::SCRATCH, "queries", Type::U32)
            });
        let mut context = self.context()?;
        context.insert("prefill", &queries);
        context.insert("queries", &0);
        let writers = usize::from(!self.borrows) * self.sides();
        context.insert("writers", &writers);
        let head = Head::new("append_heads", 32 * (writers + query_warps), signature);
        let source = generator.kernel("attention/append", head, context)?;
        Ok(Pass::new(source, Extent::chunked(self.kv_heads, 1)))
    }
}
