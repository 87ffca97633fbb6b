//! Writes the models for `tiny_models.py` into the folder that its argument names.

#[path = "../support/mod.rs"]
mod support;

use std::path::PathBuf;
use std::{env, fs, io};

use support::{Folder, golden};

fn main() -> io::Result<()> {
    let root = env::args_os().nth(1).map(PathBuf::from);
    let root = root.ok_or_else(|| io::Error::other("name a folder to write the models into"))?;
    let plain = golden::architectures().map(|(name, gguf)| (name, Folder::of(&gguf)));
    let scaled = golden::rope_scalings().map(|(name, _, folder)| (name, folder));
    for (name, folder) in plain.into_iter().chain(scaled) {
        fs::create_dir_all(root.join(name))?;
        folder.write(root.join(name));
    }
    for (name, gguf) in golden::with_mtp() {
        gguf.write(root.join(format!("{name}.gguf")));
    }
    Ok(())
}
