//! Tests that reach into the crate. They compile as part of it, so nothing is public for their sake.

mod architectures;
mod checkpoint;
mod cpu;
mod cpu_speed;
mod cuda;
mod device;
mod drafts;
mod emulator;
mod engine;
mod files;
mod hub;
mod jit;
mod library;
mod mixers;
mod model;
mod parrot;
mod pitfalls;
mod planted;
mod products;
mod protocols;
mod quantize;
mod random_specs;
mod replies;
mod rig;
mod scheduler;
mod server;
mod simd;
mod spec_catalog;
mod spec_decode;
mod spec_format;
mod spec_variant;
mod state;
#[path = "../support/mod.rs"]
mod support;
mod text;
mod tune;
