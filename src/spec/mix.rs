//! A mix: which format each of a model's matrices gets from `kgen quantize`.

use std::collections::BTreeSet;
use std::sync::Arc;

use serde::Deserialize;
use toml::Spanned;

use super::lookup::find_named;
use super::source::{Entries, Formula, Location, Source};
use super::{Expr, Format};
use crate::error::Result;

/// What a rule may ask about a matrix.
pub struct MatrixFacts<'a> {
    /// Its name within its layer.
    pub role: &'a str,
    /// -1 outside the layers.
    pub layer: i64,
    pub layers: i64,
    pub n: i64,
    pub k: i64,
    /// Whether there is an importance matrix.
    pub weighted: bool,
}

const FACTS: [&str; 5] = ["layer", "layers", "n", "k", "weighted"];

impl MatrixFacts<'_> {
    fn evaluate(&self, (expression, location): &(Expr, Location)) -> Result<i64> {
        let Self { role, layer, .. } = *self;
        let values = [layer, self.layers, self.n, self.k, self.weighted.into()];
        let value_of =
            |name: &str| (FACTS.iter().position(|it| *it == name)).map_or(0, |at| values[at]);
        let fault = |fault| location.error(format!("{fault}, for {role} in layer {layer}"));
        expression.evaluate(&value_of).map_err(fault)
    }
}

/// Of a matrix for which no rule has one.
const USUAL_SENSITIVITY: i64 = 100;

#[derive(Clone, Debug)]
pub struct Mix {
    pub name: String,
    /// Where no rule gives one: a single format, or those that a budget chooses among.
    formats: Vec<Arc<Format>>,
    pub needs_budget: bool,
    rules: Vec<Rule>,
    /// The second of each pair serves rows that the first one's block does not divide.
    fallbacks: Vec<[Arc<Format>; 2]>,
}

#[derive(Clone, Debug)]
struct Rule {
    tensors: Vec<String>,
    location: Location,
    when: Option<(Expr, Location)>,
    format: Option<Arc<Format>>,
    sensitivity: Option<(Expr, Location)>,
}

impl Rule {
    fn names(&self, role: &str) -> bool {
        self.tensors.iter().any(|it| role.starts_with(it))
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct RawMix {
    name: Spanned<String>,
    summary: Spanned<String>,
    format: Option<Spanned<String>>,
    #[serde(default)]
    formats: Vec<Spanned<String>>,
    #[serde(default)]
    fallbacks: Entries<Spanned<String>>,
    #[serde(default)]
    rule: Vec<RawRule>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct RawRule {
    tensors: Spanned<Vec<String>>,
    when: Option<Formula>,
    format: Option<Spanned<String>>,
    sensitivity: Option<Formula>,
}

impl Mix {
    pub(super) fn parse(file: &str, text: &str, formats: &[Arc<Format>]) -> Result<Self> {
        let source = Source::new(file, text);
        let raw: RawMix = source.read()?;
        source.one_line(&raw.summary)?;
        let format = |name: &Spanned<String>| {
            let found = find_named("format", name.get_ref(), formats, |it| &it.name);
            found
                .cloned()
                .or_else(|error| source.fail(name, error.to_string()))
        };
        let needs_budget = !raw.formats.is_empty();
        if raw.format.is_some() == needs_budget {
            let message = "give either `format`, or `formats` for a budget to choose among";
            return source.fail(&raw.name, message);
        }
        let formula = |when: &Formula| -> Result<_> {
            Ok((
                source.integer_expression(when, &FACTS)?,
                source.locate(when),
            ))
        };
        let rule = |raw: &RawRule| {
            let tensors = raw.tensors.get_ref().clone();
            if tensors.is_empty()
                || tensors
                    .iter()
                    .any(|it| it.starts_with("blk.") || it.ends_with(".weight"))
            {
                let message =
                    "list how names start after `blk.N.`, without `.weight`, as in [\"ffn_down\"]";
                return source.fail(&raw.tensors, message);
            }
            if raw.format.is_some() == raw.sensitivity.is_some()
                || (raw.format.is_none() && !needs_budget)
            {
                let message =
                    "a rule gives either a `format`, or in a mix with `formats` a `sensitivity`";
                return source.fail(&raw.tensors, message);
            }
            Ok(Rule {
                tensors,
                location: source.locate(&raw.tensors),
                when: raw.when.as_ref().map(formula).transpose()?,
                format: raw.format.as_ref().map(format).transpose()?,
                sensitivity: raw.sensitivity.as_ref().map(formula).transpose()?,
            })
        };
        let fallbacks =
            (raw.fallbacks.iter()).map(|(wanted, other)| Ok([format(wanted)?, format(other)?]));
        Ok(Self {
            name: source.name(&raw.name)?,
            formats: raw
                .format
                .iter()
                .chain(&raw.formats)
                .map(format)
                .collect::<Result<_>>()?,
            needs_budget,
            rules: raw.rule.iter().map(rule).collect::<Result<_>>()?,
            fallbacks: fallbacks.collect::<Result<_>>()?,
        })
    }

    /// One format for every matrix.
    pub fn pure(format: Arc<Format>) -> Self {
        Self {
            name: format.name.clone(),
            formats: vec![format],
            needs_budget: false,
            rules: Vec::new(),
            fallbacks: Vec::new(),
        }
    }

    /// The same rules, with other formats for a budget to choose among.
    pub fn among(&self, formats: Vec<Arc<Format>>) -> Self {
        Self {
            formats,
            ..self.clone()
        }
    }

    /// All that it may choose, with repeats.
    pub fn formats(&self) -> impl Iterator<Item = &Arc<Format>> {
        (self.rules.iter().flat_map(|it| &it.format))
            .chain(self.fallbacks.iter().map(|[_, other]| other))
            .chain(&self.formats)
    }

    /// At least one, and only one without a budget.
    pub fn formats_of(&self, facts: &MatrixFacts) -> Result<&[Arc<Format>]> {
        let ruled = self.first(facts, |rule| rule.format.as_ref())?;
        Ok(ruled.map_or(&self.formats, std::slice::from_ref))
    }

    /// How much the matrix's relative error counts.
    pub fn sensitivity_of(&self, facts: &MatrixFacts) -> Result<i64> {
        let Some(formula) = self.first(facts, |rule| rule.sensitivity.as_ref())? else {
            return Ok(USUAL_SENSITIVITY);
        };
        match facts.evaluate(formula)? {
            sensitivity @ 0.. => Ok(sensitivity),
            _ => Err(formula
                .1
                .error(format!("the sensitivity of {} is negative", facts.role))),
        }
    }

    /// Of the first rule that has such a `part`, and applies.
    fn first<T>(&self, facts: &MatrixFacts, part: fn(&Rule) -> Option<&T>) -> Result<Option<&T>> {
        for rule in self.rules.iter().filter(|it| part(it).is_some()) {
            if rule.names(facts.role)
                && rule.when.as_ref().map_or(Ok(1), |it| facts.evaluate(it))? != 0
            {
                return Ok(part(rule));
            }
        }
        Ok(None)
    }

    /// Where the rules stand that name none of these `roles`.
    pub fn idle_rules(&self, roles: &BTreeSet<&str>) -> impl Iterator<Item = &Location> {
        let is_idle = |rule: &&Rule| !roles.iter().any(|role| rule.names(role));
        self.rules.iter().filter(is_idle).map(|rule| &rule.location)
    }

    pub fn fallback_of(&self, format: &Format) -> Option<&Arc<Format>> {
        let pair = self.fallbacks.iter().find(|[it, _]| it.name == format.name);
        pair.map(|[_, other]| other)
    }
}
