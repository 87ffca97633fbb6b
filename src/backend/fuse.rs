//! Joins a plan's plain operations into the few that a GPU launches: norms become prologues,
//! projections of one input share a launch, and SwiGLU and residuals become epilogues.

use std::collections::{HashMap, HashSet};
use std::ops::Range;
use std::sync::Arc;

use crate::codegen::{ExpertShape, MOST_SLOTS, MatrixShape, Product, Router, RoutingInput};
use crate::error::{Error, Result};
use crate::model::{
    Attention, DeltaNet, Experts, Gate, Graph, Handover, Join, Matrix, Norm, Op, Routing, Scoring,
    Value,
};
use crate::spec::Operation;

pub enum Step {
    Embed {
        table: Matrix,
        out: Value,
    },
    Product(Fused),
    Attention {
        inputs: [Value; 3],
        gate: Option<Gate>,
        attention: Attention,
        out: Value,
    },
    DeltaNet {
        inputs: [Value; 4],
        net: DeltaNet,
        out: Value,
    },
    Handover {
        handover: Handover,
        join: Option<Join>,
        out: Value,
    },
}

pub struct Fused {
    pub operation: Operation,
    pub input: Value,
    pub norm: Option<Norm>,
    pub operands: Vec<Operand>,
    pub routing: Option<Routing>,
    /// Of SwiGLU, and of a shared expert's.
    pub clamps: [Option<f32>; 2],
    pub residual: Option<Addition>,
    pub outputs: Vec<Value>,
    /// The plan's name for the input, after its norm.
    source: Value,
}

/// The output is `base + scale * sigmoid(gate) * result`.
#[derive(Clone, Copy)]
pub struct Addition {
    pub base: Value,
    pub scale: f32,
    pub gate: Option<Value>,
}

pub enum Operand {
    Dense {
        matrix: Matrix,
        bias: Option<Arc<[f32]>>,
    },
    Experts(Experts),
}

impl Operand {
    pub fn matrices(&self) -> &[Matrix] {
        match self {
            Self::Dense { matrix, .. } => std::slice::from_ref(matrix),
            Self::Experts(experts) => &experts.0,
        }
    }
}

impl Fused {
    /// The problem that this is for `m` tokens.
    pub fn product(&self, m: usize) -> Product {
        let shape = |operand: &Operand| MatrixShape {
            format: operand.matrices()[0].tensor.format.clone(),
            n: operand.matrices()[0].n(),
            bias: matches!(operand, Operand::Dense { bias: Some(_), .. }),
        };
        let first = self.operands[0].matrices();
        Product {
            operation: self.operation,
            m,
            k: first[0].k(),
            matrices: self.operands.iter().map(shape).collect(),
            experts: self.routing.as_ref().map(|routing| ExpertShape {
                count: first.len(),
                used: routing.used,
                shared: self
                    .operands
                    .iter()
                    .any(|it| matches!(it, Operand::Dense { .. })),
                routing: RoutingInput::Logits(Router {
                    sigmoid: routing.scoring == Scoring::Sigmoid,
                    biased: routing.bias.is_some(),
                    normalised: routing.normalise,
                }),
            }),
            norm: self.norm.is_some(),
            residual: self.residual.is_some(),
            gated: self.residual.is_some_and(|it| it.gate.is_some()),
            clamped: self.clamps.iter().any(Option::is_some),
            quantized: false,
            prefill: false,
            fp4: false,
        }
    }
}

impl Step {
    pub fn inputs(&self) -> Vec<Value> {
        match self {
            Self::Embed { .. } => Vec::new(),
            Self::Attention { inputs, gate, .. } => inputs
                .iter()
                .copied()
                .chain(gate.and_then(Gate::value))
                .collect(),
            Self::DeltaNet { inputs, .. } => inputs.to_vec(),
            Self::Handover { handover, join, .. } => handover.inputs(join.as_ref()),
            Self::Product(fused) => {
                let logits = fused.routing.as_ref().map(|it| it.logits);
                let (base, gate) = fused.residual.map(|it| (it.base, it.gate)).unzip();
                [Some(fused.input), logits, base, gate.flatten()]
                    .into_iter()
                    .flatten()
                    .collect()
            }
        }
    }

