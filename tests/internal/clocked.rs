//! A device with a scripted clock, and a log of what it launches.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::rc::Rc;
use std::sync::Arc;

use super::rig::Rig;
use crate::codegen::Source;
use crate::device::{Address, Buffer, Device, DeviceInfo, Function, Launch, Recording};
use crate::error::Result;
use crate::report::Report;

pub struct Clocked {
    device: Rc<dyn Device>,
    /// The microseconds of a graph, from the candidate of each of its launches.
    clock: fn(&[&str]) -> f64,
    /// By the address of the function's handle, which is kept so that no other takes it.
    sources: RefCell<HashMap<*const (), (Function, Source)>>,
    /// How often a graph was timed.
    pub timings: Rc<Cell<usize>>,
    /// The kernels that were launched outside of graphs.
    pub launched: RefCell<Vec<String>>,
}

impl Clocked {
    pub fn new(clock: fn(&[&str]) -> f64) -> Self {
        Self::around(Rig::emulated().device, clock)
    }

    pub fn around(device: Rc<dyn Device>, clock: fn(&[&str]) -> f64) -> Self {
        Self {
            device,
            launched: RefCell::default(),
            clock,
            sources: RefCell::default(),
            timings: Rc::default(),
        }
    }
}

fn address(function: &Function) -> *const () {
    Arc::as_ptr(&function.handle).cast()
}

struct Scripted {
    graph: Box<dyn Recording>,
    has_run: Cell<bool>,
    microseconds: f64,
    timings: Rc<Cell<usize>>,
}

impl Recording for Scripted {
    fn replay(&self) -> Result<()> {
        self.graph.replay()
    }

    fn time(&self) -> Result<f64> {
        // One run shows that it stays within its memory, and leaves what a real one would.
        if !self.has_run.replace(true) {
            self.replay()?;
        }
        self.timings.set(self.timings.get() + 1);
        Ok(self.microseconds)
    }
}

impl Device for Clocked {
    fn info(&self) -> &DeviceInfo {
        self.device.info()
    }
    fn free_bytes(&self) -> Result<usize> {
        self.device.free_bytes()
    }
    fn allocate(&self, bytes: usize) -> Result<Buffer> {
        self.device.allocate(bytes)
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
    fn wait(&self) -> Result<()> {
        self.device.wait()
    }
    fn launch(&self, launches: &[Launch]) -> Result<()> {
        let sources = self.sources.borrow();
        let name = |it: &Launch| sources[&address(&it.function)].1.name.clone();
        (self.launched.borrow_mut()).extend(launches.iter().map(name));
        self.device.launch(launches)
    }

    fn compile(&self, sources: &[&Source], report: &dyn Report) -> Vec<Result<Function>> {
        let mut functions = self.device.compile(sources, report);
        for (source, function) in sources.iter().zip(&mut functions) {
            let (Ok(function), (_, candidate)) = (function, source.title()) else {
                continue;
            };
            if candidate.starts_with("spills") {
                function.spilled_bytes = 128;
            }
            let known = (function.clone(), (*source).clone());
            (self.sources.borrow_mut()).insert(address(function), known);
        }
        functions
    }

    fn record(&self, launches: &[Launch]) -> Result<Box<dyn Recording>> {
        let sources = self.sources.borrow();
        let names = launches
            .iter()
            .map(|it| sources[&address(&it.function)].1.title().1);
        Ok(Box::new(Scripted {
            graph: self.device.record(launches)?,
            has_run: Cell::default(),
            microseconds: (self.clock)(&Vec::from_iter(names)),
            timings: self.timings.clone(),
        }))
    }
}
