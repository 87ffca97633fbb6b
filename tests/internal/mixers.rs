//! The CUDA kernels that keep state, against the CPU: attention and DeltaNet.

use std::sync::Arc;

use fastrand::Rng;

use super::models::{capacity_for, logits_of, on_both, open, weights};
use super::plans::largest_gap;
use super::rig::{Rig, shapes_to_draw};
use crate::backend::cpu::{Activations, CpuBackend};
use crate::backend::{Backend, Capacity, KvType, Output, PAGE, Phase, Row};
use crate::checkpoint::Tensor;
use crate::engine::Engine;
use crate::ir::Norm;
use crate::ops::attention::{Attention, Gate, Keys, Pairing, Rope};
use crate::ops::delta_net::{DeltaNet, DeltaNetShape};
use crate::ops::{Builder, Graph, Op, Term};
use crate::report::Silent;
use crate::sampling::{NO_TOKEN, Sampling};
use crate::tune::random_blocks;

const HIDDEN: usize = 32;
const STEPS: usize = 4;

/// A model that shows the output of `mixer` as its logits. `scales` are those of the projections
/// that are its inputs.
fn plan_around(rig: &Rig, scales: &[f32], mixer: impl Op) -> Graph {
    let (format, rng) = (rig.specs.format("F32").unwrap(), &mut Rng::with_seed(1));
    let mut random = |index: usize, n, scale| {
        let blocks = random_blocks(&format, n * HIDDEN, rng);
        weights(
            &Tensor::from_bytes(index.to_string(), format.clone(), vec![HIDDEN, n], blocks),
            scale,
        )
    };
    let (mut builder, ports) = (Builder::default(), mixer.ports());
    let width = ports.outputs[0].width;
    let embedded = builder
        .call("embed", vec![random(0, width, 1.0)], vec![])
        .unwrap();
    let mut inputs = Vec::new();
    for ((index, port), &scale) in (1..).zip(&ports.inputs).zip(scales) {
        let arguments = vec![random(index, port.width, scale), embedded.clone()];
        let Ok(Term::Row(row)) = builder.call("matmul", arguments, vec![]) else {
            panic!("a product is a row");
        };
        inputs.push(row.settle(&mut builder).unwrap());
    }
    let mixed = builder.push(mixer, inputs).unwrap()[0];
    let mixed = builder.end_trunk(builder.row(mixed)).unwrap();
    let identity = Vec::from_iter((0..width * width).map(|at| f32::from(at % (width + 1) == 0)));
    let identity = bytemuck::cast_slice(&identity).to_vec();
    let identity = Tensor::from_bytes("identity", format.clone(), vec![width, width], identity);
    let logits = builder.call("matmul", vec![weights(&identity, 1.0), mixed], vec![]);
    builder.end_head(logits.unwrap()).unwrap();
    builder.finish(1 << 16).unwrap()
}

/// How far the back ends differ. The second run shows that nothing of the first one lingers.
fn gap_from_the_cpu(rig: &Rig, plan: Graph, prompts: &[usize], steps: usize, kv: KvType) -> f32 {
    let (width, capacity) = (
        plan.vocabulary(),
        Capacity {
            kv,
            ..capacity_for(prompts, steps)
        },
    );
    let mut backend = open(rig, &plan, capacity).unwrap();
    logits_of(&mut backend, width, &vec![2; prompts.len()], 0);
    let got = logits_of(&mut backend, width, prompts, steps);
    let mut reference = CpuBackend::new(plan, capacity, Activations::F32).unwrap();
    let expected = logits_of(&mut reference, width, prompts, steps).concat();
    assert!(expected.iter().any(|x| x.abs() > 0.1));
    largest_gap(&got.concat(), &expected)
}

fn draw(rng: &mut Rng, count: usize, least: f32, most: f32) -> Arc<[f32]> {
    (0..count)
        .map(|_| least + (most - least) * rng.f32())
        .collect()
}

