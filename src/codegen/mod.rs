//! Renders CUDA and WGSL source from specs and templates. Rust computes, and templates print.

mod balance;
mod candidate;
mod decoder;
mod dialect;
mod fp4;
mod fp8;
mod layout;
mod origins;
mod pace;
mod passes;
mod prune;
mod signature;
mod source;
mod support;
mod term;
mod wgsl;

use std::sync::Arc;

use serde::Serialize;
use tera::{Context, Delimiters, Tera};

use crate::error::{Error, Result};
use crate::spec::{Arch, Format, Specs};

pub use candidate::Candidate;
pub use decoder::grid_words;
pub use dialect::{Dialect, Helpers};
pub use fp4::{block_scale_field, round_to_fp4};
pub use fp8::{fp8_row_factor, fp8_unit, round_to_e4m3};
pub use layout::{GROUP_VALUES, Layout, STEP_VALUES, TILE_ROWS};
pub use pace::Pace;
pub use passes::{Extent, Pass, Rendered, Sorting, Workspace};
pub use signature::{Access, Parameter, Signature, Type, common};
pub use source::Source;
pub use support::{READ_BLOCK_BYTES, UNWRITTEN, repack_threads};
pub use wgsl::Binding;

/// The templates, ready to render for one architecture.
pub struct Generator {
    tera: Tera,
    arch: Arch,
    prelude: String,
    /// The user's templates, whose lines are marked.
    own_files: Vec<String>,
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
        let (templates, prelude) = match Dialect::of(arch) {
            Dialect::Cuda => (specs.templates().iter(), "prelude.cuh.tera"),
            Dialect::Wgsl => (specs.shaders().iter(), "prelude.wgsl.tera"),
        };
        let mut own_files = Vec::new();
        let prepared = templates.map(|(name, text)| match specs.own_template(arch, name) {
            Some(file) => {
                own_files.push(file.clone());
                (
                    name,
                    hide_tag_lines(&origins::mark(own_files.len() - 1, text)),
                )
            }
            None => (name, hide_tag_lines(text)),
        });
        tera.add_raw_templates(prepared).map_err(template_error)?;

        let mut generator = Self {
            tera,
            arch: arch.clone(),
            prelude: String::new(),
            own_files,
        };
        let features: serde_json::Map<_, _> = (arch.features.iter())
            .map(|feature| (feature.clone(), true.into()))
            .collect();
        let context = serde_json::json!({ "arch": arch.name, "features": features });
        generator.prelude = generator.render(prelude, &context_of(&context)?)? + "\n";
        Ok(generator)
    }

    pub fn prelude(&self) -> &str {
        &self.prelude
    }

    pub fn arch(&self) -> &Arch {
        &self.arch
    }

    pub fn dialect(&self) -> Dialect {
        Dialect::of(&self.arch)
    }

    /// An empty one, to add parameters to.
    pub fn signature(&self) -> Signature {
        Signature::new(self.dialect())
    }

    /// Empty for WGSL, whose kernels are timed from outside.
    pub fn stopwatch(&self) -> Result<String> {
        match self.dialect() {
            Dialect::Cuda => self.render("stopwatch.cuh.tera", &Context::new()),
            Dialect::Wgsl => Ok(String::new()),
        }
    }

    /// What the `layout` template needs to decode `formats`, and the kernel's [`Source::table`].
    pub fn decoders(&self, formats: &[Arc<Format>]) -> Result<(Context, Vec<u32>)> {
        match self.dialect() {
            Dialect::Cuda => {
                let mut context = context_of(&decoder::Decoders::new(formats))?;
                context.insert("has_fp8", &self.arch.has("fp8"));
                Ok((context, Vec::new()))
            }
            Dialect::Wgsl => self.wgsl_decoders(formats),
        }
    }

    pub fn render(&self, template: &str, context: &Context) -> Result<String> {
        Ok(origins::unmark(self.render_part(template, context)?, &self.own_files).0)
    }

    /// For the context of another template, which needs its marks.
    pub fn render_part(&self, template: &str, context: &Context) -> Result<String> {
        self.tera.render(template, context).map_err(template_error)
    }

    /// Renders a whole kernel from the dialect's template of that `stem`, which also sees `name`,
    /// `threads`, `shared_bytes` and CUDA's list of `parameters`.
    pub fn kernel(&self, stem: &str, head: Head, mut context: Context) -> Result<Source> {
        let (template, parameters) = (self.dialect().template(stem), head.signature.cuda_list());
        context.insert("name", &head.name);
        context.insert("threads", &head.threads);
        context.insert("shared_bytes", &head.shared_bytes);
        context.insert("parameters", &parameters);
        let (body, origins) =
            origins::unmark(self.render_part(&template, &context)?, &self.own_files);
        if self.dialect() == Dialect::Cuda && !body.contains(&format!("({parameters}) {{\n")) {
            return Err(Error::Compile(format!(
                "the kernel of {template} must take `({{{{ parameters }}}})`; start again from kgen's own"
            )));
        }
        Ok(Source {
            body,
            origins,
            prelude: self.prelude.clone(),
            entry_points: vec![head.name.clone()],
            name: head.name,
            signature: head.signature,
            threads: head.threads as u32,
            shared_bytes: head.shared_bytes,
            resident: 1,
            table: head.table,
            label: None,
        })
    }
}

/// What a launch must know of a kernel.
pub struct Head {
    name: String,
    threads: usize,
    signature: Signature,
    shared_bytes: usize,
    pub table: Vec<u32>,
}

impl Head {
    pub fn new(name: impl Into<String>, threads: usize, signature: Signature) -> Self {
        Self {
            name: name.into(),
            threads,
            signature,
            shared_bytes: 0,
            table: Vec::new(),
        }
    }

    pub fn shared(self, shared_bytes: usize) -> Self {
        Self {
            shared_bytes,
            ..self
        }
    }
}

pub fn context_of(values: &impl Serialize) -> Result<Context> {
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
