//! The CPU's inner loops, each written once over [`Lanes`] and compiled for every instruction set.
//!
//! Weights lie in tiles of 16 rows, and a row keeps to its own lane. So no sum crosses lanes, and
//! its order is the same whatever the registers' width and however many inputs share a pass.
//!
//! This folder uses the standard library alone, so that `.ci/neon` can build it by itself.

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
mod elementwise;
mod floats;
mod layout;
mod levels;
#[cfg(all(target_arch = "aarch64", target_endian = "little"))]
mod neon;
mod portable;
mod quantized;

pub use floats::FloatTiles;
pub use layout::{Codes, Element, GROUP, Group, QuantizedLayout, Term};
pub use levels::{FloatCodes, Levels};

/// The rows of a tile.
pub const LANES: usize = 16;

/// Four bytes for each lane.
type Quads = [u8; 4 * LANES];

/// An instruction set that this processor has.
#[derive(Clone, Copy, Debug)]
pub enum Simd {
    #[cfg(target_arch = "x86_64")]
    Avx512(avx512::Avx512),
    #[cfg(target_arch = "x86_64")]
    Avx2(avx2::Avx2),
    #[cfg(all(target_arch = "aarch64", target_endian = "little"))]
    NeonDot(neon::Neon<true>),
    #[cfg(all(target_arch = "aarch64", target_endian = "little"))]
    Neon(neon::Neon<false>),
    Portable(portable::Portable),
}

impl Simd {
    /// The fastest comes first.
    pub fn available() -> impl Iterator<Item = Self> {
        let all = [
            #[cfg(target_arch = "x86_64")]
            avx512::Avx512::detect().map(Self::Avx512),
            #[cfg(target_arch = "x86_64")]
            avx2::Avx2::detect().map(Self::Avx2),
            #[cfg(all(target_arch = "aarch64", target_endian = "little"))]
            neon::Neon::detect().map(Self::NeonDot),
            #[cfg(all(target_arch = "aarch64", target_endian = "little"))]
            neon::Neon::detect().map(Self::Neon),
            Some(Self::Portable(portable::Portable)),
        ];
        all.into_iter().flatten()
    }

    pub fn best() -> Self {
        (Self::available().next()).expect("the portable form is always there")
    }

    pub fn name(self) -> &'static str {
        match self {
            #[cfg(target_arch = "x86_64")]
            Self::Avx512(_) => "AVX-512 VNNI",
            #[cfg(target_arch = "x86_64")]
            Self::Avx2(_) => "AVX2",
            #[cfg(all(target_arch = "aarch64", target_endian = "little"))]
            Self::NeonDot(_) => "NEON with dot products",
            #[cfg(all(target_arch = "aarch64", target_endian = "little"))]
            Self::Neon(_) => "NEON",
            Self::Portable(_) => "portable code",
        }
    }

    fn run<K: Kernel>(self, kernel: K) -> K::Output {
        match self {
            #[cfg(target_arch = "x86_64")]
            Self::Avx512(lanes) => lanes.enter(kernel),
            #[cfg(target_arch = "x86_64")]
            Self::Avx2(lanes) => lanes.enter(kernel),
            #[cfg(all(target_arch = "aarch64", target_endian = "little"))]
            Self::NeonDot(lanes) => lanes.enter(kernel),
            #[cfg(all(target_arch = "aarch64", target_endian = "little"))]
            Self::Neon(lanes) => lanes.enter(kernel),
            Self::Portable(lanes) => lanes.enter(kernel),
        }
    }
}

/// A loop and its operands. Only what is inlined into [`Lanes::enter`] gets the instruction set, so
/// `run` and all that it calls are `#[inline(always)]`, and use no closure around a lane operation.
trait Kernel {
    type Output;

    fn run<L: Lanes>(self, lanes: L) -> Self::Output;
}

/// What is known of the codes in a dot product, which decides how long 16 bits can hold its sums.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Reach {
    /// 0 to 15, and at most 32 of them.
    Nibble,
    /// 0 to 63.
    SixBits,
    Signed,
}

/// Operations on 16 lanes. A value of the type proves that the processor has the instructions.
trait Lanes: Copy {
    type Floats: Copy;
    /// Holds [`Quads`].
    type Bytes: Copy;
    /// An unfinished dot product in each lane.
    type Dots: Copy;

