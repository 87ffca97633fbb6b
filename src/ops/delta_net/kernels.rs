//! DeltaNet's kernels: a step for rows of any sequences, and the chunked form for a prompt.

use std::fmt;

use fastrand::Rng;
use serde::Serialize;
use tera::Context;

use super::{DeltaNet, DeltaNetShape};
use crate::codegen::{
    Access, Candidate, Extent, Generator, Head, Pass, Rendered, Type, common, context_of,
};
use crate::error::{Error, Result};
use crate::ir::{MOST_DRAFTS, Phase};
use crate::kernels::Compiled;
use crate::ops::{Example, random_norm};
use crate::spec::Arch;
use crate::tune::{Fixture, Key, Problem, SearchSpace, Testbed, random_values, write_name};

/// Rows that the chunked form takes at once. It divides a page.
const CHUNK: usize = 32;

/// `sizeof(Values)`.
const COLUMN_BYTES: usize = 2 * CHUNK;

/// Blocks of the solve on a multiprocessor. With more, its registers spill.
const MOST_RESIDENT: usize = 3;

const GATE_WARPS: usize = 8;

/// Results reach 4. A step works in `f32`, and a chunk goes through four products of `f16`.
const STEP_TOLERANCE: f64 = 1e-3;
const CHUNK_TOLERANCE: f64 = 4.0 * 4.0 / 2048.0;

const STATES: Type = Type::new("State", "vec2<f32>");
const CHUNKS: Type = Type::cuda("Chunk");

#[derive(Serialize)]
pub struct DeltaNetProblem {
    #[serde(flatten)]
    pub shape: DeltaNetShape,
    /// Of a decode step. Without them, the rows are a chunk of a prompt, with no drafts stashed.
    pub sequences: Option<usize>,
}

impl DeltaNetProblem {
    fn is_chunked(&self, generator: &Generator) -> bool {
        self.sequences.is_none() && generator.dialect().has_prefill()
    }

    /// `sizeof(Directions)`.
    fn direction_bytes(&self) -> usize {
        2 * CHUNK * (2 * self.shape.head_size + 16)
    }

    /// `sizeof(Solution)`.
    fn solution_bytes(&self) -> usize {
        2 * CHUNK * (2 * CHUNK + 16) + 8 * CHUNK + 4 * self.shape.head_size
    }

    fn solve_shared_bytes(&self) -> usize {
        self.direction_bytes() + 8 * CHUNK * self.shape.head_size.max(CHUNK + 4)
    }

    /// The chunks that the scan holds with their signals, and what its warps hand to their helpers.
    fn scan_shared_bytes(&self, warps: usize, helpers: usize, stages: usize) -> usize {
        let stage = self.direction_bytes() + self.solution_bytes() + 16 * warps * COLUMN_BYTES;
        stages * (stage + 16) + helpers * 2 * 32 * warps * (self.shape.head_size + 40)
    }

    /// A warp of the scan takes 16 columns of a head's state, with or without a helper. `stages`
    /// chunks are in its shared memory, and come by `bulk` copies or by each thread's own.
    fn chunked_candidates(&self, arch: &Arch) -> Vec<Candidate> {
        let candidate = |[warps, helpers, bulk]: [usize; 3]| {
            let room = arch.shared_bytes_per_block;
            let fits = |&stages: &usize| self.scan_shared_bytes(warps, helpers, stages) <= room;
            // A helper is one chunk behind.
            let stages = (2 + helpers..=4 + helpers).rev().find(fits)?;
            let axes = [
                ("warps", warps),
                ("stages", stages),
                ("helpers", helpers),
                ("bulk", bulk),
            ];
            // Bulk copies need the signals that come with wgmma.
            (self.shape.head_size.is_multiple_of(16 * warps) && (bulk == 0 || arch.has("wgmma")))
                .then(|| Candidate::listed("chunks", &[], &axes))
        };
        let tilings = [
            [2, 1, 1],
            [2, 1, 0],
            [4, 0, 1],
            [2, 0, 0],
            [4, 0, 0],
            [1, 0, 0],
        ];
        tilings.into_iter().filter_map(candidate).take(4).collect()
    }

    fn context(&self) -> Result<Context> {
        let mut context = context_of(self)?;
        context.insert("state_bytes", &self.shape.head_bytes());
        context.insert("stash_bytes", &self.shape.stash_bytes());
        context.insert("most_pending", &super::MOST_PENDING);
        context.insert("most_drafts", &MOST_DRAFTS);
        context.insert("chunk_bytes", &self.prefill_scratch().per_chunk);
        Ok(context)
    }

    /// What turns the inputs into updates of the state.
    fn updates(generator: &Generator) -> crate::codegen::Signature {
        let floats = [
            "u",
            "beta",
            "alpha",
            "convolution",
            "decay_rates",
            "alpha_bias",
        ];
        let signature = generator.signature().read(common::ROWS, Type::ROW).count();
        floats
            .into_iter()
            .fold(signature, |it, name| it.read(name, Type::F32))
    }

    /// A block for each value head of each row that may be its sequence's first.
    fn step(&self, generator: &Generator) -> Result<Pass> {
        let DeltaNetShape {
            value_heads,
            head_size,
            ..
        } = self.shape;
        let signature = (Self::updates(generator).read("z", Type::F32).norm(""))
            .with(Access::Write, common::STATE, "states", STATES)
            .with(
                Access::Write,
                common::STASH,
                "stashes",
                Type::new("Stash", "vec2<f32>"),
            )
            .write("out", Type::F32);
        let vectors = 4 + MOST_DRAFTS + 4 * self.shape.taps;
        let shared = self.shape.pending_bytes() + 4 * vectors * head_size + 32;
        let head = Head::new("delta_net", 2 * head_size, signature).shared(shared);
        let source = generator.kernel("delta_net/step", head, self.context()?)?;
        Ok(Pass::new(source, Extent::chunked(value_heads, 1)))
    }

