//! `NCCL_TESTS_SPLIT`, which divides the processes into groups that run side by side.

/// Gives each process the number of its group.
#[derive(Clone, Copy)]
pub struct Split {
    operation: fn(u32, u32) -> u32,
    operand: u32,
}

impl Split {
    /// Reads an operation and a number, as in `AND 0x7` or `%8`.
    pub fn parse(text: &str) -> Result<Self, String> {
        let text = text.to_ascii_lowercase();
        let operand =
            |names: [&str; 2]| number(names.iter().find_map(|name| text.strip_prefix(name))?);
        let divisor = |names| operand(names).filter(|&divisor| divisor > 0);
        let with = |operation: fn(u32, u32) -> u32| move |operand| Self { operation, operand };
        (operand(["and", "&"]).map(with(|process, mask| process & mask)))
            .or(operand(["or", "|"]).map(with(|process, mask| process | mask)))
            .or(divisor(["mod", "%"]).map(with(|process, divisor| process % divisor)))
            .or(divisor(["div", "/"]).map(with(|process, divisor| process / divisor)))
            .ok_or_else(|| "expected AND, OR, MOD or DIV and a number, as in \"MOD 8\"".into())
    }

    /// Reads `NCCL_TESTS_SPLIT_MASK`, which is hexadecimal with or without `0x`.
    pub fn parse_mask(text: &str) -> Result<Self, String> {
        Self::parse(&format!("&0x{}", text.to_ascii_lowercase().trim_start_matches("0x")))
            .map_err(|_| "expected a hexadecimal mask".into())
    }

    pub fn group_of(self, process: usize) -> u32 {
        (self.operation)(process as u32, self.operand)
    }
}

fn number(text: &str) -> Option<u32> {
    let text = text.trim();
    match text.split_at_checked(2) {
        Some(("0x", digits)) => u32::from_str_radix(digits, 16).ok(),
        Some(("0b", digits)) => u32::from_str_radix(digits, 2).ok(),
        _ => text.parse().ok(),
    }
}

#[cfg(test)]
mod tests {
    use super::Split;

    #[test]
    fn spellings() {
        for (text, group) in [("AND 0x7", 5), ("|0b10", 15), ("mod 4", 1), ("/ 4", 3)] {
            assert_eq!(Split::parse(text).unwrap().group_of(13), group, "{text}");
        }
        assert_eq!(Split::parse_mask("10").unwrap().group_of(17), 16);
        assert!(["MOD 0", "XOR 1", "AND", "7"].iter().all(|text| Split::parse(text).is_err()));
    }
}
