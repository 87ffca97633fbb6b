//! How a product shares memory with the kernel after it. Kernels take this as arguments, so trying
//! another pace compiles nothing and changes no bit of the result.

use std::fmt;

use serde::{Deserialize, Serialize};

/// When the next kernel may start. Its first loads queue before this one's later ones, so the best
/// moment depends on both kernels.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Release {
    Start = 0,
    /// Once this kernel has its activations, and has asked for its first weights.
    #[default]
    Staged = 1,
    /// Once only the epilogue is left.
    End = 2,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Pace {
    pub release: Release,
    /// Weights to bring into L2 beyond those that fit in registers, over the whole launch.
    pub prefetch_mb: u8,
    /// It watches for its inputs, in place of waiting for the kernel before to end. Only a model's
    /// step can allow that.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub polls: bool,
}

impl Pace {
    /// Itself, and then the others that are worth trying and poll as it does.
    pub fn and_others(self) -> impl Iterator<Item = Self> {
        let releases = [Release::Start, Release::Staged, Release::End].into_iter();
        let all = releases.flat_map(move |release| {
            [0, 6, 18].map(|prefetch_mb| Self {
                release,
                prefetch_mb,
                ..self
            })
        });
        [self].into_iter().chain(all.filter(move |&it| it != self))
    }
}

impl fmt::Display for Pace {
    /// Only what differs from the default, each part after a space.
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(match self.release {
            Release::Start => " release=start",
            Release::Staged => "",
            Release::End => " release=end",
        })?;
        if self.prefetch_mb > 0 {
            write!(formatter, " prefetch_mb={}", self.prefetch_mb)?;
        }
        formatter.write_str(if self.polls { " polls" } else { "" })
    }
}
