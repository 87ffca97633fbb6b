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

    /// A compiler's `log`, with the templates' lines in place of those of `file`, which holds
    /// `preamble` and then the body.
    pub fn cite(&self, log: &str, file: &str, preamble: &str) -> String {
        let before = preamble.matches('\n').count();
        let cited = |message: &str| {
            let (start, place) = message.split_once(file)?;
            let place = place.strip_prefix(['(', ':'])?;
            let rest = place.trim_start_matches(|it: char| it.is_ascii_digit());
            let generated: usize = place[..place.len() - rest.len()].parse().ok()?;
            let line = generated.checked_sub(before)?;
            // What remains of `(LINE)` or of `:LINE:COLUMN`.
            let rest = rest.trim_start_matches(|it: char| it.is_ascii_digit() || ":)".contains(it));
            let message = match self.origins.get(&line) {
                Some(origin) => format!("{start}{origin} (generated line {generated}):{rest}"),
                None => message.into(),
            };
            let lacks_end = rest.contains("expected") && rest.contains(';');
            Some(match self.unfinished_before(line).filter(|_| lacks_end) {
                Some(origin) => format!("{origin}: a `;` may be missing here\n{message}"),
                None => message,
            })
        };
        let lines = log.lines().map(|it| cited(it).unwrap_or_else(|| it.into()));
        Vec::from_iter(lines).join("\n")
    }

    /// Compilers miss a `;` only at the next word, which is mostly on a later line.
    fn unfinished_before(&self, line: usize) -> Option<&String> {
        let code = (self.body.lines()).map(|it| it.split("//").next().unwrap_or_default().trim());
        let (text, number) = (code.zip(1..line))
            .filter(|(it, _)| !it.is_empty() && !it.starts_with('#'))
            .last()?;
        // A brace is suspect only where it ends a template.
        let is_finished = text.ends_with([';', '{', ','])
            || text.ends_with('}') && self.origins.contains_key(&line);
        self.origins.get(&number).filter(|_| !is_finished)
    }
}
