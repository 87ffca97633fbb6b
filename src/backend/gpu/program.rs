//! The kernels that run a schedule's nodes, for each kind of step.

use crate::backend::{Capacity, KvType, PAGE, Phase};
use crate::codegen::Dialect;
use crate::compile::Schedule;
use crate::error::Result;
use crate::kernels::Compiled;
use crate::ops::product::note_fp4;
use crate::ops::sample::Sample;
use crate::ops::{Node, Target};
use crate::tune::{Key, Problem, Tuner};

/// The batches for which prefill's products are tuned. They all sum in one order, so a chunk may
/// take whichever is nearer.
pub const BUCKETS: [usize; 2] = [512, 4096];

/// The index in [`BUCKETS`] for a chunk of `rows`.
fn bucket_of(rows: usize) -> usize {
    usize::from(rows > 2 * BUCKETS[0])
}

/// The longest chunk of a prompt. A system resets a WebGPU adapter that one dispatch keeps for seconds.
pub fn most_rows(dialect: Dialect) -> usize {
    dialect.pick(BUCKETS[1], 4 * PAGE)
}

/// The buckets for chunks of up to `chunk` rows. Without kernels for prompts, those for a few
/// tokens run over and over.
fn buckets(dialect: Dialect, chunk: usize) -> &'static [usize] {
    match dialect.has_prefill() {
        true => &BUCKETS[..=bucket_of(chunk)],
        false => &[PAGE],
    }
}

pub type Problems = Vec<Box<dyn Problem>>;

fn problems_of(nodes: &[Node], target: Target) -> Result<Problems> {
    nodes.iter().map(|node| node.op.problem(&target)).collect()
}

pub fn decode_target(dialect: Dialect, capacity: Capacity, fp4: bool) -> Target {
    Target {
        dialect,
        phase: Phase::Decode,
        tokens: capacity.sequences,
        with_drafts: None,
        kv: capacity.kv,
        fp4,
    }
}

/// What an engine needs kernels for: the sampler, each node of a decode step, and for each bucket
/// each node that runs for every row. Prefill has one output row, which goes through decode's head.
pub fn problems(
    schedule: &Schedule,
    dialect: Dialect,
    (capacity, chunk): (Capacity, usize),
    fp4: bool,
) -> Result<Vec<Problems>> {
    let decode = decode_target(dialect, capacity, fp4);
    let sample = Sample {
        vocabulary: schedule.graph.vocabulary(),
        sequences: capacity.sequences,
    };
    let mut lists = vec![
        vec![Box::new(sample) as _],
        problems_of(&schedule.nodes, decode)?,
    ];
    for &tokens in buckets(dialect, chunk) {
        let phase = Phase::Prefill;
        lists.push(problems_of(
            schedule.every_row(),
            Target {
                phase,
                tokens,
                ..decode
            },
        )?);
    }
    Ok(lists)
}

/// The scratch memory that a chunk of `rows` takes, whichever kernels are chosen.
pub fn prefill_scratch_bytes(schedule: &Schedule, rows: usize) -> Result<usize> {
    let target = Target {
        dialect: Dialect::Cuda,
        phase: Phase::Prefill,
        tokens: rows,
        with_drafts: None,
        kv: KvType::default(),
        fp4: false,
    };
    let problems = problems_of(schedule.every_row(), target)?;
    Ok(problems
        .iter()
        .map(|it| it.prefill_scratch().of(rows))
        .max()
        .unwrap_or(0))
}

/// A node's kernels, with the key of their problem.
#[derive(Clone)]
pub struct Choice {
    pub key: Key,
    pub kernel: Compiled,
}

/// Each list has a choice for each node, from the schedule's first.
pub struct Programs {
    pub sampler: Choice,
    pub decode: Vec<Choice>,
    /// For a decode step with more rows than sequences. Empty without drafts.
    pub with_drafts: Vec<Choice>,
    /// For each bucket that is needed.
    pub prefill: Vec<Vec<Choice>>,
}

impl Programs {
    pub fn new(
        tuner: &mut Tuner,
        schedule: &Schedule,
        capacity: Capacity,
        chunk: usize,
    ) -> Result<Self> {
        let (dialect, fp4) = (tuner.space.generator.dialect(), tuner.space.options.fp4);
        let lists = problems(schedule, dialect, (capacity, chunk), fp4)?;
        let all = Vec::from_iter(lists.iter().flatten().map(|it| &**it));
        if fp4 {
            note_fp4(&all, tuner.report);
        }
        let chosen = all.iter().zip(tuner.choose(&all)?);
        let mut chosen = chosen.map(|(problem, (_, kernel))| Choice {
            key: problem.key(),
            kernel,
        });
        let mut lists = Vec::from_iter(
            lists
                .iter()
                .map(|it| Vec::from_iter(chosen.by_ref().take(it.len()))),
        );
        Ok(Self {
            sampler: lists.remove(0).remove(0),
            decode: lists.remove(0),
            with_drafts: Vec::new(),
            prefill: lists,
        })
    }

    /// Finds the kernels for steps with drafts, once decode's own are final. They round as those
    /// do, so neither the answer nor a plain step's speed depends on `--draft`.
    pub fn add_drafts(
        &mut self,
        tuner: &mut Tuner,
        schedule: &Schedule,
        capacity: Capacity,
    ) -> Result<()> {
        let target = Target {
            with_drafts: Some(capacity.width()),
            ..decode_target(
                tuner.space.generator.dialect(),
                capacity,
                tuner.space.options.fp4,
            )
        };
        let problems = problems_of(&schedule.nodes[..schedule.head.end], target)?;
        let mut choices = self.decode[..problems.len()].to_vec();
        let wider =
            Vec::from_iter((0..problems.len()).filter(|&it| problems[it].key() != choices[it].key));
        let pairs = Vec::from_iter(
            wider
                .iter()
                .map(|&it| (&*problems[it], &self.decode[it].kernel)),
        );
        for (&index, kernel) in wider.iter().zip(tuner.widen(&pairs)?) {
            let key = problems[index].key();
            choices[index] = Choice { key, kernel };
        }
        self.with_drafts = choices;
        Ok(())
    }

    pub fn prefill_for(&self, rows: usize) -> &[Choice] {
        &self.prefill[bucket_of(rows).min(self.prefill.len() - 1)]
    }

    /// Every kernel, with the most rows that it is called on.
    pub fn kernels(
        &self,
        step_rows: usize,
        chunk: usize,
    ) -> impl Iterator<Item = (&Compiled, usize)> {
        let steps = self
            .decode
            .iter()
            .chain(&self.with_drafts)
            .chain([&self.sampler]);
        let chunks = self
            .prefill
            .iter()
            .flatten()
            .map(move |it| (&it.kernel, chunk));
        steps.map(move |it| (&it.kernel, step_rows)).chain(chunks)
    }
}
