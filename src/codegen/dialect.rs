//! What differs between CUDA and WGSL outside their templates.

use crate::ir::{Binary, Scalar, Unary};
use crate::spec::Arch;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Dialect {
    Cuda,
    Wgsl,
}

impl Dialect {
    /// The most threads that every WebGPU adapter allows in a block.
    pub const PORTABLE_THREADS: usize = 256;

    pub fn of(arch: &Arch) -> Self {
        if arch.is_wgsl() {
            Self::Wgsl
        } else {
            Self::Cuda
        }
    }

    /// The file of a kernel's template, within the dialect's folder.
    pub fn template(self, stem: &str) -> String {
        match self {
            Self::Cuda => format!("{stem}.cu.tera"),
            Self::Wgsl => format!("{stem}.wgsl.tera"),
        }
    }

    /// The first of two for CUDA, and the second for WGSL.
    pub fn pick<T>(self, cuda: T, wgsl: T) -> T {
        match self {
            Self::Cuda => cuda,
            Self::Wgsl => wgsl,
        }
    }

    /// Whether prompts are problems of their own, whose kernels all sum in one order. In WGSL they are
    /// decode's problems with more tokens.
    pub fn has_prefill(self) -> bool {
        self == Self::Cuda
    }

    /// Reads an element of an array that the kernel before may have written.
    pub fn load(self, array: &str, index: &str) -> String {
        match self {
            Self::Cuda => format!("load_fresh({array} + {index})"),
            Self::Wgsl => format!("load_{array}({index})"),
        }
    }

    pub fn literal(self, value: f32) -> String {
        format!("{value:?}f")
    }

    /// The expression as source. It may call `sigmoid` and the [`Helpers`] of the
    /// dialect's `scalar` template. A product that is added is one `fma`, so the rounding is kgen's
    /// choice and not the compiler's.
    pub fn print(self, expression: &Scalar, operand: &dyn Fn(usize) -> String) -> String {
        expression.print(&|part| {
            let call = |name: &str, arguments: &[&Scalar]| {
                let arguments = Vec::from_iter(arguments.iter().map(|it| self.print(it, operand)));
                Some(format!("{name}({})", arguments.join(", ")))
            };
            match part {
                Scalar::Operand(index) => Some(operand(*index)),
                Scalar::Literal(value) if value.get() < 0.0 => {
                    Some(format!("({})", self.literal(value.get())))
                }
                Scalar::Literal(value) => Some(self.literal(value.get())),
                Scalar::Unary(Unary::Abs, x) => call(self.pick("fabsf", "abs"), &[x]),
                Scalar::Unary(Unary::Sqrt, x) => call(self.pick("sqrtf", "sqrt"), &[x]),
                Scalar::Unary(Unary::Exp, x) => call(self.pick("fast_exp", "exp"), &[x]),
                Scalar::Unary(Unary::Log, x) => call(self.pick("logf", "log"), &[x]),
                Scalar::Unary(Unary::Erf, x) => call(self.pick("erff", "erf"), &[x]),
                Scalar::Unary(Unary::Floor, x) => call(self.pick("floorf", "floor"), &[x]),
                Scalar::Binary(Binary::Min, a, b) => call("smaller", &[a, b]),
                Scalar::Binary(Binary::Max, a, b) => call("larger", &[a, b]),
                Scalar::Binary(Binary::Add, a, b) => match (&**a, &**b) {
                    (c, Scalar::Binary(Binary::Multiply, x, y))
                    | (Scalar::Binary(Binary::Multiply, x, y), c) => {
                        call(self.pick("fmaf", "fma"), &[x, y, c])
                    }
                    _ => None,
                },
                Scalar::Unary(..) | Scalar::Binary(..) => None,
            }
        })
    }
}

/// The helpers of the `scalar` templates that some expressions call, so that a kernel holds no others.
#[derive(serde::Serialize)]
pub struct Helpers {
    silu: bool,
    erf: bool,
    smaller: bool,
    larger: bool,
}

impl Helpers {
    pub fn of<'a>(expressions: impl IntoIterator<Item = &'a Scalar>) -> Self {
        let parts = Vec::from_iter(expressions.into_iter().flat_map(Scalar::parts));
        let has = |test: fn(&&Scalar) -> bool| parts.iter().any(test);
        Self {
            silu: has(|it| matches!(it, Scalar::Unary(Unary::Silu, _))),
            erf: has(|it| matches!(it, Scalar::Unary(Unary::Erf, _))),
            smaller: has(|it| matches!(it, Scalar::Binary(Binary::Min, ..))),
            larger: has(|it| matches!(it, Scalar::Binary(Binary::Max, ..))),
        }
    }
}
