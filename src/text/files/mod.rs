//! Reads text settings from both kinds of model file, and writes them for a GGUF.

pub mod folder;
mod folder_json;
mod folder_vocabulary;
pub mod gguf;
mod to_gguf;
