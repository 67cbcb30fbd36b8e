//! Data-parallel training: a small language model learns to predict the next byte of any file.
//!
//! ```sh
//! cargo build --release --bin ccl --example train
//! target/release/ccl run -n 2 -- target/release/examples/train README.md
//! ```
//!
//! Every rank holds the whole model and works out the gradient of its part of each batch. One
//! all-reduce adds the parts up, so all ranks take the step that one rank would have taken alone.

mod model;
mod text;

use std::error::Error;
use std::io::{self, Write};
use std::process::ExitCode;

use ccl::{Communicator, Op};

use crate::model::Model;
use crate::text::Text;

type Result<T> = std::result::Result<T, Box<dyn Error + Send + Sync>>;

const USAGE: &str = "usage: train FILE [STEPS]";
const DEFAULT_STEPS: u64 = 3000;
/// Examples in a step, over all ranks together.
const BATCH: usize = 64;
const LEARNING_RATE: f32 = 1.0;

fn main() -> ExitCode {
    let Err(error) = run() else { return ExitCode::SUCCESS };
    // In one piece, so that the ranks' lines do not mix.
    let _ = io::stderr().write_all(format!("train: {error}\n").as_bytes());
    ExitCode::FAILURE
}

fn run() -> Result<()> {
    let (path, steps) = match &Vec::from_iter(std::env::args_os().skip(1))[..] {
        [help] if help == "-h" || help == "--help" => {
            return Ok(writeln!(io::stdout(), "{USAGE}")?);
        }
        [path] => (path.clone(), DEFAULT_STEPS),
        [path, steps] => match steps.to_string_lossy().parse() {
            Ok(steps) => (path.clone(), steps),
            Err(_) => return Err(format!("{steps:?} is not a number of steps").into()),
        },
        _ => return Err(USAGE.into()),
    };
    let text = Text::open(path.as_ref()).map_err(|error| format!("{path:?}: {error}"))?;
    let comm = Communicator::from_env()?;

    let mut model = Model::new();
    for step in 0..steps {
        let loss = train(&comm, &mut model, &text, step)?;
        if comm.rank() == 0 && (step % steps.div_ceil(10) == 0 || step + 1 == steps) {
            writeln!(io::stdout(), "step {step:>6}: {loss:.3} bits per byte")?;
        }
    }
    if comm.rank() == 0 {
        writeln!(io::stdout(), "\n{}", text::printable(&model.write(300)))?;
    }
    Ok(())
}

/// Takes one step, and returns the batch's mean loss. If it fails, the model is as it was.
fn train(comm: &Communicator, model: &mut Model, text: &Text, step: u64) -> Result<f32> {
    let mut gradient = vec![0.0; model.weights.len()];
    let mut loss = [0.0];
    for offset in text.batch(step, BATCH).skip(comm.rank()).step_by(comm.size()) {
        loss[0] += model.add_gradient(&text.example(offset)?, &mut gradient);
    }

    // Sums, not averages: the ranks' parts differ in size unless their number divides the batch.
    comm.all_reduce(&mut gradient, Op::Sum)?;
    comm.all_reduce(&mut loss[..], Op::Sum)?;

    for (weight, slope) in model.weights.iter_mut().zip(gradient) {
        *weight -= LEARNING_RATE * slope / BATCH as f32;
    }
    Ok(loss[0] / BATCH as f32)
}

#[cfg(test)]
mod tests;
