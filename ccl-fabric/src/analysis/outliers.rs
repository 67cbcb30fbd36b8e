//! Finds the pairs that stand out, and the fewest hosts, ranks and links that explain them.

use std::collections::{BTreeMap, BTreeSet};

use super::quantile;
use crate::finding::{Finding, Severity};
use crate::report::{Class, Pair, Report};
use crate::words::{self, count};

/// A few switch hops add this much, and are no fault.
const LATENCY_ALLOWANCE: f64 = 5e-6;
/// The share of a suspect's links that must be bad.
const MOSTLY: f64 = 0.75;
const MAX_FINDINGS: usize = 8;

#[derive(Clone, Copy, PartialEq)]
pub enum Measure {
    Bandwidth,
    Latency,
}

/// What could be behind several bad links. Where two explain as many, the earlier is preferred.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Suspect {
    Host {
        host: usize,
        sends: bool,
    },
    /// One direction between two hosts, or the inside of one.
    Path {
        from: usize,
        to: usize,
    },
    Rank {
        rank: usize,
        sends: bool,
        same_host: bool,
    },
    Link {
        from: usize,
        to: usize,
    },
}

/// Takes the better quartile as typical, since one bad host of three spoils most links.
pub fn classes(report: &Report) -> Vec<Class> {
    let mut members = BTreeMap::<_, Vec<_>>::new();
    for pair in &report.baseline.pairs {
        members.entry((report.is_within_host(pair), &pair.transport)).or_default().push(pair);
    }
    let class = |((same_host, transport), pairs): ((bool, &String), Vec<&Pair>)| {
        Some(Class {
            transport: transport.clone(),
            same_host,
            bytes_per_second: quantile(pairs.iter().map(|pair| pair.bytes_per_second), 0.75)?,
            latency_seconds: quantile(pairs.iter().map(|pair| pair.latency_seconds), 0.25)?,
        })
    };
    members.into_iter().filter_map(class).collect()
}

pub fn is_outlier(report: &Report, pair: &Pair) -> bool {
    [Measure::Bandwidth, Measure::Latency].iter().any(|measure| measure.is_bad(report, pair))
}

pub fn findings(report: &Report) -> Vec<Finding> {
    [Measure::Bandwidth, Measure::Latency]
        .iter()
        .flat_map(|&measure| explain(report, measure))
        .collect()
}

impl Measure {
    /// 1 for a typical pair, and less for a worse one.
    pub fn goodness(self, report: &Report, pair: &Pair) -> f64 {
        report.class_of(pair).map_or(1.0, |typical| match self {
            Self::Bandwidth => pair.bytes_per_second / typical.bytes_per_second,
            Self::Latency => typical.latency_seconds / pair.latency_seconds,
        })
    }

    pub fn is_bad(self, report: &Report, pair: &Pair) -> bool {
        let limits = report.thresholds.outliers;
        report.class_of(pair).is_some_and(|typical| match self {
            Self::Bandwidth => {
                pair.bytes_per_second < typical.bytes_per_second * limits.bandwidth_percent / 100.0
            }
            Self::Latency => {
                let limit = typical.latency_seconds * limits.latency_factor;
                pair.latency_seconds > limit.max(typical.latency_seconds + LATENCY_ALLOWANCE)
            }
        })
    }

    fn code(self) -> &'static str {
        ["bandwidth-outlier", "latency-outlier"][self as usize]
    }

    /// Such as "a bandwidth of 1 GB/s, where 4 GB/s is typical".
    fn compare(self, report: &Report, pairs: &[&Pair]) -> String {
        let median = |value: &dyn Fn(&Pair) -> Option<f64>| {
            quantile(pairs.iter().filter_map(|pair| value(pair)), 0.5).unwrap_or_default()
        };
        let (name, [theirs, typical]) = match self {
            Self::Bandwidth => {
                let typical = median(&|pair| Some(report.class_of(pair)?.bytes_per_second));
                (
                    "bandwidth",
                    [median(&|pair| Some(pair.bytes_per_second)), typical].map(words::rate),
                )
            }
            Self::Latency => {
                let typical = median(&|pair| Some(report.class_of(pair)?.latency_seconds));
                ("latency", [median(&|pair| Some(pair.latency_seconds)), typical].map(words::time))
            }
        };
        format!(
            "a {name} of {theirs} on {}, where {typical} is typical",
            count(pairs.len(), "link")
        )
    }
}

/// All that could be behind this pair, each with what is at the pair's other end.
fn suspects(report: &Report, pair: &Pair) -> Vec<(Suspect, usize)> {
    let [from, to] = [pair.from, pair.to].map(|rank| report.ranks[rank].host);
    let same_host = from == to;
    let mut suspects = vec![
        (Suspect::Path { from, to }, pair.from * report.ranks.len() + pair.to),
        (Suspect::Rank { rank: pair.from, sends: true, same_host }, pair.to),
        (Suspect::Rank { rank: pair.to, sends: false, same_host }, pair.from),
        (Suspect::Link { from: pair.from, to: pair.to }, 0),
    ];
    if !same_host {
        suspects.push((Suspect::Host { host: from, sends: true }, to));
        suspects.push((Suspect::Host { host: to, sends: false }, from));
    }
    suspects
}

