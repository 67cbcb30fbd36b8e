//! Inputs that any rank can work out for any other, and the results that they must give.

use std::ops::Range;

use ccl::{DataType, Op};
use ccl_core::reduce::reference;

/// Inputs repeat after this many elements, which keeps large ones cheap. It is prime, so that it
/// divides no distance by which a fault might misplace them.
const PERIOD: usize = 211;

/// One period of every rank's input.
pub struct Data {
    data_type: DataType,
    op: Op,
    inputs: Vec<Vec<u8>>,
}

impl Data {
    /// Values that reduce exactly, in any order and however often they are rounded.
    pub fn exact(data_type: DataType, op: Op, ranks: usize, seed: u64) -> Self {
        let has_few_digits = data_type.is_float() && (data_type.size() < 4 || op == Op::Prod);
        let mut random = fastrand::Rng::with_seed(seed);
        let turn = random.usize(..ranks);
        Self::of(data_type, op, ranks, |rank, index, element| {
            let takes_part = (rank + index + turn) % ranks < 2;
            let value = match op {
                _ if !data_type.is_float() => return random.fill(element),
                _ if !has_few_digits => f64::from(random.i32(-1000..1000)),
                Op::Min | Op::Max => f64::from(random.i32(-7..=7)),
                Op::Prod if takes_part => [-1.0, 0.5, 2.0][random.usize(..3)],
                Op::Prod => 1.0,
                _ if takes_part => f64::from(random.i32(1..=3)),
                _ => 0.0,
            };
            data_type.write_f64(value, element);
        })
    }

    /// Floats whose sum depends on the order.
    pub fn inexact(data_type: DataType, op: Op, ranks: usize, seed: u64) -> Self {
        let mut random = fastrand::Rng::with_seed(seed);
        Self::of(data_type, op, ranks, |_, _, element| {
            data_type.write_f64((random.f64() - 0.5) * 20.0, element)
        })
    }

    fn of(
        data_type: DataType,
        op: Op,
        ranks: usize,
        mut fill: impl FnMut(usize, usize, &mut [u8]),
    ) -> Self {
        let mut inputs = vec![vec![0; PERIOD * data_type.size()]; ranks];
        for (rank, input) in inputs.iter_mut().enumerate() {
            input
                .chunks_mut(data_type.size())
                .enumerate()
                .for_each(|(index, element)| fill(rank, index, element));
        }
        Self { data_type, op, inputs }
    }

    pub fn input(&self, rank: usize, elements: Range<usize>) -> Vec<u8> {
        self.tile(&self.inputs[rank], elements)
    }

    /// The reduction in rank order, by the scalar reference.
    pub fn reduced(&self, elements: Range<usize>) -> Vec<u8> {
        let inputs: Vec<_> = self.inputs.iter().map(Vec::as_slice).collect();
        self.tile(&reference::reduce_in_rank_order(self.data_type, self.op, &inputs), elements)
    }

    fn tile(&self, period: &[u8], elements: Range<usize>) -> Vec<u8> {
        let size = self.data_type.size();
        period.repeat(elements.len() / PERIOD + 2)[elements.start % PERIOD * size..]
            [..elements.len() * size]
            .to_vec()
    }
}
