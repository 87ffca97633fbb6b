//! The kernels that run a schedule's nodes, for each kind of step.

use std::collections::HashMap;

use crate::backend::{Capacity, KvType, PAGE, Phase};
use crate::codegen::Dialect;
use crate::compile::Schedule;
use crate::error::{Error, Result};
use crate::kernels::Compiled;
use crate::ops::product::{as_product, note_lossy, pair_up};
use crate::ops::sample::{Adjust, Logprobs, Sample};
use crate::ops::{Node, ROUGH_STEPS, Target, rough_index};
use crate::spec::{Arch, Lossy};
use crate::tune::{Key, Pair, Problem, SearchSpace, Tuner};

/// The batches for which prefill's products are tuned. They all sum in one order, so a chunk may
/// take whichever is nearer.
pub const BUCKETS: [usize; 2] = [512, 4096];

/// The steps for which decode's kernels are tuned, up to the first that holds `width` rows. A step
/// takes the narrowest that holds it, or else the last.
fn step_widths(dialect: Dialect, width: usize) -> &'static [usize] {
    let all: &[usize] = dialect.pick(&[1, 4, 8, 16, 32, 64, 128, 256], &[1, 4, 8]);
    let last = all.iter().position(|&it| it >= width);
    &all[..last.map_or(all.len(), |it| it + 1)]
}

/// The index in [`BUCKETS`] for a chunk of `rows`.
fn bucket_of(rows: usize) -> usize {
    usize::from(rows > 2 * BUCKETS[0])
}

/// The longest chunk of a prompt. A system resets a WebGPU adapter that one dispatch keeps for seconds.
pub fn most_rows(dialect: Dialect) -> usize {
    dialect.pick(BUCKETS[1], BUCKETS[0])
}

/// The buckets for chunks of up to `chunk` rows. WGSL has one whatever the chunk, since its kernels
/// differ in their order of summation. Without matrices it is small, as their timing is slow.
fn buckets(arch: &Arch, chunk: usize) -> &'static [usize] {
    match Dialect::of(arch).has_prefill() {
        true => &BUCKETS[..=bucket_of(chunk)],
        false if arch.has("matrices") => &BUCKETS[..1],
        false => &[PAGE],
    }
}

pub type Problems = Vec<Box<dyn Problem>>;
/// Each with its most rows.
pub type Steps = Vec<(usize, Problems)>;

fn problems_of(nodes: &[Node], target: Target) -> Result<Problems> {
    nodes.iter().map(|node| node.op.problem(&target)).collect()
}

fn prompt_problems(schedule: &Schedule, target: Target, pairs: bool) -> Result<Problems> {
    let (nodes, reads) = (schedule.every_row(), schedule.graph.reads());
    let mut problems = problems_of(nodes, target)?;
    if pairs {
        pair_up(nodes, &mut problems, |value| {
            reads[value.0] == 1 && !schedule.handed_on.contains(&value)
        });
    }
    Ok(problems)
}

pub fn decode_target(dialect: Dialect, capacity: Capacity, lossy: Option<Lossy>) -> Target {
    Target {
        dialect,
        phase: Phase::Decode,
        tokens: 1,
        widens: capacity.serves_many && dialect == Dialect::Cuda,
        kv: capacity.kv,
        lossy,
        precise: false,
    }
}

/// What an engine needs kernels for: the draws, each node of a step of one row, and for each bucket
/// each node that runs for every row. Prefill has one output row, which goes through decode's head.
pub fn problems(
    schedule: &Schedule,
    arch: &Arch,
    (capacity, chunk): (Capacity, usize),
    lossy: Option<Lossy>,
) -> Result<Vec<Problems>> {
    let dialect = Dialect::of(arch);
    let decode = Target {
        precise: schedule.is_in_f32,
        ..decode_target(dialect, capacity, lossy)
    };
    let vocabulary = schedule.graph.vocabulary();
    let mut draws: Problems = vec![Box::new(Logprobs { vocabulary })];
    for vocabulary in [vocabulary].into_iter().chain(schedule.short_vocabulary()) {
        draws.push(Box::new(Adjust { vocabulary }));
        for &sequences in &ROUGH_STEPS[..=rough_index(capacity.width())] {
            draws.push(Box::new(Sample {
                vocabulary,
                sequences,
            }));
        }
    }
    if !schedule.is_last() {
        draws.clear();
    }
    let mut lists = vec![draws, problems_of(&schedule.nodes, decode)?];
    for &tokens in buckets(arch, chunk) {
        let target = Target {
            phase: Phase::Prefill,
            tokens,
            widens: false,
            ..decode
        };
        // Without wgmma, the tuner may prefer int8 for the second of a pair.
        lists.push(prompt_problems(schedule, target, arch.has("wgmma"))?);
    }
    Ok(lists)
}

