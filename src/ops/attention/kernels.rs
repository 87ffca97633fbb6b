//! Attention's kernels over the paged cache.

use std::fmt;

use fastrand::Rng;
use serde::Serialize;
use serde_json::json;
use tera::Context;

use super::{Attention, Gate, Pairing, Rope};
use crate::codegen::{
    Access, Candidate, Dialect, Extent, Generator, Head, Pass, Rendered, Signature, Type,
    Workspace, common, context_of,
};
use crate::error::{Error, Result};
use crate::ir::{KvType, PAGE, Phase};
use crate::kernels::Compiled;
use crate::ops::{Example, random_norm};
use crate::tune::{Fixture, Key, Problem, SearchSpace, Testbed, random_values, write_name};

/// Query heads that share one pass over a KV head: the columns of `mma`.
const BUNDLE: usize = 8;

/// Of a block of the prompt's kernel.
const PREFILL_WARPS: usize = 4;

/// In WGSL, each thread of the merge holds a quarter of the splits' parts.
const MOST_WGSL_SPLITS: usize = 32;

/// The example's values stay below 1, and queries and weights are rounded to `f16`. In 8 bits, a
/// number at a tie may also round to the other side.
const F16_TOLERANCE: f64 = 4e-3;
const Q8_TOLERANCE: f64 = 3e-2;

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
    pub window: Option<usize>,
    pub sinks: bool,
    pub gate: Option<Gate>,
    pub kv: KvType,
    /// Of a decode step. Without them, the rows are a chunk of a prompt.
    pub sequences: Option<usize>,
    /// One kernel also writes the row's key and value. No row may then need another's.
    pub appends: bool,
}

impl AttentionShape {
    /// Sets of blocks that merge their results, for each row.
    fn jobs(&self) -> usize {
        self.kv_heads * (self.heads / self.kv_heads).div_ceil(BUNDLE)
    }

    /// `sizeof(Part)`: what one block leaves for the merge.
    fn part_bytes(&self) -> usize {
        4 * BUNDLE * (self.head_size + 2)
    }

    fn decode_shared_bytes(&self, warps: usize) -> usize {
        let size = self.head_size;
        let gate_bytes = usize::from(self.gate == Some(Gate::InQuery)) * BUNDLE * (4 * size + 16);
        warps * self.part_bytes() + (BUNDLE + 2) * (2 * size + 64) + gate_bytes + 16
    }

    fn prefill_shared_bytes(&self, tiles: usize, keys: usize) -> usize {
        (16 * PREFILL_WARPS * tiles + 2 * keys) * (2 * self.head_size + 16)
    }

    fn context(&self) -> Result<Context> {
        let mut context = context_of(self)?;
        context.insert("page", &PAGE);
        Ok(context)
    }

