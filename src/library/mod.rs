//! The public kernel library. This file and `operations` are a thin shell over cudarc's types; the
//! logic is in `setup` and `operator`, which run on any device.

macro_rules! opaque_debug {
    ($($name:ty),*) => {$(
        impl fmt::Debug for $name {
            fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
                formatter.debug_struct(stringify!($name)).finish_non_exhaustive()
            }
        }
    )*};
}

mod error;
mod operations;
pub(crate) mod operator;
mod options;
pub(crate) mod setup;
#[cfg(feature = "wgpu")]
pub mod webgpu;

use std::fmt;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use cudarc::driver::{CudaStream, DevicePtr, DevicePtrMut, DeviceSlice, SyncOnDrop};

use crate::device::{Buffer, Card, Device, Launch, failed_to};
use crate::error::Result as Inner;
use crate::kernels::{from_device, to_device};
use operator::{Span, wrong};
use setup::{Matrices, Piece, Setup};

pub use error::{Error, ErrorKind};
pub use operations::{Indexed, Input, InputRows, Matmul, MoeDown, MoeGateUp, Quantized};
pub use options::{Batch, Effort, Options};

/// Makes weights and operations for one cudarc stream. Clones share everything.
///
/// Its methods are set-up: they allocate, compile, tune and wait. So does dropping what they make.
/// The operations' `run` methods only queue kernels on the stream.
#[derive(Clone)]
pub struct Library(Arc<Shared>);

struct Shared {
    /// Has a stream of its own for set-up, since the tuner records graphs and the caller's stream
    /// may be one that cannot.
    card: Card,
    stream: Arc<CudaStream>,
    setup: Mutex<Setup>,
    /// A `u32` that kernels set when they meet an id out of range.
    fault: Buffer,
}

/// Whole matrices of GGUF blocks, row after row, for [`Library::weights`].
#[derive(Clone, Copy)]
pub struct Blocks<'a>(Place<'a>);

#[derive(Clone, Copy)]
enum Place<'a> {
    Host(&'a [u8]),
    Device(&'a dyn DevicePtr<u8>),
    Pointer(Span),
}

impl<'a> Blocks<'a> {
    /// Blocks in host memory.
    pub fn host(bytes: &'a [u8]) -> Self {
        Self(Place::Host(bytes))
    }

    /// Blocks in a slice or view of the library's context.
    pub fn device(bytes: &'a impl DevicePtr<u8>) -> Self {
        Self(Place::Device(bytes))
    }

    /// Blocks at a device address.
    ///
    /// # Safety
    /// While [`Library::weights`] runs, the library's context must be able to read `bytes` bytes
    /// there, and nothing may write them but work queued earlier on the library's stream.
    pub unsafe fn pointer(address: u64, bytes: usize) -> Self {
        Self(Place::Pointer(Span {
            address,
            length: bytes,
        }))
    }
}

/// One matrix, or one for each expert, on the device in kgen's layout. Clones share the memory.
#[derive(Clone)]
pub struct Weights {
    matrices: Arc<Matrices>,
    library: Library,
}

impl Library {
    /// Works in `stream`'s context, and changes none of its settings. It needs NVRTC, and looks for
    /// it where the command does, but never downloads it.
    pub fn new(stream: &Arc<CudaStream>, options: &Options) -> Result<Self, Error> {
        let open = || {
            let (specs, tuning, cache) = options.resolve()?;
            let card = Card::beside(stream, &specs, &cache)?;
            let setup = Setup::new(specs, tuning, cache, card.info())?;
            let fault = to_device(&card, &[0u32])?;
            card.wait()?;
            Ok(Self(Arc::new(Shared {
                card,
                stream: stream.clone(),
                setup: Mutex::new(setup),
                fault,
            })))
        };
        open().map_err(Error)
    }

    /// Repacks blocks of `format`, such as `"Q4_K"`, which the caller may then free.
    ///
    /// `shape` is `[experts, n, k]`, with one expert for a plain matrix. Each of `blocks` holds one
    /// or more whole matrices: a stack is one item, and a table of pointers has one for each expert.
    /// `scales` has a factor for each matrix's results, as NVFP4 needs.
    pub fn weights(
        &self,
        format: &str,
        shape: [usize; 3],
        blocks: &[Blocks],
        scales: Option<&[f32]>,
    ) -> Result<Weights, Error> {
        let repack = || {
            let mut access = Access::new(self);
            let pieces = blocks.iter().map(|blocks| {
                Ok(match blocks.0 {
                    Place::Host(bytes) => Piece::Host(bytes),
                    Place::Device(bytes) => Piece::Device(access.read("the blocks", bytes)?),
                    Place::Pointer(span) => Piece::Device(span),
                })
            });
            let pieces = pieces.collect::<Inner<Vec<_>>>()?;
            self.synchronize()?;
            (self.setup()).matrices(&self.0.card, format, shape, &pieces, scales)
        };
        Ok(Weights {
            matrices: Arc::new(repack().map_err(Error)?),
            library: self.clone(),
        })
    }

    /// Whether any call has met an expert id out of range since this last returned `true`. It waits
    /// for the stream. Such an id reads nothing out of bounds, but its token's results are unspecified.
    pub fn take_id_fault(&self) -> Result<bool, Error> {
        let take = |()| take_fault(&self.0.card, &self.0.fault);
        self.synchronize().and_then(take).map_err(Error)
    }

    fn setup(&self) -> MutexGuard<'_, Setup> {
        (self.0.setup.lock()).unwrap_or_else(PoisonError::into_inner)
    }

    fn synchronize(&self) -> Inner<()> {
        (self.0.stream.synchronize()).map_err(failed_to("finish its queued work"))
    }

    fn owns(&self, what: &str, maker: &Self) -> Inner<()> {
        match Arc::ptr_eq(&self.0, &maker.0) {
            true => Ok(()),
            false => wrong(format!("{what} were made by another Library")),
        }
    }
}

