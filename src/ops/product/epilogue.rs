//! What a product does with its finished sums.

use serde::Serialize;
use serde_json::{Value, json};

use crate::codegen::{Dialect, Helpers};
use crate::ir::{Binary, Scalar};
use crate::spec::Operation;

/// Its expressions number the sums first, after their scales and biases: gate and up, or else one.
/// The `operands` follow.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Epilogue {
    pub result: Scalar,
    /// Only a product with one output row for each token has any.
    pub operands: Vec<Reach>,
    /// With a shared expert: its own `result` for gate and up, or for the down projection its
    /// routing weight, from operands that have one number for each token.
    pub shared: Option<Scalar>,
}

/// What an operand has one number for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Reach {
    /// Each of the output's, as a residual does.
    Element,
    /// Each token, as a gate does.
    Token,
    /// Each row of the weights. It is a constant.
    Row,
}

impl Epilogue {
    pub const NONE: Self = Self::of(Scalar::IDENTITY);

    pub const fn of(result: Scalar) -> Self {
        Self {
            result,
            operands: Vec::new(),
            shared: None,
        }
    }

    /// What the library and shape sets mean by `operation`.
    pub fn bare(operation: Operation) -> Self {
        match operation {
            Operation::GateUp | Operation::MoeGateUp => Self::of(Scalar::swiglu()),
            Operation::Matmul | Operation::MoeDown | Operation::MoeMatmul => Self::NONE,
        }
    }

    /// The argument that holds an operand.
    pub fn name(index: usize) -> String {
        format!("operand{index}")
    }

    fn expressions(&self) -> impl Iterator<Item = &Scalar> {
        [&self.result].into_iter().chain(&self.shared)
    }

    /// The words for it in a product's name. They say what bears on the choice of a kernel, and not
    /// which function it is.
    pub(super) fn words(&self) -> [(&'static str, bool); 3] {
        let is_limit = |it: &Scalar| matches!(it, Scalar::Binary(Binary::Min | Binary::Max, ..));
        [
            ("residual", self.operands.contains(&Reach::Element)),
            ("gated", self.operands.contains(&Reach::Token)),
            (
                "clamped",
                self.expressions().flat_map(Scalar::parts).any(is_limit),
            ),
        ]
    }

    pub(super) fn describe(&self) -> String {
        Vec::from_iter(self.expressions().map(Scalar::to_string)).join("; ")
    }

    /// A kernel's name for the expressions' operand of this index.
    fn local(index: usize, sums: usize) -> String {
        match index.checked_sub(sums) {
            None => format!("sum{index}"),
            Some(index) => format!("x{index}"),
        }
    }

    /// Those that `result` reads, as templates see them.
    pub(super) fn operands_read(&self, sums: usize) -> Vec<Value> {
        let read = Vec::from_iter(self.result.operands());
        let describe = |(index, reach)| {
            let name = Self::local(sums + index, sums);
            json!({ "array": Self::name(index), "name": name, "reach": reach })
        };
        let operands = self.operands.iter().enumerate();
        (operands.filter(|(index, _)| read.contains(&(sums + index))))
            .map(describe)
            .collect()
    }

    /// What templates see as `epilogue`, for a product with that many `sums`.
    pub(super) fn context(&self, dialect: Dialect, sums: usize) -> Value {
        let name = |index| Self::local(index, sums);
        let of_token = |index: usize| dialect.load(&Self::name(index - sums), "token");
        let shared = self.shared.as_ref();
        json!({
            "is_identity": sums == 1 && self.result == Scalar::IDENTITY,
            "result": dialect.print(&self.result, &name),
            "operands": self.operands_read(sums),
            "shared_result": shared.filter(|it| sums == 2 && **it != self.result).map(|it| dialect.print(it, &name)),
            "shared_weight": shared.filter(|_| sums == 1).map(|it| dialect.print(it, &of_token)),
        })
    }

    pub(super) fn helpers(&self) -> Helpers {
        Helpers::of(self.expressions())
    }
}
