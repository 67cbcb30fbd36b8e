//! The training data: a file of any size and encoding, read a few bytes at a time.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;

/// How many bytes the model sees before the one that it predicts.
pub const CONTEXT: usize = 4;
/// Stands for what came before the file's first byte.
pub const START: u8 = b'\n';

pub struct Example {
    pub context: [u8; CONTEXT],
    pub next: u8,
}

pub struct Text {
    file: File,
    len: u64,
}

impl Text {
    pub fn open(path: &Path) -> io::Result<Self> {
        match path.metadata()? {
            about if !about.is_file() => Err(io::Error::other("it is not a regular file")),
            about if about.len() == 0 => Err(io::Error::other("it is empty")),
            about => Ok(Self { file: File::open(path)?, len: about.len() }),
        }
    }

    /// Where a step's examples lie. That depends on the step alone, not on how many ranks share them.
    pub fn batch(&self, step: u64, size: usize) -> impl Iterator<Item = u64> {
        let mut random = fastrand::Rng::with_seed(step);
        (0..size).map(move |_| random.u64(..self.len))
    }

    /// The byte at `offset`, and those before it.
    pub fn example(&self, offset: u64) -> io::Result<Example> {
        let mut window = [START; CONTEXT + 1];
        let before = offset.min(CONTEXT as u64);
        self.file.read_exact_at(&mut window[CONTEXT - before as usize..], offset - before)?;
        let [context @ .., next] = window;
        Ok(Example { context, next })
    }
}

/// Made-up bytes need be neither UTF-8 nor safe for a terminal.
pub fn printable(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).replace(|c: char| c.is_control() && c != '\n', " ")
}