/// Whether `fault` is set. It clears it.
fn take_fault(device: &dyn Device, fault: &Buffer) -> Inner<bool> {
    let raised = from_device::<u32>(device, fault.address, 1)? != [0];
    if raised {
        device.fill(fault.address, 0, fault.bytes)?;
        device.wait()?;
    }
    Ok(raised)
}

/// The caller's slices in one call. It holds cudarc's guards, which order the call among their
/// other users, until the kernels are queued.
struct Access<'a> {
    library: &'a Library,
    guards: Vec<SyncOnDrop<'a>>,
}

impl<'a> Access<'a> {
    fn new(library: &'a Library) -> Self {
        Self {
            library,
            guards: Vec::new(),
        }
    }

    fn length<T>(&self, what: &str, slice: &(impl DeviceSlice<T> + ?Sized)) -> Inner<usize> {
        match slice.stream().context() == self.library.0.stream.context() {
            true => Ok(slice.len()),
            false => wrong(format!("{what} must be in the Library's CUDA context")),
        }
    }

    fn read<T>(&mut self, what: &str, slice: &'a dyn DevicePtr<T>) -> Inner<Span> {
        let length = self.length(what, slice)?;
        let (address, guard) = slice.device_ptr(&self.library.0.stream);
        self.guards.push(guard);
        Ok(Span { address, length })
    }

    fn write<T>(&mut self, what: &str, slice: &'a mut dyn DevicePtrMut<T>) -> Inner<Span> {
        let length = self.length(what, slice)?;
        let (address, guard) = slice.device_ptr_mut(&self.library.0.stream);
        self.guards.push(guard);
        Ok(Span { address, length })
    }

    fn launch(self, launches: &[Launch]) -> Inner<()> {
        let Shared { card, stream, .. } = &*self.library.0;
        card.launch_on(stream, launches)
    }
}

opaque_debug!(Library, Weights, Blocks<'_>, Input<'_>, Quantized);
opaque_debug!(Matmul, MoeGateUp, MoeDown, Indexed);
