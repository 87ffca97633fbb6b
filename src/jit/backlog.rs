//! Sources that are compiled in the background, first come first served, while the card times others.

use std::collections::HashMap;
use std::num::NonZero;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};
use std::thread;

use rayon::ThreadPool;

use super::cache::Entry;
use super::nvrtc::{Nvrtc, Output, threads};
use crate::codegen::Source;
use crate::spec::Arch;

/// One source's output or log. Whichever thread needs it first compiles it, and the others wait.
pub type Job = Arc<OnceLock<Result<Output, String>>>;

#[derive(Default)]
pub struct Backlog {
    pool: OnceLock<Option<ThreadPool>>,
    jobs: Mutex<HashMap<Entry, Job>>,
    is_dropped: Arc<AtomicBool>,
}

impl Backlog {
    fn jobs(&self) -> MutexGuard<'_, HashMap<Entry, Job>> {
        self.jobs.lock().expect("nothing panics under this lock")
    }

    /// Without threads it adds nothing, and whoever needs the source meets that error.
    pub fn add(&self, entry: Entry, nvrtc: &Arc<Nvrtc>, source: &Source, arch: &Arch) {
        // One core is left to the thread that times kernels.
        let cores = thread::available_parallelism().map_or(1, NonZero::get);
        let start = || threads().num_threads(cores.max(2) - 1).build().ok();
        let Some(pool) = self.pool.get_or_init(start) else {
            return;
        };
        self.jobs().entry(entry).or_insert_with(|| {
            let (job, is_dropped) = (Job::default(), self.is_dropped.clone());
            let (own, nvrtc, source, arch) =
                (job.clone(), nvrtc.clone(), source.clone(), arch.clone());
            pool.spawn_fifo(move || {
                if !is_dropped.load(Ordering::Relaxed) {
                    own.get_or_init(|| nvrtc.compile(&source, &arch));
                }
            });
            job
        });
    }

    pub fn take(&self, entry: &Entry) -> Option<Job> {
        self.jobs().remove(entry)
    }
}

/// A process that ends while NVRTC runs may crash, so this waits for the jobs that have begun.
impl Drop for Backlog {
    fn drop(&mut self) {
        self.is_dropped.store(true, Ordering::Relaxed);
        for job in self.jobs().values() {
            job.get_or_init(|| Err(String::new()));
        }
    }
}
