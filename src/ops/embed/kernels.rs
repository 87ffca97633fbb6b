//! The embedding's kernel. A thread decodes one group of one token's row.

use std::sync::Arc;
use std::{fmt, slice};

use fastrand::Rng;
use serde::Serialize;
use serde_json::json;

use super::{Embed, Index};
use crate::checkpoint::Tensor;
use crate::codegen::{Candidate, Extent, Generator, Head, Pass, Rendered, Type, common};
use crate::error::Result;
use crate::ir::{Bounded, Matrix, Phase};
use crate::kernels::Compiled;
use crate::ops::Example;
use crate::spec::Format;
use crate::tune::{
    Fixture, Key, Problem, SearchSpace, Testbed, random_blocks, weights_and_sizes, write_name,
};

const THREADS: usize = 64;

/// Room for a card's fused multiply-adds, relative to a weight's terms.
const TOLERANCE: f64 = 1e-5;

#[derive(Serialize)]
pub struct EmbedShape {
    #[serde(serialize_with = "Format::serialize_name")]
    pub format: Arc<Format>,
    pub k: usize,
    #[serde(skip_serializing_if = "is_token")]
    pub by: Index,
}

fn is_token(index: &Index) -> bool {
    *index == Index::Token
}

impl EmbedShape {
    pub fn by_token(format: Arc<Format>, k: usize) -> Self {
        let by = Index::Token;
        Self { format, k, by }
    }

    /// There is no other.
    pub fn candidate() -> Candidate {
        Candidate::listed("embed", &[], &[])
    }
}

impl fmt::Display for EmbedShape {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write_name(formatter, "embed", self)
    }
}

impl Problem for EmbedShape {
    fn key(&self) -> Key {
        Key::of(self)
    }

    fn tokens(&self) -> usize {
        1
    }

    fn candidates(&self, _: &SearchSpace) -> Result<Vec<Candidate>> {
        Ok(vec![Self::candidate()])
    }

    fn render(&self, generator: &Generator, candidate: &Candidate) -> Result<Rendered> {
        let (mut context, table) = generator.decoders(slice::from_ref(&self.format))?;
        context.insert("matrices", &json!([{ "name": "weights", "format": 0 }]));
        context.insert("by", &self.by);
        let signature = (generator
            .signature()
            .read("weights", Type::TILES)
            .float("scale"))
        .integer("k", Type::SIGNED)
        .read(common::ROWS, Type::ROW)
        .integer(common::TOKENS, Type::SIGNED)
        .write("out", Type::F32_QUADS);
        let mut head = Head::new(
            format!("embed_{}", self.format.name.to_lowercase()),
            THREADS,
            signature,
        );
        head.table = table;
        let blocks = Extent {
            entries: self.k / 32,
            ..Extent::chunked(1, THREADS)
        };
        let mut pass = Pass::new(generator.kernel("embed/embed", head, context)?, blocks);
        pass.integers.push(("k", self.k));
        Ok(Rendered::new(candidate, vec![pass]))
    }

    fn fixture<'a>(
        &self,
        testbed: Testbed<'a>,
        kernels: &[&Compiled],
        cold_bytes: usize,
    ) -> Result<Box<dyn Fixture + 'a>> {
        const SCALE: f32 = 2.0;
        let (format, k, by) = (self.format.clone(), self.k, self.by);
        // The timed calls reach that position.
        let n = match by {
            Index::Position => (4 * testbed.device.info().sms + 1).max(2 * Example::VOCABULARY),
            Index::Token | Index::Text => Example::VOCABULARY,
        };
        let blocks = random_blocks(&format, n * k, &mut Rng::with_seed(0));
        let (mut weights, mut sizes) = weights_and_sizes(&format, &blocks, n * k);
        if let Some(rotation) = format.rotation {
            rotation.apply(&mut weights);
            for run in sizes.chunks_mut(rotation.size) {
                run.fill(rotation.gain * run.iter().sum::<f32>());
            }
        }
        let table = Matrix {
            tensor: Tensor::from_bytes("table", format, vec![k, n], blocks),
            scale: SCALE,
        };
        let bounds = move |_: &[&[f32]], expected: &[f32]| {
            let is_it =
                |row: &[f32], own: &[f32]| row.iter().zip(own).all(|(a, b)| *a == SCALE * b);
            let sizes = expected.chunks(k).flat_map(|row| {
                let token = weights.chunks(k).position(|own| is_it(row, own));
                &sizes[token.expect("the CPU gives rows of the table") * k..][..k]
            });
            let bound = |(&value, &size): (&f32, &f32)| Bounded {
                value: value.into(),
                error: TOLERANCE * f64::from(SCALE * size),
            };
            expected.iter().zip(sizes).map(bound).collect()
        };
        (Example::bounded(Embed { table, by }, bounds).called(
            Phase::Decode,
            1,
            Example::VOCABULARY,
        ))
        .fixture(testbed, kernels, cold_bytes)
    }
}
