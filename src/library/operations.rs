//! The four operations and their inputs, in cudarc's types.

use cudarc::driver::{DevicePtr, DevicePtrMut};

use super::operator::{Activations, Call, Operator, Rows};
use super::setup::Request;
use super::{Access, Batch, Error, Library, Weights};
use crate::error::Result as Inner;
use crate::spec::Operation;

/// A call's activations: a reference to a cudarc slice or view of `f32`, which must start at a
/// multiple of 16 bytes, or to [`Quantized`]. Their length decides the number of tokens.
#[derive(Clone, Copy)]
pub struct Input<'a>(Form<'a>);

#[derive(Clone, Copy)]
enum Form<'a> {
    Floats(&'a dyn DevicePtr<f32>),
    Quantized(&'a Quantized),
}

impl<'a, T: DevicePtr<f32>> From<&'a T> for Input<'a> {
    fn from(floats: &'a T) -> Self {
        Self(Form::Floats(floats))
    }
}

impl<'a> From<&'a Quantized> for Input<'a> {
    fn from(quantized: &'a Quantized) -> Self {
        Self(Form::Quantized(quantized))
    }
}

/// Rows of activations, rounded to int8 once for any number of operations that were made with
/// [`Batch::quantized`], whatever their formats.
pub struct Quantized {
    activations: Activations,
    library: Library,
}

impl Quantized {
    /// Queues the replacement of its contents by the rows in `x`. It neither allocates nor waits.
    pub fn fill(&mut self, x: &impl DevicePtr<f32>) -> Result<(), Error> {
        let mut access = Access::new(&self.library);
        let launches = (access.read("the input", x)).and_then(|x| self.activations.fill(x));
        launches.and_then(|it| access.launch(&it)).map_err(Error)
    }
}

/// The two forms of the input of [`Indexed`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum InputRows {
    /// `[tokens, 1, k]`: a token's slots share one row.
    Shared,
    /// `[tokens, used, k]`.
    PerSlot,
}

/// An operator with all that its addresses point into.
struct Bound {
    operator: Operator,
    library: Library,
    _weights: Vec<Weights>,
}

impl Bound {
    fn run(
        &mut self,
        x: Input,
        ids: Option<&dyn DevicePtr<u32>>,
        shares: Option<&dyn DevicePtr<f32>>,
        out: &mut dyn DevicePtrMut<f32>,
    ) -> Inner<()> {
        let mut access = Access::new(&self.library);
        let call = Call {
            input: match x.0 {
                Form::Floats(x) => Rows::Floats(access.read("the input", x)?),
                Form::Quantized(x) => {
                    self.library.owns("the activations", &x.library)?;
                    Rows::Quantized(&x.activations)
                }
            },
            ids: ids.map(|it| access.read("the ids", it)).transpose()?,
            shares: shares.map(|it| access.read("the shares", it)).transpose()?,
            output: access.write("the output", out)?,
            fault: self.library.0.fault.address,
        };
        access.launch(&self.operator.launches(&call)?)
    }
}

/// Each operation keeps its weights alive. Those of equal shape share one tuned kernel. `used`, the
/// experts that a token takes, is at most 32.
impl Library {
    /// For `weights` of `[1, n, k]`.
    pub fn matmul(&self, weights: &Weights, batch: Batch) -> Result<Matmul, Error> {
        let request = Request::new(Operation::Matmul, 1, batch);
        self.bind(request, &[weights]).map(Matmul)
    }

    /// For `gate` and `up` of `[experts, n, k]`, whose formats may differ.
    pub fn moe_gate_up(
        &self,
        gate: &Weights,
        up: &Weights,
        used: usize,
        batch: Batch,
    ) -> Result<MoeGateUp, Error> {
        let request = Request::new(Operation::MoeGateUp, used, batch);
        self.bind(request, &[gate, up]).map(MoeGateUp)
    }

