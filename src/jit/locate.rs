//! Finds an NVRTC whose cubins the driver can load, or installs NVIDIA's wheel into the cache.
//!
//! cudarc asks the system's loader for NVRTC by name: `libnvrtc.so`, then `.so.13`, then `.so.12`.
//! A library that is open already answers to its versioned name, so opening one chooses it, unless
//! the loader knows an earlier name. Only the version that cudarc reports is therefore trusted.

use std::error::Error as _;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::OnceLock;
use std::{env, fs, mem};

use libloading::Library;

use super::CompilerOptions;
use super::nvrtc::Nvrtc;
use crate::error::{Error, Result};
use crate::report::Report;

const PYTHON: &str = if cfg!(windows) { "python" } else { "python3" };

/// Where the system's loader looks, and the name that cudarc asks it for first.
pub const LOADER_VARIABLE: &str = if cfg!(windows) {
    "PATH"
} else {
    "LD_LIBRARY_PATH"
};
const FIRST_NAME: &str = if cfg!(windows) {
    "nvrtc.dll"
} else {
    "libnvrtc.so"
};

const PARTIAL_FOLDER: &str = "nvrtc.partial";

/// The library that this process opened.
static CHOSEN: OnceLock<PathBuf> = OnceLock::new();

/// cudarc does not know the name that NVRTC 12 has on Windows.
const OLDEST_MAJOR: u32 = if cfg!(windows) { 13 } else { 12 };

/// A major version of NVRTC, and the wheel that kgen installs for it.
struct Release {
    major: u32,
    package: &'static str,
    version: &'static str,
    /// The wheel's folder under `nvidia/`.
    folder: &'static str,
}

/// Newest first.
const RELEASES: [Release; 2] = [
    Release {
        major: 13,
        package: "nvidia-cuda-nvrtc",
        version: "13.0.88",
        folder: "cu13",
    },
    Release {
        major: 12,
        package: "nvidia-cuda-nvrtc-cu12",
        version: "12.9.86",
        folder: "cuda_nvrtc",
    },
];

pub fn find_or_install(options: &CompilerOptions, report: &dyn Report) -> Result<Nvrtc> {
    // A driver loads the cubins of its own major version and of older ones.
    let newest = options.driver_major.unwrap_or(u32::MAX);
    let chosen = choose(newest, options, report)?;
    CHOSEN.get_or_init(|| chosen.clone());
    let got = match Nvrtc::bind() {
        Ok(Nvrtc {
            version: (major, minor),
        }) if major > newest => {
            format!("NVRTC {major}.{minor}, which is too new for a driver of CUDA {newest}")
        }
        Ok(Nvrtc {
            version: (major, minor),
        }) if major < OLDEST_MAJOR => {
            format!("NVRTC {major}.{minor}, which is too old for kgen")
        }
        Ok(nvrtc) => return Ok(nvrtc),
        Err(got) => got,
    };
    Err(Error::Compile(format!(
        "kgen chose {}, but the system's loader gave {got}\n\
         Link to the chosen library as {FIRST_NAME}, in a folder at the front of {LOADER_VARIABLE}.",
        chosen.display()
    )))
}

/// Gives the folder of the pinned NVRTC, in which the loader would find it before any other. `None` if
/// this process uses it already.
pub fn install_pinned(options: &CompilerOptions, report: &dyn Report) -> Result<Option<PathBuf>> {
    let newest = options.driver_major.unwrap_or(u32::MAX);
    let Some(release) = RELEASES.iter().find(|it| it.major <= newest) else {
        return Ok(None);
    };
    let root = release.root_in(&options.cache);
    if CHOSEN.get().is_some_and(|it| it.starts_with(&root)) {
        return Ok(None);
    }
    let library = match release.load_from(&root) {
        Ok(library) => library,
        Err(_) if options.offline => {
            let message = format!("--offline forbids downloading {}", release.requirement());
            return Err(Error::Download(message));
        }
        Err(_) => release.install(&options.cache, report)?,
    };
    let link = library.with_file_name(FIRST_NAME);
    if !link.exists() {
        fs::hard_link(&library, &link).map_err(Error::io("create", &link))?;
    }
    Ok(library.parent().map(Path::to_owned))
}

