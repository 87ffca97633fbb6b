//! Turns launches into dispatches, with their bind groups made once.

use std::sync::Arc;

use super::Adapter;
use super::memory::{Window, cut};
use super::shader::{Form, Shader};
use crate::codegen::{Access, Binding};
use crate::device::Launch;
use crate::error::{Error, Result};

/// Some of a launch's blocks, in one of its entry points.
pub struct Dispatch {
    pipeline: wgpu::ComputePipeline,
    group: wgpu::BindGroup,
    blocks: u32,
    /// Nothing of its launch follows.
    pub is_last: bool,
}

impl Dispatch {
    pub fn encode(&self, pass: &mut wgpu::ComputePass) {
        pass.set_pipeline(&self.pipeline);
        pass.set_bind_group(0, &self.group, &[]);
        pass.dispatch_workgroups(self.blocks, 1, 1);
    }
}

/// A launch with its operands found.
struct Call {
    form: Arc<Form>,
    /// From binding 1 on.
    windows: Vec<Window>,
    /// For each run of blocks that one dispatch can hold: where its arguments start, and its length.
    runs: Vec<(usize, u32)>,
    argument_bytes: usize,
}

impl Adapter {
    pub fn dispatches(&self, launches: &[Launch]) -> Result<Vec<Dispatch>> {
        let context = &self.0.context;
        let mut words = Vec::new();
        let calls = launches.iter().map(|launch| self.call(launch, &mut words));
        let calls = calls.collect::<Result<Vec<_>>>()?;
        if words.is_empty() {
            return Ok(Vec::new());
        }
        let arguments = Window::whole(context.constants(&words, wgpu::BufferUsages::UNIFORM)?);
        context.attempt("bind a kernel's operands", || {
            let each = calls.iter().map(|it| it.bind(&context.device, &arguments));
            each.flatten().collect()
        })
    }

    /// Adds the launch's arguments to `words`.
    fn call(&self, launch: &Launch, words: &mut Vec<u32>) -> Result<Call> {
        let (context, memory) = (&self.0.context, &self.0.memory);
        let shader: &Shader = (launch.function.handle.downcast_ref())
            .expect("an adapter runs only functions that it compiled");
        let (mut own, mut arrays) = (Vec::new(), Vec::new());
        for (parameter, &value) in shader
            .source
            .signature
            .parameters
            .iter()
            .zip(&launch.arguments)
        {
            own.push(match parameter.access {
                Access::Integer | Access::Float => value as u32,
                Access::Origin => (value >> 4) as u32,
                Access::Read | Access::Write | Access::Atomic => {
                    // An operand that is null or empty is never touched, but must be bound.
                    let nothing = &self.0.nothing[usize::from(!parameter.is_written())];
                    let (windows, offset) =
                        (memory.locate(value)).unwrap_or_else(|| (vec![nothing.clone()], 0));
                    if !offset.is_multiple_of(parameter.element_bytes()) {
                        return Err(Error::Device(format!(
                            "`{}` of {} is not aligned",
                            parameter.name, shader.source.name
                        )));
                    }
                    arrays.push((windows, parameter.is_written()));
                    (offset / parameter.element_bytes()) as u32
                }
            });
        }

        let shares = |some: &[Window], others: &[Window]| {
            (some.iter()).any(|it| others.iter().any(|other| it.buffer == other.buffer))
        };
        let binding = |(windows, _): &(Vec<Window>, bool)| Binding {
            windows: windows.len(),
            writable: (arrays.iter()).any(|(others, written)| *written && shares(windows, others)),
        };
        let bindings: Vec<_> = arrays.iter().map(binding).collect();

        let limits = &self.0.limits;
        let argument_bytes = (4 + 4 * own.len()).next_multiple_of(16);
        let stride =
            argument_bytes.next_multiple_of(limits.min_uniform_buffer_offset_alignment as usize);
        let most_blocks = limits.max_compute_workgroups_per_dimension as usize;
        let runs = cut(launch.blocks as usize, most_blocks).map(|(first, blocks)| {
            let start = words.len();
            words.push(first as u32);
            words.extend(&own);
            words.resize(start + stride / 4, 0);
            (4 * start, blocks as u32)
        });
        let table = shader.table.clone().map(Window::whole);
        Ok(Call {
            runs: runs.collect(),
            form: shader.form(context, &bindings, memory.window_bytes)?,
            windows: arrays
                .into_iter()
                .flat_map(|it| it.0)
                .chain(table)
                .collect(),
            argument_bytes,
        })
    }
}

impl Call {
    fn bind(&self, device: &wgpu::Device, arguments: &Window) -> Vec<Dispatch> {
        let group = |&(start, blocks): &(usize, u32)| {
            let own = arguments.within(start, self.argument_bytes);
            let windows = [&own].into_iter().chain(&self.windows).zip(0..);
            let entries = windows.map(|(window, binding)| wgpu::BindGroupEntry {
                binding,
                resource: wgpu::BindingResource::Buffer(wgpu::BufferBinding {
                    buffer: &window.buffer,
                    offset: window.offset,
                    size: wgpu::BufferSize::new(window.bytes as u64),
                }),
            });
            let group = device.create_bind_group(&wgpu::BindGroupDescriptor {
                label: None,
                layout: &self.form.layout,
                entries: &entries.collect::<Vec<_>>(),
            });
            (group, blocks)
        };
        let groups: Vec<_> = self.runs.iter().map(group).collect();
        let mut dispatches = Vec::new();
        for pipeline in &self.form.pipelines {
            dispatches.extend(groups.iter().map(|(group, blocks)| Dispatch {
                pipeline: pipeline.clone(),
                group: group.clone(),
                blocks: *blocks,
                is_last: false,
            }));
        }
        if let Some(last) = dispatches.last_mut() {
            last.is_last = true;
        }
        dispatches
    }
}
