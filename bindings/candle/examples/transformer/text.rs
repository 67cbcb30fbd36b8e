//! Batches that do not depend on the number of ranks.

use anyhow::{Result, ensure};
use candle_core::{Device, Tensor};
use ccl_candle::Communicator;

/// This rank's share of each batch of random passages.
pub struct Batches {
    text: Vec<u8>,
    random: fastrand::Rng,
    /// For each row of a batch, whether it is ours.
    ours: Vec<bool>,
    row_len: usize,
}

impl Batches {
    pub fn new(
        comm: &Communicator,
        text: Vec<u8>,
        batch: usize,
        context: usize,
        seed: u64,
    ) -> Result<Self> {
        let (bytes, ranks) = (text.len(), comm.size());
        ensure!(bytes > context, "the text has {bytes} bytes, but --context {context} needs more");
        ensure!(batch >= ranks, "--batch {batch} is too small to give each of {ranks} ranks a row");
        let ours = Vec::from_iter((0..batch).map(|row| row % ranks == comm.rank()));
        Ok(Self { text, random: fastrand::Rng::with_seed(seed), ours, row_len: context + 1 })
    }

    /// The fraction of the rows that this rank gets.
    pub fn share(&self) -> f64 {
        self.ours.iter().filter(|&&ours| ours).count() as f64 / self.ours.len() as f64
    }

    pub fn draw(&mut self, device: &Device) -> Result<Tensor> {
        let mut rows = Vec::new();
        for &ours in &self.ours {
            let start = self.random.usize(..=self.text.len() - self.row_len);
            if ours {
                rows.extend(self.text[start..][..self.row_len].iter().copied().map(u32::from));
            }
        }
        let shape = (rows.len() / self.row_len, self.row_len);
        Ok(Tensor::from_vec(rows, shape, device)?)
    }
}
