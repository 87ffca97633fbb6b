//! Products of quantized tiles with activations in 8 bits.

use super::layout::Part;
use super::{
    Codes, Element, GROUP, Group, Kernel, LANES, Lanes, Quads, QuantizedLayout, Reach, Simd,
};
use super::{first, first_mut};

/// Inputs that share one unpacking of the codes. Their sums fill AVX2's registers.
const INPUTS: usize = 4;
/// How far ahead weights are asked for. The processor's own prefetch stops at every page.
const PREFETCH_BYTES: usize = 2048;

impl Simd {
    /// Gives each of `inputs` a row of `sums`, with a sum for every row of `tiles`.
    pub fn multiply(
        self,
        layout: &QuantizedLayout,
        tiles: &[u8],
        inputs: &[&[Group]],
        sums: &mut [f32],
    ) {
        let product = Product {
            layout,
            tiles,
            inputs,
            sums,
        };
        match layout.codes {
            Codes::Direct { bits: 2, .. } => self.run(Specialised::<2, false>(product)),
            Codes::Direct { bits: 3, .. } => self.run(Specialised::<3, false>(product)),
            Codes::Direct { bits: 4, .. } => self.run(Specialised::<4, false>(product)),
            Codes::Direct { bits: 5, .. } => self.run(Specialised::<5, false>(product)),
            Codes::Direct { bits: 6, .. } => self.run(Specialised::<6, false>(product)),
            Codes::Table { bits: 1, .. } => self.run(Specialised::<1, true>(product)),
            Codes::Table { bits: 2, .. } => self.run(Specialised::<2, true>(product)),
            Codes::Table { bits: 3, .. } => self.run(Specialised::<3, true>(product)),
            Codes::Table { bits: 4, .. } => self.run(Specialised::<4, true>(product)),
            Codes::Bytes => self.run(Specialised::<8, false>(product)),
            codes => panic!("no tile holds {codes:?}"),
        }
    }
}

struct Product<'a> {
    layout: &'a QuantizedLayout,
    tiles: &'a [u8],
    inputs: &'a [&'a [Group]],
    sums: &'a mut [f32],
}

struct Specialised<'a, const BITS: usize, const TABLE: bool>(Product<'a>);

impl<const BITS: usize, const TABLE: bool> Kernel for Specialised<'_, BITS, TABLE> {
    type Output = ();

    /// A tile comes from memory once, and stays in the cache for the other inputs.
    #[inline(always)]
    fn run<L: Lanes>(self, lanes: L) {
        let Product {
            layout,
            tiles,
            inputs,
            sums,
        } = self.0;
        let tile_bytes = layout.tile_bytes(inputs[0].len() * GROUP);
        let width = tiles.len() / tile_bytes * LANES;
        for (index, tile) in tiles.chunks_exact(tile_bytes).enumerate() {
            let mut done = 0;
            if const { L::HAS_REGISTERS } {
                for inputs in inputs.as_chunks::<INPUTS>().0 {
                    let found = Walk::<L, BITS, TABLE, INPUTS>::run(lanes, layout, tile, inputs);
                    for floats in found {
                        lanes.store(floats, first_mut(&mut sums[done * width + index * LANES..]));
                        done += 1;
                    }
                }
            }
            for (row, &input) in inputs.iter().enumerate().skip(done) {
                let [floats] = Walk::<L, BITS, TABLE, 1>::run(lanes, layout, tile, &[input]);
                lanes.store(floats, first_mut(&mut sums[row * width + index * LANES..]));
            }
        }
    }
}

/// One pass along a tile, for `N` inputs.
struct Walk<'a, L: Lanes, const BITS: usize, const TABLE: bool, const N: usize> {
    lanes: L,
    /// What is left of the tile.
    rest: &'a [u8],
    span_eights: usize,
    table: [i8; 16],
    bias: L::Floats,
    /// The span factors of the scale and, if there is one, of the offset.
    scale: Option<Element>,
    offset: Option<Option<Element>>,
    /// Each term's constant, times its factor for the block at hand.
    block_scale: L::Floats,
    block_offset: L::Floats,
    dots: [L::Dots; N],
    sums: [L::Floats; N],
}

