//! A model's constants on the device, all in one allocation, and its other experts in the split's host memory.

use std::collections::HashMap;

use super::hosted::{HostMemory, Table};
use super::split::{Split, device_bytes};
use crate::checkpoint::Tensor;
use crate::codegen::{Layout, TILE_ROWS};
use crate::compile::Schedule;
use crate::device::{Address, Buffer};
use crate::error::Result;
use crate::ir::Matrix;
use crate::kernels::{Arguments, Uploader};
use crate::ops::{Constant, Node};
use crate::tune::Testbed;

/// Tensors that are converted as they are read take at most this much host memory.
const PIECE_BYTES: usize = 64 << 20;

/// Experts on their way to host memory are repacked in this much of the card's.
const SPARE_BYTES: usize = 16 << 20;

const ALIGNMENT: usize = 256;

/// Where everything goes. Placing touches no device, so a first pass from address 0 gives the size.
pub struct Placement<'a> {
    base: Address,
    pub bytes: usize,
    /// The bytes of each stack and vector, in order.
    parts: Vec<usize>,
    /// One for each node.
    pub constants: Vec<Arguments>,
    stacks: Vec<(Address, Vec<Matrix>)>,
    /// By the first tensor's name and their number, so that a tied head shares the embedding's weights.
    placed: HashMap<(String, usize), Address>,
    vectors: Vec<(Address, Vec<u8>)>,
    host: HostPart<'a>,
    factors: Factors,
}

/// By its tensor's name, what each matrix has been multiplied by on the device.
type Factors = HashMap<String, f32>;

/// The last experts of each layer of a split.
struct HostPart<'a> {
    split: &'a Split,
    /// The matrices of each stack, and the place of each.
    stacks: Vec<(Vec<Matrix>, Vec<Address>)>,
    /// For each layer.
    tables: Vec<Vec<Table>>,
}

/// What [`upload`] leaves on the device.
pub struct Uploaded {
    pub memory: Buffer,
    /// One for each node.
    pub constants: Vec<Arguments>,
    /// `None` if every expert is on the card.
    pub host: Option<HostMemory>,
}

impl<'a> Placement<'a> {
    pub fn new(schedule: &Schedule, split: &'a Split, base: Address) -> Self {
        Self::balanced(schedule, split, base, Factors::new())
    }

    fn balanced(schedule: &Schedule, split: &'a Split, base: Address, factors: Factors) -> Self {
        let mut placement = Self {
            base,
            bytes: 0,
            parts: Vec::new(),
            constants: Vec::new(),
            stacks: Vec::new(),
            placed: HashMap::new(),
            vectors: Vec::new(),
            host: HostPart {
                split,
                stacks: Vec::new(),
                tables: split.layers.iter().map(|_| Vec::new()).collect(),
            },
            factors,
        };
        placement.constants = schedule
            .nodes
            .iter()
            .map(|node| placement.node(node))
            .collect();
        placement
    }

    fn node(&mut self, node: &Node) -> Arguments {
        let mut arguments = Arguments::default();
        for (name, constant) in node.op.constants().0 {
            match constant {
                Constant::Float(value) => arguments.float(name, value),
                Constant::Vector(values) => arguments.address(name, self.vector(&values)),
                Constant::Doubles(values) => arguments.address(name, self.vector(&values)),
                Constant::Table(matrix) | Constant::Matrix(matrix) => (arguments
                    .float(Constant::scale_name(&name), self.scale(&matrix)))
                .address(name, self.stack(&[matrix])),
                Constant::Stack(matrices) => {
                    let scales = Vec::from_iter(matrices.iter().map(|it| self.scale(it)));
                    (arguments.address(Constant::scale_name(&name), self.vector(&scales)))
                        .address(name, self.stack(&matrices))
                }
                Constant::Experts {
                    matrices, table, ..
                } => {
                    let layer = node
                        .input("logits")
                        .and_then(|it| self.host.split.layer_of(it));
                    let [entries, tiles] = self.experts(&matrices, layer);
                    arguments.address(table, entries).address(name, tiles)
                }
            };
        }
        arguments
    }

    fn scale(&self, matrix: &Matrix) -> f32 {
        matrix.scale / self.factors.get(&matrix.tensor.name).unwrap_or(&1.0)
    }

    fn reserve(&mut self, bytes: usize) -> Address {
        let address = self.base + self.bytes as u64;
        self.bytes += bytes.next_multiple_of(ALIGNMENT);
        self.parts.push(bytes.next_multiple_of(ALIGNMENT));
        address
    }

    fn vector<T: bytemuck::NoUninit>(&mut self, values: &[T]) -> Address {
        let address = self.reserve(size_of_val(values));
        self.vectors
            .push((address, bytemuck::cast_slice(values).to_vec()));
        address
    }

    fn stack(&mut self, matrices: &[Matrix]) -> Address {
        let key = (matrices[0].tensor.name.clone(), matrices.len());
        if let Some(&address) = self.placed.get(&key) {
            return address;
        }
        let address = self.reserve(matrices.len() * device_bytes(&matrices[0]));
        self.placed.insert(key, address);
        self.stacks.push((address, matrices.to_vec()));
        address
    }

