//! What makes the CPU fast must not change its answers: tiles, threads and instruction sets.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use fastrand::Rng;
use half::f16;

use super::checkpoint::Notes;
use super::cpu::{as_weights, product_plan};
use super::plans::{backend, logits, plan_of, rows, tokens};
use super::support;
use crate::backend::cpu::{Activations, CpuBackend, Options};
use crate::backend::{Backend, Capacity, KvType, Output, Phase};
use crate::checkpoint::Tensor;
use crate::cpu::pool::Pool;
use crate::cpu::simd::{LANES, Simd};
use crate::cpu::tile_format::TileFormat;
use crate::ops::{Builder, Term};
use crate::spec::{Format, Specs};
use crate::tune::random_blocks;

fn floats(specs: &Specs, dims: [usize; 2], values: &[f32]) -> Tensor {
    let bytes = bytemuck::cast_slice(values).to_vec();
    Tensor::from_bytes("table", specs.format("F32").unwrap(), dims.into(), bytes)
}

/// Reads every weight back out of the tiles, by multiplying with a single 127 in each place.
pub fn check_tiles(specs: &Specs, format: &Arc<Format>) {
    let (k, n) = (format.block_values.max(64) * 2, LANES + 3);
    let blocks = random_blocks(format, n * k, &mut Rng::with_seed(7));
    let matrix = Tensor::from_bytes("matrix", format.clone(), vec![k, n], blocks);
    let picks = Vec::from_iter((0..k * k).map(|at| 127.0 * f32::from(at % (k + 1) == 0)));
    let mut graph = product_plan(floats(specs, [k, k], &picks), matrix.clone());
    let weights = matrix.to_f32();
    graph.context = 128;
    // Tokens are checked against this width, which the CPU uses for nothing else here.
    graph.widths[1] = k;
    let mut backend = backend(graph, Activations::Int8);
    let columns = Vec::from_iter(0..k as u32);
    let found = Vec::from_iter(columns.chunks(128).flat_map(|it| logits(&mut backend, it)));
    assert_eq!(found.len(), n * k);
    let span = if format.is_float() { 1 } else { format.span() };
    let span = format.rotation.map_or(span, |it| it.size);
    for (index, weights) in weights.chunks(span).enumerate() {
        let bound = 4e-6 * weights.iter().fold(0.0, |most, it| it.abs().max(most));
        for (at, weight) in (index * span..).zip(weights) {
            let found = found[at % k * n + at / k] / 127.0;
            let name = &format.text;
            assert!(
                (found - weight).abs() <= bound,
                "{found} for {weight} in\n{name}"
            );
        }
    }
}

#[test]
fn tiles_hold_every_weight_of_every_format() {
    let specs = Specs::load(None).unwrap();
    (specs.formats().iter()).for_each(|format| check_tiles(&specs, format));
}

#[test]
fn tiles_are_little_larger_than_blocks_but_for_grids_and_wide_tables() {
    let specs = Specs::load(None).unwrap();
    let growth = |format: &Format| {
        let tile = TileFormat::new(format).unwrap().tile_bytes(512);
        tile as f64 / (LANES * format.row_bytes(512).unwrap()) as f64
    };
    let larger = specs.formats().iter().filter(|it| growth(it) > 1.25);
    let larger = Vec::from_iter(larger.map(|it| format!("{} {:.1}", it.name, growth(it))));
    // As `docs/cpu.md` lists them.
    let listed = "IQ1_M 2.4, IQ1_S 1.7, IQ2_S 1.4, IQ2_XS 1.5, IQ2_XXS 1.6, \
                  IQ3_S 1.3, IQ3_XXS 1.4, MXFP6 1.4";
    assert_eq!(larger.join(", "), listed);
}

#[test]
fn logits_depend_on_neither_threads_nor_instruction_set_nor_memory() {
    for model in [support::llama, support::qwen3_moe, support::qwen35_moe] {
        let gguf = model();
        let run = |options| {
            let (graph, notes) = (plan_of(&gguf).unwrap(), Notes::default());
            let mut backend =
                CpuBackend::open(graph, Capacity::default(), options, &notes).unwrap();
            let found = logits(&mut backend, &tokens(21));
            (
                Vec::from_iter(found.into_iter().map(f32::to_bits)),
                notes.text(),
            )
        };
        let mut options = Options::new(Activations::Int8);
        options.threads = Some(1);
        let (expected, notes) = run(options);
        assert!(!notes.contains("do not fit"), "{notes}");
        for simd in Simd::available() {
            let threads = Some(5);
            assert!(
                run(Options {
                    simd,
                    threads,
                    ..options
                })
                .0 == expected,
                "{simd:?}"
            );
        }
        options.weight_bytes = 20_000;
        let (found, notes) = run(options);
        assert!(found == expected && notes.contains("do not fit"), "{notes}");
    }
}

