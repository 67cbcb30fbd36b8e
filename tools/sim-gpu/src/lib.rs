//! A simulated GPU: a stand-in for the CUDA driver that interprets PTX and is stricter than hardware.
//!
//! Cargo builds this package twice over: as the shared library that programs load in place of `libcuda`,
//! and as the few Rust functions below, which put a program or a test under it. See `docs/simulated-gpu.md`.

mod config;
mod cuda;
mod engine;
mod error;
mod harness;
mod memory;
mod ptx;
mod random;
mod vm;

pub use harness::{enable, library_dir, test, test_output};
