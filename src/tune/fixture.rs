//! A random case on the device, to check kernels against and to time them on.

use std::cell::RefCell;
use std::collections::HashMap;

use super::choices::ROUTING_SCALE;
use super::reference::{Bounded, Case, EPSILON, LIMITS, PERIOD, RESIDUAL_SCALE};
use crate::codegen::{Generator, Layout, RoutingInput};
use crate::device::{Address, Buffer, Device, Launch};
use crate::error::Result;
use crate::kernels::{
    DeviceNorm, ExpertEntry, ProductKernel, ProductOperands, Residual, Routes, Uploader, Weights,
    from_device, to_device,
};
use crate::report::Report;
use crate::spec::Precision;

pub struct Fixture<'a> {
    device: &'a dyn Device,
    case: Case,
    /// The same call on each copy of the weights. Only the first has a known result.
    calls: Vec<ProductOperands>,
    expected: RefCell<HashMap<Precision, Vec<Vec<Bounded>>>>,
    buffers: Vec<Buffer>,
}

impl<'a> Fixture<'a> {
    /// Holds enough copies of the weights that a call on each reads `cold_bytes` in all, and
    /// scratch memory for any of `kernels`.
    pub fn new(
        device: &'a dyn Device,
        generator: &Generator,
        case: Case,
        kernels: &[&ProductKernel],
        cold_bytes: usize,
        report: &dyn Report,
    ) -> Result<Self> {
        /// Beyond this a graph takes long to build, and a model of such small matrices fits L2 too.
        const MOST_COPIES: usize = 1024;
        let product = &case.product;
        let slabs = |index| {
            if index < product.tables() {
                case.chosen.len()
            } else {
                1
            }
        };
        let slab_bytes = |index: usize| {
            let matrix = &product.matrices[index];
            Layout::new(&matrix.format).matrix_bytes(matrix.n, product.k)
        };
        let copy_bytes = (0..product.matrices.len()).map(|index| slabs(index) * slab_bytes(index));
        let copies = match copy_bytes.sum::<usize>() {
            // Copies that all stay in L2 would only make graphs long.
            bytes if bytes * MOST_COPIES < device.info().l2_bytes => 1,
            bytes => cold_bytes.div_ceil(bytes).clamp(1, MOST_COPIES),
        };

        let mut buffers = Vec::new();
        let mut keep = |buffer: Result<Buffer>| -> Result<Address> {
            let buffer = buffer?;
            let address = buffer.address;
            buffers.push(buffer);
            Ok(address)
        };
        let mut uploader = Uploader::new(device, generator, &product.formats(), report)?;
        let mut weights = vec![Vec::new(); copies];
        for (index, (shape, data)) in product.matrices.iter().zip(&case.matrices).enumerate() {
            let (slabs, bytes) = (slabs(index), slab_bytes(index));
            let period =
                device.allocate(Layout::new(&shape.format).matrix_bytes(PERIOD, product.k))?;
            uploader.upload(
                &shape.format,
                (PERIOD, product.k),
                &[&data.blocks],
                period.address,
            )?;
            let pool = keep(repeated(device, &period, copies * slabs * bytes))?;
            let slab = |copy: usize, slab: usize| pool + ((copy * slabs + slab) * bytes) as u64;
            if index < product.tables() {
                let entries = (0..copies)
                    .flat_map(|copy| data.scales.iter().zip(0..).map(move |it| (copy, it)));
                let entries = entries.map(|(copy, (&scale, id))| {
                    ExpertEntry::new(slab(copy, case.slab_of(id)), scale)
                });
                let tables = keep(to_device(device, &entries.collect::<Vec<_>>()))?;
                for (copy, weights) in weights.iter_mut().enumerate() {
                    let table =
                        tables + (copy * data.scales.len() * size_of::<ExpertEntry>()) as u64;
                    weights.push(Weights::Experts { table, tiles: pool });
                }
            } else {
                let bias = data
                    .bias
                    .as_ref()
                    .map_or(Ok(0), |bias| keep(to_device(device, bias)))?;
                for (copy, weights) in weights.iter_mut().enumerate() {
                    weights.push(Weights::Dense {
                        tiles: slab(copy, 0),
                        scale: data.scales[0],
                        bias,
                    });
                }
            }
        }

        let scratch = kernels
            .iter()
            .map(|kernel| kernel.scratch_bytes(case.timed_tokens))
            .max();
        let for_each_token = |bytes: &[u8]| {
            let period = to_device(device, bytes)?;
            repeated(
                device,
                &period,
                bytes.len() / case.tokens * case.timed_tokens,
            )
        };
        let call = ProductOperands {
            tokens: case.timed_tokens,
            input: keep(for_each_token(bytemuck::cast_slice(&case.input)))?,
            weights: Vec::new(),
            routes: match product.experts.map(|experts| experts.routing) {
                Some(RoutingInput::Given) => Some(Routes::Given {
                    ids: keep(for_each_token(bytemuck::cast_slice(&case.choices.ids)))?,
                    shares: keep(for_each_token(bytemuck::cast_slice(&case.choices.shares)))?,
                    fault: keep(to_device(device, &[0u32]))?,
                }),
                Some(RoutingInput::Logits(_)) => Some(Routes::Logits {
                    logits: keep(for_each_token(bytemuck::cast_slice(&case.choices.logits)))?,
                    bias: keep(to_device(device, &case.choices.bias))?,
                    scale: ROUTING_SCALE,
                }),
                None => None,
            },
            norm: match product.norm {
                true => Some(DeviceNorm {
                    gain: keep(to_device(device, &case.gain))?,
                    epsilon: EPSILON,
                }),
                false => None,
            },
            residual: match product.residual {
                true => Some(Residual {
                    base: keep(for_each_token(bytemuck::cast_slice(&case.residual)))?,
                    scale: RESIDUAL_SCALE,
                    gate: keep(for_each_token(bytemuck::cast_slice(&case.gates)))?,
                }),
                false => None,
            },
            limits: LIMITS,
            outputs: (product.outputs().iter())
                .map(|n| keep(device.allocate(4 * case.timed_tokens * product.slots() * n)))
                .collect::<Result<_>>()?,
            scratch: keep(device.allocate(scratch.unwrap_or(0).max(16)))?,
        };
        Ok(Self {
            device,
            calls: weights
                .into_iter()
                .map(|weights| ProductOperands {
                    weights,
                    ..call.clone()
                })
                .collect(),
            case,
            expected: RefCell::default(),
            buffers,
        })
    }

