//! A GPU target: what its kernels may use, and their limits.

use serde::Deserialize;
use toml::Spanned;

use super::lookup::find_named;
use super::source::Source;
use crate::error::{Error, Result};

const FEATURES: [&str; 8] = [
    "async_copy",
    "mma_k16",
    "warp_reduce",
    "fp8",
    "dependent_launch",
    "bulk_copy",
    "wgmma",
    "fp4_mma",
];

/// Marks the targets and the variants that are WGSL's, and begins those targets' names.
pub const WGSL: &str = "wgsl";

const WGSL_FEATURES: [&str; 6] = [
    "subgroups",
    "packed_dot",
    "f16",
    "wide_blocks",
    "matrices",
    "small_matrices",
];

/// What WebGPU promises of every adapter.
const PORTABLE_SHARED_BYTES: usize = 16 * 1024;

/// These belong to one target, such as `sm_90a`, and not to those that follow it.
const OWN_FEATURES: [&str; 2] = ["wgmma", "fp4_mma"];

/// What Turing offers, and no later card has offered less.
const SAFE_SHARED_BYTES: usize = 64 * 1024;
const SAFE_THREADS: usize = 1024;

#[derive(Clone, Debug)]
pub struct Arch {
    /// As NVRTC spells it: `sm_90a`.
    pub name: String,
    /// Major and minor compute capability.
    pub capability: (u32, u32),
    /// Any of [`FEATURES`].
    pub features: Vec<String>,
    pub shared_bytes_per_block: usize,
    /// Multiprocessors of a typical card, for when none is present.
    pub typical_sms: usize,
    pub threads_per_multiprocessor: usize,
    /// What its compiler needs beyond the variants' estimates of a thread's registers.
    pub extra_registers: u8,
    /// Its cards read memory faster than they look up a grid's codes.
    pub fast_memory: bool,
    /// The target whose features and limits it has in place of its own.
    pub held_to: Option<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct RawArch {
    name: Spanned<String>,
    #[serde(default)]
    features: Vec<Spanned<String>>,
    shared_bytes_per_block: Spanned<u32>,
    typical_sms: Spanned<u32>,
    threads_per_multiprocessor: Option<Spanned<u32>>,
    #[serde(default)]
    extra_registers: u8,
    #[serde(default)]
    fast_memory: bool,
}

impl Arch {
    pub(super) fn parse(file: &str, text: &str) -> Result<Self> {
        let source = Source::new(file, text);
        let raw: RawArch = source.read()?;
        let Some(capability) = capability_of(raw.name.get_ref()) else {
            return source.fail(&raw.name, "expected a name such as `sm_89` or `sm_120a`");
        };
        if let Some(feature) = raw.features.iter().find(|it| it.get_ref() == WGSL) {
            return source.fail(
                feature,
                "WGSL targets come from the adapter, and have no spec",
            );
        }
        let positive = |number: &Spanned<u32>| match *number.get_ref() {
            0 => source.fail(number, "expected a number above 0"),
            number => Ok(number as usize),
        };
        Ok(Self {
            name: raw.name.into_inner(),
            capability,
            features: read_features(&source, &raw.features)?,
            shared_bytes_per_block: positive(&raw.shared_bytes_per_block)?,
            typical_sms: positive(&raw.typical_sms)?,
            threads_per_multiprocessor: (raw.threads_per_multiprocessor.as_ref())
                .map_or(Ok(SAFE_THREADS), positive)?,
            extra_registers: raw.extra_registers,
            fast_memory: raw.fast_memory,
            held_to: None,
        })
    }

    /// The same card, with no feature and no size that `target` lacks.
    pub fn hold_to(self, target: &Self) -> Result<Self> {
        if let Some(feature) = target.features.iter().find(|it| !self.has(it)) {
            return Err(Error::Usage(format!(
                "{} has {feature}, which this {} card lacks; name another with --arch, or drop it",
                target.name, self.name
            )));
        }
        Ok(Self {
            features: target.features.clone(),
            fast_memory: self.fast_memory && target.fast_memory,
            shared_bytes_per_block: (self.shared_bytes_per_block)
                .min(target.shared_bytes_per_block),
            held_to: (target.name != self.name).then(|| target.name.clone()),
            ..self
        })
    }

    /// How many blocks a multiprocessor has shared memory for.
    pub fn blocks_held(&self, shared_bytes: usize) -> usize {
        /// The driver keeps this much for each block.
        const RESERVED: usize = 1024;
        (self.shared_bytes_per_block + RESERVED) / (shared_bytes + RESERVED)
    }

