//! Lanes as four 128-bit registers. Cores since about 2018 also have an instruction for dot
//! products of bytes, which `DOT` asks for.

use std::arch::aarch64::*;
use std::arch::{asm, is_aarch64_feature_detected};

use super::{Kernel, LANES, Lanes, Quads, Reach, word};

#[derive(Clone, Copy, Debug)]
pub struct Neon<const DOT: bool>(());

impl<const DOT: bool> Neon<DOT> {
    pub fn detect() -> Option<Self> {
        let is_there = is_aarch64_feature_detected!("neon")
            && (!DOT || is_aarch64_feature_detected!("dotprod"));
        is_there.then_some(Self(()))
    }
}

/// The expression for each register.
macro_rules! each {
    ($at:ident => $value:expr) => {
        unsafe {
            [
                {
                    let $at = 0;
                    $value
                },
                {
                    let $at = 1;
                    $value
                },
                {
                    let $at = 2;
                    $value
                },
                {
                    let $at = 3;
                    $value
                },
            ]
        }
    };
}

// SAFETY, for every block: `self` proves that the processor has the instructions, and each load
// and store covers exactly the array that it is given, at any alignment.
impl<const DOT: bool> Lanes for Neon<DOT> {
    type Floats = [float32x4_t; 4];
    type Bytes = [int8x16_t; 4];
    type Dots = [int32x4_t; 4];

    fn enter<K: Kernel>(self, kernel: K) -> K::Output {
        #[target_feature(enable = "neon,dotprod")]
        fn enter<L: Lanes, K: Kernel>(lanes: L, kernel: K) -> K::Output {
            kernel.run(lanes)
        }
        if const { DOT } {
            unsafe { enter(self, kernel) }
        } else {
            kernel.run(self)
        }
    }

    #[inline(always)]
    fn splat(self, value: f32) -> Self::Floats {
        [unsafe { vdupq_n_f32(value) }; 4]
    }

    #[inline(always)]
    fn load(self, values: &[f32; LANES]) -> Self::Floats {
        each!(at => vld1q_f32(values.as_ptr().add(4 * at)))
    }

    #[inline(always)]
    fn store(self, floats: Self::Floats, out: &mut [f32; LANES]) {
        each!(at => vst1q_f32(out.as_mut_ptr().add(4 * at), floats[at]));
    }

    #[inline(always)]
    fn mul(self, a: Self::Floats, b: Self::Floats) -> Self::Floats {
        each!(at => vmulq_f32(a[at], b[at]))
    }

    #[inline(always)]
    fn mul_add(self, a: Self::Floats, b: Self::Floats, c: Self::Floats) -> Self::Floats {
        each!(at => vfmaq_f32(c[at], a[at], b[at]))
    }

    #[inline(always)]
    fn widen_i8(self, bytes: &[u8; LANES]) -> Self::Floats {
        each!(at => {
            let eight = vmovl_s8(vld1_s8(bytes.as_ptr().add(at / 2 * 8).cast()));
            vcvtq_f32_s32(if at % 2 == 0 { vmovl_s16(vget_low_s16(eight)) } else { vmovl_high_s16(eight) })
        })
    }

    #[inline(always)]
    fn widen_f16(self, bytes: &[u8; 2 * LANES]) -> Self::Floats {
        each!(at => widen_halves(vld1_u8(bytes.as_ptr().add(8 * at))))
    }

    #[inline(always)]
    fn widen_bf16(self, bytes: &[u8; 2 * LANES]) -> Self::Floats {
        each!(at => {
            let narrow = vreinterpret_u16_u8(vld1_u8(bytes.as_ptr().add(8 * at)));
            vreinterpretq_f32_u32(vshll_n_u16::<16>(narrow))
        })
    }

    #[inline(always)]
    fn load_f32(self, bytes: &Quads) -> Self::Floats {
        each!(at => vreinterpretq_f32_u8(vld1q_u8(bytes.as_ptr().add(16 * at))))
    }

    #[inline(always)]
    fn load_bytes(self, bytes: &Quads) -> Self::Bytes {
        each!(at => vld1q_s8(bytes.as_ptr().add(16 * at).cast()))
    }

    #[inline(always)]
    fn select_bits(self, bytes: Self::Bytes, shift: i32, mask: u8) -> Self::Bytes {
        each!(at => {
            let moved = vshlq_u8(vreinterpretq_u8_s8(bytes[at]), vdupq_n_s8(shift as i8));
            vreinterpretq_s8_u8(vandq_u8(moved, vdupq_n_u8(mask)))
        })
    }

    #[inline(always)]
    fn or(self, a: Self::Bytes, b: Self::Bytes) -> Self::Bytes {
        each!(at => vorrq_s8(a[at], b[at]))
    }

    #[inline(always)]
    fn look_up(self, table: &[i8; 16], indexes: Self::Bytes) -> Self::Bytes {
        each!(at => vqtbl1q_s8(vld1q_s8(table.as_ptr()), vreinterpretq_u8_s8(indexes[at])))
    }

    #[inline(always)]
    fn no_dots(self) -> Self::Dots {
        [unsafe { vdupq_n_s32(0) }; 4]
    }

    #[inline(always)]
    fn dot(
        self,
        _: Reach,
        dots: Self::Dots,
        codes: [Self::Bytes; 2],
        values: &[[i8; 4]; 2],
    ) -> Self::Dots {
        let x = unsafe { vreinterpretq_s8_s32(vdupq_n_s32(word(values[0]))) };
        let y = unsafe { vreinterpretq_s8_s32(vdupq_n_s32(word(values[1]))) };
        let [a, b] = codes;
        if const { DOT } {
            each!(at => signed_dot(signed_dot(dots[at], a[at], x), b[at], y))
        } else {
            each!(at => {
                // Two products fit in 16 bits.
                let low = vmull_s8(vget_low_s8(a[at]), vget_low_s8(x));
                let low = vmlal_s8(low, vget_low_s8(b[at]), vget_low_s8(y));
                let high = vmlal_high_s8(vmull_high_s8(a[at], x), b[at], y);
                vaddq_s32(dots[at], vpaddq_s32(vpaddlq_s16(low), vpaddlq_s16(high)))
            })
        }
    }

    #[inline(always)]
    fn finish(self, _: Reach, dots: Self::Dots) -> Self::Floats {
        each!(at => vcvtq_f32_s32(dots[at]))
    }
}

/// Stable Rust has no intrinsic for this yet.
#[target_feature(enable = "neon,dotprod")]
#[inline]
fn signed_dot(mut dots: int32x4_t, a: int8x16_t, b: int8x16_t) -> int32x4_t {
    // SAFETY: it touches only these registers.
    unsafe {
        asm!("sdot {:v}.4s, {:v}.16b, {:v}.16b", inout(vreg) dots, in(vreg) a, in(vreg) b, options(pure, nomem, nostack, preserves_flags));
    }
    dots
}

#[target_feature(enable = "neon")]
#[inline]
fn widen_halves(halves: uint8x8_t) -> float32x4_t {
    let floats;
    // SAFETY: it touches only these registers.
    unsafe {
        asm!("fcvtl {:v}.4s, {:v}.4h", lateout(vreg) floats, in(vreg) halves, options(pure, nomem, nostack));
    }
    floats
}
