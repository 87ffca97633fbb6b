//! A device with everything that kernels on it need: the emulator, or the card.

use std::collections::BTreeMap;
use std::path::Path;
use std::rc::Rc;
use std::sync::Arc;

use proptest::test_runner::{Config, RngAlgorithm, TestRng, TestRunner};

use super::emulator::Emulator;
use crate::check::Checker;
use crate::codegen::Generator;
use crate::device::{Card, Device};
use crate::jit::{cache_folder, digest};
use crate::report::Silent;
use crate::spec::{Specs, Variant};
use crate::tune::{Effort, SearchSpace, Store, Testbed, TuneOptions, Tuner};

pub struct Rig {
    pub specs: Specs,
    pub device: Rc<dyn Device>,
    pub generator: Generator,
}

impl Rig {
    pub fn new(specs: Specs, device: Rc<dyn Device>) -> Self {
        let generator = Generator::new(&specs, &device.info().arch).unwrap();
        Self {
            specs,
            device,
            generator,
        }
    }

    /// Few multiprocessors, so that small matrices give a block several tiles.
    pub fn emulated() -> Self {
        Self::emulated_with(Specs::load(None).unwrap())
    }

    pub fn emulated_with(specs: Specs) -> Self {
        let emulator = Emulator::new(specs.arch("sm_90a").unwrap(), 4);
        Self::new(specs, Rc::new(emulator))
    }

    pub fn emulating(arch: &str) -> Self {
        Self::emulating_on(arch, 4)
    }

    pub fn emulating_on(arch: &str, sms: usize) -> Self {
        let specs = Specs::load(None).unwrap();
        let emulator = Emulator::new(specs.arch(arch).unwrap(), sms);
        Self::new(specs, Rc::new(emulator))
    }

    /// Those for which the device has the features.
    pub fn variants(&self) -> impl Iterator<Item = &Arc<Variant>> {
        let arch = &self.device.info().arch;
        (self.specs.variants().iter()).filter(|it| it.features.iter().all(|it| arch.has(it)))
    }

    pub fn gpu() -> Self {
        Self::gpu_with(Specs::load(None).unwrap())
    }

    pub fn gpu_with(specs: Specs) -> Self {
        let card = Card::open(0, &specs, &cache_folder().unwrap(), false, None, &Silent).unwrap();
        Self::new(specs, Rc::new(card))
    }

    /// The card, within the features and limits of `arch`.
    pub fn gpu_as(arch: &str) -> Self {
        let specs = Specs::load(None).unwrap();
        let card = Card::open(0, &specs, &cache_folder().unwrap(), false, None, &Silent).unwrap();
        let card = card.hold_to(&specs.arch(arch).unwrap()).unwrap();
        Self::new(specs, Rc::new(card))
    }

    pub fn checker(&self) -> Checker<'_> {
        Checker {
            specs: &self.specs,
            device: &*self.device,
            generator: &self.generator,
            report: &Silent,
        }
    }

    pub fn testbed(&self) -> Testbed<'_> {
        Testbed {
            device: &*self.device,
            generator: &self.generator,
            stretch: Default::default(),
            report: &Silent,
        }
    }

    pub fn space<'a>(&'a self, options: &'a TuneOptions) -> SearchSpace<'a> {
        SearchSpace {
            specs: &self.specs,
            generator: &self.generator,
            options,
            sms: self.device.info().sms,
            shipment: None,
        }
    }

    pub fn tuner<'a>(&'a self, options: &'a TuneOptions, cache: &Path) -> Tuner<'a> {
        let info = self.device.info();
        Tuner {
            device: &*self.device,
            space: self.space(options),
            store: Store::open(cache, info, &Silent),
            report: &Silent,
        }
    }
}

/// Gives each variant a thread and a rig, since a card mostly waits for the reference.
pub fn for_each_variant(open: impl Fn() -> Rig + Sync, check: impl Fn(&Rig, &Arc<Variant>) + Sync) {
    let (first, open, check) = (open(), &open, &check);
    first.checker().prepare(first.specs.formats()).unwrap();
    std::thread::scope(|scope| {
        for variant in first.variants() {
            scope.spawn(move || check(&open(), variant));
        }
    });
}

pub fn options(effort: Effort) -> TuneOptions {
    TuneOptions {
        effort,
        retune: false,
        pinned: None,
        forced: BTreeMap::new(),
        lossy: None,
    }
}

/// How many shapes a property draws: `default`, unless `PROPTEST_CASES` says otherwise.
pub fn shapes_to_draw(default: usize) -> usize {
    std::env::var("PROPTEST_CASES").map_or(default, |cases| cases.parse().unwrap())
}

/// A runner whose draws depend on `name` alone, so that a new spec leaves the others' cases as they were.
pub fn runner(name: &str, cases: u32) -> TestRunner {
    let config = Config {
        cases,
        failure_persistence: None,
        max_shrink_iters: 32,
        ..Config::default()
    };
    let seed = digest(&[name.as_bytes()]);
    TestRunner::new_with_rng(
        config,
        TestRng::from_seed(RngAlgorithm::ChaCha, &seed.as_bytes()[..32]),
    )
}
