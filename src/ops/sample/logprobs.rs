//! Computes [`RowLogprobs`] where the logits are, so that only a few numbers reach the host.

use std::fmt;

use fastrand::Rng;
use serde::Serialize;
use serde_json::json;

use super::{OWN_TOKENS, blocks_of, only_candidate};
use crate::codegen::{
    Candidate, Extent, Generator, Head, Pass, Rendered, Type, common, context_of,
};
use crate::device::{Address, Buffer, Device, Launch};
use crate::error::Result;
use crate::kernels::{Arguments, Compiled, from_device, to_device};
use crate::sampling::{LogprobsQuery, MOST_ALTERNATIVES, RowLogprobs};
use crate::tune::{Fixture, Key, Problem, SearchSpace, Testbed, Verdict, write_name};

/// Two numbers, then a pair for each of the likeliest tokens: a block's summary, or a query's answer.
const RECORD_WORDS: usize = 2 + 2 * MOST_ALTERNATIVES;

#[derive(Serialize)]
pub struct Logprobs {
    pub vocabulary: usize,
}

#[derive(Clone, Copy)]
pub struct LogprobsCall {
    /// Row 0.
    pub logits: Address,
    /// Two words for each query.
    pub queries: Address,
    pub scratch: Address,
    /// [`Self::ANSWER_BYTES`] for each query.
    pub answers: Address,
}

impl LogprobsCall {
    pub const ANSWER_BYTES: usize = 4 * RECORD_WORDS;

    /// Waits for the device. There is at least one query.
    pub fn run(
        self,
        device: &dyn Device,
        kernel: &Compiled,
        vocabulary: usize,
        queries: &[LogprobsQuery],
    ) -> Result<Vec<RowLogprobs>> {
        device.launch(&self.prepare(device, kernel, queries)?)?;
        let words: Vec<u32> = from_device(device, self.answers, RECORD_WORDS * queries.len())?;
        let logprobs = |(answer, query): (&[u32], &LogprobsQuery)| {
            let pairs = answer[2..]
                .chunks(2)
                .take(query.alternatives.min(vocabulary));
            RowLogprobs {
                chosen: (query.chosen, f32::from_bits(answer[0])),
                rank: answer[1] as usize,
                likeliest: pairs.map(|it| (it[0], f32::from_bits(it[1]))).collect(),
            }
        };
        Ok(words
            .chunks(RECORD_WORDS)
            .zip(queries)
            .map(logprobs)
            .collect())
    }

    /// Writes the queries, and gives the launches that answer them.
    fn prepare(
        self,
        device: &dyn Device,
        kernel: &Compiled,
        queries: &[LogprobsQuery],
    ) -> Result<Vec<Launch>> {
        let pairs = Vec::from_iter(queries.iter().map(|it| [it.row as u32, it.chosen]));
        device.write(self.queries, bytemuck::cast_slice(&pairs))?;
        // The likeliest token is always found, since sums are relative to its logit.
        let wanted = queries.iter().map(|it| it.alternatives).fold(1, usize::max);
        assert!(wanted <= MOST_ALTERNATIVES);
        let mut arguments = Arguments::default();
        (arguments.address("logits", self.logits))
            .address("queries", self.queries)
            .address(common::SCRATCH, self.scratch)
            .address("answers", self.answers)
            .integer("wanted", wanted);
        kernel.launches(queries.len(), &[&arguments])
    }
}

impl Logprobs {
    pub fn scratch(&self) -> Extent {
        Extent::chunked(4 * RECORD_WORDS * blocks_of(self.vocabulary), 1)
    }

