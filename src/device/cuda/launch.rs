//! Kernels on the card: loading them, launching them, and recording launches as graphs.

use std::ffi::{CString, c_void};
use std::sync::Arc;
use std::{mem, ptr};

use cudarc::driver::result::{self, stream::StreamKind};
use cudarc::driver::sys;

use super::driver::{Event, Stream, failed_to};
use crate::codegen::Source;
use crate::device::{Function, Launch, Recording};
use crate::error::{Error, Result};
use crate::jit::Cubin;

/// The part of a multiprocessor's fast memory that is shared memory, unless a kernel needs more.
const SHARED_PERCENT: i32 = 43;

/// The driver keeps this much for each block.
const RESERVED_SHARED_BYTES: usize = 1024;

/// What a [`Function`]'s handle holds.
struct Kernel {
    stream: Arc<Stream>,
    module: sys::CUmodule,
    function: sys::CUfunction,
    name: String,
    threads: u32,
    shared_bytes: u32,
}

// SAFETY: the driver's handles may be used and freed from any thread.
unsafe impl Send for Kernel {}
unsafe impl Sync for Kernel {}

impl Drop for Kernel {
    fn drop(&mut self) {
        // SAFETY: this is the module's only owner.
        self.stream
            .release(|| unsafe { result::module::unload(self.module) });
    }
}

pub fn load(stream: &Arc<Stream>, source: &Source, cubin: &Cubin) -> Result<Function> {
    let name = CString::new(&*source.name).map_err(|error| Error::Compile(error.to_string()))?;
    stream.enter()?;
    // SAFETY: the image is whole, since it is fresh from NVRTC or matched its digest.
    let module = unsafe { result::module::load_data(cubin.image.as_ptr().cast()) };
    let mut kernel = Kernel {
        stream: stream.clone(),
        module: module.map_err(failed_to(&format!("load {}", cubin.path.display())))?,
        function: ptr::null_mut(),
        name: source.name.clone(),
        threads: source.threads,
        shared_bytes: source.shared_bytes as u32,
    };
    // SAFETY: the module is loaded.
    kernel.function = unsafe { result::module::get_function(kernel.module, name) }
        .map_err(failed_to(&format!("find the kernel {}", source.name)))?;

    let limit = sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
    let bytes = source.shared_bytes as i32;
    let action = format!("give {} {bytes} bytes of shared memory", source.name);
    // SAFETY: the function is that module's.
    unsafe { result::function::set_function_attribute(kernel.function, limit, bytes) }
        .map_err(failed_to(&action))?;

    // A multiprocessor must drain to move the line between L1 and shared memory, so kernels overlap
    // only if they agree on it. Less L1 than this leaves too few loads in flight.
    let share = sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT;
    let needed = source.resident * (source.shared_bytes + RESERVED_SHARED_BYTES);
    let percent = (100 * needed / stream.shared_bytes_per_sm()?) as i32;
    let percent = percent.clamp(SHARED_PERCENT, 100);
    // SAFETY: as above.
    unsafe { result::function::set_function_attribute(kernel.function, share, percent) }
        .map_err(failed_to(&action))?;
    Ok(Function {
        handle: Arc::new(kernel),
        spilled_bytes: cubin.spilled_bytes,
    })
}

/// With `overlap`, every kernel but the first may start before its predecessor ends.
/// `stream` is live, and its context current.
pub fn queue(stream: sys::CUstream, launches: &[Launch], overlap: bool) -> Result<()> {
    queue_early_from(stream, launches, overlap.then_some(1))
}

