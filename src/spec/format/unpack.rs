//! Gathers a field's scattered pieces into an array of elements, eight bytes at a time.
//!
//! Pieces that travel the same distance share one masked rotation of a 64-bit word, which for the
//! usual planes of code bits moves eight weights at once, or sixteen as a pair. A byte that fans
//! out (sign bits) or needs arithmetic (base-3 digits) goes through a table instead.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::mem;
use std::sync::Arc;

use super::{Field, Stored};

/// Eight bytes of unpacked elements, little-endian.
pub(super) type Word = [u8; 8];

/// What a byte gives to a word: each part of it, and the word's bit at which that lands.
type Pattern = Vec<(Stored, u32)>;

#[derive(Debug)]
pub(super) struct Unpacker {
    block_bytes: usize,
    /// 8, 16 or 32: the room that an unpacked element takes.
    slot_bits: usize,
    /// Words that a block's elements take. Each block starts on a new word.
    block_words: usize,
    /// Rotations that also apply to the next word, from the next eight bytes.
    pairs: Vec<Rotation>,
    rotations: Vec<Rotation>,
    lookups: Vec<Lookup>,
}

/// `word |= rotate_left(the eight bytes at start, distance) & mask`.
#[derive(Clone, Copy, Debug, PartialEq)]
struct Rotation {
    word: usize,
    start: usize,
    distance: u32,
    mask: u64,
}

/// `word |= table[the byte] << shift`.
#[derive(Debug)]
struct Lookup {
    word: usize,
    byte: usize,
    table: Arc<[u64; 256]>,
    shift: u32,
}

impl Unpacker {
    pub fn new(field: &Field, block_bytes: usize) -> Self {
        let slot_bits = field.kind.width().next_power_of_two().max(8) as usize;
        let mut patterns = BTreeMap::<(usize, usize), Pattern>::new();
        for (index, pieces) in field.elements.iter().enumerate() {
            let (word, slot) = (index * slot_bits / 64, (index * slot_bits % 64) as u32);
            for piece in pieces {
                let pattern = patterns.entry((word, piece.byte)).or_default();
                pattern.push((piece.stored, slot + piece.to));
            }
        }
        let mut unpacker = Self {
            block_bytes,
            slot_bits,
            block_words: (field.elements.len() * slot_bits).div_ceil(64),
            pairs: Vec::new(),
            rotations: Vec::new(),
            lookups: Vec::new(),
        };
        let mut tables = HashMap::new();
        for ((word, byte), pattern) in patterns {
            if let [(Stored::Bits { shift, width }, to)] = pattern[..]
                && block_bytes >= size_of::<Word>()
            {
                unpacker.add_rotation(word, byte, shift, width, to);
                continue;
            }
            // Patterns that differ only in where they land share a table.
            let shift = pattern[0].1;
            let pattern = pattern.iter().map(|&(stored, to)| (stored, to - shift));
            let table = tables.entry(pattern.collect()).or_insert_with_key(tabulate);
            let table = Arc::clone(table);
            unpacker.lookups.push(Lookup {
                word,
                byte,
                table,
                shift,
            });
        }
        unpacker.pair_rotations();
        unpacker
    }

    /// Joins an earlier rotation where it can. Pieces arrive sorted by word, and then by byte.
    fn add_rotation(&mut self, word: usize, byte: usize, shift: u32, width: u32, to: u32) {
        let mask = ((1u64 << width) - 1) << to;
        let distance_from = |start: usize| (64 + to - 8 * (byte - start) as u32 - shift) % 64;
        let earlier = self.rotations.iter_mut().rev();
        let mut reachable =
            earlier.take_while(|other| other.word == word && byte < other.start + 8);
        match reachable.find(|other| other.distance == distance_from(other.start)) {
            Some(other) => other.mask |= mask,
            None => {
                let start = byte.min(self.block_bytes - size_of::<Word>());
                let distance = distance_from(start);
                self.rotations.push(Rotation {
                    word,
                    start,
                    distance,
                    mask,
                });
            }
        }
    }

    fn pair_rotations(&mut self) {
        let mut waiting = VecDeque::from(mem::take(&mut self.rotations));
        while let Some(first) = waiting.pop_front() {
            let second = Rotation {
                word: first.word + 1,
                start: first.start + 8,
                ..first
            };
            match waiting.iter().position(|other| *other == second) {
                Some(index) => {
                    waiting.remove(index);
                    self.pairs.push(first);
                }
                None => self.rotations.push(first),
            }
        }
    }

    /// The bit at which an element of a block starts among the unpacked words.
    pub fn position(&self, block: usize, element: usize) -> usize {
        block * self.block_words * 64 + element * self.slot_bits
    }

    /// Fills as many of the first `words` as `blocks` need.
    pub fn unpack(&self, blocks: &[u8], words: &mut [Word]) {
        let count = blocks.len() / self.block_bytes;
        let words = &mut words[..count * self.block_words];
        words.fill([0; 8]);
        for pair in &self.pairs {
            self.rotate::<2>(*pair, count, blocks, words);
        }
        for rotation in &self.rotations {
            self.rotate::<1>(*rotation, count, blocks, words);
        }
        for Lookup {
            word,
            byte,
            table,
            shift,
        } in &self.lookups
        {
            for block in 0..count {
                let bits = table[usize::from(blocks[block * self.block_bytes + byte])] << shift;
                merge(&mut words[block * self.block_words + word], bits);
            }
        }
    }

    /// With the blocks innermost, the rotation's constants stay in registers.
    fn rotate<const WORDS: usize>(
        &self,
        rotation: Rotation,
        count: usize,
        blocks: &[u8],
        words: &mut [Word],
    ) {
        let (mut start, mut word) = (rotation.start, rotation.word);
        for _ in 0..count {
            let (sources, _) = blocks[start..start + 8 * WORDS].as_chunks();
            for (target, source) in words[word..word + WORDS].iter_mut().zip(sources) {
                let rotated = u64::from_le_bytes(*source).rotate_left(rotation.distance);
                merge(target, rotated & rotation.mask);
            }
            start += self.block_bytes;
            word += self.block_words;
        }
    }
}

fn merge(word: &mut Word, bits: u64) {
    *word = (u64::from_le_bytes(*word) | bits).to_le_bytes();
}

fn tabulate(pattern: &Pattern) -> Arc<[u64; 256]> {
    Arc::new(std::array::from_fn(|byte| {
        let land = |&(stored, to): &(Stored, u32)| u64::from(stored.read(byte as u8)) << to;
        pattern.iter().map(land).sum()
    }))
}

/// The element at a [`Unpacker::position`], under whatever follows it in its word.
pub(super) fn bits_at(words: &[Word], position: usize) -> u32 {
    (u64::from_le_bytes(words[position / 64]) >> (position % 64)) as u32
}
