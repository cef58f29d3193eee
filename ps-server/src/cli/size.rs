//! Sizes, as flags and Python's arguments give them.

/// Parses `4096`, `64KiB`, `1.5G` or `8GB`. A bare letter is a binary unit, as in Slurm.
pub fn parse_bytes(text: &str) -> Result<u64, String> {
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let unit = unit.trim().to_ascii_lowercase();
    let scale = match unit.as_bytes() {
        [] | [b'b'] => Some(1.0),
        [prefix, rest @ ..] => b"kmgt"
            .iter()
            .position(|known| known == prefix)
            .and_then(|power| match rest {
                b"" | b"i" | b"ib" => Some(1024f64.powi(power as i32 + 1)),
                b"b" => Some(1000f64.powi(power as i32 + 1)),
                _ => None,
            }),
    };
    let bytes = number
        .trim()
        .parse::<f64>()
        .ok()
        .zip(scale)
        .map(|(number, scale)| number * scale);
    let bytes = bytes.filter(|bytes| (0.0..u64::MAX as f64).contains(bytes));
    bytes
        .map(|bytes| bytes as u64)
        .ok_or_else(|| format!("{text:?} is not a size such as 4096, 64KiB or 8GiB"))
}

#[cfg(test)]
mod tests {
    use super::parse_bytes;

    #[test]
    fn units_are_binary_unless_they_end_in_a_plain_b() {
        for (text, bytes) in [
            ("0", 0),
            ("12b", 12),
            ("64KiB", 65_536),
            ("1.5G", 3 << 29),
            ("8 GB", 8_000_000_000),
        ] {
            assert_eq!(parse_bytes(text), Ok(bytes), "{text}");
        }
    }

    #[test]
    fn nonsense_is_refused() {
        for text in ["", "GiB", "-1", "1e3", "8 gigs", "99999999999T"] {
            assert!(parse_bytes(text).is_err(), "{text}");
        }
    }
}
