//! Which of a server's shards a key belongs to.
//!
//! A key hashes to one of 65,536 slots. A server has a range of them, and each of its shards a
//! range of those.

/// There are `2^SLOT_BITS` slots.
pub const SLOT_BITS: u32 = 16;
/// The most shards on a server.
pub const MAX_SHARDS: usize = 64;

/// The finaliser of SplitMix64.
#[inline(always)]
pub(crate) fn mix(key: u64) -> u64 {
    let x = (key ^ (key >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let x = (x ^ (x >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    x ^ (x >> 31)
}

/// The slot of a sparse table's key. Every client and every checkpoint relies on it.
#[inline(always)]
pub fn slot_of(key: u64) -> u64 {
    mix(key) >> (64 - SLOT_BITS)
}

/// An array's short rows go to shards in runs of sixteen, whose versions fill a cache line.
#[inline(always)]
fn run_log2(dim: usize) -> u32 {
    if dim >= 1024 { 0 } else { 4 }
}

/// How a server's slots are cut into shards.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Sharding {
    servers: u32,
    log2: u32,
}

impl Sharding {
    /// One shard has every key.
    pub const ONE: Self = Self {
        servers: 1,
        log2: 0,
    };

    /// For one of `servers` servers that has `shards` shards.
    ///
    /// # Panics
    ///
    /// Unless `shards` is a power of two up to [`MAX_SHARDS`].
    pub fn new(servers: usize, shards: usize) -> Self {
        assert!(
            shards.is_power_of_two() && shards <= MAX_SHARDS,
            "a server cannot have {shards} shards"
        );
        Self {
            servers: servers as u32,
            log2: shards.ilog2(),
        }
    }

    /// The number of shards.
    #[inline(always)]
    pub fn count(self) -> usize {
        1 << self.log2
    }

    #[inline(always)]
    pub(crate) fn log2(self) -> u32 {
        self.log2
    }

    /// The shard of a sparse table's key.
    #[inline(always)]
    pub(crate) fn of_key(self, key: u64) -> usize {
        let in_all = u64::from(self.servers) << self.log2;
        ((slot_of(key) * in_all) >> SLOT_BITS) as usize & (self.count() - 1)
    }

    /// The shard of an array's row.
    #[inline(always)]
    pub(crate) fn of_row(self, id: u64, dim: usize) -> usize {
        (id >> run_log2(dim)) as usize & (self.count() - 1)
    }

    /// A shard's rows of an array that has `len`.
    pub(crate) fn rows_of(self, shard: usize, len: u64, dim: usize) -> impl Iterator<Item = u64> {
        let run = 1 << run_log2(dim);
        let starts = (shard as u64 * run..len).step_by((run as usize) << self.log2);
        starts.flat_map(move |start| start..len.min(start + run))
    }

    pub(crate) fn to_bits(self) -> u64 {
        u64::from(self.servers) << 8 | u64::from(self.log2)
    }

    #[inline(always)]
    pub(crate) fn from_bits(bits: u64) -> Self {
        Self {
            servers: (bits >> 8) as u32,
            log2: (bits as u32 & 0xff).min(MAX_SHARDS.ilog2()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_hash_is_the_published_splitmix64() {
        // The generator's first output for seed 0.
        assert_eq!(mix(0x9e37_79b9_7f4a_7c15), 0xe220_a839_7b1d_cdaf);
    }

    #[test]
    fn a_shard_is_a_range_of_its_servers_slots() {
        let (servers, sharding) = (3, Sharding::new(3, 8));
        let place = |key| {
            (
                slot_of(key),
                (slot_of(key) * servers) >> SLOT_BITS,
                sharding.of_key(key),
            )
        };
        let mut places = Vec::from_iter((0..10_000).map(place));
        places.sort_unstable();
        let mut shards = Vec::from_iter(places.iter().map(|&(_, server, shard)| (server, shard)));
        shards.dedup();
        assert_eq!(
            shards,
            Vec::from_iter((0..24).map(|n| (n / 8, n as usize % 8)))
        );
    }
}
