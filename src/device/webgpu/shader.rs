//! A kernel's pipelines. Its text depends on how its operands are bound, so any form but the plain
//! one is compiled when a launch first needs it.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use wgpu::{BufferBindingType, BufferUsages};

use super::Context;
use super::memory::lock;
use crate::codegen::{Binding, Source};
use crate::error::{Error, Result};

pub struct Shader {
    pub source: Source,
    /// [`Source::table`], unless that is empty.
    pub table: Option<wgpu::Buffer>,
    forms: Mutex<HashMap<Vec<Binding>, Arc<Form>>>,
}

pub struct Form {
    pub layout: wgpu::BindGroupLayout,
    /// One for each entry point.
    pub pipelines: Vec<wgpu::ComputePipeline>,
}

/// Parses and validates a kernel as wgpu would, with no adapter.
pub fn validate_wgsl(source: &Source) -> Result<()> {
    use wgpu::naga::valid::{Capabilities, ValidationFlags, Validator};
    let text = source.to_module();
    let failed = |log| {
        fault(
            source,
            &text,
            &format!("{} is not valid WGSL:\n{log}", source.name),
        )
    };
    let module = wgpu::naga::front::wgsl::parse_str(&text);
    let module = module.map_err(|error| failed(error.emit_to_string(&text)))?;
    let info = Validator::new(ValidationFlags::all(), Capabilities::all()).validate(&module);
    info.map(drop)
        .map_err(|error| failed(error.emit_to_string(&text)))
}

/// `text` is the module that `log` is about.
fn fault(source: &Source, text: &str, log: &str) -> Error {
    let preamble = text.strip_suffix(&source.body).unwrap_or_default();
    Error::Compile(source.cite(log, "wgsl", preamble))
}

impl Shader {
    pub fn new(context: &Context, source: &Source) -> Result<Self> {
        let table = (!source.table.is_empty())
            .then(|| context.constants(&source.table, BufferUsages::STORAGE));
        let shader = Self {
            source: source.clone(),
            table: table.transpose()?,
            forms: Mutex::default(),
        };
        shader.form(context, &source.plain_bindings(), 0)?;
        Ok(shader)
    }

    pub fn form(
        &self,
        context: &Context,
        bindings: &[Binding],
        window_bytes: usize,
    ) -> Result<Arc<Form>> {
        let mut forms = lock(&self.forms);
        if let Some(form) = forms.get(bindings) {
            return Ok(form.clone());
        }
        let storage = |writable: bool| BufferBindingType::Storage {
            read_only: !writable,
        };
        let mut kinds = vec![BufferBindingType::Uniform];
        for binding in bindings {
            kinds.extend(std::iter::repeat_n(
                storage(binding.writable),
                binding.windows,
            ));
        }
        kinds.extend(self.table.as_ref().map(|_| storage(false)));
        let (name, arrays) = (&self.source.name, kinds.len() - 1);
        let most = context.device.limits().max_storage_buffers_per_shader_stage;
        if arrays > most as usize {
            return Err(Error::Device(format!(
                "{name} needs {arrays} bindings for its operands, and {} allows {most}; use a \
                 smaller model or --ctx",
                context.name
            )));
        }
        let text = self.source.link(bindings, window_bytes);
        let form = context.attempt(&format!("compile {name}"), || {
            self.compile(&context.device, &text, &kinds)
        });
        let form = Arc::new(form.map_err(|error| fault(&self.source, &text, &error.to_string()))?);
        forms.insert(bindings.to_vec(), form.clone());
        Ok(form)
    }

    fn compile(&self, device: &wgpu::Device, text: &str, kinds: &[BufferBindingType]) -> Form {
        let label = Some(self.source.name.as_str());
        let descriptor = wgpu::ShaderModuleDescriptor {
            label,
            source: wgpu::ShaderSource::Wgsl(text.into()),
        };
        // SAFETY: as on CUDA, the templates are trusted to end their loops and to stay within their
        // operands, whose sizes, tokens, pages and ids are checked before or within each launch.
        let module = unsafe {
            device.create_shader_module_trusted(descriptor, wgpu::ShaderRuntimeChecks::unchecked())
        };
        let entry = |(&ty, binding)| wgpu::BindGroupLayoutEntry {
            binding,
            visibility: wgpu::ShaderStages::COMPUTE,
            ty: wgpu::BindingType::Buffer {
                ty,
                has_dynamic_offset: false,
                min_binding_size: None,
            },
            count: None,
        };
        let layout = device.create_bind_group_layout(&wgpu::BindGroupLayoutDescriptor {
            label,
            entries: &kinds.iter().zip(0..).map(entry).collect::<Vec<_>>(),
        });
        let pipeline_layout = device.create_pipeline_layout(&wgpu::PipelineLayoutDescriptor {
            label,
            bind_group_layouts: &[Some(&layout)],
            immediate_size: 0,
        });
        let pipeline = |entry_point: &String| {
            device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
                label,
                layout: Some(&pipeline_layout),
                module: &module,
                entry_point: Some(entry_point),
                compilation_options: wgpu::PipelineCompilationOptions {
                    constants: &[],
                    // No kernel reads what it has not written.
                    zero_initialize_workgroup_memory: false,
                },
                cache: None,
            })
        };
        let pipelines = self.source.entry_points.iter().map(pipeline).collect();
        Form { layout, pipelines }
    }
}
