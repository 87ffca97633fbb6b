//! The major versions of NVRTC: their files in a toolkit, and the wheel that kgen installs for each.

use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use tempfile::NamedTempFile;

use super::nvrtc::Nvrtc;
use crate::error::{Error, Result};
use crate::report::Report;

pub const PYTHON: &str = if cfg!(windows) { "python" } else { "python3" };

const PARTIAL_FOLDER: &str = "nvrtc.partial";

pub struct Release {
    pub major: u32,
    package: &'static str,
    version: &'static str,
    /// The wheel's folder under `nvidia/`.
    folder: &'static str,
    /// Of its wheels for x86-64 Linux, Arm Linux and Windows.
    sha256: [&'static str; 3],
}

/// Newest first.
pub static RELEASES: [Release; 2] = [
    Release {
        major: 13,
        package: "nvidia-cuda-nvrtc",
        version: "13.0.88",
        folder: "cu13",
        sha256: [
            "ad9b6d2ead2435f11cbb6868809d2adeeee302e9bb94bcf0539c7a40d80e8575",
            "d27f20a0ca67a4bb34268a5e951033496c5b74870b868bacd046b1b8e0c3267b",
            "6bcd4e7f8e205cbe644f5a98f2f799bef9556fefc89dd786e79a16312ce49872",
        ],
    },
    Release {
        major: 12,
        package: "nvidia-cuda-nvrtc-cu12",
        version: "12.9.86",
        folder: "cuda_nvrtc",
        sha256: [
            "210cf05005a447e29214e9ce50851e83fc5f4358df8b453155d5e1918094dcb4",
            "096d4de6bda726415dfaf3198d4f5c522b8e70139c97feef5cd2ca6d4cd9cead",
            "72972ebdcf504d69462d3bcd67e7b81edd25d0fb85a2c46d3ea3517666636349",
        ],
    },
];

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

impl Release {
    pub fn requirement(&self) -> String {
        format!("{}=={}", self.package, self.version)
    }

    /// Where pip puts the wheel.
    pub fn target_in(&self, cache: &Path) -> PathBuf {
        cache.join(format!("nvrtc-{}", self.version))
    }

    /// The part of the wheel that is laid out as a toolkit is.
    pub fn root_in(&self, cache: &Path) -> PathBuf {
        self.root_among(&self.target_in(cache).join("nvidia"))
    }

    /// The same in the folder `nvidia`, which all of NVIDIA's wheels share.
    pub fn root_among(&self, wheels: &Path) -> PathBuf {
        wheels.join(self.folder)
    }

    fn file_name(&self) -> String {
        if cfg!(windows) {
            format!("nvrtc64_{}0_0.dll", self.major)
        } else {
            format!("libnvrtc.so.{}", self.major)
        }
    }

    /// From the system loader's path.
    pub fn open_by_name(&self) -> Result<Nvrtc, String> {
        Nvrtc::open(self.file_name().into(), None)
    }

    /// From the toolkit at `root`.
    pub fn open_in(&self, root: &Path) -> Result<Nvrtc, String> {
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
        Nvrtc::open(folder.join(name), Some(builtins.path()))
    }

    pub fn install(&self, cache: &Path, report: &dyn Report) -> Result<Nvrtc> {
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
        if let Ok(nvrtc) = self.open_in(&self.root_in(cache)) {
            return Ok(nvrtc);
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
        self.open_in(&self.root_in(cache)).map_err(Error::Download)
    }

    /// pip follows the user's own settings for indexes, proxies and certificates. It takes hashes
    /// only from a file.
    fn run_pip(&self, target: &Path) -> Result<()> {
        let hashes = self.sha256.map(|it| format!(" --hash=sha256:{it}"));
        let requirements = NamedTempFile::new().and_then(|mut file| {
            writeln!(file, "{}{}", self.requirement(), hashes.concat())?;
            Ok(file.into_temp_path())
        });
        let requirements = requirements.map_err(Error::io("write in", &std::env::temp_dir()))?;
        let output = Command::new(PYTHON)
            .args(["-m", "pip", "install", "--quiet", "--no-input", "--no-deps"])
            .args(["--no-user", "--only-binary=:all:", "--require-hashes"])
            .args(["--disable-pip-version-check", "--target"])
            .arg(target)
            .arg("--requirement")
            .arg(&requirements)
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
