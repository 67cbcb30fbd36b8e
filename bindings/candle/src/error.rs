//! What can go wrong.

/// The result of a call into this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed. `?` turns it into candle's error.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// An argument was wrong, or a rank or a link failed.
    #[error(transparent)]
    Ccl(#[from] ccl::Error),

    /// candle failed.
    #[error(transparent)]
    Candle(#[from] candle_core::Error),
}

impl Error {
    pub(crate) fn argument(reason: impl Into<String>) -> Self {
        Self::Ccl(ccl::Error::Argument(reason.into()))
    }
}

impl From<Error> for candle_core::Error {
    fn from(error: Error) -> Self {
        match error {
            Error::Ccl(error) => Self::wrap(error),
            Error::Candle(error) => error,
        }
    }
}