    /// Runs `kernel` on poisoned outputs. Gives the outputs' bits, or else the first wrong element.
    pub fn check(
        &self,
        kernel: &ProductKernel,
        precision: Precision,
    ) -> Result<Result<Vec<u32>, String>> {
        let call = &ProductOperands {
            tokens: self.case.tokens,
            ..self.calls[0].clone()
        };
        for buffer in &self.buffers {
            if call.outputs.contains(&buffer.address) || buffer.address == call.scratch {
                self.device.fill(buffer.address, 0xFF, buffer.bytes)?;
            }
        }
        self.device.launch(&kernel.launches(call)?)?;
        let mut known = self.expected.borrow_mut();
        let expected = (known.entry(precision)).or_insert_with(|| self.case.expected(precision));
        let mut bits = Vec::new();
        for (output, expected) in expected.iter().enumerate() {
            let values: Vec<f32> = from_device(self.device, call.outputs[output], expected.len())?;
            for (index, (&got, want)) in values.iter().zip(expected).enumerate() {
                // Written so that NaN fails.
                let close = (f64::from(got) - want.value).abs()
                    <= want.error + f64::from(f32::MIN_POSITIVE);
                if !close {
                    let Bounded { value, error } = want;
                    return Ok(Err(format!(
                        "element {index} of output {output} is {got:e}, not {value:.7e} ± {error:.1e}"
                    )));
                }
            }
            bits.extend(values.iter().map(|value| value.to_bits()));
        }
        Ok(Ok(bits))
    }

    /// At least `calls` calls in a row, going round the copies. Gives their launches and their number.
    pub fn chain(&self, kernel: &ProductKernel, calls: usize) -> Result<(Vec<Launch>, usize)> {
        let calls = calls.next_multiple_of(self.calls.len());
        let launches = self
            .calls
            .iter()
            .cycle()
            .take(calls)
            .map(|call| kernel.launches(call));
        Ok((launches.collect::<Result<Vec<_>>>()?.concat(), calls))
    }
}

/// `bytes` of `period`, over and over.
fn repeated(device: &dyn Device, period: &Buffer, bytes: usize) -> Result<Buffer> {
    let pool = device.allocate(bytes)?;
    let mut filled = period.bytes.min(bytes);
    device.copy(pool.address, period.address, filled)?;
    while filled < bytes {
        let more = filled.min(bytes - filled);
        device.copy(pool.address + filled as u64, pool.address, more)?;
        filled += more;
    }
    Ok(pool)
}
