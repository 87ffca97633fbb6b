//! Random elementwise expressions: on the CPU, in the row kernel and in products' epilogues, each
//! against the bounds that `f64` gives.

use proptest::prelude::*;
use proptest::sample::select;
use proptest::strategy::ValueTree;

use super::models::on_both;
use super::operations;
use super::products::check_all;
use super::rig::{Rig, runner, shapes_to_draw};
use crate::cpu::simd::Simd;
use crate::cpu::{Cores, Elements};
use crate::ir::{Binary, Bounded, Literal, Scalar, Unary};
use crate::ops::product::{Epilogue, Product, Reach};
use crate::ops::rows::{Operand, RowsShape};
use crate::spec::{Operation, ShapeCase};
use crate::tune::{Effort, random_values};

/// Of the first `operands`. It reads them all, and is defined wherever they are finite.
fn expressions(operands: usize) -> impl Strategy<Value = Scalar> {
    use {Binary::*, Unary::*};
    let literal = || select(vec![-2.5, -0.3, 0.7, 1.5, 3.0]).prop_map(Scalar::literal);
    let positive = |x: Scalar| x.unary(Abs).binary(Add, Scalar::literal(0.25));
    let grow = move |inner: BoxedStrategy<Scalar>| {
        let binary = select(vec![Add, Subtract, Multiply, Divide, Min, Max]);
        let unary = select(vec![Negate, Abs, Sqrt, Exp, Log, Sigmoid, Silu]);
        prop_oneof![
            (inner.clone(), unary).prop_map(move |(x, function)| match function {
                Sqrt | Log => positive(x).unary(function),
                Exp => x.binary(Min, Scalar::literal(3.0)).unary(Exp),
                _ => x.unary(function),
            }),
            (
                inner.clone(),
                binary,
                prop_oneof![inner, literal()],
                any::<bool>()
            )
                .prop_map(move |(a, function, b, swapped)| {
                    let (a, b) = if swapped { (b, a) } else { (a, b) };
                    let is_literal = matches!(b, Scalar::Literal(_));
                    a.binary(
                        function,
                        if function == Divide && !is_literal {
                            positive(b)
                        } else {
                            b
                        },
                    )
                }),
        ]
    };
    let tree = (0..operands)
        .prop_map(Scalar::Operand)
        .prop_recursive(4, 12, 2, grow);
    (tree, select(vec![Add, Subtract, Multiply])).prop_map(move |(tree, join)| {
        let unread =
            Vec::from_iter((0..operands).filter(|&it| tree.operands().all(|own| own != it)));
        (unread.into_iter()).fold(tree, |tree, index| {
            tree.binary(join, Scalar::Operand(index))
        })
    })
}

fn draw<T>(name: &str, count: usize, strategy: impl Strategy<Value = T>) -> Vec<T> {
    let runner = &mut runner(name, 1);
    (0..count)
        .map(|_| strategy.new_tree(runner).unwrap().current())
        .collect()
}

#[test]
fn the_cpu_stays_within_the_bounds_and_the_bounds_are_tight() {
    const COUNT: usize = 1200;
    let (cores, rng) = (
        Cores::new(Some(1), Simd::best()).unwrap(),
        &mut fastrand::Rng::with_seed(1),
    );
    let [whole, gates, vector] =
        [COUNT, COUNT / 40, 30].map(|count| random_values(count, -3.0..3.0, rng));
    let operands = [
        Elements::Rows(&whole),
        Elements::Rows(&gates),
        Elements::Vector(&vector),
    ];
    for expression in draw("cpu", 300 * shapes_to_draw(1), expressions(3)) {
        let bound = |at: usize| {
            expression.bounded(&|index| {
                Bounded::exactly([whole[at], gates[at / 40], vector[at % 30]][index])
            })
        };
        let bounds = Vec::from_iter((0..COUNT).map(bound));
        let miss = Bounded::first_miss(&cores.evaluate(&expression, &operands, COUNT), &bounds);
        assert_eq!(miss, None, "{expression}");
        let tight = bounds
            .iter()
            .filter(|it| it.error < 1e-3 * (1.0 + it.value.abs()));
        assert!(tight.count() > COUNT * 9 / 10, "{expression}");
    }
}

