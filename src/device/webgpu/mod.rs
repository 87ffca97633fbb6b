//! A WebGPU adapter as a [`Device`]: any GPU that Vulkan, Metal or DirectX 12 reaches.

mod budget;
mod dispatch;
mod graph;
mod memory;
mod open;
mod shader;
mod tally;

use std::collections::HashMap;
use std::fmt::Display;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, Weak};

use rayon::prelude::*;
use wgpu::{BufferUsages, ErrorFilter};

use super::{Address, Buffer, Device, DeviceInfo, Function, Launch, Recording};
use crate::codegen::Source;
use crate::error::{Error, Result};
use crate::report::Report;
use crate::spec::Arch;
use budget::DriverBudget;
use dispatch::Dispatch;
use graph::Recorded;
use memory::{Memory, Window, lock};
use shader::Shader;
use tally::{Counted, Tally};

#[cfg(test)]
pub use open::preference;
pub use open::{adapters, find_adapter};
pub use shader::validate_wgsl;

/// A long list is submitted in parts, since a system resets a GPU that one keeps for seconds.
const LAUNCHES_AT_ONCE: usize = 16;

/// Clones share everything.
#[derive(Clone)]
pub struct Adapter(Arc<Shared>);

struct Shared {
    context: Context,
    info: DeviceInfo,
    limits: wgpu::Limits,
    memory: Memory,
    budget: DriverBudget,
    /// The budget's bytes, or what the user allows beyond them.
    most_bytes: AtomicUsize,
    tally: Arc<Tally>,
    /// Until a timestamp is unsound.
    has_timers: AtomicBool,
    /// Stand-ins for a null operand that is written, and for one that is read.
    nothing: [Window; 2],
    shaders: Mutex<HashMap<Source, Weak<Shader>>>,
}

/// wgpu's handles, with its errors turned into kgen's.
#[derive(Clone)]
struct Context {
    device: wgpu::Device,
    queue: wgpu::Queue,
    name: String,
}

impl Context {
    fn failure(&self, action: &str, error: &dyn Display) -> Error {
        Error::Device(format!("{} failed to {action}: {error}", self.name))
    }

    /// wgpu panics on any error that no scope catches.
    fn attempt<T>(&self, action: &str, work: impl FnOnce() -> T) -> Result<T> {
        use ErrorFilter::{Internal, OutOfMemory, Validation};
        let scopes = [Validation, Internal, OutOfMemory].map(|it| self.device.push_error_scope(it));
        let outcome = work();
        let errors = scopes
            .into_iter()
            .rev()
            .map(|it| pollster::block_on(it.pop()));
        match errors.fold(None, Option::or) {
            Some(error) => Err(self.failure(action, &error)),
            None => Ok(outcome),
        }
    }

    fn buffer(&self, bytes: usize, usage: BufferUsages) -> wgpu::Buffer {
        self.device.create_buffer(&wgpu::BufferDescriptor {
            label: None,
            size: bytes as u64,
            usage,
            mapped_at_creation: false,
        })
    }

    fn constants(&self, words: &[u32], usage: BufferUsages) -> Result<wgpu::Buffer> {
        self.attempt("take a kernel's constants", || {
            let buffer = self.buffer(size_of_val(words), usage | BufferUsages::COPY_DST);
            (self.queue).write_buffer(&buffer, 0, bytemuck::cast_slice(words));
            buffer
        })
    }

    fn encode(
        &self,
        action: &str,
        work: impl FnOnce(&mut wgpu::CommandEncoder),
    ) -> Result<wgpu::CommandBuffer> {
        self.attempt(action, || {
            let mut encoder = self.device.create_command_encoder(&Default::default());
            work(&mut encoder);
            encoder.finish()
        })
    }

    fn queue_up(&self, commands: wgpu::CommandBuffer) -> Result<()> {
        self.attempt("queue its work", || self.queue.submit([commands]))?;
        Ok(())
    }

    fn submit(&self, action: &str, work: impl FnOnce(&mut wgpu::CommandEncoder)) -> Result<()> {
        self.queue_up(self.encode(action, work)?)
    }

    /// Waits for what has been submitted.
    fn wait(&self) -> Result<()> {
        // No error scope catches the loss of the device, at which wgpu panics.
        let poll = AssertUnwindSafe(|| self.device.poll(wgpu::PollType::wait_indefinitely()));
        let lost = |_| self.failure("finish its work", &"the driver reset it; use --device cpu");
        let outcome = catch_unwind(poll).map_err(lost)?;
        (outcome.map(drop)).map_err(|error| self.failure("finish its work", &error))
    }

    /// Waits for writes too, which wgpu holds back until the next submission.
    fn finish(&self) -> Result<()> {
        self.attempt("queue its work", || self.queue.submit([]))?;
        self.wait()
    }
}

impl Adapter {
    /// With all that `adapter` offers, or only as much of that as `arch` has.
    pub fn open(adapter: &wgpu::Adapter, arch: Option<&Arch>) -> Result<Self> {
        Self::open_within(adapter, adapter.limits(), arch)
    }

    pub fn open_within(
        adapter: &wgpu::Adapter,
        limits: wgpu::Limits,
        arch: Option<&Arch>,
    ) -> Result<Self> {
        let budget = DriverBudget::of(adapter);
        let (device, queue) = open::request(adapter, limits, budget)?;
        let mut info = open::describe(&device, open::matrix_side(adapter));
        if let Some(arch) = arch {
            if let Some(feature) = arch.features.iter().find(|it| !info.arch.has(it)) {
                return Err(Error::Device(format!("{} lacks {feature}", info.name)));
            }
            if arch.has("matrices")
                && info.arch.has("small_matrices")
                && !arch.has("small_matrices")
            {
                return Err(Error::Device(format!(
                    "{} has only cooperative matrices of 8 by 8; add +small_matrices to --arch",
                    info.name
                )));
            }
            info.arch = arch.clone();
        }
        Self::new(&device, &queue, info, budget)
    }

