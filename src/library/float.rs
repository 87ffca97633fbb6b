//! The types of an operation's input and output.

use std::any::TypeId;

use half::{bf16, f16};

use crate::ops::product::Dtype;

/// `f32`, or [`half`]'s [`f16`](struct@f16) or [`bf16`].
pub trait Float: Sealed + Copy + 'static {}

/// Other crates cannot name it, and so add no types.
pub trait Sealed {}

impl Sealed for f32 {}
impl Sealed for f16 {}
impl Sealed for bf16 {}

impl Float for f32 {}
impl Float for f16 {}
impl Float for bf16 {}

pub fn dtype_of<T: Float>() -> Dtype {
    match TypeId::of::<T>() {
        it if it == TypeId::of::<f16>() => Dtype::F16,
        it if it == TypeId::of::<bf16>() => Dtype::Bf16,
        _ => Dtype::F32,
    }
}
