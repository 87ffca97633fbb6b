//! Carries out a recipe: encodes a few rows at a time on all cores, and writes them at once.

use std::io::{self, Write};
use std::ops::{Add, Range};
use std::path::Path;

use rayon::prelude::*;

use super::importance::normalise;
use super::{Encoder, Job};
use crate::checkpoint::{GgufMetadata, GgufWriter, Tensor, TensorHeader};
use crate::error::{Error, Result};
use crate::report::Report;
use crate::spec::Specs;

/// Weights between two writes. This bounds the memory in use, whatever the size of a tensor.
const BATCH_WEIGHTS: usize = 1 << 23;
/// Rows on which side scales are compared, beside the one with the largest weight.
const SAMPLE_ROWS: usize = 8;
/// Weights on which a budget compares formats, in at least [`SAMPLE_ROWS`] rows.
const SAMPLE_WEIGHTS: usize = 1 << 15;
/// ggml's number for `f32`.
const SIDE_SCALE_TYPE: u32 = 0;

/// Sums over some weights, between the input and what the output decodes to.
#[derive(Clone, Copy, Default)]
pub struct Errors {
    weights: usize,
    squared_weights: f64,
    squared_errors: f64,
    /// The squared errors and the squared weights, each times its importance.
    cost: f64,
    signal: f64,
}

impl Errors {
    pub fn rms(&self) -> f64 {
        (self.squared_errors / self.weights.max(1) as f64).sqrt()
    }

    /// The RMS error as a share of the weights' own RMS.
    pub fn relative(&self) -> f64 {
        (self.squared_errors / self.squared_weights.max(f64::MIN_POSITIVE)).sqrt()
    }
}

impl Add for Errors {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            weights: self.weights + other.weights,
            squared_weights: self.squared_weights + other.squared_weights,
            squared_errors: self.squared_errors + other.squared_errors,
            cost: self.cost + other.cost,
            signal: self.signal + other.signal,
        }
    }
}

/// Writes the model to `out`, which errors call `path`. `finished` hears of each tensor in turn.
pub fn write(
    jobs: &[Job],
    metadata: &GgufMetadata,
    specs: &Specs,
    (out, path): (impl Write, &Path),
    report: &dyn Report,
    mut finished: impl FnMut(&Job, Errors) -> Result<()>,
) -> Result<()> {
    let mut file = GgufWriter::new(out, metadata, &headers(jobs, specs)?, specs)?;
    let mut put = |bytes: &[u8]| file.write(bytes).map_err(Error::io("write", path));
    let encoded = jobs.iter().filter(|job| !job.is_copy());
    let (mut done, total) = (0, encoded.map(Job::weights).sum::<usize>() as u64);
    for job in jobs {
        let Some(encoder) = &job.encoder else {
            copy(job.tensor, &mut put)?;
            finished(job, Errors::default())?;
            continue;
        };
        let (mut errors, mut side_scales) = (Errors::default(), Vec::new());
        for index in 0..job.matrices() {
            let matrix = Matrix::new(job, encoder, index);
            let side_scale = matrix.side_scale()?;
            side_scales.extend(side_scale.to_le_bytes());
            let batch_rows = BATCH_WEIGHTS
                .div_ceil(matrix.importance.len().max(1))
                .next_multiple_of(encoder.format().band_rows());
            for start in matrix.rows.clone().step_by(batch_rows) {
                let rows = Vec::from_iter(start..matrix.rows.end.min(start + batch_rows));
                let (bytes, batch_errors) = matrix.encode(&rows, side_scale)?;
                put(&bytes)?;
                errors = errors + batch_errors;
                done += batch_errors.weights as u64;
                report.progress("quantizing", done, total);
            }
        }
        if job.new_side_scale().is_some() {
            put(&side_scales)?;
        }
        finished(job, errors)?;
    }
    file.finish().map_err(Error::io("write", path))
}

/// A matrix on its own, with equal importance for all columns.
#[cfg(feature = "python")]
fn lone<'a>(tensor: &'a Tensor, encoder: &'a Encoder) -> Matrix<'a> {
    Matrix {
        tensor,
        encoder,
        rows: 0..tensor.dims[1],
        old_scale: 1.0,
        importance: vec![1.0; tensor.dims[0]],
    }
}

