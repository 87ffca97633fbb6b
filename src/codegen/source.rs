//! One rendered kernel.

use super::Signature;
use super::origins::Origins;

/// The compiler gets `prelude` followed by `body`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Source {
    /// The name of its one `extern "C"` kernel.
    pub name: String,
    /// The hardware primitives, which the emulator replaces.
    pub prelude: String,
    pub body: String,
    pub origins: Origins,
    pub signature: Signature,
    pub threads: u32,
    /// All its shared memory, which `shared_memory<T>()` gives.
    pub shared_bytes: usize,
    /// Blocks whose shared memory a multiprocessor must hold at once.
    pub resident: usize,
    /// In WGSL, the functions that run one after another, each on all the blocks.
    pub entry_points: Vec<String>,
    /// In WGSL, the constants behind `load_table(i)`. Some drivers would copy a shader's own arrays
    /// into every thread.
    pub table: Vec<u32>,
    /// Its problem and its candidate, for timelines. Without them it goes by its name.
    pub label: Option<(String, String)>,
}

impl Source {
    /// A CUDA kernel that no template made, to be launched with bare words.
    #[cfg(test)]
    pub fn handwritten(
        name: &str,
        prelude: String,
        body: String,
        [threads, shared_bytes]: [usize; 2],
    ) -> Self {
        Self {
            name: name.into(),
            prelude,
            body,
            origins: Origins::new(),
            signature: Signature::new(super::Dialect::Cuda),
            threads: threads as u32,
            shared_bytes,
            resident: 1,
            entry_points: Vec::new(),
            table: Vec::new(),
            label: None,
        }
    }

    pub fn title(&self) -> (&str, &str) {
        (self.label.as_ref()).map_or((&self.name, ""), |(problem, candidate)| {
            (problem, candidate)
        })
    }

    /// The same kernel, with a first parameter through which it reports its times. `stopwatch` comes
    /// from [`super::Generator::stopwatch`].
    pub fn with_stopwatch(&self, stopwatch: &str) -> Self {
        let list = self.signature.cuda_list();
        let opening = format!("{list}) {{\n");
        let (helpers, kernel) = self.body.rsplit_once(&opening).unwrap_or_default();
        let kernel = kernel.replace("await_inputs();", "await_inputs(), stopwatch.ready();");
        Self {
            body: format!(
                "{stopwatch}{helpers}u64* times,{opening}  Stopwatch stopwatch(times);\n{kernel}"
            ),
            origins: Origins::new(),
            ..self.clone()
        }
    }
}
