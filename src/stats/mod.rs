//! What a running job can learn about its own communication.

#[allow(dead_code, reason = "the public statistics read it")]
mod meter;

pub(crate) use self::meter::{Meter, Timer};
