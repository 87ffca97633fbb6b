//! kgen renders CUDA and WGSL kernels from specs of quant formats and tilings, tunes them on the card at
//! hand, and runs language models on them. `docs/architecture.md` shows how the modules fit.
//!
//! Besides the `kgen` command, the crate is a [`Library`] of those kernels for other engines, on
//! their own [`cudarc`] stream. `docs/library.md` is its guide.
//!
//! ```no_run
//! use kgen::cudarc::driver::CudaContext;
//! use kgen::{Batch, Blocks, Library, Options};
//!
//! # fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let stream = CudaContext::new(0)?.default_stream();
//! let library = Library::new(&stream, &Options::default())?;
//! let (n, k, blocks) = (14336, 4096, std::fs::read("ffn_up.q4_k")?);
//! let weights = library.weights("Q4_K", [1, n, k], &[Blocks::host(&blocks)], None)?;
//! let mut matmul = library.matmul(&weights, Batch::of(1))?;
//!
//! let x = stream.clone_htod(&vec![1.0f32; k])?;
//! let mut out = stream.alloc_zeros::<f32>(n)?;
//! matmul.run(&x, &mut out)?;
//! # Ok(())
//! # }
//! ```

#![warn(missing_docs)]
// The library shares its modules with the engine, and uses only part of them.
#![cfg_attr(not(feature = "engine"), allow(dead_code, unused_imports))]

#[cfg(feature = "engine")]
mod backend;
#[cfg(feature = "engine")]
mod check;
#[cfg(feature = "engine")]
mod checkpoint;
#[cfg(feature = "engine")]
mod cli;
mod codegen;
#[cfg(feature = "engine")]
mod compile;
#[cfg(feature = "engine")]
mod cpu;
mod device;
#[cfg(feature = "engine")]
mod engine;
mod error;
mod host;
mod ir;
mod jit;
mod kernels;
mod library;
#[cfg(feature = "engine")]
mod model;
mod ops;
#[cfg(feature = "python")]
mod python;
#[cfg(feature = "engine")]
mod quantize;
mod report;
#[cfg(feature = "engine")]
mod sampling;
#[cfg(feature = "engine")]
mod server;
mod spec;
mod state_digest;
#[cfg(feature = "engine")]
mod text;
mod text_file;
mod tune;
mod whole_file;

#[cfg(all(test, feature = "engine"))]
#[path = "../tests/internal/mod.rs"]
mod tests;

pub use library::{
    Batch, Blocks, Effort, Error, ErrorKind, Float, GateUp, Indexed, Input, InputRows, Library,
    Matmul, MoeDown, MoeGateUp, Options, Quantized, Weights,
};
pub use state_digest::{StateDigest, StatePart};
pub use {cudarc, half};
#[cfg(feature = "wgpu")]
pub use {library::webgpu, wgpu};

#[cfg(feature = "engine")]
#[doc(hidden)]
pub use cli::run_command_line;
