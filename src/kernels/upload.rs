//! Brings weights from the file's blocks into the device's layout.

use std::collections::HashMap;
use std::sync::Arc;

use super::{Arguments, Kernel, from_device};
#[cfg(feature = "engine")]
use crate::checkpoint::Cycle;
use crate::codegen::{Generator, Layout, TILE_ROWS, repack_threads};
use crate::device::{Address, Buffer, Device};
use crate::error::Result;
use crate::report::Report;
use crate::spec::Format;

/// Blocks pass through this much device memory, however large a tensor is.
const STAGING_BYTES: usize = 64 << 20;

pub struct Uploader<'a> {
    device: &'a dyn Device,
    /// Each format's [`Generator::loaders`].
    loaders: HashMap<(String, bool), Vec<Kernel>>,
    staging: Option<Buffer>,
    /// The tiles of cycles' pools.
    pools: HashMap<(String, bool), Buffer>,
}

/// For what has this `name`, and lies on the device as `format` does.
fn key(name: &str, format: &Format) -> (String, bool) {
    (name.to_owned(), format.is_expanded)
}

impl<'a> Uploader<'a> {
    /// It can upload only `formats`, which may repeat.
    pub fn new(
        device: &'a dyn Device,
        generator: &Generator,
        formats: &[Arc<Format>],
        report: &dyn Report,
    ) -> Result<Self> {
        let formats: HashMap<_, _> = formats.iter().map(|it| (key(&it.name, it), it)).collect();
        let sources = formats.values().map(|format| generator.loaders(format));
        let sources = sources.collect::<Result<Vec<_>>>()?;
        let all = Vec::from_iter(sources.iter().flatten());
        let mut kernels = Kernel::compile_all(device, &all, report).into_iter();
        let own = |(name, sources): (_, &Vec<_>)| {
            let own = kernels.by_ref().take(sources.len());
            Ok((name, own.collect::<Result<_>>()?))
        };
        let loaders = formats.into_keys().zip(&sources).map(own);
        Ok(Self {
            device,
            loaders: loaders.collect::<Result<_>>()?,
            staging: None,
            pools: HashMap::new(),
        })
    }

    /// Writes `matrices`, each the blocks of n x k weights, one after another from `to`. Each takes
    /// [`Layout::matrix_bytes`].
    pub fn upload(
        &mut self,
        format: &Format,
        (n, k): (usize, usize),
        matrices: &[&[u8]],
        to: Address,
    ) -> Result<()> {
        let layout = Layout::new(format);
        let row_bytes = k / format.block_values * format.block_bytes;
        let rows_at_once = (STAGING_BYTES / row_bytes / TILE_ROWS).max(1) * TILE_ROWS;
        let mut to = to;
        // Several small matrices share a launch, and a large one is cut between tiles.
        for batch in matrices.chunks((rows_at_once / n).max(1)) {
            for first in (0..n).step_by(rows_at_once) {
                let rows = rows_at_once.min(n - first);
                let blocks = self.staging(batch.len() * rows * row_bytes)?;
                for (index, matrix) in batch.iter().enumerate() {
                    let piece = &matrix[first * row_bytes..][..rows * row_bytes];
                    self.device
                        .write(blocks + (index * piece.len()) as u64, piece)?;
                }
                self.repack(format, (rows, k), batch.len(), blocks, to)?;
                to += (batch.len() * layout.matrix_bytes(rows, k)) as u64;
            }
        }
        Ok(())
    }

    /// Writes `rows` of `cycle` by copies within the device. They, the pool and the cycle's start
    /// are all whole tiles.
    #[cfg(feature = "engine")]
    pub fn upload_cycle(
        &mut self,
        format: &Format,
        cycle: &Cycle,
        mut rows: usize,
        mut to: Address,
    ) -> Result<()> {
        let Cycle { pool, first } = cycle;
        let (layout, n, k) = (Layout::new(format), pool.dims[1], pool.dims[0]);
        let key = key(&pool.name, format);
        let bytes = |rows| layout.matrix_bytes(rows, k);
        if !self.pools.contains_key(&key) {
            let tiles = self.device.allocate(bytes(n))?;
            self.upload(format, (n, k), &[&pool.bytes()], tiles.address)?;
            self.pools.insert(key.clone(), tiles);
        }
        let (tiles, mut first) = (self.pools[&key].address, *first);
        while rows > 0 {
            let run = rows.min(n - first);
            (self.device).copy(to, tiles + bytes(first) as u64, bytes(run))?;
            (to, rows, first) = (to + bytes(run) as u64, rows - run, 0);
        }
        Ok(())
    }

    /// As [`Self::upload`], for `count` matrices that follow one another on the device.
    pub fn repack(
        &self,
        format: &Format,
        (n, k): (usize, usize),
        count: usize,
        from: Address,
        to: Address,
    ) -> Result<()> {
        let mut arguments = Arguments::default();
        (arguments.address("blocks", from).address("tiles", to))
            .integer("matrices", count)
            .integer("n", n)
            .integer("k", k);
        let kernel = &self.loaders[&key(&format.name, format)][0];
        let blocks = (count * repack_threads(n, k)).div_ceil(kernel.threads);
        self.device.launch(&[kernel.launch(blocks, &[&arguments])?])
    }

    /// Brings `count` repacked matrices into the range of the tensor cores. Gives what each one's weights
    /// have been multiplied by, which its scale must undo.
    pub fn balance(
        &mut self,
        format: &Format,
        (n, k): (usize, usize),
        count: usize,
        tiles: Address,
    ) -> Result<Vec<f32>> {
        let Some(kernel) = self.loaders[&key(&format.name, format)].get(1).cloned() else {
            return Ok(vec![1.0; count]);
        };
        let tops = self.staging(4 * count)?;
        self.device.fill(tops, 0, 4 * count)?;
        let groups = repack_threads(n, k);
        for (phase, threads) in [(0, groups), (1, groups), (2, 1)] {
            let mut arguments = Arguments::default();
            (arguments.address("tiles", tiles).address("tops", tops))
                .integer("phase", phase)
                .integer("matrices", count)
                .integer("n", n)
                .integer("k", k);
            let blocks = (count * threads).div_ceil(kernel.threads);
            (self.device).launch(&[kernel.launch(blocks, &[&arguments])?])?;
        }
        let shifts: Vec<i32> = from_device(self.device, tops, count)?;
        Ok(Vec::from_iter(shifts.into_iter().map(|it| 2f32.powi(it))))
    }

    fn staging(&mut self, bytes: usize) -> Result<Address> {
        let buffer = match self.staging.take().filter(|buffer| buffer.bytes >= bytes) {
            Some(buffer) => buffer,
            None => self.device.allocate(bytes)?,
        };
        Ok(self.staging.insert(buffer).address)
    }
}