    /// Logits come in steps, so that many tie. In one row the likeliest all lie at its end.
    pub fn case<'a>(&self, device: &'a dyn Device, rng: &mut Rng) -> Result<Box<dyn Fixture + 'a>> {
        const ROWS: usize = 3;
        let (vocabulary, offset) = (self.vocabulary, rng.i32(-150..150) as f32);
        let logit = |_| offset + (rng.f32().powi(8) * 640.0).round() / 32.0;
        let mut logits = Vec::from_iter((0..ROWS * vocabulary).map(logit));
        let last = logits
            .iter_mut()
            .rev()
            .take(MOST_ALTERNATIVES.min(vocabulary));
        last.for_each(|it| *it += 21.0);
        let counts = [MOST_ALTERNATIVES, 0, rng.usize(1..MOST_ALTERNATIVES)];
        let query = |(row, alternatives)| LogprobsQuery {
            row,
            chosen: rng.u32(..vocabulary as u32),
            alternatives,
        };
        let queries = Vec::from_iter((0..ROWS).rev().zip(counts).map(query));
        let logprobs = |it: &LogprobsQuery| {
            let row = &logits[it.row * vocabulary..][..vocabulary];
            RowLogprobs::of(row, it.chosen, it.alternatives)
        };
        let sizes = [8 * ROWS, self.scratch().of(ROWS), 4 * RECORD_WORDS * ROWS];
        let [written, scratch, answers] = sizes.map(|bytes| device.allocate(bytes));
        Ok(Box::new(LogprobsFixture {
            device,
            buffers: [to_device(device, &logits)?, written?, scratch?, answers?],
            vocabulary,
            expected: queries.iter().map(logprobs).collect(),
            queries,
        }))
    }
}

impl fmt::Display for Logprobs {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write_name(formatter, "logprobs", self)
    }
}

impl Problem for Logprobs {
    fn key(&self) -> Key {
        Key::of(self)
    }

    fn tokens(&self) -> usize {
        1
    }

    /// One order of summation, so that no logprob depends on tuning.
    fn candidates(&self, _: &SearchSpace) -> Result<Vec<Candidate>> {
        Ok(only_candidate("logprobs"))
    }

    fn render(&self, generator: &Generator, candidate: &Candidate) -> Result<Rendered> {
        let signature = (generator.signature().read("logits", Type::F32))
            .integer("vocabulary", Type::UNSIGNED)
            .integer("blocks", Type::UNSIGNED)
            .integer("merges", Type::UNSIGNED)
            .integer("wanted", Type::UNSIGNED)
            .read("queries", Type::U32)
            .write(common::SCRATCH, Type::U32)
            .write("answers", Type::U32);
        let sizes = json!({ "own": OWN_TOKENS, "record_words": RECORD_WORDS });
        let head = Head::new("logprobs", candidate.value("threads"), signature).shared(2 << 10);
        let source = generator.kernel("sample/logprobs", head, context_of(&sizes)?)?;
        let blocks = blocks_of(self.vocabulary);
        let pass = |(merges, grid)| Pass {
            source: source.clone(),
            only_apart: false,
            blocks: Extent::chunked(grid, 1),
            integers: vec![
                ("vocabulary", self.vocabulary),
                ("blocks", blocks),
                ("merges", merges),
            ],
        };
        Ok(Rendered {
            main: 0,
            scratch: self.scratch(),
            ..Rendered::new(candidate, [(0, blocks), (1, 1)].map(pass).into())
        })
    }

    fn fixture<'a>(
        &self,
        testbed: Testbed<'a>,
        _: &[&Compiled],
        _: usize,
    ) -> Result<Box<dyn Fixture + 'a>> {
        self.case(testbed.device, &mut Rng::with_seed(0))
    }
}

struct LogprobsFixture<'a> {
    device: &'a dyn Device,
    /// In the order of a call's fields.
    buffers: [Buffer; 4],
    vocabulary: usize,
    queries: Vec<LogprobsQuery>,
    expected: Vec<RowLogprobs>,
}

impl LogprobsFixture<'_> {
    fn call(&self) -> LogprobsCall {
        let [logits, queries, scratch, answers] = self.buffers.each_ref().map(|it| it.address);
        LogprobsCall {
            logits,
            queries,
            scratch,
            answers,
        }
    }
}

impl Fixture for LogprobsFixture<'_> {
    fn check(&self, kernel: &Compiled, _: &Candidate) -> Result<Verdict> {
        for buffer in &self.buffers[1..] {
            self.device.fill(buffer.address, 0x7F, buffer.bytes)?;
        }
        let all = (self.call()).run(self.device, kernel, self.vocabulary, &self.queries)?;
        let mut bits = Vec::new();
        for (found, expected) in all.iter().zip(&self.expected) {
            if !found.agrees_with(expected) {
                return Ok(Err(format!("it gives {found:?}, not {expected:?}")));
            }
            bits.push(found.chosen.1.to_bits());
        }
        Ok(Ok(bits))
    }

    fn chain(&self, kernel: &Compiled) -> Result<(Vec<Launch>, usize)> {
        Ok((self.call().prepare(self.device, kernel, &self.queries)?, 1))
    }
}
