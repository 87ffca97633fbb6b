//! The five operations, in cudarc's types.

use std::marker::PhantomData;
use std::sync::{Arc, Mutex};

use cudarc::driver::{CudaStream, DevicePtr, DevicePtrMut};

use super::access::Access;
use super::operator::{Call, Operator};
use super::setup::Request;
use super::{Batch, Error, Float, Input, Library, Weights};
use crate::device::{Buffer, LastCall};
use crate::spec::Operation;

/// The two forms of the input of [`Indexed`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum InputRows {
    /// `[tokens, 1, k]`: a token's slots share one row.
    Shared,
    /// `[tokens, used, k]`.
    PerSlot,
}

/// An operator for `T`, with all that its addresses point into.
struct Bound<T> {
    operator: Operator,
    scratch: Buffer,
    /// Of the scratch memory.
    last_call: Mutex<LastCall>,
    library: Library,
    _weights: Vec<Weights>,
    _dtype: PhantomData<T>,
}

impl<T> Bound<T> {
    fn stream(&self) -> Arc<CudaStream> {
        self.library.0.stream.clone()
    }

    fn run(
        &mut self,
        stream: &Arc<CudaStream>,
        x: Input<T>,
        ids: Option<&dyn DevicePtr<u32>>,
        shares: Option<&dyn DevicePtr<f32>>,
        out: &mut dyn DevicePtrMut<T>,
    ) -> Result<(), Error> {
        let run = || {
            let mut access = Access::new(&self.library, stream)?;
            if self.scratch.bytes > 0 {
                access.follow(&self.last_call);
            }
            let call = Call {
                input: x.rows(&self.library, &mut access)?,
                ids: ids.map(|it| access.read("the ids", it)).transpose()?,
                shares: shares.map(|it| access.read("the shares", it)).transpose()?,
                output: access.write("the output", out)?,
                scratch: self.scratch.address,
                fault: self.library.0.fault.address,
            };
            access.launch(&self.operator.launches(&call)?)
        };
        run().map_err(Error)
    }
}

/// Each operation keeps its weights alive. Those of equal shape share one tuned kernel. `used`, the
/// experts that a token takes, is at most 32.
impl Library {
    /// For `weights` of `[1, n, k]`.
    pub fn matmul<T: Float>(&self, weights: &Weights, batch: Batch<T>) -> Result<Matmul<T>, Error> {
        let request = Request::new(Operation::Matmul, 1, batch);
        self.bind(request, &[weights]).map(Matmul)
    }

    /// For `gate` and `up` of `[1, n, k]`, whose formats may differ.
    pub fn gate_up<T: Float>(
        &self,
        gate: &Weights,
        up: &Weights,
        batch: Batch<T>,
    ) -> Result<GateUp<T>, Error> {
        let request = Request::new(Operation::GateUp, 1, batch);
        self.bind(request, &[gate, up]).map(GateUp)
    }

    /// For `gate` and `up` of `[experts, n, k]`, whose formats may differ.
    pub fn moe_gate_up<T: Float>(
        &self,
        gate: &Weights,
        up: &Weights,
        used: usize,
        batch: Batch<T>,
    ) -> Result<MoeGateUp<T>, Error> {
        let request = Request::new(Operation::MoeGateUp, used, batch);
        self.bind(request, &[gate, up]).map(MoeGateUp)
    }

    /// For `down` of `[experts, n, k]`.
    pub fn moe_down<T: Float>(
        &self,
        down: &Weights,
        used: usize,
        batch: Batch<T>,
    ) -> Result<MoeDown<T>, Error> {
        let request = Request::new(Operation::MoeDown, used, batch);
        self.bind(request, &[down]).map(MoeDown)
    }

    /// For `weights` of `[experts, n, k]`.
    pub fn indexed<T: Float>(
        &self,
        weights: &Weights,
        used: usize,
        rows: InputRows,
        batch: Batch<T>,
    ) -> Result<Indexed<T>, Error> {
        let request = Request {
            row_for_each_slot: rows == InputRows::PerSlot,
            ..Request::new(Operation::MoeMatmul, used, batch)
        };
        self.bind(request, &[weights]).map(Indexed)
    }

    fn bind<T>(&self, request: Request, weights: &[&Weights]) -> Result<Bound<T>, Error> {
        for weights in weights {
            self.owns("the weights", &weights.library).map_err(Error)?;
        }
        let matrices: Vec<_> = weights.iter().map(|it| &*it.matrices).collect();
        let operator = self.setup().operator(&self.0.card, request, &matrices);
        let operator = operator.map_err(Error)?;
        Ok(Bound {
            scratch: operator.allocate_scratch(&self.0.card).map_err(Error)?,
            operator,
            last_call: Mutex::default(),
            library: self.clone(),
            _weights: weights.iter().copied().cloned().collect(),
            _dtype: PhantomData,
        })
    }
}

/// `out[t] = weights · x[t]`.
pub struct Matmul<T = f32>(Bound<T>);

