//! Matrices whose weights a file holds in another order. They are gathered as they are read.

use super::Tensor;
use super::tensor::Conversion;

impl Tensor {
    /// Each of its matrices with rows and columns exchanged. `None` unless the file holds each
    /// weight by itself.
    pub fn transposed(&self) -> Option<Self> {
        if self.format.block_values != 1 || self.is_converted() {
            return None;
        }
        let mut dims = self.dims.clone();
        dims.swap(0, 1);
        Self::converted(&self.name, self.format.clone(), dims, Columns(self.clone()))
    }

    /// Of a matrix's rows, `first` and every `step`th after it. `step` divides their number.
    pub fn every_nth_row(&self, first: usize, step: usize) -> Self {
        let name = format!("{}[{first}::{step}]", self.name);
        let dims = vec![self.dims[0], self.dims[1] / step];
        let rows = Rows {
            source: self.clone(),
            first,
            step,
        };
        Self::converted(&name, self.format.clone(), dims, rows)
            .expect("fewer rows of the same length have a size")
    }
}

struct Columns(Tensor);

impl Conversion for Columns {
    fn write_row(&self, row: usize, blocks: &mut [u8]) {
        let Self(source) = self;
        let (matrix, column) = (row / source.dims[0], row % source.dims[0]);
        let (bytes, size) = (source.bytes(), source.format.block_bytes);
        let rows = bytes
            .chunks(source.row_bytes())
            .skip(matrix * source.dims[1]);
        for (weight, stored) in blocks.chunks_mut(size).zip(rows) {
            weight.copy_from_slice(&stored[column * size..][..size]);
        }
    }

    fn release(&self) {
        self.0.release();
    }
}

struct Rows {
    source: Tensor,
    first: usize,
    step: usize,
}

impl Conversion for Rows {
    fn write_row(&self, row: usize, blocks: &mut [u8]) {
        blocks.copy_from_slice(&self.source.row(self.first + row * self.step));
    }

    fn release(&self) {
        self.source.release();
    }
}
