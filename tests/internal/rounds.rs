//! Rounds of every proposer leave the bits of plain decode, and the blocks draw what they should.

use serde_json::json;

use super::checkpoint::{SPECS, assert_error, open};
use super::constraints::{compile, content};
use super::drafts::{HOT, plan_of};
use super::models::on_both;
use super::plans::GREEDY;
use super::rig::Rig;
use super::scheduler::{run, submit_with};
use super::state::{CAPACITY, on_the_cpu, on_the_device, prefilled, tokens, turn};
use super::support::{self, END_OF_TURN, Gguf};
use crate::backend::{Capacity, Draft, MOST_DRAFTS, PAGE};
use crate::engine::{Engine, Scheduler, Sequence, Turn};
use crate::model;
use crate::ops::Graph;
use crate::sampling::{Adjuster, Adjustments};
use crate::text::{Constraint, TextSettings, masks_after};

type Open<'a> = &'a dyn Fn(&Graph, Capacity) -> Engine;

/// Of the tests' short heads.
const SHORT: usize = 128;

fn drafted_by(gguf: &Gguf, small: &Gguf) -> Result<Graph, String> {
    let file = tempfile::NamedTempFile::new().unwrap();
    small.write(&file);
    let mut small = open(file.path()).unwrap();
    small.set_apart();
    let graph = plan_of(gguf, Draft::None).unwrap();
    graph.drafted_by(model::graph(&small, &SPECS).unwrap())
}

/// With other weights under the same names.
fn other_llama() -> Gguf {
    let mut gguf = support::llama();
    (gguf.tensors.values_mut()).for_each(|it| it.values.rotate_left(32));
    gguf
}

/// The recurrent model's own block, and a dense model for a recurrent one and for a dense one.
fn proposers() -> [(Graph, Draft); 4] {
    let (recurrent, dense) = (support::qwen35_moe_mtp(), support::llama());
    [
        (plan_of(&recurrent, Draft::Mtp).unwrap(), Draft::Mtp),
        (plan_of(&recurrent, Draft::Ngram).unwrap(), Draft::Ngram),
        (drafted_by(&dense, &other_llama()).unwrap(), Draft::Model),
        (drafted_by(&recurrent, &dense).unwrap(), Draft::Model),
    ]
}

fn penalties() -> Adjustments {
    Adjustments {
        repetition: Some(1.3),
        presence: 0.5,
        frequency: 0.5,
        ..Adjustments::default()
    }
}

/// A sequence, with penalties if its prompt's length is even.
struct Text {
    sequence: Sequence,
    adjuster: Option<Adjuster>,
}

impl Text {
    fn new(engine: &mut Engine, prompt: &[u32], by: &Adjustments) -> Self {
        Self {
            sequence: prefilled(engine, prompt),
            adjuster: Adjuster::new(by, prompt, &[]).filter(|_| prompt.len().is_multiple_of(2)),
        }
    }

    fn accept(&mut self, tokens: &[u32]) {
        for &token in tokens {
            self.adjuster.iter_mut().for_each(|it| it.accept(token));
        }
    }

    fn turn(&mut self, token: u32) -> Turn<'_> {
        self.accept(&[token]);
        Turn {
            adjuster: self.adjuster.as_ref(),
            sampling: HOT,
            ..turn(&mut self.sequence, token)
        }
    }
}

/// Rounds of the longest drafts that fit a step of `sequences`, which keep each number of them in turn.
/// An engine with no drafts decodes the same tokens one by one, and must draw and store the same.
fn assert_rounds_equal_plain_decode(
    open: Open,
    &(ref graph, draft): &(Graph, Draft),
    (sequences, lengths): (usize, &[usize]),
) {
    let mut engine = open(
        graph,
        Capacity {
            draft,
            sequences,
            ..CAPACITY
        },
    );
    let most = MOST_DRAFTS.min(engine.decode_width() / lengths.len() - 1);
    let draft = Draft::None;
    let mut plain = open(&graph.without_drafter(), Capacity { draft, ..CAPACITY });
    // Every pair of three tokens is there, so that n-grams always match.
    let cycle = [1, 1, 2, 1, 3, 2, 2, 3, 3].into_iter().cycle();
    let start = |engine: &mut Engine| {
        let prompts = lengths
            .iter()
            .map(|&it| Vec::from_iter(cycle.clone().take(it)));
        Vec::from_iter(prompts.map(|it| Text::new(engine, &it, &penalties())))
    };
    let (mut texts, mut references) = (start(&mut engine), start(&mut plain));
    for (round, kept) in [3, 0, 7, 1, 6, 2, 5, 4]
        .into_iter()
        .filter(|&it| it <= most)
        .enumerate()
    {
        let token = 1 + round as u32 % 3;
        let mut turns = Vec::from_iter(texts.iter_mut().map(|it| it.turn(token)));
        let all = (engine.forced_round(&mut turns, MOST_DRAFTS, Some(kept))).unwrap();
        for ((text, reference), drawn) in texts.iter_mut().zip(&mut references).zip(all) {
            assert_eq!((drawn.drafts.verified, drawn.drafts.accepted), (most, kept));
            text.accept(&drawn.tokens[..kept]);
            let inputs = [token].into_iter().chain(drawn.tokens[..kept].to_vec());
            let steps = inputs.map(|it| plain.step(&mut [reference.turn(it)]).unwrap());
            assert_eq!(steps.last().unwrap()[0].tokens, drawn.tokens[kept..]);
            // A digest settles the drafts that were kept, which the next round must also be left to do.
            if round % 3 != 0 {
                let expected = plain.digest(&reference.sequence).unwrap();
                assert_eq!(engine.digest(&text.sequence).unwrap(), expected, "{kept}");
            }
        }
    }
}

