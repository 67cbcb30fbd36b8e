//! Drives the simulator as programs do: through unmodified cudarc, each test in a process of its own.

#![allow(
    clippy::undocumented_unsafe_blocks,
    reason = "these tests call, and misuse, the raw driver on purpose"
)]

mod deadlocks;
mod driver;
mod faults;
mod floats;
mod graphs;
mod integers;
mod memory;
mod single;
mod support;
mod threads;
