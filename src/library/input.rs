//! A call's activations: floats, or rows that were rounded once for several operations.

use std::sync::{Arc, Mutex};

use cudarc::driver::{CudaStream, DevicePtr};
use half::{bf16, f16};

use super::access::Access;
use super::float::dtype_of;
use super::operator::{Activations, Rows};
use super::{Error, Float, Library};
use crate::device::LastCall;
use crate::error::Result as Inner;

/// A call's activations: a reference to a cudarc slice or view of `T`, which must start at a
/// multiple of 16 bytes, or to [`Quantized`]. Their length decides the number of tokens.
#[derive(Clone, Copy)]
pub struct Input<'a, T = f32>(Form<'a, T>);

#[derive(Clone, Copy)]
enum Form<'a, T> {
    Floats(&'a dyn DevicePtr<T>),
    Quantized(&'a Quantized),
}

// One for any `Float` would overlap with that for `Quantized`, as far as the compiler can tell.
macro_rules! input_from_slices {
    ($($float:ty),*) => {$(
        impl<'a, S: DevicePtr<$float>> From<&'a S> for Input<'a, $float> {
            fn from(floats: &'a S) -> Self {
                Self(Form::Floats(floats))
            }
        }
    )*};
}
input_from_slices!(f32, f16, bf16);

impl<'a, T: Float> From<&'a Quantized> for Input<'a, T> {
    fn from(quantized: &'a Quantized) -> Self {
        Self(Form::Quantized(quantized))
    }
}

impl<'a, T> Input<'a, T> {
    pub(super) fn rows(self, library: &Library, access: &mut Access<'a>) -> Inner<Rows<'a>> {
        match self.0 {
            Form::Floats(x) => access.read("the input", x).map(Rows::Floats),
            Form::Quantized(x) => {
                library.owns("the activations", &x.library)?;
                access.follow(&x.last_call);
                Ok(Rows::Quantized(&x.activations))
            }
        }
    }
}

/// Rows of activations, rounded to int8 once for any number of operations that were made with
/// [`Batch::quantized`](super::Batch::quantized), whatever their formats.
pub struct Quantized {
    activations: Activations,
    last_call: Mutex<LastCall>,
    library: Library,
}

impl Library {
    /// Room for up to `rows` rows of `k` activations. It holds none at first.
    pub fn quantized(&self, rows: usize, k: usize) -> Result<Quantized, Error> {
        let activations = self.setup().activations(&self.0.card, rows, k);
        Ok(Quantized {
            activations: activations.map_err(Error)?,
            last_call: Mutex::default(),
            library: self.clone(),
        })
    }
}

impl Quantized {
    /// Queues the replacement of its contents by the rows in `x`. It neither allocates nor waits.
    pub fn fill(&mut self, x: &impl DevicePtr<f32>) -> Result<(), Error> {
        self.fill_on(&self.library.0.stream.clone(), x)
    }

    /// As [`Self::fill`], on any stream of the library's context and from any [`Float`].
    pub fn fill_on<T: Float>(
        &mut self,
        stream: &Arc<CudaStream>,
        x: &impl DevicePtr<T>,
    ) -> Result<(), Error> {
        let mut fill = || {
            let mut access = Access::new(&self.library, stream)?;
            access.follow(&self.last_call);
            let x = access.read("the input", x)?;
            access.launch(&self.activations.fill(x, dtype_of::<T>())?)
        };
        fill().map_err(Error)
    }
}

opaque_debug!(Input<'_, T> where T, Quantized);
