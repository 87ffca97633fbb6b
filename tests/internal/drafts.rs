//! Speculation: the text stays the same, drafts follow their acceptance, and MTP blocks are right.

use std::path::Path;
use std::process::Command;

use serde_json::json;

use super::checkpoint::{SPECS, assert_error, open};
use super::models::{self, on_both};
use super::plans::{GREEDY, golden_logits, largest_gap, rows};
use super::rig::{Rig, options};
use super::state::{CAPACITY, on_the_cpu, on_the_device, prefilled, tokens, turn};
use super::support::{self, Folder, Gguf, VOCABULARY, golden};
use crate::backend::cpu::{Activations, CpuBackend};
use crate::backend::gpu::GpuBackend;
use crate::backend::{Backend, Capacity, Draft, Output, Phase, Row};
use crate::engine::{DraftStatistics, Engine, Finish, Request, Turn};
use crate::error::Result;
use crate::model::Inspection;
use crate::ops::Graph;
use crate::report::Silent;
use crate::sampling::Sampling;
use crate::spec::Operation;
use crate::tune::Effort;

/// So hot that the random numbers decide most draws, and even a random MTP block guesses many.
pub const HOT: Sampling = Sampling {
    temperature: 4.0,
    seed: 7,
    ..GREEDY
};

fn plan_at(path: &Path, draft: Draft) -> Result<Graph> {
    Inspection::new(&open(path)?, &SPECS, draft == Draft::Mtp).into_graph()
}

pub fn plan_of(gguf: &Gguf, draft: Draft) -> Result<Graph> {
    let file = tempfile::NamedTempFile::new().unwrap();
    gguf.write(&file);
    plan_at(file.path(), draft)
}

fn alone(draft: Draft) -> Capacity {
    Capacity {
        context: Some(100),
        draft,
        ..Capacity::default()
    }
}

/// The text with how it ended and the final digest, and the drafts on the way.
fn answer(engine: &mut Engine, request: &Request) -> ((Vec<u32>, Finish, String), DraftStatistics) {
    let (mut conversation, mut text) = (engine.conversation(), Vec::new());
    let generation = engine.generate(&mut conversation, request, &Silent, |token| {
        text.push(token);
        Ok(())
    });
    let (generation, digest) = (generation.unwrap(), engine.digest(&conversation.sequence));
    (
        (text, generation.finish, digest.unwrap()),
        generation.drafts,
    )
}

fn request(prompt: &[u32], sampling: Sampling, limit: Option<usize>) -> Request<'_> {
    Request {
        repetition_penalty: None,
        prompt,
        sampling,
        stop_tokens: &[],
        limit,
    }
}

#[test]
fn text_and_state_are_the_same_in_every_mode_however_the_answer_ends() {
    let [a, b, rare] = support::FAVOURITES;
    let prompt = [a, b, rare, b, a, rare, a, a, rare, b, b, rare, a];
    let mut requests = vec![request(&prompt, GREEDY, None), request(&prompt, HOT, None)];
    let stop_tokens = &[rare];
    for seed in 0..12 {
        let sampling = Sampling { seed, ..HOT };
        requests.push(request(&prompt, sampling, Some(2 + seed as usize)));
        requests.push(Request {
            stop_tokens,
            ..request(&prompt, sampling, None)
        });
    }
    for gguf in [support::qwen35_mtp(), support::step35_mtp()].map(support::repetitive) {
        let engine = |draft| on_the_cpu(plan_of(&gguf, draft).unwrap(), alone(draft));
        let mut plain = engine(Draft::None);
        let expected: Vec<_> = requests.iter().map(|it| answer(&mut plain, it).0).collect();
        for draft in [Draft::Ngram, Draft::Mtp] {
            let (mut engine, mut total) = (engine(draft), DraftStatistics::default());
            for (request, expected) in requests.iter().zip(&expected) {
                let (result, drafts) = answer(&mut engine, request);
                assert_eq!(&result, expected);
                total += drafts;
            }
            let DraftStatistics {
                verified, accepted, ..
            } = total;
            assert!((10..verified).contains(&accepted), "{draft:?}: {total:?}");
        }
    }
}

