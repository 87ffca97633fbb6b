//! The flags of every command that runs a model, and which of them go together.

use std::cell::RefCell;
use std::path::PathBuf;

use clap::{Args, ValueEnum};

use super::Session;
use super::gpu::TuningArgs;
use super::load::{DeviceChoice, Loader, Opened};
use super::numbers::{positive, size};
use crate::backend::KvType;
use crate::backend::cpu::Activations;
use crate::device::{Card, find_adapter};
use crate::error::{Error, Result};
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

impl DeviceArgs {
    /// Those that its flags name.
    pub fn files(&self) -> Vec<PathBuf> {
        Vec::from_iter(self.tuning.tuning.clone())
    }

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
                DeviceChoice::Cuda
            }
            (DeviceFlag::Auto | DeviceFlag::Cpu, ActivationsFlag::Fp4) => {
                DeviceChoice::Cpu(Activations::Fp4)
            }
            (_, ActivationsFlag::Fp4) => {
                return Err(Error::Usage(
                    "--activations fp4 needs a card such as sm_120a; drop it, or use --device cpu"
                        .into(),
                ));
            }
            (DeviceFlag::Auto | DeviceFlag::Cuda, ActivationsFlag::Fp8) if card_has("fp8") => {
                DeviceChoice::Cuda
            }
            // The CPU only reproduces its error, slowly, so it is never a fallback.
            (DeviceFlag::Cpu, ActivationsFlag::Fp8) => DeviceChoice::Cpu(Activations::Fp8),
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
            (_, ActivationsFlag::F32) => DeviceChoice::Cpu(Activations::F32),
            (DeviceFlag::Cpu, ActivationsFlag::Int8) => DeviceChoice::Cpu(Activations::Int8),
            (DeviceFlag::Cuda, ActivationsFlag::Int8) => DeviceChoice::Cuda,
            (DeviceFlag::Wgpu, ActivationsFlag::Int8) => DeviceChoice::Wgpu,
            (DeviceFlag::Auto, ActivationsFlag::Int8) => DeviceChoice::Auto,
        };
        let for_a_gpu =
            (self.gpu_memory.map(|_| "--gpu-memory")).or(self.gpus.first().map(|_| "--gpus"));
        if let (Some(flag), DeviceChoice::Cpu(_)) = (for_a_gpu, device) {
            return Err(Error::Usage(format!(
                "{flag} is for a GPU; drop it, or --device cpu and --activations f32"
            )));
        }
        let device = match (device, arch.as_ref().map(Arch::is_wgsl)) {
            (device, None) => device,
            (DeviceChoice::Auto | DeviceChoice::Cuda, Some(false)) => DeviceChoice::Cuda,
            (DeviceChoice::Auto | DeviceChoice::Wgpu, Some(true)) => DeviceChoice::Wgpu,
            _ => return Err(arch_misfit()),
        };
        let device = match (device, self.gpus.len()) {
            (DeviceChoice::Wgpu, 2..) => {
                let message = "only CUDA splits a model over GPUs; name one adapter in --gpus";
                return Err(Error::Usage(message.into()));
            }
            (DeviceChoice::Auto, 1) if !Card::has_driver() && find_adapter(false).is_ok() => {
                DeviceChoice::Wgpu
            }
            (DeviceChoice::Auto, 1..) => DeviceChoice::Cuda,
            _ => device,
        };
        let options = TuneOptions {
            lossy: match self.activations {
                ActivationsFlag::Int8 | ActivationsFlag::F32 => None,
                ActivationsFlag::Fp8 => Some(Lossy::Fp8),
                ActivationsFlag::Fp4 => Some(Lossy::Fp4),
            },
            ..self.tuning.resolve(&session.specs, &[])?
        };
        Ok(Loader {
            session,
            device,
            options,
            threads: self.threads.map(usize::from),
            gpus: self.gpus.iter().map(|&it| it.into()).collect(),
            gpu_memory: self.gpu_memory,
            arch,
            context: self.ctx,
            kv: self.kv.into(),
            traced: false,
            tracers: RefCell::default(),
            opened: Opened::default(),
        })
    }
}

pub fn arch_misfit() -> Error {
    let message = "--arch takes a CUDA target for --device cuda, and a WGSL target for --device \
                   wgpu; drop one of the two";
    Error::Usage(message.into())
}