    pub fn outputs(&self) -> &[Value] {
        match self {
            Self::Embed { out, .. }
            | Self::Attention { out, .. }
            | Self::DeltaNet { out, .. }
            | Self::Handover { out, .. } => std::slice::from_ref(out),
            Self::Product(fused) => &fused.outputs,
        }
    }
}

/// A plan after fusion.
pub struct Steps {
    /// The trunk, all that keeps the draft blocks up to date, the head, and the rest of each block.
    pub all: Vec<Step>,
    /// The index of the head's first step.
    pub head: usize,
    /// The length of each value, which a shared expert's slot adds to.
    pub widths: Vec<usize>,
    pub drafts: Vec<DraftSteps>,
}

/// The steps of a [`DraftBlock`](crate::model::DraftBlock).
pub struct DraftSteps {
    pub fill: Range<usize>,
    pub rest: Range<usize>,
    pub logits: Value,
}

impl Steps {
    pub fn new(plan: &Graph) -> Result<Self> {
        let mut widths = plan.widths.clone();
        let (mut all, mut drafts) = (Vec::new(), Vec::new());
        let mut add = |ops: &[Op]| -> Result<Range<usize>> {
            let start = all.len();
            all.extend(adopt_shared_experts(fuse(ops)?, &mut widths));
            Ok(start..all.len())
        };
        add(&plan.trunk)?;
        let blocks = &plan.drafter.blocks;
        let fills: Vec<_> = blocks.iter().map(|block| add(&block.fill)).collect();
        add(&plan.drafter.remember)?;
        let head = add(&plan.head)?.start;
        for (block, fill) in blocks.iter().zip(fills) {
            let (fill, rest, logits) = (fill?, add(&block.rest)?, block.logits);
            drafts.push(DraftSteps { fill, rest, logits });
        }
        let mut written = HashSet::new();
        for step in &all {
            if !step.inputs().iter().all(|input| written.contains(input)) {
                return Err(unfusable("a result that fusion leaves unwritten"));
            }
            written.extend(step.outputs().iter().copied());
        }
        Ok(Self {
            all,
            head,
            widths,
            drafts,
        })
    }

    /// The index after the head's last step.
    pub fn head_end(&self) -> usize {
        (self.drafts.first()).map_or(self.all.len(), |it| it.rest.start)
    }
}

fn unfusable(what: &str) -> Error {
    Error::Model(format!(
        "the GPU has no kernel for {what}; use --device cpu"
    ))
}

