//! Splits PTX into words and punctuation.

use crate::error::{Result, bail, ensure, error};

/// A cursor over the tokens of a module, each with its line.
pub struct Tokens<'a> {
    tokens: Vec<(&'a str, u32)>,
    next: usize,
}

impl<'a> Tokens<'a> {
    pub fn new(text: &'a str) -> Self {
        let (mut tokens, mut line, mut rest) = (Vec::with_capacity(text.len() / 4), 1, text);
        let until = |rest: &str, end: &str| rest.find(end).unwrap_or(rest.len());
        while let Some(first) = rest.chars().next() {
            let (length, keep) = match first {
                ' ' | '\t' | '\r' | '\n' => (1, false),
                '/' if rest.starts_with("//") => (until(rest, "\n"), false),
                '/' if rest.starts_with("/*") => (rest.len().min(until(rest, "*/") + 2), false),
                '"' => (rest.len().min(until(&rest[1..], "\"") + 2), true),
                '.' | '%' | '$' | '_' | '0'..='9' | 'a'..='z' | 'A'..='Z' => {
                    (word_length(rest.as_bytes()), true)
                }
                _ => (first.len_utf8(), true),
            };
            let (token, after) = rest.split_at(length);
            if keep {
                tokens.push((token, line));
            } else {
                line += token.bytes().filter(|&byte| byte == b'\n').count() as u32;
            }
            rest = after;
        }
        Self { tokens, next: 0 }
    }

    /// The next token, or an empty one at the end.
    pub fn peek(&self) -> &'a str {
        self.tokens.get(self.next).map_or("", |token| token.0)
    }

    /// The line of the token last taken.
    pub fn line(&self) -> u32 {
        self.tokens.get(self.next.saturating_sub(1)).map_or(1, |token| token.1)
    }

    pub fn take(&mut self) -> Result<&'a str> {
        let token = self.peek();
        ensure!(!token.is_empty(), InvalidPtx, "the text ends too early");
        self.next += 1;
        Ok(token)
    }

    pub fn accept(&mut self, token: &str) -> bool {
        let found = self.peek() == token;
        self.next += usize::from(found);
        found
    }

    pub fn expect(&mut self, token: &str) -> Result {
        let found = self.take()?;
        ensure!(found == token, InvalidPtx, "expected `{token}`, found `{found}`");
        Ok(())
    }

    /// An integer, or the bits of a float in hexadecimal.
    pub fn number(&mut self) -> Result<u64> {
        let negative = self.accept("-");
        let token = self.take()?;
        let digits = token.strip_suffix('U').unwrap_or(token);
        let value = match digits.as_bytes() {
            [b'0', b'x' | b'X', ..] => u64::from_str_radix(&digits[2..], 16),
            [b'0', b'f' | b'F' | b'd' | b'D', ..] if !negative => {
                u64::from_str_radix(&digits[2..], 16)
            }
            [b'0', b'b' | b'B', ..] => u64::from_str_radix(&digits[2..], 2),
            [b'0', _, ..] => u64::from_str_radix(digits, 8),
            _ => digits.parse(),
        };
        let value = value.map_err(|_| error!(InvalidPtx, "expected a number, found `{token}`"))?;
        Ok(if negative { value.wrapping_neg() } else { value })
    }

    /// A count or size, small enough that sums and products of a few cannot overflow.
    pub fn size(&mut self) -> Result<usize> {
        match self.number()? {
            size @ ..=0x100_0000 => Ok(size as usize),
            size => bail!(InvalidPtx, "{size} is above the limit of 2^24"),
        }
    }

    pub fn skip_line(&mut self) {
        let line = self.line();
        self.next += self.tokens[self.next..].iter().take_while(|token| token.1 == line).count();
    }

    pub fn skip_past(&mut self, token: &str) -> Result {
        while self.take()? != token {}
        Ok(())
    }

    /// The labels of the block just opened, without those of the blocks within it.
    pub fn labels_ahead(&self) -> Vec<&'a str> {
        let (mut labels, mut depth) = (Vec::new(), 0);
        for pair in self.tokens[self.next..].windows(2) {
            match (pair[0].0, pair[1].0) {
                ("{", _) => depth += 1,
                ("}", _) if depth == 0 => break,
                ("}", _) => depth -= 1,
                (label, ":") if depth == 0 => labels.push(label),
                _ => {}
            }
        }
        labels
    }
}

/// An opcode keeps its modifiers, but a directive ends at the next dot.
fn word_length(text: &[u8]) -> usize {
    let mut length = 1;
    loop {
        match text[length..] {
            [b':', b':', ..] => length += 2,
            [b'.', ..] if text[0] != b'.' => length += 1,
            [b'$' | b'_' | b'0'..=b'9' | b'a'..=b'z' | b'A'..=b'Z', ..] => length += 1,
            _ => return length,
        }
    }
}
