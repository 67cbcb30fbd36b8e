//! Averages a buffer across GPUs, with nothing but cudarc.
//!
//! ```sh
//! cargo build --bins --example cuda
//! ccl run -n 2 target/debug/examples/cuda                      # a GPU for each rank
//! cargo xtask sim -- ccl run -n 2 target/debug/examples/cuda   # simulated ones
//! ```

use ccl::{Communicator, Op};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let comm = Communicator::from_env()?;
    let gpu = ccl::cuda::open(comm.local_rank())?;
    comm.attach(&gpu)?;

    let stream = gpu.new_stream()?;
    let ours = Vec::from_iter((0..10_000).map(|index| (index + comm.rank()) as f32));
    let mut gradients = stream.clone_htod(&ours)?;

    comm.all_reduce(&mut gradients, Op::Avg)?; // enqueued on the buffer's stream
    comm.synchronize()?; // says whether it succeeded

    let means = stream.clone_dtoh(&gradients)?;
    let mean_rank = (comm.size() - 1) as f32 / 2.0;
    assert!(means.iter().enumerate().all(|(index, &mean)| mean == index as f32 + mean_rank));
    println!("rank {} on {}: the means begin {:?}", comm.rank(), gpu.name()?, &means[..3]);
    Ok(())
}
