//! Compiled kernels on any [`Device`], called by their arguments' names. Nothing here allocates or
//! waits for a call: a call is a list of [`Launch`]es, to queue or to record in a graph.

mod arguments;
mod bandwidth;
mod compiled;
mod upload;

use std::collections::HashMap;

use crate::codegen::{Access, Parameter, Signature, Source};
use crate::device::{Address, Buffer, Device, Function, Launch};
use crate::error::{Error, Result};
use crate::report::Report;

pub use arguments::{Argument, Arguments, ExpertEntry};
pub use bandwidth::{measure_bandwidth, measure_pinned_bandwidth};
pub use compiled::Compiled;
pub use upload::Uploader;

#[derive(Clone)]
pub struct Kernel {
    name: String,
    function: Function,
    signature: Signature,
    pub threads: usize,
}

impl Kernel {
    /// Compiles all side by side, and each text once. One's failure does not fail the others.
    fn compile_all(
        device: &dyn Device,
        sources: &[&Source],
        report: &dyn Report,
    ) -> Vec<Result<Self>> {
        let (mut distinct, mut indices) = (Vec::new(), HashMap::new());
        for &source in sources {
            indices.entry(source).or_insert_with(|| {
                distinct.push(source);
                distinct.len() - 1
            });
        }
        let functions = device.compile(&distinct, report);
        let kernel = |source: &&Source| match &functions[indices[source]] {
            Ok(function) => Ok(Self {
                name: source.name.clone(),
                function: function.clone(),
                signature: source.signature.clone(),
                threads: source.threads as usize,
            }),
            Err(Error::Compile(message)) => Err(Error::Compile(message.clone())),
            Err(other) => Err(Error::Device(other.to_string())),
        };
        sources.iter().map(kernel).collect()
    }

    pub fn compile(device: &dyn Device, source: &Source, report: &dyn Report) -> Result<Self> {
        Self::compile_all(device, &[source], report).remove(0)
    }

    /// The first of `arguments` to have a name gives it. They may hold more than the kernel takes.
    pub fn launch(&self, blocks: usize, arguments: &[&Arguments]) -> Result<Launch> {
        let word = |parameter: &Parameter| {
            let given = arguments.iter().find_map(|it| it.get(&parameter.argument));
            match (parameter.access, given) {
                (Access::Integer, Some(Argument::Integer(value))) => Ok(value),
                (Access::Float, Some(Argument::Float(value))) => Ok(value.to_bits().into()),
                (Access::Integer | Access::Float, _) => Err(given),
                (_, Some(Argument::Address(address))) => Ok(address),
                _ => Err(given),
            }
            .map_err(|given| {
                let Parameter { name, access, .. } = parameter;
                Error::Compile(format!(
                    "{} takes `{name}` as {access:?}, but has {given:?}",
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
        let launch = Launch {
            function: self.function.clone(),
            blocks: i32::try_from(blocks).map_err(|_| too_many())? as u32,
            arguments: self
                .signature
                .parameters
                .iter()
                .map(word)
                .collect::<Result<_>>()?,
        };
        self.check_writes(&launch.arguments)?;
        Ok(launch)
    }

    /// Blocks run in any order, so what one writes through a parameter, none may reach through another.
    fn check_writes(&self, words: &[u64]) -> Result<()> {
        let arrays = || {
            let all = self.signature.parameters.iter().zip(words);
            all.filter(|&(parameter, &address)| parameter.is_array() && address != 0)
        };
        for (written, address) in arrays().filter(|(parameter, _)| parameter.is_written()) {
            if let Some((other, _)) = arrays().find(|it| it.1 == address && it.0 != written) {
                return Err(Error::Device(format!(
                    "{} would write `{}` over its own `{}`",
                    self.name, written.name, other.name
                )));
            }
        }
        Ok(())
    }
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
