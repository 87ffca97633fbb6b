//! Opens the device that the flags chose, and a back end on it.

use std::cell::{Cell, OnceCell, RefCell};

use super::Session;
use super::gpu::Gpu;
use crate::backend::cpu::{self, Activations, CpuBackend};
use crate::backend::{Backend, Capacity, Draft, KvType};
use crate::compile;
use crate::device::{Card, Tracer, adapters, find_adapter};
use crate::engine::Engine;
use crate::error::{Error, Result};
use crate::ops::Graph;
use crate::report::Report;
use crate::spec::{Arch, Lossy};
use crate::tune::TuneOptions;

#[derive(Clone, Copy)]
pub enum DeviceChoice {
    /// A GPU if there is one, and otherwise the CPU.
    Auto,
    Cuda,
    Wgpu,
    Cpu(Activations),
}

/// What the flags for the device resolve to.
pub struct Loader<'a> {
    pub session: &'a Session,
    pub device: DeviceChoice,
    pub options: TuneOptions,
    pub threads: Option<usize>,
    /// Empty unless the user named any.
    pub gpus: Vec<usize>,
    pub gpu_memory: Option<usize>,
    pub arch: Option<Arch>,
    /// The user's choice, which overrides a command's own.
    pub context: Option<usize>,
    pub kv: KvType,
    /// Whether the GPU is opened with a tracer.
    pub traced: bool,
    /// Then one for each stage of the last back end.
    pub tracers: RefCell<Vec<Tracer>>,
    pub opened: Opened<'a>,
}

#[derive(Default)]
pub struct Opened<'a> {
    /// Set on first use, so that a bad model is reported before NVRTC is fetched.
    gpu: OnceCell<Option<Gpu<'a>>>,
    /// Set once a model did not fit the adapter that `auto` took.
    left_gpu: Cell<bool>,
}

impl<'a> Loader<'a> {
    pub fn lossy(&self) -> Option<Lossy> {
        self.options.lossy
    }

    /// [`Self::open`] for work on logits.
    pub fn load(&self, graph: Graph, capacity: Capacity) -> Result<Engine> {
        if graph.is_encoder() {
            let message = "the model is an encoder, which predicts no tokens; use `kgen embed`, \
                           or `kgen serve`";
            return Err(Error::Usage(message.into()));
        }
        self.open(graph, capacity)
    }

    /// Opens a back end for `graph`, and announces it.
    pub fn open(&self, graph: Graph, mut capacity: Capacity) -> Result<Engine> {
        capacity.context = self.context.or(capacity.context);
        let trained = graph.context;
        let plain = (capacity.draft == Draft::Auto).then(|| graph.without_drafter());
        let backend = match (self.open_backend(graph, capacity, true), plain) {
            // A user's variant may have kernels for one row alone.
            (Err(Error::Tune(cause)), Some(plain)) => {
                capacity.draft = Draft::None;
                let backend = self.open_backend(plain, capacity, true);
                let note = format!("there are no drafts, since {cause}");
                backend.inspect(|_| self.session.report.note(&note))
            }
            (backend, _) => backend,
        };
        let files = self.session.files.borrow();
        let backend = files.check().and(backend)?;
        let context = backend.room().context;
        let remark = if context > trained {
            format!(" (beyond the {trained} that the model was trained for)")
        } else if context < trained && capacity.context.is_none() {
            format!(" (lowered from {trained} to fit free memory)")
        } else {
            String::new()
        };
        self.session.report.note(&format!(
            "device: {}, context: {context} tokens{remark}",
            backend.device_name()
        ));
        let mut engine = Engine::new(backend, capacity.draft);
        engine.times_steps = true;
        // A GPU has its own copy of the weights by now.
        if self.gpu()?.is_none() {
            engine.files = files.clone();
        }
        Ok(engine)
    }

    /// How fast the GPU reads its memory, in bytes a second. `None` on the CPU.
    pub fn bandwidth(&self) -> Result<Option<f64>> {
        self.gpu()?.map(Gpu::bandwidth).transpose()
    }

    /// The tuning options, for work that only a GPU can do.
    pub fn gpu_options(&self, work: &str) -> Result<&TuneOptions> {
        match self.device {
            DeviceChoice::Cpu(_) => Err(Error::Usage(format!(
                "{work} is for GPU kernels; drop --device cpu and --activations"
            ))),
            DeviceChoice::Auto | DeviceChoice::Cuda | DeviceChoice::Wgpu => Ok(&self.options),
        }
    }

