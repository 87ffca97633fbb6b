//! Work that a batch shares takes fewer launches, and changes no bit.

use std::rc::Rc;

use super::clocked::Clocked;
use super::models::{capacity_for, logits_of, open, plan_of};
use super::plans::GREEDY;
use super::rig::{Rig, options};
use super::support::{self, Gguf, VOCABULARY};
use crate::backend::gpu::GpuBackend;
use crate::backend::{Backend, Capacity, Output, PAGE, Phase, Row};
use crate::ir::segments;
use crate::sampling::Draw;
use crate::spec::Specs;
use crate::state_digest::StateDigest;
use crate::tune::Effort;

fn logged(rig: &Rig) -> (Rig, Rc<Clocked>) {
    let device = Rc::new(Clocked::around(rig.device.clone(), |_| 0.0));
    (Rig::new(Specs::load(None).unwrap(), device.clone()), device)
}

fn count(launched: &[String], kernel: &str) -> usize {
    launched.iter().filter(|it| *it == kernel).count()
}

/// Reads prompts of these `lengths` in one chunk and then one by one, which must give the same. Gives
/// what the chunk launched.
fn read_together(rig: &Rig, gguf: &Gguf, lengths: &[usize]) -> Vec<String> {
    let (rig, device) = logged(rig);
    let capacity = capacity_for(lengths, lengths.iter().sum());
    let mut backend = open(&rig, &plan_of(&rig, gguf), capacity).unwrap();
    let pages = backend.room().context.div_ceil(PAGE);
    let pages = Vec::from_iter(0..(pages * lengths.len()) as u32);
    let tables = pages.chunks(pages.len() / lengths.len());
    let prompts = Vec::from_iter(
        tables
            .zip(lengths)
            .zip(0..)
            .map(|((pages, &length), slot)| {
                Vec::from_iter((0..length).map(|position| Row {
                    token: (7 * position as u32 + slot) % VOCABULARY as u32,
                    position,
                    pages,
                    slot,
                    is_long: false,
                }))
            }),
    );
    let mut read = |rows: &[Row]| {
        let lasts = Vec::from_iter(segments(rows).map(|it| rows[it.end - 1]));
        let draws = vec![Draw::from(GREEDY); lasts.len()];
        (backend.run(Phase::Prefill, rows, Output::Tokens(&draws))).unwrap();
        let logits = backend.logits().unwrap();
        let result = |(last, logits): (&Row, &[f32])| {
            let mut digest = StateDigest::new(0);
            backend.digest(last, None, &mut digest).unwrap();
            (logits.to_vec(), digest.finish())
        };
        Vec::from_iter(lasts.iter().zip(logits.chunks(VOCABULARY)).map(result))
    };
    let together = read(&prompts.concat());
    let launched = device.launched.take();
    assert!(together == Vec::from_iter(prompts.iter().flat_map(|it| read(it))));
    launched
}

fn prompts_of_one_chunk_share_their_launches(rig: &Rig) {
    let scans = |lengths| {
        count(
            &read_together(rig, &support::qwen35(), lengths),
            "delta_net_scan",
        )
    };
    assert_eq!(scans(&[37, 1, 2 * PAGE + 5, PAGE]), 1);
    // Each takes the scratch memory of 32 rows.
    assert!((2..30).contains(&scans(&[1; 30])));
    // The layer with a window needs a second launch for what its ring cannot take at once.
    let launched = read_together(rig, &support::step35(), &[37, 8 * PAGE + 5, 3]);
    assert_eq!(count(&launched, "append_heads"), 1 + 2);
}

/// Its first run is launched kernel by kernel, and its second is a replay.
fn a_wide_step_sorts_its_tokens_once_for_each_layer(rig: &Rig) {
    const PROMPTS: [usize; 40] = [1; 40];
    let (rig, device) = logged(rig);
    let capacity = Capacity {
        serves_many: true,
        ..capacity_for(&PROMPTS, 2)
    };
    let plan = plan_of(&rig, &support::qwen3_moe());
    let (cache, options) = (tempfile::tempdir().unwrap(), options(Effort::Off));
    let mut tuner = rig.tuner(&options, cache.path());
    // On a whole card, the defaults for so small a model would be matvecs.
    tuner.space.sms = 4;
    let mut backend = GpuBackend::new(rig.device.clone(), &mut tuner, &plan, capacity).unwrap();
    let alone = logits_of(&mut backend, VOCABULARY, &PROMPTS[..1], 2);
    let all = logits_of(&mut backend, VOCABULARY, &PROMPTS, 2);
    assert!(all.iter().step_by(PROMPTS.len()).eq(&alone));

    let launched = device.launched.take();
    let step = launched
        .rsplit(|it| it.starts_with("embed"))
        .next()
        .unwrap();
    assert_eq!(
        ["route_tokens", "sort_tokens"].map(|it| count(step, it)),
        [4, 2]
    );
}

#[test]
fn prompts_share_their_launches_in_the_emulator() {
    prompts_of_one_chunk_share_their_launches(&Rig::emulated());
}

#[test]
#[ignore = "needs a GPU"]
fn prompts_share_their_launches_for_the_sanitizer_on_the_gpu() {
    prompts_of_one_chunk_share_their_launches(&Rig::gpu());
}

#[test]
fn a_wide_step_sorts_once_in_the_emulator() {
    a_wide_step_sorts_its_tokens_once_for_each_layer(&Rig::emulated());
}

#[test]
#[ignore = "needs a GPU"]
fn a_wide_step_sorts_once_for_the_sanitizer_on_the_gpu() {
    a_wide_step_sorts_its_tokens_once_for_each_layer(&Rig::gpu());
}