/// The same, where the kernels from the index `first_early` on may.
pub fn queue_early_from(
    stream: sys::CUstream,
    launches: &[Launch],
    first_early: Option<usize>,
) -> Result<()> {
    let mut early_start = sys::CUlaunchAttribute {
        id: sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
        pad: [0; 4],
        // SAFETY: a union of plain data.
        value: unsafe { mem::zeroed() },
    };
    early_start.value.programmaticStreamSerializationAllowed = 1;

    for (index, launch) in launches.iter().enumerate() {
        let kernel: Option<&Kernel> = launch.function.handle.downcast_ref();
        let kernel = kernel.expect("a card runs only functions that a card compiled");
        let configuration = sys::CUlaunchConfig {
            gridDimX: launch.blocks,
            gridDimY: 1,
            gridDimZ: 1,
            blockDimX: kernel.threads,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: kernel.shared_bytes,
            hStream: stream,
            attrs: &mut early_start,
            numAttrs: u32::from(first_early.is_some_and(|first| index >= first)),
        };
        let mut arguments: Vec<*mut c_void> = (launch.arguments.iter())
            .map(|argument| ptr::from_ref(argument).cast_mut().cast())
            .collect();
        let (arguments, extra) = (arguments.as_mut_ptr(), ptr::null_mut());
        // SAFETY: a launch has one argument for each parameter, as the emulator checks of every
        // kernel. The driver copies them before it returns, and writes to none.
        unsafe { sys::cuLaunchKernelEx(&configuration, kernel.function, arguments, extra) }
            .result()
            .map_err(|error| failed_to(&format!("launch {}", kernel.name))(error))?;
    }
    Ok(())
}

pub struct Recorded {
    stream: Arc<Stream>,
    executable: sys::CUgraphExec,
    start: Event,
    end: Event,
    _functions: Vec<Function>,
}

impl Recorded {
    pub fn new(stream: &Arc<Stream>, launches: &[Launch], overlap: bool) -> Result<Self> {
        let event = || Event::new(stream, sys::CUevent_flags::CU_EVENT_DEFAULT);
        let (start, end) = (event()?, event()?);
        let recording = Self {
            stream: stream.clone(),
            executable: capture(stream, launches, overlap)?,
            start,
            end,
            _functions: launches.iter().map(|it| it.function.clone()).collect(),
        };
        // Otherwise the first replay would pay for the upload, and might be timed.
        // SAFETY: the graph and the stream are live.
        unsafe { result::graph::upload(recording.executable, stream.enter()?) }
            .map_err(failed_to("upload a graph"))?;
        Ok(recording)
    }
}

/// On a stream of its own: another thread that waited for the usual one would spoil the capture.
fn capture(stream: &Stream, launches: &[Launch], overlap: bool) -> Result<sys::CUgraphExec> {
    stream.enter()?;
    let raw =
        result::stream::create(StreamKind::NonBlocking).map_err(failed_to("create a stream"))?;
    let executable = capture_on(raw, launches, overlap);
    // SAFETY: the stream is live, and nothing else knows it.
    unsafe { result::stream::destroy(raw) }.ok();
    executable
}

fn capture_on(raw: sys::CUstream, launches: &[Launch], overlap: bool) -> Result<sys::CUgraphExec> {
    // The default mode would forbid other threads to allocate meanwhile.
    let mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
    // SAFETY: the stream is live, and its capture is ended even if a launch fails. The executable
    // graph does not depend on the captured one, which is destroyed.
    unsafe {
        result::stream::begin_capture(raw, mode).map_err(failed_to("begin a graph"))?;
        let queued = queue(raw, launches, overlap);
        let graph = match result::stream::end_capture(raw) {
            Ok(graph) => graph,
            Err(error) => return queued.and(Err(failed_to("end a graph")(error))),
        };
        let executable = queued.and_then(|()| {
            result::graph::instantiate(graph, sys::CUgraphInstantiate_flags(0))
                .map_err(failed_to("instantiate a graph"))
        });
        result::graph::destroy(graph).ok();
        executable
    }
}

impl Recording for Recorded {
    fn replay(&self) -> Result<()> {
        // SAFETY: the graph, its modules and the stream are live.
        unsafe { result::graph::launch(self.executable, self.stream.enter()?) }
            .map_err(failed_to("replay a graph"))
    }

    fn time(&self) -> Result<f64> {
        self.start.record()?;
        self.replay()?;
        self.end.record()?;
        self.end.microseconds_since(&self.start)
    }
}

impl Drop for Recorded {
    fn drop(&mut self) {
        // SAFETY: this is the graph's only owner.
        self.stream
            .release(|| unsafe { result::graph::exec_destroy(self.executable) });
    }
}
