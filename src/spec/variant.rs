//! A validated tiling variant: its core template, tunable axes and constraints.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use toml::Spanned;

use super::Format;
use super::arch::{WGSL, read_features};
use super::catalog::find_named;
use super::rules::{NO_COST, PERSISTENT_VALUES, RawRequirement, Rules};
use super::source::{Entries, Formula, Location, Source};
use crate::error::{Error, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Operation {
    /// One or several matrices times the same input.
    Matmul,
    /// `silu(gate * x) * (up * x)`.
    GateUp,
    /// The same for each chosen expert.
    MoeGateUp,
    /// Each chosen expert's down projection, summed with the routing weights.
    MoeDown,
    /// Each chosen expert's matrix times the token's input. An input for each slot is this with one
    /// expert used, and a token for each slot.
    MoeMatmul,
}

impl Operation {
    pub const ALL: [Self; 5] = [
        Self::Matmul,
        Self::GateUp,
        Self::MoeGateUp,
        Self::MoeDown,
        Self::MoeMatmul,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::Matmul => "matmul",
            Self::GateUp => "gate_up",
            Self::MoeGateUp => "moe_gate_up",
            Self::MoeDown => "moe_down",
            Self::MoeMatmul => "moe_matmul",
        }
    }

    pub fn has_experts(self) -> bool {
        matches!(self, Self::MoeGateUp | Self::MoeDown | Self::MoeMatmul)
    }
}

impl fmt::Display for Operation {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.pad(self.name())
    }
}

impl FromStr for Operation {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        find_named("operation", name, &Self::ALL, |operation| operation.name()).copied()
    }
}

/// The kernels around a variant's core.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    /// For a few tokens, each with its own experts.
    #[default]
    Matvec,
    /// For many tokens, sorted by expert.
    Gemm,
}

/// The form in which weights take their activations.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Input {
    Int8,
    F16,
    Fp8,
    Fp4,
}

/// A form of activations that costs accuracy, and so is only taken when it is asked for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub enum Lossy {
    /// The weights are rounded to it too.
    Fp8,
    Fp4,
}

impl Lossy {
    /// As `--activations` has it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Fp8 => "fp8",
            Self::Fp4 => "fp4",
        }
    }

    pub fn bits(self) -> usize {
        match self {
            Self::Fp8 => 8,
            Self::Fp4 => 4,
        }
    }
}

impl Input {
    pub fn lossy(self) -> Option<Lossy> {
        match self {
            Self::Int8 | Self::F16 => None,
            Self::Fp8 => Some(Lossy::Fp8),
            Self::Fp4 => Some(Lossy::Fp4),
        }
    }
}

/// What decides how a kernel rounds its operands.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Precision {
    pub input: Input,
    /// Float weights take `input` too, and not `f32`. In a gemm they always do.
    pub floats_alike: bool,
}

impl Precision {
    /// `None` stands for `f32`.
    pub fn input_of(self, format: &Format) -> Option<Input> {
        (self.floats_alike || !format.has_float_codes()).then_some(self.input)
    }
}

