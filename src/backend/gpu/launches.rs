//! Turns steps into launches, with the addresses of their operands.

use std::ops::Range;

use super::memory::ring_rows;
use super::program::StepKernel;
use super::weights::Constants;
use super::{GpuBackend, Reach};
use crate::backend::fuse::Step;
use crate::device::{Address, Launch};
use crate::error::Result;
use crate::kernels::{
    AttentionOperands, DeltaNetOperands, DeviceRow, HandoverOperands, ProductOperands, Residual,
    Routes,
};
use crate::model::{Gate, Value};

impl GpuBackend {
    pub(super) fn decode_launches(&self, count: usize, reach: Reach) -> Result<Vec<Launch>> {
        let mut launches = Vec::new();
        for (index, kernel) in self.decode_kernels(count)[..self.steps.head]
            .iter()
            .enumerate()
        {
            launches.extend(self.step_launches(index, kernel, 0..count)?);
        }
        launches.extend(self.output_launches(0..count, reach)?);
        Ok(launches)
    }

    /// Queues a chunk of a prompt piece by piece, so that the card need not wait for the whole list.
    pub(super) fn launch_prefill(&self, count: usize, reach: Reach) -> Result<()> {
        const AT_ONCE: usize = 24;
        let mut launches = Vec::new();
        for (index, kernel) in self.programs.prefill_for(count).iter().enumerate() {
            launches.extend(self.step_launches(index, kernel, 0..count)?);
            if launches.len() >= AT_ONCE {
                self.device.launch(&std::mem::take(&mut launches))?;
            }
        }
        launches.extend(self.output_launches(count - 1..count, reach)?);
        self.device.launch(&launches)
    }

    /// What follows the trunk, for `outputs` of its rows.
    fn output_launches(&self, outputs: Range<usize>, reach: Reach) -> Result<Vec<Launch>> {
        let mut launches = Vec::new();
        if reach != Reach::Trunk {
            launches.extend(self.head_launches(outputs.clone())?);
        }
        if reach == Reach::Tokens {
            let rows = self.memory.rows.address + (outputs.start * size_of::<DeviceRow>()) as u64;
            let (logits, drawn) = (self.address(self.logits), self.memory.drawn.address);
            launches.extend(self.sampler.launches(
                logits,
                self.vocabulary(),
                rows,
                outputs.len(),
                drawn,
            )?);
        }
        Ok(launches)
    }

    /// From `outputs` of the trunk's rows to their logits.
    pub(super) fn head_launches(&self, outputs: Range<usize>) -> Result<Vec<Launch>> {
        let mut launches = Vec::new();
        let mut rows = outputs.clone();
        let kernels = &self.decode_kernels(outputs.len())[..self.steps.head_end()];
        for (index, kernel) in kernels.iter().enumerate().skip(self.steps.head) {
            launches.extend(self.step_launches(index, kernel, rows)?);
            rows = 0..outputs.len();
        }
        Ok(launches)
    }

    /// The address of a value's `row`.
    fn row_address(&self, value: Value, row: usize) -> Address {
        self.address(value) + (4 * row * self.steps.widths[value.0]) as u64
    }

    /// A step on `rows` of its input.
    pub(super) fn step_launches(
        &self,
        index: usize,
        kernel: &StepKernel,
        rows: Range<usize>,
    ) -> Result<Vec<Launch>> {
        let memory = &self.memory;
        match (&self.steps.all[index], &self.constants[index], kernel) {
            (
                Step::Embed { table, out },
                &Constants::Embed { tiles },
                StepKernel::Embed(kernel),
            ) => {
                let out = self.address(*out);
                Ok(vec![kernel.launch(
                    tiles,
                    table.scale,
                    table.k(),
                    memory.rows.address,
                    rows.len(),
                    out,
                )?])
            }
            (
                Step::Product(fused),
                Constants::Product {
                    weights,
                    norm,
                    routing_bias,
                },
                StepKernel::Product(kernel),
            ) => kernel.launches(&ProductOperands {
                tokens: rows.len(),
                input: self.row_address(fused.input, rows.start),
                weights: weights.clone(),
                routes: fused.routing.as_ref().map(|routing| Routes::Logits {
                    logits: self.address(routing.logits),
                    bias: *routing_bias,
                    scale: routing.scale,
                }),
                norm: *norm,
                residual: fused.residual.map(|it| Residual {
                    base: self.address(it.base),
                    scale: it.scale,
                    gate: it.gate.map_or(0, |gate| self.address(gate)),
                }),
                limits: fused.clamps.map(|clamp| clamp.unwrap_or(f32::INFINITY)),
                outputs: fused
                    .outputs
                    .iter()
                    .map(|&value| self.address(value))
                    .collect(),
                scratch: memory.staged.address,
            }),
            (
                Step::Attention {
                    inputs,
                    gate,
                    attention,
                    out,
                },
                &Constants::Attention { turns, norms },
                StepKernel::Attention(kernel),
            ) => {
                let at_once = attention
                    .window
                    .map_or(rows.len(), |_| ring_rows(self.capacity));
                let piece = |first: usize| {
                    let at = |value| self.row_address(value, first);
                    let [query, key, value] = inputs.map(at);
                    kernel.launches(&AttentionOperands {
                        rows: memory.rows.address + (first * size_of::<DeviceRow>()) as u64,
                        count: at_once.min(rows.len() - first),
                        query,
                        key,
                        value,
                        gates: gate.and_then(Gate::value).map_or(0, at),
                        turns,
                        magnitude: attention.rope.magnitude,
                        scale: attention.scale,
                        norms,
                        cache: self.kept[index],
                        ring: self.ring(attention),
                        parts: memory.parts.address,
                        queries: memory.staged.address,
                        out: at(*out),
                    })
                };
                let pieces = (0..rows.len()).step_by(at_once).map(piece);
                Ok(pieces.collect::<Result<Vec<_>>>()?.concat())
            }
            (
                Step::DeltaNet { inputs, net, out },
                &Constants::DeltaNet(weights),
                StepKernel::DeltaNet(kernel),
            ) => kernel.launches(&DeltaNetOperands {
                rows: memory.rows.address,
                count: rows.len(),
                chunks: memory.staged.address,
                inputs: inputs.map(|input| self.address(input)),
                weights,
                states: self.kept[index],
                stash: self.stash(index, net),
                out: self.address(*out),
            }),
            (
                Step::Handover {
                    handover,
                    join,
                    out,
                },
                &Constants::Handover(norms),
                StepKernel::Handover(kernel),
            ) => Ok(vec![kernel.launch(&HandoverOperands {
                rows: memory.rows.address,
                count: rows.len(),
                width: self.steps.widths[handover.hidden.0],
                hidden: self.address(handover.hidden),
                norms,
                rings: memory.remembered.address,
                joined: (join.as_ref()).map(|it| [it.embedded, *out].map(|it| self.address(it))),
            })?]),
            _ => unreachable!("constants and kernels are made step by step"),
        }
    }
}
