//! The CUDA back end of ccl.

/// The kernel, as `cargo xtask kernels` compiles it.
pub const PTX: &str = include_str!("walk.ptx");