/// An engine with drafts has kernels of its own for them, which must round as plain decode's do.
fn drafts_change_no_bit(rig: &Rig) {
    let (gguf, prompt) = (support::qwen35_moe_mtp(), tokens(3, 5));
    let request = request(&prompt, HOT, Some(10));
    let [(plain, _), (drafted, drafts)] = [Draft::None, Draft::Mtp].map(|draft| {
        let graph = plan_of(&gguf, draft).unwrap();
        answer(&mut on_the_device(rig, &graph, alone(draft)), &request)
    });
    assert!(plain == drafted && drafts.accepted > 0, "{drafts:?}");
}

#[test]
#[ignore = "needs a GPU"]
fn tuned_twins_of_every_variant_change_no_bit_on_the_gpu() {
    let (rig, gguf, prompt) = (Rig::gpu(), support::step35_mtp(), tokens(3, 5));
    let cache = tempfile::tempdir().unwrap();
    for name in ["dp4a", "mma", "row", "v", "w8h2v"] {
        let mut options = options(Effort::Quick);
        let variant = rig.specs.variants().iter().find(|it| it.name == name);
        let forced = |&operation: &Operation| (operation, variant.unwrap().clone());
        options.forced = variant.unwrap().operations.iter().map(forced).collect();
        // The first engine tunes the variant, and the others find it stored.
        let [cold, warm, plain] = [Draft::Mtp, Draft::Mtp, Draft::None].map(|draft| {
            let (graph, capacity) = (plan_of(&gguf, draft).unwrap(), alone(draft));
            let tuner = &mut rig.tuner(&options, cache.path());
            let backend = GpuBackend::new(rig.device.clone(), tuner, &graph, capacity).unwrap();
            let mut engine = Engine::new(Box::new(backend), capacity.draft);
            answer(&mut engine, &request(&prompt, HOT, None))
        });
        assert!(
            cold == warm && warm.0 == plain.0 && warm.1.accepted > 0,
            "{name}"
        );
    }
}

#[test]
fn sequences_draft_together_as_they_do_alone() {
    let capacity = Capacity {
        draft: Draft::Mtp,
        ..CAPACITY
    };
    let mut engine = on_the_cpu(
        plan_of(&support::step35_mtp(), Draft::Mtp).unwrap(),
        capacity,
    );
    let mut steps = |lengths: &[usize]| {
        // Through a capture, which must hold what drafts start from.
        let start = |&length: &usize| {
            let sequence = prefilled(&mut engine, &tokens(length, 6));
            let capture = (lengths.len() > 1).then(|| engine.capture(&sequence).unwrap());
            match capture {
                Some(capture) => {
                    drop(sequence);
                    drop(prefilled(&mut engine, &tokens(9, 0)));
                    engine.restore(&capture).unwrap()
                }
                None => sequence,
            }
        };
        let mut sequences: Vec<_> = lengths.iter().map(start).collect();
        let mut results = vec![vec![vec![1]]; lengths.len()];
        for _ in 0..20 {
            let mut turns: Vec<Turn> = (sequences.iter_mut().zip(&results))
                .map(|(sequence, steps)| Turn {
                    sampling: HOT,
                    ..turn(sequence, *steps.concat().last().unwrap())
                })
                .collect();
            let all = engine.forced_round(&mut turns, 2, None).unwrap();
            for (steps, drawn) in results.iter_mut().zip(all) {
                steps.push(drawn.tokens);
            }
        }
        results
    };
    assert_eq!(steps(&[5, 62]), [steps(&[5]), steps(&[62])].concat());
}

