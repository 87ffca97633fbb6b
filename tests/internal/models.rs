//! The GPU back end against the CPU's: embedding, sampling and whole models.

use fastrand::Rng;

use super::rig::{Rig, options};
use super::support;
use crate::backend::cpu::{Activations, CpuBackend};
use crate::backend::gpu::{Comparison, GpuBackend, compare_with_cpu};
use crate::backend::{Backend, Capacity, KvType, Output, PAGE, Phase, Row};
use crate::checkpoint::{Checkpoint, Tensor};
use crate::codegen::Layout;
use crate::error::Result;
use crate::ir::{DeviceRow, Matrix, Weights};
use crate::kernels::{Arguments, Compiled, Uploader, from_device, to_device};
use crate::model;
use crate::ops::embed::EmbedShape;
use crate::ops::sample::{Draws, Sample};
use crate::ops::{Builder, Graph, Term};
use crate::report::Silent;
use crate::sampling::{NO_TOKEN, Sampling, sample_finite};
use crate::tune::{Effort, Problem, random_blocks};

pub fn open(rig: &Rig, plan: &Graph, capacity: Capacity) -> Result<GpuBackend> {
    let (cache, options) = (tempfile::tempdir().unwrap(), options(Effort::Off));
    GpuBackend::new(
        rig.device.clone(),
        &mut rig.tuner(&options, cache.path()),
        plan,
        capacity,
    )
}

/// Each sequence's prompt, then `steps` of all together. Gives every row of logits. Pages are dealt
/// out backwards and interleaved, so that no table is the identity.
pub fn logits_of(
    backend: &mut dyn Backend,
    vocabulary: usize,
    prompts: &[usize],
    steps: usize,
) -> Vec<Vec<f32>> {
    let pages = backend.room().context.div_ceil(PAGE);
    let tables: Vec<Vec<u32>> = (0..prompts.len())
        .map(|sequence| {
            (0..pages)
                .rev()
                .map(|page| (page * prompts.len() + sequence) as u32)
                .collect()
        })
        .collect();
    let row = |sequence: usize, position: usize| Row {
        token: Rng::with_seed((1000 * sequence + position) as u64).u32(..vocabulary as u32),
        position,
        pages: &tables[sequence],
        slot: (prompts.len() - 1 - sequence) as u32,
        is_long: false,
    };
    let mut logits = Vec::new();
    let mut run = |phase, rows: &[Row]| {
        backend.run(phase, rows, Output::Logits).unwrap();
        logits.extend(
            backend
                .logits()
                .unwrap()
                .chunks(vocabulary)
                .map(<[f32]>::to_vec),
        );
    };
    for (sequence, &length) in prompts.iter().enumerate() {
        let rows: Vec<Row> = (0..length)
            .map(|position| row(sequence, position))
            .collect();
        rows.chunks(PAGE)
            .for_each(|chunk| run(Phase::Prefill, chunk));
    }
    for step in 0..steps {
        let rows: Vec<Row> = prompts
            .iter()
            .enumerate()
            .map(|(at, length)| row(at, length + step))
            .collect();
        run(Phase::Decode, &rows);
    }
    logits
}

pub fn capacity_for(prompts: &[usize], steps: usize) -> Capacity {
    Capacity {
        context: Some(prompts.iter().max().unwrap() + steps),
        sequences: prompts.len(),
        ..Capacity::default()
    }
}

pub fn weights(tensor: &Tensor, scale: f32) -> Term {
    let tensor = tensor.clone();
    Term::Weights(Weights {
        matrices: [Matrix { tensor, scale }].into(),
        bias: None,
    })
}

fn default_kernel(rig: &Rig, problem: &dyn Problem) -> Compiled {
    let source = super::operations::entrants(rig, problem, Effort::Off)
        .remove(0)
        .source;
    Compiled::all(&*rig.device, &[&source], &Silent)
        .remove(0)
        .unwrap()
}