/// With seven drafts: alone with penalties, alone without, and in a batch.
const CASES: [(usize, &[usize]); 3] = [(2, &[PAGE - 2]), (2, &[11]), (4, &[PAGE - 9, 12])];

#[test]
fn any_number_of_kept_drafts_leaves_the_digest_of_plain_decode_on_the_cpu() {
    for proposer in &proposers() {
        for case in CASES {
            let open = |graph: &Graph, capacity| on_the_cpu(graph.clone(), capacity);
            assert_rounds_equal_plain_decode(&open, proposer, case);
        }
    }
}

fn rounds_equal_plain_decode(rig: &Rig, is_thorough: bool) {
    let open = |graph: &Graph, capacity| on_the_device(rig, graph, capacity);
    let all = proposers();
    assert_rounds_equal_plain_decode(&open, &all[0], CASES[0]);
    assert_rounds_equal_plain_decode(&open, &all[2], (2, &[11, 12]));
    for proposer in all.iter().filter(|_| is_thorough) {
        (CASES.iter()).for_each(|&case| assert_rounds_equal_plain_decode(&open, proposer, case));
    }
}

/// A model that drafts for itself is right whenever its head has the token that is due.
fn assert_short_heads_follow_the_text(open: Open) {
    let mut graph = drafted_by(&support::llama(), &support::llama()).unwrap();
    graph.drafter.short_vocabulary = Some(SHORT);
    let mut engine = open(
        &graph,
        Capacity {
            draft: Draft::Model,
            ..CAPACITY
        },
    );
    let mut accepted = |prompt_from: u32, likely_from: u32| {
        // The rare token's shift lies beyond a short head.
        let likely = (likely_from..likely_from + 40).map(|it| (it, 100.0));
        let by = Adjustments {
            bias: likely.chain([(250, 1.0)]).collect(),
            ..Adjustments::default()
        };
        let mut texts = [6, 4].map(|length| {
            let prompt = Vec::from_iter(prompt_from..prompt_from + length);
            Text::new(&mut engine, &prompt, &by)
        });
        let mut turns = texts.each_mut().map(|it| it.turn(5));
        // Chains of different lengths share the draft steps.
        (turns[0].most, turns[1].most) = (3, 4);
        let drawn = engine.forced_round(&mut turns, MOST_DRAFTS, None).unwrap();
        Vec::from_iter(drawn.iter().map(|it| it.drafts.accepted))
    };
    assert_eq!(accepted(10, 60), [2, 3]);
    assert_eq!(accepted(10, 200), [0, 0]);
    assert_eq!(accepted(200, 200), [2, 3]);

    // Without penalties, the draft steps draw by themselves.
    let mut sequence = prefilled(&mut engine, &[200, 201]);
    let drawn = engine.forced_round(&mut [turn(&mut sequence, 5)], MOST_DRAFTS, None);
    assert_eq!(drawn.unwrap()[0].drafts.accepted, MOST_DRAFTS);
    let mut sequence = prefilled(&mut engine, &[1, 2]);
    let drawn = engine.forced_round(
        &mut [turn(&mut sequence, 5)],
        MOST_DRAFTS,
        Some(MOST_DRAFTS),
    );
    let drafts = &drawn.unwrap()[0].tokens[..MOST_DRAFTS];
    assert!(drafts.iter().all(|&it| (it as usize) < SHORT), "{drafts:?}");
}

#[test]
fn short_heads_follow_the_text_on_the_cpu() {
    assert_short_heads_follow_the_text(&|graph, capacity| on_the_cpu(graph.clone(), capacity));
}

fn short_heads_follow_the_text(rig: &Rig) {
    assert_short_heads_follow_the_text(&|graph, capacity| on_the_device(rig, graph, capacity));
}

