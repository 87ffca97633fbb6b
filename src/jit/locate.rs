//! Finds an NVRTC that knows the card, and whose cubins the driver can load.

use std::env;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use super::CompilerOptions;
use super::nvrtc::Nvrtc;
use super::release::{PYTHON, RELEASES, Release};
use crate::error::{Error, Result};
use crate::report::Report;

/// Names the toolkit that comes before all others.
pub const HOME_VARIABLE: &str = "CUDA_HOME";

/// The first library that this process took.
static CHOSEN: OnceLock<PathBuf> = OnceLock::new();

/// The folders `nvidia` of the Python environment that kgen is installed in.
static WHEELS: OnceLock<Vec<PathBuf>> = OnceLock::new();

#[cfg(feature = "python")]
pub fn look_among_wheels(folders: Vec<PathBuf>) {
    WHEELS.get_or_init(|| folders);
}

/// Installs the pinned release if no other suits.
pub fn find_or_install(options: &CompilerOptions, report: &dyn Report) -> Result<Nvrtc> {
    let mut search = Search {
        options,
        tried: String::new(),
        refusal: None,
    };
    let nvrtc = match search.run() {
        Some(nvrtc) => nvrtc,
        None => search.install(report)?,
    };
    if let Some(refusal) = search.refusal {
        report.note(&format!("{refusal}, so kgen takes {nvrtc}"));
    }
    CHOSEN.get_or_init(|| nvrtc.path.clone());
    Ok(nvrtc)
}

/// Gives the pinned NVRTC's folder, as a value for [`HOME_VARIABLE`]. `None` if this process uses it already.
pub fn install_pinned(options: &CompilerOptions, report: &dyn Report) -> Result<Option<PathBuf>> {
    let Some(release) = loadable(options).next() else {
        return Ok(None);
    };
    let root = release.root_in(&options.cache);
    if CHOSEN.get().is_some_and(|it| it.starts_with(&root)) {
        return Ok(None);
    }
    if release.open_in(&root).is_err() {
        if options.offline {
            let message = format!("--offline forbids downloading {}", release.requirement());
            return Err(Error::Download(message));
        }
        release.install(&options.cache, report)?;
    }
    Ok(Some(root))
}

/// Newest first. A driver loads the cubins of its own major version and of older ones.
fn loadable(options: &CompilerOptions) -> impl Iterator<Item = &'static Release> + use<> {
    let newest = options.driver_major.unwrap_or(u32::MAX);
    RELEASES.iter().filter(move |it| it.major <= newest)
}

fn named_toolkits() -> impl Iterator<Item = PathBuf> {
    let roots = [HOME_VARIABLE, "CUDA_PATH"].into_iter();
    let roots = roots.filter_map(env::var_os).filter(|it| !it.is_empty());
    roots.map(PathBuf::from)
}

fn usual_toolkit() -> Option<PathBuf> {
    cfg!(unix).then(|| "/usr/local/cuda".into())
}

pub(super) fn toolkits() -> Vec<PathBuf> {
    named_toolkits().chain(usual_toolkit()).collect()
}

struct Search<'a> {
    options: &'a CompilerOptions,
    /// A line for each place.
    tried: String,
    /// Why the first library that opened was passed over.
    refusal: Option<String>,
}

impl Search<'_> {
    fn run(&mut self) -> Option<Nvrtc> {
        let in_toolkit = |search: &mut Self, release: &Release, root: &Path| {
            search.consider(&root.display().to_string(), release.open_in(root))
        };
        for root in named_toolkits() {
            if let Some(nvrtc) = RELEASES.iter().find_map(|it| in_toolkit(self, it, &root)) {
                return Some(nvrtc);
            }
        }
        loadable(self.options).find_map(|release| {
            let pinned = release.root_in(&self.options.cache);
            let mut roots = usual_toolkit().into_iter().chain([pinned]);
            // By name the loader would give the one that PyTorch has opened, without its builtins.
            let mut wheels = WHEELS.get().into_iter().flatten();
            (wheels.find_map(|it| in_toolkit(self, release, &release.root_among(it))))
                .or_else(|| self.consider("the loader's path", release.open_by_name()))
                .or_else(|| roots.find_map(|root| in_toolkit(self, release, &root)))
        })
    }

    fn consider(&mut self, place: &str, opened: Result<Nvrtc, String>) -> Option<Nvrtc> {
        let reason = match opened.map(|nvrtc| self.accept(nvrtc)) {
            Ok(Ok(nvrtc)) => return Some(nvrtc),
            Ok(Err(refusal)) => {
                self.refusal.get_or_insert_with(|| refusal.clone());
                refusal
            }
            Err(reason) => reason,
        };
        self.tried += &format!("  {place}: {reason}\n");
        None
    }

    fn accept(&self, nvrtc: Nvrtc) -> Result<Nvrtc, String> {
        if let Some(driver) = (self.options.driver_major).filter(|&it| it < nvrtc.version.0) {
            return Err(format!("{nvrtc} is too new for a driver of CUDA {driver}"));
        }
        match self.options.capability.filter(|&it| !nvrtc.knows(it)) {
            Some((major, minor)) => Err(format!("{nvrtc} does not know sm_{major}{minor}")),
            None => Ok(nvrtc),
        }
    }

    fn install(&self, report: &dyn Report) -> Result<Nvrtc> {
        let (cache, tried) = (&self.options.cache, &self.tried);
        let Some(wanted) = loadable(self.options).next() else {
            let message = "no NVRTC suits this NVIDIA driver; update it";
            return Err(Error::Device(message.into()));
        };
        let missing = |reason: String| {
            let finding = match self.refusal {
                Some(_) => "was found in no version that suits",
                None => "was not found",
            };
            let place = match WHEELS.get() {
                Some(_) => String::new(),
                None => format!("--target \"{}\" ", wanted.target_in(cache).display()),
            };
            Error::Compile(format!(
                "NVRTC, the CUDA compiler library, {finding}, and {reason}\nTried:\n{tried}\
                 Set {HOME_VARIABLE} to a CUDA {} toolkit, or install the library with:\n  \
                 {PYTHON} -m pip install {place}{}",
                wanted.major,
                wanted.requirement(),
            ))
        };
        let pinned = match wanted.open_in(&wanted.root_in(cache)) {
            Ok(pinned) => pinned,
            Err(_) if self.options.offline => {
                let reason = "--offline forbids downloading it, as does use as a library";
                return Err(missing(reason.into()));
            }
            Err(_) => (wanted.install(cache, report))
                .map_err(|error| missing(format!("installing it failed: {error}")))?,
        };
        self.accept(pinned).map_err(|refusal| {
            Error::Compile(format!(
                "{refusal}; set {HOME_VARIABLE} to a newer toolkit, of no later major version than \
                 the driver's"
            ))
        })
    }
}
