//! A product of weights and activations, apart from any way of computing it.

use std::fmt;
use std::sync::Arc;

use serde::Serialize;

use super::Epilogue;
use crate::codegen::{Layout, STEP_VALUES, block_scale_field, fp8_unit, grid_words};
use crate::error::Result;
use crate::spec::{
    Arch, Facts, Format, GemmFacts, Input, Kind, Lossy, Operation, Rotation, ShapeCase, Specs,
    Variant,
};

/// Everything that is baked into a kernel. Its text is the name under which profiles store it.
#[derive(Clone, Debug, Serialize)]
pub struct Product {
    pub operation: Operation,
    /// The tokens that it is tuned for. Above 1, a kernel takes any number.
    pub m: usize,
    pub k: usize,
    /// Any number for `matmul`; gate and up, of equal `n`; or else one. A shared expert's follow
    /// the routed ones, and have their shape.
    pub matrices: Vec<MatrixShape>,
    /// Present exactly for the operations that have experts.
    pub experts: Option<ExpertShape>,
    /// The input goes through RMSNorm first.
    pub norm: bool,
    /// In a `matmul` of several matrices it is the first one's, and has no operands.
    pub epilogue: Epilogue,
    /// The caller may run the stage kernel apart, and share its int8 result among products.
    pub quantized: bool,
    /// It serves prompts: every kernel for it, whatever `m`, must sum in the same order.
    pub prefill: bool,
    /// Wide steps will sum in the order of its kernel, so that should have a twin. Not part of its name.
    pub widens: bool,
    /// It is a model's, and no shape that the user named. Not part of its name.
    pub in_model: bool,
    /// See [`Self::in_lossy`].
    pub lossy: Option<Lossy>,
    /// Not part of its name.
    pub pairing: Option<Pairing>,
    /// All of its model's matrices are F32, so nothing else has rounded its input. Not part of its name.
    pub precise: bool,
}

/// In a prompt, gate and up write the operand of the down projection as its kernel takes it, and
/// leave their sorted routing to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub enum Pairing {
    HandsOn,
    TakesOver,
}

#[derive(Clone, Debug, Serialize)]
pub struct MatrixShape {
    #[serde(serialize_with = "Format::serialize_name")]
    pub format: Arc<Format>,
    pub n: usize,
    pub bias: bool,
}

#[derive(Clone, Copy, Debug, Serialize)]
pub struct ExpertShape {
    pub count: usize,
    pub used: usize,
    pub routing: RoutingInput,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub enum RoutingInput {
    /// Ids and routing weights, read once the kernel before has finished. An id beyond the table
    /// counts as the last, and raises a flag.
    Given,
    /// The router's logits, from which each block finds its experts.
    Logits(Router),
}

/// How logits become a choice of experts and their weights.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct Router {
    /// A score is the sigmoid of its logit, and not a softmax over all experts.
    pub sigmoid: bool,
    /// Experts are chosen by score plus bias, and not by logit.
    pub biased: bool,
    /// The chosen scores are divided by their sum.
    pub normalised: bool,
    /// A kernel before has waited for the logits and for a shared expert's weight, so a `moe_down`
    /// may read them before its own wait.
    pub settled: bool,
    /// Only with a bias.
    pub groups: Option<Groups>,
}

/// The experts lie in `count` equal runs, and only those of the `used` best runs can be chosen. A
/// run counts for the sum of its two largest biased scores. Of equal ones the first is better.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct Groups {
    pub count: usize,
    pub used: usize,
}

impl Groups {
    /// A lane of one warp ranks each.
    pub const MOST: usize = 32;
}

impl Product {
    /// With nothing fused into it. An operation that has experts still needs them set.
    pub fn bare(operation: Operation, m: usize, k: usize, matrices: Vec<MatrixShape>) -> Self {
        Self {
            operation,
            m,
            k,
            matrices,
            experts: None,
            norm: false,
            epilogue: Epilogue::bare(operation),
            quantized: false,
            prefill: false,
            widens: false,
            in_model: false,
            lossy: None,
            pairing: None,
            precise: false,
        }
    }

    /// A bare operation, as benchmarks time it.
    pub fn from_case(case: &ShapeCase, specs: &Specs) -> Result<Self> {
        let matrix = MatrixShape {
            format: specs.format(&case.format)?,
            n: case.n,
            bias: false,
        };
        let gated = matches!(case.operation, Operation::GateUp | Operation::MoeGateUp);
        let matrices = vec![matrix; 1 + usize::from(gated)];
        Ok(Self {
            experts: case.operation.has_experts().then_some(ExpertShape {
                count: case.experts,
                used: case.used,
                routing: RoutingInput::Given,
            }),
            ..Self::bare(case.operation, case.m, case.k, matrices)
        })
    }

