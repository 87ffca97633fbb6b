//! Renders a product for many tokens. Its passes sort tokens by expert, write the activations as an
//! image of shared memory, multiply, and add up what several blocks contribute to one output.

mod plan;

use serde_json::{Value, json};
use tera::Context;

use super::context::{insert_core, parts};
use super::{MatrixShape, Product};
use crate::codegen::{
    Candidate, Extent, GROUP_VALUES, Generator, Head, Pass, Rendered, STEP_VALUES, Signature,
    Sorting, Type, common, context_of, fp8_unit, grid_words,
};
use crate::error::Result;
pub use plan::prefill_scratch;
use plan::{Plan, by_entries};

/// Up to this many tokens, the one block that sorts them also routes them.
const FEW_TOKENS: usize = 32;

const ROUTE_THREADS: usize = 128;
const SORT_THREADS: usize = 1024;
const MOST_ARRANGE_THREADS: usize = 512;
const TAKE_OVER_THREADS: usize = 256;
const APART_THREADS: usize = 128;
const FINISH_THREADS: usize = 256;

pub fn shared_bytes(product: &Product, candidate: &Candidate, grid_words: usize) -> usize {
    Plan::new(product, candidate).shared_bytes(candidate, grid_words)
}

/// False where warps would take gate and up apart, but could not run the same code for both.
pub fn suits_formats(product: &Product, candidate: &Candidate) -> bool {
    let is_alike = |pair: &[MatrixShape]| pair[0].format.name == pair[1].format.name;
    !Plan::new(product, candidate).parted || product.matrices.chunks(2).all(is_alike)
}

pub fn render(generator: &Generator, product: &Product, candidate: &Candidate) -> Result<Rendered> {
    let plan = Plan::new(product, candidate);
    let (mut context, _) = product.context(generator, candidate)?;
    let formats = product.formats();
    let units = formats.iter().filter_map(|it| fp8_unit(it));
    context.extend(context_of(&plan)?);
    context.extend(context_of(&json!({
        "kinds": kinds(product),
        "reused": product.m > candidate.value("columns") * product.pool(),
        "fp8_units": Vec::from_iter(units.map(|it| format!("{it:?}f"))),
        "elements": [],
        "polls_logits": false,
        // With int8, by a product in bf16.
        "multiplies_offsets": generator.arch().has("mma_k16")
            && formats.iter().all(|it| it.offset.is_none() || it.span() == GROUP_VALUES),
    }))?);
    // A twin serves steps of several widths, and is then compiled once.
    if plan.strands.is_some() {
        let title = product
            .to_string()
            .replacen(&format!(" m={}", product.m), "", 1);
        context.insert("title", &title);
    }
    let gemm = Gemm {
        generator,
        product,
        plan,
        context,
    };

    let mut passes = gemm.sorting()?;
    match gemm.plan.takes_over {
        true => passes.extend([gemm.apart()?, gemm.take_over()?]),
        false => passes.push(gemm.arrange()?),
    }
    let main = passes.len();
    passes.push(gemm.multiply(candidate)?);
    if gemm.plan.finishes {
        passes.push(gemm.finish()?);
    }
    if gemm.plan.hands_on {
        passes.push(gemm.apart()?);
    }
    let is_sorting_twin = gemm.plan.strands.is_some() && product.experts.is_some();
    Ok(Rendered {
        main,
        sorting: is_sorting_twin.then(|| Sorting {
            slots: product.used(),
            columns: candidate.value("columns"),
        }),
        scratch: gemm.plan.scratch(product),
        ..Rendered::new(candidate, passes)
    })
}

struct Gemm<'a> {
    generator: &'a Generator,
    product: &'a Product,
    plan: Plan,
    context: Context,
}

