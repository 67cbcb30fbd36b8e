//! nccl-tests' `broadcast_perf`, on ccl.

fn main() -> std::process::ExitCode {
    ccl_cli::perf::main(env!("CARGO_BIN_NAME"), ccl::Collective::Broadcast)
}
