//! The kernel library on PyTorch's memory and streams. The package allocates all that outlasts the
//! tuner, so nothing here frees device memory when Python drops it, even during a capture.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use pyo3::prelude::*;

use super::cpu::Stack;
use super::formats::Specs;
use crate::device::{self, Address, Buffer, Device};
use crate::error::{Error, Result};
use crate::library::operator::{self, Call, Rows, Span};
use crate::library::setup::{Request, Setup};
use crate::library::{Batch, Effort, Options, stack};
use crate::ops::product::Dtype;
use crate::report::Silent;

/// Of the parts of a stack's memory.
const ALIGNMENT: usize = 256;

/// A launch takes up to so many tokens, unless their scratch memory is more than the other limit.
const MOST_AT_ONCE: usize = 4096;
const MOST_SCRATCH_BYTES: usize = 256 << 20;

#[pyclass(frozen, module = "kgen._native")]
pub struct Card {
    card: Arc<device::Card>,
    setup: Mutex<Setup>,
}

impl Card {
    /// Only without the interpreter's lock, since its holder may be tuning for seconds.
    fn setup(&self) -> MutexGuard<'_, Setup> {
        self.setup.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[pymethods]
impl Card {
    /// Works in the card's primary context, as PyTorch does, and never downloads NVRTC.
    #[new]
    fn new(py: Python, ordinal: usize, specs: &Specs, tune: &str) -> Result<Self> {
        let effort = match tune {
            "off" => Effort::Off,
            "quick" => Effort::Quick,
            "full" => Effort::Full,
            _ => return Err(Error::Usage(format!("unknown effort {tune:?}"))),
        };
        py.detach(|| {
            let (_, tuning, cache) = Options::default().effort(effort).resolve()?;
            let card = device::Card::open(ordinal, &specs.0, &cache, true, None, &Silent)?;
            Ok(Self {
                setup: Mutex::new(Setup::new(specs.0.clone(), tuning, cache, card.info())?),
                card: Arc::new(card),
            })
        })
    }

    /// The memory that [`Self::place`] takes.
    #[staticmethod]
    fn bytes_for(stack: &Stack) -> Result<usize> {
        let padded = |bytes: usize| bytes.next_multiple_of(ALIGNMENT);
        stack.with(|it| Ok(it.sizes().map(padded).iter().sum()))
    }

    /// Repacks `stack` into memory at `address`, which no queued work uses, and waits.
    fn place(&self, py: Python, stack: &Stack, mut address: Address) -> Result<Matrices> {
        let part = |bytes: usize| {
            let start = address;
            address += bytes.next_multiple_of(ALIGNMENT) as u64;
            Buffer {
                address: start,
                bytes,
                _owner: Box::new(()),
            }
        };
        let place = |it: &stack::Stack| self.setup().place(&*self.card, it, it.sizes().map(part));
        py.detach(|| stack.with(place)).map(Matrices)
    }

    /// `bias` is the address of a `matmul`'s, in `f32`. `batch` is the tokens to tune for, and the
    /// experts that each uses.
    fn operator(
        &self,
        py: Python,
        operation: &str,
        matrices: Vec<Py<Matrices>>,
        bias: Option<Address>,
        batch: (usize, usize),
        dtype: &str,
    ) -> Result<Operator> {
        let (tokens, used) = batch;
        let request = Request {
            bias,
            dtype: dtype.parse::<Dtype>().map_err(Error::Usage)?,
            ..Request::new(operation.parse()?, used, Batch::of(tokens))
        };
        let matrices = Vec::from_iter(matrices.iter().map(|it| &it.get().0));
        let mut operator = py.detach(|| self.setup().operator(&*self.card, request, &matrices))?;
        while tokens > 1
            && operator.at_once < MOST_AT_ONCE
            && operator.scratch.bytes(2 * operator.at_once) <= MOST_SCRATCH_BYTES
        {
            operator.at_once *= 2;
        }
        Ok(Operator {
            operator,
            card: self.card.clone(),
        })
    }
}

#[pyclass(frozen, module = "kgen._native")]
pub struct Matrices(stack::Matrices);

#[pyclass(frozen, module = "kgen._native")]
pub struct Operator {
    operator: operator::Operator,
    card: Arc<device::Card>,
}

#[pymethods]
impl Operator {
    fn scratch_bytes(&self, tokens: usize) -> usize {
        self.operator.scratch_bytes(tokens)
    }

    /// Queues it on `stream`. `routes` are the addresses of the ids, the shares and the fault's flag.
    /// It keeps the interpreter's lock, since taking that back may cost more than the call.
    fn launch(
        &self,
        stream: usize,
        tokens: usize,
        x: Address,
        out: Address,
        scratch: Address,
        routes: Option<(Address, Address, Address)>,
    ) -> Result<()> {
        let product = &self.operator.product;
        let span = |address, each: usize| Span {
            address,
            length: tokens * each,
        };
        let launches = self.operator.launches(&Call {
            input: Rows::Floats(span(x, product.inputs() * product.k)),
            ids: routes.map(|it| span(it.0, product.used())),
            shares: routes.map(|it| span(it.1, product.used())),
            output: span(out, product.slots() * product.matrices[0].n),
            scratch,
            fault: routes.map_or(0, |it| it.2),
        })?;
        // SAFETY: the package passes PyTorch's current stream on this card.
        unsafe { self.card.launch_early_on(stream as _, &launches) }
    }
}
