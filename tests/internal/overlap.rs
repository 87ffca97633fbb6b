//! Kernels that overlap, and poll for each other's results, give the bits of kernels that run in turn.

use super::models::{capacity_for, logits_of, open, plan_of};
use super::rig::Rig;
use super::support;
use crate::codegen::UNWRITTEN;
use crate::spec::Specs;

/// The logits, and how many bytes a step polled for if it had so much `room` for them. It has left
/// them as it found them.
fn logits(
    (rig, gguf): (&Rig, &support::Gguf),
    room: Option<usize>,
    [sequences, steps]: [usize; 2],
) -> (Vec<Vec<f32>>, usize) {
    let (plan, prompts) = (plan_of(rig, gguf), vec![1; sequences]);
    let mut backend = open(rig, &plan, capacity_for(&prompts, steps)).unwrap();
    if let Some(room) = room {
        backend.limit_polled_bytes(room);
        backend.poll_everywhere();
    }
    let logits = logits_of(&mut backend, plan.vocabulary(), &prompts, steps);
    let polled = backend.polled_bytes(sequences).unwrap();
    assert!(polled.is_empty() == room.is_none() && polled.iter().all(|&it| it == UNWRITTEN));
    (logits, polled.len())
}

/// Also where only some of the values find a place.
fn polling_changes_no_bit(rig: &Rig, size: [usize; 2]) {
    let gguf = support::qwen35_moe();
    let within = |room| logits((rig, &gguf), room, size);
    let ((waiting, _), (polling, all)) = (within(None), within(Some(usize::MAX)));
    assert!(waiting == polling);
    let (mixed, some) = within(Some(all / 2));
    assert!(waiting == mixed && some <= all / 2);
}

#[test]
fn polling_changes_no_bit_in_the_emulator() {
    polling_changes_no_bit(&Rig::emulated(), [1, 2]);
}

#[test]
#[ignore = "needs a GPU"]
fn a_few_steps_poll_for_the_sanitizer_on_the_gpu() {
    polling_changes_no_bit(&Rig::gpu(), [3, 4]);
}

/// A load on the wrong side of a wait shows here, however rarely it loses the race.
#[test]
#[ignore = "needs a GPU"]
fn ten_thousand_steps_are_the_same_with_and_without_overlap_and_polling_on_the_gpu() {
    let (overlapping, folder) = (Rig::gpu(), tempfile::tempdir().unwrap());
    let arch = &overlapping.device.info().arch;
    let features = Vec::from_iter(arch.features.iter().filter(|it| *it != "dependent_launch"));
    let spec = format!(
        "version = 1\nname = '{}'\nfeatures = {features:?}\nshared_bytes_per_block = {}\ntypical_sms = 1",
        arch.name, arch.shared_bytes_per_block
    );
    std::fs::create_dir(folder.path().join("archs")).unwrap();
    std::fs::write(folder.path().join("archs/serial.toml"), spec).unwrap();
    let serial = Rig::gpu_with(Specs::load(Some(folder.path())).unwrap());
    assert!(!serial.device.info().arch.has("dependent_launch"));
    for gguf in [support::qwen35_moe(), support::step35()] {
        for size in [[1, 10_000], [3, 10_000]] {
            let in_turn = logits((&serial, &gguf), None, size).0;
            for room in [None, Some(usize::MAX)] {
                assert!(logits((&overlapping, &gguf), room, size).0 == in_turn);
            }
        }
    }
}