/// `long` is a prompt's length that gives each block of a split several spans.
fn attends_as_the_cpu_does(rig: &Rig, long: usize) {
    use KvType::{F16, Q8};
    use Pairing::{Adjacent, Halves};
    let (in_query, per_head) = (Some(Gate::InQuery), Some(Gate::PerHead));
    // Heads, KV heads and head size; rotated pairs and style; norms; window; gate; KV; prompts.
    let cases: [(_, _, _, _, _, _, &[usize]); 9] = [
        ([3, 1, 64], (32, Adjacent), false, None, None, F16, &[long]),
        ([4, 2, 128], (64, Halves), true, None, None, Q8, &[126]),
        ([10, 1, 48], (8, Halves), true, Some(5), in_query, Q8, &[14]),
        ([3, 1, 256], (32, Halves), true, None, in_query, F16, &[62]),
        ([1, 1, 256], (32, Halves), false, None, None, Q8, &[3, 66]),
        ([2, 1, 32], (12, Adjacent), true, None, None, F16, &[1, 140]),
        (
            [12, 1, 16],
            (8, Halves),
            true,
            Some(65),
            per_head,
            F16,
            &[190],
        ),
        (
            [2, 2, 64],
            (16, Halves),
            false,
            Some(150),
            per_head,
            F16,
            &[318],
        ),
        (
            [2, 1, 16],
            (8, Halves),
            false,
            Some(20),
            None,
            F16,
            &[135, 18],
        ),
    ];
    for seed in 0..shapes_to_draw(1) as u64 {
        for (sizes, (pairs, style), norms, window, gate, kv, prompts) in cases {
            let ([heads, kv_heads, head_size], rng) = (sizes, &mut Rng::with_seed(seed));
            let mut norm = |epsilon| Norm {
                weight: draw(rng, head_size, 1.0, 2.0),
                epsilon,
            };
            let frequencies = |base: f64| {
                (0..pairs)
                    .map(|pair| base.powf(-f64::from(pair) / f64::from(pairs)))
                    .collect()
            };
            let attention = Attention {
                cap: None,
                keys: Keys::Own {
                    normed_values: false,
                },
                sparse: None,
                heads,
                kv_heads,
                head_size,
                scale: (head_size as f32).sqrt().recip(),
                head_norms: norms.then(|| [norm(0.1), norm(0.3)]),
                rope: Rope {
                    pairing: style,
                    frequencies: frequencies(1e4),
                    magnitude: 1.1,
                    beyond: Some((100, frequencies(3e4))),
                },
                window,
                sinks: (!norms).then(|| draw(rng, heads, -1.0, 4.0)),
                gate,
            };
            let plan = plan_around(rig, &[0.25, 0.25, 0.17, 0.3], attention);
            // Values are near 1. Queries and weights are rounded to f16, which moves a score of 10
            // by about 1e-3. In 8 bits, a value at a tie may round to the other side.
            let allowed = if kv == Q8 { 3e-2 } else { 4e-3 };
            let gap = gap_from_the_cpu(rig, plan, prompts, STEPS, kv);
            assert!(gap < allowed, "{sizes:?} in {kv:?} is off by {gap}");
        }
    }
}

/// A deep row has several splits, and the fewer rows a step has, the more blocks share them. Tables
/// that repeat a short prompt's pages give such rows at little cost.
fn deep_rows_are_the_same_in_any_batch(rig: &Rig, (depth, head_size): (usize, usize)) {
    let rng = &mut Rng::with_seed(0);
    let attention = Attention {
        cap: None,
        keys: Keys::Own {
            normed_values: false,
        },
        sparse: None,
        heads: 2,
        kv_heads: 1,
        head_size,
        scale: (head_size as f32).sqrt().recip(),
        head_norms: None,
        rope: Rope {
            pairing: Pairing::Halves,
            frequencies: [1.0, 0.1].into(),
            magnitude: 1.0,
            beyond: None,
        },
        window: None,
        sinks: None,
        gate: None,
    };
    let plan = plan_around(rig, &[0.25, 0.25, 0.17], attention);
    let (sequences, shared_pages) = (10, 3);
    let capacity = capacity_for(&vec![depth; sequences], 1);
    let tables = Vec::from_iter((0..sequences).map(|slot| {
        let earlier = depth / PAGE / (1 + slot % 3);
        let earlier = (0..earlier).map(|_| rng.u32(..shared_pages));
        Vec::from_iter(earlier.chain([shared_pages + slot as u32]))
    }));
    let row = |(pages, slot): (_, u32)| Row {
        token: slot,
        position: (<[u32]>::len(pages) - 1) * PAGE,
        pages,
        slot,
        is_long: false,
    };
    let rows = Vec::from_iter(tables.iter().map(Vec::as_slice).zip(0..).map(row));
    let logits = |backend: &mut dyn Backend, batch: usize| {
        let tokens = Vec::from_iter((0..shared_pages * PAGE as u32).map(|it| it * it % 31));
        for chunk in super::plans::rows(&tokens, &[0, 1, 2]).chunks(PAGE) {
            backend.run(Phase::Prefill, chunk, Output::Nothing).unwrap();
        }
        let run = |rows| {
            backend.run(Phase::Decode, rows, Output::Logits).unwrap();
            backend.logits().unwrap()
        };
        Vec::from_iter(rows.chunks(batch).flat_map(run))
    };
    let mut backend = open(rig, &plan, capacity).unwrap();
    let alone = logits(&mut backend, 1);
    for batch in [2, 3, sequences] {
        assert!(
            logits(&mut backend, batch) == alone,
            "in batches of {batch}"
        );
    }
    let mut reference = CpuBackend::new(plan, capacity, Activations::F32).unwrap();
    let gap = largest_gap(&alone, &logits(&mut reference, sequences));
    assert!(gap < 4e-3, "{gap}");
}

