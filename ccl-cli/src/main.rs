//! The `ccl` command.

mod plan;
mod run;

use std::io;
use std::process::ExitCode;

use clap::Parser;

/// Collective communication for GPU training.
#[derive(Parser)]
#[command(name = "ccl", version)]
enum Command {
    Run(run::Args),
    Plan(plan::Args),
}

fn main() -> ExitCode {
    let outcome = match Command::parse() {
        Command::Run(args) => run::main(args),
        Command::Plan(args) => plan::main(args),
    };
    outcome.unwrap_or_else(|error| match error.downcast_ref().map(io::Error::kind) {
        // Whoever read our output, such as `head`, has had enough.
        Some(io::ErrorKind::BrokenPipe) => ExitCode::from(128 + libc::SIGPIPE as u8),
        _ => {
            ccl_cli::complain("ccl", format_args!("{error:#}"));
            ExitCode::FAILURE
        }
    })
}