#[cfg(feature = "python")]
pub fn side_scale_of(tensor: &Tensor, encoder: &Encoder) -> Result<f32> {
    lone(tensor, encoder).side_scale()
}

/// The blocks of some whole bands of a matrix that has this `side_scale`.
#[cfg(feature = "python")]
pub fn encode_rows(tensor: &Tensor, encoder: &Encoder, side_scale: f32) -> Result<Vec<u8>> {
    let rows = Vec::from_iter(0..tensor.dims[1]);
    Ok(lone(tensor, encoder).encode(&rows, side_scale)?.0)
}

/// Of the file that [`write`] would make of `jobs`.
pub(super) fn file_size(jobs: &[Job], metadata: &GgufMetadata, specs: &Specs) -> Result<usize> {
    Ok(GgufWriter::new(io::sink(), metadata, &headers(jobs, specs)?, specs)?.size())
}

/// The weighted squared error of some evenly spread rows, as a share of their weighted squares.
pub(super) fn sample_error(job: &Job) -> Result<f64> {
    let Some(encoder) = &job.encoder else {
        return Ok(0.0);
    };
    let (k, n) = (job.tensor.dims[0], job.tensor.dims[1]);
    let all = n * job.matrices();
    let count = SAMPLE_WEIGHTS.div_ceil(k).max(SAMPLE_ROWS).min(all);
    // An even stride would meet the same row of every head.
    let mut rng = fastrand::Rng::with_seed(0);
    let rows =
        Vec::from_iter((0..count).map(|at| rng.usize(at * all / count..(at + 1) * all / count)));
    let mut errors = Errors::default();
    for rows in rows.chunk_by(|a, b| a / n == b / n) {
        let matrix = Matrix::new(job, encoder, rows[0] / n);
        errors = errors + matrix.encode(rows, matrix.side_scale()?)?.1;
    }
    Ok(errors.cost / errors.signal.max(f64::MIN_POSITIVE))
}

/// A side scale follows its weights, so that it is known by the time that it is written.
fn headers(jobs: &[Job], specs: &Specs) -> Result<Vec<TensorHeader>> {
    let mut headers = Vec::new();
    for job in jobs {
        headers.push(TensorHeader {
            name: job.tensor.name.clone(),
            format: job.format().clone(),
            dims: job.tensor.dims.clone(),
        });
        if let Some(name) = job.new_side_scale() {
            let format = specs.format_of_ggml_type(SIDE_SCALE_TYPE).ok_or_else(|| {
                let message = format!("{name} needs a format with `ggml_type = {SIDE_SCALE_TYPE}`");
                Error::Usage(message)
            })?;
            let dims = vec![job.matrices()];
            headers.push(TensorHeader { name, format, dims });
        }
    }
    Ok(headers)
}

/// In batches, since a folder's tensor may be gathered as it is read.
fn copy(tensor: &Tensor, mut put: impl FnMut(&[u8]) -> Result<()>) -> Result<()> {
    let (&k, outer) = tensor.dims.split_first().unwrap_or((&1, &[]));
    let Some(row_bytes @ 1..) = tensor.format.row_bytes(k) else {
        return Ok(());
    };
    let (rows, batch_rows) = (outer.iter().product::<usize>(), BATCH_WEIGHTS.div_ceil(k));
    for start in (0..rows).step_by(batch_rows) {
        let batch = match rows {
            1 => tensor.clone(),
            _ => tensor.slice_rows(start..rows.min(start + batch_rows)),
        };
        let bytes = batch.bytes();
        let check = |values: &mut Vec<f32>, (row, blocks): (usize, &[u8])| {
            tensor.format.decode(blocks, values);
            check_finite(values, tensor, start + row)
        };
        (bytes.par_chunks(row_bytes).enumerate()).try_for_each_init(|| vec![0.0; k], check)?;
        put(&bytes)?;
    }
    Ok(())
}

fn check_finite(values: &[f32], tensor: &Tensor, row: usize) -> Result<()> {
    // Without an early exit, this vectorises.
    if (values.iter()).fold(true, |all, value| all & value.is_finite()) {
        return Ok(());
    }
    Err(Error::Model(format!(
        "row {row} of {} has a weight that is not finite; the model is damaged",
        tensor.name
    )))
}

/// A whole tensor, or one expert of a stack.
struct Matrix<'a> {
    tensor: &'a Tensor,
    encoder: &'a Encoder,
    rows: Range<usize>,
    old_scale: f32,
    /// One for each column.
    importance: Vec<f32>,
}

