//! Work that a batch shares takes fewer launches, and changes no bit.

use std::rc::Rc;

use super::clocked::Clocked;
use super::models::{capacity_for, logits_of, open, plan_of};
use super::plans::GREEDY;
use super::rig::{Rig, options};
use super::support::{self, VOCABULARY};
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

/// One model has DeltaNet and attention, and the other attention with and without a window.
fn prompts_of_one_chunk_share_their_launches(rig: &Rig) {
    const LENGTHS: [usize; 4] = [37, 1, 2 * PAGE + 5, PAGE];
    let (rig, device) = logged(rig);
    for (gguf, kernel, layers) in [
        (support::qwen35(), "delta_net_scan", 1),
        (support::step35(), "append_heads", 2),
    ] {
        let capacity = capacity_for(&LENGTHS, 8 * PAGE);
        let mut backend = open(&rig, &plan_of(&rig, &gguf), capacity).unwrap();
        let tables = [0, 1, 2, 3].map(|it| [it, 4 + it, 8 + it]);
        let prompts = [0, 1, 2, 3].map(|slot: usize| {
            Vec::from_iter((0..LENGTHS[slot]).map(|position| Row {
                token: ((7 * position + slot) % VOCABULARY) as u32,
                position,
                pages: &tables[slot],
                slot: slot as u32,
                is_long: false,
            }))
        });
        let mut read = |rows: &[Row]| {
            device.launched.take();
            let lasts = Vec::from_iter(segments(rows).map(|it| rows[it.end - 1]));
            let draws = vec![Draw::from(GREEDY); lasts.len()];
            (backend.run(Phase::Prefill, rows, Output::Tokens(&draws))).unwrap();
            let digest = |last: &Row| {
                let mut digest = StateDigest::new(0);
                backend.digest(last, None, &mut digest).unwrap();
                digest.finish()
            };
            let digests = Vec::from_iter(lasts.iter().map(digest));
            (backend.logits().unwrap(), digests)
        };
        let (logits, digests) = read(&prompts.concat());
        assert_eq!(count(&device.launched.take(), kernel), layers);
        for (index, prompt) in prompts.iter().enumerate() {
            let own = logits[index * VOCABULARY..][..VOCABULARY].to_vec();
            let alone = read(prompt);
            assert!(alone.0 == own, "{kernel}, prompt {index}");
            assert_eq!(alone.1, digests[index..=index], "{kernel}");
        }
    }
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