#[test]
fn sampling_through_a_draft_keeps_the_distribution() {
    const TRIALS: u64 = 2000;
    let graph = plan_of(&support::qwen35(), Draft::Ngram).unwrap();
    let mut engine = on_the_cpu(graph, CAPACITY);
    let start = prefilled(&mut engine, &tokens(4, 8));
    let start = engine.capture(&start).unwrap();
    // The three likeliest tokens after `tokens`, with their chances.
    let mut likeliest = |tokens: &[u32]| {
        let mut sequence = engine.restore(&start).unwrap();
        (engine.decode(&mut [(&mut sequence, tokens)], Output::Logits)).unwrap();
        let logits = engine.logits().unwrap();
        let odds = logits[logits.len() - VOCABULARY..]
            .iter()
            .map(|&it| f64::from(it).exp());
        let mut ranked: Vec<(u32, f64)> = (0..).zip(odds).collect();
        ranked.sort_by(|a, b| b.1.total_cmp(&a.1));
        let total: f64 = ranked[..3].iter().map(|it| it.1).sum();
        [0, 1, 2].map(|rank| (ranked[rank].0, ranked[rank].1 / total))
    };
    let pairs: Vec<([u32; 2], f64)> = (likeliest(&[1]).into_iter())
        .flat_map(|(a, p)| likeliest(&[1, a]).map(|(b, q)| ([a, b], p * q)))
        .collect();

    let (draft, mut counts) = (pairs[0].0, [0.0; 9]);
    for seed in 0..TRIALS {
        let (mut sequence, mut text) = (engine.restore(&start).unwrap(), vec![1]);
        while text.len() < 3 {
            let mut turn = turn(&mut sequence, text[text.len() - 1]);
            (turn.sampling.top_k, turn.sampling.seed) = (3, seed);
            let drawn = engine.verify(&mut [turn], &[&draft[text.len() - 1..]]);
            text.extend(&drawn.unwrap()[0].tokens);
        }
        counts[pairs.iter().position(|it| it.0 == text[1..3]).unwrap()] += 1.0;
    }
    let expected = pairs.iter().map(|it| it.1 * TRIALS as f64);
    let chi_squared: f64 = expected.zip(counts).map(|(e, n)| (n - e).powi(2) / e).sum();
    // One true distribution in a thousand exceeds this, with 8 degrees of freedom.
    assert!(chi_squared < 26.12, "{chi_squared} from {counts:?}");
}

#[test]
fn drafts_stop_while_they_miss_and_return_once_they_would_be_right() {
    let graph = plan_of(&support::llama(), Draft::Ngram).unwrap();
    let mut engine = on_the_cpu(graph, CAPACITY);
    let mut sequence = prefilled(&mut engine, &[7, 8, 7, 8]);
    let mut step = |token| {
        let turn = Turn {
            sampling: GREEDY,
            ..turn(&mut sequence, token)
        };
        engine.step(&mut [turn]).unwrap().remove(0)
    };
    // The model's own tokens are thrown away, so it never draws the ones that repeat.
    let lengths = Vec::from_iter((0..20).map(|it| step(7 + it % 2).drafts.verified));
    assert!(lengths[0] > 0 && lengths[12..] == [0; 8], "{lengths:?}");
    // Left to itself, it soon runs in a circle.
    let (mut token, mut longest) = (7, 0);
    while longest < 3 {
        let drawn = step(token);
        (token, longest) = (drawn.tokens[drawn.drafts.accepted], drawn.drafts.accepted);
    }
}

/// As in `tests/golden/tiny_models.py`.
const TEXT: [u32; HELD + 3] = [74, 157, 69, 160, 5, 110, 87, 106, 240, 179, 37, 61, 18, 64];
const HELD: usize = 11;

/// The logits of three draft steps after `HELD` tokens, which go through prefill, plain decode,
/// and a step with a draft that is partly wrong.
fn draft_logits(backend: &mut dyn Backend) -> Vec<f32> {
    let mut rows = rows(&TEXT, &[0]);
    let own = rows.clone();
    let draft = |backend: &mut dyn Backend, step, row: Row| {
        let blocks = backend.draft_blocks().unwrap();
        (blocks.draft(step, false, &[row], &[GREEDY.into()])).unwrap();
    };
    rows[HELD].token ^= 1;
    backend
        .run(Phase::Prefill, &rows[..7], Output::Nothing)
        .unwrap();
    backend
        .run(Phase::Decode, &rows[7..8], Output::Logits)
        .unwrap();
    draft(backend, 0, rows[8]);
    backend
        .run(Phase::Decode, &rows[8..=HELD], Output::Logits)
        .unwrap();
    backend.take_back(0, 1).unwrap();
    let step = |(step, row): (usize, &Row)| {
        draft(backend, step, *row);
        backend.logits().unwrap()
    };
    own[HELD..].iter().enumerate().flat_map(step).collect()
}

