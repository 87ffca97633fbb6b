//! The kernel library's logic, in the emulator.

mod dtypes;
mod gpu;

use fastrand::Rng;

use super::emulator::Emulator;
use crate::device::{Buffer, Device};
use crate::error::{Error, Result};
use crate::kernels::{from_device, to_device};
use crate::library::operator::{Call, Operator, Rows, Span};
use crate::library::setup::{Request, Setup};
use crate::library::stack::{Matrices, Piece};
use crate::ops::product::Dtype;
use crate::spec::{Operation, Specs};
use crate::tune::random_blocks;
use crate::{Batch, Effort, Library, Options};

const N: usize = 21;
const K: usize = 256;
const EXPERTS: usize = 6;
const USED: usize = 3;

/// Matrices as a caller has them, and their true values.
struct Stack {
    format: &'static str,
    blocks: Vec<u8>,
    scales: Vec<f32>,
    values: Vec<f32>,
}

impl Stack {
    fn new(name: &'static str, count: usize, rng: &mut Rng) -> Self {
        let format = Specs::load(None).unwrap().format(name).unwrap();
        let blocks = random_blocks(&format, count * N * K, rng);
        let mut values = vec![0.0; count * N * K];
        format.decode(&blocks, &mut values);
        let typical = (values.iter().map(|it| it * it).sum::<f32>() / (count * N) as f32).sqrt();
        Self {
            format: name,
            blocks,
            scales: (0..count).map(|_| (0.5 + rng.f32()) / typical).collect(),
            values,
        }
    }

    fn shape(&self) -> [usize; 3] {
        [self.scales.len(), N, K]
    }

    fn times(&self, id: u32, x: &[f32]) -> Vec<f32> {
        let rows = self.values.chunks(K).skip(id as usize * N).take(N);
        let dot = |row: &[f32]| row.iter().zip(x).map(|(w, x)| w * x).sum::<f32>();
        rows.map(|row| dot(row) * self.scales[id as usize])
            .collect()
    }
}

/// One call's operands.
struct Inputs {
    x: Vec<f32>,
    ids: Vec<u32>,
    shares: Vec<f32>,
}

impl Inputs {
    fn new(request: &Request, tokens: usize, rng: &mut Rng) -> Self {
        let slots = tokens * request.used;
        let own_rows = request.row_for_each_slot || request.operation == Operation::MoeDown;
        let rows = if own_rows { slots } else { tokens };
        // Each group's largest is 127 steps, so that int8 holds it exactly.
        let mut value = |index| f32::from(if index % 32 == 5 { 127 } else { rng.i8(-127..) });
        Self {
            x: (0..rows * K).map(|index| value(index) / 128.0).collect(),
            ids: (0..slots).map(|_| rng.u32(..EXPERTS as u32)).collect(),
            shares: (0..slots).map(|_| rng.f32()).collect(),
        }
    }

    fn expected(&self, operation: Operation, stacks: &[&Stack]) -> Vec<f32> {
        let slots = 0..self.ids.len();
        let product = |stack: usize, slot: usize| {
            let row = slot * (self.x.len() / K) / self.ids.len();
            let id = if operation.has_experts() {
                self.ids[slot]
            } else {
                0
            };
            stacks[stack].times(id, &self.x[row * K..][..K])
        };
        let gated = |(gate, up): (f32, f32)| gate / (1.0 + (-gate).exp()) * up;
        match operation {
            Operation::GateUp | Operation::MoeGateUp => slots
                .flat_map(|slot| {
                    product(0, slot)
                        .into_iter()
                        .zip(product(1, slot))
                        .map(gated)
                })
                .collect(),
            Operation::MoeDown => {
                let mut sums = vec![0.0; slots.len() / USED * N];
                for slot in slots {
                    for (sum, y) in sums[slot / USED * N..].iter_mut().zip(product(0, slot)) {
                        *sum += self.shares[slot] * y;
                    }
                }
                sums
            }
            _ => slots.flat_map(|slot| product(0, slot)).collect(),
        }
    }
}

/// Results are near 1, and an f16 kernel's are good to about 1e-3 of that.
#[track_caller]
fn assert_close(got: &[f32], expected: &[f32], what: &str) {
    assert_eq!(got.len(), expected.len(), "{what}");
    for (index, (got, expected)) in got.iter().zip(expected).enumerate() {
        assert!(
            (got - expected).abs() < 0.02,
            "{what}: element {index} is {got}, not {expected}"
        );
    }
}

#[track_caller]
fn assert_refused<T>(result: Result<T>, cause: &str) {
    match result {
        Err(Error::Usage(message)) => assert!(message.contains(cause), "{message}"),
        other => panic!("expected {cause:?}, and got {:?}", other.err()),
    }
}

fn request(operation: Operation, row_for_each_slot: bool, batch: Batch) -> Request {
    let used = if operation.has_experts() { USED } else { 1 };
    Request {
        row_for_each_slot,
        ..Request::new(operation, used, batch)
    }
}

