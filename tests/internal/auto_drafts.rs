//! What `--draft auto` may cost: time while its drafts miss, and memory.

use std::collections::BTreeSet;

use serde_json::json;

use super::checkpoint::SPECS;
use super::drafts::plan_of;
use super::plans::GREEDY;
use super::rig::Rig;
use super::scheduler::{Extras, ask, run, submit, submit_with};
use super::state::{CAPACITY, on_the_cpu, on_the_device, prefilled, tokens, turn};
use super::support;
use crate::backend::gpu::{Budget, Partition, footprint, with_affordable_drafts};
use crate::backend::{Capacity, Draft, MOST_DRAFTING_SEQUENCES, PAGE};
use crate::compile::fuse;
use crate::engine::{DraftStatistics, Engine, Scheduler, Sequence, Turn};
use crate::model;
use crate::ops::Graph;
use crate::report::Silent;
use crate::spec::model::FileKind;

const AUTO: Capacity = Capacity {
    draft: Draft::Auto,
    ..CAPACITY
};

fn with_a_block() -> Graph {
    plan_of(&support::qwen35_moe_mtp(), Draft::Mtp).unwrap()
}

/// A random block hardly ever guesses a greedy draw, and no token recurs.
fn miss(engine: &mut Engine, sequences: &mut [&mut Sequence], token: u32) -> DraftStatistics {
    let greedy = |sequence| Turn {
        sampling: GREEDY,
        ..turn(sequence, token)
    };
    let mut turns = Vec::from_iter(sequences.iter_mut().map(|it| greedy(&mut **it)));
    engine.step(&mut turns).unwrap().remove(0).drafts
}

#[test]
fn blocks_that_miss_are_given_up_and_tried_again_rarely() {
    let mut engine = on_the_cpu(with_a_block(), AUTO);
    let (mut drafts, mut filled, mut trials) = (DraftStatistics::default(), 0, 0);
    for _ in 0..8 {
        let (mut sequence, before) = (prefilled(&mut engine, &[200]), drafts.rounds);
        for token in 0..128 {
            drafts += miss(&mut engine, &mut [&mut sequence], token);
            filled += usize::from(sequence.has_blocks());
        }
        trials += usize::from(drafts.rounds > before);
    }
    // At the costs that an engine assumes.
    let loss = (0.23 * drafts.verified as f32 + 0.03 * filled as f32) / 1024.0;
    assert!(
        trials > 1 && loss < 0.02,
        "{trials} trials, {drafts:?}, {filled} filled"
    );
}

#[test]
fn the_blocks_run_beside_a_sequence_that_has_skipped_whole_pages_of_them() {
    let mut engine = on_the_cpu(
        with_a_block(),
        Capacity {
            context: Some(8 * PAGE),
            ..AUTO
        },
    );
    let mut old = prefilled(&mut engine, &[200]);
    for step in 0..400 {
        miss(&mut engine, &mut [&mut old], step % 256);
    }
    let mut new = prefilled(&mut engine, &[200]);
    let drafts = miss(&mut engine, &mut [&mut new, &mut old], 1);
    assert!(drafts.verified > 0 && !old.has_blocks());
}

#[test]
fn steps_run_ahead_again_once_drafts_have_missed() {
    let engine = on_the_device(&Rig::emulated(), &with_a_block(), AUTO);
    let mut scheduler = Scheduler::new(engine, Vec::new());
    submit_with(&mut scheduler, &[200], |job| job.sampling.temperature = 0.3);
    let ahead = Vec::from_iter((0..30).map(|_| scheduler.step().unwrap() && scheduler.is_ahead()));
    let count = ahead.iter().filter(|&&it| it).count();
    assert!(!ahead[0] && count >= 15, "{ahead:?}");
}

#[test]
fn a_wide_step_has_no_drafts_and_captures_leave_a_lone_request_its_stash() {
    let count = MOST_DRAFTING_SEQUENCES + 1;
    let capacity = Capacity {
        draft: Draft::Mtp,
        ..Capacity::of_a_server(Some(count), Some(8 * PAGE), true)
    };
    let engine = on_the_cpu(with_a_block(), capacity);
    assert!(engine.room().stashes < engine.room().slots / 2);
    let mut scheduler = Scheduler::new(engine, Vec::new());
    let mut clients =
        Vec::from_iter((0..count).map(|_| submit(&mut scheduler, &[1], 4, Extras::None)));
    run(&mut scheduler, &mut clients);
    assert_eq!(scheduler.statistics().drafts.verified, 0);
    for seed in 0..count as u64 + 2 {
        let before = scheduler.statistics().drafts.verified;
        ask(&mut scheduler, &tokens(PAGE + 1, seed), 3, Extras::None);
        assert!(scheduler.statistics().drafts.verified > before, "{seed}");
    }
    assert!(scheduler.statistics().captures > count);
}

#[test]
fn without_recurrent_layers_a_request_in_any_slot_drafts() {
    let count = MOST_DRAFTING_SEQUENCES + 1;
    let capacity = Capacity {
        draft: Draft::Mtp,
        ..Capacity::of_a_server(Some(count), Some(PAGE), true)
    };
    let graph = plan_of(&support::step35_mtp(), Draft::Mtp).unwrap();
    let mut engine = on_the_cpu(graph, capacity);
    let mut sequences = Vec::from_iter((0..count).map(|_| prefilled(&mut engine, &[200])));
    assert!(miss(&mut engine, &mut [&mut sequences[count - 1]], 1).verified > 0);
}

#[test]
fn drafts_that_nobody_asked_for_take_only_memory_that_is_spare() {
    let file = SPECS
        .models()
        .iter()
        .find(|it| it.name == "qwen35")
        .unwrap();
    let settings = json!({ "vocab_size": 32000, "mtp_num_hidden_layers": 1 });
    let graph = fuse(&model::shapes_only(file, FileKind::Safetensors, &settings, &SPECS).unwrap());
    let bare = graph.without_drafter();
    // Whether it keeps the block, and any drafts.
    let outcome = |capacity: Capacity, bytes: usize| {
        let (cards, draft) = ([(0, Budget::of_size(bytes))], Draft::Auto);
        let Partition { parts } = Partition::new(&bare, capacity, &cards).ok()?;
        let auto = Capacity { draft, ..capacity };
        let (graph, partition) =
            with_affordable_drafts(graph.clone(), auto, &cards, &Silent).unwrap();
        let (with, without) = (partition.parts[0].plan.room, parts[0].plan.room);
        assert!(with.sequences == without.sequences && 8 * with.context >= 7 * without.context);
        Some((!graph.drafter.blocks.is_empty(), with.stashes > 0))
    };
    let server = Capacity::of_a_server(None, None, true);
    assert_eq!(outcome(server, 100 << 30), Some((true, true)));
    let alone = Capacity::default();
    let weights = footprint(&bare, alone).unwrap().weights;
    let sizes = (8..42).map(|it| weights + it * (120 << 20));
    let outcomes = BTreeSet::from_iter(sizes.filter_map(|it| outcome(alone, it)));
    assert_eq!(
        outcomes,
        [(false, false), (false, true), (true, true)].into()
    );
}