impl<'a> Matrix<'a> {
    fn new(job: &'a Job, encoder: &'a Encoder, index: usize) -> Self {
        let (k, n) = (job.tensor.dims[0], job.tensor.dims.get(1).map_or(1, |&n| n));
        Self {
            tensor: job.tensor,
            encoder,
            rows: index * n..(index + 1) * n,
            old_scale: job.old_scales.as_ref().map_or(1.0, |scales| scales[index]),
            importance: match job.importance {
                Some(sums) => normalise(&sums[index * k..][..k]),
                None => vec![1.0; k],
            },
        }
    }

    fn read(&self, row: usize) -> Result<Vec<f32>> {
        let mut values = vec![0.0; self.importance.len()];
        self.tensor.decode(&self.tensor.row(row), &mut values);
        values.iter_mut().for_each(|value| *value *= self.old_scale);
        check_finite(&values, self.tensor, row)?;
        Ok(values)
    }

    /// What the weights are divided by to suit the format's range: 1 unless that is narrow.
    ///
    /// Putting the largest weight at the top of the range is only a start. Some room above it gives
    /// the search more scales to try, and a format with few scales does better to clip.
    fn side_scale(&self) -> Result<f32> {
        let Some(reach) = self.encoder.narrow_reach() else {
            return Ok(1.0);
        };
        let largest = |row| {
            let sizes = self.read(row)?.into_iter().map(f32::abs);
            Ok((sizes.fold(0.0, f32::max), row))
        };
        let larger = |one, other| Ok::<_, Error>(if other > one { other } else { one });
        let (largest, its_row) = (self.rows.clone().into_par_iter().map(largest))
            .try_reduce(|| (0.0, self.rows.start), larger)?;
        let stride = self.rows.len().div_ceil(SAMPLE_ROWS);
        let sample = Vec::from_iter(self.rows.clone().step_by(stride).chain([its_row]));
        let powers = [0.0, 0.5, 1.0, -0.5, -1.0, -1.5, -2.0, -3.0];
        let candidates = powers.map(|power: f32| largest / reach * power.exp2());
        let mut best = (self.encode(&sample, 1.0)?.1.cost, 1.0);
        for scale in candidates.into_iter().filter(|scale| scale.is_normal()) {
            let cost = self.encode(&sample, scale)?.1.cost;
            if cost < best.0 {
                best = (cost, scale);
            }
        }
        Ok(best.1)
    }

    fn encode(&self, rows: &[usize], side_scale: f32) -> Result<(Vec<u8>, Errors)> {
        let row_bytes = self.encoder.format().row_bytes(self.importance.len());
        let row_bytes = row_bytes.expect("the recipe chose a format that divides the rows");
        let mut bytes = vec![0; rows.len() * row_bytes];
        let band = self.encoder.format().band_rows();
        let errors: Vec<Errors> = (bytes
            .par_chunks_mut(band * row_bytes)
            .zip(rows.par_chunks(band)))
        .map(|(out, rows)| {
            let values: Vec<_> = rows
                .iter()
                .map(|&row| self.read(row))
                .collect::<Result<_>>()?;
            Ok(self.encode_band(&values.concat(), side_scale, out))
        })
        .collect::<Result<_>>()?;
        Ok((bytes, errors.into_iter().fold(Errors::default(), Add::add)))
    }

    /// The errors come from the decoder, so they are those that a reader of the file will see.
    fn encode_band(&self, values: &[f32], side_scale: f32, out: &mut [u8]) -> Errors {
        let mut scaled: Vec<f32> = values.iter().map(|value| value / side_scale).collect();
        self.encoder.encode(&scaled, &self.importance, out);
        self.encoder.format().decode(out, &mut scaled);
        let mut errors = Errors {
            weights: values.len(),
            ..Errors::default()
        };
        for ((&value, decoded), &importance) in values
            .iter()
            .zip(scaled)
            .zip(self.importance.iter().cycle())
        {
            let squared = f64::from(value - decoded * side_scale).powi(2);
            errors.squared_weights += f64::from(value).powi(2);
            errors.squared_errors += squared;
            errors.signal += f64::from(value).powi(2) * f64::from(importance);
            errors.cost += squared * f64::from(importance);
        }
        errors
    }
}