struct Bench {
    device: Emulator,
    setup: Setup,
    fault: Buffer,
    buffers: Vec<Buffer>,
    _cache: tempfile::TempDir,
}

impl Bench {
    fn new() -> Self {
        Self::forcing(None)
    }

    /// With that variant for every operation.
    fn forcing(variant: Option<&str>) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let options = Options::default().effort(Effort::Off).cache(folder.path());
        let (specs, mut tuning, cache) = options.resolve().unwrap();
        if let Some(variant) = variant.map(|it| specs.variant(it).unwrap()) {
            (tuning.forced).extend(variant.operations.iter().map(|&it| (it, variant.clone())));
        }
        let device = Emulator::new(specs.arch("sm_90a").unwrap(), 4);
        Self {
            setup: Setup::new(specs, tuning, cache, device.info()).unwrap(),
            fault: to_device(&device, &[0u32]).unwrap(),
            device,
            buffers: Vec::new(),
            _cache: folder,
        }
    }

    fn span<T: bytemuck::NoUninit>(&mut self, values: &[T]) -> Span {
        let buffer = to_device(&self.device, values).unwrap();
        let (address, length) = (buffer.address, values.len());
        self.buffers.push(buffer);
        Span { address, length }
    }

    /// The first half comes from the device, and is then freed; the rest from the host, one by one.
    fn matrices(&mut self, stack: &Stack) -> Matrices {
        let (count, each) = (stack.scales.len(), stack.blocks.len() / stack.scales.len());
        let (first, rest) = stack.blocks.split_at(count.div_ceil(2) * each);
        let mut pieces = vec![Piece::Device(self.span(first))];
        pieces.extend(rest.chunks(each).map(Piece::Host));
        let (format, scales) = (stack.format, Some(&stack.scales[..]));
        let matrices = (self.setup).matrices(&self.device, format, stack.shape(), &pieces, scales);
        self.buffers.pop();
        matrices.unwrap()
    }

    fn call(&mut self, operation: Operation, inputs: &Inputs, outputs: usize) -> Call<'static> {
        Call {
            input: Rows::Floats(self.span(&inputs.x)),
            ids: operation.has_experts().then(|| self.span(&inputs.ids)),
            shares: (operation == Operation::MoeDown).then(|| self.span(&inputs.shares)),
            output: self.span(&vec![f32::NAN; outputs]),
            scratch: 0,
            fault: self.fault.address,
        }
    }

    fn run<T: bytemuck::Pod>(&self, operator: &Operator, call: &Call) -> Vec<T> {
        let Span { address, length } = call.output;
        self.device
            .fill(address, 0xFF, size_of::<T>() * length)
            .unwrap();
        let memory = operator.allocate_scratch(&self.device).unwrap();
        let scratch = memory.address;
        let launches = operator.launches(&Call { scratch, ..*call }).unwrap();
        self.device.launch(&launches).unwrap();
        from_device(&self.device, address, length).unwrap()
    }

    fn faulted(&self) -> bool {
        from_device::<u32>(&self.device, self.fault.address, 1).unwrap() != [0]
    }
}

#[test]
fn each_operation_takes_any_batch_from_f32_or_from_shared_quantized_rows() {
    let (mut bench, rng) = (Bench::new(), &mut Rng::with_seed(1));
    let activations = bench.setup.activations(&bench.device, 67 * USED, K);
    let mut activations = activations.unwrap();
    let quantized = |tokens| Batch::of(tokens).quantized();
    for (operation, own_rows, formats, batch) in [
        (Operation::Matmul, false, &["Q4_K"][..], quantized(5)),
        (Operation::Matmul, false, &["F16"], Batch::of(1)),
        (Operation::GateUp, false, &["Q4_K", "Q8_0"], Batch::of(2)),
        (Operation::MoeGateUp, false, &["Q4_K", "Q8_0"], quantized(2)),
        (Operation::MoeDown, false, &["Q8_0"], quantized(2)),
        (Operation::MoeMatmul, false, &["Q4_K"], quantized(1)),
        (Operation::MoeMatmul, true, &["Q8_0"], quantized(1)),
        (Operation::MoeMatmul, false, &["Q8_0"], Batch::of(3)),
    ] {
        let request = request(operation, own_rows, batch);
        let count = if operation.has_experts() { EXPERTS } else { 1 };
        let stacks: Vec<_> = formats
            .iter()
            .map(|it| Stack::new(it, count, rng))
            .collect();
        let matrices: Vec<_> = stacks.iter().map(|it| bench.matrices(it)).collect();
        let operator = (bench.setup).operator(&bench.device, request, &Vec::from_iter(&matrices));
        let operator = operator.unwrap();
        // The last is more than a launch's scratch memory holds.
        for tokens in [0, 1, 67] {
            let what = format!("{} on {tokens} tokens", operator.product);
            let inputs = Inputs::new(&request, tokens, rng);
            let expected = inputs.expected(operation, &Vec::from_iter(&stacks));
            let call = bench.call(operation, &inputs, expected.len());
            let got = bench.run(&operator, &call);
            assert_close(&got, &expected, &what);
            if operator.product.quantized {
                let launches = activations.fill(bench.span(&inputs.x), Dtype::F32).unwrap();
                bench.device.launch(&launches).unwrap();
                let input = Rows::Quantized(&activations);
                assert_eq!(
                    bench.run::<f32>(&operator, &Call { input, ..call }),
                    got,
                    "{what}"
                );
            }
        }
    }
    assert!(!bench.faulted());
}

