//! Random weights of a model's real sizes and formats, for timing it without its files.
//!
//! Each matrix is a [`Cycle`] of a small pool of random rows, which a device copies by itself.
//! Embeddings outweigh what a layer adds, and vectors hardly vary. So a row stays particular to its
//! token through all layers, and routers spread the tokens over all their experts.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use fastrand::Rng;

use super::stored::{Dims, StoredTensors};
use crate::checkpoint::{Cycle, Tensor};
use crate::codegen::{GROUP_VALUES, TILE_ROWS};
use crate::ops::Outcome;
use crate::quantize::{Encoder, format_for};
use crate::spec::{Format, MatrixFacts, Mix, Specs};
use crate::tune::{random_blocks_near, random_values};

/// The tiles of a pool. They are prime, so that the experts of a stack start at different ones.
/// A pool has more rows than a router has experts, and a table's as many as a chunk has tokens.
const POOL_TILES: usize = 67;
const TABLE_TILES: usize = 257;
/// The size of a product's results, beside that of its inputs.
const GAIN: f32 = 0.5;
/// The size of an embedding's values.
const TABLE_SIZE: f32 = 8.0;
/// How far a vector's values lie from the typical one.
const SPREAD: f32 = 0.01;
/// A pool is drawn from so many blocks, or groups of floats, since encoding is slow.
const STOCK_UNITS: usize = 1024;
/// These bound the memory that wrong settings can ask for.
const LONGEST_ROW: usize = 1 << 18;
const LONGEST_VECTOR: usize = 1 << 26;
/// In the role of a matrix whose rows are looked up.
const TABLE: &str = "embd";

/// Which formats the matrices get.
pub enum Formats {
    /// Those that the header gives.
    Own,
    Of(Mix),
}

/// Where in the model a matrix is.
pub struct Place<'a> {
    pub role: &'a str,
    /// -1 outside the layers.
    pub layer: i64,
    pub layers: i64,
}

pub struct StandIns<'c> {
    /// A GGUF's, whose tensors are never read. Without it, the spec says which tensors there are.
    pub header: Option<StoredTensors<'c>>,
    formats: &'c Formats,
    specs: &'c Specs,
    f32: Arc<Format>,
    rng: Rng,
    /// By name, each with the side scale that brings it to its size.
    pools: HashMap<String, (Arc<Tensor>, f32)>,
    /// By the file's name for them and their format's, with their side scales.
    made: &'c mut Made,
}

#[derive(Default)]
pub struct Made(BTreeMap<String, BTreeMap<String, (Tensor, f32)>>);

impl Made {
    /// Their number, their size and their formats.
    pub fn describe(&self) -> String {
        let (mut by_format, mut bytes) = (BTreeMap::<&str, f64>::new(), 0.0);
        for (format, (tensor, _)) in self.0.values().flatten() {
            *by_format.entry(format).or_default() += tensor.dims.iter().product::<usize>() as f64;
            bytes += tensor.byte_count() as f64;
        }
        let weights: f64 = by_format.values().sum();
        let mut formats = Vec::from_iter(by_format);
        formats.sort_by_key(|it| Reverse(it.1 as u64));
        let share = |(name, count)| format!("{:.1}% {name}", 100.0 * count / weights);
        format!(
            "{:.2} billion random weights in {:.2} GB: {}",
            weights / 1e9,
            bytes / 1e9,
            Vec::from_iter(formats.into_iter().map(share)).join(", ")
        )
    }
}

impl<'c> StandIns<'c> {
    pub fn new(
        header: Option<StoredTensors<'c>>,
        formats: &'c Formats,
        specs: &'c Specs,
        made: &'c mut Made,
    ) -> crate::error::Result<Self> {
        Ok(Self {
            header,
            formats,
            specs,
            f32: specs.format("F32")?,
            rng: Rng::with_seed(0),
            pools: HashMap::new(),
            made,
        })
    }

    pub fn has_made(&self, name: &str) -> bool {
        self.made.0.contains_key(name)
    }

    pub fn vector(&mut self, name: &str, dims: &Dims, typical: f32) -> Outcome<Tensor> {
        let (dims, _) = self.shape(name, dims)?;
        let count = dims.iter().copied().fold(1, usize::saturating_mul);
        if count > LONGEST_VECTOR {
            return Err(too_large(name, &dims));
        }
        let values = random_values(count, typical - SPREAD..typical + SPREAD, &mut self.rng);
        let bytes = values.into_iter().flat_map(f32::to_le_bytes).collect();
        Ok(Tensor::from_bytes(name, self.f32.clone(), dims, bytes))
    }

