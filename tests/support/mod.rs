//! Tiny seeded models for tests, written as GGUF or as a Hugging Face folder. Nothing here uses
//! the crate, so the files are an outside opinion of both layouts.
//!
//! `support::llama().write(path)` gives a GGUF that loads, tokenizes and chats.

#![allow(dead_code, unused_imports, reason = "each test binary uses a part")]

mod folder;
mod gguf;
pub mod golden;
mod models;
mod vocabulary;

pub use folder::Folder;
pub use gguf::{Gguf, Kind, Tensor, Value};
pub use models::{
    CONTEXT, FAVOURITES, HIDDEN, gemma3, gpt_oss, granite, granite_moe, llama, llama_moe,
    llama_with_biases, qwen2, qwen3, qwen3_moe, qwen35, qwen35_moe, qwen35_moe_mtp, qwen35_mtp,
    repetitive, step35, step35_mtp,
};
pub use vocabulary::{CHAT_TEMPLATE, END_OF_TURN, VOCABULARY};
