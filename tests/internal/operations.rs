//! Every candidate of the operations other than products, through the tuner's own check.

use std::fs;

use super::checkpoint::SPECS;
use super::models::on_both;
use super::rig::{Rig, options};
use crate::codegen::Rendered;
use crate::error::Result;
use crate::ir::{KvType, Scalar, Unary};
use crate::kernels::Compiled;
use crate::ops::attention::{AttentionShape, Gate, Sparse};
use crate::ops::by_heads::ByHeadsShape;
use crate::ops::convolution::{ConvolutionProblem, ConvolutionShape};
use crate::ops::delta_net::{DeltaNetProblem, DeltaNetShape};
use crate::ops::hidden_ring::RingShape;
use crate::ops::indexer::IndexerShape;
use crate::ops::mamba2::{Mamba2Problem, Mamba2Shape};
use crate::ops::permute::PermuteShape;
use crate::ops::sample::{Adjust, Logprobs, Sample};
use crate::ops::slice::SliceShape;
use crate::ops::streams::{SpreadShape, Sum};
use crate::report::Silent;
use crate::spec::Specs;
use crate::tune::{Effort, Entrant, Fixture, Problem};

pub const PLAIN: AttentionShape = AttentionShape {
    heads: 4,
    kv_heads: 2,
    head_size: 64,
    rotated_pairs: 32,
    halves: true,
    norms: false,
    normed_values: false,
    borrows: false,
    latent: false,
    capped: false,
    window: None,
    sparse: None,
    sinks: true,
    gate: None,
    kv: KvType::F16,
    sequences: Some(1),
    appends: true,
};

const INDEXER: IndexerShape = IndexerShape {
    heads: 3,
    head_size: 16,
    rotated_pairs: 4,
    halves: true,
    groups: 40,
    group_size: 4,
};

pub fn delta_net(head_size: usize, taps: usize, sequences: Option<usize>) -> DeltaNetProblem {
    let shape = DeltaNetShape {
        key_heads: 1,
        value_heads: 2,
        head_size,
        grouped: taps == 2,
        taps,
        sigmoid_gate: head_size < 128,
    };
    DeltaNetProblem { shape, sequences }
}

/// Convolutions, Mamba-2 and streams.
fn mixers() -> Vec<Box<dyn Problem>> {
    let mut problems: Vec<Box<dyn Problem>> = Vec::new();
    for (prefill, taps, dilation) in [(false, 3, 1), (true, 4, 3)] {
        let shape = ConvolutionShape {
            channels: 132,
            taps,
            dilation,
            biased: true,
            silu: prefill,
            factored: true,
            gated: true,
        };
        problems.push(Box::new(ConvolutionProblem { shape, prefill }));
    }
    for (prefill, head_size, state_size) in [(false, 16, 256), (true, 32, 64), (true, 16, 240)] {
        let shape = Mamba2Shape {
            heads: 4,
            head_size,
            groups: 2,
            state_size,
        };
        problems.push(Box::new(Mamba2Problem { shape, prefill }));
    }
    problems.push(Box::new(SpreadShape {
        streams: 3,
        width: 600,
        share: Some(Scalar::IDENTITY.unary(Unary::Silu)),
        adds: true,
        normed: true,
    }));
    for within in [false, true] {
        problems.push(Box::new(Sum {
            streams: 3,
            width: 300,
            within,
        }));
    }
    problems
}

fn mixers_match_the_cpu(rig: &Rig) {
    assert_none_fails(rig, &mixers());
}

/// Between them they have every option, and the largest and the smallest heads.
pub fn problems() -> Vec<Box<dyn Problem>> {
    others().into_iter().chain(mixers()).collect()
}

