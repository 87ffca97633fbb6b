//! A device that can also say when each kernel of a graph ran, by the card's own clock.
//!
//! Events between the kernels would end their overlap. So while it traces, it runs *timed* copies
//! of the kernels, which note their own times.

use std::cell::{Cell, OnceCell, RefCell};
use std::rc::Rc;
use std::sync::{Arc, OnceLock};

use super::{Address, Buffer, Device, DeviceInfo, Function, Launch, Peer, Recording};
use crate::codegen::Source;
use crate::error::{Error, Result};
use crate::report::{Report, Silent};

/// The most kernels between two waits of the host.
const MOST_SPANS: usize = 1 << 16;

/// What a timed copy notes: the times of a [`Span`], with the last one inverted.
type Noted = [u64; 3];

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
    /// Where the timed copies note their times.
    times: Buffer,
    /// The spans of each step, while tracing.
    steps: RefCell<Option<Vec<Vec<Span>>>>,
    traces_launches: Cell<bool>,
    /// The traced launches since the host last waited. They make one step.
    pending: RefCell<Vec<Launch>>,
    /// The card waited in the middle of this step while timed copies were compiled, so its times say nothing.
    stalled: Cell<bool>,
}

/// What this device's functions hold.
struct Handle {
    plain: Function,
    source: Arc<Source>,
    timed: OnceLock<Function>,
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
    pub fn new(device: Rc<dyn Device>, stopwatch: String) -> Result<Self> {
        let times = device.allocate(MOST_SPANS * size_of::<Noted>())?;
        device.fill(times.address, 0xFF, times.bytes)?;
        Ok(Self(Rc::new(Shared {
            device,
            stopwatch,
            times,
            steps: RefCell::new(None),
            traces_launches: Cell::new(false),
            pending: RefCell::default(),
            stalled: Cell::new(false),
        })))
    }

    /// From now on each replay of a graph is a step. With `launches`, so are the kernels that are
    /// launched one by one between two waits.
    pub fn start(&self, launches: bool) {
        self.0.steps.replace(Some(Vec::new()));
        self.0.traces_launches.set(launches);
    }

    /// The spans of each step since [`Self::start`].
    pub fn stop(&self) -> Vec<Vec<Span>> {
        self.0.traces_launches.set(false);
        self.0.steps.take().unwrap_or_default()
    }

    fn end_step(&self) -> Result<()> {
        match &self.0.pending.take()[..] {
            [] => Ok(()),
            launches if self.has_timed_copies() => self.0.collect(launches),
            launches => self.record(launches)?.replay(),
        }
    }

    /// Launches that are held back must not see what comes after them.
    fn catch_up(&self) -> Result<()> {
        match self.has_timed_copies() {
            true => Ok(()),
            false => self.end_step(),
        }
    }

    /// WGSL has no clock, so there a step's launches are held back, and timed as one graph.
    fn has_timed_copies(&self) -> bool {
        !self.info().arch.is_wgsl()
    }
}

impl Shared {
    /// The same launches of the timed copies, which note their times from the place with the index `first`.
    fn timed_launches(&self, launches: &[Launch], first: usize) -> Result<Vec<Launch>> {
        if first + launches.len() > MOST_SPANS {
            let message = format!("a traced step has at most {MOST_SPANS} kernels; shorten it");
            return Err(Error::Usage(message));
        }
        let lacking = launches.iter().map(handle);
        let lacking = Vec::from_iter(lacking.filter(|it| it.timed.get().is_none()));
        if !lacking.is_empty() {
            self.stalled.set(first > 0);
            let timed = |it: &&Handle| it.source.with_stopwatch(&self.stopwatch);
            let sources = Vec::from_iter(lacking.iter().map(timed));
            let functions = self.device.compile(&Vec::from_iter(&sources), &Silent);
            for (handle, function) in lacking.into_iter().zip(functions) {
                handle.timed.set(function?).ok();
            }
        }
        let timed = |(launch, index): (&Launch, usize)| {
            let place = self.times.address + (index * size_of::<Noted>()) as u64;
            Launch {
                function: handle(launch).timed.get().expect("it is compiled").clone(),
                blocks: launch.blocks,
                arguments: [&[place], &launch.arguments[..]].concat(),
            }
        };
        Ok(launches.iter().zip(first..).map(timed).collect())
    }

