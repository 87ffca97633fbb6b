//! The kernels that belong to no operation: repacking weights, plain reading, and making
//! values ready to be polled.

use std::slice;
use std::sync::Arc;

use serde_json::{Value, json};
use tera::Context;

use super::decoder::{hex, packed_of, table_lines};
use super::layout::{GROUP_VALUES, Layout, Move, STEP_VALUES, TILE_ROWS};
use super::term::element;
use super::{Dialect, Generator, Head, Source, Type, context_of};
use crate::error::Result;
use crate::spec::{Code, FieldKind, Format};

/// What one block of [`Generator::read`] covers.
pub const READ_BLOCK_BYTES: usize = 64 << 10;

/// Every byte of a value that may be polled, until it is written.
pub const UNWRITTEN: u8 = 0xFF;

/// The threads in which [`Generator::repack`] does one matrix.
pub fn repack_threads(n: usize, k: usize) -> usize {
    n.next_multiple_of(TILE_ROWS) * k.next_multiple_of(STEP_VALUES) / GROUP_VALUES
}

impl Generator {
    /// File blocks to the device's layout, a thread for each group.
    pub fn repack(&self, format: &Arc<Format>) -> Result<Source> {
        let layout = Layout::new(format);
        let (moves, moves_per_word) = moves(format, &layout);
        let (mut context, _) = self.decoders(slice::from_ref(format))?;
        context.extend(context_of(&json!({
            "unit_groups": layout.groups_per_block,
            "unit_bytes": format.row_bytes(layout.groups_per_block * GROUP_VALUES),
            "planes": layout.planes(),
            "moves_per_word": moves_per_word,
            "moves": table_lines(&moves),
            "adjustments": adjustments(format, &layout),
            "expansion": expansion(format, &layout),
            "flips": layout.flips(format),
            "ue4m3_places": ue4m3_places(format, &layout),
        }))?);
        let signature = (self.signature().read("blocks", Type::new("u8", "u32")))
            .write("tiles", Type::new("u8", "u32"))
            .integer("matrices", Type::cuda("i64"))
            .integer("n", Type::SIGNED)
            .integer("k", Type::SIGNED);
        let name = format!("repack_{}", format.name.to_lowercase());
        let mut head = Head::new(name, self.dialect().pick(256, 64), signature);
        head.table = self.dialect().pick(Vec::new(), moves);
        self.kernel("repack", head, context)
    }

    /// Fills `values` with [`UNWRITTEN`], a thread for each 16 bytes. `None` where kernels never overlap.
    pub fn unwrite(&self) -> Result<Option<Source>> {
        let render = || {
            let signature = self.signature().write("values", Type::cuda("uint4"));
            let head = Head::new("unwrite", 1024, signature.integer("vectors", Type::SIGNED));
            self.kernel("unwrite", head, Context::new())
        };
        self.arch().has("dependent_launch").then(render).transpose()
    }

    pub fn read(&self) -> Result<Source> {
        let threads = self.dialect().pick(512, Dialect::PORTABLE_THREADS);
        let signature = (self
            .signature()
            .read("memory", Type::new("uint4", "vec4<u32>")))
        .write("out", Type::new("u32", "vec4<u32>"));
        let mut context = Context::new();
        context.insert("ahead", &(READ_BLOCK_BYTES / 16 / threads));
        self.kernel(
            "read",
            Head::new("read_memory", threads, signature),
            context,
        )
    }
}

/// The moves that put each word of each group together, and how many each word has.
fn moves(format: &Format, layout: &Layout) -> (Vec<u32>, usize) {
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
    (words.concat(), moves_per_word)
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

/// For an expanded grid: its rows, with each code as the nibble that stands for it, and a group's `j`th index.
fn expansion(format: &Format, layout: &Layout) -> Option<Value> {
    let (Code::Grid { field, points, .. }, true) = (&format.code, format.is_expanded) else {
        return None;
    };
    let nibbles = |row: &[i8; 4]| u32::from_le_bytes(row.map(|it| (it + 15) as u8 / 2));
    let rows = Vec::from_iter(points.as_chunks().0.iter().map(nibbles));
    let index = element(format, packed_of(layout, *field), "j");
    Some(json!({ "rows": table_lines(&rows), "index": index }))
}

/// The first bit of each unsigned E4M3 in a group.
fn ue4m3_places(format: &Format, layout: &Layout) -> Vec<usize> {
    let packed = layout.packed.iter();
    let packed = packed.filter(|it| format.fields[it.field].kind == FieldKind::Ue4m3);
    let places = packed.flat_map(|it| (0..it.count).map(|element| it.at + element * it.stride));
    places.collect()
}
