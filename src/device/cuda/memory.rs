//! Device memory, and the pinned host memory through which all transfers pass.

use std::slice;
use std::sync::Arc;

use cudarc::driver::result::{self, DriverError};
use cudarc::driver::sys::{CU_MEMHOSTALLOC_DEVICEMAP, CUevent_flags, CUresult};
use rayon::prelude::*;

use super::driver::{Event, Stream, failed_to};
use crate::device::{Address, Buffer};
use crate::error::{Error, Result};

/// About a millisecond on the bus, which hides the cost of queueing it.
const SLOT_BYTES: usize = 32 << 20;
/// For a read that is collected after further writes.
const INBOX_BYTES: usize = 64 << 10;

/// What one thread copies at a time: small enough to share out a tensor of half a megabyte.
const CHUNK_BYTES: usize = 128 << 10;

/// The free and the total bytes.
pub fn usage(stream: &Stream) -> Result<(usize, usize)> {
    stream.enter()?;
    result::mem_get_info().map_err(failed_to("measure its memory"))
}

/// Each buffer is an allocation of its exact size, so that compute-sanitizer sees overruns. A caller's
/// stream may use it once `stream` has been waited for.
pub fn allocate(stream: &Arc<Stream>, bytes: usize) -> Result<Buffer> {
    let own = stream.enter()?;
    // SAFETY: a buffer's contents are declared undefined. The driver refuses a size of zero.
    let allocated = unsafe {
        match stream.pool() {
            Some(_) => result::malloc_async(own, bytes.max(1)),
            None => result::malloc_sync(bytes.max(1)),
        }
    };
    let address = match allocated {
        Err(DriverError(CUresult::CUDA_ERROR_OUT_OF_MEMORY)) => {
            let (free, total) = usage(stream)?;
            let [needed, free, total] = [bytes, free, total].map(|bytes| bytes as f64 / 1e6);
            return Err(Error::Device(format!(
                "the GPU is out of memory: {needed:.1} MB more are needed, and {free:.1} of \
                 {total:.1} MB are free; free some, or ask for less"
            )));
        }
        other => other.map_err(failed_to("allocate memory"))?,
    };
    let stream = stream.clone();
    Ok(Buffer {
        address,
        bytes,
        _owner: Box::new(Allocation { stream, address }),
    })
}

struct Allocation {
    stream: Arc<Stream>,
    address: Address,
}

impl Drop for Allocation {
    fn drop(&mut self) {
        // SAFETY: this is the allocation's only owner.
        unsafe {
            match (self.stream.pool(), self.stream.enter()) {
                (Some(callers), Ok(own)) => _ = callers.free(Some(self.address), own),
                _ => self.stream.release(|| result::free_sync(self.address)),
            }
        }
    }
}

/// With unified addressing, which every supported card has, kernels use the host's own address.
pub fn allocate_pinned(stream: &Arc<Stream>, bytes: usize) -> Result<Buffer> {
    stream.enter()?;
    // SAFETY: a buffer's contents are declared undefined.
    let pinned = unsafe { result::malloc_host(bytes.max(1), CU_MEMHOSTALLOC_DEVICEMAP) };
    let address = pinned.map_err(failed_to("pin host memory"))? as Address;
    let stream = stream.clone();
    Ok(Buffer {
        address,
        bytes,
        _owner: Box::new(Pinned { stream, address }),
    })
}

struct Pinned {
    stream: Arc<Stream>,
    address: Address,
}

impl Drop for Pinned {
    fn drop(&mut self) {
        // SAFETY: this is the pinned memory's only owner.
        (self.stream).release(|| unsafe { result::free_host(self.address as *mut _) });
    }
}

/// Two pinned slots. Writes are appended to one while the card drains the other, so a write waits
/// only when it is a whole slot ahead of the card.
pub struct Staging {
    stream: Arc<Stream>,
    /// Two slots of pinned memory, and then the inbox.
    pinned: *mut u8,
    /// For each slot, the point at which the card has read all that it last held.
    drained: [Event; 2],
    /// The point at which the inbox is filled.
    delivered: Event,
    slot: usize,
    /// Bytes of the current slot that queued copies may still read.
    used: usize,
}

// SAFETY: it alone owns its pinned memory and its events, which any thread may use.
unsafe impl Send for Staging {}

