//! Where settings come from: the process's variables, then NCCL's settings files.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::{env, fmt, fs};

use crate::{Error, Result};

/// Our own variables, other than a transport's or a device's.
const NAMES: &[&str] = &[
    "CCL_ADDR",
    "CCL_ALGO",
    "CCL_GPU_ARENA",
    "CCL_GPU_BLOCKS",
    "CCL_GPU_P2P",
    "CCL_JOB",
    "CCL_LANES",
    "CCL_LOG",
    "CCL_REPRODUCIBLE",
    "CCL_SLOTS",
    "CCL_SLOT_SIZE",
    "CCL_SOCKET_IFNAME",
    "CCL_STATS_DIR",
    "CCL_TIMEOUT",
    "CCL_TOKEN",
    "CCL_TRANSPORT",
];

/// A snapshot of variables.
#[derive(Clone, Default)]
pub(crate) struct Environment(Arc<BTreeMap<String, String>>);

impl Environment {
    pub fn of_process() -> Result<Self> {
        let text = |text: std::ffi::OsString| text.to_string_lossy().into_owned();
        let mut variables: BTreeMap<_, _> =
            env::vars_os().map(|(name, value)| (text(name), text(value))).collect();
        let own_file = match variables.get("NCCL_CONF_FILE").filter(|path| !path.is_empty()) {
            Some(path) => {
                fs::read(path).map_err(|error| Error::setting("NCCL_CONF_FILE", path, error))?
            }
            None => env::home_dir()
                .and_then(|home| fs::read(home.join(".nccl.conf")).ok())
                .unwrap_or_default(),
        };
        for file in [own_file, fs::read(PathBuf::from("/etc/nccl.conf")).unwrap_or_default()] {
            for (name, value) in assignments(&String::from_utf8_lossy(&file)) {
                variables.entry(name.into()).or_insert_with(|| value.into());
            }
        }
        Ok(Self(Arc::new(variables)))
    }

    /// The value without stray spaces. An empty one counts as unset.
    pub fn get(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(|value| value.trim()).filter(|value| !value.is_empty())
    }

    pub fn with(&self, name: &str, value: &str) -> Self {
        let mut variables = BTreeMap::clone(&self.0);
        variables.insert(name.into(), value.into());
        Self(Arc::new(variables))
    }

    /// The first of `names` that is set, and its value.
    pub fn first<'a>(&self, names: &[&'a str]) -> Option<(&'a str, &str)> {
        names.iter().find_map(|&name| Some((name, self.get(name)?)))
    }

    /// Parses the first of `names` that is set.
    pub fn parse<T, E: ToString>(
        &self,
        names: &[&str],
        parse: impl FnOnce(&str) -> Result<T, E>,
    ) -> Result<Option<T>> {
        let parsed =
            |(name, value)| parse(value).map_err(|reason| Error::setting(name, value, reason));
        self.first(names).map(parsed).transpose()
    }

    /// Variables that look like a slip for one of ours or of `more`, each with the likely name.
    /// Names that resemble none are left alone, since Intel's oneCCL uses the same prefix.
    pub fn misspelt<'a>(&self, more: &[&'a str]) -> Vec<(&str, &'a str)> {
        let known = || NAMES.iter().chain(more).copied();
        let ours = |name: &&String| {
            name.get(..4).is_some_and(|prefix| prefix.eq_ignore_ascii_case("CCL_"))
        };
        let unknown =
            self.0.keys().filter(ours).filter(|name| !known().any(|known| known == *name));
        let guess = |name: &str| {
            let distance =
                |known: &str| strsim::damerau_levenshtein(&name.to_ascii_uppercase(), known);
            let is_close = |known: &&str| {
                distance(known) <= (known.len() / 5).min(3) || name.starts_with(known)
            };
            known().filter(is_close).min_by_key(|known| distance(known))
        };
        unknown.filter_map(|name| Some((name.as_str(), guess(name)?))).collect()
    }
}

/// The `NAME=value` lines of a settings file, the last first, since it wins.
fn assignments(file: &str) -> impl Iterator<Item = (&str, &str)> {
    let lines = file.trim_start_matches('\u{feff}').lines().rev().map(str::trim);
    let pairs =
        lines.filter_map(|line| line.strip_prefix("export ").unwrap_or(line).split_once('='));
    pairs
        .map(|(name, value)| {
            (
                name.trim(),
                value.split(" #").next().unwrap_or(value).trim().trim_matches(['"', '\'']),
            )
        })
        .filter(|(name, _)| name.starts_with("NCCL_") || name.starts_with("CCL_"))
}

impl FromIterator<(String, String)> for Environment {
    fn from_iter<I: IntoIterator<Item = (String, String)>>(variables: I) -> Self {
        Self(Arc::new(variables.into_iter().collect()))
    }
}

/// Shows no values, since some are secrets.
impl fmt::Debug for Environment {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Environment").finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn files_are_read_as_people_save_them() {
        let file = "\u{feff}NCCL_IB_HCA==mlx5_0\r\n# NCCL_X=1\r\n\r\n export NCCL_IB_TC = \"106\" # lossless\r\nPATH=x";
        assert_eq!(
            assignments(file).collect::<Vec<_>>(),
            [("NCCL_IB_TC", "106"), ("NCCL_IB_HCA", "=mlx5_0")]
        );
    }

    #[test]
    fn slips_get_a_suggestion_and_strangers_do_not() {
        let names =
            ["CCL_TIMOUT", "CCL_ALGORITHM", "ccl_log", "CCL_WORKER_COUNT", "CCL_ROOT", "CCL_SLOTS"];
        let environment: Environment =
            names.map(|name| (name.into(), "1".into())).into_iter().collect();
        let expected =
            [("CCL_ALGORITHM", "CCL_ALGO"), ("CCL_TIMOUT", "CCL_TIMEOUT"), ("ccl_log", "CCL_LOG")];
        assert_eq!(environment.misspelt(&[]), expected);
    }
}