    /// For work that only a GPU can do. Without one, CUDA's error says what is missing.
    pub fn required_gpu(&self) -> Result<&Gpu<'a>> {
        if matches!(self.device, DeviceChoice::Auto) && find_adapter(false).is_err() {
            Card::supported(&self.session.specs)?;
        }
        (self.gpu()?).ok_or_else(|| Error::Device("there is no GPU to run on".into()))
    }

    /// The first that `--gpus` names, or else the first that there is.
    pub fn gpu(&self) -> Result<Option<&Gpu<'a>>> {
        if let Some(gpu) = self.opened.gpu.get() {
            return Ok(gpu.as_ref().filter(|_| !self.opened.left_gpu.get()));
        }
        let session = self.session;
        let or_cpu = |error| Error::Device(format!("{error}, or use --device cpu"));
        let on_adapter =
            |adapter| Gpu::on_adapter_with(session, &adapter, self.arch.as_ref(), self.gpu_memory);
        let gpu = match self.device {
            DeviceChoice::Cpu(_) => None,
            DeviceChoice::Cuda => {
                Card::probe().map_err(or_cpu)?;
                (self.gpus.iter()).try_for_each(|&it| Card::probe_at(it).map(drop))?;
                let first = self.gpus.first().copied().unwrap_or(0);
                Some(Gpu::open_card(session, first, self.arch.as_ref())?)
            }
            DeviceChoice::Wgpu => Some(on_adapter(match self.named_adapter()? {
                Some(adapter) => adapter,
                None => find_adapter(true).map_err(or_cpu)?,
            })?),
            DeviceChoice::Auto => match Card::supported(&session.specs) {
                Ok(_) => Some(Gpu::open(session, None)?),
                Err(error) => {
                    let adapter = find_adapter(false).ok();
                    // Most machines have no such driver, and nothing is wrong with them.
                    if Card::has_driver() {
                        let error = error.to_string();
                        let cause = error.lines().next().unwrap_or_default();
                        let place = adapter.as_ref().map_or("on the CPU", |_| "through WebGPU");
                        (session.report).note(&format!("running {place}, since {cause}"));
                    }
                    adapter.map(on_adapter).transpose()?
                }
            },
        };
        let gpu = gpu.map(|gpu| self.prepare(gpu)).transpose()?;
        Ok(self.opened.gpu.get_or_init(|| gpu).as_ref())
    }

    /// If `--gpus` names one.
    pub fn named_adapter(&self) -> Result<Option<wgpu::Adapter>> {
        let (DeviceChoice::Wgpu, &[index]) = (self.device, &self.gpus[..]) else {
            return Ok(None);
        };
        adapters().into_iter().nth(index).map(Some).ok_or_else(|| {
            Error::Usage(format!(
                "there is no GPU {index}; `kgen doctor` lists them for --gpus"
            ))
        })
    }

    /// With the limit and the tracer that were asked for.
    pub fn prepare(&self, gpu: Gpu<'a>) -> Result<Gpu<'a>> {
        let gpu = gpu.within(self.gpu_memory);
        match self.traced {
            true => gpu.with_tracer(),
            false => Ok(gpu),
        }
    }

    /// Whether `gpu` is an adapter that the user has not asked for. Many have little memory.
    fn may_leave(&self, gpu: &Gpu) -> bool {
        let is_asked_for = !matches!(self.device, DeviceChoice::Auto) || self.gpu_memory.is_some();
        gpu.generator.arch().is_wgsl() && !is_asked_for && !self.traced
    }

    /// Without `fuse`, every value of the graph is computed as it stands.
    pub fn open_backend(
        &self,
        graph: Graph,
        capacity: Capacity,
        fuse: bool,
    ) -> Result<Box<dyn Backend>> {
        if let Some(gpu) = self.gpu()? {
            let nodes = if fuse {
                compile::fuse(&graph)
            } else {
                graph.clone()
            };
            match self.open_on_gpus(gpu, nodes, capacity) {
                Err(Error::NoRoom(cause)) if self.may_leave(gpu) => {
                    (self.session.report).note(&format!("running on the CPU, since {cause}"));
                    self.opened.left_gpu.set(true);
                }
                opened => return Ok(Box::new(opened?)),
            }
        }
        let activations = match self.device {
            DeviceChoice::Cpu(activations) => activations,
            DeviceChoice::Auto | DeviceChoice::Cuda | DeviceChoice::Wgpu => Activations::Int8,
        };
        let options = cpu::Options {
            threads: self.threads,
            ..cpu::Options::new(activations)
        };
        let report = &self.session.report;
        Ok(Box::new(CpuBackend::open(
            graph, capacity, options, report,
        )?))
    }
}