fn others() -> Vec<Box<dyn Problem>> {
    let windowed = AttentionShape {
        heads: 10,
        kv_heads: 1,
        head_size: 16,
        rotated_pairs: 4,
        halves: false,
        norms: true,
        normed_values: true,
        capped: true,
        window: Some(100),
        gate: Some(Gate::PerHead),
        kv: KvType::Q8,
        sequences: Some(2),
        appends: false,
        ..PLAIN
    };
    let large = AttentionShape {
        heads: 2,
        kv_heads: 1,
        head_size: 256,
        norms: true,
        sinks: false,
        gate: Some(Gate::InQuery),
        ..PLAIN
    };
    let borrowing = AttentionShape {
        head_size: 32,
        rotated_pairs: 16,
        norms: true,
        borrows: true,
        window: Some(20),
        appends: false,
        ..PLAIN
    };
    let wide = AttentionShape {
        heads: 3,
        head_size: 272,
        window: Some(50),
        ..windowed
    };
    let latent = AttentionShape {
        heads: 17,
        kv_heads: 1,
        head_size: 48,
        rotated_pairs: 8,
        halves: false,
        latent: true,
        sinks: false,
        ..PLAIN
    };
    let sparse = AttentionShape {
        head_size: 32,
        rotated_pairs: 4,
        sparse: Some(Sparse {
            groups: 11,
            group_size: 4,
        }),
        ..large
    };
    let mut problems: Vec<Box<dyn Problem>> = vec![
        Box::new(INDEXER),
        Box::new(SliceShape {
            width: 700,
            count: 300,
        }),
    ];
    for (format, n, k, sequences) in [
        ("Q5_0", 40, 160, None),
        ("IQ3_S", 16, 256, Some(1)),
        ("F32", 24, 288, Some(32)),
    ] {
        let format = SPECS.format(format).unwrap();
        problems.push(Box::new(ByHeadsShape {
            format,
            heads: 2,
            n,
            k,
            sequences,
        }));
    }
    for shape in [PLAIN, windowed, large, borrowing, wide, latent, sparse] {
        let prefill = AttentionShape {
            sequences: None,
            appends: false,
            ..shape
        };
        problems.extend([shape, prefill].map(|it| Box::new(it) as _));
    }
    // For `wgmma`, with more jobs than an emulated card has blocks.
    let warpgroups = [
        AttentionShape {
            head_size: 128,
            kv: KvType::F16,
            ..windowed
        },
        AttentionShape {
            heads: 3,
            head_size: 448,
            rotated_pairs: 32,
            ..latent
        },
    ];
    problems.extend(warpgroups.map(|shape| {
        Box::new(AttentionShape {
            sequences: None,
            appends: false,
            ..shape
        }) as _
    }));
    let nets = [
        delta_net(128, 4, Some(1)),
        delta_net(16, 2, Some(3)),
        delta_net(64, 4, None),
    ];
    problems.extend(nets.map(|it| Box::new(it) as _));
    for (normed, joins) in [(true, true), (false, true), (true, false), (false, false)] {
        problems.push(Box::new(RingShape {
            width: 96,
            normed,
            joins,
        }));
    }
    problems.push(Box::new(Sample {
        vocabulary: 9001,
        sequences: 1,
    }));
    problems.push(Box::new(PermuteShape {
        width: 288,
        run: 96,
    }));
    problems.push(Box::new(Adjust { vocabulary: 9001 }));
    problems.push(Box::new(Logprobs { vocabulary: 9001 }));
    problems
}

/// All the candidates of a problem, with their sources.
pub fn entrants(rig: &Rig, problem: &dyn Problem, effort: Effort) -> Vec<Entrant> {
    rig.space(&options(effort))
        .shortlist(problem, &Silent)
        .unwrap()
}

pub fn sources(rig: &Rig, problems: &[Box<dyn Problem>]) -> Vec<Rendered> {
    let entrants = problems
        .iter()
        .flat_map(|it| entrants(rig, &**it, Effort::Full));
    entrants.map(|it| it.source).collect()
}

/// Those that fail the problem's check, each with its fault.
pub fn failures(rig: &Rig, problem: &dyn Problem, effort: Effort) -> Vec<String> {
    failures_among(rig, problem, &entrants(rig, problem, effort), |kernels| {
        problem.fixture(rig.testbed(), kernels, 0)
    })
}