/// Greedily blames whatever explains the most bad links that are left.
fn explain(report: &Report, measure: Measure) -> Vec<Finding> {
    let pairs = &report.baseline.pairs;
    let mut left: Vec<_> = pairs.iter().filter(|pair| measure.is_bad(report, pair)).collect();
    if left.is_empty() {
        return Vec::new();
    }
    let mut records = BTreeMap::<_, (usize, usize, BTreeSet<_>)>::new();
    for pair in pairs {
        for (suspect, other_end) in suspects(report, pair) {
            let (all, bad, other_ends) = records.entry(suspect).or_default();
            *all += 1;
            if measure.is_bad(report, pair) {
                *bad += 1;
                other_ends.insert(other_end);
            }
        }
    }
    // With one other end, the fault could as well be there.
    let is_plausible = |suspect: &Suspect| {
        let (all, bad, other_ends) = &records[suspect];
        matches!(suspect, Suspect::Link { .. })
            || (other_ends.len() > 1 && *bad as f64 >= MOSTLY * *all as f64)
    };

    let mut findings = Vec::new();
    while findings.len() < MAX_FINDINGS {
        let mut explained = BTreeMap::<_, usize>::new();
        for (suspect, _) in left.iter().flat_map(|pair| suspects(report, pair)) {
            *explained.entry(suspect).or_default() += 1;
        }
        let plausible = explained.into_iter().filter(|(suspect, _)| is_plausible(suspect));
        let Some((suspect, _)) = plausible.rev().max_by_key(|&(_, links)| links) else { break };
        let is_of = |pair: &Pair, wanted| suspects(report, pair).iter().any(|(s, _)| *s == wanted);
        // Acknowledgements travel the other way, so one fault often shows in both directions.
        let blamed: Vec<_>;
        (blamed, left) =
            left.iter().partition(|pair| is_of(pair, suspect) || is_of(pair, suspect.reversed()));
        let both_ways = blamed.iter().any(|pair| !is_of(pair, suspect));
        let (subject, hosts, cure) = suspect.describe(report, both_ways);
        let message = format!("traffic {subject} has {}", measure.compare(report, &blamed));
        findings.push(Finding::new(Severity::Warning, measure.code(), message, cure).on(hosts));
    }
    if !left.is_empty() {
        let message = format!("traffic elsewhere has {}", measure.compare(report, &left));
        let cure = "look for a switch or rail that these links share, in the heat map";
        findings.push(Finding::new(Severity::Warning, measure.code(), message, cure));
    }
    findings
}

impl Suspect {
    fn reversed(self) -> Self {
        match self {
            Self::Host { host, sends } => Self::Host { host, sends: !sends },
            Self::Path { from, to } => Self::Path { from: to, to: from },
            Self::Rank { rank, sends, same_host } => Self::Rank { rank, sends: !sends, same_host },
            Self::Link { from, to } => Self::Link { from: to, to: from },
        }
    }

    /// Its name, its hosts and the cure.
    fn describe(self, report: &Report, both_ways: bool) -> (String, Vec<&String>, &'static str) {
        const INSIDE: &str =
            "check that host's load, the ranks' core binding and its PCIe or NVLink links";
        const BETWEEN: &str = "check the switches and uplinks on that path, and both ends' ports";
        let rank_name = |rank| format!("rank {rank} on {}", report.host_of(rank));
        let end = |name: &str, sends| match (both_ways, sends) {
            (true, _) => format!("to and from {name}"),
            (_, true) => format!("from {name}"),
            _ => format!("to {name}"),
        };
        let ends = |from: &str, to: &str| match both_ways {
            true => format!("between {from} and {to}"),
            false => format!("from {from} to {to}"),
        };
        match self {
            Self::Host { host, sends } => {
                let cure = "check its cable, its switch port's speed and any rate limit, and run ccl doctor there";
                (end(&report.hosts[host], sends), vec![&report.hosts[host]], cure)
            }
            Self::Path { from, to } if from == to => {
                (format!("within {}", report.hosts[from]), vec![&report.hosts[from]], INSIDE)
            }
            Self::Path { from, to } => {
                let [from, to] = [from, to].map(|host| &report.hosts[host]);
                (ends(from, to), vec![from, to], BETWEEN)
            }
            Self::Rank { rank, sends, same_host } => {
                let outside = "check that rank's NIC, cable and PCIe link: run ccl doctor there";
                (
                    end(&rank_name(rank), sends),
                    vec![report.host_of(rank)],
                    if same_host { INSIDE } else { outside },
                )
            }
            Self::Link { from, to } => {
                let hosts = [from, to].map(|rank| report.host_of(rank));
                let cure = if hosts[0] == hosts[1] { INSIDE } else { BETWEEN };
                (ends(&rank_name(from), &rank_name(to)), hosts.into(), cure)
            }
        }
    }
}