/// Over several stretches, from the middle of a tile, and with heads that are not whole tiles.
#[test]
fn long_attention_is_a_softmax_over_what_a_row_sees() {
    let (specs, rng) = (Specs::load(None).unwrap(), &mut Rng::with_seed(1));
    let (size, width, length) = (24, 96, 1150);
    let draw = |_| f16::from_f32(rng.f32() * 4.0 - 2.0).to_f32();
    let table = Vec::from_iter((0..width * width).map(draw));
    let tokens = Vec::from_iter((0..length).map(|_| rng.u32(..width as u32)));
    for (window, kv, bound) in [
        (None, KvType::F16, 1e-5),
        (Some(700), KvType::F16, 1e-5),
        (Some(700), KvType::Q8, 2e-2),
    ] {
        let (mut builder, tensor) = (Builder::default(), floats(&specs, [width; 2], &table));
        let input = builder.call("embed", vec![as_weights(tensor)], vec![]);
        let number = |number: usize| Term::Number(number as f64);
        let settings = vec![
            ("head_size", number(size)),
            ("scale", Term::Number(0.1)),
            ("window", window.map_or(Term::None, number)),
        ];
        let attended = builder.call("attention", vec![input.unwrap(); 3], settings);
        let hidden = builder.end_trunk(attended.unwrap()).unwrap();
        // The head must compute something.
        let same = builder.call("max", vec![hidden, Term::Number(-9.0)], vec![]);
        builder.end_head(same.unwrap()).unwrap();
        let graph = builder.finish(length).unwrap();
        let capacity = Capacity {
            kv,
            ..Capacity::default()
        };
        let mut backend = CpuBackend::new(graph, capacity, Activations::F32).unwrap();
        let pages = Vec::from_iter((0..length.div_ceil(64) as u32).rev());
        for chunk in rows(&tokens, &pages).chunks(115) {
            backend.run(Phase::Prefill, chunk, Output::Logits).unwrap();
            let end = chunk[114].position + 1;
            let seen = &tokens[end.saturating_sub(window.unwrap_or(end))..end];
            for (head, found) in backend.logits().unwrap().chunks(size).enumerate() {
                let of = |token: u32| &table[token as usize * width + head * size..][..size];
                let odds = Vec::from_iter(seen.iter().map(|&token| {
                    let pairs = of(token).iter().zip(of(tokens[end - 1]));
                    (0.1 * pairs.map(|(a, b)| f64::from(a * b)).sum::<f64>()).exp()
                }));
                for (at, &found) in found.iter().enumerate() {
                    let terms = seen
                        .iter()
                        .zip(&odds)
                        .map(|(&it, odds)| odds * f64::from(of(it)[at]));
                    let exact = terms.sum::<f64>() / odds.iter().sum::<f64>();
                    assert!((f64::from(found) - exact).abs() < bound, "{end} {kv:?}");
                }
            }
        }
    }
}

#[test]
fn a_pool_clears_and_fills_every_piece() {
    let pool = Pool::new(4).unwrap();
    for length in [0, 1, 7, 8, 1000] {
        drop(std::hint::black_box(vec![usize::MAX; length]));
        let values = pool.filled(length, 7, |first, piece: &mut [usize]| {
            (piece.iter_mut().zip(first..)).for_each(|(value, index)| *value += index);
        });
        assert_eq!(values, Vec::from_iter(0..length));
    }
}

#[test]
fn a_pool_runs_each_task_once_and_outlives_a_panic() {
    let pool = Pool::new(4).unwrap();
    let panicking = || pool.for_each(0..9, |task| assert_ne!(task, 5));
    assert!(catch_unwind(AssertUnwindSafe(panicking)).is_err());
    for count in (0..300).map(|it| it % 19) {
        let inner = AtomicUsize::new(0);
        let doubled = pool.map(0..count, |task| {
            pool.for_each(0..3, |_| _ = inner.fetch_add(1, Relaxed));
            2 * task
        });
        assert_eq!(doubled, Vec::from_iter((0..2 * count).step_by(2)));
        assert_eq!(inner.into_inner(), 3 * count);
    }
    // Neither task ends until both have started, so they need two threads.
    let both = std::sync::Barrier::new(2);
    pool.for_each(0..2, |_| _ = both.wait());
}
