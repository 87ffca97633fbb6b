//! Kernels for heads whose sums one warp can hold: on CUDA one for decode and one for prompts, and
//! WGSL's for everything.

use serde_json::json;

use super::{AttentionShape, Gate};
use crate::codegen::{
    Access, Candidate, Dialect, Extent, Generator, Head, Pass, Rendered, Signature, Type,
    Workspace, common, context_of,
};
use crate::error::Result;
use crate::ir::PAGE;
use crate::spec::Arch;
use crate::tune::{Problem, SearchSpace};

/// The most values of a head that a warp sums, or a block in WGSL.
pub const WIDEST: usize = 256;

/// Query heads that share one pass over a KV head: the columns of `mma`.
const BUNDLE: usize = 8;

/// Of the prompt's kernel on a multiprocessor: two for each scheduler, so that one multiplies while
/// the other weighs. They may have all the registers that a thread can.
const RESIDENT_WARPS: usize = 8;

/// Of a multiprocessor. Decode's kernels overlap only while they leave the rest to L1.
const USUAL_SHARED_BYTES: usize = 96 << 10;

/// The parts that a block reads at once. Of many splits, each such group is merged by a block of its own.
const GROUP: usize = 8;

/// In WGSL, each thread of the merge holds a quarter of the splits' parts.
const MOST_WGSL_SPLITS: usize = 32;

impl AttentionShape {
    /// Of the query heads of one KV head. A WGSL block must hold its own, a key and a value.
    fn bundles(&self) -> usize {
        let most = (BUNDLE + 2) * WIDEST / self.head_size - 2;
        (self.heads / self.kv_heads).div_ceil(most.min(BUNDLE))
    }

    /// The equal parts of a wide value, for each of which a WGSL block makes the scores anew.
    fn bands(&self) -> usize {
        let size = self.value_size();
        let divides = |&it: &usize| size.is_multiple_of(4 * it);
        (size.div_ceil(WIDEST)..).find(divides).unwrap_or(1)
    }

    /// Sets of blocks that merge their results, for each row.
    fn jobs(&self) -> usize {
        self.kv_heads * self.bundles() * self.bands()
    }

    /// `sizeof(Part)`: what one block leaves for the merge.
    fn part_bytes(&self) -> usize {
        4 * BUNDLE * (self.value_size() / self.bands() + 2)
    }

    /// `sizeof(Merge)`: the parts of the splits and of their groups, and then counters.
    fn merge_bytes(&self, splits: usize) -> usize {
        let groups = splits.div_ceil(GROUP);
        (splits + groups) * self.part_bytes() + (4 * (1 + groups)).next_multiple_of(16)
    }

    fn decode_shared_bytes(&self, warps: usize) -> usize {
        let size = self.head_size;
        let gate_bytes = usize::from(self.gate == Some(Gate::InQuery)) * BUNDLE * (4 * size + 16);
        warps * self.part_bytes() + (BUNDLE + 2) * (2 * size + 64) + gate_bytes + 16
    }

    /// Two blocks on a multiprocessor let the next kernel start early. Large heads need more than
    /// the 128 registers that 256 threads could then have.
    fn resident(&self, warps: usize) -> usize {
        if warps * self.head_size <= 1024 { 2 } else { 1 }
    }

    /// The further shared memory in which a block merges a row's splits, if that displaces no block.
    fn folding_bytes(&self, warps: usize, arch: &Arch) -> Option<usize> {
        // A float4 of sums for each of a warp's tiles, and one of statistics.
        let more = 512 * warps * (self.head_size.div_ceil(16 * warps) + 1);
        let held = |bytes: usize| {
            (arch.blocks_held(bytes).min(USUAL_SHARED_BYTES / bytes)).min(self.resident(warps))
        };
        let own = self.decode_shared_bytes(warps);
        (held(own + more) == held(own)).then_some(more)
    }

    fn prefill_shared_bytes(&self, [warps, tiles, keys]: [usize; 3]) -> usize {
        (16 * warps * tiles + 2 * keys) * (2 * self.head_size + 16)
    }

