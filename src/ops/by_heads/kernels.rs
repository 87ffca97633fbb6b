//! The kernel of a product by heads. All its candidates sum in one order.

use std::sync::Arc;
use std::{fmt, slice};

use fastrand::Rng;
use serde::Serialize;
use serde_json::json;

use super::ByHeads;
use crate::checkpoint::Tensor;
use crate::codegen::{
    Candidate, Dialect, Extent, Generator, Head, Pass, Rendered, STEP_VALUES, TILE_ROWS, Type,
    context_of, grid_words,
};
use crate::error::{Error, Result};
use crate::ir::{Bounded, Matrix, Phase};
use crate::kernels::Compiled;
use crate::ops::Example;
use crate::spec::Format;
use crate::tune::{
    Fixture, Key, Problem, SearchSpace, Testbed, random_blocks, weights_and_sizes, write_name,
};

/// A warp holds a whole head of the input.
const LONGEST_ROW: usize = 1024;

/// Weights and inputs are rounded to `f16`. This is relative to the root of the terms' squares.
const TOLERANCE: f64 = 4e-3;

#[derive(Serialize)]
pub struct ByHeadsShape {
    #[serde(serialize_with = "Format::serialize_name")]
    pub format: Arc<Format>,
    pub heads: usize,
    pub n: usize,
    pub k: usize,
    /// Of a decode step. Without them, the rows are a chunk of a prompt.
    pub sequences: Option<usize>,
}

impl ByHeadsShape {
    /// `sizeof(Shared)`.
    fn shared_bytes(&self, octets: usize) -> usize {
        8 * octets * (2 * self.k.next_multiple_of(STEP_VALUES) + 4)
            + (4 * grid_words(slice::from_ref(&self.format))).next_multiple_of(16)
    }
}

impl fmt::Display for ByHeadsShape {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write_name(formatter, "by_heads", self)
    }
}

impl Problem for ByHeadsShape {
    fn key(&self) -> Key {
        Key::of(self)
    }

    fn tokens(&self) -> usize {
        self.sequences.unwrap_or(1)
    }

    fn candidates(&self, space: &SearchSpace) -> Result<Vec<Candidate>> {
        if self.k > LONGEST_ROW {
            return Err(Error::Model(format!(
                "{self} cannot run on the GPU, which takes heads of up to {LONGEST_ROW} values; \
                 use --device cpu"
            )));
        }
        // Warps, the tiles of each, and octets of tokens.
        let sizes: &[[usize; 3]] = match (space.generator.dialect(), self.sequences) {
            (Dialect::Wgsl, _) => &[[2, 1, 1]],
            (Dialect::Cuda, Some(..=8)) => &[[4, 1, 1], [2, 1, 1], [8, 1, 1]],
            (Dialect::Cuda, Some(_)) => &[[8, 1, 2], [8, 1, 4], [4, 1, 1]],
            (Dialect::Cuda, None) => &[[8, 2, 4], [8, 2, 8], [8, 2, 2]],
        };
        let room = space.generator.arch().shared_bytes_per_block;
        let fitting = sizes
            .iter()
            .filter(|it| it[2] == 1 || self.shared_bytes(it[2]) <= room);
        let candidate = |&[warps, tiles, octets]: &[usize; 3]| {
            let axes = [("warps", warps), ("tiles", tiles), ("octets", octets)];
            Candidate::listed("by_heads", &[], &axes)
        };
        Ok(fitting.map(candidate).collect())
    }

    fn render(&self, generator: &Generator, candidate: &Candidate) -> Result<Rendered> {
        let [warps, tiles, octets] = ["warps", "tiles", "octets"].map(|it| candidate.value(it));
        let (mut context, table) = generator.decoders(slice::from_ref(&self.format))?;
        let dialect = generator.dialect();
        // In WGSL, a quad takes two rows of one token.
        let (rows, tokens) = dialect.pick(
            (warps * tiles * TILE_ROWS, 8 * octets),
            (warps * TILE_ROWS, 1),
        );
        context.extend(context_of(&json!({
            "matrices": [{ "name": "weights", "format": 0 }],
            "heads": self.heads, "n": self.n, "k": self.k, "tiles": tiles, "octets": octets, "rows": rows,
        }))?);
        let signature = (generator.signature().read("weights", Type::TILES))
            .read("scale", Type::F32)
            .read("input", Type::F32_QUADS)
            .count()
            .write("out", Type::F32);
        let mut head =
            Head::new("by_heads", 32 * warps, signature).shared(self.shared_bytes(octets));
        head.table = table;
        let blocks = Extent::chunked(self.heads * self.n.div_ceil(rows), tokens);
        let pass = Pass::new(
            generator.kernel("by_heads/by_heads", head, context)?,
            blocks,
        );
        Ok(Rendered::new(candidate, vec![pass]))
    }

    fn fixture<'a>(
        &self,
        testbed: Testbed<'a>,
        kernels: &[&Compiled],
        cold_bytes: usize,
    ) -> Result<Box<dyn Fixture + 'a>> {
        let (rng, n, k) = (&mut Rng::with_seed(0), self.n, self.k);
        let (mut matrices, mut lengths) = (Vec::new(), Vec::new());
        for head in 0..self.heads {
            let (blocks, scale) = (random_blocks(&self.format, n * k, rng), 0.5 + rng.f32());
            let (_, sizes) = weights_and_sizes(&self.format, &blocks, n * k);
            let length = |row: &[f32]| {
                row.iter()
                    .map(|&it| f64::from(scale * it).powi(2))
                    .sum::<f64>()
                    .sqrt()
            };
            lengths.extend(sizes.chunks(k).map(length));
            let tensor =
                Tensor::from_bytes(head.to_string(), self.format.clone(), vec![k, n], blocks);
            matrices.push(Matrix { tensor, scale });
        }
        let bounds = move |_: &[&[f32]], expected: &[f32]| {
            let bound = |(&value, length): (&f32, &f64)| Bounded {
                value: value.into(),
                error: TOLERANCE * length,
            };
            expected
                .iter()
                .zip(lengths.iter().cycle())
                .map(bound)
                .collect()
        };
        let (op, phase) = (
            ByHeads {
                matrices: matrices.into(),
            },
            self.sequences.map_or(Phase::Prefill, |_| Phase::Decode),
        );
        (Example::bounded(op, bounds).called(phase, self.tokens(), 3))
            .fixture(testbed, kernels, cold_bytes)
    }
}
