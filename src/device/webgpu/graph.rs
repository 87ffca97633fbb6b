//! Recorded launches. A command buffer runs only once, so each replay encodes the next one's while
//! the adapter works.

use std::cell::RefCell;
use std::time::Instant;

use wgpu::{BufferUsages, Features};

use super::Adapter;
use super::dispatch::Dispatch;
use super::memory::Window;
use crate::device::Recording;
use crate::error::{Error, Result};

pub struct Recorded {
    pub adapter: Adapter,
    pub dispatches: Vec<Dispatch>,
    pub next: RefCell<Option<wgpu::CommandBuffer>>,
}

impl Recorded {
    fn encode(&self) -> Result<wgpu::CommandBuffer> {
        let context = &self.adapter.0.context;
        context.encode("record its work", |encoder| {
            let mut pass = encoder.begin_compute_pass(&Default::default());
            self.dispatches.iter().for_each(|it| it.encode(&mut pass));
        })
    }

    /// Replays once. Gives the nanoseconds at its start, after each launch if `each`, and at its end.
    fn stamps(&self, each: bool) -> Result<Vec<u64>> {
        let context = &self.adapter.0.context;
        let stamped = |dispatch: &Dispatch| each && dispatch.is_last;
        let count = 2 + self.dispatches.iter().filter(|it| stamped(it)).count() as u32;
        let usage = BufferUsages::QUERY_RESOLVE | BufferUsages::COPY_SRC;
        let (queries, resolved) = context.attempt("make timers", || {
            let queries = context.device.create_query_set(&wgpu::QuerySetDescriptor {
                label: None,
                ty: wgpu::QueryType::Timestamp,
                count,
            });
            (queries, context.buffer(8 * count as usize, usage))
        })?;
        context.submit("time its work", |encoder| {
            let mut pass = encoder.begin_compute_pass(&wgpu::ComputePassDescriptor {
                label: None,
                timestamp_writes: Some(wgpu::ComputePassTimestampWrites {
                    query_set: &queries,
                    beginning_of_pass_write_index: Some(0),
                    end_of_pass_write_index: Some(count - 1),
                }),
            });
            let mut written = 0;
            for dispatch in &self.dispatches {
                dispatch.encode(&mut pass);
                if stamped(dispatch) {
                    written += 1;
                    pass.write_timestamp(&queries, written);
                }
            }
            drop(pass);
            encoder.resolve_query_set(&queries, 0..count, &resolved, 0);
        })?;
        let mut ticks = vec![0u64; count as usize];
        let memory = &self.adapter.0.memory;
        memory.read_run(
            &Window::whole(resolved),
            bytemuck::cast_slice_mut(&mut ticks),
        )?;
        let period = f64::from(context.queue.get_timestamp_period());
        let since_start = |tick: &u64| (tick.saturating_sub(ticks[0]) as f64 * period) as u64;
        Ok(ticks.iter().map(since_start).collect())
    }

    fn has(&self, feature: Features) -> bool {
        self.adapter.0.context.device.features().contains(feature)
    }
}

impl Recording for Recorded {
    fn replay(&self) -> Result<()> {
        let commands = self.next.take().map_or_else(|| self.encode(), Ok)?;
        self.adapter.0.context.queue_up(commands)?;
        self.next.replace(Some(self.encode()?));
        Ok(())
    }

    fn time(&self) -> Result<f64> {
        if self.has(Features::TIMESTAMP_QUERY) {
            return Ok(self.stamps(false)?[1] as f64 / 1e3);
        }
        let (context, commands) = (&self.adapter.0.context, self.encode()?);
        context.finish()?;
        let start = Instant::now();
        context.queue_up(commands)?;
        context.wait()?;
        Ok(start.elapsed().as_secs_f64() * 1e6)
    }

    fn boundaries(&self) -> Option<Result<Vec<u64>>> {
        Some(match self.has(Features::TIMESTAMP_QUERY_INSIDE_PASSES) {
            true => self.stamps(true),
            false => Err(Error::Device(format!(
                "{} cannot time single kernels; drop --profile and --trace",
                self.adapter.0.context.name
            ))),
        })
    }
}