    /// Waits for the timed copies of `launches`, and makes a step of their times.
    fn collect(&self, launches: &[Launch]) -> Result<()> {
        let mut noted = vec![Noted::default(); launches.len()];
        (self.device).read(self.times.address, bytemuck::cast_slice_mut(&mut noted))?;
        (self.device).fill(self.times.address, 0xFF, size_of_val(&noted[..]))?;
        let times = |[began, ready, ended]: Noted| [began, ready.min(!ended), !ended];
        if !self.stalled.take() {
            self.add_step(launches, noted.into_iter().map(times));
        }
        Ok(())
    }

    fn add_step(&self, launches: &[Launch], times: impl Iterator<Item = [u64; 3]>) {
        let span = |(launch, [began, ready, ended]): (&Launch, [u64; 3])| Span {
            source: handle(launch).source.clone(),
            began,
            ready,
            ended,
        };
        if let Some(steps) = self.steps.borrow_mut().as_mut() {
            steps.push(launches.iter().zip(times).map(span).collect());
        }
    }
}

struct TracedGraph {
    shared: Rc<Shared>,
    launches: Vec<Launch>,
    plain: Box<dyn Recording>,
    timed: OnceCell<Box<dyn Recording>>,
}

impl Recording for TracedGraph {
    fn replay(&self) -> Result<()> {
        let (shared, launches) = (&self.shared, &self.launches);
        if shared.steps.borrow().is_none() {
            return self.plain.replay();
        }
        if let Some(times) = self.plain.boundaries() {
            shared.add_step(launches, times?.windows(2).map(|it| [it[0], it[0], it[1]]));
            return Ok(());
        }
        let timed = match self.timed.get() {
            Some(timed) => timed,
            None => {
                let timed = shared.device.record(&shared.timed_launches(launches, 0)?)?;
                self.timed.get_or_init(|| timed)
            }
        };
        timed.replay()?;
        shared.collect(launches)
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
        self.catch_up()?;
        self.0.device.fill(to, byte, bytes)
    }

    fn write(&self, to: Address, data: &[u8]) -> Result<()> {
        self.catch_up()?;
        self.0.device.write(to, data)
    }

    fn copy(&self, to: Address, from: Address, bytes: usize) -> Result<()> {
        self.catch_up()?;
        self.0.device.copy(to, from, bytes)
    }

    fn read(&self, from: Address, data: &mut [u8]) -> Result<()> {
        self.end_step()?;
        self.0.device.read(from, data)
    }

    fn wait(&self) -> Result<()> {
        self.end_step()?;
        self.0.device.wait()
    }

    fn peer(&self) -> Option<&dyn Peer> {
        self.0.device.peer()
    }

    fn compile(&self, sources: &[&Source], report: &dyn Report) -> Vec<Result<Function>> {
        let wrap = |(&source, plain): (&&Source, Result<Function>)| {
            let (plain, source) = (plain?, Arc::new(source.clone()));
            Ok(Function {
                spilled_bytes: plain.spilled_bytes,
                handle: Arc::new(Handle {
                    plain,
                    source,
                    timed: OnceLock::new(),
                }),
            })
        };
        sources
            .iter()
            .zip(self.0.device.compile(sources, report))
            .map(wrap)
            .collect()
    }

    fn launch(&self, launches: &[Launch]) -> Result<()> {
        if !self.0.traces_launches.get() {
            return self.0.device.launch(&plain(launches));
        }
        let mut pending = self.0.pending.borrow_mut();
        if self.has_timed_copies() {
            (self.0.device).launch(&self.0.timed_launches(launches, pending.len())?)?;
        }
        pending.extend_from_slice(launches);
        Ok(())
    }

    fn record(&self, launches: &[Launch]) -> Result<Box<dyn Recording>> {
        Ok(Box::new(TracedGraph {
            shared: self.0.clone(),
            launches: launches.to_vec(),
            plain: self.0.device.record(&plain(launches))?,
            timed: OnceCell::new(),
        }))
    }
}
