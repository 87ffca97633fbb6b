//! A kernel that is compiled for the host, and its launch.

use std::ffi::CStr;

use libloading::Library;

use super::memory::{Heap, Region};
use super::toolchain::Toolchain;
use crate::codegen::Source;
use crate::device::Launch;
use crate::error::{Error, Result};
use crate::spec::Arch;

const MAX_THREADS: u32 = 1024;

/// As `emulated::Kernel` in prelude.h.
#[derive(Clone, Copy)]
#[repr(C)]
struct Exported {
    enter: unsafe extern "C" fn(*const u64),
    parameters: u32,
    thread_limit: u32,
}

/// As `Grid` in runtime.cpp.
#[repr(C)]
struct Grid {
    enter: unsafe extern "C" fn(*const u64),
    arguments: *const u64,
    blocks: u32,
    threads: u32,
    shared: *mut u8,
    shared_bytes: u64,
    fault: [u8; 256],
}

pub struct Kernel {
    name: String,
    threads: u32,
    shared_bytes: usize,
    exported: Exported,
    run_grid: unsafe extern "C" fn(*mut Grid),
    _library: Library,
}

impl Kernel {
    pub fn compile(source: &Source, arch: &Arch, toolchain: &Toolchain) -> Result<Self> {
        let library = toolchain.load(source)?;
        let missing = |error| {
            Error::Compile(format!(
                "the emulator's cache is damaged ({error}); delete it"
            ))
        };
        // SAFETY: prelude.h and runtime.cpp export these names with these types.
        let (exported, run_grid) = unsafe {
            let exported = library.get::<*const Exported>("emulated_kernel");
            let run_grid = toolchain.runtime.get("run_grid");
            (**exported.map_err(missing)?, *run_grid.map_err(missing)?)
        };
        let kernel = Self {
            name: source.name.clone(),
            threads: source.threads,
            shared_bytes: source.shared_bytes,
            exported,
            run_grid,
            _library: library,
        };
        let thread_limit = exported.thread_limit.min(MAX_THREADS);
        if !(1..=thread_limit).contains(&source.threads) {
            let threads = source.threads;
            return Err(kernel.fault(&format!("{threads} threads, of at most {thread_limit}")));
        }
        if source.shared_bytes > arch.shared_bytes_per_block {
            return Err(kernel.fault(&format!(
                "{} bytes of shared memory, of at most {}",
                source.shared_bytes, arch.shared_bytes_per_block
            )));
        }
        Ok(kernel)
    }

    pub fn run(&self, launch: &Launch, heap: &Heap) -> Result<()> {
        let (given, parameters) = (launch.arguments.len(), self.exported.parameters);
        if given != parameters as usize {
            return Err(self.fault(&format!("{given} arguments for {parameters} parameters")));
        }
        if !(1..=i32::MAX as u32).contains(&launch.blocks) {
            return Err(self.fault(&format!("a grid of {} blocks", launch.blocks)));
        }
        let shared = Region::new(self.shared_bytes)?;
        let mut grid = Grid {
            enter: self.exported.enter,
            arguments: launch.arguments.as_ptr(),
            blocks: launch.blocks,
            threads: self.threads,
            shared: shared.start,
            shared_bytes: shared.bytes as u64,
            fault: [0; 256],
        };
        // SAFETY: the arguments match the kernel. Its addresses are trusted as far as the guards go.
        unsafe { (self.run_grid)(&mut grid) };

        let mut regions = heap.regions.values().chain([&shared]);
        let overrun = regions.find(|region| region.repair_slack());
        let fault = CStr::from_bytes_until_nul(&grid.fault).expect("snprintf ends its text");
        match overrun {
            _ if !fault.is_empty() => Err(self.fault(&fault.to_string_lossy())),
            Some(Region { bytes, .. }) => Err(self.fault(&format!(
                "a write out of bounds, just past a buffer of {bytes} bytes"
            ))),
            None => Ok(()),
        }
    }

    fn fault(&self, what: &str) -> Error {
        Error::Device(format!("kernel {}: {what}", self.name))
    }
}
