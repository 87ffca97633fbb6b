//! A product's shaders as files, with a manifest that says how to bind and dispatch them.

use serde_json::{Value, json};

use super::context::variant_of;
use super::{Dtype, Product, export_name};
use crate::codegen::{Candidate, Generator, Layout, Source, repack_threads};
use crate::error::{Error, Result};
use crate::spec::Kind;
use crate::tune::Problem;

impl Generator {
    /// The names and texts of the files. `product` is a bare operation in one format.
    pub fn export_wgsl(
        &self,
        product: &Product,
        candidate: &Candidate,
    ) -> Result<Vec<(String, String)>> {
        if variant_of(candidate).kind == Kind::Gemm {
            return Err(Error::Usage(format!(
                "a manifest cannot describe the passes of {candidate}, which is a gemm; choose a \
                 matvec with --variant wgsl_tile"
            )));
        }
        let (name, source) = (
            export_name(product, Dtype::F32),
            product.render(self, candidate)?,
        );
        let (matrix, k) = (&product.matrices[0], product.k);
        let mut files = Vec::new();
        let mut describe = |suffix: &str, kernel: &Source, blocks: usize| {
            let file = format!("{name}{suffix}.wgsl");
            files.push((file.clone(), kernel.to_module()));
            description(&file, kernel, blocks)
        };
        let repack = self.repack(&matrix.format)?;
        let repack_blocks = repack_threads(matrix.n, k) / repack.threads as usize;
        let repack = describe("_repack", &repack, repack_blocks);
        let mut passes = Vec::new();
        for (index, pass) in source.passes.iter().enumerate() {
            let suffix = match index == source.main {
                true => String::new(),
                false => format!("_{}", pass.source.name),
            };
            passes.push(describe(&suffix, &pass.source, pass.blocks.per_chunk));
        }
        let manifest = json!({
            "version": 1,
            "product": product.to_string(),
            "variant": candidate.to_string(),
            "arch": self.arch().name,
            "n": matrix.n,
            "k": k,
            "block_bytes": matrix.format.row_bytes(k).map(|row| matrix.n * row),
            "weight_bytes": Layout::new(&matrix.format).matrix_bytes(matrix.n, k),
            "most_tokens": (product.m == 1).then_some(1),
            "chunk_tokens": source.scratch.chunk,
            "chunk_scratch_bytes": source.scratch.per_chunk,
            "repack": repack,
            "passes": passes,
        });
        files.push((format!("{name}.json"), format!("{manifest:#}\n")));
        Ok(files)
    }
}

fn description(file: &str, kernel: &Source, workgroups: usize) -> Value {
    let fields = kernel.signature.parameters.iter().map(|it| it.field());
    let arrays = (kernel.signature.arrays()).map(|it| (it.name.as_str(), it.is_written()));
    let table = (!kernel.table.is_empty()).then_some(("table", false));
    let binding = |((name, written), binding): (_, u32)| json!({ "binding": binding, "name": name, "written": written });
    json!({
        "file": file,
        "entry_point": kernel.name,
        "workgroups": workgroups,
        "arguments": Vec::from_iter(["first_block".to_owned()].into_iter().chain(fields)),
        "bindings": Vec::from_iter(arrays.chain(table).zip(1..).map(binding)),
        "table": kernel.table,
    })
}
