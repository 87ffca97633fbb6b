//! Checks a family's operations other than products at real sizes. A case enlarges one thing of the
//! family's tiny model, and runs one kernel that this changes.

use std::collections::HashSet;

use fastrand::Rng;
use serde_json::Value;

use super::Checker;
use super::fuzz::seed_of;
use crate::backend::gpu::decode_target;
use crate::backend::{Capacity, KvType, PAGE, Phase};
use crate::codegen::Dialect;
use crate::compile::fuse;
use crate::error::{Error, Result};
use crate::kernels::Compiled;
use crate::model;
use crate::ops::product::as_product;
use crate::ops::sample::{Adjust, Logprobs, Sample};
use crate::ops::{Graph, Node, ROUGH_STEPS, Target};
use crate::spec::model::{FileKind, ModelFile};
use crate::tune::{Problem, SearchSpace, Stretch, Testbed};

/// A setting below this counts heads or the like, and any other is a length.
const SHORTEST_LENGTH: u64 = 16;
const MOST_HEADS: u64 = 128;
const LONGEST_ROW: u64 = 32_768;
const LARGEST_VOCABULARY: usize = 262_144;
/// Of a decoding sequence, and of a prompt, whose every row reads them.
const MOST_POSITIONS: [usize; 2] = [32_768, 4096];
/// As many as a window's ring takes at once.
const MOST_ROWS: usize = 8 * PAGE;
/// Settings that may turn out to change no kernel.
const MOST_DRAWS: usize = 32;

#[derive(Clone, Copy)]
enum Large {
    Setting,
    Depth,
    Rows,
    Vocabulary,
}

/// Cases take these in turn.
const TURNS: [Large; 7] = [
    Large::Setting,
    Large::Depth,
    Large::Setting,
    Large::Rows,
    Large::Setting,
    Large::Vocabulary,
    Large::Setting,
];

type Problems = Vec<Box<dyn Problem>>;

/// Some problems, and what is large about them.
struct Drawn {
    problems: Problems,
    stretch: Stretch,
    cause: String,
}

/// One family's tiny model, for one kind of step.
struct Tiny<'a> {
    space: &'a SearchSpace<'a>,
    family: &'a ModelFile,
    kind: FileKind,
    settings: Value,
    target: Target,
}

/// The problems of `graph`'s nodes, fused and unfused, but for products.
pub fn other_problems(graph: &Graph, target: &Target) -> Result<Problems> {
    problems_of(graph.nodes().chain(fuse(graph).nodes()), target)
}

/// Each once, without products.
fn problems_of<'n>(nodes: impl Iterator<Item = &'n Node>, target: &Target) -> Result<Problems> {
    let (nodes, mut seen) = (nodes.filter(|it| !it.op.runs_on_host()), HashSet::new());
    let mut problems = (nodes.map(|it| it.op.problem(target))).collect::<Result<Problems>>()?;
    problems.retain(|it| as_product(&**it).is_none() && seen.insert(it.key()));
    Ok(problems)
}

