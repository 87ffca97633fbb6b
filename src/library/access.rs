//! One call's hold on memory, which orders it among that memory's users on other streams.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use cudarc::driver::{CudaStream, DevicePtr, DevicePtrMut, DeviceSlice, SyncOnDrop};

use super::Library;
use super::operator::{Span, wrong};
use crate::device::{LastCall, Launch};
use crate::error::Result;

/// It holds cudarc's guards for the caller's slices, and kgen's own, until the kernels are queued.
pub struct Access<'a> {
    library: &'a Library,
    stream: &'a Arc<CudaStream>,
    guards: Vec<SyncOnDrop<'a>>,
    last_calls: Vec<MutexGuard<'a, LastCall>>,
}

impl<'a> Access<'a> {
    pub fn new(library: &'a Library, stream: &'a Arc<CudaStream>) -> Result<Self> {
        let access = Self {
            library,
            stream,
            guards: Vec::new(),
            last_calls: Vec::new(),
        };
        access.check_context("the stream", stream)?;
        Ok(access)
    }

    fn check_context(&self, what: &str, stream: &CudaStream) -> Result<()> {
        match stream.context() == self.library.0.stream.context() {
            true => Ok(()),
            false => wrong(format!("{what} must be in the Library's CUDA context")),
        }
    }

    fn length<T>(&self, what: &str, slice: &(impl DeviceSlice<T> + ?Sized)) -> Result<usize> {
        (self.check_context(what, slice.stream())).map(|()| slice.len())
    }

    pub fn read<T>(&mut self, what: &str, slice: &'a dyn DevicePtr<T>) -> Result<Span> {
        let length = self.length(what, slice)?;
        let (address, guard) = slice.device_ptr(self.stream);
        self.guards.push(guard);
        Ok(Span { address, length })
    }

    pub fn write<T>(&mut self, what: &str, slice: &'a mut dyn DevicePtrMut<T>) -> Result<Span> {
        let length = self.length(what, slice)?;
        let (address, guard) = slice.device_ptr_mut(self.stream);
        self.guards.push(guard);
        Ok(Span { address, length })
    }

    pub fn follow(&mut self, last: &'a Mutex<LastCall>) {
        (self.last_calls).push(last.lock().unwrap_or_else(PoisonError::into_inner));
    }

    pub fn launch(mut self, launches: &[Launch]) -> Result<()> {
        let earlier = self.last_calls.iter_mut().map(|it| &mut **it);
        (self.library.0.card).launch_on(self.stream, earlier, launches)
    }
}
