//! Draws a token from each row of logits. [`crate::sampling`] has the rules and the host's form.
//! It follows a graph's head, and is no part of the graph.

mod adjust;
mod logprobs;

use std::fmt;

use fastrand::Rng;
use serde::Serialize;
use serde_json::json;

use crate::codegen::{
    Access, Candidate, Dialect, Extent, Generator, Head, Pass, Rendered, Type, Workspace, common,
    context_of,
};
use crate::device::{Address, Buffer, Device, Launch};
use crate::error::Result;
use crate::ir::DeviceRow;
use crate::kernels::{Arguments, Compiled, from_device, to_device};
use crate::sampling::{Sampling, sample};
use crate::tune::{
    Fixture, Key, Problem, SearchSpace, Testbed, Verdict, random_values, write_name,
};

pub use adjust::{Adjust, AdjustCall, Changes};
pub use logprobs::{Logprobs, LogprobsCall};

/// The logits that a thread of [`Adjust`] or [`Logprobs`] takes.
const OWN_TOKENS: usize = 16;

/// Their blocks for one row.
fn blocks_of(vocabulary: usize) -> usize {
    vocabulary.div_ceil(Dialect::PORTABLE_THREADS * OWN_TOKENS)
}

/// They take too little of a step to be worth tuning.
fn only_candidate(name: &'static str) -> Vec<Candidate> {
    let axes = [("threads", Dialect::PORTABLE_THREADS)];
    vec![Candidate::listed(name, &[], &axes)]
}

const MOST_BLOCKS: usize = 128;

/// Of the sampler's kernel, on one multiprocessor.
const RESIDENT_THREADS: usize = 1024;

/// Launches of the kernel in one call.
const PHASES: usize = 6;

/// `sizeof(Progress)`: what a row's phases hand on.
const PROGRESS_BYTES: usize = 8 * 2048 + 8 * MOST_BLOCKS + 24;

#[derive(Serialize)]
pub struct Sample {
    pub vocabulary: usize,
    pub sequences: usize,
}

/// Where a call's first row lies.
#[derive(Clone, Copy)]
pub struct Draws {
    pub logits: Address,
    pub rows: Address,
    pub workspace: Address,
    /// A `u32` for each row.
    pub drawn: Address,
}

impl Draws {
    pub fn launches(self, kernel: &Compiled, count: usize) -> Result<Vec<Launch>> {
        let mut arguments = Arguments::default();
        (arguments
            .address("logits", self.logits)
            .address("drawn", self.drawn))
        .address(common::ROWS, self.rows)
        .address(common::WORKSPACE, self.workspace);
        kernel.launches(count, &[&arguments])
    }
}

impl DeviceRow {
    pub fn draw_with(&mut self, sampling: Sampling) {
        Sampling {
            temperature: self.temperature,
            top_k: self.top_k,
            top_p: self.top_p,
            min_p: self.min_p,
            seed: self.seed,
        } = sampling;
    }
}

impl fmt::Display for Sample {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write_name(formatter, "sample", self)
    }
}

impl Problem for Sample {
    fn key(&self) -> Key {
        Key::of(self)
    }

    fn tokens(&self) -> usize {
        self.sequences
    }

    /// Each thread has `ahead` logits in flight. Sums are of integers, so all draw the same tokens.
    fn candidates(&self, space: &SearchSpace) -> Result<Vec<Candidate>> {
        let portable = Dialect::PORTABLE_THREADS;
        let sizes: &[_] = match space.generator.dialect() {
            Dialect::Cuda => &[(512, 4), (256, 8), (512, 8), (1024, 8)],
            Dialect::Wgsl => &[(portable, 8), (portable, 16)],
        };
        // Each block adds a histogram to its row's, so rows take no more blocks than fill the card.
        let candidate = |&(threads, ahead): &(usize, usize)| {
            let filling = (space.sms * RESIDENT_THREADS / threads).div_ceil(self.sequences);
            let blocks = (self.vocabulary.div_ceil(threads * ahead)).min(filling.min(MOST_BLOCKS));
            let axes = [("threads", threads), ("ahead", ahead), ("blocks", blocks)];
            Candidate::listed("sample", &[], &axes)
        };
        Ok(sizes.iter().map(candidate).collect())
    }

