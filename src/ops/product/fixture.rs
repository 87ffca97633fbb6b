//! A random product on the device, to check kernels against and to time them on.

use std::cell::RefCell;
use std::collections::HashMap;

use super::choices::ROUTING_SCALE;
use super::context::variant_of;
use super::reference::{Case, EPSILON, PERIOD};
use super::{Epilogue, Operand, Reach, RoutingInput, pass_operand};
use crate::codegen::{Candidate, Layout, common};
use crate::device::{Address, Buffer, Device, Launch};
use crate::error::Result;
use crate::ir::Bounded;
use crate::kernels::{Arguments, Compiled, ExpertEntry, Uploader, from_device, to_device};
use crate::spec::Precision;
use crate::tune::{Fixture, Testbed, Verdict};

pub struct ProductFixture<'a> {
    device: &'a dyn Device,
    case: Case,
    /// All but the weights.
    call: Arguments,
    /// Each copy of the weights. Only the first has a known result.
    copies: Vec<Arguments>,
    /// The outputs, and then the scratch memory.
    written: Vec<Buffer>,
    /// What each matrix has been multiplied by on the device.
    factors: Vec<f32>,
    expected: RefCell<HashMap<Precision, Vec<Vec<Bounded>>>>,
    _read: Vec<Buffer>,
}

impl<'a> ProductFixture<'a> {
    /// Holds enough copies of the weights that a call on each reads `cold_bytes` in all, and
    /// scratch memory for any of `kernels`.
    pub fn new(
        testbed: Testbed<'a>,
        mut case: Case,
        kernels: &[&Compiled],
        cold_bytes: usize,
    ) -> Result<Self> {
        /// Beyond this a graph takes long to build, and a model of such small matrices fits L2 too.
        const MOST_COPIES: usize = 1024;
        // WGSL may flush them. CUDA does not, but its tensor cores round the weights that they give.
        if testbed.generator.arch().is_wgsl() {
            case.add_subnormals();
        }
        let (device, product) = (testbed.device, &case.product);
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
        let mut uploader = Uploader::new(
            device,
            testbed.generator,
            &product.formats(),
            testbed.report,
        )?;
        let (mut call, mut weights) = (Arguments::default(), vec![Arguments::default(); copies]);
        let mut factors = Vec::new();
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
            let factor =
                uploader.balance(&shape.format, (PERIOD, product.k), 1, period.address)?[0];
            factors.push(factor);
            let pool = keep(repeated(device, &period, copies * slabs * bytes))?;
            let slab = |copy: usize, slab: usize| pool + ((copy * slabs + slab) * bytes) as u64;
            if index < product.tables() {
                let entries = (0..copies)
                    .flat_map(|copy| data.scales.iter().zip(0..).map(move |it| (copy, it)));
                let entries = entries.map(|(copy, (&scale, id))| {
                    ExpertEntry::new(slab(copy, case.slab_of(id)), scale / factor)
                });
                let tables = keep(to_device(device, &entries.collect::<Vec<_>>()))?;
                for (copy, weights) in weights.iter_mut().enumerate() {
                    let table =
                        tables + (copy * data.scales.len() * size_of::<ExpertEntry>()) as u64;
                    pass_operand(weights, index, Operand::Experts { table, tiles: pool });
                }
            } else {
                for (copy, weights) in weights.iter_mut().enumerate() {
                    let (tiles, scale) = (slab(copy, 0), data.scales[0] / factor);
                    pass_operand(weights, index, Operand::Dense { tiles, scale });
                }
            }
            if let Some(bias) = &data.bias {
                call.address(format!("bias{index}"), keep(to_device(device, bias))?);
            }
        }

        let for_each_token = |bytes: &[u8]| {
            let period = to_device(device, bytes)?;
            repeated(
                device,
                &period,
                bytes.len() / case.tokens * case.timed_tokens,
            )
        };
        let floats = |values: &[f32]| for_each_token(bytemuck::cast_slice(values));
        call.address("x", keep(floats(&case.input))?);
        call.address("gain", keep(to_device(device, &case.gain))?)
            .float("epsilon", EPSILON);
        let choices = &case.choices;
        match product.experts.map(|experts| experts.routing) {
            Some(RoutingInput::Given) => {
                (call.address(
                    "ids",
                    keep(for_each_token(bytemuck::cast_slice(&choices.ids)))?,
                ))
                .address("shares", keep(floats(&choices.shares))?)
                .address("fault", keep(to_device(device, &[0u32]))?);
            }
            Some(RoutingInput::Logits(_)) => {
                (call.address("logits", keep(floats(&choices.logits))?))
                    .address("routing_bias", keep(to_device(device, &choices.bias))?)
                    .float("routing_scale", ROUTING_SCALE);
            }
            None => {}
        }
        for (index, (reach, values)) in product
            .epilogue
            .operands
            .iter()
            .zip(&case.operands)
            .enumerate()
        {
            let buffer = if *reach == Reach::Row {
                to_device(device, values)
            } else {
                floats(values)
            };
            call.address(Epilogue::name(index), keep(buffer)?);
        }

        let mut written = Vec::new();
        for (index, n) in product.outputs().into_iter().enumerate() {
            written.push(device.allocate(4 * case.timed_tokens * product.slots() * n)?);
            call.address(format!("out{index}"), written[index].address);
        }
        let scratch = kernels.iter().map(|it| it.scratch.of(case.timed_tokens));
        let scratch = device.allocate(scratch.fold(16, usize::max))?;
        call.address(common::SCRATCH, scratch.address);
        written.push(scratch);
        Ok(Self {
            device,
            case,
            call,
            copies: weights,
            written,
            factors,
            expected: RefCell::default(),
            _read: buffers,
        })
    }
}

impl Fixture for ProductFixture<'_> {
    fn check(&self, kernel: &Compiled, candidate: &Candidate) -> Result<Verdict> {
        for buffer in &self.written {
            self.device.fill(buffer.address, 0xFF, buffer.bytes)?;
        }
        (self.device)
            .launch(&kernel.launches(self.case.tokens, &[&self.call, &self.copies[0]])?)?;
        let (mut known, precision) = (
            self.expected.borrow_mut(),
            variant_of(candidate).precision(),
        );
        let expected = (known.entry(precision))
            .or_insert_with(|| self.case.expected(precision, &self.factors));
        let mut bits = Vec::new();
        for (index, (expected, output)) in expected.iter().zip(&self.written).enumerate() {
            let values: Vec<f32> = from_device(self.device, output.address, expected.len())?;
            if let Some(wrong) = Bounded::first_miss(&values, expected) {
                return Ok(Err(format!("in output {index}, {wrong}")));
            }
            bits.extend(values.iter().map(|value| value.to_bits()));
        }
        Ok(Ok(bits))
    }

    /// It goes round the copies, with enough calls that launching their graph is a small part of its time.
    fn chain(&self, kernel: &Compiled) -> Result<(Vec<Launch>, usize)> {
        let product = &self.case.product;
        let calls = ((1 << 30) / (product.bytes_per_token() * product.m)).clamp(2, 64);
        let calls = calls.next_multiple_of(self.copies.len());
        // The first call leaves what the product before it in a model would.
        let joined = match product.in_model || product.pairing.is_some() {
            true => kernel.joined(),
            false => kernel.clone(),
        };
        let kernels = [kernel].into_iter().chain(std::iter::repeat(&joined));
        let launches =
            (kernels.zip(self.copies.iter().cycle()).take(calls)).map(|(kernel, weights)| {
                kernel.launches(self.case.timed_tokens, &[&self.call, weights])
            });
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
