//! A bare product whose input and output have 16 bits.
//!
//! It is tuned and checked with `f32`, and the winner is rendered again. Its results are therefore
//! those of the `f32` kernel on the same values, rounded once. A kernel for a few tokens converts
//! as it reads and writes. One for many stays as it is, between two passes that convert.

use serde_json::json;

use super::context::variant_of;
use super::{Dtype, Product, matvec};
use crate::codegen::{
    Candidate, Dialect, Extent, Generator, Head, Pass, Rendered, Type, context_of,
};
use crate::error::{Error, Result};
use crate::spec::Kind;
use crate::tune::Problem;

const THREADS: usize = 256;
const VALUES_PER_THREAD: usize = 8;

/// A launch's scratch memory: the kernels' own, and then any `f32` copies of its input and output.
#[derive(Clone, Copy)]
pub struct Scratch {
    pub own: Extent,
    /// The bytes of the two copies for each token.
    pub copies: [usize; 2],
}

impl Scratch {
    /// The arguments that hold the copies.
    pub const COPIES: [&str; 2] = ["x_f32", "out_f32"];

    pub fn without_copies(own: Extent) -> Self {
        let copies = [0, 0];
        Self { own, copies }
    }

    /// Where the copies start. A token's input is a multiple of 128 bytes.
    pub fn offsets(&self, tokens: usize) -> [usize; 2] {
        let input = self.own.of(tokens).next_multiple_of(16);
        [input, input + tokens * self.copies[0]]
    }

    pub fn bytes(&self, tokens: usize) -> usize {
        self.offsets(tokens)[1] + tokens * self.copies[1]
    }
}

impl Product {
    /// As [`Problem::render`], for a bare operation whose `x` and `out0` are of `dtype`.
    pub fn render_in(
        &self,
        generator: &Generator,
        candidate: &Candidate,
        dtype: Dtype,
    ) -> Result<(Rendered, Scratch)> {
        let plain = |it: Rendered| {
            let scratch = Scratch::without_copies(it.scratch);
            (it, scratch)
        };
        match (dtype, generator.dialect(), variant_of(candidate).kind) {
            (Dtype::F32, ..) => self.render(generator, candidate).map(plain),
            (_, Dialect::Wgsl, _) => Err(Error::Usage(format!(
                "WGSL kernels take f32 only, and not {}",
                dtype.name()
            ))),
            (_, _, Kind::Matvec) => matvec::render_in(generator, self, candidate, dtype).map(plain),
            (_, _, Kind::Gemm) => self.between_conversions(generator, candidate, dtype),
        }
    }

    fn between_conversions(
        &self,
        generator: &Generator,
        candidate: &Candidate,
        dtype: Dtype,
    ) -> Result<(Rendered, Scratch)> {
        let mut rendered = self.render(generator, candidate)?;
        let [x_f32, out_f32] = Scratch::COPIES;
        let passes = rendered.passes.iter_mut();
        for parameter in passes.flat_map(|it| &mut it.source.signature.parameters) {
            match &*parameter.argument {
                "x" => parameter.argument = x_f32.into(),
                "out0" => parameter.argument = out_f32.into(),
                _ => {}
            }
        }
        let convert = |name: &str, width: usize, [from, to]: [(&str, Type); 2]| -> Result<Pass> {
            let signature = (generator.signature().read(from.0, from.1)).write(to.0, to.1);
            let context = context_of(&json!({
                "dtype": dtype.context(),
                "function": name,
                "source": from.0,
                "target": to.0,
                "width": width,
                "each": VALUES_PER_THREAD,
            }))?;
            let head = Head::new(format!("{name}_rows"), THREADS, signature);
            Ok(Pass::new(
                generator.kernel("product/convert", head, context)?,
                Extent::chunked(width.div_ceil(THREADS * VALUES_PER_THREAD), 1),
            ))
        };
        let (narrow, wide) = (dtype.element(), Type::F32);
        let (inputs, outputs) = (self.inputs() * self.k, self.slots() * self.matrices[0].n);
        let before = convert("widen", inputs, [("x", narrow), (x_f32, wide)])?;
        let after = convert("narrow", outputs, [(out_f32, wide), ("out0", narrow)])?;
        rendered.passes.insert(0, before);
        rendered.passes.push(after);
        rendered.main += 1;
        let scratch = Scratch {
            own: rendered.scratch,
            copies: [4 * inputs, 4 * outputs],
        };
        Ok((rendered, scratch))
    }
}
