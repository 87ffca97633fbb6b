//! Turns steps into launches, with the addresses of their operands.

use std::ops::Range;

use super::program::StepKernel;
use super::weights::Constants;
use super::{CudaBackend, Reach};
use crate::backend::Phase;
use crate::backend::fuse::Step;
use crate::device::Launch;
use crate::error::Result;
use crate::kernels::{
    AttentionOperands, DeltaNetOperands, DeviceRow, HandoverOperands, ProductOperands, Residual,
    Routes,
};
use crate::model::Gate;

impl CudaBackend {
    pub(super) fn launches(&self, phase: Phase, count: usize, reach: Reach) -> Result<Vec<Launch>> {
        let (trunk, outputs) = match phase {
            Phase::Decode => (self.decode_kernels(count), 0..count),
            Phase::Prefill => (&self.programs.prefill[..], count - 1..count),
        };
        let mut launches = Vec::new();
        for (index, kernel) in trunk[..self.steps.head].iter().enumerate() {
            launches.extend(self.step_launches(index, kernel, 0..count, phase)?);
        }
        if reach != Reach::Trunk {
            let head = &self.decode_kernels(outputs.len())[..self.steps.head_end()];
            for (index, kernel) in head.iter().enumerate().skip(self.steps.head) {
                let rows = if index == self.steps.head {
                    outputs.clone()
                } else {
                    0..outputs.len()
                };
                launches.extend(self.step_launches(index, kernel, rows, phase)?);
            }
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

    /// A step on `rows` of its input.
    pub(super) fn step_launches(
        &self,
        index: usize,
        kernel: &StepKernel,
        rows: Range<usize>,
        phase: Phase,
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
                input: self.address(fused.input)
                    + (4 * rows.start * self.steps.widths[fused.input.0]) as u64,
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
                let [query, key, value] = inputs.map(|input| self.address(input));
                kernel.launches(&AttentionOperands {
                    rows: memory.rows.address,
                    count: rows.len(),
                    query,
                    key,
                    value,
                    gates: gate
                        .and_then(Gate::value)
                        .map_or(0, |gates| self.address(gates)),
                    turns,
                    magnitude: attention.rope.magnitude,
                    scale: attention.scale,
                    norms,
                    cache: self.kept[index],
                    ring: self.ring(attention),
                    parts: memory.parts.address,
                    out: self.address(*out),
                })
            }
            (
                Step::DeltaNet { inputs, net, out },
                &Constants::DeltaNet(weights),
                StepKernel::DeltaNet(kernel),
            ) => Ok(vec![kernel.launch(&DeltaNetOperands {
                rows: memory.rows.address,
                count: rows.len(),
                one_sequence: phase == Phase::Prefill,
                inputs: inputs.map(|input| self.address(input)),
                weights,
                states: self.kept[index],
                stash: self.stash(index, net),
                out: self.address(*out),
            })?]),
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
