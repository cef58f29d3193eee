//! Which keys a call uses.

/// A prime above any number of rows, so multiplying by it permutes them.
const SCATTER: u128 = 0x9e37_79b9_7f4a_7c55;

/// An endless supply of keys.
pub(super) enum Keys {
    Uniform {
        random: fastrand::Rng,
        rows: u64,
    },
    Zipf {
        random: fastrand::Rng,
        rows: u64,
        exponent: f64,
    },
    /// Each key is new.
    Fresh {
        drawn: u64,
    },
}

impl Keys {
    /// Keys in `0..rows`. All supplies with the same law have the same hot keys.
    pub fn random(rows: u64, zipf: Option<f64>) -> Self {
        let random = fastrand::Rng::new();
        match zipf {
            Some(exponent) => Self::Zipf {
                random,
                rows,
                exponent,
            },
            None => Self::Uniform { random, rows },
        }
    }

    pub fn fill(&mut self, keys: &mut [u64]) {
        match self {
            Self::Uniform { random, rows } => keys.fill_with(|| random.u64(..*rows)),
            Self::Zipf {
                random,
                rows,
                exponent,
            } => {
                // Rank k gets the area under x^-exponent from k - 1/2 to k + 1/2, which can be
                // inverted directly. The formula has a removable gap at exponent 1.
                let power = Some(1.0 - *exponent)
                    .filter(|power| power.abs() > 1e-6)
                    .unwrap_or(1e-6);
                let (first, last) = (0.5f64.powf(power), (*rows as f64 + 0.5).powf(power));
                keys.fill_with(|| {
                    let rank = (first + random.f64() * (last - first))
                        .powf(power.recip())
                        .round();
                    let rank = (rank as u64).clamp(1, *rows);
                    // Hot rows are not neighbours in real tables.
                    (u128::from(rank) * SCATTER % u128::from(*rows)) as u64
                });
            }
            Self::Fresh { drawn } => keys.fill_with(|| {
                *drawn += 1;
                drawn.wrapping_mul(0x9e37_79b9_7f4a_7c15)
            }),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Keys;

    #[test]
    fn zipf_keys_follow_the_law() {
        const ROWS: usize = 4096;
        for exponent in [0.0, 0.8, 1.0, 1.2] {
            let mut keys = vec![0; 400_000];
            let random = fastrand::Rng::with_seed(1);
            Keys::Zipf {
                random,
                rows: ROWS as u64,
                exponent,
            }
            .fill(&mut keys);
            let mut counts = [0u32; ROWS];
            keys.iter().for_each(|&key| counts[key as usize] += 1);
            counts.sort_unstable_by(|a, b| b.cmp(a));

            let weight =
                |ranks: usize| (1..=ranks).map(|k| (k as f64).powf(-exponent)).sum::<f64>();
            for hottest in [1, 40, 400] {
                let share = f64::from(counts[..hottest].iter().sum::<u32>()) / keys.len() as f64;
                let expected = weight(hottest) / weight(ROWS);
                assert!(
                    (share - expected).abs() < 0.025,
                    "{exponent}, {hottest}: {share} for {expected}"
                );
            }
        }
    }

    #[test]
    fn the_hottest_keys_are_far_apart() {
        for rows in [1_000_000, 4 << 20] {
            let mut keys = vec![0; 1000];
            let random = fastrand::Rng::with_seed(1);
            Keys::Zipf {
                random,
                rows,
                exponent: 3.0,
            }
            .fill(&mut keys);
            keys.sort_unstable();
            keys.dedup();
            assert!(
                keys.len() > 3 && keys.windows(2).all(|pair| pair[1] - pair[0] > 64),
                "{keys:?}"
            );
        }
    }
}
