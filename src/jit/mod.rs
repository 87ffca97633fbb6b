//! Compiles rendered sources to cubins with NVRTC, in parallel and through a cache on disk.

mod backlog;
mod cache;
mod contents;
mod disassemble;
mod files;
mod locate;
mod nvrtc;
mod release;
mod shipment;
mod usage;

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use rayon::prelude::*;

use crate::codegen::Source;
use crate::error::{Error, Result};
use crate::report::{Report, Silent, counted};
use crate::spec::Arch;
use backlog::{Backlog, Job};
use cache::Entry;

pub use disassemble::disassemble;
pub use files::{cache_folder, digest, mark_used, profile_name};
#[cfg(feature = "python")]
pub use locate::look_among_wheels;
pub use locate::{HOME_VARIABLE, find_or_install, install_pinned};
pub use nvrtc::Nvrtc;
pub use shipment::Shipment;
pub use usage::{CachePart, cache_limit, trim_cache};

const TASK: &str = "compiling kernels";

#[derive(Clone)]
pub struct CompilerOptions {
    /// kgen's cache folder, which holds the cubins and any NVRTC that kgen installed.
    pub cache: PathBuf,
    /// Forbids installing NVRTC.
    pub offline: bool,
    /// The CUDA major version of the driver that will load the cubins, if there is one.
    pub driver_major: Option<u32>,
    /// The compute capability that NVRTC must know, if that is settled.
    pub capability: Option<(u32, u32)>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Cubin {
    pub image: Vec<u8>,
    /// Its place in the cache, which is empty if the cache cannot be written.
    pub path: PathBuf,
    /// For each thread, as is `spilled_bytes`.
    pub registers: usize,
    /// Local memory: spilled registers, and arrays that could not be kept in registers.
    pub spilled_bytes: usize,
}

/// A cubin or the reason for its absence, in a form that equal sources can share.
type Outcome = Result<Cubin, String>;

pub struct Compiler {
    /// Without NVRTC, it only loads what was compiled elsewhere.
    nvrtc: Result<Arc<Nvrtc>, Arc<Shipment>>,
    backlog: Backlog,
    cache: PathBuf,
    limit: u64,
    has_written: AtomicBool,
    announced_unwritable: AtomicBool,
}

impl Drop for Compiler {
    fn drop(&mut self) {
        if *self.has_written.get_mut() {
            trim_cache(&self.cache, self.limit);
        }
    }
}

impl Compiler {
    pub fn open(options: &CompilerOptions, report: &dyn Report) -> Result<Self> {
        let limit = cache_limit()?;
        Ok(Self::new(
            find_or_install(options, report)?,
            &options.cache,
            limit,
        ))
    }

    /// As [`Self::open`], but where there is no NVRTC and the cache has a shipment for `arch`, none
    /// is installed. `command` would add to that shipment what the caller needs.
    pub fn open_or_shipped(
        options: &CompilerOptions,
        arch: &Arch,
        command: String,
        report: &dyn Report,
    ) -> Result<Self> {
        let at_hand = CompilerOptions {
            offline: true,
            ..options.clone()
        };
        let shipment = Shipment::find(&options.cache, &arch.name);
        let Some(mut shipment) = shipment.filter(|_| find_or_install(&at_hand, &Silent).is_err())
        else {
            return Self::open(options, report);
        };
        let (major, minor) = shipment.nvrtc;
        if let Some(driver) = options.driver_major.filter(|&it| it < major) {
            report.note(&format!(
                "a driver of CUDA {driver} cannot load the cache's kernels, which are from NVRTC \
                 {major}.{minor}; compile them with CUDA_HOME at a toolkit of CUDA {driver}"
            ));
            return Self::open(options, report);
        }
        report.note("there is no NVRTC here, so only the cache's kernels compete");
        shipment.command = command;
        Ok(Self::of(Err(shipment.into()), &options.cache, u64::MAX))
    }

    /// `limit` is the most bytes of kernels that `cache` keeps.
    pub fn new(nvrtc: Nvrtc, cache: &Path, limit: u64) -> Self {
        Self::of(Ok(nvrtc), cache, limit)
    }

    pub fn of(nvrtc: Result<Nvrtc, Arc<Shipment>>, cache: &Path, limit: u64) -> Self {
        Self {
            nvrtc: nvrtc.map(Arc::new),
            backlog: Backlog::default(),
            limit,
            has_written: AtomicBool::new(false),
            cache: cache.to_owned(),
            announced_unwritable: AtomicBool::new(false),
        }
    }

    /// Such as `NVRTC 13.0`.
    pub fn version(&self) -> String {
        let (major, minor) = self.nvrtc_version();
        format!("NVRTC {major}.{minor}")
    }

    pub fn nvrtc_version(&self) -> (u32, u32) {
        (self.nvrtc.as_ref()).map_or_else(|shipment| shipment.nvrtc, |nvrtc| nvrtc.version)
    }

    /// If that is all that it can give.
    pub fn shipment(&self) -> Option<Arc<Shipment>> {
        self.nvrtc.as_ref().err().cloned()
    }

