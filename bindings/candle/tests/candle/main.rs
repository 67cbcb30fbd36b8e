//! Ranks are threads. With the `cuda` feature, each has the GPU of its number.

mod collectives;
#[path = "../../examples/transformer/model.rs"]
mod model;
mod parallel;
#[path = "../../examples/transformer/text.rs"]
mod text;
mod training;

use std::fmt::Debug;
use std::sync::Mutex;
use std::time::Duration;

use anyhow::Result;
use candle_core::{DType, Device, Tensor};
use ccl_candle::Communicator;
use ccl_candle::ccl::Options;

fn ranks<T: Send>(
    size: usize,
    body: impl Fn(&Communicator, &Device) -> Result<T> + Sync,
) -> Vec<T> {
    // Jobs that share GPUs could each block a device that the other waits for.
    static GPUS: Mutex<()> = Mutex::new(());
    let _one_job = GPUS.lock();
    let options = Options::from_env().unwrap().timeout(Duration::from_secs(120));
    let rank = |comm: Communicator| {
        let device = Device::cuda_if_available(comm.rank())?;
        ccl_candle::attach(&comm, &device)?;
        body(&comm, &device)
    };
    std::thread::scope(|scope| {
        let comms = options.join_threads(size).unwrap().into_iter();
        let threads = Vec::from_iter(comms.map(|comm| scope.spawn(move || rank(comm).unwrap())));
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

/// Small whole numbers, which differ between ranks and whose sums are exact.
fn sample(rank: usize, dims: &[usize]) -> Result<Tensor> {
    let values = (0..dims.iter().product()).map(|index: usize| (index % 23 + 3 * rank) as f32);
    Ok(Tensor::from_vec(values.collect(), dims, &Device::Cpu)?)
}

fn values(tensor: &Tensor) -> Vec<f32> {
    let on_cpu = tensor.to_device(&Device::Cpu).unwrap();
    on_cpu.to_dtype(DType::F32).unwrap().flatten_all().unwrap().to_vec1().unwrap()
}

#[track_caller]
fn assert_same(actual: &Tensor, expected: &Tensor) {
    assert_eq!((actual.dims(), actual.dtype()), (expected.dims(), expected.dtype()));
    assert_eq!(values(actual), values(expected));
}

#[track_caller]
fn assert_refused<T: Debug>(result: ccl_candle::Result<T>, words: &[&str]) {
    let message = result.unwrap_err().to_string();
    assert!(words.iter().all(|word| message.contains(word)), "{message}");
}
