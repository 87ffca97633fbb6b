//! What kernels run on. The card implements it, and so do a WebGPU adapter and the host emulator.

mod cuda;
#[cfg(unix)]
mod emulator;
mod limited;
mod link;
mod timeline;
#[cfg(feature = "wgpu")]
mod webgpu;

use std::any::Any;
use std::path::Path;
use std::rc::Rc;
use std::sync::Arc;

use crate::codegen::Source;
use crate::error::Result;
use crate::jit::{Compiler, Shipment};
use crate::report::Report;
use crate::spec::Arch;

pub use cuda::{Card, LastCall, failed_to};
#[cfg(all(test, unix))]
pub use emulator::{Emulator, Machine, PeerCopies};
pub use limited::Limited;
pub use link::{Link, Peer, Transfer};
pub use timeline::{Span, Tracer};
#[cfg(all(test, feature = "wgpu"))]
pub use webgpu::preference;
#[cfg(feature = "wgpu")]
pub use webgpu::{Adapter, adapters, find_adapter, validate_wgsl};

/// An emulated card of a few multiprocessors, whose compiled kernels are kept under `cache`.
#[cfg(unix)]
pub fn open_emulator(arch: Arch, cache: &Path) -> Result<Rc<dyn Device>> {
    Ok(Rc::new(emulator::Emulator::open(arch, 4, cache)?))
}

#[cfg(not(unix))]
pub fn open_emulator(_: Arch, _: &Path) -> Result<Rc<dyn Device>> {
    let message = "the emulator runs only on Linux, macOS and other Unix systems; use a GPU or WSL";
    Err(crate::error::Error::Device(message.into()))
}

/// A place in device memory; 0 is null.
pub type Address = u64;

#[derive(Clone, Debug)]
pub struct DeviceInfo {
    /// Such as `NVIDIA H100 80GB HBM3`.
    pub name: String,
    pub arch: Arch,
    pub sms: usize,
    pub l2_bytes: usize,
    /// Its memory is the system's, on which every other program depends.
    pub is_integrated: bool,
    /// The compiler and its version, such as `NVRTC 13.0`.
    pub compiler: String,
    /// If it has no compiler, the kernels that were compiled for it.
    pub shipment: Option<Arc<Shipment>>,
}

/// Device memory, aligned to at least 16 bytes and freed on drop.
pub struct Buffer {
    pub address: Address,
    pub bytes: usize,
    pub _owner: Box<dyn Any + Send + Sync>,
}

/// A compiled kernel, loaded on the device that made it.
#[derive(Clone)]
pub struct Function {
    pub handle: Arc<dyn Any + Send + Sync>,
    /// Bytes that each thread spills to local memory.
    pub spilled_bytes: usize,
}

/// One kernel call. Threads and shared memory are those of the function's [`Source`].
#[derive(Clone)]
pub struct Launch {
    pub function: Function,
    pub blocks: u32,
    /// Every parameter of a kernel is eight bytes wide: an address or an integer.
    pub arguments: Vec<u64>,
}

/// Recorded launches. A graph keeps its functions loaded, but not its buffers.
pub trait Recording {
    /// Queues one replay.
    fn replay(&self) -> Result<()>;

    /// Replays once and waits; gives the device's time in microseconds.
    fn time(&self) -> Result<f64>;

    /// Where kernels never overlap, and so can be timed from outside: replays once, and gives the
    /// nanoseconds at its start and after each launch.
    fn boundaries(&self) -> Option<Result<Vec<u64>>> {
        None
    }
}

/// All work is queued in order on one stream. Where the architecture has `dependent_launch`, a
/// kernel may start before its predecessor in the same list ends, and waits with `await_inputs()`.
/// The first kernel of a list starts only when all earlier work has ended.
pub trait Device {
    fn info(&self) -> &DeviceInfo;

    fn free_bytes(&self) -> Result<usize>;

    /// The contents are undefined.
    fn allocate(&self, bytes: usize) -> Result<Buffer>;

    /// The most bytes that one operand of any kernel may span.
    fn operand_bytes(&self) -> usize {
        usize::MAX
    }

    /// The host memory beyond its own that [`Self::allocate_pinned`] could give, unless the system
    /// has a limit, which it does not tell.
    fn pinnable_bytes(&self) -> usize {
        0
    }

    /// Host memory that is never paged out, which kernels and [`Self::copy`] reach over the bus.
    fn allocate_pinned(&self, _bytes: usize) -> Result<Buffer> {
        let message = format!("{} cannot read host memory", self.info().name);
        Err(crate::error::Error::Device(message))
    }

    /// One allocation of parts that follow one another, where no operand of a kernel reaches from
    /// one into the next. A device whose buffers are limited keeps them apart.
    fn allocate_parts(&self, sizes: &[usize]) -> Result<Buffer> {
        self.allocate(sizes.iter().sum::<usize>().max(16))
    }

    fn fill(&self, to: Address, byte: u8, bytes: usize) -> Result<()>;

    /// Queues a copy; `data` may be reused as soon as this returns.
    fn write(&self, to: Address, data: &[u8]) -> Result<()>;

    fn copy(&self, to: Address, from: Address, bytes: usize) -> Result<()>;

    /// Waits for all queued work.
    fn read(&self, from: Address, data: &mut [u8]) -> Result<()>;

    /// As [`Self::read`] of a few kilobytes and then `queue`, but what that queues may start before
    /// the data is here.
    fn read_before(
        &self,
        from: Address,
        data: &mut [u8],
        queue: &mut dyn FnMut() -> Result<()>,
    ) -> Result<()> {
        self.read(from, data).and_then(|()| queue())
    }

    fn wait(&self) -> Result<()>;

    /// `None` if it can have no [`Link`] to another device.
    fn peer(&self) -> Option<&dyn Peer> {
        None
    }

    /// Compiles in parallel, through the cache. One source's failure does not fail the others.
    fn compile(&self, sources: &[&Source], report: &dyn Report) -> Vec<Result<Function>>;

    /// What fills the cache for [`Self::compile`], if other threads may do that.
    fn compiler(&self) -> Option<&Compiler> {
        None
    }

    /// Queues the launches.
    fn launch(&self, launches: &[Launch]) -> Result<()>;

    fn record(&self, launches: &[Launch]) -> Result<Box<dyn Recording>>;
}