/// Two requests with logprobs, under a schema and under penalties, and then two plain ones, whose steps
/// run ahead between their rounds.
fn assert_served_answers_stay(open: Open, (graph, draft): &(Graph, Draft), limit: usize) {
    let schema = json!({ "type": "array", "items": { "enum": ["ab", "abc"] }, "minItems": 9 });
    let matcher = compile(content(Constraint::Schema(schema))).unwrap();
    let [(expected, _), (found, drafts)] = [Draft::None, *draft].map(|draft| {
        let graph = if draft == Draft::None {
            &graph.without_drafter()
        } else {
            graph
        };
        let engine = open(graph, Capacity { draft, ..CAPACITY });
        let (mut scheduler, mut answers) = (Scheduler::new(engine, vec![END_OF_TURN]), Vec::new());
        for alternatives in [Some(2), None] {
            let mut clients = [0, 1].map(|index| {
                let prompt = tokens(3, index).repeat(3);
                submit_with(&mut scheduler, &prompt, |job| {
                    (job.limit, job.alternatives) = (Some(limit), alternatives);
                    job.sampling = if alternatives.is_some() { HOT } else { GREEDY };
                    job.adjuster = Adjuster::new(&penalties(), &prompt, &[]).filter(|_| index == 1);
                    let mut matcher = matcher.deep_clone();
                    let rules =
                        move |new: &[u32], drafts: &[u32]| masks_after(&mut matcher, new, drafts);
                    job.rules =
                        (index == 0 && alternatives.is_some()).then(|| Box::new(rules) as _);
                })
            });
            run(&mut scheduler, &mut clients);
            answers.extend(clients.map(|it| (it.tokens, it.logprobs, it.finish)));
        }
        (answers, scheduler.statistics().drafts)
    });
    assert!(found == expected, "{draft:?}");
    assert!(
        (1..drafts.verified).contains(&drafts.accepted),
        "{draft:?}: {drafts:?}"
    );
}

#[test]
fn served_answers_stay_under_penalties_and_a_schema_on_the_cpu() {
    let itself = drafted_by(&support::llama(), &support::llama()).unwrap();
    let [mtp, ngram, ..] = proposers();
    for proposer in [
        (mtp.0.clone(), Draft::Auto),
        mtp,
        ngram,
        (itself, Draft::Model),
    ] {
        let open = |graph: &Graph, capacity| on_the_cpu(graph.clone(), capacity);
        assert_served_answers_stay(&open, &proposer, 40);
    }
}

fn served_answers_stay(rig: &Rig, limit: usize) {
    let [(graph, _), ..] = proposers();
    let open = |graph: &Graph, capacity| on_the_device(rig, graph, capacity);
    assert_served_answers_stay(&open, &(graph, Draft::Auto), limit);
}

#[test]
fn a_recurrent_model_cannot_draft() {
    let graph = drafted_by(&support::llama(), &support::qwen35());
    assert_error(
        graph.map_err(crate::error::Error::Usage),
        "recurrent layers",
    );
}

/// Prints the figures of `docs/usage.md`.
#[test]
#[ignore = "needs two real models, which MODEL and DRAFT_MODEL name"]
fn a_real_small_model_drafts_with_unchanged_text() {
    const TOKENS: usize = 96;
    let named = |key: &str| open(std::env::var(key).unwrap()).unwrap();
    let (large, mut small) = (named("MODEL"), named("DRAFT_MODEL"));
    small.set_apart();
    let [graph, small] = [&large, &small].map(|it| model::graph(it, &SPECS).unwrap());
    let draft = Draft::Model;
    let mut engine = on_the_cpu(
        graph.drafted_by(small).unwrap(),
        Capacity { draft, ..CAPACITY },
    );
    let tokenizer = TextSettings::load(large.metadata()).unwrap().tokenizer;
    for question in [
        "Explain at length why the sky is blue.",
        "Write a Python function that merges two sorted lists in one pass.",
    ] {
        let prompt = format!("<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n");
        let mut prompt = tokenizer.encode(&prompt).unwrap();
        let last = prompt.pop().unwrap();
        let [(plain, _), (drafted, rounds)] = [0, 3].map(|length| {
            let (mut sequence, mut text) = (prefilled(&mut engine, &prompt), vec![last]);
            let mut rounds = 0;
            while text.len() <= TOKENS {
                let turn = Turn {
                    sampling: GREEDY,
                    most: TOKENS + 1 - text.len(),
                    ..turn(&mut sequence, text[text.len() - 1])
                };
                text.extend(&engine.forced_round(&mut [turn], length, None).unwrap()[0].tokens);
                rounds += 1;
            }
            ((text, engine.digest(&sequence).unwrap()), rounds)
        });
        assert!(drafted == plain && rounds < TOKENS);
        let text = Vec::from_iter(plain.0.iter().flat_map(|&it| tokenizer.bytes(it)));
        println!(
            "{}\n{TOKENS} tokens in {rounds} rounds",
            String::from_utf8_lossy(&text)
        );
    }
}

on_both! {
    kept_drafts: rounds_equal_plain_decode(false, true);
    short_heads: short_heads_follow_the_text();
    served: served_answers_stay(16, 60);
}
