//! The `ccl` command.

mod doctor;
mod plan;
mod run;
mod validate;

use std::io;
use std::process::ExitCode;

use clap::Parser;

/// Collective communication for GPU training.
#[derive(Parser)]
#[command(name = "ccl", version)]
enum Command {
    Run(run::Args),
    Plan(plan::Args),
    Doctor(doctor::Args),
    Validate(validate::Args),
}

fn main() -> ExitCode {
    let outcome = match Command::try_parse().unwrap_or_else(validate::refuse) {
        Command::Run(args) => run::main(args),
        Command::Plan(args) => plan::main(args),
        Command::Doctor(args) => doctor::main(args),
        Command::Validate(args) => validate::main(args),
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
