//! No load changes a request's logits, and a pool that is too small loses nothing.

use super::plans::plan_of;
use super::rig::Rig;
use super::scheduler::{Client, Extras, ask, submit};
use super::state::{on_the_cpu, on_the_device, prefilled, tokens};
use super::support::{self, Gguf, VOCABULARY};
use crate::backend::{Capacity, Draft, Output, PAGE};
use crate::engine::{Engine, Finish, Scheduler};

/// Dense, recurrent and windowed.
fn models() -> [Gguf; 3] {
    [support::llama(), support::qwen35_moe(), support::step35()]
}

/// The bits of a request's logits over five steps in the middle of so many others, and its digest.
/// That is longer than a wide step leaves updates of recurrent state pending.
fn logits_among(engine: &mut Engine, others: usize, is_swapped: bool) -> (Vec<u32>, String) {
    let (own, mut bits) = (others / 2, Vec::new());
    let prompt = |index: usize| match index == own {
        true => tokens(2 * PAGE - 1, 0),
        false => tokens(1 + index * index % 7, index as u64),
    };
    let mut sequences = Vec::from_iter((0..=others).map(|it| prefilled(engine, &prompt(it))));
    for token in [[5], [6], [7], [8], [9]] {
        if is_swapped {
            let swapped = engine.swap_out(&mut sequences[own]).unwrap();
            // This one writes over the pages that it left, and keeps them meanwhile.
            let _intruder = prefilled(engine, &tokens(PAGE + 9, 1));
            engine.swap_in(&mut sequences[own], swapped).unwrap();
        }
        let mut batch = Vec::from_iter(sequences.iter_mut().map(|it| (it, &token[..])));
        engine.decode(&mut batch, Output::Logits).unwrap();
        let logits = engine.logits().unwrap();
        bits.extend(
            logits[own * VOCABULARY..][..VOCABULARY]
                .iter()
                .map(|it| it.to_bits()),
        );
    }
    (bits, engine.digest(&sequences[own]).unwrap())
}

fn company_changes_no_bit(open: impl Fn(Capacity) -> Engine, crowds: &[usize]) {
    let sequences = crowds.iter().max().unwrap() + 1;
    let engine = &mut open(Capacity::of_a_server(Some(sequences), Some(3 * PAGE), true));
    let alone = logits_among(engine, 0, false);
    assert!(logits_among(engine, 0, true) == alone, "swapped");
    for &others in crowds {
        assert!(
            logits_among(engine, others, false) == alone,
            "among {others}"
        );
    }
}

#[test]
fn a_request_has_the_same_logits_alone_in_a_crowd_and_swapped() {
    for model in models() {
        company_changes_no_bit(|it| on_the_cpu(plan_of(&model).unwrap(), it), &[3, 31, 199]);
    }
}

#[test]
fn a_request_has_the_same_logits_in_a_crowd_in_the_emulator() {
    let (rig, plan) = (Rig::emulated(), plan_of(&support::qwen35_moe()).unwrap());
    company_changes_no_bit(|capacity| on_the_device(&rig, &plan, capacity), &[3, 11]);
}

#[test]
#[ignore = "needs a GPU"]
fn a_request_has_the_same_logits_in_a_crowd_on_the_gpu() {
    let rig = Rig::gpu();
    for model in models() {
        let plan = plan_of(&model).unwrap();
        company_changes_no_bit(|it| on_the_device(&rig, &plan, it), &[3, 31, 199]);
    }
}

/// Clients ask for one of a few answers at a time, and some leave early. Those at work would fill
/// the pool four times over.
fn a_small_pool_serves_all(open: impl Fn(Capacity) -> Engine, draft: Draft, requests: usize) {
    const CLIENTS: usize = 16;
    let capacity = Capacity {
        pool: Some(CLIENTS),
        draft,
        ..Capacity::of_a_server(Some(CLIENTS), Some(4 * PAGE), true)
    };
    let mut scheduler = Scheduler::new(open(capacity), Vec::new());
    let kinds = Vec::from_iter((0..12).map(|seed| {
        // Half of the prompts share their first page. Most answers grow to a fourth.
        let start = tokens(seed as usize % 2 * PAGE, 0);
        let prompt = [start, tokens(PAGE - 1 - seed as usize / 2, 20 + seed)].concat();
        let extras = [Extras::None, Extras::Logprobs, Extras::Grammar][seed as usize % 3];
        let limit = if seed % 4 == 1 {
            4
        } else {
            3 * PAGE + 2 - prompt.len()
        };
        let expected = ask(&mut scheduler, &prompt, limit, extras);
        (prompt, extras, expected, limit)
    }));
    let (rng, mut clients) = (
        &mut fastrand::Rng::with_seed(0),
        Vec::<(Client, usize)>::new(),
    );
    let (mut left, mut finished) = (requests, 0);
    while left > 0 || !clients.is_empty() {
        while left > 0 && clients.len() < CLIENTS {
            // The first all grow at once.
            let is_first = requests - left < CLIENTS;
            let kind = if is_first {
                0
            } else {
                rng.usize(..kinds.len())
            };
            let (prompt, extras, _, limit) = &kinds[kind];
            clients.push((submit(&mut scheduler, prompt, *limit, *extras), kind));
            left -= 1;
        }
        assert!(scheduler.step().unwrap());
        clients.retain_mut(|(client, kind)| {
            client.listen();
            let expected = &kinds[*kind].2;
            assert!(expected.tokens.starts_with(&client.tokens));
            assert!(expected.logprobs.starts_with(&client.logprobs));
            if client.finish.is_some() {
                assert_eq!(
                    (client.tokens.len(), client.finish),
                    (kinds[*kind].3, Some(Finish::Limit))
                );
                finished += 1;
                return false;
            }
            let leaves = rng.u32(..1000) == 0;
            if leaves {
                scheduler.cancel(client.id);
            }
            !leaves
        });
    }
    let left = scheduler.statistics();
    assert!(
        left.swaps > 0 && (requests / 2..requests).contains(&finished),
        "{finished}, {left:?}"
    );
    assert_eq!(
        [left.running, left.swapped, left.waiting, left.active_pages],
        [0; 4]
    );
    // Only if every slot and page came back can all of them be taken again.
    let engine = &mut scheduler.into_engine();
    let room = engine.room();
    let all = Vec::from_iter((0..room.pages).map(|_| prefilled(engine, &[1])));
    let mut captures = Vec::new();
    drop(all);
    let one = prefilled(engine, &tokens(PAGE, 0));
    while engine.needs_captures() && engine.has_free_slot() {
        captures.push(engine.capture(&one).unwrap());
    }
    assert!(!engine.needs_captures() || captures.len() + 1 == room.slots);
}

#[test]
fn a_pool_of_a_quarter_ends_every_request_rightly() {
    for model in [support::llama(), support::qwen35()] {
        let model = support::repetitive(model);
        a_small_pool_serves_all(
            |it| on_the_cpu(plan_of(&model).unwrap(), it),
            Draft::Ngram,
            60,
        );
    }
}

#[test]
#[ignore = "needs a GPU"]
fn a_pool_of_a_quarter_ends_every_request_rightly_on_the_gpu() {
    std::thread::scope(|scope| {
        for (model, draft) in models()
            .into_iter()
            .zip([Draft::None, Draft::Ngram, Draft::None])
        {
            scope.spawn(move || {
                let (rig, plan) = (Rig::gpu(), plan_of(&support::repetitive(model)).unwrap());
                a_small_pool_serves_all(|it| on_the_device(&rig, &plan, it), draft, 2000);
            });
        }
    });
}
