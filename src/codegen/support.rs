//! The small kernels that have no variants: repacking, embedding, sampling and plain reading.

use std::slice;
use std::sync::Arc;

use tera::Context;

use super::decoder::{Decoders, hex, table_lines};
use super::layout::{GROUP_VALUES, Layout, Move, STEP_VALUES, TILE_ROWS};
use super::{Generator, Head, Source, context_of};
use crate::error::Result;
use crate::spec::{FieldKind, Format};

const READ_THREADS: usize = 512;
const READ_AHEAD: usize = 8;

/// What one block of [`Generator::read`] covers.
pub const READ_BLOCK_BYTES: usize = READ_THREADS * READ_AHEAD * 16;

/// The threads in which [`Generator::repack`] does one matrix.
pub fn repack_threads(n: usize, k: usize) -> usize {
    n.next_multiple_of(TILE_ROWS) * k.next_multiple_of(STEP_VALUES) / GROUP_VALUES
}

const SAMPLE_THREADS: usize = 512;
const SAMPLE_AHEAD: usize = 4;
pub const MOST_SAMPLE_BLOCKS: usize = 128;
pub const SAMPLE_PHASES: u64 = 6;

/// `sizeof(Progress)`: the sampler's scratch memory for a row.
pub const SAMPLE_ROW_BYTES: usize = 8 * 2048 + 8 * MOST_SAMPLE_BLOCKS + 24;

pub fn sample_blocks(vocabulary: usize) -> usize {
    vocabulary
        .div_ceil(SAMPLE_THREADS * SAMPLE_AHEAD)
        .min(MOST_SAMPLE_BLOCKS)
}

impl Generator {
    /// File blocks to the device's layout, a thread for each group.
    pub fn repack(&self, format: &Arc<Format>) -> Result<Source> {
        if self.is_wgsl() {
            return self.wgsl_repack(format);
        }
        let layout = Layout::new(format);
        let mut context = repack_context(format, &layout);
        context.extend(context_of(&Decoders::new(slice::from_ref(format)))?);
        context.insert("adjustments", &adjustments(format, &layout));
        self.kernel("repack.cu.tera", head_for("repack", format, 256), context)
    }

    /// A thread for each group of each token's row.
    pub fn embed(&self, format: &Arc<Format>) -> Result<Source> {
        if self.is_wgsl() {
            return self.wgsl_embed(format);
        }
        let context = context_of(&Decoders::new(slice::from_ref(format)))?;
        self.kernel("embed.cu.tera", head_for("embed", format, 64), context)
    }

    /// [`sample_blocks`] for each row of logits, launched once for each of [`SAMPLE_PHASES`].
    pub fn sample(&self) -> Result<Source> {
        if self.is_wgsl() {
            return self.wgsl_sample();
        }
        let head = Head {
            name: "sample".into(),
            threads: SAMPLE_THREADS,
            shared_bytes: 17 << 10,
        };
        let mut context = Context::new();
        context.insert("ahead", &SAMPLE_AHEAD);
        context.insert("most_blocks", &MOST_SAMPLE_BLOCKS);
        context.insert("progress_bytes", &SAMPLE_ROW_BYTES);
        self.kernel("sample.cu.tera", head, context)
    }

    pub fn read(&self) -> Result<Source> {
        if self.is_wgsl() {
            return self.wgsl_read();
        }
        let head = Head {
            name: "read_memory".into(),
            threads: READ_THREADS,
            shared_bytes: 0,
        };
        let mut context = Context::new();
        context.insert("ahead", &READ_AHEAD);
        self.kernel("read.cu.tera", head, context)
    }
}

/// The moves that put each group together.
pub fn repack_context(format: &Format, layout: &Layout) -> Context {
    let mut words = vec![Vec::new(); layout.groups_per_block * layout.words()];
    for group in 0..layout.groups_per_block {
        for step in layout.moves(format, group) {
            words[group * layout.words() + step.to / 32].push(encode(step));
        }
    }
    let moves_per_word = words.iter().map(Vec::len).max().unwrap_or(1);
    for word in &mut words {
        word.resize(moves_per_word, 0);
    }
    let unit_values = layout.groups_per_block * GROUP_VALUES;
    let mut context = Context::new();
    context.insert("unit_groups", &layout.groups_per_block);
    context.insert("unit_bytes", &format.row_bytes(unit_values));
    context.insert("planes", &layout.planes());
    context.insert("moves_per_word", &moves_per_word);
    context.insert("moves", &table_lines(&words.concat()));
    context
}

fn head_for(job: &str, format: &Format, threads: usize) -> Head {
    Head {
        name: format!("{job}_{}", format.name.to_lowercase()),
        threads,
        shared_bytes: 0,
    }
}

/// A move as `repack.cu.tera` reads it.
fn encode(step: Move) -> u32 {
    let digit = step.digit.map_or(0, |digit| digit as usize + 1);
    (step.byte << 16 | digit << 12 | step.width << 8 | step.shift << 5 | (step.to % 32)) as u32
}

/// Statements that change a gathered group `g` into what is cheapest to decode, keeping its values.
fn adjustments(format: &Format, layout: &Layout) -> Vec<String> {
    let flips = layout.flips(format).into_iter();
    let flips = flips.map(|(word, mask)| format!("g.w[{word}] ^= {}", hex(mask)));
    let tidy = |at| format!("clear_bits(g, {at}, bits<8>(g, {at}) == 0x7F ? 0xFF : 0x80)");
    let tidied = ue4m3_places(format, layout).into_iter().map(tidy);
    flips.chain(tidied).collect()
}

/// The first bit of each unsigned E4M3 in a group.
pub fn ue4m3_places(format: &Format, layout: &Layout) -> Vec<usize> {
    let packed = layout.packed.iter();
    let packed = packed.filter(|it| format.fields[it.field].kind == FieldKind::Ue4m3);
    let places = packed.flat_map(|it| (0..it.count).map(|element| it.at + element * it.stride));
    places.collect()
}