#[derive(Clone, Debug)]
pub struct Variant {
    pub name: String,
    pub kind: Kind,
    pub summary: String,
    pub operations: Vec<Operation>,
    /// The core's template, relative to `templates/cuda` or `templates/wgsl`.
    pub core: String,
    pub input: Input,
    floats_alike: bool,
    /// The matvec whose bits it gives, where that one's `slices` equal its own `strands`.
    pub twin_of: Option<String>,
    /// A gemm whose blocks stay, and take one task after another.
    pub persistent: bool,
    /// GPU features without which it cannot run.
    pub features: Vec<String>,
    /// The spec as it was written.
    pub text: String,
    /// The axes that a user has set, as ` axis=value` each.
    pub fixed: String,
    pub(super) core_location: Location,
    pub(super) rules: Rules,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct RawVariant {
    name: Spanned<String>,
    #[serde(default)]
    kind: Kind,
    summary: Spanned<String>,
    operations: Spanned<Vec<Operation>>,
    core: Spanned<String>,
    input: Spanned<Input>,
    #[serde(default)]
    floats_alike: bool,
    twin_of: Option<Spanned<String>>,
    persistent: Option<Spanned<bool>>,
    #[serde(default)]
    features: Vec<Spanned<String>>,
    #[serde(default)]
    axes: Entries<Vec<i64>>,
    #[serde(default)]
    derived: Entries<Formula>,
    #[serde(default)]
    require: Vec<RawRequirement>,
}

impl Variant {
    /// `file` is for messages. Whether the core exists is left to [`super::Specs::load`].
    pub fn parse(file: &str, text: &str) -> Result<Self> {
        let source = Source::new(file, text);
        let raw: RawVariant = source.read()?;
        if raw.operations.get_ref().is_empty() {
            return source.fail(&raw.operations, "name at least one operation");
        }
        let (kind, input) = (raw.kind, *raw.input.get_ref());
        match (kind, input) {
            (Kind::Matvec, Input::Fp8 | Input::Fp4) => {
                return source.fail(&raw.input, "this input needs `kind = \"gemm\"`");
            }
            (_, Input::Int8) if raw.floats_alike => {
                return source.fail(&raw.input, "`floats_alike` needs the input \"f16\"");
            }
            _ => {}
        }
        let (axes, derived) = (&raw.axes, &raw.derived);
        let has = |name: &str| (axes.keys().chain(derived.keys())).any(|it| it.get_ref() == name);
        if let Some(twin) = &raw.twin_of
            && !(kind == Kind::Gemm && input.lossy().is_none() && has("strands"))
        {
            return source.fail(
                twin,
                "a twin is a gemm of \"f16\" or \"int8\" that has a value `strands`",
            );
        }
        let features = read_features(&source, &raw.features)?;
        let persistent = raw.persistent.filter(|it| *it.get_ref());
        if let Some(key) = &persistent
            && !(kind == Kind::Gemm
                && raw.twin_of.is_none()
                && matches!(input, Input::F16 | Input::Fp8)
                && features.iter().any(|it| it == "wgmma")
                && PERSISTENT_VALUES.into_iter().all(has))
        {
            let message = format!(
                "a persistent variant is a gemm of \"f16\" or \"fp8\" with the feature wgmma, and has the values {}",
                PERSISTENT_VALUES.join(", ")
            );
            return source.fail(key, message);
        }
        Ok(Self {
            kind,
            input,
            features,
            persistent: persistent.is_some(),
            floats_alike: raw.floats_alike || kind == Kind::Gemm,
            twin_of: raw.twin_of.map(Spanned::into_inner),
            text: text.to_owned(),
            fixed: String::new(),
            name: source.name(&raw.name)?,
            summary: source.one_line(&raw.summary)?,
            operations: raw.operations.into_inner(),
            core_location: source.locate(&raw.core),
            core: raw.core.into_inner(),
            rules: Rules::new(&source, &raw.name, kind, axes, derived, &raw.require)?,
        })
    }

    /// Sets an axis, from a word such as `warps=8`.
    pub fn fix(&mut self, word: &str) -> Result<()> {
        let setting = word.split_once('=');
        let Some((axis, Ok(value))) = setting.map(|(axis, value)| (axis, value.parse())) else {
            return Err(Error::Usage(format!(
                "after a variant's name come its axes, as in `dp4a slices=8`, and `{word}` is none"
            )));
        };
        self.rules.fix(&self.name, axis, value)?;
        self.fixed += &format!(" {axis}={value}");
        Ok(())
    }

    pub fn is_wgsl(&self) -> bool {
        self.features.iter().any(|it| it == WGSL)
    }

    pub fn precision(&self) -> Precision {
        Precision {
            input: self.input,
            floats_alike: self.floats_alike,
        }
    }

    /// Configurations with equal orders of summation give equal bits.
    pub fn order(&self, configuration: &Configuration) -> String {
        match &self.twin_of {
            Some(matvec) => format!("{matvec} slices={}", configuration.values["strands"]),
            None => format!("{} slices={}", self.name, configuration.values["slices"]),
        }
    }

