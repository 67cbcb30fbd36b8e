//! The arithmetic of one step, on the CPU.
