//! Captures, rollback and the state digest, on the CPU and the CUDA back ends.

use super::families::folder_of;
use super::models::{self, on_both, plan_of};
use super::plans::{GREEDY, plan_of_folder};
use super::rig::Rig;
use super::support::{self, Gguf, VOCABULARY};
use crate::backend::cpu::{Activations, CpuBackend};
use crate::backend::{Backend, Capacity, Draft, KvType, Output, PAGE, Phase, Row};
use crate::engine::{Engine, Request, Sequence, Turn};
use crate::kernels::from_device;
use crate::ops::Graph;
use crate::report::Silent;
use crate::sampling::Sampling;
use crate::state_digest::{StateDigest, StatePart};

/// Two sequences, a capture, and room for drafts.
pub const CAPACITY: Capacity = Capacity {
    context: Some(3 * PAGE),
    sequences: 2,
    kv: KvType::F16,
    captures: 1,
    draft: Draft::Ngram,
    pool: None,
    serves_many: true,
};

/// Dense, recurrent and windowed.
fn models() -> [Gguf; 3] {
    [support::llama(), support::qwen35_moe(), support::step35()]
}

/// With a short convolution, with Mamba-2, and with n-grams and a dilated convolution.
pub fn other_recurrences() -> [Graph; 3] {
    ["lfm2", "nemotron_h", "qwen4_exp_text"].map(|it| plan_of_folder(&folder_of(it)).unwrap())
}

pub fn on_the_cpu(plan: Graph, capacity: Capacity) -> Engine {
    let backend = CpuBackend::new(plan, capacity, Activations::Int8).unwrap();
    Engine::new(Box::new(backend), capacity.draft)
}

pub fn on_the_device(rig: &Rig, plan: &Graph, capacity: Capacity) -> Engine {
    let backend = models::open(rig, plan, capacity).unwrap();
    Engine::new(Box::new(backend), capacity.draft)
}

pub fn tokens(count: usize, seed: u64) -> Vec<u32> {
    let mut rng = fastrand::Rng::with_seed(seed);
    (0..count).map(|_| rng.u32(..VOCABULARY as u32)).collect()
}

pub fn prefilled(engine: &mut Engine, prompt: &[u32]) -> Sequence {
    let mut sequence = engine.sequence();
    (engine.prefill(&mut sequence, prompt, Output::Logits, &Silent)).unwrap();
    sequence
}

pub fn turn(sequence: &mut Sequence, token: u32) -> Turn<'_> {
    Turn {
        adjuster: None,
        guide: None,
        sequence,
        token,
        sampling: Sampling {
            temperature: 1.0,
            ..GREEDY
        },
        most: usize::MAX,
        stop_tokens: &[],
    }
}

/// The text from token 1 on, and the digest after each of `steps` plain steps.
fn plain(engine: &mut Engine, sequence: &mut Sequence, steps: usize) -> (Vec<u32>, Vec<String>) {
    let (mut text, mut digests) = (vec![1], Vec::new());
    for step in 0..steps {
        let drawn = engine.verify(&mut [turn(sequence, text[step])], &[&[]]);
        text.extend(&drawn.unwrap()[0].tokens);
        digests.push(engine.digest(sequence).unwrap());
    }
    (text, digests)
}