    fn nvrtc_for(&self, source: &Source) -> Result<&Nvrtc> {
        (self.nvrtc.as_deref()).map_err(|shipment| shipment.lacks(&source.name))
    }

    fn entries(&self, sources: &[&Source], arch: &Arch) -> Vec<Entry> {
        let (version, options) = (self.version(), nvrtc::options(self.nvrtc_version(), arch));
        let folder = self.cache.join("cubins").join(&arch.name);
        let entry = |source: &&Source| Entry::new(&folder, source, &version, &options);
        sources.par_iter().map(entry).collect()
    }

    /// Begins on those that the cache lacks, in their order, for [`Self::compile`] to take later.
    pub fn start(&self, sources: &[&Source], arch: &Arch) {
        let Ok(nvrtc) = &self.nvrtc else { return };
        for (entry, source) in self.entries(sources, arch).into_iter().zip(sources) {
            if !entry.path.exists() {
                self.backlog.add(entry, nvrtc, source, arch);
            }
        }
    }

    /// Gives one result for each source, in order. Says nothing if all are in the cache, or were started.
    pub fn compile(
        &self,
        sources: &[&Source],
        arch: &Arch,
        report: &dyn Report,
    ) -> Vec<Result<Cubin>> {
        let entries = self.entries(sources, arch);
        let distinct: HashMap<&Entry, &Source> =
            entries.iter().zip(sources.iter().copied()).collect();

        let mut outcomes: HashMap<&Entry, Outcome> = distinct
            .par_iter()
            .filter_map(|(&entry, _)| Some((entry, Ok(entry.load()?))))
            .collect();
        let missing: Vec<_> = distinct
            .into_iter()
            .filter(|(entry, _)| !outcomes.contains_key(entry))
            .collect();
        if !missing.is_empty() {
            (self.has_written).store(self.nvrtc.is_ok(), Ordering::Relaxed);
            let built = self.build_all(&missing, arch, report);
            outcomes.extend(missing.iter().map(|&(entry, _)| entry).zip(built));
        }
        entries
            .iter()
            .map(|entry| outcomes[entry].clone().map_err(Error::Compile))
            .collect()
    }

    /// It is not cached.
    pub fn ptx(&self, source: &Source, arch: &Arch) -> Result<String> {
        let ptx = self.nvrtc_for(source)?.ptx(source, arch);
        ptx.map_err(|log| Error::Compile(self.complaint(source, arch, &log)))
    }

    fn complaint(&self, source: &Source, arch: &Arch, log: &str) -> String {
        let (version, name, arch) = (self.version(), &source.name, &arch.name);
        format!("{version} cannot compile {name} for {arch}:\n{log}")
    }

    fn build_all(
        &self,
        jobs: &[(&Entry, &Source)],
        arch: &Arch,
        report: &dyn Report,
    ) -> Vec<Outcome> {
        let pool = match nvrtc::threads().build() {
            Ok(pool) => pool,
            Err(error) => {
                return vec![Err(format!("cannot start threads to compile: {error}")); jobs.len()];
            }
        };
        let begun = Vec::from_iter(jobs.iter().map(|it| self.backlog.take(it.0)));
        let is_news = begun.iter().any(Option::is_none);
        let progress = if is_news { report } else { &Silent };
        let started = Instant::now();
        let total = jobs.len() as u64;
        // A lock, not an atomic, so that the counts are reported in order.
        let done = Mutex::new(0);
        progress.progress(TASK, 0, total);
        let build = |(&(entry, source), job): (&(&Entry, &Source), Option<Job>)| {
            let outcome = self.build(entry, source, arch, &job.unwrap_or_default(), report);
            let mut done = done.lock().expect("reporting does not panic");
            *done += 1;
            progress.progress(TASK, *done, total);
            outcome
        };
        let jobs = jobs.par_iter().zip(begun).with_max_len(1);
        let outcomes: Vec<_> = pool.install(|| jobs.map(build).collect());

        let compiled = outcomes.iter().flatten().count();
        if compiled > 0 {
            let kernels = counted(compiled, "kernel");
            let seconds = started.elapsed().as_secs_f64();
            progress.note(&format!("compiled {kernels} in {seconds:.1} s"));
        }
        outcomes
    }

    fn build(
        &self,
        entry: &Entry,
        source: &Source,
        arch: &Arch,
        job: &Job,
        report: &dyn Report,
    ) -> Outcome {
        let nvrtc = self.nvrtc_for(source).map_err(|error| error.to_string())?;
        let output = job.get_or_init(|| nvrtc.compile(source, arch)).clone();
        let output = output.map_err(|log| self.complaint(source, arch, &log))?;
        let cubin = Cubin {
            image: output.image,
            path: entry.path.clone(),
            registers: output.registers,
            spilled_bytes: output.spilled_bytes,
        };
        if let Err(error) = entry.store(&cubin)
            && !self.announced_unwritable.swap(true, Ordering::Relaxed)
        {
            report.note(&format!(
                "{error}; kernels will be compiled at every start \
                 unless KGEN_CACHE names a writable folder"
            ));
        }
        Ok(cubin)
    }
}
