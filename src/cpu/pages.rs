//! Keys or values by page, in tiles that attention multiplies as they are.
//!
//! A page is its heads, one after another. A tile of keys has a position in each lane and steps
//! through the head; a tile of values has 16 of a head's values, and steps through the positions.
//! With [`KvType::Q8`], a head ends with an `f32` scale for each position.

use std::collections::HashMap;
use std::ops::Range;

use super::elements::write_lane;
use super::simd::{Element, FloatTiles, LANES};
use crate::ir::{Heads, KvType, PAGE, Row};

/// The least number that rounds to infinity in `f16`.
const F16_OVERFLOW: f32 = 65520.0;

#[derive(Clone, Copy)]
enum Holds {
    Keys,
    Values,
}

/// One layer's keys and values.
pub struct KvCache {
    pub keys: Pages,
    pub values: Pages,
}

impl KvCache {
    pub fn new(kv: KvType, heads: Heads, ring: Option<usize>) -> Self {
        let kv = heads.stored_as(kv);
        Self {
            keys: Pages::new(Holds::Keys, kv, heads.size, ring),
            values: Pages::new(Holds::Values, kv, heads.value_size(), ring),
        }
    }

    pub fn copy_page(&mut self, from: usize, to: usize) {
        for Pages { pages, .. } in [&mut self.keys, &mut self.values] {
            match pages.get(&from).cloned() {
                Some(page) => pages.insert(to, page),
                None => pages.remove(&to),
            };
        }
    }
}

pub struct Pages {
    holds: Holds,
    element: Element,
    head_size: usize,
    /// Where each of a head's values lies, for the page's first position.
    starts: Vec<usize>,
    /// The pages of each slot, in a layer with a window.
    pub ring: Option<usize>,
    /// By page number, each allocated on first write.
    pub pages: HashMap<usize, Vec<u8>>,
}

/// One head of one page.
#[derive(Clone, Copy)]
pub struct Head<'a> {
    pages: &'a Pages,
    bytes: &'a [u8],
}

impl Pages {
    fn new(holds: Holds, kv: KvType, head_size: usize, ring: Option<usize>) -> Self {
        let element = match kv {
            KvType::F16 => Element::F16,
            KvType::Q8 => Element::I8,
        };
        let start = |index: usize| match holds {
            Holds::Keys => index * LANES,
            Holds::Values => index / LANES * PAGE * LANES + index % LANES,
        };
        Self {
            holds,
            element,
            head_size,
            starts: (0..head_size)
                .map(|it| start(it) * element.bytes())
                .collect(),
            ring,
            pages: HashMap::new(),
        }
    }

    pub fn write(&mut self, row: &Row, heads: &[f32]) {
        let (number, at) = (self.number(row, row.position), row.position % PAGE);
        let (head_bytes, tiles_bytes) = (self.head_bytes(), self.tiles_bytes());
        let offset = self.offset(at);
        let bytes = heads.len() / self.head_size * head_bytes;
        let page = self.pages.entry(number).or_insert_with(|| vec![0; bytes]);
        for (stored, head) in (page.chunks_mut(head_bytes)).zip(heads.chunks(self.head_size)) {
            let (tiles, scales) = stored.split_at_mut(tiles_bytes);
            let mut write =
                |head: &_| write_lane(self.element, head, &self.starts, 0, &mut tiles[offset..]);
            let Some(stored_scale) = scales.as_chunks_mut().0.get_mut(at) else {
                // An infinite key would get all of a softmax or none, and so hide the overflow.
                let in_range = |&x: &f32| if x.abs() < F16_OVERFLOW { x } else { f32::NAN };
                write(&Vec::from_iter(head.iter().map(in_range)));
                continue;
            };
            // Magnitudes order as their bits do, with NaN on top.
            let largest = head.iter().map(|x| x.abs().to_bits()).max();
            let scale = f32::from_bits(largest.unwrap_or(0)) / 127.0;
            // A head of zeros gives NaN here, which is stored as 0.
            write(&Vec::from_iter(
                head.iter().map(|x| (x / scale).round_ties_even()),
            ));
            *stored_scale = scale.to_le_bytes();
        }
    }

    /// All the bytes of a page of so many heads.
    pub fn page(&mut self, number: usize, heads: usize) -> &mut [u8] {
        let bytes = heads * self.head_bytes();
        self.pages.entry(number).or_insert_with(|| vec![0; bytes])
    }

    /// The heads of the page that holds `position`. A page never written has none.
    pub fn heads(&self, row: &Row, position: usize) -> impl Iterator<Item = Head<'_>> {
        let page = self.pages.get(&self.number(row, position));
        let heads = page
            .map_or(&[][..], Vec::as_slice)
            .chunks(self.head_bytes().max(1));
        heads.map(|bytes| Head { pages: self, bytes })
    }

    fn number(&self, row: &Row, position: usize) -> usize {
        match self.ring {
            Some(ring) => row.slot as usize * ring + position / PAGE % ring,
            None => row.pages[position / PAGE] as usize,
        }
    }

    /// How far a position's values lie from those of the page's first.
    fn offset(&self, at: usize) -> usize {
        let elements = match self.holds {
            Holds::Keys => at / LANES * LANES * self.head_size + at % LANES,
            Holds::Values => at * LANES,
        };
        elements * self.element.bytes()
    }

    fn tiles_bytes(&self) -> usize {
        PAGE * self.head_size.next_multiple_of(LANES) * self.element.bytes()
    }

    fn head_bytes(&self) -> usize {
        self.tiles_bytes() + PAGE * size_of::<f32>() * usize::from(self.element == Element::I8)
    }
}

impl<'a> Head<'a> {
    /// The tiles of `positions` of the page. Keys come in whole tiles, and so may include others.
    pub fn tiles(self, positions: Range<usize>) -> FloatTiles<'a> {
        let Pages {
            element, head_size, ..
        } = *self.pages;
        let (first, count, length, steps) = match self.pages.holds {
            Holds::Keys => {
                let first = positions.start / LANES * LANES;
                (
                    first,
                    (positions.end - first).div_ceil(LANES),
                    head_size,
                    head_size,
                )
            }
            Holds::Values => (
                positions.start,
                head_size.div_ceil(LANES),
                PAGE,
                positions.len(),
            ),
        };
        FloatTiles {
            bytes: &self.bytes[self.pages.offset(first)..],
            element,
            count,
            tile_bytes: length * LANES * element.bytes(),
            steps,
        }
    }

    /// Multiplies by the scale of each position from `first`, if positions have scales.
    pub fn apply_scales(self, first: usize, values: &mut [f32]) {
        for (value, scale) in values.iter_mut().zip(self.scales().iter().skip(first)) {
            *value *= f32::from_le_bytes(*scale);
        }
    }

    fn scales(self) -> &'a [[u8; 4]] {
        self.bytes[self.pages.tiles_bytes()..].as_chunks().0
    }

    /// All the bytes of one position.
    pub fn stored(self, at: usize) -> impl Iterator<Item = u8> {
        let (tiles, size) = (
            &self.bytes[self.pages.offset(at)..],
            self.pages.element.bytes(),
        );
        let values = self
            .pages
            .starts
            .iter()
            .flat_map(move |&start| &tiles[start..][..size]);
        values
            .chain(self.scales().get(at).into_iter().flatten())
            .copied()
    }
}
