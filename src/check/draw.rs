//! Turns a list of numbers into a kernel and its operands. Smaller numbers give simpler ones, so
//! whatever can draw and shrink numbers can draw and shrink these.

use std::fmt;
use std::sync::Arc;

use super::Checker;
use crate::codegen::Candidate;
use crate::error::Result;
use crate::ir::{Binary, Scalar, Unary};
use crate::ops::product::{
    Epilogue, ExpertShape, Groups, MatrixShape, Pairing, Product, Reach, Router, RoutingInput,
};
use crate::spec::{Format, Kind, Lossy, Operation, Variant};

pub type ShapeChoices = [u16; 30];
pub type ValueChoices = [u16; 3];

/// What a draw leaves as it is.
#[derive(Clone)]
pub struct Subject {
    pub format: Arc<Format>,
    pub variant: Arc<Variant>,
    pub operation: Operation,
    pub size: Size,
}

/// What is as large as in real models. It is one thing at a time, so that a case stays quick.
#[derive(Clone, Debug)]
pub enum Size {
    Small,
    LongRows,
    ManyRows,
    ManyExperts,
    ManyTokens,
    /// Long rows and many of them, for a variant that takes nothing less.
    Large,
    Exactly(Box<Product>),
}

/// What a size draws from.
struct Ranges {
    tokens: &'static [usize],
    longest: usize,
    tallest: usize,
    experts: &'static [usize],
    used: &'static [usize],
    sms: &'static [usize],
}

