//! Formats for Python: encoding and decoding whole arrays.

use std::path::PathBuf;
use std::sync::Arc;

use pyo3::buffer::PyBuffer;
use pyo3::prelude::*;
use rayon::ThreadPoolBuilder;
use rayon::prelude::*;

use super::buffers::{read, write};
use crate::checkpoint::Tensor;
use crate::error::{Error, Result};
use crate::quantize::{Encoder, encode_matrix};
use crate::spec;

/// What one thread decodes at a time.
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

    /// `values` are matrices of `shape`, which are not empty and have rows of whole blocks. Gives each
    /// one's side scale, which is 1 unless it is `scaled`.
    fn encode(
        &self,
        py: Python,
        values: PyBuffer<f32>,
        shape: (usize, usize),
        scaled: bool,
        mut out: PyBuffer<u8>,
    ) -> Result<Vec<f32>> {
        let ((n, k), format, values) = (shape, &self.format, read(&values)?);
        let bytes_of = |values: usize| values / format.block_values * format.block_bytes;
        let out = write(&mut out, bytes_of(values.len()))?;
        let floats = (self.specs.format_of_safetensors_type("F32")).ok_or_else(|| {
            Error::Usage("quantizing needs a format with `safetensors_type = \"F32\"`".into())
        })?;
        on_all_cores(py, || {
            let encoder = Encoder::new(format)?;
            if let Some(index) = values.par_iter().position_first(|it| !it.is_finite()) {
                let (row, column, value) = (index / k, index % k, values[index]);
                return Err(Error::Usage(format!(
                    "row {row} has {value} in column {column}, and only finite weights can be quantized"
                )));
            }
            let encode = |(values, out): (&[f32], &mut [u8])| {
                let bytes = bytemuck::cast_slice(values).to_vec();
                let tensor = Tensor::from_bytes("the array", floats.clone(), vec![k, n], bytes);
                let (blocks, scale) = encode_matrix(&tensor, &encoder, scaled)?;
                out.copy_from_slice(&blocks);
                Ok(scale)
            };
            let outs = out.par_chunks_mut(bytes_of(n * k));
            values.par_chunks(n * k).zip(outs).map(encode).collect()
        })
    }

    /// `blocks` are whole.
    fn decode(&self, py: Python, blocks: PyBuffer<u8>, mut out: PyBuffer<f32>) -> Result<()> {
        let (format, blocks) = (&*self.format, read(&blocks)?);
        let count = blocks.len() / format.block_bytes * format.block_values;
        let (out, task) = (
            write(&mut out, count)?,
            TASK_VALUES.div_ceil(format.block_values),
        );
        on_all_cores(py, || {
            (blocks.par_chunks(task * format.block_bytes))
                .zip(out.par_chunks_mut(task * format.block_values))
                .for_each(|(blocks, out)| format.decode(blocks, out));
            Ok(())
        })
    }
}

/// With threads of its own: rayon's lasting ones would be missing after `multiprocessing` forks.
fn on_all_cores<T: Send>(py: Python, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    py.detach(|| {
        let failed = |error| Error::Device(format!("cannot start threads: {error}"));
        (ThreadPoolBuilder::new().build().map_err(failed)?).install(work)
    })
}
