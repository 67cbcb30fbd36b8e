//! A neural network with one hidden layer, which predicts a byte from the few before it.

use std::array;
use std::ops::Range;

use crate::text::{CONTEXT, Example, START};

const BYTES: usize = 256;
const HIDDEN: usize = 32;

/// All that training changes. It is one flat vector, so one all-reduce covers its gradient.
#[derive(Clone)]
pub struct Model {
    pub weights: Vec<f32>,
}

/// The weights by which `byte`, at this place in the context, feeds the hidden layer.
fn input_row(place: usize, byte: u8) -> Range<usize> {
    let start = (place * BYTES + usize::from(byte)) * HIDDEN;
    start..start + HIDDEN
}

/// The weights by which the hidden layer scores `byte` as the next one.
fn output_row(byte: u8) -> Range<usize> {
    input_row(CONTEXT, byte)
}

impl Model {
    /// The seed is fixed, so all ranks start alike without a broadcast.
    pub fn new() -> Self {
        let mut random = fastrand::Rng::with_seed(0);
        let len = output_row(u8::MAX).end;
        Self { weights: (0..len).map(|_| 0.2 * (random.f32() - 0.5)).collect() }
    }

    /// The hidden layer, and each byte's chance of coming next.
    fn predict(&self, context: &[u8; CONTEXT]) -> ([f32; HIDDEN], [f32; BYTES]) {
        let mut hidden = [0.0; HIDDEN];
        for (place, &byte) in context.iter().enumerate() {
            add_scaled(&mut hidden, 1.0, &self.weights[input_row(place, byte)]);
        }
        let hidden = hidden.map(f32::tanh);

        let scores = array::from_fn(|byte| dot(&hidden, &self.weights[output_row(byte as u8)]));
        (hidden, softmax(scores))
    }

    /// Adds the gradient of the example's cross-entropy to `gradient`, and returns that loss in bits.
    pub fn add_gradient(&self, Example { context, next }: &Example, gradient: &mut [f32]) -> f32 {
        let (hidden, chances) = self.predict(context);

        let mut hidden_error = [0.0; HIDDEN];
        for (byte, chance) in (0..=u8::MAX).zip(chances) {
            let error = chance - f32::from(byte == *next);
            add_scaled(&mut gradient[output_row(byte)], error, &hidden);
            add_scaled(&mut hidden_error, error, &self.weights[output_row(byte)]);
        }
        for (error, activation) in hidden_error.iter_mut().zip(hidden) {
            *error *= 1.0 - activation * activation; // The slope of tanh.
        }
        for (place, &byte) in context.iter().enumerate() {
            add_scaled(&mut gradient[input_row(place, byte)], 1.0, &hidden_error);
        }
        chances[usize::from(*next)].recip().log2()
    }

    /// Makes up `len` bytes in the manner of what it has learnt.
    pub fn write(&self, len: usize) -> Vec<u8> {
        let (mut random, mut context) = (fastrand::Rng::with_seed(0), [START; CONTEXT]);
        let next = |_| {
            let (chances, mut left) = (self.predict(&context).1, random.f32());
            let drawn = chances.iter().position(|chance| {
                left -= chance;
                left < 0.0
            });
            context.rotate_left(1);
            context[CONTEXT - 1] = drawn.map_or(START, |byte| byte as u8);
            context[CONTEXT - 1]
        };
        (0..len).map(next).collect()
    }
}

fn softmax(scores: [f32; BYTES]) -> [f32; BYTES] {
    let best = scores.into_iter().fold(f32::MIN, f32::max);
    let odds = scores.map(|score| (score - best).exp());
    let total: f32 = odds.iter().sum();
    odds.map(|odds| odds / total)
}

fn dot(a: &[f32], b: &[f32]) -> f32 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

fn add_scaled(sums: &mut [f32], scale: f32, terms: &[f32]) {
    sums.iter_mut().zip(terms).for_each(|(sum, term)| *sum += scale * term);
}
