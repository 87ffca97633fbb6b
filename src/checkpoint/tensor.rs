//! A named view of weights in a mapped file or in memory.

use std::borrow::Cow;
use std::ops::Range;
use std::sync::Arc;

use memmap2::Mmap;
use rayon::prelude::*;

use crate::spec::Format;

type Bytes = Arc<dyn Blocks>;

pub(super) trait Blocks: AsRef<[u8]> + Send + Sync {
    /// See [`Tensor::release`].
    fn release(&self, _range: Range<usize>) {}
}

impl Blocks for Vec<u8> {}

#[cfg(not(unix))]
impl Blocks for Mmap {}

#[cfg(unix)]
impl Blocks for Mmap {
    fn release(&self, range: Range<usize>) {
        let advice = memmap2::UncheckedAdvice::DontNeed;
        // SAFETY: the map is of a file and is only read, so a page comes back with the same bytes.
        // Should the system refuse, the pages merely stay.
        _ = unsafe { self.unchecked_advise_range(advice, range.start, range.len()) };
    }
}

#[derive(Clone)]
enum Storage {
    Blocks(Bytes),
    Converted(Arc<dyn Conversion>),
}

/// Makes blocks from a file that holds the weights in another form.
pub(super) trait Conversion: Send + Sync {
    /// Rows are counted through all outer dims. `blocks` are zero before.
    fn write_row(&self, row: usize, blocks: &mut [u8]);

    /// See [`Tensor::release`].
    fn release(&self);

    fn cycle(&self) -> Option<&Cycle> {
        None
    }
}

/// A tensor's blocks, as a GGUF holds them. Clones share the bytes.
#[derive(Clone)]
pub struct Tensor {
    pub name: String,
    pub format: Arc<Format>,
    /// The row length comes first, as in GGUF.
    pub dims: Vec<usize>,
    storage: Storage,
    range: Range<usize>,
    order: Option<Arc<[u32]>>,
    is_oriented: bool,
}

impl Tensor {
    /// Panics unless `bytes` are exactly the blocks that `dims` call for.
    pub fn from_bytes(
        name: impl Into<String>,
        format: Arc<Format>,
        dims: Vec<usize>,
        bytes: Vec<u8>,
    ) -> Self {
        assert_eq!(Self::size(&format, &dims), Ok(bytes.len()));
        let range = 0..bytes.len();
        Self::within(name.into(), format, dims, Arc::new(bytes), range)
    }

    pub(super) fn within(
        name: String,
        format: Arc<Format>,
        dims: Vec<usize>,
        bytes: Bytes,
        range: Range<usize>,
    ) -> Self {
        Self {
            name,
            format,
            dims,
            storage: Storage::Blocks(bytes),
            range,
            order: None,
            is_oriented: false,
        }
    }

    /// `None` if `format` cannot hold this shape.
    pub(super) fn converted(
        name: &str,
        format: Arc<Format>,
        dims: Vec<usize>,
        conversion: impl Conversion + 'static,
    ) -> Option<Self> {
        Some(Self {
            range: 0..Self::size(&format, &dims).ok()?,
            name: name.to_owned(),
            format,
            dims,
            storage: Storage::Converted(Arc::new(conversion)),
            order: None,
            is_oriented: false,
        })
    }

    /// Sets [`Self::input_order`] and [`Self::is_oriented`].
    pub(super) fn arranged(self, order: Option<Arc<[u32]>>, is_oriented: bool) -> Self {
        Self {
            order,
            is_oriented,
            ..self
        }
    }

    /// The input that each column of the blocks meets, unless that is its own.
    pub fn input_order(&self) -> Option<&Arc<[u32]>> {
        self.order.as_ref()
    }

    /// Whether it has a row for each output, however its family stores floats.
    pub fn is_oriented(&self) -> bool {
        self.is_oriented
    }

    /// The bytes that a tensor of this shape takes, or why there can be none.
    pub(super) fn size(format: &Format, dims: &[usize]) -> Result<usize, String> {
        let impossible = || format!("has the impossible shape {dims:?}");
        if dims.iter().any(|&dim| u32::try_from(dim).is_err()) {
            return Err(impossible());
        }
        let (&k, outer) = dims.split_first().unwrap_or((&1, &[]));
        let row_bytes = format.row_bytes(k).ok_or_else(|| {
            format!(
                "has rows of {k} values, but {} comes in blocks of {}",
                format.name, format.block_values
            )
        })?;
        outer
            .iter()
            .try_fold(row_bytes, |size, &dim| size.checked_mul(dim))
            .ok_or_else(impossible)
    }

    pub fn byte_count(&self) -> usize {
        self.range.len()
    }

