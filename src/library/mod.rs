//! The public kernel library. The logic is in `stack`, `setup` and `operator`, which run on any
//! device. The rest is a thin shell over cudarc's types, or over wgpu's.

macro_rules! opaque_debug {
    ($($name:ty $(where $parameter:ident)?),*) => {$(
        impl$(<$parameter>)? std::fmt::Debug for $name {
            fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
                formatter.debug_struct(stringify!($name)).finish_non_exhaustive()
            }
        }
    )*};
}

mod access;
mod error;
mod float;
mod input;
mod operations;
pub(crate) mod operator;
mod options;
pub(crate) mod setup;
pub(crate) mod stack;
#[cfg(feature = "wgpu")]
pub mod webgpu;

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use cudarc::driver::{CudaStream, DevicePtr};

use crate::device::{Buffer, Card, Device, failed_to};
use crate::error::Result as Inner;
use crate::kernels::{from_device, to_device};
use access::Access;
use operator::{Span, wrong};
use setup::Setup;
use stack::{Matrices, Piece};

pub use error::{Error, ErrorKind};
pub use float::Float;
pub use input::{Input, Quantized};
pub use operations::{GateUp, Indexed, InputRows, Matmul, MoeDown, MoeGateUp};
pub use options::{Batch, Effort, Options};

/// Makes weights and operations for a cudarc stream and its context. Clones share everything.
///
/// Its methods are set-up: they allocate, compile, tune and wait. The operations' `run` methods only
/// queue kernels on the stream, and `run_on` on any other of the context. What it made may be dropped
/// while those still run: the memory is freed behind them. Only the last drop of all waits.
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
            let mut access = Access::new(self, &self.0.stream)?;
            let pieces = blocks.iter().map(|blocks| {
                Ok(match blocks.0 {
                    Place::Host(bytes) => Piece::Host(bytes),
                    Place::Device(bytes) => Piece::Device(access.read("the blocks", bytes)?),
                    Place::Pointer(span) => Piece::Device(span),
                })
            });
            let pieces = pieces.collect::<Inner<Vec<_>>>()?;
            (self.0.stream.synchronize()).map_err(failed_to("finish its queued work"))?;
            (self.setup()).matrices(&self.0.card, format, shape, &pieces, scales)
        };
        Ok(Weights {
            matrices: Arc::new(repack().map_err(Error)?),
            library: self.clone(),
        })
    }

    /// Whether any call has met an expert id out of range since this last returned `true`. It waits
    /// for every stream that has had a call. Such an id reads nothing out of bounds, but its token's results are unspecified.
    pub fn take_id_fault(&self) -> Result<bool, Error> {
        let take = |()| take_fault(&self.0.card, &self.0.fault);
        (self.0.card.wait_for_callers())
            .and_then(take)
            .map_err(Error)
    }

    fn setup(&self) -> MutexGuard<'_, Setup> {
        (self.0.setup.lock()).unwrap_or_else(PoisonError::into_inner)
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

opaque_debug!(Library, Weights, Blocks<'_>);
