//! Calls of a product: matmul, gate and up, and their expert forms.

use super::{DeviceNorm, Passes, float};
use crate::codegen::{Extent, Pace, ProductSource};
use crate::device::{Address, Device, Launch};
use crate::error::Result;
use crate::report::Report;

/// One entry of a table of experts. Their weights may lie anywhere.
#[derive(Clone, Copy, bytemuck::NoUninit)]
#[repr(C)]
pub struct ExpertEntry {
    weights: Address,
    scale: f32,
    padding: u32,
}

impl ExpertEntry {
    pub fn new(weights: Address, scale: f32) -> Self {
        Self {
            weights,
            scale,
            padding: 0,
        }
    }
}

#[derive(Clone, Copy)]
pub enum Weights {
    /// `bias` is null where the product has none.
    Dense {
        tiles: Address,
        scale: f32,
        bias: Address,
    },
    /// An [`ExpertEntry`] for each expert. WGSL cannot follow a pointer, so there they must all lie
    /// in the allocation or part that `tiles` starts.
    Experts { table: Address, tiles: Address },
}

#[derive(Clone, Copy)]
pub enum Routes {
    /// `[tokens, used]` each, in `u32` and `f32`. An id beyond the table sets the `u32` at `fault`.
    Given {
        ids: Address,
        shares: Address,
        fault: Address,
    },
    /// `[tokens, experts]`. `bias` is null where the router has none, and `scale` multiplies the weights.
    Logits {
        logits: Address,
        bias: Address,
        scale: f32,
    },
}

/// The output is `base + scale * sigmoid(gate) * result`. `gate` is null where the product has none.
#[derive(Clone, Copy)]
pub struct Residual {
    pub base: Address,
    pub scale: f32,
    pub gate: Address,
}

/// What a call reads and writes. It has exactly the parts that its product names.
#[derive(Clone)]
pub struct ProductOperands {
    pub tokens: usize,
    pub input: Address,
    pub weights: Vec<Weights>,
    pub routes: Option<Routes>,
    pub norm: Option<DeviceNorm>,
    pub residual: Option<Residual>,
    /// The limit of SwiGLU, and that of a shared expert's. Infinite where there is none.
    pub limits: [f32; 2],
    pub outputs: Vec<Address>,
    /// [`ProductKernel::scratch_bytes`] that no other call in flight needs.
    pub scratch: Address,
}

#[derive(Clone)]
pub struct ProductKernel {
    passes: Passes,
    pub pace: Pace,
    /// See [`crate::codegen::Candidate::order`].
    pub order: String,
    scratch: Extent,
}

impl ProductKernel {
    /// One's failure does not fail the others.
    pub fn compile_all(
        device: &dyn Device,
        sources: &[&ProductSource],
        report: &dyn Report,
    ) -> Vec<Result<Self>> {
        let all = Vec::from_iter(sources.iter().map(|source| &source.passes[..]));
        let assemble = |(source, passes): (&&ProductSource, Result<Passes>)| {
            Ok(Self {
                passes: passes?,
                pace: source.pace,
                order: source.order.clone(),
                scratch: source.scratch,
            })
        };
        let compiled = Passes::compile_all(device, &all, report);
        sources.iter().zip(compiled).map(assemble).collect()
    }

    /// The same kernels at another pace.
    pub fn at(&self, pace: Pace) -> Self {
        Self {
            pace,
            ..self.clone()
        }
    }

    pub fn spilled_bytes(&self) -> usize {
        (self.passes.0.iter())
            .map(|(kernel, _)| kernel.function.spilled_bytes)
            .sum()
    }

    pub fn scratch_bytes(&self, tokens: usize) -> usize {
        self.scratch.of(tokens)
    }

    pub fn launches(&self, operands: &ProductOperands) -> Result<Vec<Launch>> {
        let mut arguments: Vec<(String, u64)> = Vec::new();
        let mut pass = |name: &str, value: u64| arguments.push((name.to_owned(), value));
        pass("release", self.pace.release as u64);
        pass("prefetch_mb", self.pace.prefetch_mb.into());
        pass("x", operands.input);
        pass("tokens", operands.tokens as u64);
        pass("staged", operands.scratch);
        for (index, weights) in operands.weights.iter().enumerate() {
            match *weights {
                Weights::Dense { tiles, scale, bias } => {
                    pass(&format!("weights{index}"), tiles);
                    pass(&format!("scale{index}"), float(scale));
                    pass(&format!("bias{index}"), bias);
                }
                Weights::Experts { table, tiles } => {
                    pass(&format!("table{index}"), table);
                    pass(&format!("weights{index}"), tiles);
                }
            }
        }
        for (index, &output) in operands.outputs.iter().enumerate() {
            pass(&format!("out{index}"), output);
        }
        match operands.routes {
            Some(Routes::Given { ids, shares, fault }) => {
                pass("fault", fault);
                pass("ids", ids);
                pass("shares", shares);
            }
            Some(Routes::Logits {
                logits,
                bias,
                scale,
            }) => {
                pass("logits", logits);
                pass("routing_bias", bias);
                pass("routing_scale", float(scale));
            }
            None => {}
        }
        if let Some(norm) = operands.norm {
            pass("gain", norm.gain);
            pass("epsilon", float(norm.epsilon));
        }
        pass("limit", float(operands.limits[0]));
        pass("shared_limit", float(operands.limits[1]));
        if let Some(Residual { base, scale, gate }) = operands.residual {
            pass("residual", base);
            pass("residual_gate", gate);
            pass("residual_scale", float(scale));
        }
        self.passes.launches(operands.tokens, &arguments)
    }
}