/// Only a card with many multiprocessors gives a row so many splits that they merge in groups.
#[test]
fn splits_merge_in_groups_in_the_emulator() {
    deep_rows_are_the_same_in_any_batch(&Rig::emulating_on("sm_90a", 30), (3500, 32));
}

/// There a block that has all of a row's splits lacks the shared memory to merge them in.
#[test]
fn large_heads_merge_alike_with_64_kb_in_the_emulator() {
    deep_rows_are_the_same_in_any_batch(&Rig::emulating("sm_75"), (400, 192));
}

fn delta_net_plan(
    rig: &Rig,
    [key_heads, value_heads, head_size, taps]: [usize; 4],
    grouped: bool,
) -> Graph {
    let (rng, width) = (&mut Rng::with_seed(2), value_heads * head_size);
    let channels = 2 * key_heads * head_size + width;
    let net = DeltaNet {
        shape: DeltaNetShape {
            key_heads,
            value_heads,
            head_size,
            grouped,
            taps,
            sigmoid_gate: false,
        },
        convolution: draw(rng, channels * taps, -1.0, 1.0),
        decay_rates: draw(rng, value_heads, -2.0, 0.0),
        alpha_bias: draw(rng, value_heads, -5.0, 0.0),
        norm: Norm {
            weight: draw(rng, head_size, 0.5, 1.5),
            epsilon: 1e-3,
        },
    };
    plan_around(rig, &[0.25; 4], net)
}

fn delta_net_runs_as_on_the_cpu(rig: &Rig) {
    // Key heads, value heads, head size and taps; whether grouped; prompts.
    let cases: [(_, _, &[usize]); 3] = [
        ([1, 2, 128, 4], false, &[67]),
        ([2, 6, 32, 4], false, &[1, 9, 3]),
        ([2, 6, 48, 2], true, &[5]),
    ];
    for (sizes, grouped, prompts) in cases {
        let gap = |prompts: &[usize], steps| {
            gap_from_the_cpu(
                rig,
                delta_net_plan(rig, sizes, grouped),
                prompts,
                steps,
                KvType::F16,
            )
        };
        // Decode's kernel works in f32.
        let stepwise = gap(
            &vec![0; prompts.len()],
            prompts.iter().max().unwrap() + STEPS,
        );
        assert!(stepwise < 1e-3, "{sizes:?} is off by {stepwise}");
        // A prompt's results reach 4, and go through four products whose operands are f16.
        let chunked = gap(prompts, STEPS);
        assert!(
            chunked < 4.0 * 4.0 * 0.5f32.powi(11),
            "{sizes:?} is off by {chunked} in chunks"
        );
    }
}

fn delta_net_takes_several_rows_of_a_sequence_in_one_step(rig: &Rig) {
    const SLOTS: u32 = 13;
    let plan = delta_net_plan(rig, [1, 2, 16, 4], false);
    let capacity = capacity_for(&[16; SLOTS as usize + 2], 0);
    let logits = |backend: &mut dyn Backend, batches: &[&[(u32, usize)]]| -> Vec<f32> {
        let run = |batch: &&[(u32, usize)]| {
            let row = |&(slot, position)| Row {
                token: (slot + 5 * position as u32) % 31,
                position,
                pages: &[0],
                slot,
                is_long: false,
            };
            let rows: Vec<Row> = batch.iter().map(row).collect();
            backend.run(Phase::Decode, &rows, Output::Logits).unwrap();
            backend.logits().unwrap()
        };
        batches.iter().flat_map(run).collect()
    };
    let mut steps = vec![
        vec![(3, 0), (3, 1), (3, 2), (1, 0), (1, 1)],
        vec![(1, 2), (3, 3)],
    ];
    let mut depths = [0; SLOTS as usize];
    (depths[1], depths[3]) = (3, 4);
    for step in 0..6 {
        let slots = (0..SLOTS).flat_map(|it| vec![it; if it == 2 * step { 3 } else { 1 }]);
        let mut next = |slot: u32| {
            depths[slot as usize] += 1;
            (slot, depths[slot as usize] - 1)
        };
        steps.push(slots.map(&mut next).collect());
    }
    let (rows, steps) = (
        steps.concat(),
        Vec::from_iter(steps.iter().map(Vec::as_slice)),
    );
    let mut backend = open(rig, &plan, capacity).unwrap();
    let together = logits(&mut backend, &steps);
    assert!(together == logits(&mut backend, &Vec::from_iter(rows.chunks(1))));
    let mut reference = CpuBackend::new(plan, capacity, Activations::F32).unwrap();
    assert!(largest_gap(&together, &logits(&mut reference, &steps)) < 1e-3);
}

