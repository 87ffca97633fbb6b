//! A caller's matrices: their blocks, checked once, and their place on a device.

use std::sync::Arc;

use super::operator::{Span, wrong};
use crate::codegen::Layout;
use crate::device::{Buffer, Device};
use crate::error::Result;
use crate::kernels::{ExpertEntry, Uploader};
use crate::ops::product::Operand;
use crate::spec::{Format, LONGEST_ROW, MOST_ROWS};

/// A block keeps the table of experts in shared memory, so far fewer than this can run.
const MOST_EXPERTS: usize = 1 << 16;

/// Whole matrices of blocks.
#[derive(Clone, Copy)]
pub enum Piece<'a> {
    Host(&'a [u8]),
    Device(Span),
}

impl Piece<'_> {
    fn bytes(&self) -> usize {
        match self {
            Self::Host(bytes) => bytes.len(),
            Self::Device(span) => span.length,
        }
    }
}

/// Blocks and scales that agree with their shape.
pub struct Stack<'a> {
    pub format: Arc<Format>,
    /// `[experts, n, k]`.
    shape: [usize; 3],
    pieces: &'a [Piece<'a>],
    scales: Vec<f32>,
    /// Of one matrix's blocks.
    file_bytes: usize,
}

impl<'a> Stack<'a> {
    pub fn new(
        format: Arc<Format>,
        shape @ [count, ..]: [usize; 3],
        pieces: &'a [Piece<'a>],
        scales: Option<&[f32]>,
    ) -> Result<Self> {
        let file_bytes = check_blocks(&format, shape, pieces)?;
        let scales = scales.map_or_else(|| vec![1.0; count], <[f32]>::to_vec);
        if scales.len() != count {
            let scales = scales.len();
            return wrong(format!("there are {scales} scales for {count} matrices"));
        }
        Ok(Self {
            format,
            shape,
            pieces,
            scales,
            file_bytes,
        })
    }

    /// The bytes of its tiles, and of its table of experts.
    pub fn sizes(&self) -> [usize; 2] {
        let [count, n, k] = self.shape;
        let stride = Layout::new(&self.format).matrix_bytes(n, k);
        [count * stride, count * size_of::<ExpertEntry>()]
    }

    /// Fills buffers of its [sizes](Self::sizes), and waits.
    pub fn upload(
        &self,
        device: &dyn Device,
        mut uploader: Uploader,
        [tiles, table]: [Buffer; 2],
    ) -> Result<Matrices> {
        let (format, [count, n, k]) = (&self.format, self.shape);
        let stride = self.sizes()[0] / count;
        let place = |matrix: usize| tiles.address + (matrix * stride) as u64;
        let mut done = 0;
        for piece in self.pieces {
            let own = piece.bytes() / self.file_bytes;
            match *piece {
                Piece::Host(bytes) => {
                    let each: Vec<_> = bytes.chunks(self.file_bytes).collect();
                    uploader.upload(format, (n, k), &each, place(done))?;
                }
                Piece::Device(from) => {
                    uploader.repack(format, (n, k), own, from.address, place(done))?;
                }
            }
            done += own;
        }
        let factors = uploader.balance(format, (n, k), count, tiles.address)?;
        let scales = Vec::from_iter(
            self.scales
                .iter()
                .zip(factors)
                .map(|(scale, by)| scale / by),
        );
        let entry = |(matrix, &scale)| ExpertEntry::new(place(matrix), scale);
        let entries: Vec<_> = scales.iter().enumerate().map(entry).collect();
        device.write(table.address, bytemuck::cast_slice(&entries))?;
        device.wait()?;
        Ok(Matrices {
            format: format.clone(),
            shape: self.shape,
            tiles,
            table,
            first_scale: scales[0],
        })
    }
}

/// A stack on a device, in kgen's layout.
pub struct Matrices {
    pub format: Arc<Format>,
    /// `[experts, n, k]`.
    pub shape: [usize; 3],
    tiles: Buffer,
    table: Buffer,
    first_scale: f32,
}

impl Matrices {
    pub fn operand(&self, as_experts: bool) -> Operand {
        let (tiles, table, scale) = (self.tiles.address, self.table.address, self.first_scale);
        match as_experts {
            true => Operand::Experts { table, tiles },
            false => Operand::Dense { tiles, scale },
        }
    }
}

pub fn check_size(name: &str, size: usize, most: usize) -> Result<()> {
    match (1..=most).contains(&size) {
        true => Ok(()),
        false => wrong(format!("{name} must be from 1 to {most}, not {size}")),
    }
}

/// Gives the bytes of one matrix's blocks.
fn check_blocks(format: &Format, shape: [usize; 3], pieces: &[Piece]) -> Result<usize> {
    let ([count, n, k], name) = (shape, &format.name);
    check_size("experts", count, MOST_EXPERTS)?;
    check_size("n", n, MOST_ROWS)?;
    check_size("k", k, LONGEST_ROW)?;
    let unit = format.block_values.max(32);
    let Some(row_bytes) = format.row_bytes(k).filter(|_| k.is_multiple_of(unit)) else {
        return wrong(format!(
            "k must be a multiple of {unit} for {name}, and {k} is not"
        ));
    };
    let each = n * row_bytes;
    let mut sizes = pieces.iter().map(Piece::bytes);
    if let Some(bytes) = sizes.find(|&it| it == 0 || !it.is_multiple_of(each)) {
        return wrong(format!(
            "a {name} matrix of {n} x {k} takes {each} bytes, so {bytes} bytes are not whole matrices"
        ));
    }
    match pieces.iter().map(|it| it.bytes() / each).sum::<usize>() {
        given if given == count => Ok(each),
        given => wrong(format!(
            "the blocks hold {given} matrices, but the shape {shape:?} has {count}"
        )),
    }
}
