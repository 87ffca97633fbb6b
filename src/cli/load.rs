//! The flags of every command that runs a model, and the choice of its back end.

use std::cell::{Cell, OnceCell, RefCell};

use clap::{Args, ValueEnum};

use super::Session;
use super::gpu::{Gpu, TuningArgs};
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

#[derive(Args)]
#[command(next_help_heading = "Device")]
pub struct DeviceArgs {
    /// Where the model runs; auto takes CUDA, else a GPU through wgpu, else the CPU
    #[arg(long, value_enum, default_value_t = DeviceFlag::Auto)]
    device: DeviceFlag,
    /// What quantized weights are multiplied by; f32 is the exact reference, on the CPU; fp8 reads
    /// prompts faster and less exactly; fp4 is only for bench and perplexity
    #[arg(long, value_enum, default_value_t = ActivationsFlag::Int8)]
    activations: ActivationsFlag,
    /// Positions in the context [default: for run and serve the model's own, lowered to fit free memory;
    /// otherwise as many as the work needs]
    #[arg(long, value_name = "N", value_parser = positive)]
    ctx: Option<usize>,
    /// What the KV cache holds; q8 takes about half the memory
    #[arg(long, value_enum, default_value_t = KvFlag::F16)]
    kv: KvFlag,
    /// Threads for a model on the CPU [default: one for each core]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=1024))]
    threads: Option<u16>,
    /// The cards to split the model over, such as 0,1, as `kgen doctor` numbers them [default: the fewest
    /// that hold it; with --gpu-memory, the first]
    #[arg(long, value_name = "N,...", value_delimiter = ',', action = clap::ArgAction::Set)]
    gpus: Vec<u8>,
    /// The most memory to use on each GPU, such as 12GB; experts that do not fit stay in host memory
    #[arg(long, value_name = "SIZE", value_parser = size)]
    gpu_memory: Option<usize>,
    /// Hold the kernels to this target's features and limits, such as sm_89, on the card at hand
    #[arg(long, value_name = "ARCH")]
    arch: Option<String>,
    #[command(flatten)]
    tuning: TuningArgs,
}

#[derive(Clone, Copy, ValueEnum)]
enum DeviceFlag {
    Auto,
    Cuda,
    Wgpu,
    Cpu,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum ActivationsFlag {
    Int8,
    F32,
    Fp8,
    Fp4,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum KvFlag {
    F16,
    Q8,
}

impl From<KvFlag> for KvType {
    fn from(flag: KvFlag) -> Self {
        match flag {
            KvFlag::F16 => Self::F16,
            KvFlag::Q8 => Self::Q8,
        }
    }
}

/// A count of tokens or sequences. It fits 32 bits, so that sums of counts cannot overflow.
pub fn positive(text: &str) -> Result<usize, String> {
    match text.parse::<u32>() {
        Ok(count @ 1..) => Ok(count as usize),
        _ => Err(format!("expected a whole number from 1 to {}", u32::MAX)),
    }
}

/// Bytes, from a number and its unit.
pub fn size(text: &str) -> Result<usize, String> {
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let unit = match unit.to_ascii_lowercase().as_str() {
        "mb" => 1e6,
        "gb" => 1e9,
        "mib" => f64::from(1 << 20),
        "gib" => f64::from(1 << 30),
        _ => f64::NAN,
    };
    let bytes = number.trim().parse::<f64>().map(|number| number * unit);
    (bytes
        .ok()
        .filter(|&bytes| bytes >= 1.0)
        .map(|bytes| bytes as usize))
    .ok_or_else(|| "expected a size in MB, GB, MiB or GiB, such as 12GB".to_owned())
}

#[derive(Clone, Copy)]
pub enum Device {
    /// A GPU if there is one, and otherwise the CPU.
    Auto,
    Cuda,
    Wgpu,
    Cpu(Activations),
}

/// What [`DeviceArgs`] resolves to.
pub struct Loader<'a> {
    pub session: &'a Session,
    pub device: Device,
    pub options: TuneOptions,
    threads: Option<usize>,
    /// Empty unless the user named any.
    pub gpus: Vec<usize>,
    pub gpu_memory: Option<usize>,
    pub arch: Option<Arch>,
    /// Opened on first use, so that a bad model is reported before NVRTC is fetched.
    gpu: OnceCell<Option<Gpu<'a>>>,
    /// Set once a model did not fit the adapter that `auto` took.
    left_gpu: Cell<bool>,
    /// The user's choice, which overrides a command's own.
    pub context: Option<usize>,
    pub kv: KvType,
    /// Whether the GPU is opened with a tracer.
    pub traced: bool,
    /// Then one for each stage of the last back end.
    pub tracers: RefCell<Vec<Tracer>>,
}

impl DeviceArgs {
    pub fn resolve<'a>(&'a self, session: &'a Session) -> Result<Loader<'a>> {
        if self.activations == ActivationsFlag::Fp4 {
            return Err(Error::Usage(
                "--activations fp4 costs accuracy, so only tune, bench and perplexity take it; drop it"
                    .into(),
            ));
        }
        self.resolve_for_measuring(session)
    }