/// In `f16` such a key is infinite, and could get no weight at all. Every product after attention
/// has to pass the fault on, whatever form it stages its input in.
fn a_key_or_value_beyond_f16_gives_an_error_or_the_right_value(rig: &Rig) {
    let graph = |[key_scale, value_scale]: [f32; 2]| {
        let (mut builder, rng) = (Builder::default(), &mut Rng::with_seed(1));
        let mut call = |name: &str, arguments| builder.call(name, arguments, vec![]).unwrap();
        let mut matrix = |name: &str, scale| {
            let format = rig.specs.format("Q8_0").unwrap();
            let blocks = random_blocks(&format, HIDDEN * HIDDEN, rng);
            let tensor = Tensor::from_bytes(name, format, vec![HIDDEN; 2], blocks);
            let size = tensor.to_f32().iter().map(|it| it * it).sum::<f32>() / HIDDEN as f32;
            weights(&tensor, scale / size.sqrt())
        };
        let x = call("embed", vec![matrix("table", 5.0)]);
        let mut heads = Vec::from(
            [("q", 1.0 / key_scale), ("k", key_scale), ("v", value_scale)]
                .map(|(name, scale)| call("matmul", vec![matrix(name, scale), x.clone()])),
        );
        heads.push(Term::Number(HIDDEN as f64));
        let attended = call("attention", heads);
        let out = call("matmul", vec![matrix("out", 1.0 / value_scale), attended]);
        let hidden = call("add", vec![x, out]);
        let hidden = builder.end_trunk(hidden).unwrap();
        let logits = builder.call("matmul", vec![matrix("head", 1.0), hidden], vec![]);
        builder.end_head(logits.unwrap()).unwrap();
        builder.finish(64).unwrap()
    };
    for (kv, phase) in [KvType::F16, KvType::Q8]
        .map(|kv| [(kv, Phase::Prefill), (kv, Phase::Decode)])
        .concat()
    {
        let capacity = Capacity {
            kv,
            ..capacity_for(&[8], 0)
        };
        let engines = |scales| {
            let on_cpu = |it| Box::new(CpuBackend::new(graph(scales), capacity, it).unwrap());
            let backends: [Box<dyn Backend>; 3] = [
                on_cpu(Activations::F32),
                on_cpu(Activations::Int8),
                Box::new(open(rig, &graph(scales), capacity).unwrap()),
            ];
            backends.map(|it| Engine::new(it, capacity.draft))
        };
        let score =
            |engine: &mut Engine| engine.score(&mut engine.sequence(), &[3, 1, 4, 15, 9], phase);
        // The queries shrink as the keys grow, and the output as the values do, so the right logits
        // are those of plain ones.
        let expected = engines([1.0; 2]).map(|mut it| score(&mut it).unwrap());
        let mut large = [[1e5, 1.0], [1.0, 1e5]].map(engines);
        for (large, expected) in large.iter_mut().flatten().zip(expected.iter().cycle()) {
            match score(large) {
                Ok(logits) => assert!(kv == KvType::Q8 && largest_gap(&logits, expected) < 0.1),
                Err(error) => assert!(error.to_string().contains("not finite"), "{error}"),
            }
            let greedy = Output::Tokens(&[Sampling::GREEDY.into()]);
            let prefill = large.prefill(&mut large.sequence(), &[3, 1, 4], greedy, &Silent);
            assert!(kv == KvType::Q8 || prefill.unwrap().drawn == Some(NO_TOKEN));
        }
    }
}

on_both! {
    large_keys: a_key_or_value_beyond_f16_gives_an_error_or_the_right_value();
    attention: attends_as_the_cpu_does(530, 1500);
    deep_rows: deep_rows_are_the_same_in_any_batch((3500, 32), (40_000, 32));
    delta_net: delta_net_runs_as_on_the_cpu();
    delta_net_batches: delta_net_takes_several_rows_of_a_sequence_in_one_step();
}
