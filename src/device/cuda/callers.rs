//! The streams on which the library's caller runs kgen's kernels. Memory is freed behind all of
//! them, on the card's own timeline, so that the host need not wait.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::{self, ThreadId};

use cudarc::driver::CudaStream;
use cudarc::driver::result::{self, DriverError};
use cudarc::driver::sys::{CUevent_flags, CUevent_wait_flags, CUstream, CUstreamCaptureStatus};

use crate::device::Address;

/// CUDA's handle for "this thread's stream", behind which another thread can queue nothing.
const PER_THREAD: CUstream = 2 as CUstream;

/// Every method needs the context to be current.
pub struct Callers {
    /// Whether the card has memory that is allocated and freed in a stream's order.
    pub has_pool: bool,
    state: Mutex<State>,
    /// Keeps the context alive.
    _first: Arc<CudaStream>,
}

struct State {
    streams: Vec<Arc<CudaStream>>,
    /// Memory that was dropped during a capture, which an event would have spoiled.
    postponed: Vec<Address>,
}

impl Callers {
    pub fn new(first: &Arc<CudaStream>, has_pool: bool) -> Self {
        let state = State {
            streams: vec![first.clone()],
            postponed: Vec::new(),
        };
        Self {
            has_pool,
            state: Mutex::new(state),
            _first: first.clone(),
        }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Counts `stream` in. Those that the caller has dropped go, once `own` is queued behind them.
    pub fn admit(&self, stream: &Arc<CudaStream>, own: CUstream) {
        let streams = &mut self.state().streams;
        if (streams.iter()).any(|it| it.cu_stream() == stream.cu_stream()) {
            return;
        }
        if !is_capturing(stream) {
            let is_dropped = |it: &Arc<CudaStream>| {
                Arc::strong_count(it) == 1 && it.cu_stream() != PER_THREAD && !is_capturing(it)
            };
            streams.retain(|it| !(is_dropped(it) && follow(it, own).is_ok()));
        }
        streams.push(stream.clone());
    }

    pub fn wait(&self) -> Result<(), DriverError> {
        // A copy, so that other threads' calls go on meanwhile.
        let streams = self.state().streams.clone();
        streams.iter().try_for_each(|it| match it.cu_stream() {
            PER_THREAD => result::ctx::synchronize(),
            // SAFETY: the stream is live.
            raw => unsafe { result::stream::synchronize(raw) },
        })
    }

    /// Queues on `own` the return of pooled memory, and of any that was postponed.
    ///
    /// # Safety
    /// Nothing else owns `memory`, and no more work on it will be queued.
    pub unsafe fn free(&self, memory: Option<Address>, own: CUstream) -> Result<(), DriverError> {
        let mut state = self.state();
        state.postponed.extend(memory);
        if state.postponed.is_empty() || state.streams.iter().any(|it| is_capturing(it)) {
            return Ok(());
        }
        (state.streams.iter()).try_for_each(|it| match it.cu_stream() {
            PER_THREAD => result::ctx::synchronize(),
            _ => follow(it, own),
        })?;
        // SAFETY: `own` now comes after all work that could use the memory.
        (state.postponed.drain(..)).try_for_each(|it| unsafe { result::free_async(it, own) })
    }
}

/// The last call that used some memory of kgen's own, for which the next must wait.
#[derive(Default)]
pub struct LastCall(Option<(Arc<CudaStream>, ThreadId)>);

impl LastCall {
    /// Orders a call on `stream` behind it, and puts that in its place. A call that is being captured
    /// does not run now, and so does neither.
    pub(super) fn pass_to(&mut self, stream: &Arc<CudaStream>) -> Result<(), DriverError> {
        let own = thread::current().id();
        if let Some((earlier, thread)) = &self.0 {
            let is_out_of_reach = earlier.cu_stream() == PER_THREAD && *thread != own;
            let is_same = earlier.cu_stream() == stream.cu_stream() && !is_out_of_reach;
            if is_same || is_capturing(stream) {
                return Ok(());
            } else if is_out_of_reach {
                result::ctx::synchronize()?;
            } else if !is_capturing(earlier) {
                follow(earlier, stream.cu_stream())?;
            }
        }
        self.0 = Some((stream.clone(), own));
        Ok(())
    }
}

/// The driver refuses to say for the default stream while one that blocks it is being captured.
fn is_capturing(stream: &CudaStream) -> bool {
    // SAFETY: the stream is live.
    let status = unsafe { result::stream::is_capturing(stream.cu_stream()) };
    status != Ok(CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE)
}

/// Makes what is queued on `later` from now on wait for all that `earlier` holds.
fn follow(earlier: &CudaStream, later: CUstream) -> Result<(), DriverError> {
    let event = result::event::create(CUevent_flags::CU_EVENT_DISABLE_TIMING)?;
    // SAFETY: the streams are live. The driver keeps a destroyed event until it has happened.
    unsafe {
        let queued = result::event::record(event, earlier.cu_stream()).and_then(|()| {
            result::stream::wait_event(later, event, CUevent_wait_flags::CU_EVENT_WAIT_DEFAULT)
        });
        queued.and(result::event::destroy(event))
    }
}