    /// The same product with such activations, if the tensor cores can take all its weights with them.
    pub fn in_lossy(&self, lossy: Lossy) -> Option<Self> {
        let suits = |matrix: &MatrixShape| match lossy {
            Lossy::Fp8 => self.m > 1 && fp8_unit(&matrix.format).is_some(),
            Lossy::Fp4 => block_scale_field(&matrix.format).is_some(),
        };
        self.matrices.iter().all(suits).then(|| Self {
            lossy: Some(lossy),
            pairing: None,
            ..self.clone()
        })
    }

    /// The product as it will be computed, if `lossy` is wanted wherever the weights allow it.
    pub fn rounded(self, lossy: Option<Lossy>) -> Self {
        lossy.and_then(|it| self.in_lossy(it)).unwrap_or(self)
    }

    /// Whether it can be that side of a pair.
    pub fn can_take_part(&self, pairing: Pairing) -> bool {
        let suits = match pairing {
            Pairing::HandsOn => self.factors() == 2,
            Pairing::TakesOver => {
                matches!(self.operation, Operation::Matmul | Operation::MoeDown)
                    && !self.norm
                    && self.rotation().is_none()
            }
        };
        suits && self.prefill && self.lossy.is_none() && !self.precise
    }

    /// Whether the tensor cores take both sides in two parts.
    pub fn splits(&self) -> bool {
        self.precise && self.prefill
    }

    /// Whether one more slot holds an expert that every token takes. It needs routing from logits.
    pub fn has_shared_expert(&self) -> bool {
        self.epilogue.shared.is_some()
    }

    /// Whether variants of this kind and input may run it, whatever their shapes.
    pub fn admits(&self, variant: &Variant) -> bool {
        self.objection(variant).is_none()
    }

    /// Why it does not admit a variant, worded to follow the variant's name.
    pub fn objection(&self, variant: &Variant) -> Option<&'static str> {
        if !variant.operations.contains(&self.operation) {
            Some("lacks this operation")
        } else if self.lossy != variant.input.lossy() {
            Some(match (self.lossy, variant.input) {
                (None, Input::Fp8) => "needs quantized weights and --activations fp8",
                (None, _) => "needs NVFP4 weights and --activations fp4",
                (Some(Lossy::Fp8), _) => "takes no 8-bit floats",
                (Some(Lossy::Fp4), _) => "takes no 4-bit activations",
            })
        } else if self.pairing.is_some() && (variant.input != Input::F16 || variant.is_wgsl()) {
            Some("takes no f16, in which gate and up hand on their results")
        } else if self.splits() && variant.persistent {
            Some("is persistent, and a model in F32 takes each step three times")
        } else if self.quantized && (variant.kind, variant.input) != (Kind::Matvec, Input::Int8) {
            Some("takes no quantized activations")
        } else if self.quantized && self.rotation().is_some() {
            Some("cannot rotate activations that are quantized already")
        } else if (self.matrices.iter()).any(|it| it.format.rotation != self.rotation()) {
            Some("converts the input once, so all formats must have the same rotation")
        } else if self.prefill && variant.kind != Kind::Gemm {
            Some("is not of the kind gemm, which prefill needs")
        } else if self.prefill && variant.twin_of.is_some() {
            Some("is a twin, which only decode takes")
        } else if (variant.kind, variant.input) == (Kind::Gemm, Input::Int8)
            && self.matrices.iter().any(|it| it.format.has_float_codes())
        {
            Some("is a gemm of int8, which takes no float weights")
        } else if (variant.kind, variant.input) == (Kind::Gemm, Input::Int8)
            && variant.twin_of.is_none()
            && self.matrices.iter().any(|it| it.format.span() < 16)
        {
            Some("is a gemm of int8, which needs 16 weights under each scale")
        } else {
            None
        }
    }

    /// Of the input, which all matrices share.
    pub fn rotation(&self) -> Option<Rotation> {
        self.matrices[0].format.rotation
    }

    pub fn steps(&self) -> usize {
        self.k.div_ceil(STEP_VALUES)
    }

    pub fn router(&self) -> Option<Router> {
        match self.experts?.routing {
            RoutingInput::Logits(router) => Some(router),
            RoutingInput::Given => None,
        }
    }

    /// Experts for each token, the shared one included.
    pub fn used(&self) -> usize {
        self.experts
            .map_or(1, |it| it.used + usize::from(self.has_shared_expert()))
    }

    /// Experts to choose from, the shared one included.
    pub fn pool(&self) -> usize {
        self.experts
            .map_or(1, |it| it.count + usize::from(self.has_shared_expert()))
    }

    /// Matrices that meet in one output of one expert.
    pub fn factors(&self) -> usize {
        1 + usize::from(matches!(
            self.operation,
            Operation::GateUp | Operation::MoeGateUp
        ))
    }

    /// How many of the matrices, from the first, are tables of experts.
    pub fn tables(&self) -> usize {
        self.experts.map_or(0, |_| {
            self.matrices.len() / (1 + usize::from(self.has_shared_expert()))
        })
    }

    /// Rows of input for each token.
    pub fn inputs(&self) -> usize {
        if self.operation == Operation::MoeDown {
            self.used()
        } else {
            1
        }
    }

    /// Rows of each output for each token.
    pub fn slots(&self) -> usize {
        if matches!(self.operation, Operation::MoeGateUp | Operation::MoeMatmul) {
            self.used()
        } else {
            1
        }
    }

    /// Matrices that meet in one output.
    pub fn sources(&self) -> usize {
        match self.operation {
            Operation::Matmul | Operation::MoeMatmul => 1,
            Operation::GateUp | Operation::MoeGateUp => 2,
            Operation::MoeDown => self.used(),
        }
    }

    /// The length of a row of each output.
    pub fn outputs(&self) -> Vec<usize> {
        match self.operation {
            Operation::Matmul => self.matrices.iter().map(|matrix| matrix.n).collect(),
            _ => vec![self.matrices[0].n],
        }
    }

    /// Each format once, in order of appearance.
    pub fn formats(&self) -> Vec<Arc<Format>> {
        let mut formats: Vec<Arc<Format>> = Vec::new();
        for matrix in &self.matrices {
            if !formats.iter().any(|it| it.name == matrix.format.name) {
                formats.push(matrix.format.clone());
            }
        }
        formats
    }

    /// The file bytes of the weights that one token needs.
    pub fn bytes_per_token(&self) -> usize {
        let bytes =
            |it: &MatrixShape| it.n * self.k / it.format.block_values * it.format.block_bytes;
        let (routed, dense) = self.matrices.split_at(self.tables());
        let used = self.experts.map_or(0, |experts| experts.used);
        used * routed.iter().map(bytes).sum::<usize>() + dense.iter().map(bytes).sum::<usize>()
    }

    pub fn facts(&self, sms: usize) -> Facts {
        let layouts: Vec<Layout> = self.formats().iter().map(|it| Layout::new(it)).collect();
        let most = |measure: fn(&Layout) -> usize| layouts.iter().map(measure).max().unwrap_or(0);
        let quantized = self.matrices.iter().filter(|it| !it.format.is_float());
        let quantized = quantized.map(|it| Layout::new(&it.format).pair_words());
        Facts {
            m: self.m as i64,
            n: self.outputs().iter().sum::<usize>() as i64,
            k: self.k as i64,
            steps: self.steps() as i64,
            sources: self.sources() as i64,
            slots: self.slots() as i64,
            inputs: self.inputs() as i64,
            width: if self.experts.is_some() {
                1
            } else {
                self.m as i64
            },
            pair_words: quantized.max().unwrap_or(most(Layout::pair_words)) as i64,
            widest_words: most(Layout::pair_words) as i64,
            first_words: layouts[0].pair_words() as i64,
            planes: most(Layout::planes) as i64,
            sms: sms as i64,
            extra_registers: 0,
            widens: self.widens.into(),
            gemm: GemmFacts {
                factors: self.factors() as i64,
                pool: self.pool() as i64,
                entries: (self.m * self.used()) as i64,
                table_bytes: 4 * grid_words(&self.formats()) as i64,
                shared_limit: 0,
            },
        }
    }

    pub fn facts_on(&self, arch: &Arch, sms: usize) -> Facts {
        let mut facts = self.facts(sms);
        facts.extra_registers = arch.extra_registers.into();
        facts.gemm.shared_limit = arch.shared_bytes_per_block as i64;
        facts
    }
}