#[test]
fn wrong_calls_are_refused_and_a_wrong_id_is_reported() {
    let (mut bench, rng) = (Bench::new(), &mut Rng::with_seed(2));
    let operation = Operation::MoeMatmul;
    let request = request(operation, false, Batch::of(3));
    let stack = Stack::new("Q8_0", EXPERTS, rng);
    let matrices = bench.matrices(&stack);
    let operator = bench
        .setup
        .operator(&bench.device, request, &[&matrices])
        .unwrap();
    let mut inputs = Inputs::new(&request, 2, rng);
    let expected = inputs.expected(operation, &[&stack]);

    for id in [EXPERTS as u32, u32::MAX] {
        inputs.ids[USED] = id;
        bench.device.fill(bench.fault.address, 0, 4).unwrap();
        let call = bench.call(operation, &inputs, expected.len());
        let got = bench.run(&operator, &call);
        assert_close(&got[..USED * N], &expected[..USED * N], "the other token");
        assert!(bench.faulted());
    }

    let mut activations = bench.setup.activations(&bench.device, 1, K).unwrap();
    let (call, x) = (
        bench.call(operation, &inputs, expected.len()),
        bench.span(&inputs.x),
    );
    assert_refused(activations.fill(x, Dtype::F32), "room for 1");
    let short = |span: Span| Span {
        length: span.length - 1,
        ..span
    };
    let shifted = Span {
        address: x.address + 4,
        length: K,
    };
    for (call, cause) in [
        (
            Call {
                input: Rows::Floats(short(x)),
                ..call
            },
            "no multiple of 256",
        ),
        (
            Call {
                input: Rows::Floats(shifted),
                ..call
            },
            "16 bytes",
        ),
        (
            Call {
                input: Rows::Quantized(&activations),
                ..call
            },
            "Batch::quantized",
        ),
        (
            Call {
                ids: call.ids.map(short),
                ..call
            },
            "the ids must have 2 x 3",
        ),
        (
            Call {
                output: short(call.output),
                ..call
            },
            "the output must have 2 x 63",
        ),
    ] {
        assert_refused(operator.launches(&call), cause);
    }
}

#[test]
fn wrong_shapes_are_refused_at_set_up() {
    let (mut bench, rng) = (Bench::new(), &mut Rng::with_seed(3));
    let stack = Stack::new("Q8_0", EXPERTS, rng);
    for (format, shape, scales, cause) in [
        ("Q9", [EXPERTS, N, K], None, "unknown format"),
        ("Q8_0", [0, N, K], None, "experts must be"),
        ("Q8_0", [EXPERTS, usize::MAX, K], None, "n must be"),
        ("Q4_K", [EXPERTS, N, 32], None, "multiple of 256"),
        ("F16", [EXPERTS, N, 8], None, "multiple of 32"),
        ("Q8_0", [EXPERTS, N + 1, K], None, "not whole matrices"),
        ("Q8_0", [EXPERTS + 1, N, K], None, "hold 6 matrices"),
        ("Q8_0", [EXPERTS, N, K], Some(&[1.0][..]), "1 scales"),
    ] {
        let pieces = [Piece::Host(&stack.blocks)];
        assert_refused(
            bench
                .setup
                .matrices(&bench.device, format, shape, &pieces, scales),
            cause,
        );
    }
    assert_refused(
        bench.setup.activations(&bench.device, 1, 33),
        "multiple of 32",
    );

    let (experts, floats) = (
        &bench.matrices(&stack),
        &bench.matrices(&Stack::new("F16", 1, rng)),
    );
    let one = Batch::of(1);
    for (operation, used, batch, matrices, cause) in [
        (Operation::Matmul, 1, one, &[experts][..], "one matrix"),
        (Operation::Matmul, 1, one.quantized(), &[floats], "f32"),
        (
            Operation::MoeGateUp,
            1,
            one,
            &[experts, floats],
            "but up is",
        ),
        (Operation::MoeDown, 0, one, &[experts], "1 to 6 experts"),
        (Operation::MoeDown, 7, one, &[experts], "1 to 6 experts"),
        (Operation::MoeDown, 1, Batch::of(0), &[experts], "one token"),
    ] {
        let request = Request::new(operation, used, batch);
        assert_refused(
            bench.setup.operator(&bench.device, request, matrices),
            cause,
        );
    }
}

#[test]
fn the_public_types_can_cross_threads() {
    fn check<T: Send + Sync>() {}
    check::<(Library, crate::Weights, crate::Quantized, crate::Error)>();
    check::<(
        crate::Matmul,
        crate::GateUp<half::bf16>,
        crate::MoeGateUp,
        crate::MoeDown,
        crate::Indexed,
    )>();
}