impl Staging {
    pub fn new(stream: &Arc<Stream>) -> Result<Self> {
        let event = || Event::new(stream, CUevent_flags::CU_EVENT_DISABLE_TIMING);
        let (drained, delivered) = ([event()?, event()?], event()?);
        // SAFETY: `drop` frees it. No flags, since write-combined memory is slow to read back.
        let pinned = unsafe { result::malloc_host(2 * SLOT_BYTES + INBOX_BYTES, 0) };
        Ok(Self {
            stream: stream.clone(),
            pinned: pinned.map_err(failed_to("pin host memory"))?.cast(),
            drained,
            delivered,
            slot: 0,
            used: 0,
        })
    }

    pub fn write(&mut self, mut to: Address, mut data: &[u8]) -> Result<()> {
        while !data.is_empty() {
            if self.used == SLOT_BYTES {
                self.drained[self.slot].record()?;
                self.drained[1 - self.slot].wait()?;
                (self.slot, self.used) = (1 - self.slot, 0);
            }
            let (piece, rest) = data.split_at(data.len().min(SLOT_BYTES - self.used));
            // SAFETY: the range lies in the slot, past all that queued copies read. It is not
            // written again until the slot has drained.
            unsafe {
                let start = self.pinned.add(self.slot * SLOT_BYTES + self.used);
                let staged = slice::from_raw_parts_mut(start, piece.len());
                copy_in_parallel(staged, piece);
                result::memcpy_htod_async(to, staged, self.stream.enter()?)
                    .map_err(failed_to("copy to the GPU"))?;
            }
            // Rounding up keeps the next copy's source aligned for the card's copy engine.
            self.used = (self.used + piece.len()).next_multiple_of(256);
            to += piece.len() as u64;
            data = rest;
        }
        Ok(())
    }

    pub fn read(&mut self, mut from: Address, data: &mut [u8]) -> Result<()> {
        if data.is_empty() {
            return self.stream.wait();
        }
        for piece in data.chunks_mut(SLOT_BYTES) {
            // SAFETY: the stream runs this copy after those that read the slots, and the host
            // looks at the bytes only after the wait.
            let staged = unsafe {
                let staged = slice::from_raw_parts_mut(self.pinned, piece.len());
                result::memcpy_dtoh_async(staged, from, self.stream.enter()?)
                    .map_err(failed_to("copy from the GPU"))?;
                self.stream.wait()?;
                slice::from_raw_parts(self.pinned, piece.len())
            };
            copy_in_parallel(piece, staged);
            from += piece.len() as u64;
        }
        // The stream is idle, so both slots are free.
        (self.slot, self.used) = (0, 0);
        Ok(())
    }

    fn inbox(&mut self, bytes: usize) -> &mut [u8] {
        // SAFETY: it lies in the pinned memory. The card writes it only between `request` and `collect`.
        let all =
            unsafe { slice::from_raw_parts_mut(self.pinned.add(2 * SLOT_BYTES), INBOX_BYTES) };
        &mut all[..bytes]
    }

    /// Queues a copy for [`Self::collect`].
    pub fn request(&mut self, from: Address, bytes: usize) -> Result<()> {
        let stream = self.stream.enter()?;
        // SAFETY: the host looks at the inbox only once the copy has ended.
        unsafe { result::memcpy_dtoh_async(self.inbox(bytes), from, stream) }
            .map_err(failed_to("copy from the GPU"))?;
        self.delivered.record()
    }

    pub fn collect(&mut self, data: &mut [u8]) -> Result<()> {
        self.delivered.wait()?;
        data.copy_from_slice(self.inbox(data.len()));
        Ok(())
    }
}

impl Drop for Staging {
    fn drop(&mut self) {
        // SAFETY: this is the pinned memory's only owner.
        self.stream
            .release(|| unsafe { result::free_host(self.pinned.cast()) });
    }
}

/// One thread cannot feed the bus, least of all from a mapped file whose pages must fault in.
fn copy_in_parallel(to: &mut [u8], from: &[u8]) {
    if from.len() <= CHUNK_BYTES {
        return to.copy_from_slice(from);
    }
    to.par_chunks_mut(CHUNK_BYTES)
        .zip(from.par_chunks(CHUNK_BYTES))
        .for_each(|(to, from)| to.copy_from_slice(from));
}
