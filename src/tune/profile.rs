//! Tuning results as a TOML file that a person can read, pin and share.

use std::collections::BTreeMap;
use std::fmt;
use std::path::Path;

use include_dir::{Dir, include_dir};
use serde::{Deserialize, Serialize};

use super::{Contest, Effort, Entrant, Problem, SearchSpace, TrialResult};
use crate::codegen::{Candidate, Pace};
use crate::device::DeviceInfo;
use crate::error::{Error, Result};
use crate::spec::Arch;
use crate::text_file::read_text;
use crate::whole_file::write_whole;

const VERSION: u32 = 1;

/// Starts the restriction to a variant with some axes set, which would else read as an order of summation.
pub const ONLY: &str = "only";

static SHIPPED: Dir = include_dir!("$CARGO_MANIFEST_DIR/specs/profiles");

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Profile {
    version: u32,
    pub gpu: String,
    arch: String,
    compiler: String,
    #[serde(default, rename = "shape")]
    entries: Vec<Entry>,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Entry {
    /// The name of its problem, which need not be a product.
    product: String,
    /// See [`Problem::detail`].
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub computes: Option<String>,
    variant: String,
    /// The only variant that was allowed to compete or, in several words, what else narrowed the
    /// contest: see [`Problem::restriction`]. For a twin, its order of summation.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    forced: Option<String>,
    pub effort: Effort,
    /// A digest of the winner's source and of the variants that competed.
    pub source: String,
    axes: BTreeMap<String, i64>,
    #[serde(default)]
    pub pace: Pace,
    /// Of every candidate that was timed.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    microseconds: BTreeMap<String, f64>,
    /// Of a whole model's step, with each of the closest candidates in it.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    step_microseconds: BTreeMap<String, f64>,
}

impl Entry {
    pub fn new(
        problem: &dyn Problem,
        contest: &Contest,
        effort: Effort,
        forced: Option<String>,
        source: String,
    ) -> Self {
        let timings = contest
            .trials
            .iter()
            .filter_map(|trial| match trial.result {
                TrialResult::Timed { microseconds, .. } => Some((
                    trial.candidate.to_string(),
                    (microseconds * 100.0).round() / 100.0,
                )),
                TrialResult::Dropped(_) => None,
            });
        Self {
            forced,
            effort,
            microseconds: timings.collect(),
            ..Self::untimed(problem, &contest.winner().candidate, source)
        }
    }

    fn untimed(problem: &dyn Problem, choice: &Candidate, source: String) -> Self {
        Self {
            product: problem.to_string(),
            computes: problem.detail(),
            variant: choice.name.clone(),
            forced: None,
            effort: Effort::Off,
            source,
            axes: choice.configuration.axes.iter().cloned().collect(),
            pace: choice.pace,
            microseconds: BTreeMap::new(),
            step_microseconds: BTreeMap::new(),
        }
    }

    pub(super) fn set_winner(&mut self, candidate: &Candidate, source_digest: &str) {
        self.variant = candidate.name.clone();
        self.axes = candidate.configuration.axes.iter().cloned().collect();
        self.pace = candidate.pace;
        self.source = source_digest.into();
    }

    pub(super) fn add_step_time(&mut self, candidate: &Candidate, microseconds: f64) {
        let rounded = (microseconds * 10.0).round() / 10.0;
        (self.step_microseconds).insert(candidate.to_string(), rounded);
    }

    /// Whether `candidate` has this variant and these axes. An axis that the variant has gained since
    /// may have any value.
    pub fn names(&self, candidate: &Candidate) -> bool {
        let agrees = |(axis, value)| candidate.configuration.values.get(axis) == Some(value);
        candidate.name.eq_ignore_ascii_case(&self.variant) && self.axes.iter().all(agrees)
    }
}

impl fmt::Display for Entry {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(&self.variant)?;
        (self.axes.iter()).try_for_each(|(axis, value)| write!(formatter, " {axis}={value}"))
    }
}

