//! Renders CUDA and WGSL source from specs and templates. Rust computes, and templates print.

mod attention;
mod decoder;
mod delta_net;
mod export;
mod fp4;
mod gemm;
mod handover;
mod layout;
mod matvec;
mod pace;
mod passes;
mod problem;
mod product;
mod support;
mod wgsl;

use serde::Serialize;
use tera::{Context, Delimiters, Tera};

use crate::error::{Error, Result};
use crate::spec::{Arch, Specs};

pub use attention::{AttentionShape, GateShape, KvType, PAGE};
pub use delta_net::{DeltaNetShape, MOST_DRAFTS};
pub use fp4::{block_scale_field, round_to_fp4};
pub use gemm::prefill_scratch;
pub use handover::REMEMBERED_ROWS;
pub use layout::{Layout, TILE_ROWS};
pub use pace::Pace;
pub use passes::{Extent, Pass, ProductSource};
pub use problem::{ExpertShape, MatrixShape, Product, Router, RoutingInput};
pub use product::{Candidate, MOST_SLOTS};
pub use support::{
    READ_BLOCK_BYTES, SAMPLE_PHASES, SAMPLE_ROW_BYTES, repack_threads, sample_blocks,
};
pub use wgsl::{Binding, Interface, Kind};

/// One rendered kernel. The compiler gets `prelude` followed by `body`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Source {
    /// The name of its one `extern "C"` kernel.
    pub name: String,
    /// The hardware primitives, which the emulator replaces.
    pub prelude: String,
    pub body: String,
    pub threads: u32,
    /// All its shared memory, which `shared_memory<T>()` gives.
    pub shared_bytes: usize,
    /// Blocks whose shared memory a multiprocessor must hold at once.
    pub resident: usize,
}

impl Source {
    /// A product's problem and candidate, which its first lines give; else the kernel's name.
    pub fn title(&self) -> (&str, &str) {
        let mut lines = self.body.lines().map(|line| line.trim_start_matches("// "));
        let (problem, candidate) = (
            lines.next().unwrap_or_default(),
            lines.next().unwrap_or_default(),
        );
        match candidate
            .split_once(':')
            .filter(|_| problem.contains(" m="))
        {
            Some((candidate, _)) => (problem, candidate),
            None => (&self.name, ""),
        }
    }

    /// The same kernel, with a first parameter through which it reports its times. `stopwatch` comes
    /// from [`Generator::stopwatch`].
    pub fn with_stopwatch(&self, stopwatch: &str) -> Self {
        let opening = format!(") {}(", self.name);
        let (helpers, kernel) = self.body.rsplit_once(&opening).unwrap_or_default();
        let kernel = (kernel.replacen(") {\n", ") {\n  Stopwatch stopwatch(times);\n", 1))
            .replace("await_inputs();", "await_inputs(), stopwatch.ready();");
        Self {
            body: format!("{stopwatch}{helpers}{opening}u64* times, {kernel}"),
            ..self.clone()
        }
    }

    /// The names of the kernel's parameters, in order. The template alone decides them.
    pub fn parameters(&self) -> Vec<String> {
        if self.is_wgsl() {
            let declared = Interface::of(self).unwrap_or_default().parameters;
            return declared.into_iter().map(|it| it.name).collect();
        }
        let list = (self.body.rsplit_once(&format!(") {}(", self.name)))
            .and_then(|(_, rest)| rest.split_once(')'))
            .map_or("", |(list, _)| list);
        (list
            .split(',')
            .filter_map(|it| it.split_whitespace().last()))
        .map(str::to_owned)
        .collect()
    }
}

/// The templates, ready to render for one architecture.
pub struct Generator {
    tera: Tera,
    arch: Arch,
    prelude: String,
}

impl Generator {
    pub fn new(specs: &Specs, arch: &Arch) -> Result<Self> {
        let mut tera = Tera::new();
        // PTX operand lists begin with `{%`.
        let delimiters = Delimiters {
            block_start: "<%".into(),
            block_end: "%>".into(),
            ..Delimiters::default()
        };
        tera.set_delimiters(delimiters).map_err(template_error)?;
        let (templates, prelude) = match arch.is_wgsl() {
            true => (specs.shaders().iter(), "prelude.wgsl.tera"),
            false => (specs.templates().iter(), "prelude.cuh.tera"),
        };
        tera.add_raw_templates(templates.map(|(name, text)| (name, hide_tag_lines(text))))
            .map_err(template_error)?;

        let mut generator = Self {
            tera,
            arch: arch.clone(),
            prelude: String::new(),
        };
        let features: serde_json::Map<_, _> = (arch.features.iter())
            .map(|feature| (feature.clone(), true.into()))
            .collect();
        let context = serde_json::json!({ "arch": arch.name, "features": features });
        generator.prelude = generator.render(prelude, &context_of(&context)?)? + "\n";
        Ok(generator)
    }

    #[cfg(test)]
    pub fn prelude(&self) -> &str {
        &self.prelude
    }

    pub fn arch(&self) -> &Arch {
        &self.arch
    }

    /// Empty for WGSL, whose kernels are timed from outside.
    pub fn stopwatch(&self) -> Result<String> {
        if self.is_wgsl() {
            return Ok(String::new());
        }
        self.render("stopwatch.cuh.tera", &Context::new())
    }

    fn render(&self, template: &str, context: &Context) -> Result<String> {
        self.tera.render(template, context).map_err(template_error)
    }

    /// Renders a whole kernel. Its template also sees `name`, `threads` and `shared_bytes`.
    fn kernel(&self, template: &str, head: Head, mut context: Context) -> Result<Source> {
        context.extend(context_of(&head)?);
        Ok(Source {
            body: self.render(template, &context)?,
            prelude: self.prelude.clone(),
            name: head.name,
            threads: head.threads as u32,
            shared_bytes: head.shared_bytes,
            resident: 1,
        })
    }
}

/// What a launch must know of a kernel.
#[derive(Serialize)]
struct Head {
    name: String,
    threads: usize,
    shared_bytes: usize,
}

fn context_of(values: &impl Serialize) -> Result<Context> {
    Context::from_serialize(values).map_err(template_error)
}

fn template_error(error: tera::Error) -> Error {
    Error::Compile(format!("a template is at fault: {error}"))
}

/// Makes a line that holds only a tag leave nothing behind. Its line break moves inside the tag, so
/// that errors keep their line numbers.
fn hide_tag_lines(template: &str) -> String {
    let hide = |line: &str| match line.trim().strip_suffix("%>") {
        Some(tag) if tag.starts_with("<%") && !tag.contains("%>") => format!("{tag}\n%>"),
        _ => format!("{line}\n"),
    };
    template.lines().map(hide).collect()
}