    /// Gives their table, and the stack of those on the card. `layer` is of the split.
    fn experts(&mut self, matrices: &[Matrix], layer: Option<usize>) -> [Address; 2] {
        let on_card = layer.map_or(matrices.len(), |it| self.host.split.layers[it].on_card);
        let (near, far) = matrices.split_at(on_card);
        let tiles = if near.is_empty() { 0 } else { self.stack(near) };
        let matrix_bytes = device_bytes(&matrices[0]);
        // An expert's matrices lie one after another in host memory.
        let far_places = layer.map_or(Vec::new(), |layer| {
            let before: usize = self.host.tables[layer]
                .iter()
                .map(|it| it.matrix_bytes)
                .sum();
            let starts = self.host.split.layers[layer].host_places();
            starts.map(|start| start + before as u64).collect()
        });
        let near_places = (tiles..).step_by(matrix_bytes).take(near.len());
        let places = near_places.chain(far_places.iter().copied());
        let mut table = Table {
            address: 0,
            matrix_bytes,
            entries: places
                .zip(matrices.iter().map(|it| self.scale(it)))
                .collect(),
        };
        let address = self.vector(&table.bytes());
        table.address = address;
        if let Some(layer) = layer {
            self.host.tables[layer].push(table);
            self.host.stacks.push((far.to_vec(), far_places));
        }
        [address, tiles]
    }
}

/// Uploads the constants of every node.
pub fn upload(testbed: Testbed, schedule: &Schedule, split: &Split) -> Result<Uploaded> {
    let Testbed {
        device,
        generator,
        report,
        ..
    } = testbed;
    let host_bytes = split.host_bytes();
    let buffer = device.allocate_parts(&Placement::new(schedule, split, 0).parts)?;
    let placement = Placement::new(schedule, split, buffer.address);
    let far = placement.host.stacks.iter().map(|it| &it.0);
    let stacks = placement.stacks.iter().map(|it| &it.1).chain(far);
    let firsts = stacks.filter_map(|matrices| matrices.first());
    let formats: Vec<_> = firsts.map(|it| it.tensor.format.clone()).collect();
    let mut uploader = Uploader::new(device, generator, &formats, report)?;
    let total = (buffer.bytes + host_bytes) as u64;
    let progress = |done| report.progress("loading weights", done, total);
    let mut factors = Factors::new();
    let mut upload = |matrices: &[Matrix], to: Address| -> Result<()> {
        upload_stack(&mut uploader, matrices, to)?;
        let first = &matrices[0];
        let shape = (first.n(), first.k());
        let own = uploader.balance(&first.tensor.format, shape, matrices.len(), to)?;
        factors.extend(matrices.iter().map(|it| it.tensor.name.clone()).zip(own));
        Ok(())
    };
    for (address, matrices) in &placement.stacks {
        progress(address - buffer.address);
        upload(matrices, *address)?;
    }
    let mut host_spare = None;
    if host_bytes > 0 {
        let HostPart { stacks, tables, .. } = placement.host;
        let sizes = tables.iter().flatten().map(|table| table.matrix_bytes);
        let spare = device.allocate(sizes.fold(SPARE_BYTES.min(host_bytes), usize::max))?;
        let mut done = buffer.bytes;
        for (matrices, places) in stacks.into_iter().filter(|(it, _)| !it.is_empty()) {
            progress(done as u64);
            // The repacking kernel's scattered stores would crawl over the bus.
            let bytes = device_bytes(&matrices[0]);
            let at_once = spare.bytes / bytes;
            for (batch, places) in matrices.chunks(at_once).zip(places.chunks(at_once)) {
                upload(batch, spare.address)?;
                for (&to, from) in places.iter().zip((spare.address..).step_by(bytes)) {
                    device.copy(to, from, bytes)?;
                }
            }
            done += matrices.len() * bytes;
        }
        host_spare = Some(spare);
    }
    // Only now are the scales known, and the tables that hold them.
    let placement = Placement::balanced(schedule, split, buffer.address, factors);
    for (address, vector) in placement.vectors.iter().filter(|it| !it.1.is_empty()) {
        device.write(*address, vector)?;
    }
    let tables = placement.host.tables;
    let host = host_spare.map(|spare| HostMemory { spare, tables });
    device.wait()?;
    progress(total);
    Ok(Uploaded {
        memory: buffer,
        constants: placement.constants,
        host,
    })
}

/// Takes a few small matrices at a time, or a large one in slices.
fn upload_stack(uploader: &mut Uploader, matrices: &[Matrix], mut to: Address) -> Result<()> {
    let first = &matrices[0];
    let (format, n, k) = (&first.tensor.format, first.n(), first.k());
    let of_tiles = |matrix: &Matrix| {
        (matrix.tensor.cycle()).filter(|it| [it.first, n].map(|it| it % TILE_ROWS) == [0; 2])
    };
    if let Some(cycles) = matrices.iter().map(of_tiles).collect::<Option<Vec<_>>>() {
        let mut places = cycles.iter().zip((to..).step_by(device_bytes(first)));
        return places.try_for_each(|(cycle, to)| uploader.upload_cycle(format, cycle, n, to));
    }
    let rows_at_once = (PIECE_BYTES / first.tensor.row_bytes() / TILE_ROWS).max(1) * TILE_ROWS;
    for batch in matrices.chunks((rows_at_once / n).max(1)) {
        for start in (0..n).step_by(rows_at_once) {
            let rows = start..n.min(start + rows_at_once);
            let slice = |matrix: &Matrix| matrix.tensor.slice_rows(rows.clone());
            let slices: Vec<_> = batch.iter().map(slice).collect();
            let bytes: Vec<_> = slices.iter().map(Tensor::bytes).collect();
            let blocks: Vec<&[u8]> = bytes.iter().map(AsRef::as_ref).collect();
            uploader.upload(format, (rows.len(), k), &blocks, to)?;
            to += (batch.len() * Layout::new(format).matrix_bytes(rows.len(), k)) as u64;
        }
    }
    Ok(())
}