fn on_the_cpu_with(graph: Graph, activations: Activations) -> Vec<f32> {
    draft_logits(&mut CpuBackend::new(graph, alone(Draft::Mtp), activations).unwrap())
}

/// Sums in another order may round a cached key or value to the next `f16`.
const TOLERANCE: f32 = 3e-3;

#[test]
fn mtp_logits_match_the_numpy_reference_from_both_kinds_of_file() {
    for (name, gguf) in golden::with_mtp() {
        let logits = on_the_cpu_with(plan_of(&gguf, Draft::Mtp).unwrap(), Activations::F32);
        assert!(largest_gap(&logits, &golden_logits(name)) < TOLERANCE);

        let (mut folder, directory) = (Folder::of(&gguf), tempfile::tempdir().unwrap());
        if folder.config["model_type"] == "step3p5" {
            for key in [
                "layer_types",
                "rope_theta",
                "partial_rotary_factors",
                "swiglu_limits",
                "swiglu_limits_shared",
            ] {
                let values = folder.config[key].as_array_mut().unwrap();
                values.resize(5, values[1].clone());
            }
            folder.config["num_nextn_predict_layers"] = json!(3);
        } else {
            folder.config["mtp_num_hidden_layers"] = json!(1);
        }
        folder.write(&directory);
        let graph = plan_at(directory.path(), Draft::Mtp).unwrap();
        assert!(largest_gap(&on_the_cpu_with(graph, Activations::F32), &logits) < TOLERANCE);
    }
}

#[test]
#[ignore = "needs a GGUF in MTP_MODEL, and Python with numpy and gguf"]
fn a_real_models_mtp_logits_match_the_numpy_reference() {
    let path = std::env::var("MTP_MODEL").expect("MTP_MODEL names a GGUF with MTP blocks");
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/golden/mtp.py");
    let text = TEXT.map(|token| token.to_string());
    let lists = [text[..HELD].join(","), text[HELD..].join(",")];
    let output = Command::new("python3")
        .args([script, &path])
        .args(lists)
        .output()
        .unwrap();
    let log = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{log}");
    let expected = output
        .stdout
        .as_chunks()
        .0
        .iter()
        .copied()
        .map(f32::from_le_bytes);
    let graph = plan_at(path.as_ref(), Draft::Mtp).unwrap();
    let gap = largest_gap(
        &on_the_cpu_with(graph, Activations::F32),
        &Vec::from_iter(expected),
    );
    assert!(gap < TOLERANCE, "{gap}");
}

fn mtp_agrees_with_the_cpu(rig: &Rig) {
    for (_, gguf) in &golden::with_mtp()[1..] {
        let graph = || plan_of(gguf, Draft::Mtp).unwrap();
        let got = draft_logits(&mut models::open(rig, &graph(), alone(Draft::Mtp)).unwrap());
        let [exact, rounded] =
            [Activations::F32, Activations::Int8].map(|it| on_the_cpu_with(graph(), it));
        let [exact, rounded, got] = [exact, rounded, got].map(|it| {
            it.chunks(VOCABULARY)
                .map(<[f32]>::to_vec)
                .collect::<Vec<_>>()
        });
        let allowed = 2.0 * models::median_divergence(&exact, &rounded) + 1e-4;
        assert!(models::median_divergence(&exact, &got) <= allowed);
    }
}

#[test]
fn mtp_needs_a_block_and_its_tensors() {
    for gguf in [support::llama(), support::qwen35()] {
        assert_error(plan_of(&gguf, Draft::Mtp), "--draft ngram works with any");
    }
    let mut gguf = support::qwen35_mtp();
    gguf.tensors.remove("blk.2.nextn.eh_proj.weight");
    assert_error(
        plan_of(&gguf, Draft::Mtp),
        "blk.2.nextn.eh_proj.weight is missing",
    );
}

on_both! {
    twins: drafts_change_no_bit();
    mtp: mtp_agrees_with_the_cpu();
}
