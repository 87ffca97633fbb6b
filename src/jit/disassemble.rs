//! A cubin's machine code, from NVIDIA's `nvdisasm`.

use std::io::Write;
use std::path::PathBuf;
use std::process::Command;

use super::Cubin;
use super::locate::toolkits;
use crate::error::{Error, Result};

const TOOL: &str = "nvdisasm";

pub fn disassemble(cubin: &Cubin) -> Result<String> {
    // The cache's own copy is missing if the cache cannot be written.
    let folder = std::env::temp_dir();
    let mut file = tempfile::NamedTempFile::new().map_err(Error::io("write to", &folder))?;
    (file.write_all(&cubin.image)).map_err(Error::io("write to", &folder))?;
    let in_toolkits = toolkits().into_iter().map(|it| it.join("bin").join(TOOL));
    let run = |tool| {
        Command::new(tool)
            .arg("--print-code")
            .arg(file.path())
            .output()
            .ok()
    };
    let Some(output) = [PathBuf::from(TOOL)]
        .into_iter()
        .chain(in_toolkits)
        .find_map(run)
    else {
        return Err(Error::Compile(format!(
            "SASS needs NVIDIA's {TOOL}, on PATH or in CUDA_HOME's bin. The CUDA toolkit has it, \
             and `python3 -m pip install --target DIR nvidia-cuda-nvdisasm` puts it in \
             DIR/nvidia/cu13/bin"
        )));
    };
    match output.status.success() {
        true => Ok(String::from_utf8_lossy(&output.stdout).into()),
        false => Err(Error::Compile(format!(
            "{TOOL} failed, as one that is older than NVRTC does: {}",
            String::from_utf8_lossy(&output.stderr).trim()
        ))),
    }
}
