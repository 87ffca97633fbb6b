//! Copies rows of logits with their penalties, biases and masks applied, for the sampler to draw from.
//! The device keeps nothing of a sequence: each step brings its [`Changes`].

use std::{fmt, ptr};

use fastrand::Rng;
use serde::Serialize;
use serde_json::json;

use super::{OWN_TOKENS, blocks_of, only_candidate};
use crate::codegen::{Candidate, Extent, Generator, Head, Pass, Rendered, Type, context_of};
use crate::device::{Address, Buffer, Device, Launch};
use crate::error::Result;
use crate::ir::MOST_DRAFTS;
use crate::kernels::{Arguments, Compiled, from_device, to_device};
use crate::sampling::{
    Adjuster, Adjustments, Draw, LOGIT_LIMIT, MASKED_LOGIT, Mask, Masks, Sampling, Shift,
};
use crate::tune::{
    Fixture, Key, Problem, SearchSpace, Testbed, Verdict, random_values, write_name,
};

/// A row's repetition penalty and whether it bans stop tokens, then the start and the length in
/// words of its seen tokens, its shifts, its drafts' shifts and its mask.
const HEADER_WORDS: usize = 10;

/// What the kernel reads: a header for each row, then the lists that those name.
pub struct Changes(pub Vec<u32>);

impl Changes {
    /// Neighbouring rows with one adjuster share its lists.
    pub fn of(draws: &[Draw]) -> Self {
        let mut words = vec![0; HEADER_WORDS * draws.len()];
        let mut last: Option<(&Adjuster, [[u32; 2]; 2])> = None;
        for (row, draw) in draws.iter().enumerate() {
            let mut append = |list: &[u32]| {
                words.extend(list);
                [words.len() - list.len(), list.len()].map(|it| it as u32)
            };
            let mut header = [[0; 2]; HEADER_WORDS / 2];
            if let Some(adjuster) = draw.adjuster {
                let [seen, shifts] = match last {
                    Some((other, lists)) if ptr::eq(other, adjuster) => lists,
                    _ => {
                        [adjuster.seen(), bytemuck::cast_slice(adjuster.shifts())].map(&mut append)
                    }
                };
                last = Some((adjuster, [seen, shifts]));
                let drafts = Vec::from_iter(adjuster.draft_shifts(draw.drafts));
                let drafts = append(bytemuck::cast_slice(&drafts));
                let bans = adjuster.bans_stops(draw.drafts).into();
                let own = [adjuster.repetition().to_bits(), bans];
                header[..4].copy_from_slice(&[own, seen, shifts, drafts]);
            }
            if let Some(mask) = draw.mask() {
                header[4] = append(mask);
            }
            words[HEADER_WORDS * row..][..HEADER_WORDS].copy_from_slice(header.as_flattened());
        }
        Self(words)
    }

    /// Enough for any one row, whose bias may name every token, and mostly for all of `rows`.
    pub fn usual_bytes(vocabulary: usize, rows: usize) -> usize {
        // A grammar's mask may have a word to spare.
        let bits = 4 * (vocabulary.div_ceil(32) + 1);
        size_of::<Shift>() * (vocabulary + MOST_DRAFTS) + rows * (4 * HEADER_WORDS + 2 * bits)
    }
}

impl Masks for Vec<Mask> {
    fn after(&self, drafts: usize) -> Option<&Mask> {
        self.get(drafts)
    }
}

#[derive(Serialize)]
pub struct Adjust {
    pub vocabulary: usize,
}

/// Where a call's first row lies.
#[derive(Clone, Copy)]
pub struct AdjustCall {
    pub logits: Address,
    pub changes: Address,
    /// The kernel's scratch memory.
    pub adjusted: Address,
}

impl AdjustCall {
    pub fn launches(self, kernel: &Compiled, count: usize) -> Result<Vec<Launch>> {
        let mut arguments = Arguments::default();
        (arguments.address("logits", self.logits))
            .address("changes", self.changes)
            .address("adjusted", self.adjusted);
        kernel.launches(count, &[&arguments])
    }
}

impl Adjust {
    pub fn scratch(&self) -> Extent {
        Extent::chunked(4 * self.vocabulary, 1)
    }

