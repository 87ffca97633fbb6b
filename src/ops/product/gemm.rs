//! Renders a product for many tokens. Its passes sort tokens by expert, write the activations as an
//! image of shared memory, multiply, and add up what several blocks contribute to one output.

use serde_json::{Value, json};
use tera::Context;

use super::Product;
use super::candidates::{insert_core, parts, variant_of};
use crate::codegen::{
    Candidate, Extent, Generator, Head, Pass, Rendered, Signature, Type, common, context_of,
    grid_words,
};
use crate::error::Result;
use crate::spec::{Input, Operation};

/// Up to this many tokens, the one block that sorts them also routes them.
const FEW_TOKENS: usize = 32;

const ROUTE_THREADS: usize = 128;
const SORT_THREADS: usize = 1024;
const MOST_ARRANGE_THREADS: usize = 512;
const FINISH_THREADS: usize = 256;

/// `sizeof(Shared)` of the main pass, which its template asserts.
pub fn shared_bytes(candidate: &Candidate, grid_words: usize) -> usize {
    let columns = 8 * candidate.value("columns");
    (candidate.value("core_bytes") + columns + 4 * grid_words).next_multiple_of(16)
}

pub fn render(generator: &Generator, product: &Product, candidate: &Candidate) -> Result<Rendered> {
    let [threads, rows, columns, slices] =
        ["threads", "rows", "columns", "slices"].map(|name| candidate.value(name));
    let finishes = slices > 1 || product.operation == Operation::MoeDown;
    let sums_per_entry = usize::from(finishes)
        * (slices * product.factors() * product.outputs().iter().sum::<usize>());
    let input = variant_of(candidate).input;
    let strands = (variant_of(candidate).twin_of.as_ref()).map(|_| candidate.value("strands"));
    let (mut context, _) = product.context(generator, candidate)?;
    context.extend(context_of(&json!({
        "fp4": product.fp4,
        "strands": strands,
        "int8": input == Input::Int8,
        "finishes": finishes,
        "sums_per_entry": sums_per_entry,
        "kinds": kinds(product),
        "reused": product.m > columns * product.pool(),
    }))?);
    // Each expert may leave its last chunk partly filled.
    let by_entries = |per_chunk, chunk| Extent {
        per_chunk,
        entries: product.used(),
        chunk,
        spare: product.experts.map_or(0, |_| product.pool()),
    };
    // Experts' biases are added where the expert is known, and the others once the sums are whole.
    let has_experts = product.experts.is_some();
    let take_results = |signature: Signature| {
        let signature = signature.when(!has_experts, |it| product.take_biases(it));
        product.take_outputs(product.take_operands(signature))
    };

    let mut passes = sorting(generator, product, &context)?;
    let signature =
        (product.take_input(scratch(generator))).when(product.norm, |it| it.float("epsilon"));
    let arranging = (8 * product.steps().next_multiple_of(4)).min(MOST_ARRANGE_THREADS);
    let shared = strands.map_or(MOST_ARRANGE_THREADS / 4, |_| 16 * product.steps());
    let head = Head::new("arrange", arranging, signature).shared(shared);
    passes.push(Pass::new(
        generator.kernel("product/gemm/arrange", head, context.clone())?,
        Extent::chunked(product.inputs(), 1),
    ));

    let (mut own, row_blocks) = with_rows(&context, product, rows)?;
    own.insert("multiplies", &true);
    own.insert("results", &!finishes);
    insert_core(generator, candidate, &mut own)?;
    let signature = (product.take_scales(product.take_weights(scratch(generator))))
        .when(has_experts, |it| product.take_biases(it))
        .when(strands.is_some() && !has_experts, |it| {
            it.integer("prefetch_mb", Type::SIGNED)
        })
        .when(!finishes, take_results);
    let head = Head::new(product.kernel_name(), threads, signature)
        .shared(shared_bytes(candidate, grid_words(&product.formats())));
    let main = passes.len();
    let mut source = generator.kernel("product/gemm/gemm", head, own)?;
    source.resident = candidate.value("resident");
    passes.push(Pass::new(source, by_entries(row_blocks * slices, columns)));

    if finishes {
        let rows = FINISH_THREADS * if product.m > FEW_TOKENS { 2 } else { 1 };
        let (mut own, row_blocks) = with_rows(&context, product, rows)?;
        own.insert("results", &true);
        let signature = scratch(generator).when(!has_experts, |it| product.take_scales(it));
        let head = Head::new("finish", FINISH_THREADS, take_results(signature));
        let source = generator.kernel("product/gemm/finish", head, own)?;
        passes.push(Pass::new(source, Extent::chunked(row_blocks, 1)));
    }
    Ok(Rendered {
        main,
        scratch: by_entries(
            octet_bytes(
                product,
                step_bytes(input, strands.is_some()),
                sums_per_entry,
            ),
            8,
        ),
        ..Rendered::new(candidate, passes)
    })
}