impl Tiny<'_> {
    fn graph(&self, settings: &Value) -> Result<Graph> {
        model::shapes_only(self.family, self.kind, settings, self.space.specs)
    }

    fn draw(&self, large: Large, rng: &mut Rng) -> Result<Drawn> {
        let graph = self.graph(&self.settings)?;
        let (mut stretch, mut target) = (Stretch::default(), self.target);
        let mut large_size = |most: usize| rng.usize(most / 2..=most);
        let (problems, cause) = match large {
            Large::Setting => return self.enlarge(other_problems(&graph, &target)?, rng),
            Large::Depth => {
                stretch.depth =
                    large_size(MOST_POSITIONS[usize::from(target.phase == Phase::Prefill)]);
                let has_history = |state: usize| graph.states[state].heads().is_some();
                let nodes = graph.nodes().filter(|it| it.state.is_some_and(has_history));
                let problems = problems_of(nodes, &target)?;
                (problems, format!("after {} positions", stretch.depth))
            }
            Large::Rows => {
                (stretch.rows, target.phase) = (large_size(MOST_ROWS), Phase::Prefill);
                target.tokens = PAGE;
                let problems = problems_of(graph.every_row(), &target)?;
                (problems, format!("on {} rows", stretch.rows))
            }
            Large::Vocabulary => {
                let (vocabulary, sequences) = (large_size(LARGEST_VOCABULARY), 1);
                let problems: Problems = vec![
                    Box::new(Sample {
                        vocabulary,
                        sequences,
                    }),
                    Box::new(Adjust { vocabulary }),
                    Box::new(Logprobs { vocabulary }),
                ];
                (problems, format!("for {vocabulary} tokens"))
            }
        };
        Ok(Drawn {
            problems,
            stretch,
            cause,
        })
    }

    /// Multiplies one setting by as much as the spec and the operations allow, and gives the problems
    /// that are not among `usual`. There may be none.
    fn enlarge(&self, usual: Problems, rng: &mut Rng) -> Result<Drawn> {
        let usual: HashSet<_> = usual.iter().map(|it| it.key()).collect();
        let sizes = sizes_in(&self.settings, "");
        let (mut problems, mut cause) = (Vec::new(), String::new());
        for _ in 0..MOST_DRAWS {
            let Some((path, size)) = rng.choice(&sizes).filter(|_| problems.is_empty()) else {
                break;
            };
            let most = if *size < SHORTEST_LENGTH {
                MOST_HEADS
            } else {
                LONGEST_ROW
            } / size;
            let first = rng.u64(most / 2..=most);
            let factors = std::iter::successors(Some(first), |it| Some(it / 2));
            let with = |factor: u64| {
                let mut settings = self.settings.clone();
                *settings.pointer_mut(path)? = (factor * size).into();
                let mut own = other_problems(&self.graph(&settings).ok()?, &self.target).ok()?;
                own.retain(|it| !usual.contains(&it.key()));
                let is_allowed = own.iter().all(|it| it.candidates(self.space).is_ok());
                is_allowed.then(|| (own, format!("with {} = {}", &path[1..], factor * size)))
            };
            (problems, cause) = factors
                .take_while(|&it| it > 1)
                .find_map(with)
                .unwrap_or_default();
        }
        Ok(Drawn {
            problems,
            stretch: Stretch::default(),
            cause,
        })
    }
}

/// The whole numbers above 0 in a table and in its tables, by their JSON pointers.
fn sizes_in(table: &Value, path: &str) -> Vec<(String, u64)> {
    let entries = table.as_object().into_iter().flatten();
    let sizes = entries.flat_map(
        |(key, value)| match (format!("{path}/{key}"), value.as_u64()) {
            (path, Some(size @ 1..)) => vec![(path, size)],
            (path, _) => sizes_in(value, &path),
        },
    );
    sizes.collect()
}

impl Checker<'_> {
    /// Runs the case of this `number`, which depends on no other. Says whether it found a kernel to
    /// run: a family may have no attention, or no setting that changes one.
    pub fn operation(&self, space: &SearchSpace, family: &ModelFile, number: u32) -> Result<bool> {
        let seed = seed_of(&[&family.name], number);
        let rng = &mut Rng::with_seed(seed);
        let Some(kind) = rng.choice(Vec::from_iter(family.kinds())) else {
            return Ok(false);
        };
        let capacity = Capacity {
            kv: [KvType::F16, KvType::Q8][rng.usize(..2)],
            ..Capacity::default()
        };
        let mut target = decode_target(Dialect::of(&self.device.info().arch), capacity, None);
        (target.phase, target.tokens) = match ROUGH_STEPS.get(rng.usize(..=ROUGH_STEPS.len())) {
            Some(&rows) => (Phase::Decode, rows),
            None => (Phase::Prefill, PAGE),
        };
        let settings = family.link(kind, self.specs.models())?.tiny;
        let tiny = Tiny {
            space,
            family,
            kind,
            settings,
            target,
        };
        let Drawn {
            problems,
            stretch,
            cause,
        } = tiny.draw(TURNS[(seed % TURNS.len() as u64) as usize], rng)?;
        let Some(problem) = rng.choice(problems) else {
            return Ok(false);
        };
        let candidate = rng
            .choice(problem.candidates(space)?)
            .expect("there is always a default");
        let run = || {
            let rendered = problem.render(self.generator, &candidate)?;
            let kernel = Compiled::all(self.device, &[&rendered], self.report).remove(0)?;
            let testbed = Testbed {
                stretch,
                ..self.testbed()
            };
            (problem
                .fixture(testbed, &[&kernel], 0)?
                .check(&kernel, &candidate)?)
            .map_err(Error::Device)
        };
        run().map(|_| true).map_err(|fault| {
            Error::Device(format!(
                "a kernel of {} fails {cause}:\n  problem: {problem}\n  variant: {candidate}\n  \
                 fault:   {fault}",
                family.name
            ))
        })
    }
}
