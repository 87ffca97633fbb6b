//! A device that can also say when each kernel of a graph ran, by the card's own clock.
//!
//! Events between the kernels would end their overlap. So while it traces, it replays a twin of each
//! graph whose kernels note their own times.

use std::cell::{OnceCell, RefCell};
use std::rc::Rc;
use std::sync::Arc;

use super::{Address, Buffer, Device, DeviceInfo, Function, Launch, Recording};
use crate::codegen::Source;
use crate::error::Result;
use crate::report::{Report, Silent};

/// One kernel's run, in nanoseconds of the card's clock.
#[derive(Clone)]
pub struct Span {
    pub source: Arc<Source>,
    pub began: u64,
    /// When the kernel before had finished, so that this one could read its inputs.
    pub ready: u64,
    pub ended: u64,
}

#[derive(Clone)]
pub struct Tracer(Rc<Shared>);

struct Shared {
    device: Rc<dyn Device>,
    stopwatch: String,
    /// The spans of each replay, while tracing.
    replays: RefCell<Option<Vec<Vec<Span>>>>,
    /// Plain launches, while those are traced. They run as one graph when their results are awaited.
    held: RefCell<Option<Vec<Launch>>>,
}

/// What this device's functions hold.
struct Handle {
    plain: Function,
    source: Arc<Source>,
}

fn handle(launch: &Launch) -> &Handle {
    let handle = launch.function.handle.downcast_ref();
    handle.expect("a tracer runs only functions that it compiled")
}

fn plain(launches: &[Launch]) -> Vec<Launch> {
    let unwrap = |launch: &Launch| Launch {
        function: handle(launch).plain.clone(),
        ..launch.clone()
    };
    launches.iter().map(unwrap).collect()
}

impl Tracer {
    /// `stopwatch` is the text that [`Source::with_stopwatch`] needs.
    pub fn new(device: Rc<dyn Device>, stopwatch: String) -> Self {
        Self(Rc::new(Shared {
            device,
            stopwatch,
            replays: RefCell::new(None),
            held: RefCell::new(None),
        }))
    }

    /// The spans of each graph that `work` replays.
    pub fn trace(&self, work: impl FnOnce() -> Result<()>) -> Result<Vec<Vec<Span>>> {
        self.0.replays.replace(Some(Vec::new()));
        let outcome = work();
        let replays = self.0.replays.take().unwrap_or_default();
        outcome.map(|()| replays)
    }

    /// The same for work that launches its kernels one by one, and then waits.
    pub fn trace_launches(&self, work: impl FnOnce() -> Result<()>) -> Result<Vec<Vec<Span>>> {
        self.0.held.replace(Some(Vec::new()));
        let replays = self.trace(work);
        self.0.held.take();
        replays
    }

    fn run_held(&self) -> Result<()> {
        match self.0.held.borrow_mut().as_mut().map(std::mem::take) {
            Some(launches) if !launches.is_empty() => self.record(&launches)?.replay(),
            _ => Ok(()),
        }
    }
}

struct TracedGraph {
    shared: Rc<Shared>,
    launches: Vec<Launch>,
    plain: Box<dyn Recording>,
    /// With three words for each launch.
    twin: OnceCell<(Box<dyn Recording>, Buffer)>,
}

impl TracedGraph {
    fn twin(&self) -> Result<&(Box<dyn Recording>, Buffer)> {
        if let Some(twin) = self.twin.get() {
            return Ok(twin);
        }
        let Shared {
            device, stopwatch, ..
        } = &*self.shared;
        let words = device.allocate(24 * self.launches.len())?;
        let sources: Vec<Source> = self
            .launches
            .iter()
            .map(|it| handle(it).source.with_stopwatch(stopwatch))
            .collect();
        let functions = device.compile(&sources.iter().collect::<Vec<_>>(), &Silent);
        let launches = (self
            .launches
            .iter()
            .zip(functions)
            .zip((words.address..).step_by(24)))
        .map(|((launch, function), words)| {
            let arguments = [&[words], &launch.arguments[..]].concat();
            Ok(Launch {
                function: function?,
                blocks: launch.blocks,
                arguments,
            })
        });
        let graph = device.record(&launches.collect::<Result<Vec<_>>>()?)?;
        Ok(self.twin.get_or_init(|| (graph, words)))
    }
}

