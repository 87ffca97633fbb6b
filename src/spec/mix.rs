//! A mix: which format each of a model's matrices gets from `kgen quantize`.

use std::sync::Arc;

use serde::Deserialize;
use toml::Spanned;

use super::catalog::find_named;
use super::source::{Entries, Formula, Location, Source};
use super::{Expr, Format};
use crate::error::Result;

/// What a rule may ask about a matrix.
pub struct MatrixFacts {
    /// -1 outside the layers.
    pub layer: i64,
    pub layers: i64,
    pub n: i64,
    pub k: i64,
    /// Whether there is an importance matrix.
    pub weighted: bool,
}

const FACTS: [&str; 5] = ["layer", "layers", "n", "k", "weighted"];

#[derive(Clone, Debug)]
pub struct Mix {
    pub name: String,
    format: Arc<Format>,
    rules: Vec<Rule>,
    /// The second of each pair serves rows that the first one's block does not divide.
    fallbacks: Vec<[Arc<Format>; 2]>,
}

#[derive(Clone, Debug)]
struct Rule {
    tensors: Vec<String>,
    when: Option<(Expr, Location)>,
    format: Arc<Format>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct RawMix {
    name: Spanned<String>,
    summary: Spanned<String>,
    format: Spanned<String>,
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
    format: Spanned<String>,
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
        let condition = |when: &Formula| {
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
            let when: Option<Result<_>> = raw.when.as_ref().map(condition);
            Ok(Rule {
                tensors,
                when: when.transpose()?,
                format: format(&raw.format)?,
            })
        };
        let fallbacks =
            (raw.fallbacks.iter()).map(|(wanted, other)| Ok([format(wanted)?, format(other)?]));
        Ok(Self {
            name: source.name(&raw.name)?,
            format: format(&raw.format)?,
            rules: raw.rule.iter().map(rule).collect::<Result<_>>()?,
            fallbacks: fallbacks.collect::<Result<_>>()?,
        })
    }

    /// One format for every matrix.
    pub fn pure(format: Arc<Format>) -> Self {
        Self {
            name: format.name.clone(),
            format,
            rules: Vec::new(),
            fallbacks: Vec::new(),
        }
    }

    /// All that it may choose, with repeats.
    pub fn formats(&self) -> impl Iterator<Item = &Arc<Format>> {
        (self.rules.iter().map(|it| &it.format))
            .chain(self.fallbacks.iter().map(|[_, other]| other))
            .chain([&self.format])
    }

    /// `role` is a tensor's name within its layer.
    pub fn format_of(&self, role: &str, facts: &MatrixFacts) -> Result<&Arc<Format>> {
        let MatrixFacts {
            layer,
            layers,
            n,
            k,
            weighted,
        } = *facts;
        let values = [layer, layers, n, k, weighted.into()];
        let value_of = |name: &str| {
            FACTS
                .iter()
                .position(|it| *it == name)
                .map_or(0, |at| values[at])
        };
        for rule in &self.rules {
            if !rule.tensors.iter().any(|it| role.starts_with(it)) {
                continue;
            }
            let Some((when, location)) = &rule.when else {
                return Ok(&rule.format);
            };
            let fault = |fault| location.error(format!("{fault}, for {role} in layer {layer}"));
            if when.evaluate(&value_of).map_err(fault)? != 0 {
                return Ok(&rule.format);
            }
        }
        Ok(&self.format)
    }

    pub fn fallback_of(&self, format: &Format) -> Option<&Arc<Format>> {
        let pair = self.fallbacks.iter().find(|[it, _]| it.name == format.name);
        pair.map(|[_, other]| other)
    }
}