/// Whether `folder` has the name of an installation, and holds nothing but the parts of a wheel.
pub fn is_installation(folder: &Path) -> bool {
    let is_target = |it: &Release| folder.ends_with(it.target_in(Path::new("")));
    let is_wheels = |it: fs::DirEntry| {
        let name = it.file_name().to_string_lossy().into_owned();
        name == "nvidia" || name.starts_with("nvidia_cuda_nvrtc")
    };
    (folder.ends_with(PARTIAL_FOLDER) || RELEASES.iter().any(is_target))
        && fs::read_dir(folder).is_ok_and(|entries| entries.flatten().all(is_wheels))
}

/// Opens the NVRTC that cudarc should take, and gives its path or name.
fn choose(newest: u32, options: &CompilerOptions, report: &dyn Report) -> Result<PathBuf> {
    let suits = |release: &&Release| (OLDEST_MAJOR..=newest).contains(&release.major);
    let usable: Vec<_> = RELEASES.iter().filter(suits).collect();
    let Some(wanted) = usable.first() else {
        return Err(Error::Device(format!(
            "no NVRTC suits a driver of CUDA {newest}; update the NVIDIA driver"
        )));
    };

    let mut tried = String::new();
    for release in &usable {
        let mut roots = toolkits();
        roots.push(release.root_in(&options.cache));
        match release.find(&roots) {
            Ok(library) => return Ok(library),
            Err(places) => tried += &places,
        }
    }
    let missing = |reason: String| {
        Error::Compile(format!(
            "NVRTC, the CUDA compiler library, was not found, and {reason}\nTried:\n{tried}\
             Set CUDA_HOME to a CUDA {} toolkit, or install the library with:\n  \
             {PYTHON} -m pip install --target \"{}\" {}",
            wanted.major,
            wanted.target_in(&options.cache).display(),
            wanted.requirement(),
        ))
    };
    if options.offline {
        return Err(missing(
            "--offline forbids downloading it, as does use as a library".into(),
        ));
    }
    wanted
        .install(&options.cache, report)
        .map_err(|error| missing(format!("installing it failed: {error}")))
}

pub(super) fn toolkits() -> Vec<PathBuf> {
    let named = ["CUDA_HOME", "CUDA_PATH"]
        .into_iter()
        .filter_map(env::var_os)
        .filter(|root| !root.is_empty());
    let usual = cfg!(unix).then(|| "/usr/local/cuda".into());
    named.chain(usual).map(PathBuf::from).collect()
}

/// Opens `library`, a path or a name, for the life of the process. NVRTC asks the loader for its
/// `builtins` by name, which outside the loader's path works only if they are open already.
fn open(library: PathBuf, builtins: Option<PathBuf>) -> Result<PathBuf, String> {
    let reason = |error: libloading::Error| error.source().unwrap_or(&error).to_string();
    // SAFETY: NVIDIA's libraries ask nothing of whoever loads them, and the symbol is not used.
    unsafe {
        let builtins = builtins
            .map(|path| Library::new(path))
            .transpose()
            .map_err(reason)?;
        let nvrtc = Library::new(&library).map_err(reason)?;
        nvrtc.get::<*const ()>("nvrtcGetCUBIN").map_err(reason)?;
        mem::forget((builtins, nvrtc));
    }
    Ok(library)
}

impl Release {
    fn requirement(&self) -> String {
        format!("{}=={}", self.package, self.version)
    }

    /// Where pip puts the wheel.
    fn target_in(&self, cache: &Path) -> PathBuf {
        cache.join(format!("nvrtc-{}", self.version))
    }

    /// The part of the wheel that is laid out as a toolkit is.
    fn root_in(&self, cache: &Path) -> PathBuf {
        self.target_in(cache).join("nvidia").join(self.folder)
    }