    pub fn resolve_for_measuring<'a>(&'a self, session: &'a Session) -> Result<Loader<'a>> {
        let arch = self.arch.as_deref().map(|name| session.specs.arch(name));
        let arch = arch.transpose()?;
        let card_has = |feature: &str| {
            Card::supported(&session.specs).is_ok_and(|it| it.has(feature))
                && arch.as_ref().is_none_or(|it| it.has(feature))
        };
        let device = match (self.device, self.activations) {
            (DeviceFlag::Auto | DeviceFlag::Cuda, ActivationsFlag::Fp4) if card_has("fp4_mma") => {
                Device::Cuda
            }
            (DeviceFlag::Auto | DeviceFlag::Cpu, ActivationsFlag::Fp4) => {
                Device::Cpu(Activations::Fp4)
            }
            (_, ActivationsFlag::Fp4) => {
                return Err(Error::Usage(
                    "--activations fp4 needs a card such as sm_120a; drop it, or use --device cpu"
                        .into(),
                ));
            }
            (DeviceFlag::Auto | DeviceFlag::Cuda, ActivationsFlag::Fp8) if card_has("fp8") => {
                Device::Cuda
            }
            // The CPU only reproduces its error, slowly, so it is never a fallback.
            (DeviceFlag::Cpu, ActivationsFlag::Fp8) => Device::Cpu(Activations::Fp8),
            (_, ActivationsFlag::Fp8) => {
                return Err(Error::Usage(
                    "--activations fp8 needs a CUDA card from sm_89 on; drop it, or measure its \
                     cost in accuracy with --device cpu"
                        .into(),
                ));
            }
            (DeviceFlag::Cuda | DeviceFlag::Wgpu, ActivationsFlag::F32) => {
                return Err(Error::Usage(
                    "--activations f32 runs on the CPU only; drop it, or use --device cpu".into(),
                ));
            }
            (_, ActivationsFlag::F32) => Device::Cpu(Activations::F32),
            (DeviceFlag::Cpu, ActivationsFlag::Int8) => Device::Cpu(Activations::Int8),
            (DeviceFlag::Cuda, ActivationsFlag::Int8) => Device::Cuda,
            (DeviceFlag::Wgpu, ActivationsFlag::Int8) => Device::Wgpu,
            (DeviceFlag::Auto, ActivationsFlag::Int8) => Device::Auto,
        };
        let for_a_gpu =
            (self.gpu_memory.map(|_| "--gpu-memory")).or(self.gpus.first().map(|_| "--gpus"));
        if let (Some(flag), Device::Cpu(_)) = (for_a_gpu, device) {
            return Err(Error::Usage(format!(
                "{flag} is for a GPU; drop it, or --device cpu and --activations f32"
            )));
        }
        let device = match (device, arch.as_ref().map(Arch::is_wgsl)) {
            (device, None) => device,
            (Device::Auto | Device::Cuda, Some(false)) => Device::Cuda,
            (Device::Auto | Device::Wgpu, Some(true)) => Device::Wgpu,
            _ => return Err(arch_misfit()),
        };
        let device = match (device, self.gpus.len()) {
            (Device::Wgpu, 2..) => {
                let message = "only CUDA splits a model over GPUs; name one adapter in --gpus";
                return Err(Error::Usage(message.into()));
            }
            (Device::Auto, 1) if !Card::has_driver() => Device::Wgpu,
            (Device::Auto, 1..) => Device::Cuda,
            _ => device,
        };
        Ok(Loader {
            session,
            device,
            options: TuneOptions {
                lossy: match self.activations {
                    ActivationsFlag::Int8 | ActivationsFlag::F32 => None,
                    ActivationsFlag::Fp8 => Some(Lossy::Fp8),
                    ActivationsFlag::Fp4 => Some(Lossy::Fp4),
                },
                ..self.tuning.resolve(&session.specs, &[])?
            },
            threads: self.threads.map(usize::from),
            gpus: self.gpus.iter().map(|&it| it.into()).collect(),
            gpu_memory: self.gpu_memory,
            arch,
            gpu: OnceCell::new(),
            left_gpu: Cell::new(false),
            context: self.ctx,
            kv: self.kv.into(),
            traced: false,
            tracers: RefCell::default(),
        })
    }
}

pub fn arch_misfit() -> Error {
    let message = "--arch takes a CUDA target for --device cuda, and a WGSL target for --device \
                   wgpu; drop one of the two";
    Error::Usage(message.into())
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
            Device::Cpu(_) => Err(Error::Usage(format!(
                "{work} is for GPU kernels; drop --device cpu and --activations"
            ))),
            Device::Auto | Device::Cuda | Device::Wgpu => Ok(&self.options),
        }
    }

    /// For work that only a GPU can do. Without one, CUDA's error says what is missing.
    pub fn required_gpu(&self) -> Result<&Gpu<'a>> {
        if matches!(self.device, Device::Auto) && find_adapter(false).is_err() {
            Card::supported(&self.session.specs)?;
        }
        (self.gpu()?).ok_or_else(|| Error::Device("there is no GPU to run on".into()))
    }

    /// The first that `--gpus` names, or else the first that there is.
    pub fn gpu(&self) -> Result<Option<&Gpu<'a>>> {
        if let Some(gpu) = self.gpu.get() {
            return Ok(gpu.as_ref().filter(|_| !self.left_gpu.get()));
        }
        let session = self.session;
        let or_cpu = |error| Error::Device(format!("{error}, or use --device cpu"));
        let on_adapter =
            |adapter| Gpu::on_adapter_with(session, &adapter, self.arch.as_ref(), self.gpu_memory);
        let gpu = match self.device {
            Device::Cpu(_) => None,
            Device::Cuda => {
                Card::probe().map_err(or_cpu)?;
                (self.gpus.iter()).try_for_each(|&it| Card::probe_at(it).map(drop))?;
                let first = self.gpus.first().copied().unwrap_or(0);
                Some(Gpu::open_card(session, first, self.arch.as_ref())?)
            }
            Device::Wgpu => Some(on_adapter(match self.named_adapter()? {
                Some(adapter) => adapter,
                None => find_adapter(true).map_err(or_cpu)?,
            })?),
            Device::Auto => match Card::supported(&session.specs) {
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
        Ok(self.gpu.get_or_init(|| gpu).as_ref())
    }

    /// If `--gpus` names one.
    pub fn named_adapter(&self) -> Result<Option<wgpu::Adapter>> {
        let (Device::Wgpu, &[index]) = (self.device, &self.gpus[..]) else {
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
        let is_asked_for = !matches!(self.device, Device::Auto) || self.gpu_memory.is_some();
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
                    self.left_gpu.set(true);
                }
                opened => return Ok(Box::new(opened?)),
            }
        }
        let activations = match self.device {
            Device::Cpu(activations) => activations,
            Device::Auto | Device::Cuda | Device::Wgpu => Activations::Int8,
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