    fn render(&self, generator: &Generator, candidate: &Candidate) -> Result<Rendered> {
        let [threads, ahead, blocks] =
            ["threads", "ahead", "blocks"].map(|axis| candidate.value(axis));
        let signature = (generator.signature().read("logits", Type::F32))
            .integer("vocabulary", Type::SIGNED)
            .integer("blocks", Type::SIGNED)
            .integer("phase", Type::SIGNED)
            .read(common::ROWS, Type::ROW)
            .with(
                Access::Atomic,
                common::WORKSPACE,
                "progresses",
                Type::new("Progress", "u32"),
            )
            .write("drawn", Type::U32);
        let sizes =
            json!({ "ahead": ahead, "most_blocks": MOST_BLOCKS, "progress_bytes": PROGRESS_BYTES });
        let head = Head::new("sample", threads, signature).shared(17 << 10);
        let mut source = generator.kernel("sample/sample", head, context_of(&sizes)?)?;
        source.entry_points = vec!["gather".into(), "conclude".into()];
        let pass = |phase| Pass {
            source: source.clone(),
            only_apart: false,
            blocks: Extent::chunked(blocks, 1),
            integers: vec![
                ("vocabulary", self.vocabulary),
                ("blocks", blocks),
                ("phase", phase),
            ],
        };
        Ok(Rendered {
            main: 0,
            workspace: Some(Workspace {
                name: "sample",
                bytes: Extent::chunked(PROGRESS_BYTES, 1),
                fill: 0,
            }),
            ..Rendered::new(candidate, (0..PHASES).map(pass).collect())
        })
    }

    /// A few likely tokens lie far apart, so that no rounding of `exp` or `log` decides a draw.
    fn fixture<'a>(
        &self,
        testbed: Testbed<'a>,
        _: &[&Compiled],
        _: usize,
    ) -> Result<Box<dyn Fixture + 'a>> {
        let (device, rng) = (testbed.device, &mut Rng::with_seed(0));
        let filters = [
            (0.8, 3, 0.9, 0.0),
            (0.0, 0, 1.0, 0.0),
            (1.5, 0, 0.7, 0.0),
            (1.0, 0, 1.0, 0.2),
        ];
        let (mut logits, mut rows, mut expected) = (Vec::new(), Vec::new(), Vec::new());
        for ((temperature, top_k, top_p, min_p), position) in filters.into_iter().zip(0..) {
            let mut own = random_values(self.vocabulary, -40.0..-20.0, rng);
            for rank in 0..6u8 {
                let token = if rank == 0 {
                    own.len() - 1
                } else {
                    rng.usize(..own.len())
                };
                own[token] = 0.37 * f32::from((rank + position) % 6);
            }
            let sampling = Sampling {
                temperature,
                top_k,
                top_p,
                min_p,
                seed: rng.u64(..),
            };
            expected.push(sample(&own, &sampling, position.into()));
            logits.push(own);
            let mut row = DeviceRow {
                position: position.into(),
                ..DeviceRow::default()
            };
            row.draw_with(sampling);
            rows.push(row);
        }
        let count = self.sequences.max(filters.len());
        let logits = Vec::from_iter(logits.iter().cycle().take(count).flatten().copied());
        Ok(Box::new(SampleFixture {
            device,
            logits: to_device(device, &logits)?,
            rows: to_device(
                device,
                &Vec::from_iter(rows.into_iter().cycle().take(count)),
            )?,
            workspace: to_device(device, &vec![0u8; count * PROGRESS_BYTES])?,
            drawn: device.allocate(4 * count)?,
            sequences: self.sequences,
            expected,
        }))
    }
}

struct SampleFixture<'a> {
    device: &'a dyn Device,
    logits: Buffer,
    rows: Buffer,
    workspace: Buffer,
    drawn: Buffer,
    sequences: usize,
    /// For the first rows.
    expected: Vec<u32>,
}

impl SampleFixture<'_> {
    fn launches(&self, kernel: &Compiled, count: usize) -> Result<Vec<Launch>> {
        let draws = Draws {
            logits: self.logits.address,
            rows: self.rows.address,
            workspace: self.workspace.address,
            drawn: self.drawn.address,
        };
        draws.launches(kernel, count)
    }
}

impl Fixture for SampleFixture<'_> {
    fn check(&self, kernel: &Compiled, _: &Candidate) -> Result<Verdict> {
        let (device, expected) = (self.device, &self.expected);
        device.fill(self.drawn.address, 0x7F, self.drawn.bytes)?;
        device.fill(self.workspace.address, 0, self.workspace.bytes)?;
        device.launch(&self.launches(kernel, expected.len())?)?;
        Ok(
            match from_device(device, self.drawn.address, expected.len())? {
                drawn if drawn == *expected => Ok(drawn),
                drawn => Err(format!("it draws {drawn:?}, not {expected:?}")),
            },
        )
    }

    fn chain(&self, kernel: &Compiled) -> Result<(Vec<Launch>, usize)> {
        const CALLS: usize = 4;
        Ok((
            vec![self.launches(kernel, self.sequences)?; CALLS].concat(),
            CALLS,
        ))
    }
}
