//! The algorithms' names, and the syntax by which users restrict them.

use std::fmt;
use std::str::FromStr;

use crate::call::Collective;

/// A way of carrying out a collective.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Algorithm {
    /// Whoever needs the result gets every whole input, and reduces them all. One hop.
    OneShot,
    /// Every pair of ranks exchanges just what concerns it. Two hops for an all_reduce.
    Direct,
    /// A direct exchange within each host, and one ring per rail between hosts.
    Hierarchical,
    /// Up and down a wide tree that follows the hosts. The fewest messages.
    Tree,
    /// Recursive doubling: whole buffers are exchanged in log₂ n hops.
    Doubling,
    /// Recursive halving, then doubling: a ring's bytes in 2 log₂ n hops.
    Halving,
    /// Bruck's all_gather and all_to_all, in log₂ n hops.
    Bruck,
    /// Each rank only talks to its two neighbours.
    Ring,
}

impl Algorithm {
    /// Every algorithm. Of two that are as fast and as exact, the earlier is picked.
    pub const ALL: &[Self] = {
        use Algorithm::*;
        &[OneShot, Direct, Hierarchical, Tree, Doubling, Halving, Bruck, Ring]
    };

    /// The name that `CCL_ALGO` and the logs use.
    pub const fn name(self) -> &'static str {
        match self {
            Self::OneShot => "one_shot",
            Self::Direct => "direct",
            Self::Hierarchical => "hierarchical",
            Self::Tree => "tree",
            Self::Doubling => "doubling",
            Self::Halving => "halving",
            Self::Bruck => "bruck",
            Self::Ring => "ring",
        }
    }

    const fn bit(self) -> u16 {
        1 << self as u16
    }
}

impl fmt::Display for Algorithm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// Ignores case, `-` and `_`, and takes NCCL's names for their nearest kin.
impl FromStr for Algorithm {
    type Err = UnknownAlgorithm;

    fn from_str(text: &str) -> Result<Self, UnknownAlgorithm> {
        Ok(match &*normalized(text) {
            "oneshot" => Self::OneShot,
            "direct" | "twoshot" | "pairwise" | "nvls" => Self::Direct,
            "hierarchical" | "hier" | "nvlstree" => Self::Hierarchical,
            "collnet" | "collnetdirect" | "collnetchain" => Self::Hierarchical,
            "tree" => Self::Tree,
            "doubling" | "recursivedoubling" => Self::Doubling,
            "halving" | "recursivehalving" | "halvingdoubling" | "rabenseifner" => Self::Halving,
            "bruck" | "pat" => Self::Bruck,
            "ring" | "chain" => Self::Ring,
            _ => {
                let names = Self::ALL.iter().map(|algorithm| algorithm.name());
                return Err(UnknownAlgorithm::new("algorithm", text, names));
            }
        })
    }
}

/// Text that names no [`Algorithm`] or no [`AlgorithmChoice`].
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("unknown {kind} {text:?}: expected one of {choices}")]
pub struct UnknownAlgorithm {
    kind: &'static str,
    text: String,
    choices: String,
}

impl UnknownAlgorithm {
    fn new(kind: &'static str, text: &str, names: impl Iterator<Item = &'static str>) -> Self {
        Self { kind, text: text.trim().to_owned(), choices: names.collect::<Vec<_>>().join(", ") }
    }
}

/// The algorithms among which the cost model may pick. The default allows all.
///
/// It parses from a list such as `ring,tree`, or `^ring` for all but those. Lists for single
/// collectives may follow, as in `ring;all_reduce:tree,halving`. A collective that has none of its
/// allowed algorithms picks among all that it has.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct AlgorithmChoice([u16; Collective::ALL.len()]);

const ANY: u16 = (1 << Algorithm::ALL.len()) - 1;