#[test]
fn an_expression_prints_with_the_brackets_that_keep_its_order() {
    use {Binary::*, Scalar::Operand as X};
    let difference = X(0).binary(Subtract, X(1).binary(Subtract, X(2)));
    assert_eq!(difference.to_string(), "x0 - (x1 - x2)");
    assert_eq!(
        difference
            .binary(Divide, X(1).binary(Multiply, X(2)))
            .to_string(),
        "(x0 - (x1 - x2)) / (x1 * x2)"
    );
    let unchanged = Scalar::literal(1.0)
        .binary(Multiply, X(0))
        .binary(Min, Scalar::literal(f32::INFINITY));
    assert_eq!(unchanged, X(0));
}

/// Rows that are no multiple of a block, with whole, narrow, constant and normed operands.
pub fn row_shapes(count: usize) -> Vec<RowsShape> {
    let epsilon = Literal::new(0.01);
    let sizes = (
        select(vec![(1, 1), (3, 20), (1, 1030), (5, 128), (2, 1500)]),
        any::<bool>(),
    );
    let shape = |(((runs, run), normed), expression)| RowsShape {
        width: runs * run,
        run: bool::then_some(normed, run),
        operands: vec![
            if normed {
                Operand::Normed { epsilon }
            } else {
                Operand::Input { width: runs * run }
            },
            Operand::Input { width: runs * run },
            Operand::Input { width: runs },
            Operand::Vector { length: run },
        ],
        expression,
    };
    draw("rows", count, (sizes, expressions(4)).prop_map(shape))
}

fn the_row_kernel_stays_within_the_bounds(rig: &Rig, count: usize) {
    let shapes = row_shapes(count * shapes_to_draw(1));
    let failures = Vec::from_iter(
        shapes
            .iter()
            .flat_map(|it| operations::failures(rig, it, Effort::Full)),
    );
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

/// Every operation in turn, by each variant that takes it in turn.
fn epilogues_stay_within_the_bounds(rig: &Rig, count: usize) {
    let variants = rig.specs.variants_for(rig.generator.arch());
    let kernel = |index: usize| {
        let operation = Operation::ALL[index % Operation::ALL.len()];
        let case = ShapeCase {
            operation,
            format: "Q8_0".into(),
            m: [1, 3, 19][index % 3],
            n: 37,
            k: 256,
            experts: 5,
            used: 2,
        };
        let mut product = Product::from_case(&case, &rig.specs).unwrap();
        let operands = match operation {
            Operation::MoeMatmul | Operation::MoeGateUp => Vec::new(),
            _ => vec![Reach::Element, Reach::Token, Reach::Row],
        };
        let result = draw(
            &format!("epilogue {index}"),
            1,
            expressions(product.factors() + operands.len()),
        )
        .remove(0);
        product.epilogue = Epilogue {
            operands,
            ..Epilogue::of(result)
        };
        product
            .matrices
            .iter_mut()
            .for_each(|it| it.bias = index.is_multiple_of(2));
        let mut variants = variants.iter().cycle().skip(index).take(variants.len());
        let fitting = |it| {
            product
                .fitting(&rig.generator, std::slice::from_ref(it), 4)
                .unwrap()
                .0
                .into_iter()
                .next()
        };
        let candidate = variants.find_map(fitting).unwrap();
        (product, candidate)
    };
    check_all(
        rig,
        &Vec::from_iter((0..count * shapes_to_draw(1)).map(kernel)),
        2,
    );
}

on_both! {
    row_kernel: the_row_kernel_stays_within_the_bounds(8, 40);
    epilogues: epilogues_stay_within_the_bounds(15, 60);
}
