//! The flags that name bare operations: a shape set, or one format and shape.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use clap::Args;

use super::Session;
use super::numbers::positive;
use crate::error::{Error, Result};
use crate::ops::product::{Product, note_lossy};
use crate::report::Report;
use crate::spec::{
    Format, LONGEST_ROW, Lossy, MOST_ROWS, MOST_TOKENS, Operation, ShapeCase, Specs,
};
use crate::tune::erased;

/// An expert operation named on the command line has this many experts, and uses this many.
const EXPERTS: (usize, usize) = (256, 8);

#[derive(Clone, Copy)]
pub struct Shape {
    m: usize,
    n: usize,
    k: usize,
}

impl FromStr for Shape {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let sizes: Result<Vec<usize>, _> =
            text.split(',').map(|size| positive(size.trim())).collect();
        match sizes.as_deref() {
            Ok(&[m, n, k]) if m <= MOST_TOKENS && n <= MOST_ROWS && k <= LONGEST_ROW => {
                Ok(Self { m, n, k })
            }
            Ok([_, _, _]) => Err(format!(
                "M, N and K may be at most {MOST_TOKENS}, {MOST_ROWS} and {LONGEST_ROW}"
            )),
            _ => Err("expected three positive numbers M,N,K, such as 1,4096,4096".into()),
        }
    }
}

impl fmt::Display for Shape {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{},{},{}", self.m, self.n, self.k)
    }
}

#[derive(Args)]
pub struct ActivationArgs {
    /// With fp8, quantized weights and their activations are rounded to it. With fp4, NVFP4 weights meet
    /// 4-bit activations on sm_120a. Both cost accuracy
    #[arg(long, value_parser = ["int8", "fp8", "fp4"], default_value = "int8")]
    activations: String,
}

impl ActivationArgs {
    pub fn lossy(&self) -> Option<Lossy> {
        ([Lossy::Fp8, Lossy::Fp4].into_iter()).find(|it| it.name() == self.activations)
    }

    pub fn round(&self, products: Vec<Product>, report: &dyn Report) -> Vec<Product> {
        let products = Vec::from_iter(products.into_iter().map(|it| it.rounded(self.lossy())));
        note_lossy(&erased(&products), self.lossy(), report);
        products
    }
}

#[derive(Args, Clone)]
#[command(next_help_heading = "Shapes")]
pub struct ShapeArgs {
    /// A named set of shapes: 35b, step37, targets, or one from --specs
    #[arg(long, value_name = "SET", conflicts_with_all = ["format", "shape", "op"])]
    pub shapes: Option<String>,
    /// The weights' format, or `all`
    #[arg(long, value_name = "F")]
    pub format: Option<String>,
    /// Tokens, output rows and row length
    #[arg(long, value_name = "M,N,K")]
    pub shape: Option<Shape>,
    /// The operation of --shape: matmul, gate_up, moe_gate_up, moe_down or moe_matmul [default: matmul]
    #[arg(long, value_name = "OP")]
    pub op: Option<Operation>,
}

impl ShapeArgs {
    pub fn given(&self) -> bool {
        self.shapes.is_some() || self.shape.is_some() || self.format.is_some() || self.op.is_some()
    }

    /// The set's products, or the one shape in each of `formats`. With none, that is in all that fit it.
    pub fn products_in(
        &self,
        session: &Session,
        formats: &[Arc<Format>],
        op: Option<Operation>,
    ) -> Result<Vec<Product>> {
        match self.shape {
            Some(shape) if !formats.is_empty() => (formats.iter())
                .map(|it| {
                    product_of(
                        &session.specs,
                        op.unwrap_or(Operation::Matmul),
                        &it.name,
                        shape,
                    )
                })
                .collect(),
            _ => Self {
                format: Some("all".into()),
                op,
                ..self.clone()
            }
            .products(session, ""),
        }
    }

    pub fn products(&self, session: &Session, default_set: &str) -> Result<Vec<Product>> {
        let specs = &session.specs;
        let operation = self.op.unwrap_or(Operation::Matmul);
        match (&self.format, self.shape) {
            (Some(format), Some(shape)) if format.eq_ignore_ascii_case("all") => {
                let mut products = Vec::new();
                for format in specs.formats() {
                    match product_of(specs, operation, &format.name, shape) {
                        Ok(product) => products.push(product),
                        Err(error) if !shape.k.is_multiple_of(32) => return Err(error),
                        Err(error) => session.report.note(&format!("skipping: {error}")),
                    }
                }
                Ok(products)
            }
            (Some(format), Some(shape)) => Ok(vec![product_of(specs, operation, format, shape)?]),
            _ if self.shapes.is_none() && self.given() => Err(Error::Usage(
                "one product needs both --format F and --shape M,N,K".into(),
            )),
            _ => {
                let set = specs.shapes(self.shapes.as_deref().unwrap_or(default_set))?;
                session
                    .report
                    .note(&format!("shapes {}: {}", set.name, set.summary));
                set.cases
                    .iter()
                    .map(|case| Product::from_case(case, specs))
                    .collect()
            }
        }
    }
}

fn product_of(specs: &Specs, operation: Operation, format: &str, shape: Shape) -> Result<Product> {
    let Shape { m, n, k } = shape;
    let format = specs.format(format)?;
    let unit = format.block_values.max(32);
    if !k.is_multiple_of(unit) {
        return Err(Error::Usage(format!(
            "K must be a multiple of {unit} for {}, and {k} is not",
            format.name
        )));
    }
    let (experts, used) = if operation.has_experts() {
        EXPERTS
    } else {
        (0, 0)
    };
    let format = format.name.clone();
    Product::from_case(
        &ShapeCase {
            operation,
            format,
            m,
            n,
            k,
            experts,
            used,
        },
        specs,
    )
}