    /// What finds a position in the cache.
    fn cache(&self, generator: &Generator, access: Access) -> Signature {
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
    fn heads(&self, signature: Signature, queries: bool, keys: bool) -> Signature {
        (signature
            .read("turns", Type::new("double", "vec2<u32>"))
            .float("magnitude"))
        .when(queries, |it| {
            it.read("query", Type::F32)
                .when(self.norms, |it| it.norm("query_"))
        })
        .when(keys, |it| {
            (it.read("key", Type::F32).read("value", Type::F32))
                .when(self.norms, |it| it.norm("key_"))
        })
    }

    /// What turns scores into the output.
    fn results(&self, signature: Signature) -> Signature {
        (signature.float("scale"))
            .when(self.sinks, |it| it.read("sinks", Type::F32))
            .when(self.gate == Some(Gate::PerHead), |it| {
                it.read("gates", Type::F32)
            })
            .write("out", Type::F32)
    }

    /// With `queries`, it also leaves those in `f16` for the prompt's kernel.
    fn append(&self, generator: &Generator, queries: bool) -> Result<Pass> {
        let query_warps = usize::from(queries) * (self.heads / self.kv_heads).div_ceil(4).min(30);
        let signature = (self.heads(self.cache(generator, Access::Write), queries, true))
            .when(queries, |it| {
                it.with(Access::Write, common::SCRATCH, "queries", Type::U32)
            });
        let mut context = self.context()?;
        context.insert("prefill", &queries);
        context.insert("queries", &0);
        let head = Head::new("append_heads", 32 * (2 + query_warps), signature);
        let source = generator.kernel("attention/append", head, context)?;
        Ok(Pass::new(source, Extent::chunked(self.kv_heads, 1)))
    }

    /// For rows of any sequences.
    fn render_decode(&self, generator: &Generator, candidate: &Candidate) -> Result<Rendered> {
        let [warps, splits] = ["warps", "splits"].map(|axis| candidate.value(axis));
        let shared_blocks = Some(candidate.value("shared")).filter(|&it| it > 0);
        let is_wgsl = generator.dialect() == Dialect::Wgsl;
        // WGSL declares all that its helpers name, whether or not they are called.
        let signature = self.heads(
            self.cache(generator, Access::Write),
            true,
            self.appends || is_wgsl,
        );
        let signature = (self.results(signature)).when(splits > 1 || !is_wgsl, |it| {
            it.with(
                Access::Write,
                common::WORKSPACE,
                "parts",
                Type::new("Merge", "f32"),
            )
        });
        let signature = signature.when(shared_blocks.is_some(), Signature::count);
        let queries = (self.heads / self.kv_heads).div_ceil(self.jobs() / self.kv_heads);
        let mut context = self.context()?;
        context.extend(context_of(&json!({
            "splits": splits,
            "shared_blocks": shared_blocks,
            "ahead": candidate.value("ahead") != 0,
            // Two blocks on a multiprocessor let the next kernel start early. Large heads need more
            // than the 128 registers that 256 threads could then have.
            "resident": if warps * self.head_size <= 1024 { 2 } else { 1 },
            "part_bytes": self.part_bytes(),
            "queries": queries,
            "own_queries": queries.div_ceil(PAGE / (self.head_size / 4)),
            "used_splits": splits.min(MOST_WGSL_SPLITS),
        }))?);
        let head =
            Head::new("attend", 32 * warps, signature).shared(self.decode_shared_bytes(warps));
        let mut source = generator.kernel("attention/attend", head, context)?;
        source
            .entry_points
            .extend((splits > 1).then(|| "merge".into()));
        let blocks = match shared_blocks {
            Some(shared) => Extent::chunked(self.jobs() * (shared + self.tokens()), self.tokens()),
            None => Extent::chunked(self.jobs() * splits, 1),
        };
        let append = (!self.appends)
            .then(|| self.append(generator, false))
            .transpose()?;
        let passes = append.into_iter().chain([Pass::new(source, blocks)]);
        Ok(Rendered {
            workspace: (splits > 1).then(|| Workspace {
                name: "attention",
                bytes: Extent::chunked(self.jobs() * (splits * self.part_bytes() + 16), 1),
                fill: 0xFF,
            }),
            ..Rendered::new(candidate, passes.collect())
        })
    }

    /// For consecutive rows of one sequence.
    fn render_prefill(&self, generator: &Generator, candidate: &Candidate) -> Result<Rendered> {
        let [tiles, keys] = ["tiles", "keys"].map(|axis| candidate.value(axis));
        let signature = (self.results(self.cache(generator, Access::Read)).count())
            .with(
                Access::Read,
                common::SCRATCH,
                "queries",
                Type::cuda("uint4"),
            )
            .when(self.gate == Some(Gate::InQuery), |it| {
                it.read("query", Type::F32)
            });
        let head = Head::new("attend_prompt", 32 * PREFILL_WARPS, signature);
        let mut context = self.context()?;
        context.extend(context_of(
            &json!({ "resident": 2, "tiles": tiles, "keys": keys }),
        )?);
        let head = head.shared(self.prefill_shared_bytes(tiles, keys));
        let mut source = generator.kernel("attention/prefill", head, context)?;
        source.resident = 2;
        let attend = Pass::new(
            source,
            Extent::chunked(self.heads, 16 * PREFILL_WARPS * tiles),
        );
        Ok(Rendered {
            scratch: self.prefill_scratch(),
            ..Rendered::new(candidate, vec![self.append(generator, true)?, attend])
        })
    }

    fn takes_prefill_kernel(&self, generator: &Generator) -> bool {
        self.sequences.is_none() && generator.dialect().has_prefill()
    }
}

impl fmt::Display for AttentionShape {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write_name(formatter, "attention", self)
    }
}

impl Problem for AttentionShape {
    fn key(&self) -> Key {
        Key::of(self)
    }

    fn tokens(&self) -> usize {
        self.sequences.unwrap_or(1)
    }