impl Profile {
    pub(super) fn new(device: &DeviceInfo) -> Self {
        Self {
            version: VERSION,
            gpu: device.name.clone(),
            arch: device.arch.label(),
            compiler: device.compiler.clone(),
            entries: Vec::new(),
        }
    }

    /// Choices that were made with no card.
    pub fn untimed(
        space: &SearchSpace,
        compiler: String,
        choices: &[(&dyn Problem, Entrant)],
    ) -> Self {
        let entry = |(problem, it): &(&dyn Problem, Entrant)| {
            Entry::untimed(*problem, &it.candidate, space.digest(*problem, &it.source))
        };
        Self {
            version: VERSION,
            gpu: "no card".into(),
            arch: space.generator.arch().label(),
            compiler,
            entries: choices.iter().map(entry).collect(),
        }
    }

    /// False for what [`Self::untimed`] made.
    pub fn is_timed(&self) -> bool {
        self.entries.is_empty() || self.entries.iter().any(|it| it.effort > Effort::Off)
    }

    pub fn read(path: &Path) -> Result<Self> {
        Self::parse(path, &read_text(path)?)
    }

    /// The profile that comes with kgen for the card of this name, if any does.
    pub fn shipped(gpu: &str) -> Result<Option<Self>> {
        Ok(Self::all_shipped()?.into_iter().find(|it| it.gpu == gpu))
    }

    /// Those for any card of this architecture.
    pub fn shipped_for(arch: &Arch) -> Result<Vec<Self>> {
        let all = Self::all_shipped()?.into_iter();
        Ok(all.filter(|it| it.arch == arch.label()).collect())
    }

    fn all_shipped() -> Result<Vec<Self>> {
        let files = SHIPPED
            .files()
            .map(|file| Self::parse(file.path(), file.contents_utf8().unwrap_or_default()));
        files.collect()
    }

    fn parse(path: &Path, text: &str) -> Result<Self> {
        #[derive(Deserialize)]
        struct Header {
            version: u32,
        }
        let fault = |at: usize, message: &str| Error::Spec {
            file: path.display().to_string(),
            line: 1 + text.bytes().take(at).filter(|&byte| byte == b'\n').count(),
            message: format!("{message}; `kgen tune --out FILE` writes a profile"),
        };
        let located = |error: toml::de::Error| {
            fault(error.span().map_or(0, |span| span.start), error.message())
        };
        match toml::from_str::<Header>(text).map_err(located)?.version {
            VERSION => toml::from_str(text).map_err(located),
            other => Err(fault(
                0,
                &format!("this kgen reads profiles of version {VERSION}, not {other}"),
            )),
        }
    }

    pub fn write(&self, path: &Path) -> Result<()> {
        let text = toml::to_string(self).map_err(|error| Error::Tune(error.to_string()))?;
        write_whole(path, text.as_bytes())
    }

    /// The entry from a contest among all variants, or only among `forced`. Where none has the
    /// problem's detail, another of its name will do.
    pub fn find(&self, problem: &dyn Problem, forced: Option<&str>) -> Option<&Entry> {
        let (name, detail) = (problem.to_string(), problem.detail());
        (self.entries.iter())
            .filter(|it| it.product == name && it.forced.as_deref() == forced)
            .min_by_key(|it| it.computes != detail)
    }

    pub(super) fn add(&mut self, entry: Entry) {
        self.entries.retain(|it| {
            (&it.product, &it.computes, &it.forced)
                != (&entry.product, &entry.computes, &entry.forced)
        });
        self.entries.push(entry);
    }

    pub(super) fn add_all(&mut self, other: &Self) {
        (other.entries.iter()).for_each(|entry| self.add(entry.clone()));
    }

    /// Makes the entries of forced variants count as if they had won among all.
    pub(super) fn forget_forcing(&mut self) {
        for entry in &mut self.entries {
            entry
                .forced
                .take_if(|it| *it == entry.variant || it.split(' ').next() == Some(ONLY));
        }
    }
}
