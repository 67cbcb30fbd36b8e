//! The parts of ccl that know no socket and no driver.
//!
//! Programs use the `ccl` library instead. This crate is for those who write a transport.

pub mod element;
#[doc(hidden)]
pub mod reduce;