    fn candidates(&self, space: &SearchSpace) -> Result<Vec<Candidate>> {
        let (size, generator) = (self.head_size, space.generator);
        if !size.is_multiple_of(16) || size > 256 {
            return Err(Error::Model(format!(
                "attention heads of {size} values cannot run on the GPU, which takes multiples of \
                 16 up to 256; use --device cpu"
            )));
        }
        let room = generator.arch().shared_bytes_per_block;
        if self.takes_prefill_kernel(generator) {
            // Two tiles share what a warp reads, if its registers hold their sums.
            let fits = |&(tiles, keys): &_| {
                tiles * size <= 256 && self.prefill_shared_bytes(tiles, keys) <= room
            };
            let sizes = [
                (2, PAGE),
                (1, PAGE),
                (1, PAGE / 2),
                (2, PAGE / 2),
                (1, PAGE / 4),
            ];
            let candidate = |(tiles, keys)| {
                Candidate::listed("attend_prompt", &[("keys", keys)], &[("tiles", tiles)])
            };
            return Ok(sizes
                .into_iter()
                .filter(fits)
                .take(4)
                .map(candidate)
                .collect());
        }
        // One row cannot fill the card, so each head's positions are split. Any step splits them alike.
        let filling = self.sequences.map_or(0, |_| space.sms / self.jobs()).max(1);
        let mut splits = vec![filling];
        splits.extend(
            [2 * filling, filling / 2]
                .into_iter()
                .filter(|&it| it > 0 && self.sequences.is_some()),
        );
        let mut warps = match generator.dialect() {
            Dialect::Cuda if size <= 128 => vec![8, 4],
            Dialect::Cuda => vec![4, 8],
            Dialect::Wgsl => vec![4 * PAGE / 32],
        };
        let default = warps[0];
        warps.retain(|&it| it == default || self.decode_shared_bytes(it) <= room);
        // Several rows share the blocks that a card holds at once.
        let shares = generator.dialect() == Dialect::Cuda && !self.appends;
        let shared = if shares { &[2, 1][..] } else { &[0] };
        let ahead = if generator.arch().has("bulk_copy") {
            &[1, 0][..]
        } else {
            &[0]
        };
        let mut candidates = Vec::new();
        for (&warps, &splits) in warps
            .iter()
            .flat_map(|it| splits.iter().map(move |own| (it, own)))
        {
            for (&shared, &ahead) in shared
                .iter()
                .flat_map(|it| ahead.iter().map(move |own| (it, own)))
            {
                let free = [("shared", shared * filling), ("ahead", ahead)];
                candidates.push(Candidate::listed(
                    "attend",
                    &[("warps", warps), ("splits", splits)],
                    &free,
                ));
            }
        }
        Ok(candidates)
    }

    fn render(&self, generator: &Generator, candidate: &Candidate) -> Result<Rendered> {
        match self.takes_prefill_kernel(generator) {
            true => self.render_prefill(generator, candidate),
            false => self.render_decode(generator, candidate),
        }
    }

    /// A prompt's queries in f16.
    fn prefill_scratch(&self) -> Extent {
        Extent::chunked(2 * self.heads * self.head_size, 1)
    }

    fn fixture<'a>(
        &self,
        testbed: Testbed<'a>,
        kernels: &[&Compiled],
        cold_bytes: usize,
    ) -> Result<Box<dyn Fixture + 'a>> {
        let (rng, pairs) = (&mut Rng::with_seed(0), self.rotated_pairs);
        // Scores then spread by about 2, so that a few positions stand out at any depth.
        let sharpness = if self.norms { 2.0 } else { 5.0 };
        let op = Attention {
            heads: self.heads,
            kv_heads: self.kv_heads,
            head_size: self.head_size,
            scale: sharpness / (self.head_size as f32).sqrt(),
            head_norms: (self.norms)
                .then(|| [0.1, 0.3].map(|it| random_norm(self.head_size, it, rng))),
            rope: Rope {
                pairing: if self.halves {
                    Pairing::Halves
                } else {
                    Pairing::Adjacent
                },
                frequencies: (0..pairs)
                    .map(|pair| 1e4f64.powf(-(pair as f64) / pairs as f64))
                    .collect(),
                magnitude: 1.1,
                beyond: None,
            },
            window: self.window,
            sinks: (self.sinks).then(|| random_values(self.heads, 0.0..6.0, rng).into()),
            gate: self.gate,
        };
        let tolerance = if self.kv == KvType::Q8 {
            Q8_TOLERANCE
        } else {
            F16_TOLERANCE
        };
        let phase = self.sequences.map_or(Phase::Prefill, |_| Phase::Decode);
        (Example::new(op, tolerance).with_kv(self.kv))
            .called(phase, self.tokens(), if self.appends { 1 } else { 2 })
            .fixture(testbed, kernels, cold_bytes)
    }
}
