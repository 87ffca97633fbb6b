//! A validated tiling variant: its core template, tunable axes and constraints.

use serde::Deserialize;
use toml::Spanned;

use super::arch::{WGSL, read_features};
use super::facts::Facts;
use super::operation::{Input, Kind, Operation, Precision};
use super::rules::{Configuration, PERSISTENT_VALUES, RawRequirement, Rules};
use super::source::{Entries, Formula, Location, Source};
use crate::error::{Error, Result};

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

    /// The same without most configurations of another [`order`](Self::order), which makes it quicker
    /// to search. `None` if it can have no configuration in that order.
    pub fn narrowed_to(&self, order: &str) -> Option<Self> {
        let (name, slices) = order.split_once(" slices=")?;
        let (own, axis) =
            (self.twin_of.as_ref()).map_or((&self.name, "slices"), |it| (it, "strands"));
        let mut narrowed = (name == own).then(|| self.clone())?;
        // The value need not be an axis.
        _ = narrowed.rules.fix(own, axis, slices.parse().ok()?);
        Some(narrowed)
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
