//! The emulator's own tests: it computes what a card would, and it catches what it claims to.

use half::f16;

use crate::codegen::Source;
pub use crate::device::Emulator;
use crate::device::{Device, Launch};
use crate::error::{Error, Result};
use crate::report::Silent;
use crate::spec::Arch;
use crate::tests::jit::arch;

const SHARED_BYTES: usize = 4104;

impl Emulator {
    /// Keeps its objects beside the test binary.
    pub fn new(arch: Arch, sms: usize) -> Self {
        let binary = std::env::current_exe().unwrap();
        Self::open(arch, sms, binary.parent().unwrap()).unwrap_or_else(|error| panic!("{error}"))
    }
}

fn emulator() -> Emulator {
    Emulator::new(arch((9, 0)), 4)
}

/// Runs `statements` on two blocks, with `words` in the buffer `data` and with `t` as the thread's
/// index. The statements' first line is line 3.
fn run(threads: u32, statements: &str, words: &[u32]) -> Result<Vec<u32>> {
    let source = Source::handwritten(
        "probe",
        String::new(),
        format!(
            "KERNEL({threads}, 1) probe(u32* data, i64 count) {{\n\
             const int t = thread_index();\n{statements}\n}}"
        ),
        [threads as usize, SHARED_BYTES],
    );
    let device = emulator();
    let data = device.allocate(size_of_val(words))?;
    device.write(data.address, bytemuck::cast_slice(words))?;
    let launch = Launch {
        function: device.compile(&[&source], &Silent).remove(0)?,
        blocks: 2,
        arguments: vec![data.address, words.len() as u64],
    };
    device.record(&[launch])?.replay()?;
    let mut result = words.to_vec();
    device.read(data.address, bytemuck::cast_slice_mut(&mut result))?;
    Ok(result)
}

fn pair(low: f16, high: f16) -> u32 {
    u32::from(low.to_bits()) | u32::from(high.to_bits()) << 16
}

#[test]
fn faults_name_the_kernel_and_their_cause() {
    #[rustfmt::skip]
    let cases = [
        ("if (block_index() == 1 && t == 37) data[0] = data[count + 1];", "block 1, thread 37: an access out of bounds"),
        ("data[count] = 0;", "just past a buffer of 252 bytes"),
        ("(&shared_memory<u32>())[1026] = 0;", "just past a buffer of 4104 bytes"),
        ("(&shared_memory<u32>())[1028] = 0;", "thread 0: an access out of bounds"),
        ("shared_memory<u32[1027]>()[0] = 0;", "uses 4108 bytes of shared memory and was given 4104"),
        ("u32 to[2]; load_streaming<8>(to, data + t);", "thread 1: a misaligned access of 8 bytes"),
        ("*(uint2*)(data + t) = uint2{1, 2};", "thread 1: a misaligned access"),
        ("float4 v = *(const float4*)(data + t); data[0] = v.y;", "thread 1: a misaligned access"),
        ("data[0] = load_fresh(&shared_memory<u32>());", "a global access to shared memory"),
        ("copy_async((uint4*)data, data);", "out of bounds of shared memory"),
        ("if (t < 60) data[t] = shuffle(t, 0);", "thread 32: the exchange at line 3 lacks 4 exited lanes"),
        ("if (t == 5) sync_block();\nshuffle_xor(t, 1);", "deadlock: it waits at line 4, and thread 5 at line 3"),
    ];
    for (statements, expected) in cases {
        let Err(Error::Device(message)) = run(64, statements, &[0; 63]) else {
            panic!("no fault in `{statements}`");
        };
        assert!(message.starts_with("kernel probe: "), "{message}");
        assert!(message.contains(expected), "`{statements}` gave: {message}");
    }
    assert_eq!(run(64, "data[0] = count;", &[0]).unwrap(), [1]);
}

#[test]
fn a_body_that_does_not_compile_gives_the_log() {
    let error = run(32, "data[0] = undeclared_name;", &[0]).unwrap_err();
    assert!(matches!(error, Error::Compile(log) if log.contains("undeclared_name")));
}

#[test]
fn barriers_and_shuffles_reduce_blocks_on_several_host_threads() {
    let statements = "
        if (t >= 480) return;
        auto& sums = shared_memory<u32[15]>();
        u32 sum = data[2 + t] * (block_index() + 1);
        #pragma unroll
        for (int mask = 1; mask < 32; mask *= 2) sum += shuffle_xor(sum, mask);
        sum = warp_max(shuffle(sum, 3) * (t % 32 == 9));
        if (t % 32 == 0) sums[t / 32] = sum;
        sync_block();
        if (t % 32 != 0) return;
        sync_block();
        if (t == 0) for (u32 part : sums) data[block_index()] += part;";
    std::thread::scope(|scope| {
        for factor in 1..5 {
            scope.spawn(move || {
                let values = (0..480).map(|value| value * factor);
                let words: Vec<u32> = [0, 0].into_iter().chain(values).collect();
                let sum: u32 = words.iter().sum();
                assert_eq!(run(512, statements, &words).unwrap()[..2], [sum, 2 * sum]);
            });
        }
    });
}