impl Ranges {
    fn of(size: &Size, kind: Kind) -> Self {
        let (tokens, fewest, longest, tallest): (&[_], &[_], _, _) = match kind {
            Kind::Matvec => (&[1, 1, 1, 2, 5, 8, 11, 19], &[1, 1, 1, 2], 2400, 150),
            Kind::Gemm => (&[2, 5, 11, 19, 33, 40, 70, 135], &[2, 3], 1100, 280),
        };
        let least = Self {
            tokens: fewest,
            longest: 256,
            tallest: 40,
            experts: &[2, 9],
            used: &[1, 2],
            sms: &[3, 84, 132, 170],
        };
        match size {
            Size::Small | Size::Exactly(_) => Self {
                tokens,
                longest,
                tallest,
                experts: &[2, 9, 40, 257, 288],
                used: &[1, 2, 3, 8, 8],
                // Few, so that small matrices give a block several tiles.
                sms: &[1, 2, 3, 4, 5],
            },
            Size::LongRows => Self {
                longest: 32_768,
                ..least
            },
            Size::ManyRows => Self {
                tallest: 70_000,
                ..least
            },
            Size::ManyExperts => Self {
                tokens: &[11],
                experts: &[288, 512],
                used: &[8, 10],
                ..least
            },
            Size::ManyTokens => Self {
                tokens: &[64, 256, 300, 512],
                ..least
            },
            Size::Large => Self {
                longest: 8192,
                tallest: 8192,
                ..least
            },
        }
    }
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

/// An activation with or without limits, and then any of a gate, a vector and a residual.
fn epilogue(
    operation: Operation,
    has_one_output: bool,
    shared: bool,
    pick: &mut Picker,
) -> Epilogue {
    let [residual, gated, clamped, scaled] = [(); 4].map(|()| pick.flag());
    let has_up = matches!(operation, Operation::GateUp | Operation::MoeGateUp);
    let activation = |limit: f32| {
        let limited = |x: Scalar| x.binary(Binary::Min, Scalar::literal(limit));
        let up = limited(Scalar::Operand(1)).binary(Binary::Max, Scalar::literal(-limit));
        limited(Scalar::IDENTITY.unary(Unary::Silu)).binary(Binary::Multiply, up)
    };
    let limit = |limit| if clamped { limit } else { f32::INFINITY };
    let mut epilogue = Epilogue::of(if has_up {
        activation(limit(1.5))
    } else if clamped && !has_one_output {
        (Scalar::IDENTITY.binary(Binary::Max, Scalar::literal(0.0)))
            .binary(Binary::Multiply, Scalar::IDENTITY)
    } else {
        Scalar::IDENTITY
    });
    epilogue.shared = shared.then(|| {
        if has_up {
            activation(limit(0.5))
        } else {
            Scalar::literal(1.0)
        }
    });
    for (_, reach) in [
        (gated, Reach::Token),
        (scaled, Reach::Row),
        (residual, Reach::Element),
    ]
    .into_iter()
    .filter(|it| it.0 && has_one_output)
    {
        let operand = Scalar::Operand(1 + usize::from(has_up) + epilogue.operands.len());
        let result = epilogue.result.clone();
        match reach {
            Reach::Token if shared => epilogue.shared = Some(operand.unary(Unary::Sigmoid)),
            Reach::Token => {
                epilogue.result = operand
                    .unary(Unary::Sigmoid)
                    .binary(Binary::Multiply, result)
            }
            Reach::Row => epilogue.result = result.binary(Binary::Multiply, operand),
            Reach::Element => epilogue.result = operand.binary(Binary::Add, result),
        }
        epilogue.operands.push(reach);
    }
    epilogue
}

/// A ragged shape with any fusions. One time in three, a second matrix has another format. Every
/// pick is made whatever the others give, so that each choice keeps its meaning.
fn product(
    subject: &Subject,
    ranges: &Ranges,
    others: &[Arc<Format>],
    pick: &mut Picker,
) -> Product {
    let (operation, format) = (subject.operation, &subject.format);
    let lossy = subject.variant.input.lossy();
    let m = pick.one_of(ranges.tokens);
    let k = 1 + pick.below(ranges.longest);
    let rows = [ranges.tallest, 40, 40].map(|most| 1 + pick.below(most));
    // Real sizes are round, and a variant may require that.
    let k = k.next_multiple_of(pick.one_of(&[32, 32, 32, 32, 32, 32, 256, 1024]));
    let unit = pick.one_of(&[1, 1, 1, 1, 1, 1, 1, 128]);
    let rows = rows.map(|n| n.next_multiple_of(unit));
    let parts = 1 + pick.below(3);
    let (is_mixed, other) = (
        pick.below(3) == 2 && lossy != Some(Lossy::Fp4),
        pick.one_of(others),
    );
    let is_mixed = is_mixed && other.rotation == format.rotation;
    let biases = [(); 3].map(|()| pick.below(3) == 2);
    let count = pick.one_of(ranges.experts);
    let (sigmoid, biased) = (pick.flag(), pick.flag());
    let router = Router {
        sigmoid,
        biased,
        groups: (biased && count.is_multiple_of(8)).then_some(Groups { count: 8, used: 3 }),
        normalised: !pick.flag(),
        settled: !pick.flag(),
    };
    let routing = pick.one_of(&[RoutingInput::Given, RoutingInput::Logits(router)]);
    let shared = pick.flag()
        && routing != RoutingInput::Given
        && matches!(operation, Operation::MoeGateUp | Operation::MoeDown);
    let experts = ExpertShape {
        count,
        used: pick.one_of(ranges.used).min(count),
        routing,
    };
    let norm = pick.flag();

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
        bias: !shared && biases[index],
    };
    let matrices: Vec<_> = rows.into_iter().enumerate().map(matrix).collect();
    let mut k = k;
    while matrices.iter().any(|it| it.format.row_bytes(k).is_none()) {
        k += 32;
    }
    let product = Product {
        experts: operation.has_experts().then_some(experts),
        norm: norm && operation != Operation::MoeDown,
        epilogue: epilogue(operation, has_one_output, shared, pick),
        ..Product::bare(operation, m, k, matrices)
    };
    // Half of a gemm's products are of a prompt, and one of a pair if they can be.
    let prefill = pick.flag();
    let of_a_prompt = [Pairing::HandsOn, Pairing::TakesOver].map(|pairing| Product {
        prefill,
        pairing: Some(pairing),
        ..product.clone()
    });
    let suits = |it: &Product| {
        it.pairing.is_some_and(|side| it.can_take_part(side)) && it.admits(&subject.variant)
    };
    if prefill
        && product
            .matrices
            .iter()
            .all(|it| it.format.row_bytes(1) == Some(4))
    {
        let precise = Product {
            prefill,
            precise: true,
            ..product.clone()
        };
        if precise.admits(&subject.variant) && !subject.variant.is_wgsl() {
            return precise;
        }
    }
    (of_a_prompt.into_iter().find(suits)).unwrap_or_else(|| product.rounded(lossy))
}

impl Checker<'_> {
    /// A product, and a configuration for it if the variant can run it.
    pub fn draw(
        &self,
        subject: &Subject,
        choices: &ShapeChoices,
    ) -> Result<(Product, Option<Candidate>)> {
        let pick = &mut Picker(choices.iter());
        let (product, sms) = match &subject.size {
            Size::Exactly(product) => (
                product.clone().rounded(subject.variant.input.lossy()),
                self.generator.arch().typical_sms,
            ),
            size => {
                let ranges = Ranges::of(size, subject.variant.kind);
                let product = product(subject, &ranges, self.specs.formats(), pick);
                (product, pick.one_of(ranges.sms))
            }
        };
        let variants = std::slice::from_ref(&subject.variant);
        let (candidates, _) = product.fitting(self.generator, variants, sms)?;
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
    /// Peaks would hide a fault in a few of a long row's values.
    pub fn without_peaks([tokens, _, seed]: ValueChoices) -> ValueChoices {
        [tokens, 0, seed]
    }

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
