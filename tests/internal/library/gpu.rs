//! The kernel library's cudarc shell, on the card.

use cudarc::driver::sys::{self, CUgraphInstantiate_flags, CUresult, CUstreamCaptureMode};
use cudarc::driver::{CudaContext, CudaSlice, CudaStream, DevicePtr};
use fastrand::Rng;
use half::bf16;

use super::{EXPERTS, Inputs, K, N, Stack, USED, assert_close, request};
use crate::spec::Operation;
use crate::{Batch, Blocks, Effort, ErrorKind, InputRows, Library, Options};

type Outcome = Result<(), Box<dyn std::error::Error>>;

/// Not the primary context, where cudarc's waits would end the captures of other tests.
fn gpu_context() -> std::sync::Arc<CudaContext> {
    // This installs NVRTC if need be, which the library never does.
    crate::tests::rig::Rig::gpu();
    CudaContext::new_non_primary(0, 0).unwrap()
}

#[test]
#[ignore = "needs a GPU"]
fn the_library_runs_each_operation_on_a_callers_gpu_stream() -> Outcome {
    let (context, rng) = (gpu_context(), &mut Rng::with_seed(4));
    // Operands come from another stream, so only cudarc's events order the two.
    let (stream, other) = (context.default_stream(), context.new_stream()?);
    let library = Library::new(&stream, &Options::default().effort(Effort::Off))?;
    let stacks = [("Q4_K", EXPERTS), ("Q8_0", EXPERTS), ("Q4_K", 1)];
    let [gate, up, dense] = stacks.map(|(format, count)| Stack::new(format, count, rng));
    let weights = |stack: &Stack, blocks: &[Blocks]| {
        library.weights(stack.format, stack.shape(), blocks, Some(&stack.scales))
    };
    let dense_weights = weights(&dense, &[Blocks::host(&dense.blocks)])?;
    let gate_weights = weights(&gate, &[Blocks::device(&other.clone_htod(&gate.blocks)?)])?;
    let table = up.blocks.chunks(up.blocks.len() / EXPERTS);
    let table: Vec<CudaSlice<u8>> = table.map(|it| stream.clone_htod(it).unwrap()).collect();
    // SAFETY: the slices outlive the call, and only the library's stream wrote them.
    let pointer =
        |it: &CudaSlice<u8>| unsafe { Blocks::pointer(it.device_ptr(&stream).0, it.len()) };
    let up_weights = weights(&up, &table.iter().map(pointer).collect::<Vec<_>>())?;
    drop(table);

    let (batch, tokens) = (Batch::of(2).quantized(), 8193);
    let mut rows = library.quantized(tokens * USED, K)?;
    for (operation, own_rows, stacks) in [
        (Operation::Matmul, false, &[&dense][..]),
        (Operation::MoeGateUp, false, &[&gate, &up]),
        (Operation::MoeDown, false, &[&up]),
        (Operation::MoeMatmul, false, &[&gate]),
        (Operation::MoeMatmul, true, &[&gate]),
    ] {
        let inputs = Inputs::new(&request(operation, own_rows, batch), tokens, rng);
        let expected = inputs.expected(operation, stacks);
        let (x, ids) = (other.clone_htod(&inputs.x)?, other.clone_htod(&inputs.ids)?);
        let shares = other.clone_htod(&inputs.shares)?;
        let form = if own_rows {
            InputRows::PerSlot
        } else {
            InputRows::Shared
        };
        rows.fill(&x)?;
        for x in [crate::Input::from(&x), (&rows).into()] {
            let out = &mut other.alloc_zeros(expected.len())?;
            match operation {
                Operation::Matmul => library.matmul(&dense_weights, batch)?.run(x, out)?,
                Operation::MoeGateUp => library
                    .moe_gate_up(&gate_weights, &up_weights, USED, batch)?
                    .run(x, &ids, out)?,
                Operation::MoeDown => library
                    .moe_down(&up_weights, USED, batch)?
                    .run(x, &ids, &shares, out)?,
                _ => library
                    .indexed(&gate_weights, USED, form, batch)?
                    .run(x, &ids, out)?,
            }
            assert_close(&other.clone_dtoh(out)?, &expected, operation.name());
        }
    }
    assert!(!library.take_id_fault()? && context.is_event_tracking());

    let stranger = Library::new(&stream, &Options::default())?;
    let refusal = stranger.matmul(&dense_weights, batch).unwrap_err();
    assert_eq!(refusal.kind(), ErrorKind::Usage);
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn a_library_call_replays_from_a_gpu_graph_and_reports_a_wrong_id() -> Outcome {
    let (context, rng) = (gpu_context(), &mut Rng::with_seed(5));
    // SAFETY: everything here is on one stream.
    unsafe { context.disable_event_tracking() };
    let stream = context.new_stream()?;
    let library = Library::new(&stream, &Options::default().effort(Effort::Off))?;
    let (stack, batch) = (Stack::new("Q4_K", EXPERTS, rng), Batch::of(2).quantized());
    let blocks = [Blocks::host(&stack.blocks)];
    let weights = library.weights(stack.format, stack.shape(), &blocks, Some(&stack.scales))?;
    let mut indexed = library.indexed(&weights, USED, InputRows::Shared, batch)?;
    let (mut x, mut ids) = (stream.alloc_zeros(2 * K)?, stream.alloc_zeros(2 * USED)?);
    let mut out = stream.alloc_zeros(2 * USED * N)?;

    stream.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)?;
    indexed.run(&x, &ids, &mut out)?;
    let graph = stream.end_capture(CUgraphInstantiate_flags(0))?.unwrap();
    for _ in 0..3 {
        let inputs = Inputs::new(&request(Operation::MoeMatmul, false, batch), 2, rng);
        stream.memcpy_htod(&inputs.x, &mut x)?;
        stream.memcpy_htod(&inputs.ids, &mut ids)?;
        graph.launch()?;
        let expected = inputs.expected(Operation::MoeMatmul, &[&stack]);
        assert_close(&stream.clone_dtoh(&out)?, &expected, "a replay");
    }
    assert!(!library.take_id_fault()?);
    stream.memcpy_htod(&[u32::MAX; 2 * USED], &mut ids)?;
    graph.launch()?;
    assert!(library.take_id_fault()? && !library.take_id_fault()?);
    Ok(())
}

