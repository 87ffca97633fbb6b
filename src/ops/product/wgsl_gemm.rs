//! Renders a product for many tokens in WGSL. Its passes route tokens and sort them by expert, write
//! the activations in `f16`, multiply, and add up each token's experts.

use serde_json::json;
use tera::Context;

use super::Product;
use super::context::{insert_core, parts};
use crate::codegen::{
    Candidate, Dialect, Extent, Generator, Head, Pass, Rendered, Signature, TILE_ROWS, Type,
    common, context_of,
};
use crate::error::{Error, Result};
use crate::spec::Operation;

const SORT_THREADS: usize = Dialect::PORTABLE_THREADS;
const ARRANGE_THREADS: usize = 128;
const FINISH_THREADS: usize = 128;

const VECTORS: Type = Type::wgsl("vec4<u32>");

/// Whether the adapter can run the candidate. It refuses what no core could make sense of.
pub fn fits(generator: &Generator, product: &Product, candidate: &Candidate) -> Result<bool> {
    for (name, unit, most) in [
        ("threads", 32, 1024),
        ("rows", TILE_ROWS as i64, 1024),
        ("columns", 8, 256),
        ("slices", 1, 1),
    ] {
        let value = candidate.configuration.values[name];
        if !(unit..=most).contains(&value) || value % unit != 0 {
            return Err(Error::Tune(format!(
                "the variant {candidate} gives {name} = {value} for {product}, but it must be a \
                 multiple of {unit} from {unit} to {most}; add a [[require]] to its spec"
            )));
        }
    }
    let arch = generator.arch();
    let tables = generator.held_table_bytes(&product.formats());
    Ok(
        (candidate.value("threads") <= Dialect::PORTABLE_THREADS || arch.has("wide_blocks"))
            && shared_bytes(product, candidate) + tables <= arch.shared_bytes_per_block,
    )
}

/// Of the main pass, without the formats' tables. It leaves room for `exchange`, and for each
/// array's alignment.
fn shared_bytes(product: &Product, candidate: &Candidate) -> usize {
    let value = |name| candidate.value(name);
    let factors = 4 * product.factors() * value("rows") + 8 * value("columns");
    value("core_bytes") + factors + 4 * value("threads") + 64
}

pub fn render(generator: &Generator, product: &Product, candidate: &Candidate) -> Result<Rendered> {
    let [threads, rows, columns] = ["threads", "rows", "columns"].map(|it| candidate.value(it));
    let (arch, is_down) = (generator.arch(), product.operation == Operation::MoeDown);
    let (mut context, table) = product.context(generator, candidate)?;
    context.extend(context_of(&json!({
        "token_entries": product.used(),
        "has_subgroups": arch.has("subgroups"),
        "side": if arch.has("small_matrices") { 8 } else { 16 },
    }))?);
    let pass = |stem: &str, head, context: &Context, blocks| {
        let source = generator.kernel(&format!("product/gemm/{stem}"), head, context.clone())?;
        Ok::<_, Error>(Pass::new(source, blocks))
    };
    let tokens = || generator.signature().integer(common::TOKENS, Type::SIGNED);
    let scratch = || tokens().write(common::SCRATCH, VECTORS);
    let take_results = |it: Signature| product.take_outputs(product.take_operands(it));

    let mut passes = Vec::new();
    if product.experts.is_some() {
        let signature = (product.take_routes(product.take_scales(scratch())))
            .when(is_down && product.has_shared_expert(), |it| {
                product.take_operands(it)
            });
        let head = Head::new("route_tokens", threads, signature);
        passes.push(pass("route", head, &context, Extent::chunked(1, 1))?);
        let head = Head::new("sort_tokens", SORT_THREADS, scratch());
        passes.push(pass("sort", head, &context, Extent::fixed(1))?);
    }
    let signature = (product.take_input(scratch())).when(product.norm, |it| it.float("epsilon"));
    let head = Head::new("arrange", ARRANGE_THREADS, signature);
    let inputs = Extent::chunked(product.inputs(), 1);
    passes.push(pass("arrange", head, &context, inputs)?);

    let mut own = context.clone();
    insert_core(generator, candidate, &mut own)?;
    let signature = match is_down {
        true => scratch(),
        false => take_results(tokens().read(common::SCRATCH, VECTORS)),
    };
    let signature = product.take_biases(product.take_scales(product.take_weights(signature)));
    let mut head = Head::new(product.kernel_name(), threads, signature)
        .shared(shared_bytes(product, candidate));
    head.table = table;
    // Each expert may leave its last block partly filled.
    let blocks = Extent {
        base: 0,
        per_chunk: parts(product, rows).iter().map(|it| it.blocks).sum(),
        entries: product.used(),
        chunk: columns,
        spare: product.experts.map_or(0, |_| product.pool()),
    };
    let main = passes.len();
    passes.push(pass("gemm", head, &own, blocks)?);

    if is_down {
        let signature = take_results(tokens().read(common::SCRATCH, VECTORS));
        let blocks = product.matrices[0].n.div_ceil(4 * FINISH_THREADS);
        let head = Head::new("finish", FINISH_THREADS, signature);
        passes.push(pass("finish", head, &context, Extent::chunked(blocks, 1))?);
    }
    Ok(Rendered {
        main,
        scratch: Extent::chunked(16 * scratch_vectors(product), 1),
        ..Rendered::new(candidate, passes)
    })
}

/// For each token, as `scratch.wgsl.tera` lays them out.
fn scratch_vectors(product: &Product) -> usize {
    let sums = match product.operation {
        Operation::MoeDown => product.matrices[0].n.div_ceil(4),
        _ => 0,
    };
    let of_entries = product.experts.map_or(0, |_| product.used() * (3 + sums));
    product.inputs() * (16 * product.steps() + 1) + of_entries
}