impl<'a, L: Lanes, const BITS: usize, const TABLE: bool, const N: usize>
    Walk<'a, L, BITS, TABLE, N>
{
    const REACH: Reach = match (TABLE, BITS) {
        (false, ..=4) => Reach::Nibble,
        (false, ..=6) => Reach::SixBits,
        _ => Reach::Signed,
    };

    #[inline(always)]
    fn run(
        lanes: L,
        layout: &QuantizedLayout,
        tile: &'a [u8],
        inputs: &[&[Group]; N],
    ) -> [L::Floats; N] {
        let (table, bias) = match layout.codes {
            Codes::Direct { bias, .. } => ([0; 16], bias),
            Codes::Table { values, .. } => (values, 0),
            Codes::Bytes => ([0; 16], 0),
        };
        let zero = lanes.splat(0.0);
        let mut walk = Self {
            lanes,
            rest: tile,
            span_eights: layout.span / 8,
            table,
            bias: lanes.splat(bias.into()),
            scale: layout.scale.span,
            offset: layout.offset.map(|term| term.span),
            block_scale: zero,
            block_offset: zero,
            dots: [lanes.no_dots(); N],
            sums: [zero; N],
        };
        let count = inputs[0].len();
        let mut rows = *inputs;
        for row in &mut rows {
            *row = &row[..count];
        }
        let mut left_in_block = 0;
        #[expect(
            clippy::needless_range_loop,
            reason = "it indexes each row, and not the rows"
        )]
        for index in 0..count {
            if left_in_block == 0 {
                let scale = layout.scale;
                walk.block_scale = walk.times(lanes.splat(scale.constant), scale.block);
                if let Some(offset) = layout.offset {
                    walk.block_offset = walk.times(lanes.splat(offset.constant), offset.block);
                }
                left_in_block = layout.block_groups;
            }
            left_in_block -= 1;
            let mut groups = [&rows[0][index]; N];
            for input in 1..N {
                groups[input] = &rows[input][index];
            }
            walk.group(groups);
        }
        walk.sums
    }

    #[inline(always)]
    fn take(&mut self, bytes: usize) -> &'a [u8] {
        let (taken, rest) = self.rest.split_at(bytes);
        self.rest = rest;
        taken
    }

    /// Multiplies by the tile's next factor, if it has one here.
    #[inline(always)]
    fn times(&mut self, floats: L::Floats, factor: Option<Element>) -> L::Floats {
        let lanes = self.lanes;
        let factor = match factor {
            None => return floats,
            Some(Element::F16) => lanes.widen_f16(first(self.take(2 * LANES))),
            Some(Element::I8) => lanes.widen_i8(first(self.take(LANES))),
            Some(other) => lanes.widen(other, self.take(other.bytes() * LANES)),
        };
        lanes.mul(floats, factor)
    }

    #[inline(always)]
    fn group(&mut self, groups: [&Group; N]) {
        if N == 1 {
            for line in 0..=BITS {
                let ahead = PREFETCH_BYTES + line * size_of::<Quads>();
                self.lanes.prefetch(self.rest.as_ptr().wrapping_add(ahead));
            }
        }
        let vectors = first(self.take(BITS * size_of::<Quads>()).as_chunks().0);
        let (mut eight, mut which) = (0, ((GROUP / 8) >> self.span_eights.trailing_zeros()) - 1);
        // These loops stay loops, which keeps the compiler from spilling a whole group's codes.
        while eight < GROUP / 8 {
            for _ in 0..self.span_eights {
                let codes = self.codes(vectors, eight % 4);
                for (dots, group) in self.dots.iter_mut().zip(groups) {
                    let values = first(group.codes[eight % 4 * 8..].as_chunks().0);
                    *dots = self.lanes.dot(Self::REACH, *dots, codes, values);
                }
                eight += 1;
            }
            self.end_span(which, groups);
            which += 1;
        }
    }

    /// The codes of the group's `eight`th eight weights.
    #[inline(always)]
    fn codes(&self, vectors: &[Quads; BITS], eight: usize) -> [L::Bytes; 2] {
        let lanes = self.lanes;
        if const { BITS == 8 } {
            return [
                lanes.load_bytes(&vectors[2 * eight]),
                lanes.load_bytes(&vectors[2 * eight + 1]),
            ];
        }
        let [mut a, mut b] = self.part(vectors, 1 << BITS.ilog2(), eight);
        if const { !BITS.is_power_of_two() } {
            let [c, d] = self.part(vectors, 1 << BITS.trailing_zeros(), eight);
            (a, b) = (lanes.or(a, c), lanes.or(b, d));
        }
        match TABLE {
            true => [lanes.look_up(&self.table, a), lanes.look_up(&self.table, b)],
            false => [a, b],
        }
    }

    #[inline(always)]
    fn part(&self, vectors: &[Quads; BITS], width: usize, eight: usize) -> [L::Bytes; 2] {
        let lanes = self.lanes;
        let part = Part::of(BITS, width, 2 * eight).expect("the width is one of the code's");
        let bytes = lanes.load_bytes(&vectors[part.vector]);
        let bytes = lanes.select_bits(bytes, -(part.at as i32), u8::MAX);
        let shift = part.from as i32;
        [
            lanes.select_bits(bytes, shift, part.mask),
            lanes.select_bits(bytes, shift - width as i32, part.mask),
        ]
    }

    /// `which` of a group's sums is the span's. A bias joins the offset, which meets that sum.
    #[inline(always)]
    fn end_span(&mut self, which: usize, groups: [&Group; N]) {
        let lanes = self.lanes;
        let scale = self.times(self.block_scale, self.scale);
        let offset = match self.offset {
            Some(factor) => {
                let offset = self.times(self.block_offset, factor);
                lanes.mul_add(scale, self.bias, offset)
            }
            None => lanes.mul(scale, self.bias),
        };
        let has_offset = Self::REACH != Reach::Signed || self.offset.is_some();
        for (input, group) in groups.into_iter().enumerate() {
            let total = lanes.splat(group.sums[which]);
            let mut dots = lanes.finish(Self::REACH, self.dots[input]);
            if Self::REACH == Reach::Signed && L::SIGNED_EXCESS != 0.0 {
                // All of these are integers below 2^24, so this is exact.
                dots = lanes.mul_add(total, lanes.splat(-L::SIGNED_EXCESS), dots);
            }
            let sum = match has_offset {
                true => lanes.mul_add(scale, dots, lanes.mul(offset, total)),
                false => lanes.mul(scale, dots),
            };
            self.sums[input] = lanes.mul_add(sum, lanes.splat(group.scale), self.sums[input]);
            self.dots[input] = lanes.no_dots();
        }
    }
}
