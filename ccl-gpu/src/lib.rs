//! The GPU executor of ccl.
