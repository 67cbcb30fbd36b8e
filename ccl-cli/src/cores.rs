//! Shares out the CPUs that this thread may use.

use std::collections::BTreeMap;
use std::fs;

use rustix::thread::{CpuSet, sched_getaffinity};

/// The CPUs that this thread may run on, or none if that cannot be told.
pub fn allowed() -> Vec<usize> {
    let Ok(set) = sched_getaffinity(None) else { return Vec::new() };
    (0..CpuSet::MAX_CPU).filter(|&cpu| set.is_set(cpu)).collect()
}

/// An equal share of the allowed CPUs for each of `ranks`, if there are enough to go round, or if
/// each CPU can take equally many ranks.
pub fn shares(ranks: usize) -> Option<Vec<CpuSet>> {
    let mut cores = BTreeMap::<_, Vec<_>>::new();
    for cpu in allowed() {
        let first_number = |file: &str| {
            let text = fs::read_to_string(format!("/sys/devices/system/cpu/cpu{cpu}/{file}"));
            text.ok()?.split(['-', ',', '\n']).next()?.parse::<usize>().ok()
        };
        let socket = first_number("topology/physical_package_id");
        let core = first_number("topology/thread_siblings_list").unwrap_or(cpu);
        cores.entry((socket, core)).or_default().push(cpu);
    }
    let as_set = |cpus: Vec<usize>| {
        let mut set = CpuSet::new();
        cpus.into_iter().for_each(|cpu| set.set(cpu));
        set
    };
    Some(divide(cores.into_values().collect(), ranks)?.into_iter().map(as_set).collect())
}

/// Deals out whole cores if it can, and otherwise their hardware threads.
fn divide(mut cores: Vec<Vec<usize>>, ranks: usize) -> Option<Vec<Vec<usize>>> {
    if cores.len() < ranks {
        cores = cores.concat().into_iter().map(|cpu| vec![cpu]).collect();
    }
    // Ranks that share CPUs are bound too, since the scheduler is slow to even out ones that keep yielding.
    let is_even = cores.len() >= ranks || ranks.is_multiple_of(cores.len());
    let each = cores.len().checked_div(ranks).filter(|_| is_even)?.max(1);
    // Spreading the spare cores out keeps the shares in step with the sockets.
    Some((0..ranks).map(|rank| cores[rank * cores.len() / ranks..][..each].concat()).collect())
}

#[cfg(test)]
mod tests {
    #[test]
    fn whole_cores_come_before_hardware_threads() {
        let divide =
            |ranks| super::divide((0..4).map(|core| vec![core, core + 4]).collect(), ranks);
        assert_eq!(divide(2).unwrap(), [[0, 4, 1, 5], [2, 6, 3, 7]]);
        assert_eq!(divide(3).unwrap(), [[0, 4], [1, 5], [2, 6]]);
        assert_eq!(divide(8).unwrap().concat(), [0, 4, 1, 5, 2, 6, 3, 7]);
        assert_eq!(divide(9), None);
        assert_eq!(divide(16).unwrap()[..5], [[0], [0], [4], [4], [1]]);
    }
}
