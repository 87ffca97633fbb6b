//! What follows from a product and a candidate: which passes there are, and the memory that they share.

use serde::Serialize;

use crate::codegen::{Candidate, Extent, STEP_VALUES};
use crate::ops::product::context::variant_of;
use crate::ops::product::{Pairing, Product};
use crate::spec::{Input, Operation};

/// Beyond so many tokens, results are worth a detour through shared memory to be written as vectors.
const MANY_TOKENS: usize = 64;

/// All its templates see the fields by these names.
#[derive(Serialize)]
pub struct Plan {
    #[serde(skip)]
    input: Input,
    factors: usize,
    int8: bool,
    fp8: bool,
    fp4: bool,
    /// Of a twin.
    pub strands: Option<usize>,
    /// The scales of a twin's steps follow the image, and are not part of its octets.
    scales_apart: bool,
    pub persistent: bool,
    /// Tasks that a persistent block knows at a time.
    plans: usize,
    /// The image has a column for each token, from which blocks gather their experts'.
    gathers: bool,
    pub vectors: bool,
    /// Neighbouring warps take a tile of gate and the same tile of up.
    pub parted: bool,
    pub hands_on: bool,
    pub takes_over: bool,
    /// The product before may have sorted its tokens.
    pub may_find_sorted: bool,
    /// Of the image between a pair of products, or else 0.
    handed_length: usize,
    handed_steps: usize,
    /// A last pass adds up several sums for each output.
    pub finishes: bool,
    sums_per_entry: usize,
    prefill: bool,
    /// Each step takes three products, which together keep the precision of `f32`.
    splits: bool,
}

impl Plan {
    pub fn new(product: &Product, candidate: &Candidate) -> Self {
        let variant = variant_of(candidate);
        let strands = (variant.twin_of.as_ref()).map(|_| candidate.value("strands"));
        let slices = candidate.value("slices");
        let is_wide = product.m > MANY_TOKENS && strands.is_none() && slices == 1;
        let plain = Self::plain(product, variant.input, slices);
        Self {
            strands,
            scales_apart: strands.is_some()
                && variant.input == Input::F16
                && variant.features.iter().any(|it| it == "wgmma"),
            parted: product.factors() == 2
                && candidate.value("threads") == 4 * candidate.value("rows"),
            may_find_sorted: strands.is_some() && product.operation == Operation::MoeDown,
            persistent: variant.persistent,
            gathers: variant.persistent && product.slots() > 1,
            vectors: plain.hands_on || variant.persistent || is_wide,
            ..plain
        }
    }

    fn plain(product: &Product, input: Input, slices: usize) -> Self {
        let finishes = slices > 1 || product.operation == Operation::MoeDown;
        let handed_length = product.pairing.map_or(0, |it| match it {
            Pairing::HandsOn => product.matrices[0].n,
            Pairing::TakesOver => product.k,
        });
        let rows = product.factors() * product.outputs().iter().sum::<usize>();
        Self {
            input,
            factors: product.factors(),
            int8: input == Input::Int8,
            fp8: input == Input::Fp8,
            fp4: input == Input::Fp4,
            strands: None,
            scales_apart: false,
            persistent: false,
            // The copies for short tasks run more than one task ahead.
            plans: if product.steps() <= 8 { 3 } else { 2 },
            gathers: false,
            vectors: false,
            parted: false,
            may_find_sorted: false,
            hands_on: product.pairing == Some(Pairing::HandsOn),
            takes_over: product.pairing == Some(Pairing::TakesOver),
            handed_length,
            handed_steps: handed_length.div_ceil(STEP_VALUES),
            finishes,
            sums_per_entry: usize::from(finishes) * slices * rows,
            prefill: product.prefill,
            splits: product.splits(),
        }
    }

    /// Whether each step of a column has scales of its own.
    pub fn scales_steps(&self) -> bool {
        self.strands.is_some() || self.int8
    }

    /// `sizeof(Shared)` of the main pass, which its template asserts.
    pub fn shared_bytes(&self, candidate: &Candidate, grid_words: usize) -> usize {
        let [threads, rows, columns, core_bytes] =
            ["threads", "rows", "columns", "core_bytes"].map(|name| candidate.value(name));
        let staging = match (self.hands_on, self.vectors) {
            (true, _) => threads / 128 * 4 * 2 * 16 * (64 + 4),
            (_, true) => 4 * 8 * (rows + threads / 8),
            _ => usize::from(self.parted) * threads * columns,
        };
        let own = match self.persistent {
            true => {
                let plan = 32 + columns * (8 + 4 * usize::from(self.gathers)) + 3 * 8;
                let slots = rows * self.factors / 16 * candidate.value("slot_bytes");
                let stage = columns / 8 * self.octet_bytes() + slots + 2 * 8;
                candidate.value("stages") * stage + staging + self.plans * plan
            }
            false => core_bytes.max(staging) + 8 * columns,
        };
        (own + 4 * grid_words).next_multiple_of(16)
    }

    /// `sizeof(Octet)`, with its scales.
    fn octet_bytes(&self) -> usize {
        match self.input {
            Input::Fp4 => 576,
            Input::Fp8 => 1024,
            Input::Int8 => 1536,
            Input::F16 => 2048 + 32 * usize::from(self.strands.is_some()),
        }
    }

    /// What `Scratch` takes.
    pub fn scratch(&self, product: &Product) -> Extent {
        /// Each of its parts starts a line of the cache.
        const PADDING: usize = 12 * 128;
        let own_steps =
            usize::from(!self.takes_over) * if self.splits { 3 } else { 1 } * product.steps();
        let sorting = product.experts.map_or(0, |_| 16 + 3 * 32);
        let per_octet = (own_steps + self.handed_steps) * self.octet_bytes()
            + 64 * (1 + self.handed_steps)
            + sorting
            + 32 * self.sums_per_entry;
        Extent {
            base: PADDING + 4 * product.pool(),
            ..by_entries(product, per_octet, 8)
        }
    }
}

/// So much for each `chunk` of entries. Each expert may leave its last chunk partly filled.
pub fn by_entries(product: &Product, per_chunk: usize, chunk: usize) -> Extent {
    Extent {
        entries: product.used(),
        spare: product.experts.map_or(0, |_| product.pool()),
        ..Extent::chunked(per_chunk, chunk)
    }
}

/// The most scratch memory that any candidate for a prefill `product` takes.
pub fn prefill_scratch(product: &Product) -> Extent {
    Plan::plain(product, Input::F16, 1).scratch(product)
}
