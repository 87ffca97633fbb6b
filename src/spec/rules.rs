//! A variant's axes, derived values and requirements, and the search for what satisfies them.

use std::collections::{BTreeMap, BTreeSet};

use serde::Deserialize;
use toml::Spanned;

use super::lookup::nearest;
use super::source::{Entries, Formula, Location, Source, in_file_order};
use super::{Expr, Facts, GemmFacts, Kind};
use crate::error::{Error, Result};

const MAX_COMBINATIONS: usize = 1 << 16;
/// Bounds the search's recursion.
const MAX_STEPS: usize = 256;

/// Facts that are younger than version 1, whose specs may give these names to values of their own.
const YIELDING_FACTS: [&str; 3] = ["extra_registers", "first_words", "widens"];

const REQUIRED: [&str; 3] = ["threads", "rows", "slices"];
/// What the kernel around a persistent core reads.
pub(super) const PERSISTENT_VALUES: [&str; 5] = [
    "blocks",
    "stages",
    "slot_bytes",
    "own_registers",
    "feeder_registers",
];
const DEFAULTS: [(&str, i64); 5] = [
    ("columns", 1),
    ("resident", 1),
    ("inline", 1),
    ("core_bytes", 0),
    ("cost", NO_COST),
];

/// A variant with no estimate is tried, but is never the default.
const NO_COST: i64 = i32::MAX as i64;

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

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct RawRequirement {
    that: Formula,
    because: Spanned<String>,
}

/// The axes and then the derived values, in file order. Each requirement stands right after the
/// last name that it uses, so that it guards whatever follows.
#[derive(Clone, Debug)]
pub(super) struct Rules {
    steps: Vec<Step>,
}

#[derive(Clone, Debug)]
enum Step {
    Choose { name: String, choices: Vec<i64> },
    Derive { name: String, value: Term },
    Require { that: Term, because: String },
}

impl Step {
    fn name(&self) -> Option<&str> {
        match self {
            Self::Choose { name, .. } | Self::Derive { name, .. } => Some(name),
            Self::Require { .. } => None,
        }
    }
}

type Values<'a> = BTreeMap<&'a str, i64>;

/// A combination, or the reason why it is rejected.
type Outcome<'a> = Result<Configuration, &'a str>;

#[derive(Clone, Debug)]
struct Term {
    expression: Expr,
    location: Location,
}

impl Term {
    fn new(source: &Source, formula: &Formula, known: &[&str]) -> Result<Self> {
        Ok(Self {
            expression: source.integer_expression(formula, known)?,
            location: source.locate(formula),
        })
    }

    fn evaluate(&self, values: &Values) -> Result<i64> {
        let value = self.expression.evaluate(&|name| values[name]);
        value.map_err(|fault| {
            let names = BTreeSet::from_iter(self.expression.names());
            let inputs: String = names
                .iter()
                .map(|name| format!(", {name} = {}", values[name]))
                .collect();
            let message = format!("{fault}{inputs}; rule this case out with a [[require]]");
            self.location.error(message)
        })
    }
}

impl Rules {
    pub fn new(
        source: &Source,
        variant: &Spanned<String>,
        kind: Kind,
        axes: &Entries<Vec<i64>>,
        derived: &Entries<Formula>,
        requirements: &[RawRequirement],
    ) -> Result<Self> {
        if axes.len() + derived.len() + requirements.len() > MAX_STEPS {
            let message = format!("more than {MAX_STEPS} axes, derived values and requirements");
            return source.fail(variant, message);
        }
        let mut facts = named_facts(&Facts::default());
        let of_gemm = named_facts(&GemmFacts::default());
        facts.retain(|fact| kind == Kind::Gemm || !of_gemm.contains(fact));
        let is_own =
            |name: &str| (axes.keys().chain(derived.keys())).any(|it| it.get_ref() == name);
        facts.retain(|(name, _)| !(YIELDING_FACTS.contains(&name.as_str()) && is_own(name)));
        let mut known: Vec<&str> = facts.iter().map(|(name, _)| name.as_str()).collect();
        let mut steps = Vec::new();

        let mut combinations = 1usize;
        for (key, choices) in in_file_order(axes) {
            let name = new_name(source, key, &known)?;
            if choices.is_empty() || BTreeSet::from_iter(choices).len() < choices.len() {
                return source.fail(key, "an axis needs one or more values, each listed once");
            }
            combinations = combinations.saturating_mul(choices.len());
            if combinations > MAX_COMBINATIONS {
                let message = format!("the axes give more than {MAX_COMBINATIONS} combinations");
                return source.fail(key, message);
            }
            let choices = choices.clone();
            steps.push(Step::Choose { name, choices });
            known.push(key.get_ref());
        }
        for (key, formula) in in_file_order(derived) {
            let name = new_name(source, key, &known)?;
            let value = Term::new(source, formula, &known)?;
            steps.push(Step::Derive { name, value });
            known.push(key.get_ref());
        }
        if let Some(missing) = REQUIRED.iter().find(|name| !known.contains(name)) {
            let message = format!("`{missing}` must be an axis or a derived value");
            return source.fail(variant, message);
        }

        // Backwards, so that requirements which land on the same place keep their order.
        for requirement in requirements.iter().rev() {
            let that = Term::new(source, &requirement.that, &known)?;
            let because = source.one_line(&requirement.because)?;
            let names = that.expression.names();
            let is_used = |step: &Step| step.name().is_some_and(|name| names.contains(&name));
            let place = steps.iter().rposition(is_used).map_or(0, |last| last + 1);
            steps.insert(place, Step::Require { that, because });
        }
        Ok(Self { steps })
    }