impl<T: Float> Matmul<T> {
    /// Queues it for `x` of `[tokens, k]` and `out` of `[tokens, n]`.
    pub fn run<'a>(
        &mut self,
        x: impl Into<Input<'a, T>>,
        out: &mut impl DevicePtrMut<T>,
    ) -> Result<(), Error> {
        self.run_on(&self.0.stream(), x, out)
    }

    /// As [`Self::run`], on any stream of the library's context.
    pub fn run_on<'a>(
        &mut self,
        stream: &Arc<CudaStream>,
        x: impl Into<Input<'a, T>>,
        out: &mut impl DevicePtrMut<T>,
    ) -> Result<(), Error> {
        self.0.run(stream, x.into(), None, None, out)
    }
}

/// `out[t] = silu(gate · x[t]) * (up · x[t])`.
pub struct GateUp<T = f32>(Bound<T>);

impl<T: Float> GateUp<T> {
    /// Queues it for `x` of `[tokens, k]` and `out` of `[tokens, n]`.
    pub fn run<'a>(
        &mut self,
        x: impl Into<Input<'a, T>>,
        out: &mut impl DevicePtrMut<T>,
    ) -> Result<(), Error> {
        self.run_on(&self.0.stream(), x, out)
    }

    /// As [`Self::run`], on any stream of the library's context.
    pub fn run_on<'a>(
        &mut self,
        stream: &Arc<CudaStream>,
        x: impl Into<Input<'a, T>>,
        out: &mut impl DevicePtrMut<T>,
    ) -> Result<(), Error> {
        self.0.run(stream, x.into(), None, None, out)
    }
}

/// `out[t, s] = silu(gate[ids[t, s]] · x[t]) * (up[ids[t, s]] · x[t])`.
pub struct MoeGateUp<T = f32>(Bound<T>);

impl<T: Float> MoeGateUp<T> {
    /// Queues it for `x` of `[tokens, k]`, `ids` of `[tokens, used]` and `out` of `[tokens, used, n]`.
    pub fn run<'a>(
        &mut self,
        x: impl Into<Input<'a, T>>,
        ids: &impl DevicePtr<u32>,
        out: &mut impl DevicePtrMut<T>,
    ) -> Result<(), Error> {
        self.run_on(&self.0.stream(), x, ids, out)
    }

    /// As [`Self::run`], on any stream of the library's context.
    pub fn run_on<'a>(
        &mut self,
        stream: &Arc<CudaStream>,
        x: impl Into<Input<'a, T>>,
        ids: &impl DevicePtr<u32>,
        out: &mut impl DevicePtrMut<T>,
    ) -> Result<(), Error> {
        self.0.run(stream, x.into(), Some(ids), None, out)
    }
}

/// `out[t] = Σ shares[t, s] * (down[ids[t, s]] · x[t, s])`, summed in the order of `s`.
pub struct MoeDown<T = f32>(Bound<T>);

impl<T: Float> MoeDown<T> {
    /// Queues it for `x` of `[tokens, used, k]`, `ids` and `shares` (the routing weights) of
    /// `[tokens, used]`, and `out` of `[tokens, n]`.
    pub fn run<'a>(
        &mut self,
        x: impl Into<Input<'a, T>>,
        ids: &impl DevicePtr<u32>,
        shares: &impl DevicePtr<f32>,
        out: &mut impl DevicePtrMut<T>,
    ) -> Result<(), Error> {
        self.run_on(&self.0.stream(), x, ids, shares, out)
    }

    /// As [`Self::run`], on any stream of the library's context.
    pub fn run_on<'a>(
        &mut self,
        stream: &Arc<CudaStream>,
        x: impl Into<Input<'a, T>>,
        ids: &impl DevicePtr<u32>,
        shares: &impl DevicePtr<f32>,
        out: &mut impl DevicePtrMut<T>,
    ) -> Result<(), Error> {
        self.0.run(stream, x.into(), Some(ids), Some(shares), out)
    }
}

/// The indexed MoE product: `out[t, s] = weights[ids[t, s]] · x[t]`, or `· x[t, s]`.
pub struct Indexed<T = f32>(Bound<T>);

impl<T: Float> Indexed<T> {
    /// Queues it for `x` as its [`InputRows`] say, `ids` of `[tokens, used]` and `out` of
    /// `[tokens, used, n]`.
    pub fn run<'a>(
        &mut self,
        x: impl Into<Input<'a, T>>,
        ids: &impl DevicePtr<u32>,
        out: &mut impl DevicePtrMut<T>,
    ) -> Result<(), Error> {
        self.run_on(&self.0.stream(), x, ids, out)
    }

    /// As [`Self::run`], on any stream of the library's context.
    pub fn run_on<'a>(
        &mut self,
        stream: &Arc<CudaStream>,
        x: impl Into<Input<'a, T>>,
        ids: &impl DevicePtr<u32>,
        out: &mut impl DevicePtrMut<T>,
    ) -> Result<(), Error> {
        self.0.run(stream, x.into(), Some(ids), None, out)
    }
}

opaque_debug!(Matmul<T> where T, GateUp<T> where T, Indexed<T> where T);
opaque_debug!(MoeGateUp<T> where T, MoeDown<T> where T);