    fn chunked(&self, generator: &Generator, candidate: &Candidate) -> Result<Vec<Pass>> {
        let (shape, size) = (self.shape, self.shape.head_size);
        let [warps, helpers, stages] = ["warps", "helpers", "stages"].map(|it| candidate.value(it));
        let resident = (generator.arch().blocks_held(self.solve_shared_bytes())).min(MOST_RESIDENT);
        let mut context = self.context()?;
        context.extend(context_of(&candidate.configuration.values)?);
        context.insert("resident", &resident);
        let pass = |name: &str, (threads, shared_bytes), signature, blocks| {
            let head =
                Head::new(format!("delta_net_{name}"), threads, signature).shared(shared_bytes);
            let source = generator.kernel(&format!("delta_net/{name}"), head, context.clone())?;
            Ok::<_, Error>(Pass::new(source, blocks))
        };
        let mut solve = pass(
            "solve",
            (2 * size, self.solve_shared_bytes()),
            (Self::updates(generator).float("epsilon"))
                .with(Access::Read, common::STATE, "states", STATES)
                .with(Access::Write, common::SCRATCH, "chunks", CHUNKS),
            Extent::chunked(shape.key_heads, CHUNK),
        )?;
        solve.source.resident = resident;
        let scan = pass(
            "scan",
            (
                32 * warps * (1 + helpers),
                self.scan_shared_bytes(warps, helpers, stages),
            ),
            (generator
                .signature()
                .read("u", Type::F32)
                .read(common::ROWS, Type::ROW)
                .count())
            .with(Access::Read, common::SCRATCH, "chunks", CHUNKS)
            .with(Access::Write, common::STATE, "states", STATES)
            .write("out", Type::F32),
            Extent::fixed(shape.value_heads * size / (16 * warps)),
        )?;
        let quads = Type::cuda("float4");
        let gate = pass(
            "gate",
            (32 * GATE_WARPS, 0),
            (generator
                .signature()
                .read("z", quads)
                .count()
                .read("gain", quads)
                .float("epsilon"))
            .write("out", quads),
            Extent {
                entries: shape.value_heads,
                ..Extent::chunked(1, GATE_WARPS)
            },
        )?;
        Ok(vec![solve, scan, gate])
    }

    /// With random constants.
    pub fn example(&self, generator: &Generator) -> Example {
        let (shape, rng) = (self.shape, &mut Rng::with_seed(0));
        let op = DeltaNet {
            shape,
            convolution: random_values(shape.channels() * shape.taps, -1.0..1.0, rng).into(),
            decay_rates: random_values(shape.value_heads, -2.0..0.0, rng).into(),
            alpha_bias: random_values(shape.value_heads, -5.0..0.0, rng).into(),
            norm: random_norm(shape.head_size, 1e-3, rng),
        };
        let tolerance = if self.is_chunked(generator) {
            CHUNK_TOLERANCE
        } else {
            STEP_TOLERANCE
        };
        let phase = self.sequences.map_or(Phase::Prefill, |_| Phase::Decode);
        Example::new(op, tolerance).called(phase, self.tokens(), 2)
    }
}

impl fmt::Display for DeltaNetProblem {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write_name(formatter, "delta_net", self)
    }
}

impl Problem for DeltaNetProblem {
    fn key(&self) -> Key {
        Key::of(self)
    }

    fn tokens(&self) -> usize {
        self.sequences.unwrap_or(1)
    }

    fn candidates(&self, space: &SearchSpace) -> Result<Vec<Candidate>> {
        let DeltaNetShape {
            head_size, taps, ..
        } = self.shape;
        if !head_size.is_multiple_of(16) || head_size > 128 || !(2..=8).contains(&taps) {
            return Err(Error::Model(format!(
                "DeltaNet heads of {head_size} values with {taps} taps cannot run on the GPU, which \
                 takes multiples of 16 up to 128, and 2 to 8 taps; use --device cpu"
            )));
        }
        if !self.is_chunked(space.generator) {
            return Ok(vec![Candidate::listed("step", &[], &[])]);
        }
        Ok(self.chunked_candidates(space.generator.arch()))
    }

    fn render(&self, generator: &Generator, candidate: &Candidate) -> Result<Rendered> {
        if !self.is_chunked(generator) {
            return Ok(Rendered::new(candidate, vec![self.step(generator)?]));
        }
        Ok(Rendered {
            main: 1,
            scratch: self.prefill_scratch(),
            packs: true,
            ..Rendered::new(candidate, self.chunked(generator, candidate)?)
        })
    }

    /// What the kernels of the chunked form hand to each other.
    fn prefill_scratch(&self) -> Extent {
        let value_head = self.solution_bytes() + self.shape.head_size * COLUMN_BYTES;
        let chunk =
            self.shape.key_heads * self.direction_bytes() + self.shape.value_heads * value_head;
        Extent::chunked(chunk, CHUNK)
    }

    fn fixture<'a>(
        &self,
        testbed: Testbed<'a>,
        kernels: &[&Compiled],
        cold_bytes: usize,
    ) -> Result<Box<dyn Fixture + 'a>> {
        (self.example(testbed.generator)).fixture(testbed, kernels, cold_bytes)
    }
}