    /// Every combination of the axes that meets the requirements. The last axis varies fastest.
    pub fn configurations(&self, facts: &Facts) -> Result<Vec<Configuration>> {
        let mut configurations = Vec::new();
        self.rules
            .search(facts, &mut |outcome| configurations.extend(outcome.ok()))?;
        Ok(configurations)
    }

    /// The distinct reasons for which combinations are rejected.
    pub fn unmet(&self, facts: &Facts) -> Vec<String> {
        let mut reasons = Vec::new();
        let finished = self.rules.search(facts, &mut |outcome| {
            if let Err(because) = outcome
                && !reasons.iter().any(|reason| reason == because)
            {
                reasons.push(because.to_owned());
            }
        });
        reasons.extend(finished.err().map(|error| error.to_string()));
        reasons
    }

    /// Names the line that is to blame where none of the shapes `tried` had a candidate.
    pub fn explain_refusal(&self, tried: &[Facts]) -> Error {
        let is_met = |facts| self.configurations(facts).is_ok_and(|all| !all.is_empty());
        let reasons = tried.iter().flat_map(|facts| self.unmet(facts));
        let reasons = Vec::from_iter(reasons.map(|reason| reason.to_string()));
        match self.rules.last_among(&reasons) {
            Some((location, because)) if !tried.iter().any(is_met) => location.error(format!(
                "none of the shapes tried meets this requirement ({because}); --shape names one"
            )),
            _ => (self.core_location)
                .error("every shape tried needs too much shared memory; --shape names one"),
        }
    }
}

/// What a variant's expressions may ask about the problem and the card, by these names.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct Facts {
    /// Rows of activations.
    pub m: i64,
    /// Output rows of one token: of all matrices for `matmul`, else of one.
    pub n: i64,
    pub k: i64,
    /// 128-value steps in a row.
    pub steps: i64,
    /// Matrices that meet in one output: 2 for gate and up, the experts used for `moe_down`, else 1.
    pub sources: i64,
    /// Outputs of `n` rows for each token: the experts used for `moe_gate_up` and `moe_matmul`, else 1.
    pub slots: i64,
    /// Rows of input for each token: the experts used for `moe_down`, else 1.
    pub inputs: i64,
    /// Tokens that may share a pass over the weights: 1 where each has its own experts, else `m`.
    pub width: i64,
    /// Registers that hold two 32-value groups of the widest format. Floats count only if they are
    /// alone: beside quantized matrices they are small ones.
    pub pair_words: i64,
    /// The same, with floats counted.
    pub widest_words: i64,
    /// Planes of the format that has most.
    pub planes: i64,
    /// Multiprocessors.
    pub sms: i64,
    /// Registers to add to an estimate, for the architecture at hand.
    pub extra_registers: i64,
    #[serde(flatten)]
    pub gemm: GemmFacts,
}

/// Only a gemm knows these, so a matvec may use their names for its own values.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct GemmFacts {
    /// Matrices that meet in one output of one expert: 2 for gate and up, else 1.
    pub factors: i64,
    /// Experts to choose from; 1 where there are none.
    pub pool: i64,
    /// Columns in all: `m` times the experts used.
    pub entries: i64,
    /// `pair_words` of the first matrix, which is the routed one.
    pub first_words: i64,
    /// Shared memory that the formats' grids take.
    pub table_bytes: i64,
    /// Shared memory that a block may have.
    pub shared_limit: i64,
}

/// One choice for every axis of a variant, and what follows from it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Configuration {
    /// In the spec's order.
    pub axes: Vec<(String, i64)>,
    /// The axes and the derived values. `threads`, `rows`, `slices`, `columns`, `resident`,
    /// `inline`, `core_bytes` and `cost` are always among them.
    pub values: BTreeMap<String, i64>,
}

impl Configuration {
    /// In nanoseconds, if its spec has an estimate.
    pub fn cost(&self) -> Option<i64> {
        self.values.get("cost").copied().filter(|&it| it != NO_COST)
    }
}