    /// For `down` of `[experts, n, k]`.
    pub fn moe_down(&self, down: &Weights, used: usize, batch: Batch) -> Result<MoeDown, Error> {
        let request = Request::new(Operation::MoeDown, used, batch);
        self.bind(request, &[down]).map(MoeDown)
    }

    /// For `weights` of `[experts, n, k]`.
    pub fn indexed(
        &self,
        weights: &Weights,
        used: usize,
        rows: InputRows,
        batch: Batch,
    ) -> Result<Indexed, Error> {
        let request = Request {
            row_for_each_slot: rows == InputRows::PerSlot,
            ..Request::new(Operation::MoeMatmul, used, batch)
        };
        self.bind(request, &[weights]).map(Indexed)
    }

    /// Room for up to `rows` rows of `k` activations. It holds none at first.
    pub fn quantized(&self, rows: usize, k: usize) -> Result<Quantized, Error> {
        let activations = self.setup().activations(&self.0.card, rows, k);
        Ok(Quantized {
            activations: activations.map_err(Error)?,
            library: self.clone(),
        })
    }

    fn bind(&self, request: Request, weights: &[&Weights]) -> Result<Bound, Error> {
        for weights in weights {
            self.owns("the weights", &weights.library).map_err(Error)?;
        }
        let matrices: Vec<_> = weights.iter().map(|it| &*it.matrices).collect();
        let operator = self.setup().operator(&self.0.card, request, &matrices);
        Ok(Bound {
            operator: operator.map_err(Error)?,
            library: self.clone(),
            _weights: weights.iter().copied().cloned().collect(),
        })
    }
}

/// `out[t] = weights · x[t]`.
pub struct Matmul(Bound);

impl Matmul {
    /// Queues it for `x` of `[tokens, k]` and `out` of `[tokens, n]`.
    pub fn run<'a>(
        &mut self,
        x: impl Into<Input<'a>>,
        out: &mut impl DevicePtrMut<f32>,
    ) -> Result<(), Error> {
        self.0.run(x.into(), None, None, out).map_err(Error)
    }
}

/// `out[t, s] = silu(gate[ids[t, s]] · x[t]) * (up[ids[t, s]] · x[t])`.
pub struct MoeGateUp(Bound);

impl MoeGateUp {
    /// Queues it for `x` of `[tokens, k]`, `ids` of `[tokens, used]` and `out` of `[tokens, used, n]`.
    pub fn run<'a>(
        &mut self,
        x: impl Into<Input<'a>>,
        ids: &impl DevicePtr<u32>,
        out: &mut impl DevicePtrMut<f32>,
    ) -> Result<(), Error> {
        self.0.run(x.into(), Some(ids), None, out).map_err(Error)
    }
}

/// `out[t] = Σ shares[t, s] * (down[ids[t, s]] · x[t, s])`, summed in the order of `s`.
pub struct MoeDown(Bound);

impl MoeDown {
    /// Queues it for `x` of `[tokens, used, k]`, `ids` and `shares` (the routing weights) of
    /// `[tokens, used]`, and `out` of `[tokens, n]`.
    pub fn run<'a>(
        &mut self,
        x: impl Into<Input<'a>>,
        ids: &impl DevicePtr<u32>,
        shares: &impl DevicePtr<f32>,
        out: &mut impl DevicePtrMut<f32>,
    ) -> Result<(), Error> {
        (self.0.run(x.into(), Some(ids), Some(shares), out)).map_err(Error)
    }
}

/// The indexed MoE product: `out[t, s] = weights[ids[t, s]] · x[t]`, or `· x[t, s]`.
pub struct Indexed(Bound);

impl Indexed {
    /// Queues it for `x` as its [`InputRows`] say, `ids` of `[tokens, used]` and `out` of
    /// `[tokens, used, n]`.
    pub fn run<'a>(
        &mut self,
        x: impl Into<Input<'a>>,
        ids: &impl DevicePtr<u32>,
        out: &mut impl DevicePtrMut<f32>,
    ) -> Result<(), Error> {
        self.0.run(x.into(), Some(ids), None, out).map_err(Error)
    }
}