pub fn rolls_back_and_restores(mut engine: Engine) {
    // The first draft crosses the end of a page, and the capture is within one.
    let mut first = prefilled(&mut engine, &tokens(PAGE - 2, 1));
    let capture = engine.capture(&first).unwrap();
    let (text, digests) = plain(&mut engine, &mut first, 13);
    drop(first);

    // A digest settles a draft, so the runs that take none leave that to the next step.
    for (accepted, digested) in [([0, 1, 2, 3], true), ([2, 3, 1, 0], false)] {
        let [mut first, mut second] = [(); 2].map(|()| engine.restore(&capture).unwrap());
        let mut at = 0;
        for (step, accepted) in accepted.into_iter().enumerate() {
            let mut draft = text[at + 1..][..3].to_vec();
            (draft[accepted..].iter_mut()).for_each(|it| *it = (*it + 1) % VOCABULARY as u32);
            let mut turns = [turn(&mut second, text[step]), turn(&mut first, text[at])];
            let drawn = engine.verify(&mut turns, &[&[], &draft]).unwrap();
            assert_eq!(drawn[1].tokens, text[at + 1..][..=accepted]);
            at += accepted + 1;
            if digested || step == 3 {
                assert_eq!(engine.digest(&first).unwrap(), digests[at - 1]);
                assert_eq!(engine.digest(&second).unwrap(), digests[step]);
            }
        }
        assert!(engine.take_back(&mut second, 1).is_err());
    }

    // A capture holds the drafts that were kept just before it.
    let mut first = engine.restore(&capture).unwrap();
    drop(capture);
    let draft = [text[1], text[2], (text[3] + 1) % VOCABULARY as u32];
    (engine.verify(&mut [turn(&mut first, 1)], &[&draft])).unwrap();
    let capture = engine.capture(&first).unwrap();
    let mut second = engine.restore(&capture).unwrap();
    for sequence in [&mut second, &mut first] {
        (engine.verify(&mut [turn(sequence, text[3])], &[&[]])).unwrap();
        assert_eq!(engine.digest(sequence).unwrap(), digests[3]);
    }

    // So does a sequence that is set aside while another runs.
    let draft = [text[5], (text[6] + 1) % VOCABULARY as u32];
    (engine.verify(&mut [turn(&mut first, text[4])], &[&draft])).unwrap();
    let swapped = engine.swap_out(&mut first).unwrap();
    drop(second);
    drop(prefilled(&mut engine, &tokens(PAGE + 1, 4)));
    engine.swap_in(&mut first, swapped).unwrap();
    (engine.verify(&mut [turn(&mut first, text[6])], &[&[]])).unwrap();
    assert_eq!(engine.digest(&first).unwrap(), digests[6]);
}

#[test]
fn forced_drafts_and_captures_leave_the_digest_of_plain_decode_on_the_cpu() {
    let rig = Rig::emulated();
    for (gguf, kv) in models().iter().zip([KvType::Q8, KvType::F16, KvType::F16]) {
        rolls_back_and_restores(on_the_cpu(plan_of(&rig, gguf), Capacity { kv, ..CAPACITY }));
    }
    for graph in other_recurrences() {
        rolls_back_and_restores(on_the_cpu(graph, CAPACITY));
    }
}

fn rolls_back_and_restores_on(rig: &Rig) {
    for (gguf, kv) in models().iter().zip([KvType::Q8, KvType::F16, KvType::F16]) {
        let capacity = Capacity { kv, ..CAPACITY };
        rolls_back_and_restores(on_the_device(rig, &plan_of(rig, gguf), capacity));
    }
}

/// A wide step leaves DeltaNet's updates pending, unless a sequence is new, has drafts, or has kept some.
fn a_crowd_leaves_the_digests_of_plain_decode(rig: &Rig) {
    const CROWD: usize = 11;
    let capacity = Capacity {
        sequences: CROWD,
        ..CAPACITY
    };
    let engine = &mut on_the_device(rig, &plan_of(rig, &support::qwen35_moe()), capacity);
    let (text, digests) = {
        let mut alone = engine.sequence();
        plain(engine, &mut alone, 10)
    };
    assert!(text[2..].iter().any(|&it| it != text[1]));
    let mut crowd = Vec::from_iter((0..CROWD).map(|_| (engine.sequence(), 0)));
    for step in 0..4 {
        let present = &mut crowd[..(CROWD - 2 + step).min(CROWD)];
        let drafts = Vec::from_iter(present.iter().enumerate().map(|(index, (_, at))| {
            let mut draft = text[at + 1..][..[0, 0, 2][(index + step / 2) % 3]].to_vec();
            (draft.iter_mut().skip(1)).for_each(|it| *it = (*it + 1) % VOCABULARY as u32);
            draft
        }));
        let mut turns = Vec::from_iter(present.iter_mut().map(|(it, at)| turn(it, text[*at])));
        let drafts = Vec::from_iter(drafts.iter().map(Vec::as_slice));
        let drawn = engine.verify(&mut turns, &drafts).unwrap();
        for ((_, at), drawn) in present.iter_mut().zip(drawn) {
            assert_eq!(drawn.tokens, text[*at + 1..][..drawn.tokens.len()]);
            *at += drawn.tokens.len();
        }
    }
    for (sequence, at) in &crowd {
        assert_eq!(engine.digest(sequence).unwrap(), digests[at - 1]);
    }
}

