//! Builds the runtime and the kernels with the host's C++ compiler, as shared objects that are
//! cached.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Arc, Mutex, OnceLock, PoisonError};
use std::{env, fs};

use libloading::Library;

use crate::codegen::Source;
use crate::error::{Error, Result};
use crate::jit::{cache_limit, digest, mark_used, trim_cache};
use crate::whole_file::write_unsynced;

/// `runtime.cpp` comes first, since it shows the folder to be kgen's.
const FILES: [(&str, &str); 5] = [
    ("runtime.cpp", include_str!("runtime.cpp")),
    ("prelude.h", include_str!("prelude.h")),
    ("fiber.h", include_str!("fiber.h")),
    ("tensor_cores.h", include_str!("tensor_cores.h")),
    ("arithmetic.h", include_str!("arithmetic.h")),
];

const COMMON_FLAGS: &str = "-std=c++17 -shared -fPIC -pipe -w -fvisibility=hidden -fno-plt \
    -fno-exceptions -ffp-contract=off -fno-math-errno -fno-strict-aliasing";

/// A fortified `siglongjmp` refuses to leave a fiber's stack.
const RUNTIME_FLAGS: &str = "-O2 -U_FORTIFY_SOURCE -fno-semantic-interposition";

const KERNEL_FLAGS: &str = "-O1 -fno-asynchronous-unwind-tables -fno-stack-protector \
    -fsanitize=alignment -fsanitize-undefined-trap-on-error";

pub struct Toolchain {
    /// The compiler, as `CXX` names it, and the flags that all compiles share.
    command: String,
    /// Named for all that its contents depend on, but for the kernels' bodies.
    folder: PathBuf,
    pub version: String,
    /// Stays loaded, since it handles the process's signals.
    pub runtime: Library,
    /// Threads that want the same object at once take turns, so that only one of them builds it.
    turns: Mutex<HashMap<PathBuf, Arc<Mutex<()>>>>,
}

impl Toolchain {
    pub fn get(cache: &Path) -> Result<&'static Self> {
        static TOOLCHAIN: OnceLock<Result<Toolchain>> = OnceLock::new();
        let toolchain = TOOLCHAIN.get_or_init(|| Self::new(cache)).as_ref();
        toolchain.map_err(|error| Error::Compile(error.to_string()))
    }

    fn new(cache: &Path) -> Result<Self> {
        trim_cache(cache, cache_limit()?);
        let compiler = env::var("CXX").unwrap_or_else(|_| "c++".into());
        let version = run(command(&compiler).arg("--version"))?;
        let shared_command = format!("{compiler} {COMMON_FLAGS} {}", processor_flags());

        // Kernels find the runtime by its full path, so that is part of the key.
        let root = std::path::absolute(cache.join("emulator")).map_err(Error::io("find", cache))?;
        let root_name = root.to_string_lossy();
        let mut parts = vec![&*version, &shared_command, &root_name];
        parts.extend([RUNTIME_FLAGS, KERNEL_FLAGS]);
        parts.extend(FILES.map(|(_, text)| text));
        let parts: Vec<_> = parts.into_iter().map(str::as_bytes).collect();
        let folder = root.join(digest(&parts));

        let runtime = folder.join("runtime.so");
        if !runtime.exists() {
            for (name, text) in FILES {
                write_unsynced(&folder.join(name), text.as_bytes())?;
            }
            let mut compile = command(&format!("{shared_command} {RUNTIME_FLAGS}"));
            build(compile.arg(folder.join("runtime.cpp")), &runtime)?;
        }
        Ok(Self {
            command: shared_command,
            folder,
            version: version.lines().next().unwrap_or_default().into(),
            runtime: open(&runtime)?,
            turns: Mutex::default(),
        })
    }

    /// The body is kept beside its object, and errors name that file's lines or a user's template's.
    pub fn load(&self, source: &Source) -> Result<Library> {
        let text = format!("{}\nEXPORT_KERNEL({})\n", source.body, source.name);
        let stem = format!("{:.100}-{}", source.name, digest(&[text.as_bytes()]));
        let object = self.folder.join(stem + ".so");
        let turn = Arc::clone(
            self.turns
                .lock()
                .unwrap_or_else(PoisonError::into_inner)
                .entry(object.clone())
                .or_default(),
        );
        let _turn = turn.lock().unwrap_or_else(PoisonError::into_inner);
        if !object.exists() {
            let file = object.with_extension("cpp");
            write_unsynced(&file, text.as_bytes())?;
            let mut compile = command(&format!("{} {KERNEL_FLAGS}", self.command));
            compile.arg("-include").arg(self.folder.join("prelude.h"));
            compile.arg(&file).arg(self.folder.join("runtime.so"));
            // The process has the C library already, and linking it takes longer than compiling.
            compile.args(cfg!(target_os = "linux").then_some("-nostdlib"));
            build(&mut compile, &object).map_err(|error| {
                Error::Compile(source.cite(&error.to_string(), &file.to_string_lossy(), ""))
            })?;
        }
        mark_used(&object);
        open(&object)
    }
}

/// Makes `fmaf` one instruction rather than a call.
fn processor_flags() -> &'static str {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("fma") {
        return "-mfma";
    }
    ""
}

fn command(line: &str) -> Command {
    let mut words = line.split_whitespace();
    let mut command = Command::new(words.next().unwrap_or_default());
    command.args(words);
    command
}

fn run(command: &mut Command) -> Result<String> {
    let output = command.output().map_err(|error| {
        Error::Compile(format!(
            "the emulator needs a C++ compiler, and {:?} did not start ({error}); \
             install g++ or clang, or set CXX",
            command.get_program()
        ))
    })?;
    if !output.status.success() {
        let log = String::from_utf8_lossy(&output.stderr);
        return Err(Error::Compile(format!(
            "{:?} failed:\n{log}",
            command.get_program()
        )));
    }
    Ok(String::from_utf8_lossy(&output.stdout).into())
}

/// The object appears by a rename, so another process never loads a part of it.
fn build(compile: &mut Command, object: &Path) -> Result<()> {
    let partial = object.with_extension(format!("{}.partial", std::process::id()));
    run(compile.arg("-o").arg(&partial))?;
    fs::rename(&partial, object).map_err(Error::io("create", object))
}

fn open(object: &Path) -> Result<Library> {
    // SAFETY: the object is the runtime or a kernel, whose initialisers ask nothing of the caller.
    unsafe { Library::new(object) }
        .map_err(|error| Error::Compile(format!("cannot load {}: {error:?}", object.display())))
}