    /// A plain row, a masked one, and two sequences with drafts. They use few tokens, so that all
    /// kinds of change meet in some.
    pub fn case<'a>(&self, device: &'a dyn Device, rng: &mut Rng) -> Result<Box<dyn Fixture + 'a>> {
        let vocabulary = self.vocabulary;
        let mut pool = vec![0, vocabulary as u32 - 1];
        pool.extend((0..10).map(|_| rng.u32(..vocabulary as u32)));
        let some = |count: usize, rng: &mut Rng| {
            Vec::from_iter((0..count).map(|_| pool[rng.usize(..pool.len())]))
        };
        let sequences = [Some(0.5 + 1.5 * rng.f32()), None].map(|repetition| {
            let mut reply = some(8, rng);
            reply.extend((0..rng.usize(..600)).map(|_| rng.u32(..vocabulary as u32)));
            let by = Adjustments {
                repetition,
                presence: 4.0 * rng.f32() - 2.0,
                frequency: 4.0 * rng.f32() - 2.0,
                bias: (some(4, rng)
                    .into_iter()
                    .zip(random_values(4, -100.0..100.0, rng)))
                .collect(),
                min_tokens: reply.len() + rng.usize(1..=MOST_DRAFTS),
                stop_tokens: some(3, rng),
            };
            let adjuster = Adjuster::new(&by, &some(4, rng), &reply);
            (adjuster, some(MOST_DRAFTS, rng))
        });
        let mask = |words: usize| Vec::from_iter((0..words).map(|_| rng.u32(..)));
        let masks = Vec::from([vocabulary.div_ceil(32), vocabulary.div_ceil(64)].map(mask));
        let plain = Draw::from(Sampling::GREEDY);
        let masked = Draw {
            masks: Some(&masks),
            ..plain
        };
        let mut draws = vec![plain, masked];
        for (adjuster, drafts) in &sequences {
            draws.extend((0..=drafts.len()).map(|count| Draw {
                adjuster: adjuster.as_ref(),
                drafts: &drafts[..count],
                ..masked
            }));
        }
        let mut logits = random_values(draws.len() * vocabulary, -20.0..20.0, rng);
        logits[2 * vocabulary + pool[1] as usize] = f32::NEG_INFINITY;
        let rows = logits.chunks(vocabulary).zip(&draws);
        let expected = Vec::from_iter(rows.flat_map(|(row, draw)| draw.adjusted(row).into_owned()));
        Ok(Box::new(AdjustFixture {
            device,
            logits: to_device(device, &logits)?,
            changes: to_device(device, &Changes::of(&draws).0)?,
            adjusted: device.allocate(4 * expected.len())?,
            rows: draws.len(),
            expected,
        }))
    }
}

impl fmt::Display for Adjust {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write_name(formatter, "adjust", self)
    }
}

impl Problem for Adjust {
    fn key(&self) -> Key {
        Key::of(self)
    }

    fn tokens(&self) -> usize {
        1
    }

    fn candidates(&self, _: &SearchSpace) -> Result<Vec<Candidate>> {
        Ok(only_candidate("adjust"))
    }

    fn render(&self, generator: &Generator, candidate: &Candidate) -> Result<Rendered> {
        let signature = (generator.signature().read("logits", Type::F32))
            .integer("vocabulary", Type::UNSIGNED)
            .integer("blocks", Type::UNSIGNED)
            .read("changes", Type::U32)
            .write("adjusted", Type::F32);
        let constants = json!({
            "own": OWN_TOKENS,
            "header_words": HEADER_WORDS,
            "stops": Shift::STOPS,
            "limit": format!("{LOGIT_LIMIT:e}"),
            "masked": format!("{MASKED_LOGIT:e}"),
        });
        let head = Head::new("adjust", candidate.value("threads"), signature);
        let blocks = blocks_of(self.vocabulary);
        let pass = Pass {
            source: generator.kernel("sample/adjust", head, context_of(&constants)?)?,
            only_apart: false,
            blocks: Extent::chunked(blocks, 1),
            integers: vec![("vocabulary", self.vocabulary), ("blocks", blocks)],
        };
        Ok(Rendered {
            scratch: self.scratch(),
            ..Rendered::new(candidate, vec![pass])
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

struct AdjustFixture<'a> {
    device: &'a dyn Device,
    logits: Buffer,
    changes: Buffer,
    adjusted: Buffer,
    rows: usize,
    expected: Vec<f32>,
}

impl Fixture for AdjustFixture<'_> {
    fn check(&self, kernel: &Compiled, _: &Candidate) -> Result<Verdict> {
        let (device, expected) = (self.device, &self.expected);
        device.fill(self.adjusted.address, 0xFF, self.adjusted.bytes)?;
        device.launch(&self.chain(kernel)?.0)?;
        let found: Vec<f32> = from_device(device, self.adjusted.address, expected.len())?;
        // WGSL's quotients may be off in their last bits, and these are below 40.
        let agree = |(a, b): (&f32, &f32)| {
            a == b || (b.is_finite() && (a - b).abs() <= 1e-5 + 2.0 * f32::EPSILON * b.abs())
        };
        Ok(match found.iter().zip(expected).position(|it| !agree(it)) {
            Some(at) => Err(format!("logit {at} is {}, not {}", found[at], expected[at])),
            None => Ok(bytemuck::cast_vec(found)),
        })
    }

    fn chain(&self, kernel: &Compiled) -> Result<(Vec<Launch>, usize)> {
        let call = AdjustCall {
            logits: self.logits.address,
            changes: self.changes.address,
            adjusted: self.adjusted.address,
        };
        Ok((call.launches(kernel, self.rows)?, 1))
    }
}
