//! Compiled kernels with typed operands, on any [`Device`]. Nothing here allocates or waits for a
//! call: a call is a list of [`Launch`]es, to queue or to record in a graph.

mod attention;
mod bandwidth;
mod delta_net;
mod handover;
mod product;
mod rows;
mod stage;
mod upload;

use crate::codegen::{Extent, Pass, Source};
use crate::device::{Address, Buffer, Device, Function, Launch};
use crate::error::{Error, Result};
use crate::report::Report;

pub use attention::{AttentionKernel, AttentionOperands};
pub use bandwidth::{measure_bandwidth, measure_pinned_bandwidth};
pub use delta_net::{DeltaNetKernel, DeltaNetOperands, DeltaNetWeights};
pub use handover::{HandoverKernel, HandoverOperands};
pub use product::{ExpertEntry, ProductKernel, ProductOperands, Residual, Routes, Weights};
pub use rows::{DeviceRow, EmbedKernel, SampleKernel};
pub use stage::StageKernel;
pub use upload::Uploader;

/// RMSNorm's weights on the device, and its epsilon.
#[derive(Clone, Copy, Default)]
pub struct DeviceNorm {
    pub gain: Address,
    pub epsilon: f32,
}

/// A function that is called by its parameters' names, so that only its template knows their order.
#[derive(Clone)]
struct Kernel {
    name: String,
    function: Function,
    parameters: Vec<String>,
    threads: usize,
}

impl Kernel {
    fn new(source: &Source, function: Function) -> Self {
        Self {
            name: source.name.clone(),
            function,
            parameters: source.parameters(),
            threads: source.threads as usize,
        }
    }

    fn compile_all(
        device: &dyn Device,
        sources: &[&Source],
        report: &dyn Report,
    ) -> Vec<Result<Self>> {
        let functions = device.compile(sources, report);
        (sources.iter().zip(functions))
            .map(|(source, function)| Ok(Self::new(source, function?)))
            .collect()
    }

    fn compile(device: &dyn Device, source: &Source, report: &dyn Report) -> Result<Self> {
        Self::compile_all(device, &[source], report).remove(0)
    }

    /// `arguments` may hold more than the kernel takes.
    fn launch(&self, blocks: usize, arguments: &[(impl AsRef<str>, u64)]) -> Result<Launch> {
        let find = |parameter: &String| {
            let found = arguments
                .iter()
                .find(|(name, _)| name.as_ref() == parameter);
            found.map(|&(_, value)| value).ok_or_else(|| {
                Error::Compile(format!(
                    "the template of {} takes `{parameter}`, which kgen does not pass",
                    self.name
                ))
            })
        };
        let too_many = || {
            Error::Device(format!(
                "{} cannot run {blocks} blocks; use fewer rows",
                self.name
            ))
        };
        Ok(Launch {
            function: self.function.clone(),
            blocks: i32::try_from(blocks).map_err(|_| too_many())? as u32,
            arguments: self.parameters.iter().map(find).collect::<Result<_>>()?,
        })
    }
}

/// Kernels that run one after another on the same arguments, each with its blocks.
#[derive(Clone)]
struct Passes(Vec<(Kernel, Extent)>);

impl Passes {
    /// Compiles all side by side. One's failure does not fail the others.
    fn compile_all(device: &dyn Device, all: &[&[Pass]], report: &dyn Report) -> Vec<Result<Self>> {
        let sources = Vec::from_iter(all.iter().copied().flatten().map(|pass| &pass.source));
        let mut compiled = Kernel::compile_all(device, &sources, report).into_iter();
        let assemble = |passes: &&[Pass]| {
            let own = Vec::from_iter(passes.iter().zip(&mut compiled));
            let own = own
                .into_iter()
                .map(|(pass, kernel)| Ok((kernel?, pass.blocks)));
            own.collect::<Result<_>>().map(Self)
        };
        all.iter().map(assemble).collect()
    }

    fn compile(device: &dyn Device, passes: &[Pass], report: &dyn Report) -> Result<Self> {
        Self::compile_all(device, &[passes], report).remove(0)
    }

    fn launches(&self, rows: usize, arguments: &[(impl AsRef<str>, u64)]) -> Result<Vec<Launch>> {
        (self.0.iter())
            .map(|(kernel, blocks)| kernel.launch(blocks.of(rows), arguments))
            .collect()
    }
}

/// A float as an argument, which kernels read with `as_float`.
fn float(value: f32) -> u64 {
    value.to_bits().into()
}

pub fn to_device<T: bytemuck::NoUninit>(device: &dyn Device, values: &[T]) -> Result<Buffer> {
    let bytes: &[u8] = bytemuck::cast_slice(values);
    let buffer = device.allocate(bytes.len())?;
    device.write(buffer.address, bytes)?;
    Ok(buffer)
}

pub fn from_device<T: bytemuck::Pod>(
    device: &dyn Device,
    from: Address,
    count: usize,
) -> Result<Vec<T>> {
    let mut values = vec![T::zeroed(); count];
    device.read(from, bytemuck::cast_slice_mut(&mut values))?;
    Ok(values)
}
