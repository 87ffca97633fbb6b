//! A device of which only part of the memory may be used.

use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::{Address, Buffer, Device, DeviceInfo, Function, Launch, Peer, Recording};
use crate::codegen::Source;
use crate::error::{Error, Result};
use crate::jit::Compiler;
use crate::report::Report;

/// What the driver keeps for a context, which it does not tell: mostly a stack for each thread that
/// the card can hold. This comes to 0.6 GB on an H100.
const CONTEXT_BYTES: usize = 256 << 20;
const CONTEXT_BYTES_PER_SM: usize = 2560 << 10;

pub struct Limited {
    device: Rc<dyn Device>,
    /// What may still be allocated.
    left: Arc<AtomicUsize>,
}

/// Gives a buffer's bytes back when it is freed.
struct Loan {
    buffer: Buffer,
    left: Arc<AtomicUsize>,
}

impl Drop for Loan {
    fn drop(&mut self) {
        self.left.fetch_add(self.buffer.bytes, Relaxed);
    }
}

impl Limited {
    /// `bytes` are for the whole process, the driver's part included.
    pub fn new(device: Rc<dyn Device>, bytes: usize) -> Self {
        let left = bytes.saturating_sub(Self::driver_bytes(device.info()));
        Self {
            device,
            left: Arc::new(left.into()),
        }
    }

    pub fn driver_bytes(info: &DeviceInfo) -> usize {
        Self::context_bytes(info.sms)
    }

    /// The same for a card of so many multiprocessors.
    pub fn context_bytes(sms: usize) -> usize {
        CONTEXT_BYTES + sms * CONTEXT_BYTES_PER_SM
    }

    fn lend(&self, bytes: usize, allocate: impl FnOnce() -> Result<Buffer>) -> Result<Buffer> {
        if bytes > self.left.load(Relaxed) {
            return Err(Error::Device(format!(
                "{:.1} MB more are needed on the GPU, and --gpu-memory leaves {:.1} MB; raise it",
                bytes as f64 / 1e6,
                self.left.load(Relaxed) as f64 / 1e6
            )));
        }
        let buffer = allocate()?;
        let left = self.left.clone();
        left.store(left.load(Relaxed).saturating_sub(buffer.bytes), Relaxed);
        Ok(Buffer {
            address: buffer.address,
            bytes: buffer.bytes,
            _owner: Box::new(Loan { buffer, left }),
        })
    }
}

impl Device for Limited {
    fn info(&self) -> &DeviceInfo {
        self.device.info()
    }

    fn free_bytes(&self) -> Result<usize> {
        Ok(self.device.free_bytes()?.min(self.left.load(Relaxed)))
    }

    fn allocate(&self, bytes: usize) -> Result<Buffer> {
        self.lend(bytes, || self.device.allocate(bytes))
    }

    fn allocate_parts(&self, sizes: &[usize]) -> Result<Buffer> {
        self.lend(sizes.iter().sum(), || self.device.allocate_parts(sizes))
    }

    fn operand_bytes(&self) -> usize {
        self.device.operand_bytes()
    }

    fn pinnable_bytes(&self) -> usize {
        self.device.pinnable_bytes()
    }

    fn allocate_pinned(&self, bytes: usize) -> Result<Buffer> {
        self.device.allocate_pinned(bytes)
    }

    fn fill(&self, to: Address, byte: u8, bytes: usize) -> Result<()> {
        self.device.fill(to, byte, bytes)
    }

    fn write(&self, to: Address, data: &[u8]) -> Result<()> {
        self.device.write(to, data)
    }

    fn copy(&self, to: Address, from: Address, bytes: usize) -> Result<()> {
        self.device.copy(to, from, bytes)
    }

    fn read(&self, from: Address, data: &mut [u8]) -> Result<()> {
        self.device.read(from, data)
    }

    fn read_before(
        &self,
        from: Address,
        data: &mut [u8],
        queue: &mut dyn FnMut() -> Result<()>,
    ) -> Result<()> {
        self.device.read_before(from, data, queue)
    }

    fn wait(&self) -> Result<()> {
        self.device.wait()
    }

    fn peer(&self) -> Option<&dyn Peer> {
        self.device.peer()
    }

    fn compile(&self, sources: &[&Source], report: &dyn Report) -> Vec<Result<Function>> {
        self.device.compile(sources, report)
    }

    fn compiler(&self) -> Option<&Compiler> {
        self.device.compiler()
    }

    fn launch(&self, launches: &[Launch]) -> Result<()> {
        self.device.launch(launches)
    }

    fn record(&self, launches: &[Launch]) -> Result<Box<dyn Recording>> {
        self.device.record(launches)
    }
}
