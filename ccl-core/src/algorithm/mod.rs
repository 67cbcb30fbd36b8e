//! Algorithms: pure functions from a call and a topology to a plan.
