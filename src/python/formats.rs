//! Formats for Python: encoding and decoding whole arrays.

use std::path::PathBuf;
use std::sync::Arc;

use pyo3::buffer::PyBuffer;
use pyo3::prelude::*;
use rayon::prelude::*;
use rayon::{ThreadPool, ThreadPoolBuilder};

use super::buffers::{read, write};
use crate::checkpoint::Tensor;
use crate::error::{Error, Result};
use crate::quantize::{Encoder, encode_rows, side_scale_of};
use crate::spec;

/// What one thread encodes or decodes at a time.
const TASK_VALUES: usize = 1 << 16;

#[pyclass(frozen, module = "kgen._native")]
pub struct Specs(pub Arc<spec::Specs>);

#[pymethods]
impl Specs {
    #[new]
    fn new(py: Python, folder: Option<PathBuf>) -> Result<Self> {
        let specs = py.detach(|| spec::Specs::load(folder.as_deref()))?;
        Ok(Self(Arc::new(specs)))
    }

    fn format(&self, name: &str) -> Result<Format> {
        Ok(Format {
            format: self.0.format(name)?,
            specs: self.0.clone(),
        })
    }
}

#[pyclass(frozen, module = "kgen._native")]
pub struct Format {
    pub format: Arc<spec::Format>,
    specs: Arc<spec::Specs>,
}

#[pymethods]
impl Format {
    #[getter]
    fn name(&self) -> &str {
        &self.format.name
    }

    #[getter]
    fn block_values(&self) -> usize {
        self.format.block_values
    }

    #[getter]
    fn block_bytes(&self) -> usize {
        self.format.block_bytes
    }

    /// `values` are matrices of `shape`, which are not empty and have rows of whole blocks. Gives their
    /// side scale, which is 1 unless they are `scaled`.
    fn encode(
        &self,
        py: Python,
        values: PyBuffer<f32>,
        shape: (usize, usize),
        scaled: bool,
        mut out: PyBuffer<u8>,
    ) -> PyResult<f32> {
        let ((n, k), format, values) = (shape, &self.format, read(&values)?);
        let bytes_of = |values: usize| values / format.block_values * format.block_bytes;
        let out = write(&mut out, bytes_of(values.len()))?;
        let floats = (self.specs.format_of_safetensors_type("F32")).ok_or_else(|| {
            Error::Usage("quantizing needs a format with `safetensors_type = \"F32\"`".into())
        })?;
        let tensor = |values: &[f32]| {
            let (dims, bytes) = (vec![k, values.len() / k], bytemuck::cast_slice(values));
            Tensor::from_bytes("the array", floats.clone(), dims, bytes.to_vec())
        };
        let cores = AllCores::new()?;
        let (encoder, scale) = cores.run(py, || {
            let encoder = Encoder::new(format)?;
            if let Some(index) = values.par_iter().position_first(|it| !it.is_finite()) {
                let (row, column, value) = (index / k, index % k, values[index]);
                return Err(Error::Usage(format!(
                    "row {row} has {value} in column {column}, and only finite weights can be quantized"
                )));
            }
            let scale = scaled.then(|| side_scale_of(&tensor(values), &encoder));
            Ok((encoder, scale.unwrap_or(Ok(1.0))?))
        })?;
        let task = k * TASK_VALUES.div_ceil(k).next_multiple_of(format.band_rows());
        let matrices = values.chunks(n * k).zip(out.chunks_mut(bytes_of(n * k)));
        let mut tasks = Vec::from_iter(
            matrices
                .flat_map(|(values, out)| values.chunks(task).zip(out.chunks_mut(bytes_of(task)))),
        );
        // A few at a time, so that Ctrl-C ends it soon.
        for some in tasks.chunks_mut(2 * cores.0.current_num_threads()) {
            cores.run(py, || {
                some.par_iter_mut().try_for_each(|(values, out)| {
                    encode_rows(&tensor(values), &encoder, scale).map(|it| out.copy_from_slice(&it))
                })
            })?;
            py.check_signals()?;
        }
        Ok(scale)
    }

    /// `blocks` are whole.
    fn decode(&self, py: Python, blocks: PyBuffer<u8>, mut out: PyBuffer<f32>) -> Result<()> {
        let (format, blocks) = (&*self.format, read(&blocks)?);
        let count = blocks.len() / format.block_bytes * format.block_values;
        let (out, task) = (
            write(&mut out, count)?,
            TASK_VALUES.div_ceil(format.block_values),
        );
        AllCores::new()?.run(py, || {
            (blocks.par_chunks(task * format.block_bytes))
                .zip(out.par_chunks_mut(task * format.block_values))
                .for_each(|(blocks, out)| format.decode(blocks, out));
            Ok(())
        })
    }
}

/// Threads for one call: rayon's lasting ones would be missing after `multiprocessing` forks.
struct AllCores(ThreadPool);

impl AllCores {
    fn new() -> Result<Self> {
        let failed = |error| Error::Device(format!("cannot start threads: {error}"));
        ThreadPoolBuilder::new().build().map(Self).map_err(failed)
    }

    fn run<T: Send>(&self, py: Python, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
        py.detach(|| self.0.install(work))
    }
}