fn embeds_every_format(rig: &Rig) {
    let (device, rng) = (&*rig.device, &mut Rng::with_seed(3));
    let mut uploader = Uploader::new(device, &rig.generator, rig.specs.formats(), &Silent).unwrap();
    for format in rig.specs.formats() {
        let (n, k) = (21, 5 * format.block_values.max(32));
        let matrices = [(); 2].map(|()| random_blocks(format, n * k, rng));
        let bytes = Layout::new(format).matrix_bytes(n, k);
        let tiles = device.allocate(2 * bytes).unwrap();
        uploader
            .upload(format, (n, k), &[&matrices[0], &matrices[1]], tiles.address)
            .unwrap();

        let rows: Vec<_> = (0..n as u32)
            .map(|token| DeviceRow {
                token,
                ..DeviceRow::default()
            })
            .collect();
        let (rows, out) = (
            to_device(device, &rows).unwrap(),
            device.allocate(4 * n * k).unwrap(),
        );
        let shape = EmbedShape::by_token(format.clone(), k);
        let mut arguments = Arguments::default();
        (arguments
            .address("weights", tiles.address + bytes as u64)
            .float("scale", 1.0))
        .address("rows", rows.address)
        .address("out", out.address);
        let launches = default_kernel(rig, &shape).launches(n, &[&arguments]);
        device.launch(&launches.unwrap()).unwrap();
        let mut expected = vec![0.0; n * k];
        format.decode(&matrices[1], &mut expected);
        assert!(
            from_device::<f32>(device, out.address, n * k).unwrap() == expected,
            "{}",
            format.name
        );
    }
}

fn samples_as_the_cpu_does(rig: &Rig) {
    let (device, rng) = (&*rig.device, &mut Rng::with_seed(5));
    for (vocabulary, count) in [(1, 4), (37, 48), (20_011, 24)] {
        let problem = Sample {
            vocabulary,
            sequences: count,
        };
        let kernel = default_kernel(rig, &problem);
        let workspace = to_device(
            device,
            &vec![0u8; kernel.workspace.unwrap().bytes.of(count)],
        )
        .unwrap();
        // Logits come in steps, so that some tie and none is within rounding of another.
        let mut logits: Vec<f32> = (0..count * vocabulary)
            .map(|_| (rng.f32().powi(8) * 640.0).round() / 64.0)
            .collect();
        logits[..vocabulary].fill(f32::NAN);
        logits[vocabulary + vocabulary / 2] = f32::NAN;
        logits[count * vocabulary - 1] = f32::NEG_INFINITY;
        let draw = |_| Sampling {
            temperature: *rng.choice(&[0.0, 0.7, 1.0, 3.0]).unwrap(),
            top_k: *rng.choice(&[0, 0, 1, 3, 40, 1_000_000]).unwrap(),
            top_p: *rng.choice(&[1.0, 0.93, 0.31, 0.0]).unwrap(),
            min_p: *rng.choice(&[0.0, 0.0, 0.05, 0.7]).unwrap(),
            seed: rng.u64(..),
        };
        let samplings: Vec<Sampling> = (0..count).map(draw).collect();
        let row = |(&sampling, position)| {
            let mut row = DeviceRow {
                position,
                ..DeviceRow::default()
            };
            row.draw_with(sampling);
            row
        };
        let rows = to_device(
            device,
            &samplings.iter().zip(0..).map(row).collect::<Vec<_>>(),
        )
        .unwrap();
        let (input, drawn) = (
            to_device(device, &logits).unwrap(),
            device.allocate(4 * count).unwrap(),
        );
        let draws = Draws {
            logits: input.address,
            rows: rows.address,
            workspace: workspace.address,
            drawn: drawn.address,
        };
        device
            .launch(&draws.launches(&kernel, count).unwrap())
            .unwrap();
        for (at, token) in from_device::<u32>(device, drawn.address, count)
            .unwrap()
            .into_iter()
            .enumerate()
        {
            assert_eq!(token == NO_TOKEN, [0, 1, count - 1].contains(&at));
            let expected =
                sample_finite(&logits[at * vocabulary..][..vocabulary], &samplings[at], at);
            assert_eq!(
                token, expected,
                "row {at} of {vocabulary} logits with {:?}",
                samplings[at]
            );
        }
    }
}

pub fn median_divergence(reference: &[Vec<f32>], other: &[Vec<f32>]) -> f64 {
    let log_softmax = |row: &[f32]| -> Vec<f64> {
        let total = row.iter().map(|&it| f64::from(it).exp()).sum::<f64>().ln();
        row.iter().map(|&it| f64::from(it) - total).collect()
    };
    let divergence = |(p, q): (&Vec<f32>, &Vec<f32>)| -> f64 {
        log_softmax(p)
            .iter()
            .zip(log_softmax(q))
            .map(|(p, q)| p.exp() * (p - q))
            .sum()
    };
    let mut all: Vec<f64> = reference.iter().zip(other).map(divergence).collect();
    assert!(all.iter().all(|it| it.is_finite()) && reference.len() == other.len());
    all.sort_by(f64::total_cmp);
    all[all.len() / 2]
}

