//! Reads variables forgivingly.

use std::ops::RangeInclusive;

use super::SettingError;
use super::ports::DeviceList;

pub struct Reader<'a>(pub &'a dyn Fn(&str) -> Option<String>);

impl Reader<'_> {
    /// `parse` sees the value in lower case, without spaces or quotes around it.
    pub fn value<T>(
        &self,
        name: &str,
        expected: &str,
        parse: impl FnOnce(&str) -> Option<T>,
    ) -> Result<Option<T>, SettingError> {
        let Some((variable, value)) = self.find(name) else { return Ok(None) };
        match parse(&bare(&value).to_lowercase()) {
            Some(parsed) => Ok(Some(parsed)),
            None => Err(SettingError { variable, value, expected: expected.into() }),
        }
    }

    /// As in NCCL, -1 asks for the default.
    pub fn number(
        &self,
        name: &str,
        range: RangeInclusive<i64>,
    ) -> Result<Option<i64>, SettingError> {
        let expected = format!("a whole number from {} to {}", range.start(), range.end());
        let parse = |text: &str| match text {
            "-1" | "auto" => Some(None),
            _ => integer(text).filter(|number| range.contains(number)).map(Some),
        };
        Ok(self.value(name, &expected, parse)?.flatten())
    }

    pub fn devices(&self, name: &str) -> Result<Option<DeviceList>, SettingError> {
        let source = self.find(name).map(|(variable, value)| format!("{variable}={value}"));
        let parse = |text: &str| DeviceList::parse(text, source?);
        self.value(name, "a list such as mlx5_0,mlx5_1:1 or ^=mlx5_2", parse)
    }

    fn find(&self, name: &str) -> Option<(String, String)> {
        [name.to_owned(), format!("N{name}")].into_iter().find_map(|variable| {
            let value = (self.0)(&variable).filter(|value| !bare(value).is_empty())?;
            Some((variable, value))
        })
    }
}

/// Files of variables often leave their quotes and carriage returns in the value.
fn bare(value: &str) -> &str {
    value.trim_matches(|c: char| c.is_whitespace() || c == '"' || c == '\'')
}

pub fn integer(text: &str) -> Option<i64> {
    match text.strip_prefix("0x") {
        Some(digits) => i64::from_str_radix(digits, 16).ok(),
        None => text.parse().ok(),
    }
}

pub fn boolean(text: &str) -> Option<bool> {
    match text {
        "1" | "true" | "yes" | "y" | "on" => Some(true),
        "0" | "false" | "no" | "n" | "off" => Some(false),
        _ => None,
    }
}
