//! Lanes as arrays, for any processor.

use std::array::from_fn;

use super::{Kernel, LANES, Lanes, Quads, Reach};

#[derive(Clone, Copy, Debug)]
pub struct Portable;

/// Nothing here is forced inline: a copy of each loop in every kernel would take long to compile.
impl Lanes for Portable {
    type Floats = [f32; LANES];
    type Bytes = Quads;
    type Dots = [i32; LANES];

    const HAS_REGISTERS: bool = false;

    fn enter<K: Kernel>(self, kernel: K) -> K::Output {
        kernel.run(self)
    }

    fn splat(self, value: f32) -> Self::Floats {
        [value; LANES]
    }

    fn load(self, values: &[f32; LANES]) -> Self::Floats {
        *values
    }

    fn store(self, floats: Self::Floats, out: &mut [f32; LANES]) {
        *out = floats;
    }

    fn mul(self, a: Self::Floats, b: Self::Floats) -> Self::Floats {
        from_fn(|lane| a[lane] * b[lane])
    }

    /// Without the instruction, `f32::mul_add` is a slow call. In `f64` the product is exact, and
    /// rounding the sum twice changes the last bit of about one result in 2^29.
    fn mul_add(self, a: Self::Floats, b: Self::Floats, c: Self::Floats) -> Self::Floats {
        from_fn(|lane| (f64::from(a[lane]) * f64::from(b[lane]) + f64::from(c[lane])) as f32)
    }

    fn widen_i8(self, bytes: &[u8; LANES]) -> Self::Floats {
        bytes.map(|byte| f32::from(byte as i8))
    }

    fn widen_f16(self, bytes: &[u8; 2 * LANES]) -> Self::Floats {
        from_fn(|lane| {
            let bits = u32::from(u16::from_le_bytes(bytes.as_chunks().0[lane]));
            let moved = (bits & 0x7FFF) << 13;
            let size = match bits & 0x7C00 {
                0 => (bits & 0x3FF) as f32 / (1 << 24) as f32,
                0x7C00 => f32::from_bits(moved | 0xFF << 23),
                _ => f32::from_bits(moved + ((127 - 15) << 23)),
            };
            f32::from_bits(size.to_bits() | bits >> 15 << 31)
        })
    }

    fn widen_bf16(self, bytes: &[u8; 2 * LANES]) -> Self::Floats {
        from_fn(|lane| f32::from_le_bytes([0, 0, bytes[2 * lane], bytes[2 * lane + 1]]))
    }

    fn load_f32(self, bytes: &Quads) -> Self::Floats {
        from_fn(|lane| f32::from_le_bytes(bytes.as_chunks().0[lane]))
    }

    fn load_bytes(self, bytes: &Quads) -> Quads {
        *bytes
    }

    fn select_bits(self, bytes: Quads, shift: i32, mask: u8) -> Quads {
        bytes.map(|byte| byte << shift.max(0) >> (-shift).max(0) & mask)
    }

    fn or(self, a: Quads, b: Quads) -> Quads {
        from_fn(|byte| a[byte] | b[byte])
    }

    #[inline(never)]
    fn look_up(self, table: &[i8; 16], indexes: Quads) -> Quads {
        indexes.map(|index| table[usize::from(index % 16)] as u8)
    }

    fn no_dots(self) -> Self::Dots {
        [0; LANES]
    }

    #[inline(never)]
    fn dot(
        self,
        _: Reach,
        mut dots: Self::Dots,
        codes: [Quads; 2],
        values: &[[i8; 4]; 2],
    ) -> Self::Dots {
        for (codes, values) in codes.iter().zip(values) {
            for (dot, codes) in dots.iter_mut().zip(codes.as_chunks::<4>().0) {
                for (&code, &value) in codes.iter().zip(values) {
                    *dot += i32::from(code as i8) * i32::from(value);
                }
            }
        }
        dots
    }

    fn finish(self, _: Reach, dots: Self::Dots) -> Self::Floats {
        dots.map(|dot| dot as f32)
    }
}
