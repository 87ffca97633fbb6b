//! Products of tiles of plain numbers with `f32`: float weights, and attention's keys and values.

use super::{Element, Kernel, LANES, Lanes, Simd, first, first_mut};

/// Tiles that hold, for each step along the sum, an element for each of 16 rows.
#[derive(Clone, Copy)]
pub struct FloatTiles<'a> {
    /// From the first tile's first step.
    pub bytes: &'a [u8],
    pub element: Element,
    pub count: usize,
    /// From one tile to the next.
    pub tile_bytes: usize,
    pub steps: usize,
}

impl Simd {
    /// Adds each input's products, step by step, to its row of `sums`. Those are `stride` apart.
    pub fn accumulate(self, tiles: FloatTiles, inputs: &[&[f32]], sums: &mut [f32], stride: usize) {
        let product = Product {
            tiles,
            inputs,
            sums,
            stride,
        };
        match tiles.element {
            Element::I8 => self.run(Specialised::<0>(product)),
            Element::F16 => self.run(Specialised::<1>(product)),
            Element::Bf16 => self.run(Specialised::<2>(product)),
            Element::F32 => self.run(Specialised::<3>(product)),
        }
    }
}

const ELEMENTS: [Element; 4] = [Element::I8, Element::F16, Element::Bf16, Element::F32];

struct Product<'a> {
    tiles: FloatTiles<'a>,
    inputs: &'a [&'a [f32]],
    sums: &'a mut [f32],
    stride: usize,
}

/// `E` indexes [`ELEMENTS`].
struct Specialised<'a, const E: usize>(Product<'a>);

impl<const E: usize> Kernel for Specialised<'_, E> {
    type Output = ();

    /// Each sum is a chain of dependent steps, so fewer inputs take more tiles at a time.
    #[inline(always)]
    fn run<L: Lanes>(mut self, lanes: L) {
        let (count, rows) = (self.0.tiles.count, self.0.inputs.len());
        for start in (0..count).step_by(4) {
            let tiles = start..count.min(start + 4);
            let mut row = 0;
            while row < rows {
                row += match rows - row {
                    _ if const { !L::HAS_REGISTERS } => self.pass::<L, 1, 1>(lanes, &tiles, row),
                    1 => self.pass::<L, 4, 1>(lanes, &tiles, row),
                    2 => self.pass::<L, 2, 2>(lanes, &tiles, row),
                    3 => self.pass::<L, 1, 3>(lanes, &tiles, row),
                    _ => self.pass::<L, 1, 4>(lanes, &tiles, row),
                };
            }
        }
    }
}

impl<const E: usize> Specialised<'_, E> {
    /// Takes `N` inputs from `row` through `tiles`, and gives `N`.
    #[inline(always)]
    fn pass<L: Lanes, const TILES: usize, const N: usize>(
        &mut self,
        lanes: L,
        tiles: &std::ops::Range<usize>,
        row: usize,
    ) -> usize {
        let mut tile = tiles.start;
        while tile + TILES <= tiles.end {
            self.block::<L, TILES, N>(lanes, tile, row);
            tile += TILES;
        }
        if const { TILES > 1 } {
            for tile in tile..tiles.end {
                self.block::<L, 1, N>(lanes, tile, row);
            }
        }
        N
    }

    #[inline(always)]
    #[expect(clippy::needless_range_loop, reason = "the indexes name registers")]
    fn block<L: Lanes, const TILES: usize, const N: usize>(
        &mut self,
        lanes: L,
        tile: usize,
        row: usize,
    ) {
        let product = &mut self.0;
        let (tiles, step_bytes) = (product.tiles, ELEMENTS[E].bytes() * LANES);
        let place = |t: usize, n: usize| (row + n) * product.stride + (tile + t) * LANES;
        let mut weights: [&[u8]; TILES] = [&[]; TILES];
        let mut inputs: [&[f32]; N] = [&[]; N];
        let mut sums = [[lanes.splat(0.0); N]; TILES];
        for n in 0..N {
            inputs[n] = &product.inputs[row + n][..tiles.steps];
        }
        for t in 0..TILES {
            weights[t] = &tiles.bytes[(tile + t) * tiles.tile_bytes..][..tiles.steps * step_bytes];
            for n in 0..N {
                sums[t][n] = lanes.load(first(&product.sums[place(t, n)..]));
            }
        }
        for step in 0..tiles.steps {
            for t in 0..TILES {
                // SAFETY: the slice was cut to `steps` steps above. The compiler cannot see that.
                let bytes =
                    unsafe { weights[t].get_unchecked(step * step_bytes..(step + 1) * step_bytes) };
                let widened = lanes.widen(ELEMENTS[E], bytes);
                for n in 0..N {
                    sums[t][n] = lanes.mul_add(widened, lanes.splat(inputs[n][step]), sums[t][n]);
                }
            }
        }
        for t in 0..TILES {
            for n in 0..N {
                lanes.store(sums[t][n], first_mut(&mut product.sums[place(t, n)..]));
            }
        }
    }
}