impl fmt::Display for Product {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let mut formats: Vec<&str> = self.matrices.iter().map(|it| &*it.format.name).collect();
        if self.formats().len() == 1 {
            formats.truncate(1);
        }
        let outputs: Vec<String> = self.outputs().iter().map(usize::to_string).collect();
        let (formats, n) = (formats.join("+"), outputs.join("+"));
        write!(
            formatter,
            "{} {formats} m={} n={n} k={}",
            self.operation, self.m, self.k
        )?;
        if let Some(ExpertShape { count, used, .. }) = self.experts {
            write!(formatter, " experts={used}/{count}")?;
        }
        if let Some(Groups { count, used }) = self.router().and_then(|it| it.groups) {
            write!(formatter, " groups={used}/{count}")?;
        }
        let router = |trait_of: fn(Router) -> bool| self.router().is_some_and(trait_of);
        let before = [
            ("shared", self.has_shared_expert()),
            ("routing", router(|_| true)),
            ("sigmoid", router(|it| it.sigmoid)),
            ("biased", router(|it| it.biased)),
            ("unnormalised", router(|it| !it.normalised)),
            ("norm", self.norm),
        ];
        let after = [
            ("quantized", self.quantized),
            ("prefill", self.prefill),
            (self.lossy.map_or("", Lossy::name), self.lossy.is_some()),
        ];
        for (word, present) in [&before[..], &self.epilogue.words(), &after].concat() {
            if present {
                write!(formatter, " {word}")?;
            }
        }
        for (index, _) in self.matrices.iter().enumerate().filter(|(_, it)| it.bias) {
            write!(formatter, " bias{index}")?;
        }
        Ok(())
    }
}