/// The lists of [`problems`], with the one that sets each node's order of summation in the step of
/// one row, and then the wider steps.
pub fn wanted(
    space: &SearchSpace,
    schedule: &Schedule,
    capacity: Capacity,
    chunk: usize,
) -> Result<(Vec<Problems>, Steps)> {
    let (dialect, lossy) = (space.generator.dialect(), space.options.lossy);
    let mut lists = problems(schedule, space.generator.arch(), (capacity, chunk), lossy)?;
    let step = |tokens: usize| {
        let target = decode_target(dialect, capacity, lossy);
        problems_of(
            &schedule.nodes,
            Target {
                tokens,
                widens: false,
                ..target
            },
        )
    };
    // Even widths that this engine lacks may set an order, so that its width changes no answer.
    let widths = &step_widths(dialect, usize::MAX)[1..];
    let wider = widths.iter().map(|&it| Ok((it, step(it)?)));
    let mut wider = wider.collect::<Result<Vec<_>>>()?;
    let mut anchors = HashMap::new();
    for (index, narrowest) in lists[1].iter_mut().enumerate() {
        let anchor = *anchors.entry(narrowest.key()).or_insert_with(|| {
            let others = wider.iter().map(|(_, it)| &*it[index]);
            space.anchor(&Vec::from_iter([&**narrowest].into_iter().chain(others)))
        });
        if anchor > 0 {
            *narrowest = step(widths[anchor - 1])?.swap_remove(index);
        }
    }
    wider.truncate(step_widths(dialect, capacity.width()).len() - 1);
    Ok((lists, wider))
}

/// The scratch memory that a chunk of `rows` takes, whichever kernels are chosen.
pub fn prefill_scratch_bytes(schedule: &Schedule, rows: usize) -> Result<usize> {
    let target = Target {
        dialect: Dialect::Cuda,
        phase: Phase::Prefill,
        tokens: rows,
        widens: false,
        kv: KvType::default(),
        lossy: None,
        precise: schedule.is_in_f32,
    };
    let problems = prompt_problems(schedule, target, true)?;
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
    /// It was made for several rows, and so takes any number.
    takes_batches: bool,
}

fn flattened(lists: &[Problems]) -> Vec<&dyn Problem> {
    lists.iter().flatten().map(|it| &**it).collect()
}

/// A list of choices for each of `lists`.
fn choose(tuner: &mut Tuner, lists: &[Problems]) -> Result<Vec<Vec<Choice>>> {
    let all = flattened(lists);
    let chosen = all.iter().zip(tuner.choose(&all)?);
    let mut chosen = chosen.map(|(problem, (_, kernel))| Choice {
        key: problem.key(),
        kernel,
        takes_batches: problem.tokens() > 1,
    });
    let own = |problems: &Problems| Vec::from_iter(chosen.by_ref().take(problems.len()));
    Ok(lists.iter().map(own).collect())
}

/// Where the products for `long` chunks round otherwise than those for `short` ones, they give way.
fn round_alike(
    tuner: &mut Tuner,
    problems: &Problems,
    short: &[Choice],
    long: &mut [Choice],
) -> Result<()> {
    let differs = |&it: &usize| {
        as_product(&*problems[it]).is_some() && long[it].kernel.order != short[it].kernel.order
    };
    let nodes = Vec::from_iter((0..problems.len()).filter(differs));
    let pairs = Vec::from_iter(nodes.iter().map(|&it| (&*problems[it], &short[it].kernel)));
    for (index, twin) in nodes.into_iter().zip(tuner.twins(&pairs)?) {
        long[index].kernel = twin.unwrap_or_else(|| short[index].kernel.clone());
    }
    Ok(())
}

/// Each list has a choice for each node, from the schedule's first.
pub struct Programs {
    /// For logprobs. Then, for the whole vocabulary and again for that of any short heads: to adjust
    /// logits, and a sampler for each of the first `samplers` of [`ROUGH_STEPS`]. Only the last stage has any.
    draws: Vec<Choice>,
    samplers: usize,
    /// For steps of up to so many rows, from one. All have the first's order of summation.
    decode: Vec<(usize, Vec<Choice>)>,
    /// The problems of the wider steps, until [`Self::add_twins`].
    wider: Steps,
    /// Those of each bucket, until [`Self::add_prefill`].
    prompts: Vec<Problems>,
    /// For each bucket that is needed.
    pub prefill: Vec<Vec<Choice>>,
}

