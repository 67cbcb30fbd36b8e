//! The example's model, under plain SGD: AdamW would hide a wrongly scaled gradient.

use std::collections::BTreeMap;

use anyhow::Result;
use candle_core::Device;
use candle_nn::{Optimizer, SGD, VarMap};
use ccl_candle::{Communicator, DataParallel};

use crate::model::{self, HEAD_WIDTH, Transformer};
use crate::text::Batches;
use crate::{ranks, values};

type Weights = BTreeMap<String, Vec<f32>>;

fn train(comm: &Communicator, device: &Device, steps: usize) -> Result<Weights> {
    let variables = VarMap::new();
    let model = Transformer::new(&variables, device, 1, 2 * HEAD_WIDTH, 8)?;
    model::initialize(&variables, comm.rank() as u64)?;
    // The reference is one process that makes no use of this crate.
    let mut parallel = match comm.size() {
        1 => None,
        _ => Some(DataParallel::new(comm, &variables)?.bucket_bytes(20_000)),
    };
    let mut optimizer = SGD::new(variables.all_vars(), 0.3)?;
    // Five rows divide evenly among neither two ranks nor three.
    let mut batches = Batches::new(comm, include_bytes!("training.rs").to_vec(), 5, 8, 0)?;
    let weight = batches.share() * comm.size() as f64;
    for _ in 0..steps {
        let mut gradients = (model.loss(&batches.draw(device)?)? * weight)?.backward()?;
        if let Some(parallel) = &mut parallel {
            parallel.average(&mut gradients)?;
        }
        optimizer.step(&gradients)?;
    }
    let named = variables.data().lock().unwrap();
    Ok(named.iter().map(|(name, variable)| (name.clone(), values(variable))).collect())
}

fn distance(one: &[f32], other: &[f32]) -> f32 {
    one.iter().zip(other).map(|(one, other)| (one - other).powi(2)).sum::<f32>().sqrt()
}

#[test]
fn two_and_three_ranks_match_one_process() {
    let run = |size, steps| ranks(size, |comm, device| train(comm, device, steps));
    let (untrained, alone) = (run(1, 0).remove(0), run(1, 4).remove(0));
    for size in [2, 3] {
        let together = run(size, 4);
        assert!(together.iter().all(|weights| *weights == together[0]), "ranks drifted apart");
        for (name, expected) in &alone {
            let learned = distance(expected, &untrained[name]);
            let error = distance(expected, &together[0][name]);
            assert!(error < learned / 1000.0, "{name} moved by {learned}, and is off by {error}");
        }
    }
}
