//! The number types that a bare product can take and give.

use std::str::FromStr;

use serde_json::{Value, json};

use crate::codegen::Type;
use crate::error::Result;

/// The type of a product's input and output.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Dtype {
    F32,
    F16,
    Bf16,
}

impl Dtype {
    pub const ALL: [Self; 3] = [Self::F32, Self::F16, Self::Bf16];

    pub fn name(self) -> &'static str {
        match self {
            Self::F32 => "f32",
            Self::F16 => "f16",
            Self::Bf16 => "bf16",
        }
    }

    pub fn bytes(self) -> usize {
        if self == Self::F32 { 4 } else { 2 }
    }

    /// What a kernel calls one value, and four.
    pub(super) fn c_types(self) -> [&'static str; 2] {
        match self {
            Self::F32 => ["float", "float4"],
            Self::F16 | Self::Bf16 => ["u16", "uint2"],
        }
    }

    pub(super) fn element(self) -> Type {
        Type::cuda(self.c_types()[0])
    }

    /// What templates see as `dtype`.
    pub(super) fn context(self) -> Value {
        let [one, four] = self.c_types();
        json!({ "name": self.name(), "is_narrow": self != Self::F32, "one": one, "four": four })
    }
}

impl FromStr for Dtype {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let found = Self::ALL.into_iter().find(|it| it.name() == text);
        found.ok_or_else(|| "expected f32, f16 or bf16".into())
    }
}
