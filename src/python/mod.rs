//! `kgen._native`, the compiled part of the Python package in `kgen/`. It is private to that, which
//! checks types and shapes before it calls. `kgen/_native.pyi` repeats these signatures.

mod buffers;
mod cpu;
mod cuda;
mod formats;

use std::ffi::OsString;
use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use pyo3::exceptions::{PyOSError, PyRuntimeError, PyValueError};
use pyo3::prelude::*;

use crate::cli::Hosted;
use crate::error::Error;
use crate::jit;

impl From<Error> for PyErr {
    fn from(error: Error) -> Self {
        let message = error.to_string();
        match error {
            Error::Usage(_) | Error::Spec { .. } => PyValueError::new_err(message),
            Error::Io { .. } => PyOSError::new_err(message),
            _ => PyRuntimeError::new_err(message),
        }
    }
}

#[pyfunction]
fn run_command(
    py: Python,
    interpreter: PathBuf,
    script: Vec<OsString>,
    arguments: Vec<OsString>,
) -> u8 {
    let command = Hosted {
        interpreter,
        script,
        arguments,
    };
    let status = py.detach(|| command.run());
    // A Rust program does this as it ends, but Python knows nothing of Rust's buffer.
    io::stdout().flush().ok();
    let number = (0..=u8::MAX).find(|&it| ExitCode::from(it) == status);
    number.unwrap_or(1)
}

#[pyfunction]
fn look_for_nvrtc_in(folders: Vec<PathBuf>) {
    jit::look_among_wheels(folders);
}

#[pymodule]
fn _native(module: &Bound<PyModule>) -> PyResult<()> {
    module.add("VERSION", env!("CARGO_PKG_VERSION"))?;
    module.add_function(wrap_pyfunction!(run_command, module)?)?;
    module.add_function(wrap_pyfunction!(look_for_nvrtc_in, module)?)?;
    module.add_class::<formats::Specs>()?;
    module.add_class::<formats::Format>()?;
    module.add_class::<cpu::Stack>()?;
    module.add_class::<cpu::Tiles>()?;
    module.add_class::<cuda::Card>()?;
    module.add_class::<cuda::Matrices>()?;
    module.add_class::<cuda::Operator>()
}