fn fuse(ops: &[Op]) -> Result<Vec<Step>> {
    let mut steps = Vec::new();
    let mut norms: HashMap<Value, (Value, Norm)> = HashMap::new();
    for op in ops.iter().cloned() {
        let start = |operation, source, operands, routing, clamp, out| {
            let (input, norm) = norms.get(&source).cloned().unzip();
            let (input, outputs) = (input.unwrap_or(source), vec![out]);
            Step::Product(Fused {
                operation,
                input,
                norm,
                operands,
                routing,
                clamps: [clamp, None],
                residual: None,
                outputs,
                source,
            })
        };
        // The last step, while its epilogue is still open.
        let last = match steps.last_mut() {
            Some(Step::Product(fused)) if fused.residual.is_none() => Some(fused),
            _ => None,
        };
        match op {
            Op::DeltaNet { inputs, net, out } => steps.push(Step::DeltaNet { inputs, net, out }),
            Op::Handover {
                handover,
                join,
                out,
            } => steps.push(Step::Handover {
                handover,
                join,
                out,
            }),
            Op::Embed { table, out } => steps.push(Step::Embed { table, out }),
            Op::RmsNorm { input, norm, out } => {
                norms.insert(out, (input, norm));
            }
            Op::MatMul {
                input,
                matrix,
                bias,
                out,
            } => {
                let operand = Operand::Dense { matrix, bias };
                match last.filter(|it| it.operation == Operation::Matmul && it.source == input) {
                    Some(last) => {
                        last.operands.push(operand);
                        last.outputs.push(out);
                    }
                    None => steps.push(start(
                        Operation::Matmul,
                        input,
                        vec![operand],
                        None,
                        None,
                        out,
                    )),
                }
            }
            Op::Attention {
                query,
                key,
                value,
                attention,
                out,
                gate,
            } => {
                steps.push(Step::Attention {
                    gate,
                    inputs: [query, key, value],
                    attention,
                    out,
                });
            }
            Op::SwiGlu {
                gate,
                up,
                out,
                clamp,
            } => {
                let last =
                    last.filter(|it| it.operation == Operation::Matmul && it.outputs == [gate, up]);
                let last = last.ok_or_else(|| unfusable("a SwiGLU apart from its projections"))?;
                (last.operation, last.clamps[0], last.outputs) =
                    (Operation::GateUp, clamp, vec![out]);
            }
            Op::ExpertGateUp {
                input,
                routing,
                gate,
                up,
                out,
                clamp,
            } => {
                let operands = vec![Operand::Experts(gate), Operand::Experts(up)];
                steps.push(start(
                    Operation::MoeGateUp,
                    input,
                    operands,
                    Some(routing),
                    clamp,
                    out,
                ));
            }
            Op::ExpertDown {
                input,
                routing,
                down,
                out,
            } => {
                // See `RoutingInput::Logits`.
                last.filter(|it| {
                    it.operation == Operation::MoeGateUp && it.routing.as_ref() == Some(&routing)
                })
                .ok_or_else(|| unfusable("experts' down projections apart from their gates"))?;
                steps.push(start(
                    Operation::MoeDown,
                    input,
                    vec![Operand::Experts(down)],
                    Some(routing),
                    None,
                    out,
                ));
            }
            Op::Add {
                base,
                delta,
                scale,
                out,
                gate,
            } => {
                let last =
                    last.filter(|it| it.operation != Operation::MoeGateUp && it.outputs == [delta]);
                let last = last.ok_or_else(|| unfusable("an addition apart from a projection"))?;
                (last.residual, last.outputs) = (Some(Addition { base, scale, gate }), vec![out]);
            }
        }
    }
    Ok(steps)
}

/// Makes a shared expert one more slot of the routed experts before it, where it has their shape.
fn adopt_shared_experts(steps: Vec<Step>, widths: &mut [usize]) -> Vec<Step> {
    use Step::Product;
    let mut kept = Vec::new();
    for step in steps {
        kept.push(step);
        let [
            ..,
            Product(gate_up),
            Product(down),
            Product(own_gate_up),
            Product(own_down),
        ] = &mut kept[..]
        else {
            continue;
        };
        let (Some(routed), Some(own)) = (down.residual, own_down.residual) else {
            continue;
        };
        let rows = |fused: &Fused| fused.operands[0].matrices()[0].n();
        let mut operands = own_gate_up.operands.iter().chain(&own_down.operands);
        let is_shared_expert = (down.operation, own_gate_up.operation)
            == (Operation::MoeDown, Operation::GateUp)
            && own_gate_up.source == gate_up.source
            && own_gate_up.outputs == [own_down.input]
            && (down.outputs == [own.base] && own.scale == routed.scale && routed.gate.is_none())
            && rows(own_gate_up) == rows(gate_up)
            && down.routing.as_ref().is_some_and(|it| it.used < MOST_SLOTS)
            && operands.all(|it| matches!(it, Operand::Dense { bias: None, .. }));
        if is_shared_expert {
            widths[down.input.0] += rows(gate_up);
            gate_up.operands.append(&mut own_gate_up.operands);
            gate_up.clamps[1] = own_gate_up.clamps[0];
            down.operands.append(&mut own_down.operands);
            down.residual = Some(Addition {
                gate: own.gate,
                ..routed
            });
            down.outputs = own_down.outputs.clone();
            kept.truncate(kept.len() - 2);
        }
    }
    kept
}
