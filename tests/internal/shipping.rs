//! A host with no compiler, on kernels that were compiled for it elsewhere.

use std::cell::RefCell;
use std::collections::HashSet;
use std::fs;
use std::rc::Rc;
use std::sync::Arc;

use super::checkpoint::{SPECS, assert_error};
use super::plans::plan_of;
use super::rig::{Rig, options};
use super::support;
use crate::backend::gpu::{GpuBackend, Manifest};
use crate::backend::{Capacity, Draft, KvType};
use crate::codegen::Source;
use crate::device::{Address, Buffer, Device, DeviceInfo, Function, Launch, Recording};
use crate::error::Result;
use crate::jit::{CachePart, Compiler, CompilerOptions, Shipment, cache_folder};
use crate::report::{Report, Silent};
use crate::tune::{Effort, SearchSpace};

/// An H100 that runs nothing, and notes the kernels that it is asked for.
struct Idle {
    info: DeviceInfo,
    next: RefCell<Address>,
    asked: RefCell<HashSet<Source>>,
}

struct Instant;

impl Recording for Instant {
    fn replay(&self) -> Result<()> {
        Ok(())
    }
    fn time(&self) -> Result<f64> {
        Ok(1.0)
    }
}

impl Device for Idle {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }
    fn free_bytes(&self) -> Result<usize> {
        Ok(8 << 30)
    }
    fn allocate(&self, bytes: usize) -> Result<Buffer> {
        let address = self
            .next
            .replace_with(|it| *it + bytes.next_multiple_of(256) as u64 + 256);
        let _owner = Box::new(());
        Ok(Buffer {
            address,
            bytes,
            _owner,
        })
    }
    fn fill(&self, _: Address, _: u8, _: usize) -> Result<()> {
        Ok(())
    }
    fn write(&self, _: Address, _: &[u8]) -> Result<()> {
        Ok(())
    }
    fn copy(&self, _: Address, _: Address, _: usize) -> Result<()> {
        Ok(())
    }
    fn read(&self, _: Address, _: &mut [u8]) -> Result<()> {
        Ok(())
    }
    fn wait(&self) -> Result<()> {
        Ok(())
    }
    fn launch(&self, _: &[Launch]) -> Result<()> {
        Ok(())
    }
    fn record(&self, _: &[Launch]) -> Result<Box<dyn Recording>> {
        Ok(Box::new(Instant))
    }
    fn compile(&self, sources: &[&Source], _: &dyn Report) -> Vec<Result<Function>> {
        self.asked
            .borrow_mut()
            .extend(sources.iter().copied().cloned());
        let function = |_| {
            Ok(Function {
                handle: Arc::new(()),
                spilled_bytes: 0,
            })
        };
        sources.iter().map(function).collect()
    }
}

fn idle(sms: usize) -> (Rc<Idle>, Rig) {
    let device = Rc::new(Idle {
        info: DeviceInfo {
            name: "idle".into(),
            arch: SPECS.arch("sm_90a").unwrap(),
            sms,
            l2_bytes: 0,
            is_integrated: false,
            compiler: "none".into(),
            shipment: None,
        },
        next: RefCell::new(256),
        asked: RefCell::default(),
    });
    (
        device.clone(),
        Rig::new(crate::spec::Specs::load(None).unwrap(), device),
    )
}

#[test]
fn a_back_end_asks_only_for_what_was_shipped_and_names_what_was_not() {
    let graph = plan_of(&support::qwen35_moe()).unwrap();
    let server = |parallel| Capacity::of_a_server(Some(parallel), Some(128), true);
    let ((device, rig), off) = (idle(132), options(Effort::Off));
    let space = rig.space(&off);
    let mut manifest = Manifest::new(&space).unwrap();
    manifest.add(&graph, Capacity::default()).unwrap();
    manifest.add(&graph, server(16)).unwrap();
    let mut shipment = Shipment::new((13, 0), manifest.offers.clone());
    shipment.command = "kgen tune it".into();

    let open = |rig: &Rig, capacity| {
        let cache = tempfile::tempdir().unwrap();
        let mut tuner = rig.tuner(&off, cache.path());
        tuner.space.shipment = Some(&shipment);
        GpuBackend::new(rig.device.clone(), &mut tuner, &graph, capacity)
    };
    for capacity in [Capacity::default(), server(16), server(3)] {
        open(&rig, capacity).unwrap();
    }
    let asked = device.asked.take();
    assert!(asked.len() > 30 && asked.is_subset(&manifest.sources));

    // More effort finds no other candidates.
    let full = options(Effort::Full);
    let sealed = SearchSpace {
        shipment: Some(&shipment),
        ..rig.space(&full)
    };
    let problems =
        crate::backend::gpu::problems_of(&graph, rig.generator.arch(), server(16), None);
    for problem in problems.unwrap() {
        for entrant in sealed.shortlist(&*problem, &Silent).unwrap() {
            assert!(
                entrant
                    .source
                    .kernels()
                    .all(|it| manifest.sources.contains(it))
            );
        }
    }

    let (kv, draft) = (KvType::Q8, Draft::Ngram);
    assert_error(
        open(&rig, Capacity { kv, ..server(16) }),
        "lacks a kernel for attention",
    );
    assert_error(
        open(
            &rig,
            Capacity {
                draft,
                ..server(16)
            },
        ),
        "run `kgen tune it`",
    );
    assert_error(open(&idle(114).1, server(16)), "lacks a kernel");
}

#[test]
fn shipped_cubins_load_without_nvrtc_and_records_add_up() {
    let options = CompilerOptions {
        cache: cache_folder().unwrap(),
        offline: false,
        driver_major: None,
        capability: None,
    };
    let (cache, rig) = (tempfile::tempdir().unwrap(), idle(132).1);
    let nvrtc = crate::jit::find_or_install(&options, &Silent).unwrap();
    let (version, arch) = (nvrtc.version, rig.generator.arch());
    let read = rig.generator.read().unwrap();
    let compiler = Compiler::new(nvrtc, cache.path(), u64::MAX);
    let made = compiler.compile(&[&read], arch, &Silent).remove(0).unwrap();
    for offer in ["one", "other"] {
        Shipment::new(version, [offer.into()])
            .store(cache.path(), &arch.name)
            .unwrap();
    }

    let shipment = Shipment::find(cache.path(), &arch.name).unwrap();
    assert!(shipment.offers("one") && shipment.offers("other") && !shipment.offers("third"));
    let host = Compiler::of(Err(shipment.into()), cache.path(), 0);
    let absent = rig
        .generator
        .repack(&SPECS.format("Q4_0").unwrap())
        .unwrap();
    let mut cubins = host.compile(&[&read, &absent], arch, &Silent);
    assert_eq!(cubins.remove(0).unwrap(), made);
    assert_error(
        cubins.remove(0),
        &format!("lacks a kernel for {}", absent.name),
    );
    drop(host);
    assert!(made.path.exists());

    CachePart::Kernels.clear(cache.path()).unwrap();
    assert_eq!(fs::read_dir(cache.path()).unwrap().count(), 0);
}
