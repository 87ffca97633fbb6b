//! The cubin cache: plain `.cubin` files, each with a `.json` file that describes and checks it.

use std::fs::{self, File};
use std::io::BufReader;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::{Cubin, digest, mark_used};
use crate::codegen::Source;
use crate::error::Result;
use crate::whole_file::write_unsynced;

const FORMAT_VERSION: u32 = 1;

/// The place of one source's cubin.
#[derive(PartialEq, Eq, Hash)]
pub struct Entry {
    pub path: PathBuf,
    key: String,
}

#[derive(PartialEq, Serialize, Deserialize)]
struct Sidecar {
    format_version: u32,
    /// Covers the key, the image and the two counts, so that damage to either file shows.
    digest: String,
    registers: usize,
    spilled_bytes: usize,
}

impl Entry {
    /// `options` include the architecture.
    pub fn new(folder: &Path, source: &Source, compiler: &str, options: &[String]) -> Self {
        let parts = [compiler, &options.join(" "), &source.prelude, &source.body];
        let key = digest(&parts.map(str::as_bytes));
        // File names end at 255 bytes, and the key alone tells entries apart.
        let path = folder.join(format!("{:.100}-{key}.cubin", source.name));
        Self { path, key }
    }

    /// A damaged entry counts as missing.
    pub fn load(&self) -> Option<Cubin> {
        let stored = read_sidecar(&self.sidecar_path())?;
        let cubin = Cubin {
            image: fs::read(&self.path).ok()?,
            path: self.path.clone(),
            registers: stored.registers,
            spilled_bytes: stored.spilled_bytes,
        };
        mark_used(&self.path);
        mark_used(&self.sidecar_path());
        (self.sidecar(&cubin) == stored).then_some(cubin)
    }

    pub fn store(&self, cubin: &Cubin) -> Result<()> {
        let sidecar = serde_json::to_vec(&self.sidecar(cubin)).expect("its fields are plain");
        // The sidecar is what shows a cubin to be kgen's, so it comes first.
        write_unsynced(&self.sidecar_path(), &sidecar)?;
        write_unsynced(&self.path, &cubin.image)
    }

    fn sidecar_path(&self) -> PathBuf {
        self.path.with_extension("json")
    }

    fn sidecar(&self, cubin: &Cubin) -> Sidecar {
        let counts = format!("{} {}", cubin.registers, cubin.spilled_bytes);
        Sidecar {
            format_version: FORMAT_VERSION,
            digest: digest(&[self.key.as_bytes(), &cubin.image, counts.as_bytes()]),
            registers: cubin.registers,
            spilled_bytes: cubin.spilled_bytes,
        }
    }
}

pub fn is_sidecar(path: &Path) -> bool {
    read_sidecar(path).is_some()
}

fn read_sidecar(path: &Path) -> Option<Sidecar> {
    serde_json::from_reader(BufReader::new(File::open(path).ok()?)).ok()
}