    /// Those that keep the most warps on a multiprocessor, up to [`RESIDENT_WARPS`].
    fn prefill_candidates(&self, arch: &Arch) -> Vec<Candidate> {
        let resident_warps = |&tiling: &[usize; 3]| {
            (arch.blocks_held(self.prefill_shared_bytes(tiling)) * tiling[0]).min(RESIDENT_WARPS)
        };
        let sizes = [
            (2, PAGE),
            (1, PAGE),
            (2, PAGE / 2),
            (1, PAGE / 2),
            (1, PAGE / 4),
        ];
        // Two tiles share what a warp reads, if its registers hold their sums.
        let sizes = (sizes.into_iter()).filter(|(tiles, _)| tiles * self.head_size <= WIDEST);
        let tilings = sizes.flat_map(|(tiles, keys)| [4, 8].map(|warps| [warps, tiles, keys]));
        let most = tilings.clone().map(|it| resident_warps(&it)).max();
        let candidate = |[warps, tiles, keys]: [usize; 3]| {
            let free = [("tiles", tiles), ("warps", warps)];
            Candidate::listed("attend_prompt", &[("keys", keys)], &free)
        };
        let best = tilings.filter(|it| Some(resident_warps(it)) == most);
        best.take(4).map(candidate).collect()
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
        let queries = (self.heads / self.kv_heads).div_ceil(self.bundles());
        let band = self.value_size() / self.bands();
        let folding_bytes = shared_blocks.and_then(|_| self.folding_bytes(warps, generator.arch()));
        let mut context = self.context()?;
        context.extend(context_of(&json!({
            "splits": splits,
            "shared_blocks": shared_blocks,
            "ahead": candidate.value("ahead") != 0,
            "resident": self.resident(warps),
            "folds": folding_bytes.is_some(),
            "group": GROUP,
            "part_bytes": self.part_bytes(),
            "merge_bytes": self.merge_bytes(splits),
            "queries": queries,
            "own_queries": queries.div_ceil(PAGE / (band / 4)),
            "band": band,
            "used_splits": splits.min(MOST_WGSL_SPLITS),
        }))?);
        let shared_bytes = self.decode_shared_bytes(warps) + folding_bytes.unwrap_or(0);
        let head = Head::new("attend", 32 * warps, signature).shared(shared_bytes);
        let mut source = generator.kernel("attention/attend", head, context)?;
        source
            .entry_points
            .extend((splits > 1).then(|| "merge".into()));
        let blocks = match shared_blocks {
            Some(shared) => Extent::chunked(self.jobs() * (shared + self.tokens()), self.tokens()),
            None => Extent::chunked(self.jobs() * splits, 1),
        };
        let append = (!self.appends && !self.borrows)
            .then(|| self.append(generator, false))
            .transpose()?;
        let passes = append.into_iter().chain([Pass::new(source, blocks)]);
        Ok(Rendered {
            workspace: (splits > 1).then(|| Workspace {
                name: "attention",
                bytes: Extent::chunked(self.jobs() * self.merge_bytes(splits), 1),
                fill: 0xFF,
            }),
            ..Rendered::new(candidate, passes.collect())
        })
    }

    /// For segments of prompts.
    fn render_prefill(&self, generator: &Generator, candidate: &Candidate) -> Result<Rendered> {
        let tiling @ [warps, tiles, keys] =
            ["warps", "tiles", "keys"].map(|it| candidate.value(it));
        let resident = RESIDENT_WARPS / warps;
        let signature = self.prompt_signature(generator);
        let head = Head::new("attend_prompt", 32 * warps, signature);
        let mut context = self.context()?;
        context.extend(context_of(
            &json!({ "resident": resident, "tiles": tiles, "keys": keys }),
        )?);
        let head = head.shared(self.prefill_shared_bytes(tiling));
        let mut source = generator.kernel("attention/prefill", head, context)?;
        source.resident = resident;
        let attend = Pass::new(source, Extent::chunked(self.heads, 16 * warps * tiles));
        Ok(Rendered {
            scratch: self.prefill_scratch(),
            packs: true,
            ..Rendered::new(candidate, vec![self.append(generator, true)?, attend])
        })
    }

    fn takes_prefill_kernel(&self, generator: &Generator) -> bool {
        self.sequences.is_none() && generator.dialect().has_prefill()
    }

    pub(super) fn narrow_candidates(&self, space: &SearchSpace) -> Vec<Candidate> {
        let (size, generator) = (self.head_size, space.generator);
        let room = generator.arch().shared_bytes_per_block;
        if self.takes_prefill_kernel(generator) {
            return self.prefill_candidates(generator.arch());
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
        // With two blocks on a multiprocessor, prefetching ties at the tuner's depths and loses beyond.
        let ahead = match generator.arch().has("bulk_copy") {
            true if size <= 128 => &[0, 1][..],
            true => &[1, 0],
            false => &[0],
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
        candidates
    }

    pub(super) fn render_narrow(
        &self,
        generator: &Generator,
        candidate: &Candidate,
    ) -> Result<Rendered> {
        match self.takes_prefill_kernel(generator) {
            true => self.render_prefill(generator, candidate),
            false => self.render_decode(generator, candidate),
        }
    }
}
