//! Attention and DeltaNet in a prompt: numbers beyond the range of `f16`, and small cards.

use super::models::on_both;
use super::operations::{PLAIN, delta_net, entrants, failures_among};
use super::rig::{Rig, options};
use crate::ir::Phase;
use crate::ops::Example;
use crate::ops::attention::{Attention, AttentionShape, Keys, Rope};
use crate::tune::{Effort, Problem, random_values};

const PROMPT: AttentionShape = AttentionShape {
    sequences: None,
    appends: false,
    ..PLAIN
};

/// Checks one candidate of each kernel that `problem` has, on `example`.
fn assert_each_kind_passes(rig: &Rig, problem: &dyn Problem, example: Example) {
    let mut entrants = entrants(rig, problem, Effort::Full);
    entrants.dedup_by_key(|it| {
        let helpers = it.candidate.configuration.values.get("helpers");
        (it.candidate.name.clone(), helpers.copied())
    });
    let failures = failures_among(rig, problem, &entrants, |kernels| {
        example.fixture(rig.testbed(), kernels, 0)
    });
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

/// The scores' scale shrinks as the queries grow, so that many positions count.
fn queries_beyond_f16_give_the_right_result(rig: &Rig) {
    for size in [1e5, 1e-7] {
        let op = Attention {
            heads: PROMPT.heads,
            kv_heads: PROMPT.kv_heads,
            head_size: PROMPT.head_size,
            scale: 0.6 / size,
            cap: None,
            head_norms: None,
            rope: Rope::example(PROMPT.rotated_pairs, PROMPT.halves),
            keys: Keys::Own {
                normed_values: false,
            },
            window: None,
            sparse: None,
            sinks: Some([0.0, 2.0, 4.0, 6.0].into()),
            gate: None,
        };
        // Neighbouring rows and heads differ in size, so that each needs its own unit.
        let example = Example::new(op, 4e-3).with_input("query", move |row, rng| {
            let of_head = |head: usize| {
                let size = size / (1 << ((row.position + head) % 3)) as f32;
                random_values(PROMPT.head_size, -size..size, rng)
            };
            (0..PROMPT.heads).flat_map(of_head).collect()
        });
        assert_each_kind_passes(rig, &PROMPT, example.called(Phase::Prefill, 1, 1));
    }
}

/// Only the second chunk's rows are large, so the chunks after it meet a large state with small values.
fn delta_net_operands_beyond_f16_give_the_right_result(rig: &Rig) {
    let problem = delta_net(64, 4, None);
    let (channels, example) = (problem.shape.channels(), problem.example(&rig.generator));
    let example = example.with_input("u", move |row, rng| {
        let size = if (40..60).contains(&row.position) {
            3e5
        } else {
            1.0
        };
        random_values(channels, -size..size, rng)
    });
    assert_each_kind_passes(rig, &problem, example);
}

on_both! {
    queries: queries_beyond_f16_give_the_right_result();
    delta_net_operands: delta_net_operands_beyond_f16_give_the_right_result();
}

#[test]
fn attention_keeps_eight_warps_on_a_multiprocessor_with_100_kb() {
    const MOST_REGISTERS: usize = 255;
    let rig = Rig::emulating("sm_89");
    let arch = rig.generator.arch();
    for head_size in [128, 256] {
        let shape = AttentionShape {
            head_size,
            ..PROMPT
        };
        let entrants = entrants(&rig, &shape, Effort::Full);
        assert!(entrants.len() > 1, "the tuner has no choice for {shape}");
        for entrant in &entrants {
            let (kernel, candidate) = (entrant.source.main(), &entrant.candidate);
            let share =
                arch.occupancy(kernel.threads as usize, MOST_REGISTERS, kernel.shared_bytes);
            let warps = (share * arch.threads_per_multiprocessor as f64 / 32.0).round();
            assert!(warps >= 8.0, "{candidate} keeps {warps} warps for {shape}");
        }
        let failures = failures_among(&rig, &shape, &entrants[..1], |kernels| {
            shape.fixture(rig.testbed(), kernels, 0)
        });
        assert!(failures.is_empty(), "{}", failures.join("\n"));
    }
}

#[test]
fn with_64_kb_every_order_of_attention_has_a_kernel_for_wide_steps() {
    let (rig, options) = (Rig::emulating("sm_75"), options(Effort::Full));
    let space = rig.space(&options);
    for head_size in (16..=256).step_by(16) {
        let [alone, wide] = [1, 32].map(|sequences| AttentionShape {
            head_size,
            sequences: Some(sequences),
            appends: sequences == 1,
            ..PLAIN
        });
        for own in alone.candidates(&space).unwrap() {
            let twins = wide.candidates_in_order(&space, &own.order).unwrap();
            let twin = twins.first().unwrap_or_else(|| panic!("{own} for {alone}"));
            let source = wide.render(&rig.generator, twin).unwrap();
            assert!(source.main().shared_bytes <= 64 << 10, "{twin} for {wide}");
        }
    }
}
