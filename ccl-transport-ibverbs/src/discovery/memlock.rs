//! The limit on locked memory, which every registration with a NIC counts against.

use rustix::process::{Resource, getrlimit};

/// How to lift the limit.
pub const MEMLOCK_CURE: &str = "raise it with `ulimit -l unlimited`, `memlock unlimited` in \
    /etc/security/limits.conf, `LimitMEMLOCK=infinity` in a systemd unit, or \
    `docker run --ulimit memlock=-1`";

/// The limit in bytes, or `None` if there is none.
pub fn memlock_limit() -> Option<u64> {
    getrlimit(Resource::Memlock).current
}
