//! `cargo xtask sim`: runs a command under the simulated GPU.

use std::env;
use std::ffi::{OsStr, OsString};
use std::process::Command;

use anyhow::{Context, Result};

/// Programs that are not installed are also looked for among Cargo's release and debug builds.
pub fn run(program: &OsStr, arguments: &[OsString]) -> Result<()> {
    let xtask = env::current_exe()?;
    let target = xtask.ancestors().nth(2).context("xtask is not in Cargo's target folder")?;
    let installed = env::var_os("PATH").unwrap_or_default();
    let path = env::join_paths(
        env::split_paths(&installed).chain([target.join("release"), target.join("debug")]),
    )?;
    crate::exec(ccl_sim_gpu::enable(Command::new(program).args(arguments).env("PATH", path)))
}
