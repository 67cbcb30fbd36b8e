//! What `cargo xtask sim` starts: runs a command under the simulated GPU.

use std::env;
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};

/// Programs that are not installed are also looked for among Cargo's release and debug builds.
fn main() -> ExitCode {
    let mut words = env::args_os().skip(1);
    let Some(program) = words.next() else {
        eprintln!("usage: cargo xtask sim -- PROGRAM [ARGUMENT...]");
        return ExitCode::FAILURE;
    };
    let mut path = env::var_os("PATH").unwrap_or_default();
    for profile in ["release", "debug"] {
        path.push(":");
        path.push(ccl_sim_gpu::library_dir().join("../..").join(profile));
    }
    let error = ccl_sim_gpu::enable(Command::new(&program).args(words).env("PATH", path)).exec();
    eprintln!("cannot run {}: {error}", program.display());
    ExitCode::FAILURE
}
