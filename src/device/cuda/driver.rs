//! The CUDA driver: finding a card, and the one stream on which all its work is queued.

use std::ptr;
use std::sync::Arc;

use cudarc::driver::result::{self, DriverError, stream::StreamKind};
use cudarc::driver::sys::{self, CUdevice_attribute as Attribute, CUresult};
use cudarc::driver::{CudaContext, CudaStream};

use super::callers::Callers;
use crate::error::{Error, Result};

/// Versions of CUDA, as the driver counts them. The oldest came with driver 535.
const OLDEST_DRIVER: i32 = 12020;
/// Graphs can hold launches that overlap.
const OVERLAP_DRIVER: i32 = 12030;

/// For `map_err`.
pub fn failed_to(action: &str) -> impl FnOnce(DriverError) -> Error {
    move |error| {
        let reason = error.error_string().unwrap_or(c"no description");
        let (reason, code) = (reason.to_string_lossy(), error.0);
        Error::Device(format!("CUDA failed to {action}: {reason} ({code:?})"))
    }
}

pub struct Probe {
    pub name: String,
    pub capability: (u32, u32),
    pub driver_major: u32,
    /// Whether the driver can start a kernel before its predecessor ends.
    pub can_overlap: bool,
    device: sys::CUdevice,
}

impl Probe {
    /// Of the card with this ordinal among those that `CUDA_VISIBLE_DEVICES` leaves visible.
    pub fn at(ordinal: usize) -> Result<Self> {
        let version = start_driver()?;
        let count = result::device::get_count().map_err(failed_to("list the GPUs"))?;
        if ordinal > 0 && ordinal >= count as usize {
            return Err(Error::Usage(format!(
                "there is no card {ordinal}: the NVIDIA driver sees {count}, numbered from 0; \
                 change --gpus or CUDA_VISIBLE_DEVICES"
            )));
        }
        let device = result::device::get(ordinal as i32).map_err(failed_to("find a GPU"))?;
        Self::new(device, version)
    }

    pub fn of(context: &CudaContext) -> Result<Self> {
        Self::new(context.cu_device(), start_driver()?)
    }

    fn new(device: sys::CUdevice, version: i32) -> Result<Self> {
        let mut probe = Self {
            name: result::device::get_name(device).map_err(failed_to("name the GPU"))?,
            capability: (0, 0),
            driver_major: version as u32 / 1000,
            can_overlap: version >= OVERLAP_DRIVER,
            device,
        };
        probe.capability = (
            probe.attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)? as u32,
            probe.attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)? as u32,
        );
        Ok(probe)
    }

    /// Of every visible card.
    pub fn all_names(&self) -> Result<Vec<String>> {
        let name = |index| result::device::get(index).and_then(result::device::get_name);
        (result::device::get_count().and_then(|count| (0..count).map(name).collect()))
            .map_err(failed_to("list the GPUs"))
    }

    pub(super) fn attribute(&self, attribute: Attribute) -> Result<usize> {
        // SAFETY: the driver gave out this device.
        let value = unsafe { result::device::get_attribute(self.device, attribute) };
        Ok(value.map_err(failed_to("describe the GPU"))? as usize)
    }
}

pub fn is_present() -> bool {
    // SAFETY: the driver's library asks nothing of whoever loads it.
    #[cfg(feature = "dynamic-loading")]
    return unsafe { sys::is_culib_present() };
    #[cfg(not(feature = "dynamic-loading"))]
    true
}

/// Gives the driver's CUDA version.
fn start_driver() -> Result<i32> {
    let refuse = |message: &str| Err(Error::Device(message.into()));
    if !is_present() {
        let library = if cfg!(windows) {
            "nvcuda.dll"
        } else {
            "libcuda.so.1"
        };
        return refuse(&format!(
            "no NVIDIA driver was found ({library} is not on the loader's path); \
             install one"
        ));
    }
    let mut version = 0;
    // SAFETY: it writes one integer, and works before the driver is started.
    let status = unsafe { sys::cuDriverGetVersion(&mut version) };
    if status == CUresult::CUDA_SUCCESS && version < OLDEST_DRIVER {
        return refuse(&format!(
            "the NVIDIA driver is for CUDA {}.{}, and kgen needs 12.2 (driver 535) or newer; \
             update it",
            version / 1000,
            version % 1000 / 10
        ));
    }
    match status.result().and_then(|()| result::init()) {
        Ok(()) => Ok(version),
        Err(DriverError(CUresult::CUDA_ERROR_NO_DEVICE)) => {
            refuse("the NVIDIA driver sees no GPU; check nvidia-smi and CUDA_VISIBLE_DEVICES")
        }
        Err(error) => {
            let error = failed_to("start")(error);
            refuse(&format!("{error}; check nvidia-smi"))
        }
    }
}

/// A context and a stream in it. Whatever is made there holds an `Arc` to this.
pub struct Stream {
    pub(super) device: sys::CUdevice,
    pub(super) context: sys::CUcontext,
    raw: sys::CUstream,
    /// A caller's streams, which also run kgen's kernels. The context is then the caller's, and
    /// otherwise kgen's own hold on the primary one.
    pub(super) callers: Option<Callers>,
}

