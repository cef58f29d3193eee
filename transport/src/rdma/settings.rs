//! The `SPARSEWIRE_IB_*` settings, and NCCL's syntax for lists of cards.
//!
//! A cluster has usually described its fabric to NCCL already. So where one of ours is unset,
//! `NCCL_IB_HCA`, `_GID_INDEX`, `_SL`, `_TC` or `_PKEY` stands in, with the meaning that NCCL gives it.

/// The ring size when none is set: enough for 200 Gb/s over a 10 µs round trip, and small enough
/// for a dozen channels under the common 8 MiB memlock limit.
pub(super) const DEFAULT_RING_BYTES: usize = 256 << 10;
const MIN_RING_BYTES: usize = 4 << 10;
pub(super) const MAX_RING_BYTES: usize = 16 << 20;
/// 4.096 µs × 2^18 is 1.07 s. With 7 retries a dead link shows well inside a 30 s deadline.
const DEFAULT_TIMEOUT: u8 = 18;

/// Whose variable gave a value.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Owner {
    Sparsewire,
    Nccl,
}

impl Owner {
    pub fn variable(self, suffix: &str) -> String {
        match self {
            Self::Sparsewire => format!("SPARSEWIRE_IB_{suffix}"),
            Self::Nccl => format!("NCCL_IB_{suffix}"),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Partition {
    /// Ours is the key itself, since indices differ between ports.
    Key(u16),
    /// NCCL's is a place in the port's table.
    Index(u16),
}

/// Checked settings.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Settings {
    pub cards: Option<(CardFilter, Owner)>,
    pub gid_index: Option<(u8, Owner)>,
    pub service_level: u8,
    pub traffic_class: u8,
    pub partition: Option<Partition>,
    /// The exponent of the acknowledgement timeout.
    pub timeout: u8,
    pub ring_bytes: Option<usize>,
    /// The variables of NCCL's that are followed, each as `NAME=value`.
    pub followed: Vec<String>,
    /// Why one of NCCL's cannot be. That rules out RDMA, but not the transports that it says nothing of.
    pub problem: Option<String>,
}

impl Settings {
    /// Reads each variable through `lookup`. An empty value counts as unset.
    pub fn parse(lookup: impl Fn(&str) -> Option<String>) -> Result<Self, String> {
        let mut variables = Variables {
            lookup: &lookup,
            followed: Vec::new(),
            problem: None,
        };
        let list = "a list of devices such as mlx5_0,mlx5_1:2, which may start with ^ (all but \
                    these) and = (whole names)";
        let key = "a partition key from 0x0001 to 0xffff, other than 0x8000";
        let ring = "a power of two from 4KiB to 16MiB";

        let own_cards = variables.own("HCA", list, CardFilter::parse)?;
        let cards = variables.or_nccl(own_cards, "HCA", list, CardFilter::parse_nccl);
        let gid_index = variables.byte("GID_INDEX", 255)?;
        let service_level = variables.byte("SL", 15)?;
        let traffic_class = variables.byte("TC", 255)?;
        let own_partition = variables.own("PKEY", key, |text| {
            let key = u16::try_from(number(text)?).ok()?;
            (key & 0x7fff != 0).then_some(Partition::Key(key))
        })?;
        let partition =
            variables.or_nccl(own_partition, "PKEY", "an index from 0 to 65535", |text| {
                number(text)?.try_into().ok().map(Partition::Index)
            });
        // Zero would mean that the card waits for ever.
        let timeout =
            variables.own("TIMEOUT", "a number from 1 to 31", |text| byte(text, 1, 31))?;
        let ring_bytes = variables.own("RING_BYTES", ring, |text| {
            size(text).filter(|&n| is_ring_size(n))
        })?;
        Ok(Self {
            cards,
            gid_index,
            service_level: service_level.map_or(0, |(level, _)| level),
            traffic_class: traffic_class.map_or(0, |(class, _)| class),
            partition: partition.map(|(partition, _)| partition),
            timeout: timeout.unwrap_or(DEFAULT_TIMEOUT),
            ring_bytes,
            followed: variables.followed,
            problem: variables.problem,
        })
    }
}

/// The environment, and what has been taken from NCCL's part of it.
struct Variables<'a> {
    lookup: &'a dyn Fn(&str) -> Option<String>,
    followed: Vec<String>,
    problem: Option<String>,
}

impl Variables<'_> {
    fn text(&self, name: &str) -> Option<String> {
        (self.lookup)(name).filter(|text| !text.trim().is_empty())
    }

    fn own<T>(
        &self,
        suffix: &str,
        expected: &str,
        parse: impl Fn(&str) -> Option<T>,
    ) -> Result<Option<T>, String> {
        let name = Owner::Sparsewire.variable(suffix);
        let Some(text) = self.text(&name) else {
            return Ok(None);
        };
        match parse(text.trim()) {
            Some(value) => Ok(Some(value)),
            None => Err(format!("{name} is {text:?}, but must be {expected}")),
        }
    }

    fn or_nccl<T>(
        &mut self,
        own: Option<T>,
        suffix: &str,
        expected: &str,
        parse: impl Fn(&str) -> Option<T>,
    ) -> Option<(T, Owner)> {
        let name = Owner::Nccl.variable(suffix);
        // NCCL takes -1 as unset.
        let text = self.text(&name).filter(|text| text.trim() != "-1");
        if let Some(value) = own {
            return Some((value, Owner::Sparsewire));
        }
        let text = text?;
        let Some(value) = parse(text.trim()) else {
            let ours = Owner::Sparsewire.variable(suffix);
            self.problem = Some(format!(
                "{name} is {text:?}, but must be {expected}. Correct it, or set {ours}"
            ));
            return None;
        };
        self.followed.push(format!("{name}={}", text.trim()));
        Some((value, Owner::Nccl))
    }

    /// A number from 0 to `high` that means the same in both variables.
    fn byte(&mut self, suffix: &str, high: u8) -> Result<Option<(u8, Owner)>, String> {
        let expected = format!("a number from 0 to {high}");
        let parse = |text: &str| byte(text, 0, high);
        let own = self.own(suffix, &expected, parse)?;
        Ok(self.or_nccl(own, suffix, &expected, parse))
    }
}

fn byte(text: &str, low: u8, high: u8) -> Option<u8> {
    u8::try_from(number(text)?)
        .ok()
        .filter(|n| (low..=high).contains(n))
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
#[derive(Clone, Debug, PartialEq)]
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

    /// NCCL also passes over empty entries, and takes a rail and a plane after the port.
    fn parse_nccl(text: &str) -> Option<Self> {
        let entries = text.split(',').filter(|entry| !entry.is_empty());
        let entries = entries.map(|entry| {
            let fields = entry.split(':').take(2).filter(|field| !field.is_empty());
            fields.collect::<Vec<_>>().join(":")
        });
        Self::parse(&entries.collect::<Vec<_>>().join(","))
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
        listed != self.exclude
    }
}

#[cfg(test)]
impl Settings {
    /// Settings from pairs such as `("SL", "3")` and `("NCCL_IB_SL", "3")`.
    pub fn with(pairs: &[(&str, &str)]) -> Result<Self, String> {
        Self::parse(|name| {
            let suffix = name.strip_prefix("SPARSEWIRE_IB_").unwrap_or(name);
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
                ports.map(|(name, port)| cards
                    .as_ref()
                    .is_none_or(|cards| cards.0.allows(name, port))),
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
        assert_eq!(settings.partition, Some(Partition::Key(0x8003)));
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