/// What every pass takes to find its way in the scratch memory.
fn scratch(generator: &Generator) -> Signature {
    (generator.signature().integer(common::TOKENS, Type::SIGNED))
        .write(common::SCRATCH, Type::cuda("u8"))
}

/// The passes that give each expert its columns.
fn sorting(generator: &Generator, product: &Product, context: &Context) -> Result<Vec<Pass>> {
    let pass = |routes: bool, sorts: bool| {
        let (name, threads, blocks) = match sorts {
            true => ("sort_tokens", SORT_THREADS, Extent::fixed(1)),
            false => (
                "route_tokens",
                ROUTE_THREADS,
                Extent::chunked(1, ROUTE_THREADS / 32),
            ),
        };
        let signature = (scratch(generator).when(routes, |it| product.take_routes(it)))
            .when(routes && product.has_shared_expert(), |it| {
                product.take_operands(it)
            });
        let shared_bytes = usize::from(routes) * 8 * threads
            + usize::from(sorts) * (12 * product.pool() + 4).next_multiple_of(16);
        let mut context = context.clone();
        context.insert("routes", &routes);
        context.insert("sorts", &sorts);
        let head = Head::new(name, threads, signature).shared(shared_bytes);
        Ok(Pass::new(
            generator.kernel("product/gemm/sort", head, context)?,
            blocks,
        ))
    };
    match product.experts {
        None => Ok(Vec::new()),
        Some(_) if product.m <= FEW_TOKENS => Ok(vec![pass(true, true)?]),
        Some(_) => Ok(vec![pass(true, false)?, pass(false, true)?]),
    }
}

/// The most scratch memory that any candidate for a prefill `product` takes.
pub fn prefill_scratch(product: &Product) -> Extent {
    let is_down = product.operation == Operation::MoeDown;
    let step = step_bytes(if product.fp4 { Input::Fp4 } else { Input::F16 }, false);
    Extent {
        per_chunk: octet_bytes(product, step, usize::from(is_down) * product.matrices[0].n),
        entries: product.used(),
        chunk: 8,
        spare: product.experts.map_or(0, |_| product.pool()),
    }
}

/// `sizeof(Octet)`.
fn step_bytes(input: Input, is_of_a_twin: bool) -> usize {
    match input {
        Input::Fp4 => 576,
        Input::Int8 => 1536,
        Input::F16 => 2048 + 32 * usize::from(is_of_a_twin),
    }
}

/// What `Scratch` takes for each octet.
fn octet_bytes(product: &Product, step: usize, sums_per_entry: usize) -> usize {
    let sorting = product.experts.map_or(0, |_| 16 + 3 * 32);
    product.steps() * step + 64 + sorting + 32 * sums_per_entry
}

/// The context of a pass whose blocks take `rows` each, and the number of them that cover a token.
fn with_rows(context: &Context, product: &Product, rows: usize) -> Result<(Context, usize)> {
    let parts = parts(product, rows);
    let row_blocks: usize = parts.iter().map(|part| part.blocks).sum();
    let mut context = context.clone();
    context.extend(context_of(
        &json!({ "rows": rows, "parts": parts, "row_blocks": row_blocks }),
    )?);
    Ok((context, row_blocks))
}

/// Each pair of formats that a warp's tiles may have, with the condition under which they do.
fn kinds(product: &Product) -> Vec<Value> {
    let mut kinds: Vec<([&str; 2], Vec<String>)> = Vec::new();
    for (index, matrices) in product.matrices.chunks(product.factors()).enumerate() {
        let formats = [0, matrices.len() - 1].map(|it| &*matrices[it].format.name);
        let when = match product.experts {
            Some(_) => "job.expert < EXPERTS".to_owned(),
            None => format!("part == {index}"),
        };
        match kinds.iter_mut().find(|kind| kind.0 == formats) {
            Some(kind) => kind.1.push(when),
            None => kinds.push((formats, vec![when])),
        }
    }
    let describe =
        |(formats, when): (_, Vec<_>)| json!({ "formats": formats, "when": when.join(" || ") });
    kinds.into_iter().map(describe).collect()
}
