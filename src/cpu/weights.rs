//! A model's matrices as tiles, in one allocation. The mapped file's pages are given back as their
//! copies are made, so the weights are resident once.

use std::borrow::Cow;
use std::cmp::Reverse;
use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use memmap2::MmapMut;

use super::pool::Pool;
use super::simd::LANES;
use super::tile_format::TileFormat;
use crate::error::{Error, Result};
use crate::ir::Matrix;
use crate::report::Report;

/// What one thread repacks at a time.
const TASK_BYTES: usize = 128 << 10;
const CACHE_LINE: usize = 64;

#[derive(Default)]
pub struct Repacked {
    memory: Option<MmapMut>,
    /// By the first tensor's name.
    stacks: HashMap<String, Stack>,
}

/// One matrix, or a layer's experts.
struct Stack {
    tile_format: Arc<TileFormat>,
    /// `None` if there was no room, so that its tiles are made whenever they are needed.
    start: Option<usize>,
}

/// The matrices of a [`Stack`].
#[derive(Clone, Copy)]
pub struct Tiled<'a> {
    pub tile_format: &'a TileFormat,
    matrices: &'a [Matrix],
    kept: Option<&'a [u8]>,
}

impl Repacked {
    /// Keeps at most `room` bytes. Experts go last, since a token reads few of them.
    pub fn new(
        mut all: Vec<&[Matrix]>,
        room: usize,
        pool: &Pool,
        report: &dyn Report,
    ) -> Result<Self> {
        // The largest is also resident twice while the least else is.
        all.sort_by_key(|it| (it.len() > 1, Reverse(it[0].tensor.byte_count())));
        let (mut tile_formats, mut stacks) = (HashMap::new(), HashMap::new());
        let (mut kept, mut bytes, mut left_out) = (Vec::new(), 0, 0);
        for matrices in all {
            let tensor = &matrices[0].tensor;
            let tile_format = (tile_formats.entry(Arc::as_ptr(&tensor.format)))
                .or_insert_with(|| TileFormat::new(&tensor.format).map(Arc::new));
            let Some(tile_format) = tile_format
                .clone()
                .filter(|_| !stacks.contains_key(&tensor.name))
            else {
                continue;
            };
            let size = matrices.len() * matrix_bytes(&tile_format, &matrices[0]);
            let start = (bytes + size <= room).then_some(bytes);
            match start {
                Some(start) => {
                    kept.push((matrices, tile_format.clone(), start));
                    bytes += size.next_multiple_of(CACHE_LINE);
                }
                None => left_out += size,
            }
            stacks.insert(tensor.name.clone(), Stack { tile_format, start });
        }
        if left_out > 0 {
            report.note(&format!(
                "{:.2} GB of weights do not fit in free memory and are read from the file for \
                 every token, which is slow; free some, or use a smaller quantization",
                left_out as f64 / 1e9
            ));
        }
        let mut memory = allocate(bytes)?;
        for (matrices, tile_format, start) in kept {
            report.progress("loading weights", start as u64, bytes as u64);
            repack(matrices, &tile_format, &mut memory[start..], pool);
        }
        report.progress("loading weights", bytes as u64, bytes as u64);
        Ok(Self {
            memory: Some(memory),
            stacks,
        })
    }

    /// `None` for matrices that only the plain decoder can read.
    pub fn find<'a>(&'a self, matrices: &'a [Matrix]) -> Option<Tiled<'a>> {
        let Stack { tile_format, start } = self.stacks.get(&matrices[0].tensor.name)?;
        Some(Tiled {
            tile_format,
            matrices,
            kept: (self.memory.as_ref().zip(*start)).map(|(memory, start)| &memory[start..]),
        })
    }
}

impl<'a> Tiled<'a> {
    /// The tiles of `rows` of one matrix, which start at a whole tile.
    pub fn tiles(self, index: usize, rows: Range<usize>) -> Cow<'a, [u8]> {
        let matrix = &self.matrices[index];
        let tile_bytes = self.tile_format.tile_bytes(matrix.k());
        let bytes = rows.len().div_ceil(LANES) * tile_bytes;
        let Some(kept) = self.kept else {
            let mut tiles = vec![0; bytes];
            write_tiles(matrix, self.tile_format, rows, &mut tiles);
            return Cow::Owned(tiles);
        };
        let first = index * matrix.n().div_ceil(LANES) + rows.start / LANES;
        Cow::Borrowed(&kept[first * tile_bytes..][..bytes])
    }
}

fn matrix_bytes(tile_format: &TileFormat, matrix: &Matrix) -> usize {
    matrix.n().div_ceil(LANES) * tile_format.tile_bytes(matrix.k())
}

fn allocate(bytes: usize) -> Result<MmapMut> {
    let memory = MmapMut::map_anon(bytes.max(1)).map_err(|error| {
        Error::Device(format!(
            "cannot allocate {:.2} GB for the weights: {error}; use a smaller quantization",
            bytes as f64 / 1e9
        ))
    })?;
    // Large pages are quicker to fill and to read, but nothing depends on them.
    #[cfg(target_os = "linux")]
    let _ = memory.advise(memmap2::Advice::HugePage);
    Ok(memory)
}

fn repack(matrices: &[Matrix], tile_format: &TileFormat, memory: &mut [u8], pool: &Pool) {
    let tile_bytes = tile_format.tile_bytes(matrices[0].k());
    let task_tiles = TASK_BYTES.div_ceil(tile_bytes);
    let places = memory.chunks_mut(matrix_bytes(tile_format, &matrices[0]));
    let tasks = matrices.iter().zip(places).flat_map(|(matrix, place)| {
        let pieces = place.chunks_mut(task_tiles * tile_bytes);
        let firsts = (0..).step_by(task_tiles * LANES);
        pieces
            .zip(firsts)
            .map(move |(to, first)| (matrix, first, to))
    });
    pool.for_each(tasks, |(matrix, first, to)| {
        let rows = first..matrix.n().min(first + task_tiles * LANES);
        write_tiles(matrix, tile_format, rows, to);
    });
    matrices.iter().for_each(|matrix| matrix.tensor.release());
}

fn write_tiles(matrix: &Matrix, tile_format: &TileFormat, rows: Range<usize>, tiles: &mut [u8]) {
    let rows = matrix.tensor.slice_rows(rows);
    tile_format.write_tiles(&rows.format, matrix.k(), &rows.bytes(), tiles);
}
