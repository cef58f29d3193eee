//! The `SPARSEWIRE_IB_*` settings, and NCCL's syntax for lists of cards.

/// The ring size when none is set: enough for 200 Gb/s over a 10 µs round trip, and small enough
/// for a dozen channels under the common 8 MiB memlock limit.
pub(super) const DEFAULT_RING_BYTES: usize = 256 << 10;
const MIN_RING_BYTES: usize = 4 << 10;
pub(super) const MAX_RING_BYTES: usize = 16 << 20;
/// 4.096 µs × 2^18 is 1.07 s. With 7 retries a dead link shows well inside a 30 s deadline.
const DEFAULT_TIMEOUT: u8 = 18;

/// Checked settings.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Settings {
    pub cards: CardFilter,
    pub gid_index: Option<u8>,
    pub service_level: u8,
    pub traffic_class: u8,
    /// A partition key, not its index: indices differ between ports.
    pub pkey: Option<u16>,
    /// The exponent of the acknowledgement timeout.
    pub timeout: u8,
    pub ring_bytes: Option<usize>,
}

impl Settings {
    /// Reads each variable through `lookup`. An empty value counts as unset.
    pub fn parse(lookup: impl Fn(&str) -> Option<String>) -> Result<Self, String> {
        fn read<T>(
            lookup: &dyn Fn(&str) -> Option<String>,
            suffix: &str,
            expected: &str,
            parse: impl Fn(&str) -> Option<T>,
        ) -> Result<Option<T>, String> {
            let name = format!("SPARSEWIRE_IB_{suffix}");
            let Some(text) = lookup(&name).filter(|text| !text.trim().is_empty()) else {
                return Ok(None);
            };
            let value = parse(text.trim());
            value
                .map(Some)
                .ok_or_else(|| format!("{name} is {text:?}, but must be {expected}"))
        }
        let byte = |suffix, low: u8, high: u8| {
            read(
                &lookup,
                suffix,
                &format!("a number from {low} to {high}"),
                |text| {
                    u8::try_from(number(text)?)
                        .ok()
                        .filter(|n| (low..=high).contains(n))
                },
            )
        };
        let cards = "a list of devices such as mlx5_0,mlx5_1:2, which may start with ^ (all but \
                     these) and = (whole names)";
        let pkey = "a partition key from 0x0001 to 0xffff, other than 0x8000";
        let ring = "a power of two from 4KiB to 16MiB";
        Ok(Self {
            cards: read(&lookup, "HCA", cards, CardFilter::parse)?.unwrap_or_default(),
            gid_index: byte("GID_INDEX", 0, 255)?,
            service_level: byte("SL", 0, 15)?.unwrap_or(0),
            traffic_class: byte("TC", 0, 255)?.unwrap_or(0),
            pkey: read(&lookup, "PKEY", pkey, |text| {
                u16::try_from(number(text)?)
                    .ok()
                    .filter(|key| key & 0x7fff != 0)
            })?,
            // Zero would mean that the card waits for ever.
            timeout: byte("TIMEOUT", 1, 31)?.unwrap_or(DEFAULT_TIMEOUT),
            ring_bytes: read(&lookup, "RING_BYTES", ring, |text| {
                size(text).filter(|&n| is_ring_size(n))
            })?,
        })
    }
}

pub(super) fn is_ring_size(bytes: usize) -> bool {
    bytes.is_power_of_two() && (MIN_RING_BYTES..=MAX_RING_BYTES).contains(&bytes)
}

fn number(text: &str) -> Option<usize> {
    match text.strip_prefix("0x").or(text.strip_prefix("0X")) {
        Some(hex) => usize::from_str_radix(hex, 16).ok(),
        None => text.parse().ok(),
    }
}

fn size(text: &str) -> Option<usize> {
    let text = text.to_ascii_lowercase();
    for (unit, shift) in [("kib", 10), ("k", 10), ("mib", 20), ("m", 20)] {
        if let Some(count) = text.strip_suffix(unit) {
            return number(count.trim_end())?.checked_mul(1 << shift);
        }
    }
    number(&text)
}

