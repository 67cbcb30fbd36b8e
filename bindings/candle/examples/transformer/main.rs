//! Trains a small transformer on a text file, on any number of ranks.
//!
//! ```sh
//! cargo build --release -p ccl-candle --example transformer
//! ccl run -n 2 target/release/examples/transformer book.txt
//! ```

mod model;
mod text;

use std::io::{self, Write};
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use candle_core::Device;
use candle_nn::{AdamW, Optimizer, VarMap};
use ccl_candle::{DataParallel, Op};
use clap::{Parser, value_parser};

use self::model::{HEAD_WIDTH, Transformer};
use self::text::Batches;

/// Trains a small transformer to predict the next byte of a text, under any launcher.
#[derive(Parser)]
struct Args {
    /// The text, of which every rank needs the same copy
    file: PathBuf,
    /// Optimizer steps
    #[arg(long, default_value = "200")]
    steps: NonZeroUsize,
    /// Passages in each step, over all ranks
    #[arg(long, default_value_t = 24)]
    batch: u16,
    /// Bytes in a passage
    #[arg(long, default_value_t = 64, value_parser = value_parser!(u16).range(1..=4096))]
    context: u16,
    /// Transformer blocks
    #[arg(long, default_value_t = 2)]
    layers: u8,
    /// Attention heads, each of which makes the model 16 wider
    #[arg(long, default_value_t = 4, value_parser = value_parser!(u8).range(1..))]
    heads: u8,
    /// AdamW's learning rate
    #[arg(long, default_value_t = 0.003)]
    learning_rate: f64,
    /// Steps between progress lines
    #[arg(long, default_value = "10")]
    report_every: NonZeroUsize,
    /// Decides the first weights and the passages
    #[arg(long, default_value_t = 0)]
    seed: u64,
}

fn main() -> Result<()> {
    let args = Args::parse();
    let rate = args.learning_rate;
    ensure!(rate.is_finite() && rate > 0.0, "--learning-rate {rate} is not a positive number");
    let (batch, context, steps) = (args.batch.into(), args.context.into(), args.steps.get());

    let comm = ccl_candle::join()?;
    let text = std::fs::read(&args.file)
        .with_context(|| format!("cannot read {}", args.file.display()))?;
    let mut batches = Batches::new(&comm, text, batch, context, args.seed)?;
    let device = Device::cuda_if_available(if sees_one_gpu() { 0 } else { comm.local_rank() })?;

    let variables = VarMap::new();
    let width = usize::from(args.heads) * HEAD_WIDTH;
    let model = Transformer::new(&variables, &device, args.layers.into(), width, context)?;
    if comm.rank() == 0 {
        model::initialize(&variables, args.seed)?;
        let parameters: usize = variables.all_vars().iter().map(|var| var.elem_count()).sum();
        let (ranks, location) = (comm.size(), device.location());
        write!(io::stdout(), "parameters {parameters}  device {location:?}  ranks {ranks}")?;
        match ranks {
            1 => writeln!(io::stdout())?,
            _ => writeln!(io::stdout(), "  transport {}", comm.transport_to(ranks - 1)?)?,
        }
    }
    let mut parallel = DataParallel::new(&comm, &variables)?;
    let mut optimizer = AdamW::new_lr(variables.all_vars(), rate)?;

    // Where the batch does not divide evenly, a rank with more rows must count for more.
    let weight = batches.share() * comm.size() as f64;
    let (mut since, mut reported, mut communicating) = (Instant::now(), 0, Duration::ZERO);
    for step in 1..=steps {
        let loss = (model.loss(&batches.draw(&device)?)? * weight)?;
        let mut gradients = loss.backward()?;
        device.synchronize()?;
        let computed = Instant::now();
        parallel.average(&mut gradients)?;
        communicating += computed.elapsed();
        optimizer.step(&gradients)?;

        if step == 1 || step == steps || step % args.report_every == 0 {
            let loss = ccl_candle::all_reduce(&comm, &loss, Op::Avg)?.to_scalar::<f32>()?;
            let seconds = since.elapsed().as_secs_f64();
            let speed = ((step - reported) * batch * context) as f64 / seconds;
            let share = 100.0 * communicating.as_secs_f64() / seconds;
            if comm.rank() == 0 {
                writeln!(
                    io::stdout(),
                    "step {step:>5}  loss {loss:.4}  {speed:>7.0} tokens/s  {share:>4.1}% communicating"
                )?;
            }
            (since, reported, communicating) = (Instant::now(), step, Duration::ZERO);
        }
    }
    Ok(())
}

/// A launcher that binds GPUs shows each rank only its own, as number 0.
fn sees_one_gpu() -> bool {
    std::env::var("CUDA_VISIBLE_DEVICES").is_ok_and(|list| !list.is_empty() && !list.contains(','))
}