#[test]
fn a_copy_lands_when_its_batch_is_awaited_and_each_block_starts_poisoned() {
    let statements = "
        auto& tiles = shared_memory<uint4[3]>();
        data[8] = tiles[2].x;
        tiles[0].x = tiles[2].x = 0;
        for (int i = 0; i < 2; ++i) copy_async(tiles + i, data + 4 * i), commit_copies();
        data[9] = tiles[0].x;
        await_copies<1>();
        data[10] = tiles[0].x, data[11] = tiles[1].x;
        await_copies<0>();
        data[12] = tiles[1].w;";
    let words: Vec<u32> = (100..113).collect();
    assert_eq!(
        run(1, statements, &words).unwrap()[8..],
        [!0, !0, 100, !0, 107]
    );
}

#[test]
fn mma_is_a_matrix_product() {
    let a = |row: usize, k: usize| ((row * 7 + k * k * 3) % 23) as f32 - 11.0;
    let b = |column: usize, k: usize| ((column * 5 + k * 11) % 17) as f32 / 4.0 - 2.0;
    let a_values = (0..256).map(|i| a(i / 16, i % 16));
    let b_values = (0..128).map(|i| b(i / 16, i % 16));
    let halves: Vec<_> = a_values.chain(b_values).map(f16::from_f32).collect();
    let mut words: Vec<_> = halves.chunks(2).map(|two| pair(two[0], two[1])).collect();
    words.resize(192 + 128, 0);
    let statements = "
        const u32 *a = data + t / 4 * 8 + t % 4, *b = a + 128;
        float c[4] = {1, 1, 1, 1};
        for (int i = 0; i < 2; ++i) mma(c, a[0], a[64], a[4], a[68], b[0], b[4]);
        for (int i = 0; i < 4; ++i) data[192 + i / 2 * 64 + 2 * t + i % 2] = as_bits(c[i]);";
    for (i, &bits) in run(32, statements, &words).unwrap()[192..]
        .iter()
        .enumerate()
    {
        let product: f32 = (0..16).map(|k| a(i / 8, k) * b(i % 8, k)).sum();
        assert_eq!(f32::from_bits(bits), 1.0 + 2.0 * product, "element {i}");
    }
}

#[test]
fn f16_conversions_match_the_half_crate() {
    let finite = (0..=u16::MAX).map(f16::from_bits).filter(|x| x.is_finite());
    // Each value, the tie above it, and the floats on both sides of that tie.
    let inputs: Vec<u32> = finite
        .flat_map(|x| {
            let next = f16::from_bits(x.to_bits() + 1)
                .to_f32()
                .clamp(-65536.0, 65536.0);
            let tie = ((x.to_f32() + next) / 2.0).to_bits();
            [x.to_f32().to_bits(), tie - 1, tie, tie + 1]
        })
        .collect();
    let statements = "
        if (block_index() == 0) for (int i = 0; i < count; ++i)
            data[i] = as_bits(from_f16(to_f16x2(0, as_float(data[i])) >> 16));";
    for (&input, output) in inputs.iter().zip(run(1, statements, &inputs).unwrap()) {
        let expected = f16::from_f32(f32::from_bits(input)).to_f32();
        assert_eq!(output, expected.to_bits(), "{input:#x}");
    }
}

#[test]
fn arithmetic_follows_ptx() {
    let cases = [
        ("prmt(0x83021180, 0x77665544, 0xF0B94)", 0x80ff_0044),
        (
            "dp4a(0xff000102, 0x8005ff03, 10)",
            (10 + 6 - 1 - 255 * 128_i32) as u32,
        ),
        ("funnel_right(0x89abcdef, 0x01234567, 12)", 0x5678_9abc),
        ("__float2int_rn(2.5f) + 16 * __float2int_rn(3.5f)", 0x42),
        (
            "__float2int_rn(1e20f) + __float2int_rn(as_float(~0u))",
            0x7fff_ffff,
        ),
        ("min(-1, 2) + max(5u, 3u)", 4),
        ("sub_f16x2(0x64053c00, 0x64004000)", 0x4500_bc00),
        // (1 + 2^-10)^2 - (1 + 2^-9) is 2^-20 only if the product is not rounded.
        ("fma_f16x2(0x7bff3c01, 0x40003c01, 0x0000bc02)", 0x7c00_0010),
        (
            "as_bits(fmaf(0x1.001p0f, 0x1.001p0f, -0x1.002p0f))",
            0x3380_0000,
        ),
    ];
    let statements: String = (cases.iter().enumerate())
        .map(|(i, (expression, _))| format!("data[{i}] = {expression};\n"))
        .collect();
    let results = run(1, &statements, &cases.map(|_| 0)).unwrap();
    assert_eq!(results, cases.map(|(_, expected)| expected));
}

#[test]
fn buffers_are_poisoned_bounded_and_counted() {
    let device = emulator().with_free_bytes(100);
    let buffer = device.allocate(60).unwrap();
    device.fill(buffer.address, 7, 2).unwrap();
    device.copy(buffer.address + 3, buffer.address, 1).unwrap();
    let mut bytes = [0; 5];
    device.read(buffer.address, &mut bytes).unwrap();
    assert_eq!(bytes, [7, 7, 0xff, 7, 0xff]);
    assert!(device.write(buffer.address + 56, &bytes).is_err());
    assert!(device.allocate(41).is_err());
    drop(buffer);
    assert_eq!(device.free_bytes().unwrap(), 100);
    assert!(device.record(&[]).unwrap().time().is_err());
}