    fn file_name(&self) -> String {
        if cfg!(windows) {
            format!("nvrtc64_{}0_0.dll", self.major)
        } else {
            format!("libnvrtc.so.{}", self.major)
        }
    }

    /// Fails with a line for each place that it tried.
    fn find(&self, roots: &[PathBuf]) -> Result<PathBuf, String> {
        let mut tried = match open(self.file_name().into(), None) {
            Ok(library) => return Ok(library),
            Err(reason) => format!("  the loader's path: {reason}\n"),
        };
        for root in roots {
            match self.load_from(root) {
                Ok(library) => return Ok(library),
                Err(reason) => tried += &format!("  {}: {reason}\n", root.display()),
            }
        }
        Err(tried)
    }

    fn load_from(&self, root: &Path) -> Result<PathBuf, String> {
        let name = self.file_name();
        let folder = ["lib64", "lib", "bin/x64", "bin/x86_64", "bin"]
            .into_iter()
            .map(|folder| root.join(folder))
            .find(|folder| folder.join(&name).is_file())
            .ok_or_else(|| format!("no {name}"))?;
        // Their name holds the minor version, which is not known yet.
        let prefix = if cfg!(windows) {
            format!("nvrtc-builtins64_{}", self.major)
        } else {
            format!("libnvrtc-builtins.so.{}", self.major)
        };
        let builtins = fs::read_dir(&folder)
            .map_err(|error| error.to_string())?
            .flatten()
            .find(|file| file.file_name().to_string_lossy().starts_with(&prefix))
            .ok_or_else(|| format!("no {prefix}*"))?;
        open(folder.join(name), Some(builtins.path()))
    }

    fn install(&self, cache: &Path, report: &dyn Report) -> Result<PathBuf> {
        fs::create_dir_all(cache).map_err(Error::io("create", cache))?;
        let lock_path = cache.join("nvrtc.lock");
        let lock = fs::File::create(&lock_path).map_err(Error::io("create", &lock_path))?;
        let target = self.target_in(cache);
        report.note(&format!(
            "installing NVRTC, the CUDA compiler library: {} (90 MB) into {}",
            self.requirement(),
            target.display()
        ));
        lock.lock().map_err(Error::io("lock", &lock_path))?;
        // Whoever held the lock before may have done the work.
        if let Ok(library) = self.load_from(&self.root_in(cache)) {
            return Ok(library);
        }

        // An interrupted or damaged installation may have left either folder.
        let partial = cache.join(PARTIAL_FOLDER);
        for folder in [&partial, &target] {
            if is_installation(folder) {
                fs::remove_dir_all(folder).map_err(Error::io("remove", folder))?;
            } else if folder.exists() {
                return Err(Error::Download(format!(
                    "{} holds files that are not kgen's; move it, or choose another KGEN_CACHE",
                    folder.display()
                )));
            }
        }
        self.run_pip(&partial)?;
        fs::rename(&partial, &target).map_err(Error::io("create", &target))?;
        self.load_from(&self.root_in(cache))
            .map_err(Error::Download)
    }

    /// pip follows the user's own settings for indexes, proxies and certificates.
    fn run_pip(&self, target: &Path) -> Result<()> {
        let output = Command::new(PYTHON)
            .args(["-m", "pip", "install", "--quiet", "--no-input", "--no-deps"])
            .args(["--no-user", "--only-binary=:all:"])
            .args(["--disable-pip-version-check", "--target"])
            .arg(target)
            .arg(self.requirement())
            .stdin(Stdio::null())
            .output()
            .map_err(|error| {
                Error::Download(format!(
                    "that needs {PYTHON} with pip, which did not start: {error}"
                ))
            })?;
        if output.status.success() {
            return Ok(());
        }
        let complaint = String::from_utf8_lossy(&output.stderr);
        Err(Error::Download(format!(
            "`{PYTHON} -m pip` said: {}",
            complaint.trim()
        )))
    }
}
