//! Threads that share out the tasks of one loop after another.
//!
//! A token is hundreds of loops of some ten microseconds each, which is less than it takes to wake
//! a thread. So unlike rayon's, these threads keep watching for a while after each loop, and a loop
//! waits only for the threads that took a task.

use std::any::Any;
use std::mem::MaybeUninit;
use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};
use std::{hint, ptr};

use crate::error::{Error, Result};

/// Looks for work between two offers of the core to other programs.
const SPINS: usize = 64;
/// How long a thread watches before it sleeps: longer than the pause between two tokens.
const WATCH: Duration = Duration::from_millis(2);

pub struct Pool {
    shared: Arc<Shared>,
    workers: Vec<JoinHandle<()>>,
    /// Held during a loop. A loop within a loop finds it taken, and stays on its thread.
    busy: Mutex<()>,
}

#[derive(Default)]
struct Shared {
    /// Points to the current loop's [`Body`] while any of its tasks is unfinished.
    body: AtomicPtr<()>,
    unclaimed: AtomicUsize,
    unfinished: AtomicUsize,
    panic: Mutex<Option<Box<dyn Any + Send>>>,
    closed: AtomicBool,
}

/// Takes how many tasks follow the one to run.
type Body<'a> = &'a (dyn Fn(usize) + Sync);

impl Pool {
    /// The calling thread is one of `threads`.
    pub fn new(threads: usize) -> Result<Self> {
        let mut pool = Self {
            shared: Arc::default(),
            workers: Vec::new(),
            busy: Mutex::new(()),
        };
        for _ in 1..threads {
            let shared = pool.shared.clone();
            let worker = thread::Builder::new().spawn(move || shared.serve());
            pool.workers.push(worker.map_err(|error| {
                Error::Device(format!(
                    "cannot start {threads} threads: {error}; lower --threads"
                ))
            })?);
        }
        Ok(pool)
    }

    pub fn threads(&self) -> usize {
        self.workers.len() + 1
    }

    /// Tasks start in order, each on whichever thread is free.
    pub fn for_each<T: Send>(&self, tasks: impl IntoIterator<Item = T>, run: impl Fn(T) + Sync) {
        let tasks: Vec<_> = (tasks.into_iter().map(|task| Mutex::new(Some(task)))).collect();
        let body: Body = &|following| {
            let task = lock(&tasks[tasks.len() - 1 - following]).take();
            run(task.expect("a task is claimed once"));
        };
        self.share(tasks.len(), body);
    }

    pub fn map<T: Send, R: Send>(
        &self,
        tasks: impl IntoIterator<Item = T>,
        run: impl Fn(T) -> R + Sync,
    ) -> Vec<R> {
        let tasks: Vec<T> = tasks.into_iter().collect();
        let mut results: Vec<Option<R>> = tasks.iter().map(|_| None).collect();
        self.for_each(tasks.into_iter().zip(&mut results), |(task, result)| {
            *result = Some(run(task));
        });
        results.into_iter().flatten().collect()
    }

    /// `length` values. Each piece starts as defaults, and `fill` also gets its first index. The
    /// thread that fills a piece clears it: clearing all beforehand would keep the others waiting.
    pub fn filled<T: Copy + Default + Send>(
        &self,
        length: usize,
        piece: usize,
        fill: impl Fn(usize, &mut [T]) + Sync,
    ) -> Vec<T> {
        let mut values = Vec::with_capacity(length);
        let pieces = values.spare_capacity_mut()[..length].chunks_mut(piece);
        self.for_each(pieces.enumerate(), |(index, own)| {
            own.fill(MaybeUninit::new(T::default()));
            // SAFETY: every value has just been written.
            fill(index * piece, unsafe { own.assume_init_mut() });
        });
        // SAFETY: the pieces cover `length`, and `for_each` returns only if all of them were run.
        unsafe { values.set_len(length) };
        values
    }

    fn share(&self, count: usize, body: Body) {
        let is_worth_it = count > 1 && !self.workers.is_empty();
        let Some(turn) = is_worth_it.then(|| self.busy.try_lock().ok()).flatten() else {
            return (0..count).rev().for_each(body);
        };
        let shared = &*self.shared;
        (shared.body).store(ptr::from_ref(&body).cast_mut().cast(), Relaxed);
        shared.unfinished.store(count, Relaxed);
        shared.unclaimed.store(count, Release);
        for worker in self.workers.iter().take(count - 1) {
            worker.thread().unpark();
        }
        shared.run_tasks();
        while !spin_until(|| shared.unfinished.load(Acquire) == 0) {}
        let panic = lock(&shared.panic).take();
        drop(turn);
        if let Some(panic) = panic {
            panic::resume_unwind(panic);
        }
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.shared.closed.store(true, Release);
        for worker in self.workers.drain(..) {
            worker.thread().unpark();
            // A task's panic has reached its loop's caller already.
            _ = worker.join();
        }
    }
}

impl Shared {
    fn serve(&self) {
        let mut last_work = Instant::now();
        while !self.closed.load(Acquire) {
            if spin_until(|| self.unclaimed.load(Relaxed) > 0) {
                self.run_tasks();
                last_work = Instant::now();
            } else if last_work.elapsed() > WATCH {
                thread::park();
            }
        }
    }

    fn run_tasks(&self) {
        let claim = || (self.unclaimed).fetch_update(Acquire, Relaxed, |it| it.checked_sub(1));
        while let Ok(unclaimed) = claim() {
            // SAFETY: the body was stored before the count that this claim acquired, and `share`
            // keeps it alive and in place until the claimed task is counted as finished.
            let body = unsafe { *self.body.load(Relaxed).cast::<Body>() };
            if let Err(panic) = panic::catch_unwind(AssertUnwindSafe(|| body(unclaimed - 1))) {
                *lock(&self.panic) = Some(panic);
            }
            self.unfinished.fetch_sub(1, Release);
        }
    }
}

/// Gives up after a moment, and then lets any thread run that is waiting for this core.
fn spin_until(is_met: impl Fn() -> bool) -> bool {
    for _ in 0..SPINS {
        if is_met() {
            return true;
        }
        hint::spin_loop();
    }
    thread::yield_now();
    false
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
