//! Keeps what peers and users chose from acting on a terminal or forging a line of a log.

use std::fmt::{self, Write};

use tracing_subscriber::field::MakeExt;
use tracing_subscriber::fmt::FormatFields;
use tracing_subscriber::fmt::format::debug_fn;

/// Shows a value with its control characters, line separators and direction marks escaped.
pub(crate) struct Plain<T>(pub T);

impl<T: fmt::Display> fmt::Display for Plain<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.to_string().chars().try_for_each(|c| {
            if c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}') {
                write!(f, "{}", c.escape_default())
            } else {
                f.write_char(c)
            }
        })
    }
}

/// Formats an event's fields on one line, whatever they hold.
pub(crate) fn log_fields() -> impl for<'a> FormatFields<'a> {
    debug_fn(|writer, field, value| match field.name() {
        "message" => write!(writer, "{}", Plain(format_args!("{value:?}"))),
        name => write!(writer, "{name}={}", Plain(format_args!("{value:?}"))),
    })
    .delimited(" ")
}