    /// Leaves `axis` only this one of its values.
    pub fn fix(&mut self, variant: &str, axis: &str, value: i64) -> Result<()> {
        let mut known = Vec::new();
        for step in &mut self.steps {
            let Step::Choose { name, choices } = step else {
                continue;
            };
            if name == axis && choices.contains(&value) {
                *choices = vec![value];
                return Ok(());
            }
            known.push(format!("{name} = {choices:?}"));
        }
        Err(Error::Usage(format!(
            "{variant} has no {axis}={value}; its axes are {}",
            known.join(", ")
        )))
    }

    /// A warning for each derived value that no expression uses, unless kgen or a template reads it.
    pub fn unread(&self, is_in_template: impl Fn(&str) -> bool) -> Vec<String> {
        let is_used = |name: &str| {
            self.steps.iter().any(|step| match step {
                Step::Derive { value: term, .. } | Step::Require { that: term, .. } => {
                    term.expression.names().contains(&name)
                }
                Step::Choose { .. } => false,
            })
        };
        let read = [
            &REQUIRED[..],
            &DEFAULTS.map(|it| it.0),
            &["strands"],
            &PERSISTENT_VALUES,
        ]
        .concat();
        let warning = |step: &Step| match step {
            Step::Derive { name, value }
                if !(read.contains(&&**name) || is_used(name) || is_in_template(name)) =>
            {
                let message = format!(
                    "nothing reads `{name}`; the nearest name that kgen reads is `{}`",
                    nearest(name, &read)
                );
                Some(value.location.error(message).to_string())
            }
            _ => None,
        };
        self.steps.iter().filter_map(warning).collect()
    }

    pub fn search(&self, facts: &Facts, report: &mut dyn FnMut(Outcome)) -> Result<()> {
        let facts = named_facts(facts);
        let values = facts.iter().map(|(name, value)| (name.as_str(), *value));
        self.search_from(0, &mut values.collect(), report)
    }

    /// The last requirement that gives one of `reasons`, which is as far as any search came.
    pub fn last_among(&self, reasons: &[String]) -> Option<(&Location, &str)> {
        self.steps.iter().rev().find_map(|step| match step {
            Step::Require { that, because } if reasons.contains(because) => {
                Some((&that.location, because.as_str()))
            }
            _ => None,
        })
    }

    fn search_from<'a>(
        &'a self,
        step: usize,
        values: &mut Values<'a>,
        report: &mut dyn FnMut(Outcome),
    ) -> Result<()> {
        match self.steps.get(step) {
            Some(Step::Choose { name, choices }) => {
                for &choice in choices {
                    values.insert(name, choice);
                    self.search_from(step + 1, values, report)?;
                }
            }
            Some(Step::Derive { name, value }) => {
                values.insert(name, value.evaluate(values)?);
                self.search_from(step + 1, values, report)?;
            }
            Some(Step::Require { that, because }) => match that.evaluate(values)? {
                0 => report(Err(because)),
                _ => self.search_from(step + 1, values, report)?,
            },
            None => report(Ok(self.configuration(values))),
        }
        Ok(())
    }

    fn configuration(&self, values: &Values) -> Configuration {
        let entry = |step: &Step| step.name().map(|name| (name.to_owned(), values[name]));
        let is_axis = |step: &&Step| matches!(step, Step::Choose { .. });
        let mut all = BTreeMap::from(DEFAULTS.map(|(name, value)| (name.to_owned(), value)));
        all.extend(self.steps.iter().filter_map(entry));
        Configuration {
            axes: self
                .steps
                .iter()
                .filter(is_axis)
                .filter_map(entry)
                .collect(),
            values: all,
        }
    }
}

fn new_name(source: &Source, key: &Spanned<String>, known: &[&str]) -> Result<String> {
    let name = source.lower_case_name(key)?;
    if known.contains(&name.as_str()) {
        return source.fail(
            key,
            format!("`{name}` is already a fact or an axis; rename it"),
        );
    }
    Ok(name)
}

/// Goes through serde, so that a new field of [`Facts`] is a new name with no change here.
fn named_facts(facts: &impl serde::Serialize) -> Vec<(String, i64)> {
    let table = toml::Table::try_from(facts).expect("facts are a plain struct");
    let integer = |value: toml::Value| value.as_integer().expect("every fact is an integer");
    table
        .into_iter()
        .map(|(name, value)| (name, integer(value)))
        .collect()
}
