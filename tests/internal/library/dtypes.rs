//! Operations on 16-bit values give the bits of those on `f32`, rounded.

use fastrand::Rng;
use half::{bf16, f16};

use super::{Bench, EXPERTS, Inputs, K, Stack, USED, request};
use crate::Batch;
use crate::device::Device;
use crate::library::operator::{Call, Rows};
use crate::library::setup::Request;
use crate::ops::product::Dtype;
use crate::spec::Operation;

fn narrow(dtype: Dtype, values: &[f32]) -> Vec<u16> {
    let bits = |&value: &f32| match dtype {
        _ if value.is_nan() => u16::MAX,
        Dtype::F16 => f16::from_f32(value).to_bits(),
        _ => bf16::from_f32(value).to_bits(),
    };
    values.iter().map(bits).collect()
}

fn widen(dtype: Dtype, bits: &[u16]) -> Vec<f32> {
    let value = |&bits: &u16| match dtype {
        Dtype::F16 => f16::from_bits(bits).to_f32(),
        _ => bf16::from_bits(bits).to_f32(),
    };
    bits.iter().map(value).collect()
}

#[test]
fn kernels_for_a_few_tokens_convert_16_bits_themselves() {
    let (one, quantized) = (Batch::of(1), Batch::of(2).quantized());
    let cases = [
        (Operation::Matmul, &["Q4_K"][..], one, Dtype::Bf16),
        (Operation::Matmul, &["F16"], Batch::of(3), Dtype::F16),
        (Operation::MoeGateUp, &["Q8_0"; 2], one, Dtype::F16),
        (Operation::MoeDown, &["Q8_0"], quantized, Dtype::Bf16),
    ];
    assert_rounded_once(Bench::new(), &cases, false);
}

#[test]
fn kernels_for_many_tokens_take_16_bits_through_copies() {
    let many = Batch::of(512);
    let cases = [
        (Operation::GateUp, &["Q8_0"; 2][..], many, Dtype::F16),
        (Operation::MoeMatmul, &["Q8_0"], many, Dtype::Bf16),
        (Operation::MoeDown, &["Q8_0"], many, Dtype::Bf16),
    ];
    assert_rounded_once(Bench::forcing(Some("gemm")), &cases, true);
}

fn assert_rounded_once(
    mut bench: Bench,
    cases: &[(Operation, &[&'static str], Batch, Dtype)],
    has_copies: bool,
) {
    let rng = &mut Rng::with_seed(7);
    let mut activations = (bench.setup.activations(&bench.device, 19 * USED, K)).unwrap();
    for &(operation, formats, batch, dtype) in cases {
        let count = if operation.has_experts() { EXPERTS } else { 1 };
        let stacks = Vec::from_iter(formats.iter().map(|it| Stack::new(it, count, rng)));
        let matrices = Vec::from_iter(stacks.iter().map(|it| bench.matrices(it)));
        let plain = request(operation, false, batch);
        let [wide, mut own] = [plain, Request { dtype, ..plain }].map(|request| {
            let matrices = Vec::from_iter(&matrices);
            (bench.setup.operator(&bench.device, request, &matrices)).unwrap()
        });
        // The last launch is shorter than the others, which moves the copies in its scratch memory.
        own.at_once = own.at_once.min(8);
        let what = format!("{} in {dtype:?}", own.product);
        assert_eq!(own.scratch.copies != [0, 0], has_copies, "{what}");

        let mut inputs = Inputs::new(&plain, 19, rng);
        let mut values = Vec::from_iter(inputs.x.iter().map(|it| it * (0.5 + rng.f32())));
        values[7] = f32::NAN;
        let x = narrow(dtype, &values);
        inputs.x = widen(dtype, &x);
        let outputs = 19 * own.product.slots() * own.product.matrices[0].n;
        let call = bench.call(operation, &inputs, outputs);
        let expected = narrow(dtype, &bench.run(&wide, &call));
        assert!(
            expected[0] == u16::MAX && expected[outputs - 1] != u16::MAX,
            "{what}"
        );

        let (x, output) = (bench.span(&x), bench.span(&vec![0u16; outputs]));
        let mut forms = vec![Rows::Floats(x)];
        if own.product.quantized {
            let launches = activations.fill(x, dtype).unwrap();
            bench.device.launch(&launches).unwrap();
            forms.push(Rows::Quantized(&activations));
        }
        for input in forms {
            let got = bench.run(
                &own,
                &Call {
                    input,
                    output,
                    ..call
                },
            );
            assert_eq!(narrow(dtype, &widen(dtype, &got)), expected, "{what}");
        }
    }
}

#[test]
fn a_bias_is_added_by_kernels_for_few_tokens_and_for_many() {
    let rng = &mut Rng::with_seed(8);
    let stack = Stack::new("Q8_0", 1, rng);
    let bias = Vec::from_iter((0..super::N).map(|it| it as f32));
    for (variant, tokens) in [(None, 1), (Some("gemm"), 512)] {
        let mut bench = Bench::forcing(variant);
        let matrices = bench.matrices(&stack);
        let request = Request {
            bias: Some(bench.span(&bias).address),
            ..request(Operation::Matmul, false, Batch::of(tokens))
        };
        let operator = (bench.setup.operator(&bench.device, request, &[&matrices])).unwrap();
        let inputs = Inputs::new(&request, 3, rng);
        let sums = inputs.expected(Operation::Matmul, &[&stack]);
        let expected = Vec::from_iter(sums.iter().zip(bias.iter().cycle()).map(|(y, b)| y + b));
        let call = bench.call(Operation::Matmul, &inputs, expected.len());
        super::assert_close(&bench.run(&operator, &call), &expected, "a bias");
    }
}