    /// One matrix or a stack, and the side scale of each. A tied head shares the embedding, unless
    /// a mix gives it another format.
    pub fn matrices(
        &mut self,
        name: &str,
        dims: &Dims,
        transposed: bool,
        place: &Place,
    ) -> Outcome<(Tensor, f32)> {
        let mut stored = dims.to_vec();
        stored.swap(0, transposed.into());
        let (mut dims, own) = self.shape(name, &stored)?;
        dims.swap(0, transposed.into());
        let format = self.format(&dims, place)?.unwrap_or(own);
        if let Some(made) = self.made.0.get(name).and_then(|it| it.get(&format.name)) {
            return Ok(made.clone());
        }
        if dims[0] > LONGEST_ROW || format.row_bytes(dims[0]).is_none() {
            return Err(too_large(name, &dims));
        }
        let (pool, scale) = self.pool(&format, dims[0], place.role.contains(TABLE));
        let first = self.rng.usize(..pool.dims[1] / TILE_ROWS) * TILE_ROWS;
        let own_name = match self.made.0.contains_key(name) {
            true => format!("{name} as {}", format.name),
            false => name.to_owned(),
        };
        let tensor = Cycle { pool, first }.into_tensor(&own_name, &dims[1..]);
        let made = (tensor.ok_or_else(|| too_large(name, &dims))?, scale);
        let by_format = self.made.0.entry(name.into()).or_default();
        by_format.insert(format.name.clone(), made.clone());
        Ok(made)
    }

    /// With the format that the tensor has before any is chosen.
    fn shape(&mut self, name: &str, dims: &Dims) -> Outcome<(Vec<usize>, Arc<Format>)> {
        if let Some(header) = &mut self.header {
            let tensor = header.take(name, dims)?;
            return Ok((tensor.dims, tensor.format));
        }
        let dims = dims.iter().copied().collect::<Option<_>>().ok_or_else(|| {
            format!("the spec leaves a size of {name} to the file; give that tensor the key `any`")
        })?;
        Ok((dims, self.f32.clone()))
    }

    fn format(&self, dims: &[usize], place: &Place) -> Outcome<Option<Arc<Format>>> {
        let Formats::Of(mix) = self.formats else {
            return Ok(None);
        };
        let facts = MatrixFacts {
            role: place.role,
            layer: place.layer,
            layers: place.layers,
            n: dims[1] as i64,
            k: dims[0] as i64,
            weighted: false,
        };
        format_for(mix, &facts, self.specs).map_err(|error| error.to_string())
    }

    fn pool(&mut self, format: &Arc<Format>, k: usize, is_table: bool) -> (Arc<Tensor>, f32) {
        let (tiles, wanted) = match is_table {
            true => (TABLE_TILES, TABLE_SIZE),
            false => (POOL_TILES, GAIN / (k as f32).sqrt()),
        };
        let (rows, rng) = (tiles * TILE_ROWS, &mut self.rng);
        let name = format!("{rows} rows of {k} in {}", format.name);
        let entry = self.pools.entry(name.clone()).or_insert_with(|| {
            let stock = random_stock(format, wanted, rng);
            let scale = match wanted / root_mean_square(format, &stock) {
                0.5..2.0 => 1.0,
                lacking => lacking,
            };
            let unit = format.block_values.max(GROUP_VALUES);
            let units = Vec::from_iter(stock.chunks(stock.len() / STOCK_UNITS));
            let drawn = (0..(rows * k).div_ceil(unit)).map(|_| units[rng.usize(..STOCK_UNITS)]);
            let mut bytes = Vec::from_iter(drawn).concat();
            bytes.truncate(rows * k / format.block_values * format.block_bytes);
            let pool = Tensor::from_bytes(name, format.clone(), vec![k, rows], bytes);
            (Arc::new(pool), scale)
        });
        entry.clone()
    }
}

/// Blocks of weights around zero, whose root mean square is `wanted` if the format can reach that.
/// Mere random bits would give each block of a format with offsets a large mean.
fn random_stock(format: &Arc<Format>, wanted: f32, rng: &mut Rng) -> Vec<u8> {
    let count = STOCK_UNITS * format.block_values.max(GROUP_VALUES);
    let Ok(encoder) = Encoder::new(format) else {
        let at_one = root_mean_square(format, &random_blocks_near(format, count, 1.0, rng));
        return random_blocks_near(format, count, wanted / at_one, rng);
    };
    let reach = encoder.narrow_reach().unwrap_or(wanted * 3_f32.sqrt());
    let mut blocks = vec![0; count / format.block_values * format.block_bytes];
    let values = random_values(count, -reach..reach, rng);
    encoder.encode(&values, &vec![1.0; count], &mut blocks);
    blocks
}

fn root_mean_square(format: &Format, blocks: &[u8]) -> f32 {
    let mut values = vec![0.0; blocks.len() / format.block_bytes * format.block_values];
    format.decode(blocks, &mut values);
    (values.iter().map(|it| it * it).sum::<f32>() / values.len() as f32).sqrt()
}

fn too_large(name: &str, dims: &[usize]) -> String {
    format!("{name} cannot have random weights of the shape {dims:?}; check the model's sizes")
}