fn other_recurrences_roll_back_and_restore_on(rig: &Rig) {
    for graph in other_recurrences() {
        rolls_back_and_restores(on_the_device(rig, &graph, CAPACITY));
    }
}

/// One sequence fills its only page, so that every stored byte is live.
const ONE_PAGE: Capacity = Capacity {
    context: Some(PAGE),
    sequences: 1,
    kv: KvType::F16,
    captures: 0,
    draft: Draft::None,
    pool: None,
    serves_many: false,
};

/// `flip(backend, part, share)` flips a bit that far through a part, if there is such a part.
fn every_part_counts<B: Backend>(mut backend: B, flip: impl Fn(&mut B, usize, f64) -> bool) {
    let row = |(position, token)| Row {
        token,
        position,
        pages: &[0],
        slot: 0,
        is_long: false,
    };
    let rows: Vec<Row> = tokens(PAGE, 2).into_iter().enumerate().map(row).collect();
    backend
        .run(Phase::Decode, &rows[..1], Output::Nothing)
        .unwrap();
    backend
        .run(Phase::Prefill, &rows[1..], Output::Logits)
        .unwrap();
    let digest = |backend: &mut B| {
        let mut digest = StateDigest::new(PAGE);
        (backend.digest(&rows[PAGE - 1], Some(0), &mut digest)).unwrap();
        digest.finish()
    };
    let (original, mut part) = (digest(&mut backend), 0);
    while flip(&mut backend, part, 0.0) {
        flip(&mut backend, part, 0.0);
        for share in [0.0, 0.31, 0.5, 0.87, 1.0] {
            flip(&mut backend, part, share);
            assert_ne!(digest(&mut backend), original, "part {part} at {share}");
            flip(&mut backend, part, share);
        }
        part += 1;
    }
    // Logits, the hidden row, and two layers.
    assert!(part >= 4 && digest(&mut backend) == original);
}

#[test]
fn one_flipped_bit_changes_the_digest_on_the_cpu() {
    for gguf in &models()[..2] {
        let plan = plan_of(&Rig::emulated(), gguf);
        let backend = CpuBackend::new(plan, ONE_PAGE, Activations::Int8).unwrap();
        every_part_counts(backend, |backend, part, share| {
            let part = backend.stored().into_iter().nth(part);
            part.map(|it| it[((it.len() - 1) as f64 * share) as usize] ^= 1)
                .is_some()
        });
    }
}

fn one_flipped_bit_changes_the_digest(rig: &Rig) {
    for gguf in &models()[..2] {
        let backend = models::open(rig, &plan_of(rig, gguf), ONE_PAGE).unwrap();
        every_part_counts(backend, |backend, part, share| {
            let Some(&(address, bytes)) = backend.stored().get(part) else {
                return false;
            };
            let at = address + ((bytes - 1) as f64 * share) as u64;
            let byte = from_device::<u8>(&*rig.device, at, 1).unwrap()[0];
            rig.device.write(at, &[byte ^ 1]).unwrap();
            true
        });
    }
}

#[test]
fn the_digest_frames_its_parts_as_documented() {
    let mut digest = StateDigest::new(3);
    digest.add(StatePart::Logits, None);
    digest.add(StatePart::Kv, Some(b"ab"));
    let bytes = b"\x03\0\0\0\0\0\0\0\x01\0\x03\x01\x02\0\0\0\0\0\0\0ab";
    let expected = <sha2::Sha256 as sha2::Digest>::digest(bytes);
    assert_eq!(digest.finish(), format!("{expected:x}"));
}