/// The same for any `entrants`, on any `fixture`.
pub fn failures_among<'a>(
    rig: &Rig,
    problem: &dyn Problem,
    entrants: &[Entrant],
    fixture: impl FnOnce(&[&Compiled]) -> Result<Box<dyn Fixture + 'a>>,
) -> Vec<String> {
    let testbed = rig.testbed();
    let sources = Vec::from_iter(entrants.iter().map(|it| &it.source));
    let kernels = Compiled::all(testbed.device, &sources, &Silent).into_iter();
    let kernels =
        Vec::from_iter(kernels.map(|it| it.unwrap_or_else(|error| panic!("{problem}: {error}"))));
    let fixture = fixture(&Vec::from_iter(&kernels)).unwrap();
    let failure = |(Entrant { candidate, .. }, kernel): (&Entrant, &Compiled)| {
        let wrong = fixture.check(kernel, candidate).unwrap().err()?;
        Some(format!("{problem} as {candidate}: {wrong}"))
    };
    entrants.iter().zip(&kernels).filter_map(failure).collect()
}

fn every_candidate_matches_the_cpu(rig: &Rig) {
    assert_none_fails(rig, &others());
}

fn assert_none_fails(rig: &Rig, problems: &[Box<dyn Problem>]) {
    let failures = Vec::from_iter(
        problems
            .iter()
            .flat_map(|it| failures(rig, &**it, Effort::Full)),
    );
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

on_both! {
    mixers: mixers_match_the_cpu();
    candidates: every_candidate_matches_the_cpu();
}

#[test]
fn the_check_finds_a_fault_planted_in_each_kind_of_kernel() {
    let prefill = AttentionShape {
        sequences: None,
        appends: false,
        ..PLAIN
    };
    let sample = Sample {
        vocabulary: 9001,
        sequences: 1,
    };
    let faults: [(&dyn Problem, &str, &str, &str); 5] = [
        (
            &PLAIN,
            "attention/attend.cu",
            "fmaf(other.statistics.z, a, statistics.z)",
            "(other.statistics.z + statistics.z)",
        ),
        (
            &PLAIN,
            "attention/attend.cu",
            "own_key[VALUE_WORDS + i] = shared.heads[BUNDLE + 1][i]",
            "own_key[VALUE_WORDS + i] = 0",
        ),
        (&prefill, "attention/softmax.cuh", "age < 0", "age < -1"),
        (
            &delta_net(64, 4, None),
            "delta_net/scan.cu",
            "key_head_of(head)",
            "key_head_of(head = 0)",
        ),
        (
            &sample,
            "sample/sample.cu",
            "-gap - logf(-logf(uniform))",
            "-gap",
        ),
    ];
    let built_in = Specs::load(None).unwrap();
    for (problem, stem, sound, wrong) in faults {
        let (folder, name) = (tempfile::tempdir().unwrap(), format!("{stem}.tera"));
        let (path, text) = (
            folder.path().join("templates/cuda").join(&name),
            &built_in.templates()[&name],
        );
        assert!(text.contains(sound), "{name} lacks {sound}");
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text.replacen(sound, wrong, 1)).unwrap();
        let rig = Rig::emulated_with(Specs::load(Some(folder.path())).unwrap());
        assert_eq!(
            failures(&rig, problem, Effort::Off).len(),
            1,
            "{wrong} passes"
        );
    }
}

#[test]
fn a_kernel_that_lists_parameters_of_its_own_is_refused() {
    let (folder, name) = (tempfile::tempdir().unwrap(), "attention/append.cu.tera");
    let text =
        Specs::load(None).unwrap().templates()[name].replace("{{ parameters }}", "u32* cache");
    fs::create_dir_all(folder.path().join("templates/cuda/attention")).unwrap();
    fs::write(folder.path().join("templates/cuda").join(name), text).unwrap();
    let rig = Rig::emulated_with(Specs::load(Some(folder.path())).unwrap());
    let shape = AttentionShape {
        appends: false,
        ..PLAIN
    };
    let error = rig
        .space(&options(Effort::Off))
        .shortlist(&shape, &Silent)
        .err()
        .unwrap();
    assert!(
        error
            .to_string()
            .contains("attention/append.cu.tera must take `({{ parameters }})`"),
        "{error}"
    );
}
