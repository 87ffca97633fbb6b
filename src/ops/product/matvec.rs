//! Renders a product for a few tokens as prologue, core and epilogue.

use serde::Serialize;
use serde_json::json;

use super::context::{insert_core, variant_of};
use super::{Dtype, Product};
use crate::codegen::{
    Candidate, Extent, Generator, Head, Pass, Rendered, Signature, Type, common, context_of,
    grid_words,
};
use crate::error::Result;
use crate::spec::{Input, Operation};
use crate::tune::FEW_ROWS;

pub const STAGE_THREADS: usize = 128;

/// Inline staging keeps this many loads of 32 bytes in flight in each thread.
pub const MOST_HELD_QUARTERS: usize = 4;

/// A block copies activations that a kernel before has converted, since loads of them from global memory
/// would wait for those of weights. Short rows do not repay the wait for the copy, and a large block
/// leaves the next kernel no room.
const LEAST_STEPS_FOR_COPY: usize = 64;
const MOST_BYTES_WITH_COPY: usize = 48 << 10;

/// The forms in which a kernel's formats take activations.
#[derive(Serialize)]
struct Takes {
    int8: bool,
    f16: bool,
    f32: bool,
}

impl Takes {
    fn new(product: &Product, candidate: &Candidate) -> Self {
        let precision = variant_of(candidate).precision();
        let any =
            |input| (product.matrices.iter()).any(|it| precision.input_of(&it.format) == input);
        Self {
            int8: any(Some(Input::Int8)),
            f16: any(Some(Input::F16)),
            f32: any(None),
        }
    }
}

pub fn render(generator: &Generator, product: &Product, candidate: &Candidate) -> Result<Rendered> {
    render_in(generator, product, candidate, Dtype::F32)
}

/// Only a bare operation may have another `dtype` than `f32`.
pub fn render_in(
    generator: &Generator,
    product: &Product,
    candidate: &Candidate,
    dtype: Dtype,
) -> Result<Rendered> {
    let [threads, columns] = ["threads", "columns"].map(|name| candidate.value(name));
    let inline = candidate.value("inline") != 0;
    let quarters = columns * product.inputs() * product.steps() * 16;
    let staged_bytes = staged_bytes(product, candidate);
    let (router, is_down) = (product.router(), product.operation == Operation::MoeDown);
    let grid_words = grid_words(&product.formats());
    let shared_bytes = shared_bytes(product, candidate, grid_words);
    let polled = polled_inputs(generator, product, inline);
    let may_poll = !polled.is_empty();
    let (mut context, _) = product.context(generator, candidate)?;
    context.extend(context_of(&json!({
        "bytes_per_step": product.bytes_per_token().div_ceil(product.steps()).min(u32::MAX as usize),
        "takes": Takes::new(product, candidate),
        "staged_bytes": staged_bytes,
        "stages": true,
        "dtype": dtype.context(),
        "held_quarters": quarters.div_ceil(threads).min(MOST_HELD_QUARTERS),
        "requests_early": product.experts.is_none() || is_down && router.is_some_and(|it| it.settled),
        "copies": !inline && shared_bytes > unstaged_bytes(product, candidate, grid_words),
        "may_poll": may_poll,
        "polls_logits": polled.contains(&"logits"),
        "releases_late": router.is_some() && !is_down,
    }))?);

    let take_input = |signature: Signature| match dtype {
        Dtype::F32 => {
            (product.take_input(signature)).when(may_poll, |it| it.integer("polls", Type::SIGNED))
        }
        _ => signature.read("x", dtype.element()),
    };
    let (mut passes, staged) = (Vec::new(), Type::cuda("Staged"));
    if !inline {
        let signature = take_input(generator.signature());
        let signature = signature
            .integer(common::TOKENS, Type::SIGNED)
            .write(common::SCRATCH, staged);
        let head = Head::new("stage", STAGE_THREADS, signature);
        passes.push(Pass::new(
            generator.kernel("product/matvec/stage", head, context.clone())?,
            Extent::chunked(quarters.div_ceil(STAGE_THREADS), columns),
        ));
    }
    context.insert("stages", &inline);
    context.insert("may_poll", &(may_poll && inline));
    insert_core(generator, candidate, &mut context)?;
    let signature =
        product.take_biases(product.take_scales(product.take_weights(generator.signature())));
    let signature = (product.take_operands(product.take_routes(signature)))
        .when(product.norm, |it| it.float("epsilon"))
        .integer("release", Type::SIGNED)
        .integer("prefetch_mb", Type::SIGNED)
        .when(inline, take_input)
        .when(!inline, |it| it.read(common::SCRATCH, staged))
        .when(product.m > 1, |it| it.integer(common::TOKENS, Type::SIGNED));
    let head = Head::new(
        product.kernel_name(),
        threads,
        match dtype {
            Dtype::F32 => product.take_outputs(signature),
            _ => signature.write("out0", dtype.element()),
        },
    )
    .shared(shared_bytes);
    let source = generator.kernel("product/matvec/product", head, context)?;
    passes.push(Pass::new(source, product.matvec_blocks(candidate)));
    Ok(Rendered {
        scratch: Extent::chunked(if inline { 0 } else { staged_bytes }, columns),
        polled,
        ..Rendered::new(candidate, passes)
    })
}

/// The inputs that the first pass can poll for. All else that it reads before its wait is constant.
fn polled_inputs(
    generator: &Generator,
    product: &Product,
    inline: bool,
) -> &'static [&'static str] {
    let is_worthwhile = product.in_model && product.m <= FEW_ROWS && product.lossy.is_none();
    if !is_worthwhile || !generator.arch().has("dependent_launch") {
        return &[];
    }
    match (product.operation, product.router()) {
        _ if !inline => &["x"],
        (Operation::Matmul | Operation::GateUp, _) => &["x"],
        (Operation::MoeDown, Some(router)) if router.settled => &["x"],
        (Operation::MoeGateUp | Operation::MoeMatmul, Some(_)) => &["x", "logits"],
        _ => &[],
    }
}

/// `sizeof(Staged)`, which the template asserts.
fn staged_bytes(product: &Product, candidate: &Candidate) -> usize {
    let (takes, columns) = (Takes::new(product, candidate), candidate.value("columns"));
    let step_bytes = usize::from(takes.int8) * 192 * columns
        + usize::from(takes.f16) * (256 * columns + 32)
        + usize::from(takes.f32) * 576 * columns;
    product.steps() * (product.inputs() * step_bytes + usize::from(product.norm) * 16 * columns)
}

/// `sizeof(Shared)`, likewise.
pub fn shared_bytes(product: &Product, candidate: &Candidate, grid_words: usize) -> usize {
    let others = unstaged_bytes(product, candidate, grid_words);
    let all = others + staged_bytes(product, candidate);
    let copies = product.steps() >= LEAST_STEPS_FOR_COPY && all <= MOST_BYTES_WITH_COPY;
    match candidate.value("inline") != 0 || copies {
        true => all,
        false => others,
    }
}

/// The same without any activations.
fn unstaged_bytes(product: &Product, candidate: &Candidate, grid_words: usize) -> usize {
    let value = |name| candidate.value(name);
    let routing = (product.experts).map_or(0, |it| 16 * (it.count + 1) * product.tables() + 256);
    let partials = 4 * product.sources() * value("slices") * value("columns") * value("rows");
    (routing + value("core_bytes") + 4 * grid_words + partials + 32).next_multiple_of(16)
}