#[test]
fn captures_are_limited_and_counted_in_the_memory_plan() {
    let rig = Rig::emulated();
    for gguf in &models()[1..] {
        let plan = plan_of(&rig, gguf);
        let planned = |captures| {
            let capacity = Capacity {
                captures,
                ..CAPACITY
            };
            let footprint = crate::backend::gpu::footprint(&plan, capacity).unwrap();
            footprint.kv + footprint.state
        };
        let backend = models::open(&rig, &plan, CAPACITY).unwrap();
        let allocated: usize = backend.stored().iter().map(|&(_, bytes)| bytes).sum();
        assert!(allocated == planned(1) && planned(1) > planned(0));

        let mut engine = on_the_cpu(plan, CAPACITY);
        let sequence = prefilled(&mut engine, &[1, 2]);
        let held = [(); 2].map(|()| engine.capture(&sequence).unwrap());
        let refusal = engine.capture(&sequence).err().unwrap().to_string();
        assert!(refusal.contains("all 3 slots") && !engine.has_free_slot());
        drop(held);
        assert!(engine.has_free_slot());
    }
}

#[test]
fn a_chat_with_recurrent_or_windowed_layers_goes_on_from_its_capture() {
    let (rig, text) = (Rig::emulated(), tokens(400, 3));
    let capacity = Capacity {
        context: Some(400),
        captures: 1,
        ..Capacity::default()
    };
    let answer = |engine: &mut Engine, conversation: &mut _, prompt: &[u32]| {
        let request = Request {
            repetition_penalty: None,
            prompt,
            sampling: GREEDY,
            stop_tokens: &[],
            limit: Some(3),
        };
        let generation = engine.generate(conversation, &request, &Silent, |_| Ok(()));
        prompt.len() - generation.unwrap().prefilled
    };
    let mut other_ending = text[..340].to_vec();
    other_ending[195] ^= 1;
    let turns = [
        (&text[..150], 0),
        (&text[..150], 128),
        (&text[..200], 128),
        (&other_ending, 128),
        (&other_ending[..330], 320),
        (&text[..300], 0),
    ];
    for gguf in &models()[1..] {
        let mut engine = on_the_cpu(plan_of(&rig, gguf), capacity);
        let mut chat = engine.conversation();
        for (prompt, cached) in turns {
            assert_eq!(answer(&mut engine, &mut chat, prompt), cached);
            let capacity = Capacity {
                captures: 0,
                ..capacity
            };
            let mut cold = on_the_cpu(plan_of(&rig, gguf), capacity);
            let mut fresh = cold.conversation();
            answer(&mut cold, &mut fresh, prompt);
            let expected = cold.digest(&fresh.sequence).unwrap();
            assert_eq!(engine.digest(&chat.sequence).unwrap(), expected);
        }
    }
}

on_both! {
    forced_drafts: rolls_back_and_restores_on();
    other_recurrences: other_recurrences_roll_back_and_restore_on();
    crowd: a_crowd_leaves_the_digests_of_plain_decode();
    flipped_bits: one_flipped_bit_changes_the_digest();
}

#[test]
#[ignore = "needs a GPU"]
fn tuning_leaves_no_trace_in_the_state_on_the_gpu() {
    let (rig, cache) = (Rig::gpu(), tempfile::tempdir().unwrap());
    let (plan, options) = (
        plan_of(&rig, &support::qwen35_moe()),
        super::rig::options(crate::tune::Effort::Quick),
    );
    let [cold, warm] = [(); 2].map(|()| {
        let tuner = &mut rig.tuner(&options, cache.path());
        let backend =
            crate::backend::gpu::GpuBackend::new(rig.device.clone(), tuner, &plan, CAPACITY);
        let mut engine = Engine::new(Box::new(backend.unwrap()), CAPACITY.draft);
        let mut sequence = prefilled(&mut engine, &tokens(70, 1));
        engine
            .decode(&mut [(&mut sequence, &[5])], Output::Logits)
            .unwrap();
        engine.digest(&sequence).unwrap().to_string()
    });
    assert_eq!(cold, warm);
}
