//! LayerNorm, exact GELU and learned positions, and the families that are made of them.

use super::checkpoint::{SPECS, assert_error};
use super::families::recorded_in;
use super::models::on_both;
use super::operations::failures;
use super::plans::assert_matches_transformers;
use super::rig::Rig;
use super::support::Folder;
use crate::backend::Capacity;
use crate::backend::cpu::{Activations, CpuBackend};
use crate::ir::{Binary, Literal, Scalar, Unary};
use crate::model;
use crate::ops::Graph;
use crate::ops::bidirectional::BidirectionalShape;
use crate::ops::embed::{EmbedShape, Index, Position};
use crate::ops::rows::{Operand, RowsShape};
use crate::spec::model::FileKind;
use crate::tune::{Effort, Problem};

pub fn problems() -> Vec<Box<dyn Problem>> {
    let epsilon = Literal::new(1e-5);
    let steps = Scalar::Operand(1).binary(Binary::Multiply, Scalar::literal(5.0));
    let rows = RowsShape {
        width: 2 * 200,
        run: Some(200),
        operands: vec![
            Operand::Standardized { epsilon },
            Operand::Input { width: 1 },
        ],
        expression: (Scalar::IDENTITY.binary(Binary::Add, steps.unary(Unary::Floor)))
            .unary(Unary::Erf),
    };
    let table = EmbedShape {
        format: SPECS.format("F16").unwrap(),
        k: 96,
        by: Index::Position,
    };
    let heads = |heads, head_size| Box::new(BidirectionalShape { heads, head_size });
    vec![
        Box::new(rows),
        Box::new(table),
        Box::new(Position),
        heads(3, 32),
        heads(1, 80),
    ]
}

fn their_kernels_match_the_cpu(rig: &Rig) {
    for problem in problems() {
        assert_eq!(failures(rig, &*problem, Effort::Full), [""; 0]);
    }
}

on_both! {
    kernels: their_kernels_match_the_cpu();
}

#[test]
fn erf_has_its_tabulated_values() {
    for (x, expected) in [
        (0.0, 0.0),
        (0.5, 0.520_499_877_813_046_5),
        (-2.0, -0.995_322_265_018_952_7),
        (5.9, 1.0),
        (f64::NEG_INFINITY, -1.0),
    ] {
        assert!((Unary::Erf.apply(x) - expected).abs() < 1e-14, "{x}");
    }
}

/// GPT-2, BERT, two rerankers and a decoder, as `tests/golden/classic.py` records them.
pub fn recorded(index: usize) -> (Folder, Vec<f32>) {
    let mut all = recorded_in(include_str!("../golden/classic.jsonl"));
    all.nth(index).unwrap()
}

#[test]
fn gpt2_gives_the_logits_of_transformers() {
    let (folder, expected) = recorded(0);
    assert_matches_transformers(&folder, &expected);
}

pub fn tiny(family: &str) -> Graph {
    let file = SPECS.models().iter().find(|it| it.name == family).unwrap();
    model::tiny(file, FileKind::Safetensors, false, &SPECS, 0).unwrap()
}

#[test]
fn a_context_beyond_the_learned_positions_is_refused() {
    let open = |context| {
        let capacity = Capacity {
            context: Some(context),
            ..Capacity::default()
        };
        CpuBackend::new(tiny("gpt2"), capacity, Activations::F32)
    };
    assert!(open(256).is_ok());
    assert_error(open(257), "257 tokens is more than the 256 positions");
}