pub fn plan_of(rig: &Rig, gguf: &support::Gguf) -> Graph {
    let file = tempfile::NamedTempFile::new().unwrap();
    gguf.write(file.path());
    let checkpoint =
        Checkpoint::open(file.path().to_str().unwrap(), &rig.specs, true, &Silent).unwrap();
    model::graph(&checkpoint, &rig.specs).unwrap()
}

pub fn quantized_llama() -> support::Gguf {
    let mut gguf = support::llama();
    for tensor in gguf.tensors.values_mut() {
        if tensor.dims.len() == 2 {
            tensor.kind = support::Kind::Q8_0;
        }
    }
    gguf
}

fn models_agree_with_the_cpu(rig: &Rig) {
    let cases: [(_, &[usize]); 5] = [
        (support::qwen35_moe(), &[5]),
        (support::step35(), &[3]),
        (support::llama(), &[67]),
        (support::granite_moe(), &[3]),
        (support::qwen3_moe(), &[9, 2]),
    ];
    for (gguf, prompts) in cases {
        let (capacity, plan) = (capacity_for(prompts, 6), plan_of(rig, &gguf));
        let on_cpu = |activations| {
            let mut backend = CpuBackend::new(plan_of(rig, &gguf), capacity, activations).unwrap();
            logits_of(&mut backend, plan.vocabulary(), prompts, 6)
        };
        let mut backend = open(rig, &plan, capacity).unwrap();
        let (exact, got) = (
            on_cpu(Activations::F32),
            logits_of(&mut backend, plan.vocabulary(), prompts, 6),
        );
        let (own, allowed) = (
            median_divergence(&exact, &got),
            median_divergence(&exact, &on_cpu(Activations::Int8)),
        );
        assert!(
            own <= 2.0 * allowed + 1e-4,
            "{own:e} against {allowed:e} for prompts of {prompts:?}"
        );
        assert!(
            got == logits_of(&mut backend, plan.vocabulary(), prompts, 6),
            "a second run differs"
        );
    }
}

#[test]
fn every_format_agrees_with_the_cpu_as_a_tied_embedding_and_head() {
    let (rig, n, k) = (Rig::emulated(), 40, 512);
    for format in rig.specs.formats() {
        let blocks = random_blocks(format, n * k, &mut Rng::with_seed(4));
        let tensor = Tensor::from_bytes("table", format.clone(), vec![k, n], blocks);
        // A token's own logit comes out near 4.
        let size = tensor.to_f32().iter().map(|it| it * it).sum::<f32>() / (n * k) as f32;
        let plan = || {
            let mut builder = Builder::default();
            let hidden = builder
                .call("embed", vec![weights(&tensor, 1.0)], vec![])
                .unwrap();
            let hidden = builder.end_trunk(hidden).unwrap();
            let norm = vec![
                hidden,
                Term::Vector(vec![1.0; k].into()),
                Term::Number(1e-12),
            ];
            let normed = builder.call("rms_norm", norm, vec![]).unwrap();
            let head = weights(&tensor, 4.0 / k as f32 / size.sqrt());
            let logits = builder.call("matmul", vec![head, normed], vec![]).unwrap();
            builder.end_head(logits).unwrap();
            builder.finish(64).unwrap()
        };
        let capacity = capacity_for(&[1], 8);
        let [exact, rounded] = [Activations::F32, Activations::Int8].map(|it| {
            logits_of(
                &mut CpuBackend::new(plan(), capacity, it).unwrap(),
                n,
                &[1],
                8,
            )
        });
        let got = logits_of(&mut open(&rig, &plan(), capacity).unwrap(), n, &[1], 8);
        let allowed = 2.0 * median_divergence(&exact, &rounded) + 1e-4;
        assert!(
            median_divergence(&exact, &got) <= allowed,
            "{}",
            format.name
        );
    }
}

fn the_audit_passes_sound_kernels(rig: &Rig) {
    for gguf in [support::qwen35_moe(), support::step35()] {
        let comparisons = audit(rig, &gguf);
        assert!(comparisons.len() > 20);
        for Comparison { step, error, .. } in comparisons {
            assert!(error < 0.03, "{step} is off by {error}");
        }
    }
}

pub fn audit(rig: &Rig, gguf: &support::Gguf) -> Vec<Comparison> {
    let (cache, options) = (tempfile::tempdir().unwrap(), options(Effort::Off));
    let tuner = &mut rig.tuner(&options, cache.path());
    compare_with_cpu(rig.device.clone(), tuner, plan_of(rig, gguf), KvType::F16).unwrap()
}