/// Which ports may be used: `[^][=]name[:port],...`. Names are prefixes unless `=` is given.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct CardFilter {
    exclude: bool,
    exact: bool,
    entries: Vec<(String, Option<u8>)>,
}

impl CardFilter {
    fn parse(text: &str) -> Option<Self> {
        let (exclude, text) = text
            .strip_prefix('^')
            .map_or((false, text), |rest| (true, rest));
        let (exact, text) = text
            .strip_prefix('=')
            .map_or((false, text), |rest| (true, rest));
        let entry = |entry: &str| {
            let (name, port) = match entry.trim().split_once(':') {
                Some((name, port)) => (name, Some(port.parse().ok().filter(|&port| port > 0)?)),
                None => (entry.trim(), None),
            };
            let is_name = !name.is_empty() && !name.contains(['^', '=', ' ']);
            is_name.then(|| (name.to_owned(), port))
        };
        let entries = text
            .split_terminator(',')
            .map(entry)
            .collect::<Option<Vec<_>>>()?;
        (!entries.is_empty()).then_some(Self {
            exclude,
            exact,
            entries,
        })
    }

    pub fn allows(&self, device: &str, port: u8) -> bool {
        let listed = self.entries.iter().any(|(name, only_port)| {
            let named = if self.exact {
                device == name
            } else {
                device.starts_with(name)
            };
            named && only_port.is_none_or(|only| only == port)
        });
        self.entries.is_empty() || listed != self.exclude
    }
}

#[cfg(test)]
impl Settings {
    /// Settings from pairs such as `("SL", "3")`.
    pub fn with(pairs: &[(&str, &str)]) -> Result<Self, String> {
        Self::parse(|name| {
            let suffix = name.strip_prefix("SPARSEWIRE_IB_")?;
            pairs
                .iter()
                .find(|pair| pair.0 == suffix)
                .map(|pair| pair.1.to_owned())
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn card_lists_follow_nccl() {
        let ports = [("mlx5_1", 1), ("mlx5_1", 2), ("mlx5_10", 1), ("rxe0", 1)];
        for (list, expected) in [
            ("", [true, true, true, true]),
            ("mlx5", [true, true, true, false]),
            ("mlx5_1", [true, true, true, false]),
            ("=mlx5_1", [true, true, false, false]),
            ("=mlx5_1:2, rxe0,", [false, true, false, true]),
            ("^mlx5_1", [false, false, false, true]),
            ("^=mlx5_1:1", [false, true, true, true]),
        ] {
            let cards = Settings::with(&[("HCA", list)]).unwrap().cards;
            assert_eq!(
                ports.map(|(name, port)| cards.allows(name, port)),
                expected,
                "{list}"
            );
        }
    }

    #[test]
    fn numbers_may_be_hexadecimal_and_sizes_may_have_units() {
        let pairs = [
            ("PKEY", "0x8003"),
            ("TC", " 106 "),
            ("RING_BYTES", "1 MiB"),
            ("SL", ""),
        ];
        let settings = Settings::with(&pairs).unwrap();
        assert_eq!(settings.pkey, Some(0x8003));
        assert_eq!((settings.traffic_class, settings.service_level), (106, 0));
        assert_eq!(settings.ring_bytes, Some(1 << 20));
    }

    #[test]
    fn a_bad_value_names_the_variable_and_the_value() {
        for (name, values) in [
            (
                "HCA",
                &["^", "a,,b", "mlx5_0:0", "mlx5_0:x", "=^mlx5_0"][..],
            ),
            ("GID_INDEX", &["-1", "256", "auto"]),
            ("SL", &["16"]),
            ("TC", &["256"]),
            ("PKEY", &["0", "0x8000", "0x10000"]),
            ("TIMEOUT", &["0", "32", "1s"]),
            ("RING_BYTES", &["100000", "2K", "32M", "99999999999999999M"]),
        ] {
            for value in values {
                let error = Settings::with(&[(name, value)]).unwrap_err();
                assert!(
                    error.starts_with(&format!("SPARSEWIRE_IB_{name} is {value:?}, but")),
                    "{error}"
                );
            }
        }
    }
}
