//! An NVIDIA card as a [`Device`].

mod callers;
mod driver;
mod launch;
mod memory;
mod peer;

use std::collections::HashMap;
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use cudarc::driver::sys::CUdevice_attribute as Attribute;
use cudarc::driver::{CudaStream, result, sys};

use super::{Address, Buffer, Device, DeviceInfo, Function, Launch, Peer, Recording};
use crate::codegen::Source;
use crate::error::Result;
use crate::host::free_host_bytes;
use crate::jit::{Compiler, CompilerOptions, Cubin};
use crate::report::{Report, Silent};
use crate::spec::{Arch, Specs};
use driver::{Probe, Stream};
use launch::Recorded;
use memory::Staging;
use peer::CardPeer;

pub use callers::LastCall;
pub use driver::failed_to;

/// This share of the host's free memory stays for the rest of the system.
const SYSTEM_SHARE: usize = 8;
/// But no more than this, where it is also all that the GPU has.
const MOST_SYSTEM_BYTES: usize = 4 << 30;

pub struct Card {
    info: DeviceInfo,
    compiler: Compiler,
    stream: Arc<Stream>,
    staging: Mutex<Staging>,
    peer: CardPeer,
    can_overlap: bool,
}

impl Card {
    /// Says whether there is a card, without opening it and without NVRTC.
    pub fn probe() -> Result<Probe> {
        Self::probe_at(0)
    }

    pub fn probe_at(ordinal: usize) -> Result<Probe> {
        Probe::at(ordinal)
    }

    /// The card's target, if there is a card and it is new enough.
    pub fn supported(specs: &Specs) -> Result<Arch> {
        specs.arch_for(Self::probe()?.capability)
    }

    pub fn has_driver() -> bool {
        driver::is_present()
    }

    /// `cache` is kgen's cache folder, and `offline` forbids installing NVRTC into it. With the start
    /// of the command that ships a model's kernels, a shipment in the cache can stand in for NVRTC.
    pub fn open(
        ordinal: usize,
        specs: &Specs,
        cache: &Path,
        offline: bool,
        shipping: Option<&str>,
        report: &dyn Report,
    ) -> Result<Self> {
        let probe = Probe::at(ordinal)?;
        Self::new(probe, None, specs, cache, offline, shipping, report)
    }

    /// See [`Arch::hold_to`]. Nothing may be compiled yet.
    pub fn hold_to(mut self, target: &Arch) -> Result<Self> {
        self.info.arch = self.info.arch.hold_to(target)?;
        Ok(self)
    }

    /// With a stream of its own in the context of a caller's. It says nothing and downloads nothing.
    pub fn beside(stream: &Arc<CudaStream>, specs: &Specs, cache: &Path) -> Result<Self> {
        let probe = Probe::of(stream.context())?;
        Self::new(probe, Some(stream), specs, cache, true, None, &Silent)
    }

    fn new(
        probe: Probe,
        lent: Option<&Arc<CudaStream>>,
        specs: &Specs,
        cache: &Path,
        offline: bool,
        shipping: Option<&str>,
        report: &dyn Report,
    ) -> Result<Self> {
        let arch = choose_arch(specs, &probe, report)?;
        let options = CompilerOptions {
            cache: cache.to_owned(),
            offline,
            driver_major: Some(probe.driver_major),
            capability: Some(probe.capability),
        };
        let sms = probe.attribute(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?;
        let compiler = match shipping.map(|it| format!("{it} --arch {} --sms {sms}", arch.name)) {
            Some(command) => Compiler::open_or_shipped(&options, &arch, command, report)?,
            None => Compiler::open(&options, report)?,
        };
        if arch.has("dependent_launch") && !probe.can_overlap {
            report.note(
                "kernels will not overlap, which costs speed; that takes driver 545 or newer",
            );
        }
        let stream = Stream::new(&probe, lent)?;
        Ok(Self {
            info: DeviceInfo {
                arch,
                sms,
                l2_bytes: probe.attribute(Attribute::CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE)?,
                compiler: compiler.version(),
                shipment: compiler.shipment(),
                is_integrated: probe.attribute(Attribute::CU_DEVICE_ATTRIBUTE_INTEGRATED)? != 0,
                name: probe.name,
            },
            can_overlap: probe.can_overlap,
            compiler,
            staging: Mutex::new(Staging::new(&stream)?),
            peer: CardPeer::new(&stream)?,
            stream,
        })
    }

    /// As [`Device::launch`], on a stream of the context that this card is [`Self::beside`]. The
    /// kernels come after the `earlier` calls, unless either side is being captured.
    pub fn launch_on<'a>(
        &self,
        stream: &Arc<CudaStream>,
        earlier: impl Iterator<Item = &'a mut LastCall>,
        launches: &[Launch],
    ) -> Result<()> {
        // This also reports any failure of cudarc's to make the stream wait for the operands.
        (stream.context().bind_to_thread()).map_err(failed_to("prepare the stream"))?;
        if let Some(callers) = &self.stream.callers {
            callers.admit(stream, self.stream.enter()?);
        }
        for call in earlier {
            (call.pass_to(stream)).map_err(failed_to("order two streams"))?;
        }
        launch::queue(stream.cu_stream(), launches, self.overlaps())
    }

