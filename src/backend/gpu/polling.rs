//! Polling in a step of a few rows: a kernel reads its input while the one that writes it still runs.
//!
//! Such a value needs a place of its own, which is [`UNWRITTEN`] whenever a step begins. So the step
//! moves it out of the buffers that values share, and ends by filling what it has used.

use std::collections::{HashMap, HashSet};

use super::program::Choice;
use crate::codegen::UNWRITTEN;
use crate::compile::Schedule;
use crate::device::{Address, Buffer, Launch};
use crate::error::Result;
use crate::ir::Value;
use crate::kernels::{Arguments, Kernel};
use crate::tune::{FEW_ROWS, Testbed};

const ALIGNMENT: usize = 256;

/// Of the memory that every plan reserves. Kernels whose inputs find no place in it wait for them.
const MOST_BYTES: usize = 32 << 20;

pub struct Polling {
    /// What the trunk writes, and nothing else reads.
    inner: HashSet<Value>,
    memory: Buffer,
    unwrite: Kernel,
}

/// Which kernels of one step poll, and where their inputs lie.
#[derive(Default)]
pub struct Polled {
    pub nodes: HashSet<usize>,
    pub places: HashMap<Value, Address>,
    /// Comes after the trunk.
    pub unwrite: Option<Launch>,
}

fn bytes(schedule: &Schedule, value: Value, rows: usize) -> usize {
    (4 * rows * schedule.width(value)).next_multiple_of(ALIGNMENT)
}

impl Polling {
    /// `None` on a device whose kernels do not overlap.
    pub fn new(testbed: Testbed, schedule: &Schedule) -> Result<Option<Self>> {
        let Some(source) = testbed.generator.unwrite()? else {
            return Ok(None);
        };
        let (trunk, others) = schedule.nodes.split_at(schedule.graph.trunk.len());
        let mut inner = HashSet::from_iter(trunk.iter().flat_map(|it| it.outputs.iter().copied()));
        let read = others.iter().flat_map(|it| &it.inputs);
        for value in (read.chain(&schedule.handed_on).copied()).chain(schedule.graph.results()) {
            inner.remove(&value);
        }
        let sizes = inner.iter().map(|&it| bytes(schedule, it, FEW_ROWS));
        let memory = (testbed.device).allocate(sizes.sum::<usize>().clamp(16, MOST_BYTES))?;
        (testbed.device).fill(memory.address, UNWRITTEN, memory.bytes)?;
        let unwrite = Kernel::compile(testbed.device, &source, testbed.report)?;
        Ok(Some(Self {
            inner,
            memory,
            unwrite,
        }))
    }

    /// For a step of so many `rows` through the whole trunk.
    pub fn plan(&self, schedule: &Schedule, choices: &[Choice], rows: usize) -> Result<Polled> {
        let (mut polled, mut used) = (Polled::default(), 0);
        let nodes = schedule.graph.trunk.iter().zip(choices).enumerate();
        for (index, (node, choice)) in nodes.filter(|_| rows <= FEW_ROWS) {
            let inner = |name: &&str| node.input(name).filter(|it| self.inner.contains(it));
            let values: Option<Vec<_>> = choice.kernel.polled().iter().map(inner).collect();
            let values = values.unwrap_or_default();
            let wanted: usize = values.iter().map(|&it| bytes(schedule, it, rows)).sum();
            if used + wanted > self.memory.bytes {
                continue;
            }
            for value in values {
                polled.nodes.insert(index);
                polled.places.entry(value).or_insert_with(|| {
                    let place = self.memory.address + used as u64;
                    used += bytes(schedule, value, rows);
                    place
                });
            }
        }
        if used > 0 {
            let (mut arguments, vectors) = (Arguments::default(), used / 16);
            (arguments.address("values", self.memory.address)).integer("vectors", vectors);
            let blocks = vectors.div_ceil(self.unwrite.threads);
            polled.unwrite = Some(self.unwrite.launch(blocks, &[&arguments])?);
        }
        Ok(polled)
    }
}

#[cfg(test)]
impl super::GpuBackend {
    pub fn poll_everywhere(&mut self) {
        for stage in &mut self.stages {
            for rows in [1, FEW_ROWS] {
                for Choice {
                    key, mut kernel, ..
                } in stage.programs.decode_for(rows).to_vec()
                {
                    kernel.pace.polls = true;
                    stage.programs.replace(rows, &key, &kernel);
                }
            }
            stage.recordings.clear();
        }
    }

    pub fn limit_polled_bytes(&mut self, bytes: usize) {
        for polling in self.stages.iter_mut().flat_map(|it| &mut it.polling) {
            polling.memory.bytes = polling.memory.bytes.min(bytes);
        }
    }

    /// What the places hold that the last stage polls in a step of so many `rows`.
    pub fn polled_bytes(&self, rows: usize) -> Result<Vec<u8>> {
        let (stage, mut held) = (self.last(), Vec::new());
        for (value, place) in stage.polled(rows)?.places {
            held.extend(stage.read((place, bytes(&stage.schedule, value, rows)))?);
        }
        Ok(held)
    }
}