impl Recording for TracedGraph {
    fn replay(&self) -> Result<()> {
        let mut replays = self.shared.replays.borrow_mut();
        let Some(replays) = replays.as_mut() else {
            return self.plain.replay();
        };
        if let Some(times) = self.plain.boundaries() {
            let span = |(launch, times): (&Launch, &[u64])| Span {
                source: handle(launch).source.clone(),
                began: times[0],
                ready: times[0],
                ended: times[1],
            };
            replays.push(
                self.launches
                    .iter()
                    .zip(times?.windows(2))
                    .map(span)
                    .collect(),
            );
            return Ok(());
        }
        let (device, (graph, buffer)) = (&self.shared.device, self.twin()?);
        device.fill(buffer.address, 0xFF, buffer.bytes)?;
        graph.replay()?;
        let mut words = vec![[0u64; 3]; self.launches.len()];
        device.read(buffer.address, bytemuck::cast_slice_mut(&mut words))?;
        let span = |(launch, [began, ready, ended]): (&Launch, [u64; 3])| Span {
            source: handle(launch).source.clone(),
            began,
            ready: ready.min(!ended),
            ended: !ended,
        };
        replays.push(self.launches.iter().zip(words).map(span).collect());
        Ok(())
    }

    fn time(&self) -> Result<f64> {
        self.plain.time()
    }
}

impl Device for Tracer {
    fn info(&self) -> &DeviceInfo {
        self.0.device.info()
    }

    fn free_bytes(&self) -> Result<usize> {
        self.0.device.free_bytes()
    }

    fn allocate(&self, bytes: usize) -> Result<Buffer> {
        self.0.device.allocate(bytes)
    }

    fn operand_bytes(&self) -> usize {
        self.0.device.operand_bytes()
    }

    fn pinnable_bytes(&self) -> usize {
        self.0.device.pinnable_bytes()
    }

    fn allocate_pinned(&self, bytes: usize) -> Result<Buffer> {
        self.0.device.allocate_pinned(bytes)
    }

    fn allocate_parts(&self, sizes: &[usize]) -> Result<Buffer> {
        self.0.device.allocate_parts(sizes)
    }

    fn fill(&self, to: Address, byte: u8, bytes: usize) -> Result<()> {
        self.0.device.fill(to, byte, bytes)
    }

    fn write(&self, to: Address, data: &[u8]) -> Result<()> {
        self.0.device.write(to, data)
    }

    fn copy(&self, to: Address, from: Address, bytes: usize) -> Result<()> {
        self.0.device.copy(to, from, bytes)
    }

    fn read(&self, from: Address, data: &mut [u8]) -> Result<()> {
        self.run_held()?;
        self.0.device.read(from, data)
    }

    fn wait(&self) -> Result<()> {
        self.run_held()?;
        self.0.device.wait()
    }

    fn compile(&self, sources: &[&Source], report: &dyn Report) -> Vec<Result<Function>> {
        let wrap = |(&source, plain): (&&Source, Result<Function>)| {
            let (plain, source) = (plain?, Arc::new(source.clone()));
            Ok(Function {
                spilled_bytes: plain.spilled_bytes,
                handle: Arc::new(Handle { plain, source }),
            })
        };
        sources
            .iter()
            .zip(self.0.device.compile(sources, report))
            .map(wrap)
            .collect()
    }

    fn launch(&self, launches: &[Launch]) -> Result<()> {
        if let Some(held) = self.0.held.borrow_mut().as_mut() {
            held.extend_from_slice(launches);
            return Ok(());
        }
        self.0.device.launch(&plain(launches))
    }

    fn record(&self, launches: &[Launch]) -> Result<Box<dyn Recording>> {
        Ok(Box::new(TracedGraph {
            shared: self.0.clone(),
            launches: launches.to_vec(),
            plain: self.0.device.record(&plain(launches))?,
            twin: OnceCell::new(),
        }))
    }
}