impl Programs {
    /// With the kernels for a step of one row only.
    pub fn new(
        tuner: &mut Tuner,
        schedule: &Schedule,
        capacity: Capacity,
        chunk: usize,
    ) -> Result<Self> {
        let (mut lists, wider) = wanted(&tuner.space, schedule, capacity, chunk)?;
        note_lossy(&flattened(&lists), tuner.space.options.lossy, tuner.report);
        let prompts = lists.split_off(2);
        let mut choices = choose(tuner, &lists)?;
        Ok(Self {
            draws: choices.remove(0),
            samplers: 1 + rough_index(capacity.width()),
            decode: vec![(1, choices.remove(0))],
            wider,
            prompts,
            prefill: Vec::new(),
        })
    }

    pub fn prompts(&self) -> Vec<&dyn Problem> {
        flattened(&self.prompts)
    }

    pub fn add_prefill(&mut self, tuner: &mut Tuner) -> Result<()> {
        let lists = std::mem::take(&mut self.prompts);
        tuner.without_a_round(|tuner| {
            self.prefill = choose(tuner, &lists)?;
            match (&lists[..], &mut self.prefill[..]) {
                ([_, problems], [short, long]) => round_alike(tuner, problems, short, long),
                _ => Ok(()),
            }
        })
    }

    /// Gives `kernel` to every choice with this `key`, if a step of so many `rows` has any, and says so.
    pub fn replace(&mut self, rows: usize, key: &Key, kernel: &Compiled) -> bool {
        let is_used = self.decode_for(rows).iter().any(|it| it.key == *key);
        for choice in self.decode.iter_mut().flat_map(|it| &mut it.1) {
            if is_used && choice.key == *key {
                choice.kernel = kernel.clone();
            }
        }
        is_used
    }

    /// Each problem of the wider steps that needs a twin, with the kernel that sets its order.
    fn pairs(&self) -> Vec<Pair<'_>> {
        let nodes = (self.wider.iter()).flat_map(|(_, it)| it.iter().zip(&self.decode[0].1));
        let others = nodes.filter(|(problem, anchor)| problem.key() != anchor.key);
        Vec::from_iter(others.map(|(problem, anchor)| (&**problem, &anchor.kernel)))
    }

    /// Finds the kernels for wider steps, once those for one row are final. They round as those do,
    /// so an answer depends neither on the load nor on `--draft`.
    pub fn add_twins(&mut self, tuner: &mut Tuner) -> Result<()> {
        let mut twins = tuner.twins(&self.pairs())?.into_iter();
        let (wider, anchors) = (std::mem::take(&mut self.wider), self.decode[0].1.clone());
        for (width, problems) in &wider {
            let mut choices = self.decode[self.decode.len() - 1].1.clone();
            for ((problem, anchor), choice) in problems.iter().zip(&anchors).zip(&mut choices) {
                let key = problem.key();
                if key == anchor.key {
                    *choice = anchor.clone();
                } else if let Some(kernel) = twins.next().flatten() {
                    *choice = Choice {
                        key,
                        kernel,
                        takes_batches: true,
                    };
                } else if !choice.takes_batches {
                    return Err(Error::Tune(format!(
                        "no kernel for {problem} rounds as {} does; choose another with --variant",
                        anchor.kernel.order
                    )));
                }
            }
            self.decode.push((*width, choices));
        }
        Ok(())
    }

    pub fn decode_for(&self, rows: usize) -> &[Choice] {
        let holding = self.decode.iter().position(|it| it.0 >= rows);
        &self.decode[holding.unwrap_or(self.decode.len() - 1)].1
    }

    pub fn logprobs(&self) -> &Compiled {
        &self.draws[0].kernel
    }

    fn draws_for(&self, is_short: bool) -> &[Choice] {
        &self.draws[1 + usize::from(is_short) * (1 + self.samplers)..]
    }

    pub fn adjust(&self, is_short: bool) -> &Compiled {
        &self.draws_for(is_short)[0].kernel
    }

    pub fn sampler_for(&self, rows: usize, is_short: bool) -> &Compiled {
        &self.draws_for(is_short)[1 + rough_index(rows)].kernel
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
        let rows = move |index: usize| match index + 1 == self.decode.len() {
            true => step_rows,
            false => self.decode[index].0,
        };
        let steps = (self.decode.iter().enumerate())
            .flat_map(move |(index, (_, all))| all.iter().map(move |it| (&it.kernel, rows(index))));
        let draws = self.draws.iter().map(move |it| (&it.kernel, step_rows));
        let chunks = self
            .prefill
            .iter()
            .flatten()
            .map(move |it| (&it.kernel, chunk));
        steps.chain(draws).chain(chunks)
    }
}
