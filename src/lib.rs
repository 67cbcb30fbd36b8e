//! Collective communication for GPU training.
