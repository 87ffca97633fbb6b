//! The indexed expert product in WGSL, on a caller's [`wgpu`] device.
//!
//! ```no_run
//! use kgen::webgpu::Library;
//! use kgen::{Batch, InputRows, Options, wgpu};
//!
//! # fn call(
//! #     (device, queue): (wgpu::Device, wgpu::Queue),
//! #     [x, ids, out]: [wgpu::Buffer; 3],
//! #     blocks: &[u8],
//! # ) -> Result<(), kgen::Error> {
//! let library = Library::new(&device, &queue, &Options::default())?;
//! let weights = library.weights("Q4_0", [32, 1792, 2048], &[blocks], None)?;
//! let mut indexed = library.indexed(&weights, 4, InputRows::Shared, Batch::of(1))?;
//!
//! let mut encoder = device.create_command_encoder(&Default::default());
//! let mut pass = encoder.begin_compute_pass(&Default::default());
//! indexed.encode(&mut pass, x.slice(..), ids.slice(..), out.slice(..))?;
//! drop(pass);
//! queue.submit([encoder.finish()]);
//! # Ok(())
//! # }
//! ```

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use wgpu::{BufferSlice, BufferUsages, ComputePass};

use super::operator::{Call, Operator, Rows, Span, wrong};
use super::setup::{Request, Setup};
use super::stack::{Matrices, Piece};
use super::{Batch, Error, InputRows, Options, take_fault};
use crate::device::{Adapter, Buffer, Device};
use crate::error::Result as Inner;
use crate::kernels::to_device;
use crate::spec::Operation;

/// Makes weights and operations for one device. Clones share everything.
///
/// Its methods are set-up: they allocate, compile, tune, submit to the queue and wait for it.
#[derive(Clone)]
pub struct Library(Arc<Shared>);

struct Shared {
    adapter: Adapter,
    setup: Mutex<Setup>,
    /// A `u32` that kernels set when they meet an id out of range.
    fault: Buffer,
}

/// One matrix for each expert, on the device in kgen's layout. Clones share the memory.
#[derive(Clone)]
pub struct Weights {
    matrices: Arc<Matrices>,
    library: Library,
}

/// The indexed MoE product: `out[t, s] = weights[ids[t, s]] · x[t]`, or `· x[t, s]`.
pub struct Indexed {
    operator: Operator,
    scratch: Buffer,
    weights: Weights,
}

impl Library {
    /// Kernels keep to the features and limits that `device` was requested with.
    pub fn new(
        device: &wgpu::Device,
        queue: &wgpu::Queue,
        options: &Options,
    ) -> Result<Self, Error> {
        let open = || {
            let (specs, tuning, cache) = options.resolve()?;
            let adapter = Adapter::beside(device, queue)?;
            Ok(Self(Arc::new(Shared {
                setup: Mutex::new(Setup::new(specs, tuning, cache, adapter.info())?),
                fault: to_device(&adapter, &[0u32])?,
                adapter,
            })))
        };
        open().map_err(Error)
    }

    /// Repacks blocks of `format`, such as `"Q4_0"`, into a stack of `[experts, n, k]`.
    ///
    /// Each of `blocks` holds one or more whole matrices. `scales` has a factor for each matrix's
    /// results, as NVFP4 needs.
    pub fn weights(
        &self,
        format: &str,
        shape: [usize; 3],
        blocks: &[&[u8]],
        scales: Option<&[f32]>,
    ) -> Result<Weights, Error> {
        let pieces: Vec<_> = blocks.iter().copied().map(Piece::Host).collect();
        let matrices = (self.setup()).matrices(&self.0.adapter, format, shape, &pieces, scales);
        Ok(Weights {
            matrices: Arc::new(matrices.map_err(Error)?),
            library: self.clone(),
        })
    }

    /// For tokens that each take `used` experts, at most 32. It keeps `weights` alive.
    pub fn indexed(
        &self,
        weights: &Weights,
        used: usize,
        rows: InputRows,
        batch: Batch,
    ) -> Result<Indexed, Error> {
        let request = Request {
            row_for_each_slot: rows == InputRows::PerSlot,
            ..Request::new(Operation::MoeMatmul, used, batch)
        };
        let operator = if !Arc::ptr_eq(&self.0, &weights.library.0) {
            wrong("the weights were made by another Library")
        } else if batch.quantized {
            wrong("WGSL operations take f32 activations only; drop Batch::quantized")
        } else {
            (self.setup()).operator(&self.0.adapter, request, &[&weights.matrices])
        };
        let operator = operator.map_err(Error)?;
        Ok(Indexed {
            scratch: (operator.allocate_scratch(&self.0.adapter)).map_err(Error)?,
            operator,
            weights: weights.clone(),
        })
    }

    /// Whether any submitted call has met an expert id out of range since this last returned `true`.
    /// Such an id reads nothing out of bounds, but its token's results are unspecified.
    pub fn take_id_fault(&self) -> Result<bool, Error> {
        take_fault(&self.0.adapter, &self.0.fault).map_err(Error)
    }

    fn setup(&self) -> MutexGuard<'_, Setup> {
        (self.0.setup.lock()).unwrap_or_else(PoisonError::into_inner)
    }

    /// The span lasts as long as the buffer that comes with it.
    fn adopt(&self, what: &str, slice: BufferSlice) -> Inner<(Buffer, Span)> {
        if !slice.buffer().usage().contains(BufferUsages::STORAGE) {
            return wrong(format!("{what} must be in a buffer with the STORAGE usage"));
        }
        if !slice.offset().is_multiple_of(4) || !slice.size().is_multiple_of(4) {
            return wrong(format!("{what} must start and end at multiples of 4 bytes"));
        }
        let buffer = self.0.adapter.adopt(slice.buffer());
        let span = Span {
            address: buffer.address + slice.offset(),
            length: slice.size() as usize / 4,
        };
        Ok((buffer, span))
    }
}

impl Indexed {
    /// Adds its dispatches to `pass`, whose pipeline and bind group 0 it changes. It never waits.
    ///
    /// `x` holds `f32` as its [`InputRows`] say, from a multiple of 16 bytes, and its length decides
    /// the number of tokens. `ids` is `[tokens, used]` of `u32`, and `out` is `[tokens, used, n]`.
    pub fn encode(
        &mut self,
        pass: &mut ComputePass,
        x: BufferSlice,
        ids: BufferSlice,
        out: BufferSlice,
    ) -> Result<(), Error> {
        let library = &self.weights.library;
        let mut encode = || {
            let (x, ids, out) = (
                library.adopt("the input", x)?,
                library.adopt("the ids", ids)?,
                library.adopt("the output", out)?,
            );
            let launches = self.operator.launches(&Call {
                input: Rows::Floats(x.1),
                ids: Some(ids.1),
                shares: None,
                output: out.1,
                scratch: self.scratch.address,
                fault: library.0.fault.address,
            })?;
            library.0.adapter.encode(&launches, pass)
        };
        encode().map_err(Error)
    }
}

opaque_debug!(Library, Weights, Indexed);