    /// Whether [`Self::bytes`] makes a copy, so that a large tensor is best read in slices.
    pub fn is_converted(&self) -> bool {
        matches!(self.storage, Storage::Converted(_))
    }

    /// If its rows are those of a cycle.
    pub fn cycle(&self) -> Option<Cycle> {
        let Storage::Converted(conversion) = &self.storage else {
            return None;
        };
        Some((conversion.cycle()?).advanced(self.range.start / self.row_bytes()))
    }

    pub fn bytes(&self) -> Cow<'_, [u8]> {
        self.read(self.range.clone())
    }

    /// The blocks of one row. Rows are counted through all outer dims.
    pub fn row(&self, row: usize) -> Cow<'_, [u8]> {
        let start = self.range.start + row * self.row_bytes();
        let end = start + self.row_bytes();
        assert!(end <= self.range.end, "{} lacks row {row}", self.name);
        self.read(start..end)
    }

    /// Lets the file's pages leave this process's resident memory, until they are read again.
    pub fn release(&self) {
        match &self.storage {
            Storage::Blocks(bytes) => bytes.release(self.range.clone()),
            Storage::Converted(conversion) => conversion.release(),
        }
    }

    /// `range` is of whole rows.
    fn read(&self, range: Range<usize>) -> Cow<'_, [u8]> {
        match &self.storage {
            Storage::Blocks(bytes) => Cow::Borrowed(&(**bytes).as_ref()[range]),
            Storage::Converted(conversion) => {
                let first = range.start / self.row_bytes();
                let mut blocks = vec![0; range.len()];
                (blocks.par_chunks_mut(self.row_bytes()).enumerate())
                    .for_each(|(row, blocks)| conversion.write_row(first + row, blocks));
                Cow::Owned(blocks)
            }
        }
    }

    /// A matrix that shares these rows' bytes, under a name of its own.
    pub fn slice_rows(&self, rows: Range<usize>) -> Self {
        let offset = |row| self.range.start + row * self.row_bytes();
        let range = offset(rows.start)..offset(rows.end);
        assert!(range.end <= self.range.end, "{} lacks {rows:?}", self.name);
        Self {
            name: format!("{}[{rows:?}]", self.name),
            dims: vec![self.dims[0], rows.len()],
            range,
            ..self.clone()
        }
    }

    /// A matrix of so many `rows`, of which any beyond its own are zero bytes.
    pub(super) fn resized(&self, rows: usize) -> Self {
        Self {
            dims: vec![self.dims[0], rows],
            range: 0..rows * self.row_bytes(),
            storage: Storage::Converted(Arc::new(Padded(self.clone()))),
            ..self.clone()
        }
    }

    pub fn row_bytes(&self) -> usize {
        self.dims[0] / self.format.block_values * self.format.block_bytes
    }

    /// Decodes some of its rows, with the inputs in their own order.
    pub fn decode(&self, blocks: &[u8], values: &mut [f32]) {
        self.format.decode(blocks, values);
        let Some(order) = &self.order else { return };
        for row in values.chunks_mut(order.len()) {
            for (value, &input) in Vec::from(&*row).into_iter().zip(&**order) {
                row[input as usize] = value;
            }
        }
    }

    /// Every value, decoded.
    pub fn to_f32(&self) -> Vec<f32> {
        let mut values = vec![0.0; self.dims.iter().product()];
        self.decode(&self.bytes(), &mut values);
        values
    }
}

struct Padded(Tensor);

impl Conversion for Padded {
    fn write_row(&self, row: usize, blocks: &mut [u8]) {
        if row < self.0.dims[1] {
            blocks.copy_from_slice(&self.0.row(row));
        }
    }

    fn release(&self) {
        self.0.release();
    }
}

/// The rows of the matrix `pool`, over and over, from its row `first`. So a tensor of any size
/// takes no memory until it is read.
#[derive(Clone)]
pub struct Cycle {
    pub pool: Arc<Tensor>,
    pub first: usize,
}

impl Cycle {
    pub fn advanced(&self, rows: usize) -> Self {
        Self {
            pool: self.pool.clone(),
            first: (self.first + rows) % self.pool.dims[1],
        }
    }

    /// With the pool's row length, and these `outer` dims. `None` if that is too large.
    pub fn into_tensor(self, name: &str, outer: &[usize]) -> Option<Tensor> {
        let dims = [&self.pool.dims[..1], outer].concat();
        Tensor::converted(name, self.pool.format.clone(), dims, self)
    }
}

impl Conversion for Cycle {
    fn write_row(&self, row: usize, blocks: &mut [u8]) {
        blocks.copy_from_slice(&self.pool.row((self.first + row) % self.pool.dims[1]));
    }

    fn release(&self) {}

    fn cycle(&self) -> Option<&Cycle> {
        Some(self)
    }
}