// SAFETY: the driver is thread-safe, and every use begins with `enter`.
unsafe impl Send for Stream {}
unsafe impl Sync for Stream {}

impl Stream {
    pub fn shared_bytes_per_sm(&self) -> Result<usize> {
        let attribute = Attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR;
        // SAFETY: the driver gave out this device.
        let value = unsafe { result::device::get_attribute(self.device, attribute) };
        Ok(value.map_err(failed_to("describe the GPU"))? as usize)
    }

    pub fn new(probe: &Probe, lent: Option<&Arc<CudaStream>>) -> Result<Arc<Self>> {
        let callers = lent.map(|stream| {
            let pools = probe.attribute(Attribute::CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED);
            Callers::new(stream, pools.is_ok_and(|it| it != 0))
        });
        let context = match lent {
            Some(stream) => Ok(stream.context().cu_ctx()),
            // SAFETY: the driver gave out this device, and `drop` releases the context.
            None => unsafe { result::primary_ctx::retain(probe.device) },
        };
        let mut stream = Self {
            device: probe.device,
            context: context.map_err(failed_to("open the GPU"))?,
            raw: ptr::null_mut(),
            callers,
        };
        stream.enter()?;
        stream.raw = result::stream::create(StreamKind::NonBlocking)
            .map_err(failed_to("create a stream"))?;
        Ok(Arc::new(stream))
    }

    /// Makes the context current on this thread, and gives the stream.
    pub fn enter(&self) -> Result<sys::CUstream> {
        // SAFETY: the context is retained.
        unsafe { result::ctx::set_current(self.context) }.map_err(failed_to("select the GPU"))?;
        Ok(self.raw)
    }

    /// The callers, if memory comes from the card's pool and so is freed without a wait.
    pub(super) fn pool(&self) -> Option<&Callers> {
        self.callers.as_ref().filter(|it| it.has_pool)
    }

    pub fn wait(&self) -> Result<()> {
        // SAFETY: the stream is live.
        unsafe { result::stream::synchronize(self.enter()?) }
            .map_err(failed_to("finish its queued work"))
    }

    /// Frees something once no queued work can use it. A destructor has no one to tell of an
    /// error, and a kernel's fault is reported again by every later call.
    pub fn release(&self, free: impl FnOnce() -> Result<(), DriverError>) {
        if self.wait().is_ok() && self.callers.as_ref().is_none_or(|it| it.wait().is_ok()) {
            free().ok();
        }
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        // SAFETY: nothing that uses the stream or this hold on the context is left.
        unsafe {
            if !self.raw.is_null() {
                if let (Some(callers), Ok(own)) = (&self.callers, self.enter()) {
                    callers.free(None, own).ok();
                }
                self.release(|| result::stream::destroy(self.raw));
            }
            if self.callers.is_none() {
                result::primary_ctx::release(self.device).ok();
            }
        }
    }
}

/// A point in the stream.
pub struct Event {
    stream: Arc<Stream>,
    pub(super) raw: sys::CUevent,
}

impl Event {
    pub fn new(stream: &Arc<Stream>, flags: sys::CUevent_flags) -> Result<Self> {
        stream.enter()?;
        Ok(Self {
            stream: stream.clone(),
            raw: result::event::create(flags).map_err(failed_to("create an event"))?,
        })
    }

    /// Moves the point to the end of what is queued.
    pub fn record(&self) -> Result<()> {
        // SAFETY: the event and the stream are live.
        unsafe { result::event::record(self.raw, self.stream.enter()?) }
            .map_err(failed_to("record an event"))
    }

    /// Returns at once if the event was never recorded.
    pub fn wait(&self) -> Result<()> {
        // SAFETY: the event is live.
        unsafe { result::event::synchronize(self.raw) }.map_err(failed_to("finish its queued work"))
    }

    pub fn microseconds_since(&self, start: &Self) -> Result<f64> {
        self.wait()?;
        // SAFETY: both events are live.
        let milliseconds = unsafe { elapsed(start.raw, self.raw) };
        Ok(f64::from(milliseconds.map_err(failed_to("time its work"))?) * 1e3)
    }
}

#[cfg(not(feature = "dynamic-loading"))]
use result::event::elapsed;

/// In milliseconds. cudarc calls the second version of this function, and panics on a driver before
/// 570, which has only the first.
#[cfg(feature = "dynamic-loading")]
unsafe fn elapsed(start: sys::CUevent, end: sys::CUevent) -> Result<f32, DriverError> {
    type Elapsed = unsafe extern "C" fn(*mut f32, sys::CUevent, sys::CUevent) -> CUresult;
    let mut milliseconds = 0.0;
    // SAFETY: both versions have this type, and the caller's events are live.
    unsafe {
        let mut names = ["cuEventElapsedTime_v2", "cuEventElapsedTime"].into_iter();
        let function = names.find_map(|name| sys::culib().get::<Elapsed>(name).ok());
        let function = function.ok_or(DriverError(CUresult::CUDA_ERROR_NOT_FOUND))?;
        function(&mut milliseconds, start, end).result()?;
    }
    Ok(milliseconds)
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: this is the event's only owner.
        self.stream
            .release(|| unsafe { result::event::destroy(self.raw) });
    }
}