    /// What [`Self::dot`] adds to each code of [`Reach::Signed`].
    const SIGNED_EXCESS: f32 = 0.0;
    /// Whether there are registers for several inputs at a time.
    const HAS_REGISTERS: bool = true;

    fn enter<K: Kernel>(self, kernel: K) -> K::Output;

    fn splat(self, value: f32) -> Self::Floats;
    fn load(self, values: &[f32; LANES]) -> Self::Floats;
    fn store(self, floats: Self::Floats, out: &mut [f32; LANES]);
    fn mul(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    /// `a * b + c`, rounded once.
    fn mul_add(self, a: Self::Floats, b: Self::Floats, c: Self::Floats) -> Self::Floats;

    fn widen_i8(self, bytes: &[u8; LANES]) -> Self::Floats;
    fn widen_f16(self, bytes: &[u8; 2 * LANES]) -> Self::Floats;
    fn widen_bf16(self, bytes: &[u8; 2 * LANES]) -> Self::Floats;
    fn load_f32(self, bytes: &Quads) -> Self::Floats;

    fn load_bytes(self, bytes: &Quads) -> Self::Bytes;
    /// Moves each byte's bits up by `shift`, or down if that is negative, and keeps those in `mask`.
    /// The bits that come in are unspecified.
    fn select_bits(self, bytes: Self::Bytes, shift: i32, mask: u8) -> Self::Bytes;
    fn or(self, a: Self::Bytes, b: Self::Bytes) -> Self::Bytes;
    /// Indexes are less than 16.
    fn look_up(self, table: &[i8; 16], indexes: Self::Bytes) -> Self::Bytes;

    fn no_dots(self) -> Self::Dots;
    /// Adds the products of each lane's eight codes with `values`, none of which is -128.
    fn dot(
        self,
        reach: Reach,
        dots: Self::Dots,
        codes: [Self::Bytes; 2],
        values: &[[i8; 4]; 2],
    ) -> Self::Dots;
    fn finish(self, reach: Reach, dots: Self::Dots) -> Self::Floats;

    /// Asks for a cache line. The address need not be valid.
    fn prefetch(self, _address: *const u8) {}

    /// A 256th of each: moved to the foot of an f16's exponent, its bits are so much too small.
    #[inline(always)]
    fn widen_e4m3(self, bytes: &[u8; LANES]) -> Self::Floats {
        let mut halves = [[0; 2]; LANES];
        for (half, &byte) in halves.iter_mut().zip(bytes) {
            *half = ((i16::from(byte as i8) << 7) as u16 & 0xBF80).to_le_bytes();
        }
        self.widen_f16(first(halves.as_flattened()))
    }

    /// What the low nibbles index, and what the high ones do.
    #[inline(always)]
    fn look_up_nibbles(self, table: &[f32; 16], bytes: &[u8; LANES]) -> [Self::Floats; 2] {
        let low = bytes.map(|byte| table[usize::from(byte % 16)]);
        let high = bytes.map(|byte| table[usize::from(byte / 16)]);
        [self.load(&low), self.load(&high)]
    }

    /// The 16 elements at the start of `bytes`.
    #[inline(always)]
    fn widen(self, element: Element, bytes: &[u8]) -> Self::Floats {
        match element {
            Element::I8 => self.widen_i8(first(bytes)),
            Element::F16 => self.widen_f16(first(bytes)),
            Element::Bf16 => self.widen_bf16(first(bytes)),
            Element::F32 => self.load_f32(first(bytes)),
        }
    }
}

#[inline(always)]
fn first<T, const N: usize>(values: &[T]) -> &[T; N] {
    values.first_chunk().expect("operands are whole tiles")
}

#[inline(always)]
fn first_mut<T, const N: usize>(values: &mut [T]) -> &mut [T; N] {
    values.first_chunk_mut().expect("sums are whole tiles")
}

/// Four activations as the word that meets every lane.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
#[inline(always)]
fn word(values: [i8; 4]) -> i32 {
    // SAFETY: any four bytes are an `i32`.
    unsafe { std::mem::transmute(values) }
}