/// Keeps `stream` from starting anything further for a second.
fn stall(stream: &CudaStream) {
    extern "C" fn sleep(_: *mut std::ffi::c_void) {
        std::thread::sleep(std::time::Duration::from_secs(1));
    }
    // SAFETY: the function takes no data, and calls nothing of CUDA's.
    let queued =
        unsafe { sys::cuLaunchHostFunc(stream.cu_stream(), Some(sleep), std::ptr::null_mut()) };
    queued.result().unwrap();
}

fn is_busy(stream: &CudaStream) -> bool {
    // SAFETY: the stream is live.
    unsafe { sys::cuStreamQuery(stream.cu_stream()) == CUresult::CUDA_ERROR_NOT_READY }
}

#[test]
#[ignore = "needs a GPU"]
fn library_calls_in_bf16_cross_gpu_streams_and_outlive_their_weights() -> Outcome {
    let (context, rng) = (gpu_context(), &mut Rng::with_seed(6));
    // SAFETY: the streams are waited for by hand, so that only kgen's own ordering is left to test.
    unsafe { context.disable_event_tracking() };
    let [own, first, second] = [(); 3].map(|()| context.new_stream().unwrap());
    let library = Library::new(&own, &Options::default().effort(Effort::Off))?;
    let stacks = ["Q4_K", "Q8_0"].map(|format| Stack::new(format, 1, rng));
    let weights = |it: &Stack| {
        library.weights(
            it.format,
            it.shape(),
            &[Blocks::host(&it.blocks)],
            Some(&it.scales),
        )
    };
    let tokens = 70;
    let inputs = Inputs::new(
        &request(Operation::GateUp, false, Batch::of(1)),
        tokens,
        rng,
    );
    let expected = inputs.expected(Operation::GateUp, &[&stacks[0], &stacks[1]]);
    let x = own.clone_htod(&Vec::from_iter(
        inputs.x.iter().map(|&it| bf16::from_f32(it).to_bits()),
    ))?;
    let wide_x = own.clone_htod(&inputs.x)?;

    // Such an operation has scratch memory, into which it rounds floats.
    let batch = Batch::of(2).quantized();
    for is_quantized in [true, false] {
        let (gate, up) = (weights(&stacks[0])?, weights(&stacks[1])?);
        let mut wide = own.alloc_zeros(tokens * N)?;
        library
            .gate_up(&gate, &up, batch)?
            .run(&wide_x, &mut wide)?;
        let wide = own.clone_dtoh(&wide)?;
        own.synchronize()?;
        assert_close(&wide, &expected, "gate_up");

        let mut operation = library.gate_up(&gate, &up, batch.dtype::<bf16>())?;
        let mut rows = library.quantized(tokens, K)?;
        let mut bits = own.alloc_zeros::<u16>(tokens * N)?;
        // SAFETY: any 16 bits are a bf16.
        let (x, mut out) = unsafe {
            (
                x.transmute::<bf16>(x.len()).unwrap(),
                bits.transmute_mut::<bf16>(tokens * N).unwrap(),
            )
        };
        own.synchronize()?;
        stall(&first);
        if is_quantized {
            rows.fill_on(&first, &x)?;
            operation.run_on(&second, &rows, &mut out)?;
        } else {
            operation.run_on(&first, &x, &mut out)?;
            operation.run_on(&second, &x, &mut out)?;
        }
        drop((operation, rows, gate, up));
        assert!(is_busy(&first), "a drop has waited");
        assert!(
            is_busy(&second),
            "the second call does not follow the first"
        );
        // These would take the memory of the dropped weights, if that were free already.
        let zeros = vec![0; stacks[1].blocks.len()];
        let _others = [(); 4].map(|()| {
            library
                .weights("Q8_0", [1, N, K], &[Blocks::host(&zeros)], None)
                .unwrap()
        });
        second.synchronize()?;
        let got = own.clone_dtoh(&bits)?;
        own.synchronize()?;
        assert_eq!(
            got,
            Vec::from_iter(wide.iter().map(|&it| bf16::from_f32(it).to_bits()))
        );
    }
    Ok(())
}
