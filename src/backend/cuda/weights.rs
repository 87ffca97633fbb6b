//! A model's constants on the device, all in one allocation.

use std::collections::HashMap;
use std::f64::consts::TAU;

use crate::backend::fuse::{Operand, Step, Steps};
use crate::checkpoint::Tensor;
use crate::codegen::{Generator, Layout, TILE_ROWS};
use crate::device::{Address, Buffer, Device};
use crate::error::Result;
use crate::kernels::{DeltaNetWeights, DeviceNorm, ExpertEntry, Uploader, Weights};
use crate::model::{Matrix, Norm};
use crate::report::Report;

/// Tensors that are converted as they are read take at most this much host memory.
const PIECE_BYTES: usize = 64 << 20;

const ALIGNMENT: usize = 256;

/// What a step reads besides its inputs.
pub enum Constants {
    Embed {
        tiles: Address,
    },
    Product {
        weights: Vec<Weights>,
        norm: Option<DeviceNorm>,
        /// Null where there is none.
        routing_bias: Address,
    },
    Attention {
        turns: Address,
        norms: [DeviceNorm; 2],
    },
    DeltaNet(DeltaNetWeights),
    Handover([DeviceNorm; 3]),
}

/// Where everything goes. Placing touches no device, so a first pass from address 0 gives the size.
pub struct Placement<'a> {
    base: Address,
    /// Chooses between RoPE's frequencies, and changes no size.
    context: usize,
    pub bytes: usize,
    /// One for each step.
    pub constants: Vec<Constants>,
    stacks: Vec<(Address, &'a [Matrix])>,
    /// By the first tensor's name, so that a tied head shares the embedding's weights.
    placed: HashMap<&'a str, Address>,
    vectors: Vec<(Address, Vec<u8>)>,
}

impl<'a> Placement<'a> {
    pub fn new(steps: &'a Steps, base: Address, context: usize) -> Self {
        let mut placement = Self {
            base,
            context,
            bytes: 0,
            constants: Vec::new(),
            stacks: Vec::new(),
            placed: HashMap::new(),
            vectors: Vec::new(),
        };
        placement.constants = steps.all.iter().map(|step| placement.step(step)).collect();
        placement
    }

    fn step(&mut self, step: &'a Step) -> Constants {
        match step {
            Step::Embed { table, .. } => Constants::Embed {
                tiles: self.stack(std::slice::from_ref(table)),
            },
            Step::Product(fused) => Constants::Product {
                routing_bias: fused
                    .routing
                    .as_ref()
                    .and_then(|it| it.bias.as_ref())
                    .map_or(0, |bias| self.vector(bias)),
                norm: fused.norm.as_ref().map(|norm| self.norm(norm)),
                weights: fused
                    .operands
                    .iter()
                    .map(|operand| self.operand(operand))
                    .collect(),
            },
            Step::Handover { handover, join, .. } => {
                let joined = |index| join.as_ref().map(|it| &it.norms[index]);
                let norms = [handover.norm.as_ref(), joined(0), joined(1)];
                Constants::Handover(norms.map(|it| it.map(|it| self.norm(it)).unwrap_or_default()))
            }
            Step::DeltaNet { net, .. } => Constants::DeltaNet(DeltaNetWeights {
                convolution: self.vector(&net.convolution),
                decay_rates: self.vector(&net.decay_rates),
                alpha_bias: self.vector(&net.alpha_bias),
                norm: self.norm(&net.norm),
            }),
            Step::Attention { attention, .. } => {
                let turns: Vec<f64> = attention
                    .rope
                    .frequencies_for(self.context)
                    .iter()
                    .map(|it| it / TAU)
                    .collect();
                let norms = attention.head_norms.as_ref();
                Constants::Attention {
                    turns: self.vector(&turns),
                    norms: norms
                        .map(|norms| norms.each_ref().map(|it| self.norm(it)))
                        .unwrap_or_default(),
                }
            }
        }
    }

    fn reserve(&mut self, bytes: usize) -> Address {
        let address = self.base + self.bytes as u64;
        self.bytes += bytes.next_multiple_of(ALIGNMENT);
        address
    }

    fn vector<T: bytemuck::NoUninit>(&mut self, values: &[T]) -> Address {
        let address = self.reserve(size_of_val(values));
        self.vectors
            .push((address, bytemuck::cast_slice(values).to_vec()));
        address
    }

    fn norm(&mut self, norm: &Norm) -> DeviceNorm {
        DeviceNorm {
            gain: self.vector(&norm.weight),
            epsilon: norm.epsilon,
        }
    }

    fn stack(&mut self, matrices: &'a [Matrix]) -> Address {
        let name = matrices[0].tensor.name.as_str();
        if let Some(&address) = self.placed.get(name) {
            return address;
        }
        let address = self.reserve(matrices.len() * device_bytes(&matrices[0]));
        self.placed.insert(name, address);
        self.stacks.push((address, matrices));
        address
    }

    fn operand(&mut self, operand: &'a Operand) -> Weights {
        let tiles = self.stack(operand.matrices());
        match operand {
            Operand::Dense { matrix, bias } => Weights::Dense {
                tiles,
                scale: matrix.scale,
                bias: bias.as_ref().map_or(0, |bias| self.vector(bias)),
            },
            Operand::Experts(experts) => {
                let places = (tiles..).step_by(device_bytes(&experts.0[0]));
                let entries = places
                    .zip(experts.0.iter())
                    .map(|(at, it)| ExpertEntry::new(at, it.scale));
                Weights::Experts {
                    table: self.vector(&entries.collect::<Vec<_>>()),
                }
            }
        }
    }
}

fn device_bytes(matrix: &Matrix) -> usize {
    Layout::new(&matrix.tensor.format).matrix_bytes(matrix.n(), matrix.k())
}

/// Uploads the `bytes` of constants that `steps` need. Gives their memory, and each step's share.
pub fn upload(
    device: &dyn Device,
    generator: &Generator,
    steps: &Steps,
    bytes: usize,
    context: usize,
    report: &dyn Report,
) -> Result<(Buffer, Vec<Constants>)> {
    let buffer = device.allocate(bytes)?;
    let placement = Placement::new(steps, buffer.address, context);
    for (address, vector) in placement
        .vectors
        .iter()
        .filter(|(_, vector)| !vector.is_empty())
    {
        device.write(*address, vector)?;
    }
    let formats: Vec<_> = placement
        .stacks
        .iter()
        .map(|(_, it)| it[0].tensor.format.clone())
        .collect();
    let mut uploader = Uploader::new(device, generator, &formats, report)?;
    for &(address, matrices) in &placement.stacks {
        report.progress("loading weights", address - buffer.address, bytes as u64);
        upload_stack(&mut uploader, matrices, address)?;
    }
    device.wait()?;
    report.progress("loading weights", bytes as u64, bytes as u64);
    Ok((buffer, placement.constants))
}

/// Takes a few small matrices at a time, or a large one in slices.
fn upload_stack(uploader: &mut Uploader, matrices: &[Matrix], mut to: Address) -> Result<()> {
    let first = &matrices[0];
    let (format, n, k) = (&first.tensor.format, first.n(), first.k());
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