    /// On a caller's device, whose settings stay as they are.
    pub fn beside(device: &wgpu::Device, queue: &wgpu::Queue) -> Result<Self> {
        let budget = DriverBudget::guess(&device.limits());
        Self::new(device, queue, open::describe(device, None), budget)
    }

    fn new(
        device: &wgpu::Device,
        queue: &wgpu::Queue,
        info: DeviceInfo,
        budget: DriverBudget,
    ) -> Result<Self> {
        let context = Context {
            device: device.clone(),
            queue: queue.clone(),
            name: info.name.clone(),
        };
        let nothing = |()| Window::whole(context.buffer(16, BufferUsages::STORAGE));
        let tally = Arc::new(Tally::new(&context)?);
        Ok(Self(Arc::new(Shared {
            nothing: context.attempt("allocate", || [(); 2].map(nothing))?,
            memory: Memory::new(context.clone(), tally.clone(), budget.needs_mapping),
            budget,
            most_bytes: budget.bytes.into(),
            tally,
            has_timers: device
                .features()
                .contains(wgpu::Features::TIMESTAMP_QUERY)
                .into(),
            limits: device.limits(),
            shaders: Mutex::default(),
            context,
            info,
        })))
    }

    /// Takes the user's word for `bytes` of memory, where kgen has only a lower estimate, and gives that.
    pub fn raise_estimate(&self, bytes: usize) -> Option<usize> {
        let budget = Some(self.0.budget).filter(|it| !it.is_firm && it.bytes < bytes)?;
        self.0.most_bytes.store(bytes, Ordering::Relaxed);
        Some(budget.bytes)
    }

    /// Whether its timestamps work. If not, recordings are timed by the wall clock.
    pub fn try_timers(&self) -> Result<bool> {
        Ok(Recorded::new(self, Vec::new()).stamps(false)?.is_some())
    }

    /// Gives addresses to a caller's buffer, for as long as the result lives.
    pub fn adopt(&self, buffer: &wgpu::Buffer) -> Buffer {
        self.0.memory.adopt(buffer)
    }

    /// Adds the launches to a caller's pass.
    pub fn encode(&self, launches: &[Launch], pass: &mut wgpu::ComputePass) -> Result<()> {
        let dispatches = self.dispatches(launches)?;
        dispatches.iter().for_each(|it| it.encode(pass));
        Ok(())
    }

    fn pass(&self, dispatches: &[Dispatch]) -> Result<Counted> {
        let work = |pass: &mut wgpu::ComputePass| dispatches.iter().for_each(|it| it.encode(pass));
        self.0.tally.encode("run its kernels", None, work, |_| {})
    }

    fn shader(&self, source: &Source) -> Result<Arc<Shader>> {
        if let Some(shader) = lock(&self.0.shaders).get(source).and_then(Weak::upgrade) {
            return Ok(shader);
        }
        let shader = Arc::new(Shader::new(&self.0.context, source)?);
        let mut shaders = lock(&self.0.shaders);
        shaders.retain(|_, shader| shader.strong_count() > 0);
        shaders.insert(source.clone(), Arc::downgrade(&shader));
        Ok(shader)
    }
}

impl Device for Adapter {
    fn info(&self) -> &DeviceInfo {
        &self.0.info
    }

    fn free_bytes(&self) -> Result<usize> {
        let all = self.0.most_bytes.load(Ordering::Relaxed);
        Ok(all.saturating_sub(self.0.memory.used_bytes()))
    }

    fn operand_bytes(&self) -> usize {
        self.0.memory.window_bytes
    }

    fn allocate(&self, bytes: usize) -> Result<Buffer> {
        self.0.memory.allocate(&[bytes])
    }

    fn allocate_parts(&self, sizes: &[usize]) -> Result<Buffer> {
        self.0.memory.allocate(sizes)
    }

    fn fill(&self, to: Address, byte: u8, bytes: usize) -> Result<()> {
        self.0.memory.fill(to, byte, bytes)
    }

    fn write(&self, to: Address, data: &[u8]) -> Result<()> {
        self.0.memory.write(to, data)
    }

    fn copy(&self, to: Address, from: Address, bytes: usize) -> Result<()> {
        self.0.memory.copy(to, from, bytes)
    }

    fn read(&self, from: Address, data: &mut [u8]) -> Result<()> {
        self.0.memory.read(from, data)
    }

    /// Only a read finds work that did not finish.
    fn wait(&self) -> Result<()> {
        let word = Window::whole(self.0.tally.finished.clone());
        self.0.memory.read_run(&word, &mut [0; 4])
    }

    fn compile(&self, sources: &[&Source], report: &dyn Report) -> Vec<Result<Function>> {
        let (done, all) = (AtomicU64::new(0), sources.len() as u64);
        let compile = |source: &&Source| {
            let shader = self.shader(source);
            report.progress("compiling", done.fetch_add(1, Ordering::Relaxed) + 1, all);
            Ok(Function {
                handle: shader?,
                spilled_bytes: 0,
            })
        };
        sources.par_iter().map(compile).collect()
    }

    fn launch(&self, launches: &[Launch]) -> Result<()> {
        for some in launches.chunks(LAUNCHES_AT_ONCE) {
            self.0.tally.queue_up(self.pass(&self.dispatches(some)?)?)?;
        }
        Ok(())
    }

    fn record(&self, launches: &[Launch]) -> Result<Box<dyn Recording>> {
        Ok(Box::new(Recorded::new(self, self.dispatches(launches)?)))
    }
}
