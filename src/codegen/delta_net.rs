//! Renders Gated DeltaNet.

use serde::Serialize;

use super::{Extent, Generator, Head, Pass, context_of};
use crate::error::{Error, Result};

/// The most rows of a sequence that can be taken back after a step.
pub const MOST_DRAFTS: usize = 3;

/// Rows that the chunked form takes at once. It divides a page.
const CHUNK: usize = 32;

/// `sizeof(Solution)` and `sizeof(Values)`.
const SOLUTION_BYTES: usize = 2 * CHUNK * (2 * CHUNK + 16) + 8 * CHUNK;
const COLUMN_BYTES: usize = 2 * CHUNK;

const GATE_WARPS: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct DeltaNetShape {
    pub key_heads: usize,
    pub value_heads: usize,
    pub head_size: usize,
    /// Value heads that share a key head are neighbours.
    pub grouped: bool,
    pub taps: usize,
}

impl DeltaNetShape {
    /// `sizeof(State)`: one value head of one sequence.
    pub fn head_bytes(&self) -> usize {
        4 * self.head_size * (self.head_size + 4 * (self.taps - 1))
    }

    /// `sizeof(Stash)`: what the drafts of one sequence do to one value head.
    pub fn stash_bytes(&self) -> usize {
        MOST_DRAFTS * 36 * self.head_size
    }

    /// `sizeof(Directions)`.
    fn direction_bytes(&self) -> usize {
        2 * CHUNK * (2 * self.head_size + 16)
    }

    /// What the kernels of the chunked form hand to each other.
    pub fn prefill_scratch(&self) -> Extent {
        let value_head = SOLUTION_BYTES + self.head_size * COLUMN_BYTES;
        let chunk = self.key_heads * self.direction_bytes() + self.value_heads * value_head;
        Extent::chunked(chunk, CHUNK)
    }

    fn check(&self) -> Result<()> {
        let Self {
            head_size, taps, ..
        } = *self;
        if head_size.is_multiple_of(16) && head_size <= 128 && (2..=8).contains(&taps) {
            return Ok(());
        }
        Err(Error::Model(format!(
            "DeltaNet heads of {head_size} values with {taps} taps cannot run on the GPU, which \
             takes multiples of 16 up to 128, and 2 to 8 taps; use --device cpu"
        )))
    }
}

impl Generator {
    /// A block for each value head of each row that may be its sequence's first.
    pub fn delta_net(&self, shape: &DeltaNetShape) -> Result<Vec<Pass>> {
        shape.check()?;
        let head = Head {
            name: "delta_net".into(),
            threads: 2 * shape.head_size,
            shared_bytes: 16 * shape.head_size + 32,
        };
        let mut context = context_of(shape)?;
        context.insert("state_bytes", &shape.head_bytes());
        context.insert("stash_bytes", &shape.stash_bytes());
        context.insert("most_drafts", &MOST_DRAFTS);
        let template = match self.is_wgsl() {
            true => "delta_net.wgsl.tera",
            false => "delta_net/step.cu.tera",
        };
        Ok(vec![Pass {
            source: self.kernel(template, head, context)?,
            blocks: Extent::chunked(shape.value_heads, 1),
        }])
    }

    /// The passes of the chunked form, for rows of one sequence.
    pub fn delta_net_prefill(&self, shape: &DeltaNetShape) -> Result<Vec<Pass>> {
        if self.is_wgsl() {
            return self.delta_net(shape);
        }
        shape.check()?;
        let (size, directions) = (shape.head_size, shape.direction_bytes());
        let warps = 1 << (size / 16).trailing_zeros().min(1);
        let stage = directions + SOLUTION_BYTES + 16 * warps * COLUMN_BYTES;
        let stages = (self.arch.shared_bytes_per_block / stage).min(4);
        let mut context = context_of(shape)?;
        context.insert("state_bytes", &shape.head_bytes());
        context.insert("chunk_bytes", &shape.prefill_scratch().per_chunk);
        context.insert("stages", &stages);
        let pass = |name: &str, threads, shared_bytes, blocks| {
            let template = format!("delta_net/{name}.cu.tera");
            let head = Head {
                name: format!("delta_net_{name}"),
                threads,
                shared_bytes,
            };
            let source = self.kernel(&template, head, context.clone())?;
            Ok(Pass { source, blocks })
        };
        let solving = directions + 8 * CHUNK * size.max(CHUNK + 4);
        let scans = Extent::fixed(shape.value_heads * size / (16 * warps));
        let gates = Extent {
            entries: shape.value_heads,
            ..Extent::chunked(1, GATE_WARPS)
        };
        [
            pass(
                "solve",
                2 * size,
                solving,
                Extent::chunked(shape.key_heads, CHUNK),
            ),
            pass("scan", 32 * warps, stages * stage, scans),
            pass("gate", 32 * GATE_WARPS, 0, gates),
        ]
        .into_iter()
        .collect()
    }
}
