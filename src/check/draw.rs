//! Turns a list of numbers into a kernel and its operands. Smaller numbers give simpler ones, so
//! whatever can draw and shrink numbers can draw and shrink these.

use std::fmt;
use std::sync::Arc;

use super::Checker;
use crate::codegen::{Candidate, ExpertShape, MatrixShape, Product, Router, RoutingInput};
use crate::error::Result;
use crate::spec::{Format, Input, Kind, Operation, Variant};

pub type ShapeChoices = [u16; 24];
pub type ValueChoices = [u16; 3];

/// What a draw leaves as it is.
#[derive(Clone)]
pub struct Subject {
    pub format: Arc<Format>,
    pub variant: Arc<Variant>,
    pub operation: Operation,
}

struct Picker<'a>(std::slice::Iter<'a, u16>);

impl Picker<'_> {
    fn below(&mut self, end: usize) -> usize {
        let choice = self.0.next().expect("there are more choices than picks");
        (usize::from(*choice) * end) >> u16::BITS
    }

    fn one_of<T: Clone>(&mut self, options: &[T]) -> T {
        options[self.below(options.len())].clone()
    }

    fn flag(&mut self) -> bool {
        self.below(2) == 1
    }
}

/// A ragged shape with any fusions. One time in three, a second matrix has another format. Every
/// pick is made whatever the others give, so that each choice keeps its meaning.
fn product(subject: &Subject, others: &[Arc<Format>], pick: &mut Picker) -> Product {
    let (operation, format) = (subject.operation, &subject.format);
    let fp4 = subject.variant.input == Input::Fp4;
    let (widths, longest, tallest) = match subject.variant.kind {
        Kind::Matvec => ([1, 1, 1, 2, 5, 8, 11, 19], 2400, 150),
        Kind::Gemm => ([2, 5, 11, 19, 33, 40, 70, 135], 1100, 280),
    };
    let m = pick.one_of(&widths);
    let k = 1 + pick.below(longest);
    let rows = [tallest, 40, 40].map(|most| 1 + pick.below(most));
    let parts = 1 + pick.below(3);
    let (is_mixed, other) = (pick.below(3) == 2 && !fp4, pick.one_of(others));
    let biases = [(); 3].map(|()| pick.below(3) == 2);
    let count = pick.one_of(&[2, 9, 40, 257, 288]);
    let router = Router {
        sigmoid: pick.flag(),
        biased: pick.flag(),
        normalised: !pick.flag(),
    };
    let routing = pick.one_of(&[RoutingInput::Given, RoutingInput::Logits(router)]);
    let shared = pick.flag() && routing != RoutingInput::Given && operation != Operation::MoeMatmul;
    let experts = ExpertShape {
        count,
        used: pick.one_of(&[1, 2, 3, 8, 8]).min(count),
        routing,
        shared,
    };
    let [norm, residual, gated, clamped] = [(); 4].map(|()| pick.flag());

    let (rows, has_one_output) = match operation {
        Operation::Matmul => (rows[..parts].to_vec(), parts == 1),
        Operation::GateUp => (vec![rows[0]; 2], true),
        Operation::MoeGateUp => (vec![rows[0]; 2 << u8::from(shared)], false),
        Operation::MoeDown => (vec![rows[0]; 1 << u8::from(shared)], true),
        Operation::MoeMatmul => (vec![rows[0]], false),
    };
    let matrix = |(index, n): (usize, usize)| MatrixShape {
        format: Arc::clone(if is_mixed && index % 2 == 1 {
            &other
        } else {
            format
        }),
        n,
        bias: !operation.has_experts() && biases[index],
    };
    let matrices: Vec<_> = rows.into_iter().enumerate().map(matrix).collect();
    let mut k = k.next_multiple_of(32);
    while matrices.iter().any(|it| it.format.row_bytes(k).is_none()) {
        k += 32;
    }
    let product = Product {
        operation,
        m,
        k,
        matrices,
        experts: operation.has_experts().then_some(experts),
        norm: norm && operation != Operation::MoeDown,
        residual: residual && has_one_output,
        gated: gated && residual && has_one_output,
        clamped: clamped && matches!(operation, Operation::GateUp | Operation::MoeGateUp),
        quantized: false,
        prefill: false,
        fp4: false,
    };
    product.in_fp4().filter(|_| fp4).unwrap_or(product)
}

impl Checker<'_> {
    /// A product, and a configuration for it if the variant can run it.
    pub fn draw(
        &self,
        subject: &Subject,
        choices: &ShapeChoices,
    ) -> Result<(Product, Option<Candidate>)> {
        let pick = &mut Picker(choices.iter());
        let product = product(subject, self.specs.formats(), pick);
        // Few multiprocessors, so that small matrices give a block several tiles.
        let sms = 1 + pick.below(5);
        let variants = std::slice::from_ref(&subject.variant);
        let (candidates, _) = self.generator.fitting(&product, variants, sms)?;
        let candidate = (!candidates.is_empty()).then(|| pick.one_of(&candidates));
        Ok((product, candidate))
    }
}

/// What one call of a kernel is given.
#[derive(Clone, Copy, Debug)]
pub struct Values {
    pub tokens: usize,
    /// The size of the largest activations.
    pub peak: f32,
    pub seed: u64,
}

impl Values {
    pub fn draw(product: &Product, choices: &ValueChoices) -> Self {
        let mut pick = Picker(choices.iter());
        Self {
            tokens: 1 + pick.below(2 * product.m - 1),
            // Beyond what an f16 sum, and an f16 value, can hold.
            peak: pick.one_of(&[1.0, 3000.0, 1e7]),
            seed: pick.below(1 << u16::BITS) as u64,
        }
    }
}

impl fmt::Display for Values {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let Self { tokens, peak, seed } = self;
        write!(formatter, "tokens={tokens} peak={peak} seed={seed}")
    }
}
