//! An [`Example`](super::Example)'s calls on a device.

use std::slice;

use super::{Addresses, Constant, Launcher, Op};
use crate::codegen::{Candidate, Layout};
use crate::device::{Address, Buffer, Device, Launch};
use crate::error::Result;
use crate::ir::{Bounded, DeviceRow, Matrix, Phase, Row, segments};
use crate::kernels::{Arguments, Compiled, Uploader, from_device, to_device};
use crate::tune::{Fixture, Testbed, Verdict};

/// Holds a fixture's buffers.
pub struct Memory<'a> {
    pub device: &'a dyn Device,
    pub buffers: Vec<Buffer>,
}

impl Memory<'_> {
    fn keep(&mut self, buffer: Buffer) -> Address {
        self.buffers.push(buffer);
        self.buffers[self.buffers.len() - 1].address
    }

    pub fn allocate(&mut self, bytes: usize) -> Result<Address> {
        Ok(self.keep(self.device.allocate(bytes.max(16))?))
    }

    fn upload<T: bytemuck::NoUninit>(&mut self, values: &[T]) -> Result<Address> {
        Ok(self.keep(to_device(self.device, values)?))
    }

    /// Gives their place and their scales.
    fn stack(&mut self, testbed: Testbed, matrices: &[Matrix]) -> Result<(Address, Vec<f32>)> {
        let (format, n, k) = (&matrices[0].tensor.format, matrices[0].n(), matrices[0].k());
        let tiles = self.allocate(matrices.len() * Layout::new(format).matrix_bytes(n, k))?;
        let bytes = Vec::from_iter(matrices.iter().map(|it| it.tensor.bytes()));
        let blocks = Vec::from_iter(bytes.iter().map(AsRef::as_ref));
        let formats = slice::from_ref(format);
        let mut uploader = Uploader::new(self.device, testbed.generator, formats, testbed.report)?;
        uploader.upload(format, (n, k), &blocks, tiles)?;
        let factors = uploader.balance(format, (n, k), matrices.len(), tiles)?;
        let scales = matrices.iter().zip(factors).map(|(it, by)| it.scale / by);
        Ok((tiles, scales.collect()))
    }

    pub fn constants(&mut self, testbed: Testbed, op: &dyn Op) -> Result<Arguments> {
        let mut arguments = Arguments::default();
        for (name, constant) in op.constants().0 {
            match constant {
                Constant::Float(value) => arguments.float(name, value),
                Constant::Vector(values) => arguments.address(name, self.upload(&values)?),
                Constant::Doubles(values) => arguments.address(name, self.upload(&values)?),
                Constant::Table(matrix) | Constant::Matrix(matrix) => {
                    let (tiles, scales) = self.stack(testbed, &[matrix])?;
                    (arguments.float(Constant::scale_name(&name), scales[0])).address(name, tiles)
                }
                Constant::Stack(matrices) => {
                    let (tiles, scales) = self.stack(testbed, &matrices)?;
                    (arguments.address(Constant::scale_name(&name), self.upload(&scales)?))
                        .address(name, tiles)
                }
                Constant::Experts { .. } => unreachable!("products have a fixture of their own"),
            };
        }
        Ok(arguments)
    }

    pub fn call(
        &mut self,
        launcher: &Launcher,
        phase: Phase,
        rows: &[Row],
        inputs: &[&[f32]],
        kernels: &[&Compiled],
    ) -> Result<Call> {
        let (count, (described, tables)) = (rows.len(), DeviceRow::describe(phase, rows));
        let workspaces = || kernels.iter().filter_map(|it| it.workspace);
        let workspace_bytes = workspaces().map(|it| it.bytes.of(count)).max().unwrap_or(0);
        let lengths = match phase {
            Phase::Prefill => Vec::from_iter(segments(rows).map(|it| it.len())),
            Phase::Decode => vec![count],
        };
        let scratch_bytes = kernels
            .iter()
            .map(|it| it.scratch.of_segments(&lengths))
            .max();
        let outputs = launcher
            .ports
            .outputs
            .iter()
            .map(|port| self.allocate(4 * count * port.width));
        Ok(Call {
            lengths,
            outputs: outputs.collect::<Result<_>>()?,
            inputs: inputs
                .iter()
                .map(|it| self.upload(it))
                .collect::<Result<_>>()?,
            rows: self.upload(&DeviceRow::to_bytes(&described, &tables))?,
            scratch: self.allocate(scratch_bytes.unwrap_or(0))?,
            workspace: self.allocate(workspace_bytes)?,
        })
    }
}

#[derive(Clone)]
pub struct Call {
    /// Of a chunk's segments, or of a whole step.
    lengths: Vec<usize>,
    rows: Address,
    inputs: Vec<Address>,
    outputs: Vec<Address>,
    scratch: Address,
    workspace: Address,
}

impl Call {
    /// Also makes the workspace ready for them.
    fn launches(
        &self,
        device: &dyn Device,
        launcher: &Launcher,
        kernel: &Compiled,
    ) -> Result<Vec<Launch>> {
        if let Some(workspace) = kernel.workspace {
            device.fill(
                self.workspace,
                workspace.fill,
                workspace.bytes.of(self.lengths.iter().sum()),
            )?;
        }
        let addresses = Addresses {
            rows: self.rows,
            inputs: &self.inputs,
            outputs: &self.outputs,
            scratch: self.scratch,
            workspace: self.workspace,
        };
        launcher.segment_launches(kernel, addresses, &self.lengths, usize::MAX)
    }
}

pub struct Checked {
    pub launcher: Launcher,
    pub state: Address,
    /// What the state holds before the first call.
    pub image: Vec<u8>,
    /// Each with the bounds of its outputs.
    pub calls: Vec<(Call, Vec<Vec<Bounded>>)>,
}

pub struct Calls<'a> {
    pub memory: Memory<'a>,
    pub checked: Checked,
    pub timed: Vec<(Launcher, Call)>,
}

impl Fixture for Calls<'_> {
    fn check(&self, kernel: &Compiled, _: &Candidate) -> Result<Verdict> {
        let (device, checked, mut bits) = (self.memory.device, &self.checked, Vec::new());
        if !checked.image.is_empty() {
            device.write(checked.state, &checked.image)?;
        }
        for (step, (call, expected)) in checked.calls.iter().enumerate() {
            for (&output, expected) in call.outputs.iter().zip(expected) {
                device.fill(output, 0xFF, 4 * expected.len())?;
            }
            device.launch(&call.launches(device, &checked.launcher, kernel)?)?;
            for (&output, expected) in call.outputs.iter().zip(expected) {
                let values: Vec<f32> = from_device(device, output, expected.len())?;
                if let Some(wrong) = Bounded::first_miss(&values, expected) {
                    return Ok(Err(format!("in step {step}, {wrong}")));
                }
                bits.extend(values.iter().map(|value| value.to_bits()));
            }
        }
        Ok(Ok(bits))
    }

    fn chain(&self, kernel: &Compiled) -> Result<(Vec<Launch>, usize)> {
        let launches = (self.timed.iter())
            .map(|(launcher, call)| call.launches(self.memory.device, launcher, kernel));
        Ok((
            launches.collect::<Result<Vec<_>>>()?.concat(),
            self.timed.len(),
        ))
    }
}