/// The longer chunks take the kernels of the second bucket, and pass a window's ring.
fn a_prompts_logits_do_not_depend_on_its_chunks(rig: &Rig, length: usize) {
    for gguf in [support::qwen35_moe(), support::step35()] {
        let plan = plan_of(rig, &gguf);
        let mut backend = open(rig, &plan, capacity_for(&[length], 0)).unwrap();
        let pages = Vec::from_iter(0..length.div_ceil(PAGE) as u32);
        let tokens = Vec::from_iter((0..length as u32).map(|it| it * 7 % 101));
        let rows = super::plans::rows(&tokens, &pages);
        let [whole, others @ ..] = [length, PAGE, 2 * PAGE].map(|chunk| {
            let logits = rows
                .chunks(chunk)
                .map(|it| backend.prompt_logits(it).unwrap());
            logits.collect::<Vec<_>>().concat()
        });
        assert!(others.iter().all(|other| *other == whole));
    }
}

/// One, three and ten of ten sequences each take kernels of their own.
fn a_sequences_logits_do_not_depend_on_its_batch(rig: &Rig) {
    for gguf in [support::qwen35_moe(), support::llama()] {
        let plan = plan_of(rig, &gguf);
        let mut backend = open(rig, &plan, capacity_for(&[1; 10], 2)).unwrap();
        let pages = Vec::from_iter(0..10);
        let mut run = |slots: &[u32]| {
            let step = |position| {
                let row = |&slot: &u32| Row {
                    token: 3 * slot + position as u32,
                    position,
                    pages: &pages[slot as usize..],
                    slot,
                    is_long: false,
                };
                let rows = Vec::from_iter(slots.iter().map(row));
                backend.run(Phase::Decode, &rows, Output::Logits).unwrap();
                backend
                    .logits()
                    .unwrap()
                    .split_off((slots.len() - 1) * plan.vocabulary())
            };
            [0, 1].map(step)
        };
        let alone = run(&[9]);
        assert!(run(&pages) == alone && run(&pages[7..]) == alone);
    }
}

macro_rules! on_both {
    ($($test:ident: $check:ident($($emulated:expr, $gpu:expr)?);)*) => {$(
        mod $test {
            #[test]
            fn in_the_emulator() {
                super::$check(&super::Rig::emulated() $(, $emulated)?);
            }

            #[test]
            #[ignore = "needs a GPU"]
            fn on_the_gpu() {
                super::$check(&super::Rig::gpu() $(, $gpu)?);
            }

            #[test]
            #[ignore = "needs a WebGPU adapter"]
            fn on_an_adapter() {
                super::$check(&super::Rig::adapter() $(, $emulated)?);
            }
        }
    )*};
}

pub(super) use on_both;

on_both! {
    embedding: embeds_every_format();
    sampling: samples_as_the_cpu_does();
    whole_models: models_agree_with_the_cpu();
    audits: the_audit_passes_sound_kernels();
    chunks: a_prompts_logits_do_not_depend_on_its_chunks(150, 1300);
    batches: a_sequences_logits_do_not_depend_on_its_batch();
}

#[test]
fn a_model_too_large_for_the_card_is_refused_with_the_sizes_and_the_context_is_lowered_to_fit() {
    let rig_with = |bytes| {
        let Rig { specs, device, .. } = Rig::emulated();
        let emulator =
            super::emulator::Emulator::new(device.info().arch.clone(), 4).with_free_bytes(bytes);
        Rig::new(specs, std::rc::Rc::new(emulator))
    };
    let (small, roomy) = (rig_with(1 << 20), rig_with(400 << 20));
    let plan = Graph {
        context: 1 << 30,
        ..plan_of(&small, &support::llama())
    };
    let refusal = |rig, context| {
        open(
            rig,
            &plan,
            Capacity {
                context,
                ..Capacity::default()
            },
        )
        .err()
        .unwrap()
        .to_string()
    };
    assert!(refusal(&small, None).contains("0.00 GB are free; use a smaller quantization"));

    let fitted = open(
        &roomy,
        &plan,
        Capacity {
            ..Capacity::default()
        },
    )
    .unwrap()
    .room()
    .context;
    assert!((12 << 20..16 << 20).contains(&(fitted * plan.kv_bytes_read(KvType::F16, 1))));
    // A context that is asked for may also take the memory of long chunks.
    let message = refusal(&roomy, Some(2 * fitted));
    let most: usize = message.rsplit(' ').nth(2).unwrap().parse().unwrap();
    assert!(most >= fitted && message.ends_with(&format!("--ctx {most} would fit")));
    assert_eq!(
        refusal(&roomy, Some(most + 1)).split("; ").last(),
        message.split("; ").last()
    );
}
