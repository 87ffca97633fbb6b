//! The kernel for prompts on cards with `wgmma`.

use serde_json::json;

use super::AttentionShape;
use crate::codegen::{Candidate, Extent, Generator, Head, Pass, Rendered, context_of};
use crate::error::Result;
use crate::ir::KvType;
use crate::tune::{Problem, SearchSpace};

pub const NAME: &str = "attend_warpgroups";

/// The values of a head that make one row of `wgmma`'s swizzle.
const PANEL: usize = 64;

/// The most values of a head that one warpgroup sums.
const WIDEST_BAND: usize = 256;

const SIGNAL_BYTES: usize = 256;

/// Whether the warpgroups take turns at the tensor cores, and whether a warp skips a decay of 1.
const OPTIONS: [[usize; 2]; 3] = [[0, 1], [1, 1], [0, 0]];

#[derive(Clone, Copy)]
struct Tiling {
    /// The warpgroups that multiply.
    groups: usize,
    keys: usize,
}

impl Tiling {
    /// For each thread that copies and each that multiplies: all that a multiprocessor has.
    fn registers(self) -> (usize, usize) {
        match self.groups {
            2 => (40, 232),
            _ => (32, 160),
        }
    }
}

impl AttentionShape {
    /// The parts of a wide value, for each of which a warpgroup makes the scores anew.
    fn warpgroup_bands(&self) -> usize {
        self.value_size().div_ceil(WIDEST_BAND)
    }

    /// `sizeof(Shared)`.
    fn warpgroup_shared_bytes(&self, tiling: Tiling, stages: usize) -> usize {
        let rows = 64 * tiling.groups / self.warpgroup_bands();
        (rows + self.sides() * stages * tiling.keys) * 2 * self.head_size + SIGNAL_BYTES
    }

    pub(super) fn warpgroup_candidates(&self, space: &SearchSpace) -> Vec<Candidate> {
        let (arch, bands) = (space.generator.arch(), self.warpgroup_bands());
        // Its copies go straight to shared memory, and so convert nothing.
        let serves = arch.has("wgmma")
            && self.sequences.is_none()
            && self.sparse.is_none()
            && self.kv == KvType::F16
            && self.head_size.is_multiple_of(PANEL)
            && self.value_size().is_multiple_of(PANEL * bands);
        let stages = |tiling: Tiling| {
            // Two turns are in use at once, and a latent head's have one ring between them.
            let mut counts = (2 + usize::from(self.latent)..=4).rev();
            let room = arch.shared_bytes_per_block;
            let held = (self.value_size() / bands + tiling.keys) / 2 + tiling.keys / 4;
            let fits = tiling.groups.is_multiple_of(bands) && held + 32 <= tiling.registers().1;
            counts.find(|&it| fits && self.warpgroup_shared_bytes(tiling, it) <= room)
        };
        let tilings = [(2, 128), (3, 128), (3, 64), (2, 80), (2, 64), (2, 32)];
        let tilings = tilings.map(|(groups, keys)| Tiling { groups, keys });
        let fitting = (tilings.into_iter().filter(|_| serves))
            .filter_map(|it| Some((it, stages(it)?)))
            .take(2);
        let candidates = |(Tiling { groups, keys }, stages)| {
            OPTIONS.map(|[alternates, skips]| {
                let free = [
                    ("groups", groups),
                    ("stages", stages),
                    ("alternates", alternates),
                    ("skips", skips),
                    ("blocks", space.sms),
                ];
                Candidate::listed(NAME, &[("keys", keys)], &free)
            })
        };
        fitting.flat_map(candidates).collect()
    }

    pub(super) fn render_warpgroups(
        &self,
        generator: &Generator,
        candidate: &Candidate,
    ) -> Result<Rendered> {
        let [groups, keys, stages, blocks] =
            ["groups", "keys", "stages", "blocks"].map(|it| candidate.value(it));
        let tiling = Tiling { groups, keys };
        let (copying_registers, registers) = tiling.registers();
        let mut context = self.context()?;
        context.extend(context_of(&json!({
            "keys": keys,
            "stages": stages,
            "blocks": blocks,
            "bands": self.warpgroup_bands(),
            "alternates": candidate.value("alternates") != 0,
            "skips": candidate.value("skips") != 0,
            "copying_registers": copying_registers,
            "registers": registers,
        }))?);
        let head = Head::new(NAME, 128 * (groups + 1), self.prompt_signature(generator))
            .shared(self.warpgroup_shared_bytes(tiling, stages));
        let source = generator.kernel("attention/warpgroups", head, context)?;
        let attend = Pass::new(
            source,
            Extent {
                base: blocks,
                ..Extent::NONE
            },
        );
        Ok(Rendered {
            scratch: self.prefill_scratch(),
            packs: true,
            ..Rendered::new(candidate, vec![self.append(generator, true)?, attend])
        })
    }
}