    /// Waits for every stream that [`Self::launch_on`] has had.
    pub fn wait_for_callers(&self) -> Result<()> {
        self.stream.enter()?;
        let callers = self.stream.callers.as_ref();
        (callers.map_or(Ok(()), |it| it.wait())).map_err(failed_to("finish its queued work"))
    }

    /// Queues kernels of which the first too may start before the stream's earlier work has ended.
    /// That work must not write their weights.
    ///
    /// # Safety
    /// `stream` is live, and of this card's context.
    #[cfg(feature = "python")]
    pub unsafe fn launch_early_on(&self, stream: sys::CUstream, launches: &[Launch]) -> Result<()> {
        self.stream.enter()?;
        launch::queue_early_from(stream, launches, self.overlaps().then_some(0))
    }

    fn staging(&self) -> MutexGuard<'_, Staging> {
        self.staging.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn overlaps(&self) -> bool {
        self.can_overlap && self.info.arch.has("dependent_launch")
    }
}

fn choose_arch(specs: &Specs, probe: &Probe, report: &dyn Report) -> Result<Arch> {
    let mut arch = specs.arch_for(probe.capability)?;
    if !specs
        .archs()
        .iter()
        .any(|it| it.capability == probe.capability)
    {
        let (major, minor) = probe.capability;
        report.note(&format!(
            "no spec describes {} (compute capability {major}.{minor}); \
             compiling for {} with the safe features of the nearest older card",
            probe.name, arch.name
        ));
    }
    let own = probe.attribute(Attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)?;
    arch.shared_bytes_per_block = arch.shared_bytes_per_block.min(own);
    Ok(arch)
}

impl Device for Card {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn free_bytes(&self) -> Result<usize> {
        let (free, total) = memory::usage(&self.stream)?;
        // There the driver counts the page cache as used, although an allocation would evict it.
        let is_systems = self.info.is_integrated && cfg!(target_os = "linux");
        Ok(match is_systems.then(free_host_bytes).flatten() {
            Some(free) => (free - (free / SYSTEM_SHARE).min(MOST_SYSTEM_BYTES)).min(total),
            None => free,
        })
    }

    fn allocate(&self, bytes: usize) -> Result<Buffer> {
        memory::allocate(&self.stream, bytes)
    }

    fn pinnable_bytes(&self) -> usize {
        match self.info.is_integrated {
            true => 0,
            false => free_host_bytes().map_or(usize::MAX, |free| free - free / SYSTEM_SHARE),
        }
    }

    fn allocate_pinned(&self, bytes: usize) -> Result<Buffer> {
        memory::allocate_pinned(&self.stream, bytes)
    }

    fn fill(&self, to: Address, byte: u8, bytes: usize) -> Result<()> {
        // SAFETY: it touches no host memory, and the driver refuses a range outside its allocations.
        unsafe { result::memset_d8_async(to, byte, bytes, self.stream.enter()?) }
            .map_err(failed_to("fill memory"))
    }

    fn write(&self, to: Address, data: &[u8]) -> Result<()> {
        self.staging().write(to, data)
    }

    fn copy(&self, to: Address, from: Address, bytes: usize) -> Result<()> {
        // SAFETY: both ranges are of buffers. The driver tells pinned ones and a peer's by their addresses.
        unsafe { sys::cuMemcpyAsync(to, from, bytes, self.stream.enter()?) }
            .result()
            .map_err(failed_to("copy within the GPU"))
    }

    fn read(&self, from: Address, data: &mut [u8]) -> Result<()> {
        self.staging().read(from, data)
    }

    fn read_before(
        &self,
        from: Address,
        data: &mut [u8],
        queue: &mut dyn FnMut() -> Result<()>,
    ) -> Result<()> {
        self.staging().request(from, data.len())?;
        queue()?;
        self.staging().collect(data)
    }

    fn wait(&self) -> Result<()> {
        self.stream.wait()
    }

    fn peer(&self) -> Option<&dyn Peer> {
        Some(&self.peer)
    }

    fn compile(&self, sources: &[&Source], report: &dyn Report) -> Vec<Result<Function>> {
        // Equal sources share one module, and so one copy of their code in the card's caches.
        let mut loaded: HashMap<&Source, Function> = HashMap::new();
        let mut load = |source, cubin: Cubin| {
            if let Some(function) = loaded.get(source) {
                return Ok(function.clone());
            }
            let function = launch::load(&self.stream, source, &cubin)?;
            loaded.insert(source, function.clone());
            Ok(function)
        };
        let cubins = self.compiler.compile(sources, &self.info.arch, report);
        (sources.iter().zip(cubins))
            .map(|(&source, cubin)| load(source, cubin?))
            .collect()
    }

    fn compiler(&self) -> Option<&Compiler> {
        Some(&self.compiler)
    }

    fn launch(&self, launches: &[Launch]) -> Result<()> {
        launch::queue(self.stream.enter()?, launches, self.overlaps())
    }

    fn record(&self, launches: &[Launch]) -> Result<Box<dyn Recording>> {
        Ok(Box::new(Recorded::new(
            &self.stream,
            launches,
            self.overlaps(),
        )?))
    }
}