impl AlgorithmChoice {
    /// Parses `NCCL_ALGO`. The syntax is that of [`FromStr`], but `Tree` and `PAT` stand for all
    /// the logarithmic algorithms, since NCCL's users choose them for large messages too.
    pub fn from_nccl(text: &str) -> Result<Self, UnknownAlgorithm> {
        use Algorithm::*;
        Self::parse(text, |algorithm| match algorithm {
            Tree => Tree.bit() | Doubling.bit() | Halving.bit(),
            Bruck => Bruck.bit() | Halving.bit(),
            _ => algorithm.bit(),
        })
    }

    /// Whether `collective` may use `algorithm`.
    pub fn allows(&self, collective: Collective, algorithm: Algorithm) -> bool {
        self.0[collective as usize] & algorithm.bit() != 0
    }

    pub(super) fn restricts(&self, collective: Collective) -> bool {
        self.0[collective as usize] != ANY
    }

    fn parse(text: &str, meaning: fn(Algorithm) -> u16) -> Result<Self, UnknownAlgorithm> {
        let parse_list = |list: &str| {
            let excluded = list.trim().strip_prefix('^');
            let mut set = 0;
            for name in excluded.unwrap_or(list).split(',') {
                set |= match &*normalized(name) {
                    "" => 0,
                    "auto" | "automatic" | "default" => ANY,
                    _ => meaning(name.parse()?),
                };
            }
            Ok(if excluded.is_some() || set == 0 { ANY & !set } else { set })
        };
        // Env files hand their quotes on.
        let entries = text.trim().trim_matches(['"', '\'']).split(';');
        let mut general = ANY;
        let mut specific = [None; Collective::ALL.len()];
        for entry in entries.filter(|entry| !entry.trim().is_empty()) {
            match entry.split_once(':') {
                Some((name, list)) => {
                    specific[parse_collective(name)? as usize] = Some(parse_list(list)?);
                }
                None => general = parse_list(entry)?,
            }
        }
        Ok(Self(specific.map(|set| set.unwrap_or(general))))
    }
}

impl Default for AlgorithmChoice {
    fn default() -> Self {
        Self([ANY; Collective::ALL.len()])
    }
}

impl From<Algorithm> for AlgorithmChoice {
    fn from(algorithm: Algorithm) -> Self {
        Self([algorithm.bit(); Collective::ALL.len()])
    }
}

impl FromStr for AlgorithmChoice {
    type Err = UnknownAlgorithm;

    fn from_str(text: &str) -> Result<Self, UnknownAlgorithm> {
        Self::parse(text, Algorithm::bit)
    }
}

/// Prints what [`FromStr`] reads back.
impl fmt::Display for AlgorithmChoice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let list = |set: u16| {
            let members = Algorithm::ALL.iter().filter(|algorithm| set & algorithm.bit() != 0);
            match set {
                ANY => "auto".to_owned(),
                0 => "^auto".to_owned(),
                _ => members.map(|algorithm| algorithm.name()).collect::<Vec<_>>().join(","),
            }
        };
        let general = self.0[Collective::SendRecv as usize];
        f.write_str(&list(general))?;
        let mut exceptions = Collective::ALL.iter().zip(self.0).filter(|&(_, set)| set != general);
        exceptions.try_for_each(|(collective, set)| write!(f, ";{collective}:{}", list(set)))
    }
}

impl fmt::Debug for AlgorithmChoice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "AlgorithmChoice({self})")
    }
}

/// Reads a collective's name, ignoring case, `-` and `_`.
pub fn parse_collective(text: &str) -> Result<Collective, UnknownAlgorithm> {
    let name = normalized(text);
    let all = Collective::ALL.iter().copied();
    all.clone()
        .find(|collective| normalized(collective.name()) == name)
        .ok_or_else(|| UnknownAlgorithm::new("collective", text, all.map(Collective::name)))
}

fn normalized(text: &str) -> String {
    let mut name = text.to_ascii_lowercase();
    name.retain(|c| !c.is_whitespace() && !"_-/".contains(c));
    name
}