    /// An estimate of the share of a multiprocessor's threads that a kernel's blocks can take.
    pub fn occupancy(&self, threads: usize, registers: usize, shared_bytes: usize) -> f64 {
        const REGISTERS: usize = 1 << 16;
        const MOST_BLOCKS: usize = 32;
        let blocks = (self.threads_per_multiprocessor / threads)
            .min(REGISTERS / (threads * registers.max(1).next_multiple_of(8)))
            .min(self.blocks_held(shared_bytes))
            .min(MOST_BLOCKS);
        (blocks * threads) as f64 / self.threads_per_multiprocessor as f64
    }

    /// The name of the target whose features it has.
    pub fn target(&self) -> &str {
        self.held_to.as_ref().unwrap_or(&self.name)
    }

    /// Tells it apart from the same card under another target.
    pub fn label(&self) -> String {
        match &self.held_to {
            Some(target) => format!("{}_as_{target}", self.name),
            None => self.name.clone(),
        }
    }

    /// A WebGPU adapter with those of the WGSL features.
    pub fn wgsl<'a>(features: impl Iterator<Item = &'a str>, shared_bytes: usize) -> Self {
        let features: Vec<_> = [WGSL].into_iter().chain(features).collect();
        Self {
            name: features.join("+"),
            capability: (0, 0),
            features: features.into_iter().map(str::to_owned).collect(),
            shared_bytes_per_block: shared_bytes,
            typical_sms: 32,
            threads_per_multiprocessor: SAFE_THREADS,
            extra_registers: 0,
            fast_memory: false,
            held_to: None,
        }
    }

    /// The target that a name such as `wgsl` or `wgsl+subgroups+f16` means, if it is of that kind.
    pub(super) fn wgsl_named(name: &str) -> Option<Result<Self>> {
        let mut words = name.split('+');
        words.next().filter(|it| it.eq_ignore_ascii_case(WGSL))?;
        let find = |word| find_named("WGSL feature", word, &WGSL_FEATURES, |it| it).copied();
        let named = words.map(find).collect::<Result<Vec<_>>>();
        Some(named.map(|named| {
            let features = WGSL_FEATURES.into_iter().filter(|it| named.contains(it));
            Self::wgsl(features, PORTABLE_SHARED_BYTES)
        }))
    }

    pub fn is_wgsl(&self) -> bool {
        self.has(WGSL)
    }

    pub fn has(&self, feature: &str) -> bool {
        self.features.iter().any(|own| own == feature)
    }

    /// Whether `spelling` means this target, as `sm_120a`, `sm120a`, `sm_120` and `12.0a` all do.
    pub(super) fn is_called(&self, spelling: &str) -> bool {
        let spelling = spelling.to_ascii_lowercase();
        let prefixed = spelling.strip_prefix("sm_").or(spelling.strip_prefix("sm"));
        let (major, minor) = self.capability;
        let rest = prefixed.unwrap_or(&spelling);
        [format!("{major}{minor}"), format!("{major}.{minor}")]
            .iter()
            .filter_map(|number| rest.strip_prefix(number))
            .any(|suffix| suffix.is_empty() || self.name == format!("sm_{major}{minor}{suffix}"))
    }

    /// A target for a newer card that has no spec. Most features carry forward, but shared memory
    /// has shrunk between generations.
    pub(super) fn successor(&self, capability: (u32, u32)) -> Self {
        Self {
            name: format!("sm_{}{}", capability.0, capability.1),
            capability,
            shared_bytes_per_block: self.shared_bytes_per_block.min(SAFE_SHARED_BYTES),
            features: (self.features.iter())
                .filter(|it| !OWN_FEATURES.contains(&it.as_str()))
                .cloned()
                .collect(),
            typical_sms: self.typical_sms,
            threads_per_multiprocessor: SAFE_THREADS,
            extra_registers: self.extra_registers,
            fast_memory: false,
            held_to: None,
        }
    }
}

fn capability_of(name: &str) -> Option<(u32, u32)> {
    let rest = name.strip_prefix("sm_")?;
    let digits = rest.strip_suffix(['a', 'f']).unwrap_or(rest);
    let number: u32 = digits.parse().ok()?;
    (number >= 10 && number.to_string() == digits).then_some((number / 10, number % 10))
}

pub(super) fn read_features(source: &Source, features: &[Spanned<String>]) -> Result<Vec<String>> {
    let known = [&FEATURES[..], &[WGSL], &WGSL_FEATURES].concat();
    let read = |feature: &Spanned<String>| match feature.get_ref() {
        name if known.contains(&name.as_str()) => Ok(name.clone()),
        name => {
            let known = known.join(", ");
            source.fail(feature, format!("unknown feature {name:?}; known: {known}"))
        }
    };
    features.iter().map(read).collect()
}