impl Gemm<'_> {
    /// What every pass takes to find its way in the scratch memory.
    fn signature(&self) -> Signature {
        (self.generator.signature())
            .integer(common::TOKENS, Type::SIGNED)
            .write(common::SCRATCH, Type::cuda("u8"))
    }

    /// Experts' biases are added where the expert is known, and the others once the sums are whole.
    fn take_results(&self, signature: Signature) -> Signature {
        let product = self.product;
        let signature = signature.when(product.experts.is_none(), |it| product.take_biases(it));
        (product.take_operands(signature)).when(!self.plan.hands_on, |it| product.take_outputs(it))
    }

    fn pass(&self, stem: &str, head: Head, context: Context, blocks: Extent) -> Result<Pass> {
        let stem = format!("product/gemm/{stem}");
        Ok(Pass::new(
            self.generator.kernel(&stem, head, context)?,
            blocks,
        ))
    }

    /// `sizeof(Runs)`.
    fn runs_bytes(&self) -> usize {
        (12 * self.product.pool() + 4).next_multiple_of(16)
    }

    /// The passes that give each expert its columns.
    fn sorting(&self) -> Result<Vec<Pass>> {
        let product = self.product;
        let pass = |routes: bool, sorts: bool| {
            let (name, threads, blocks) = match sorts {
                true => ("sort_tokens", SORT_THREADS, Extent::fixed(1)),
                false => (
                    "route_tokens",
                    ROUTE_THREADS,
                    Extent::chunked(1, ROUTE_THREADS / 32),
                ),
            };
            let signature = (self.signature().when(routes, |it| product.take_routes(it)))
                .when(routes && product.has_shared_expert(), |it| {
                    product.take_operands(it)
                });
            let shared = usize::from(routes) * 8 * threads + usize::from(sorts) * self.runs_bytes();
            let mut context = self.context.clone();
            context.insert("routes", &routes);
            context.insert("sorts", &sorts);
            let head = Head::new(name, threads, signature).shared(shared);
            Ok(Pass {
                only_apart: !routes && (self.plan.takes_over || self.plan.may_find_sorted),
                ..self.pass("sort", head, context, blocks)?
            })
        };
        match product.experts {
            None => Ok(Vec::new()),
            Some(_) if product.m <= FEW_TOKENS && !self.plan.takes_over => {
                Ok(vec![pass(true, true)?])
            }
            Some(_) => Ok(vec![pass(true, false)?, pass(false, true)?]),
        }
    }

    fn arrange(&self) -> Result<Pass> {
        let product = self.product;
        let signature =
            (product.take_input(self.signature())).when(product.norm, |it| it.float("epsilon"));
        let threads = (8 * product.steps().next_multiple_of(4)).min(MOST_ARRANGE_THREADS);
        let shared = match self.plan.scales_steps() {
            true => 16 * product.steps(),
            false => MOST_ARRANGE_THREADS / 4,
        };
        let head = Head::new("arrange", threads, signature).shared(shared);
        let blocks = Extent::chunked(product.inputs(), 1);
        self.pass("arrange", head, self.context.clone(), blocks)
    }

    fn take_over(&self) -> Result<Pass> {
        let shared = self.product.experts.map_or(0, |_| self.runs_bytes());
        let head = Head::new("take_over", TAKE_OVER_THREADS, self.signature()).shared(shared);
        let blocks = Extent {
            entries: self.product.used(),
            base: 1,
            ..Extent::chunked(1, TAKE_OVER_THREADS / 8)
        };
        self.pass("take_over", head, self.context.clone(), blocks)
    }

    /// What stands in for the other product of a pair.
    fn apart(&self) -> Result<Pass> {
        let signature = match self.plan.takes_over {
            true => self.product.take_input(self.signature()),
            false => self.product.take_outputs(self.signature()),
        };
        let head = Head::new("apart", APART_THREADS, signature);
        let blocks = Extent::chunked(self.product.used(), 1);
        Ok(Pass {
            only_apart: true,
            ..self.pass("apart", head, self.context.clone(), blocks)?
        })
    }

    fn multiply(&self, candidate: &Candidate) -> Result<Pass> {
        let (product, plan) = (self.product, &self.plan);
        let [threads, rows, columns, slices] =
            ["threads", "rows", "columns", "slices"].map(|name| candidate.value(name));
        let (mut context, mut row_blocks) = self.with_rows(rows)?;
        if plan.hands_on {
            // The next product reads whole steps.
            row_blocks = (product.matrices[0].n.next_multiple_of(STEP_VALUES)).div_ceil(rows);
            context.insert("row_blocks", &row_blocks);
        }
        context.insert("multiplies", &true);
        context.insert("results", &!plan.finishes);
        if plan.vectors && !plan.finishes && product.factors() == 1 {
            let operands = product.epilogue.operands_read(1).into_iter();
            let elements = operands.filter(|it| it["reach"] == "element");
            context.insert("elements", &Vec::from_iter(elements));
        }
        insert_core(self.generator, candidate, &mut context)?;

        let has_experts = product.experts.is_some();
        let signature = (product.take_scales(product.take_weights(self.signature())))
            .when(has_experts, |it| product.take_biases(it))
            .when(plan.strands.is_some() && !has_experts, |it| {
                it.integer("prefetch_mb", Type::SIGNED)
            })
            .when(!plan.finishes, |it| self.take_results(it));
        let (stem, threads, blocks) = match plan.persistent {
            true => (
                "persistent",
                threads + 128,
                Extent::fixed(candidate.value("blocks")),
            ),
            false => (
                "gemm",
                threads,
                by_entries(product, row_blocks * slices, columns),
            ),
        };
        let head = Head::new(product.kernel_name(), threads, signature)
            .shared(plan.shared_bytes(candidate, grid_words(&product.formats())));
        let mut pass = self.pass(stem, head, context, blocks)?;
        pass.source.resident = candidate.value("resident");
        Ok(pass)
    }

    fn finish(&self) -> Result<Pass> {
        let product = self.product;
        let rows = FINISH_THREADS * if product.m > FEW_TOKENS { 2 } else { 1 };
        let (mut context, row_blocks) = self.with_rows(rows)?;
        context.insert("results", &true);
        let signature =
            (self.signature()).when(product.experts.is_none(), |it| product.take_scales(it));
        let head = Head::new("finish", FINISH_THREADS, self.take_results(signature));
        self.pass("finish", head, context, Extent::chunked(row_blocks, 1))
    }

    /// The context of a pass whose blocks take `rows` each, and the number of them that cover a token.
    fn with_rows(&self, rows: usize) -> Result<(Context, usize)> {
        let parts = parts(self.product, rows);
        let row_blocks: usize = parts.iter().map(|part| part.blocks).sum();
        let mut context = self.context.clone();
        context.extend(context_of(
            &json!({ "rows": rows, "parts": parts, "row_blocks": row_blocks }),
        )?);
        Ok((context, row_blocks))
    }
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
