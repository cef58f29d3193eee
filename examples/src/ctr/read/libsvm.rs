//! LIBSVM lines: `label index:value index:value ... # comment`. An index is the table's key.

use anyhow::{Result, bail};

use super::{is_label, quote};
use crate::ctr::Feature;
use crate::ctr::model::BIAS_KEY;

/// Whether a file that starts with this line is meant as LIBSVM, be the line right or wrong.
pub(super) fn recognises(line: &str) -> bool {
    let mut words = words(line);
    let is_number = words
        .next()
        .is_some_and(|label| label.parse::<f32>().is_ok());
    let rest: Vec<_> = words.collect();
    rest.iter().any(|word| word.contains(':')) || is_number && rest.is_empty()
}

/// Whether a line starts as only a sample does: with a label, and then a feature or nothing.
pub(super) fn is_sample(line: &str) -> bool {
    words(line).next().is_some_and(is_label) && (has_feature(line) || words(line).count() == 1)
}

/// Whether any word is of the form `index:value`.
pub(super) fn has_feature(line: &str) -> bool {
    words(line)
        .filter_map(|word| word.split_once(':'))
        .any(|(index, value)| index.parse::<u64>().is_ok() && value.parse::<f32>().is_ok())
}

/// Appends the line's features in order of index, and returns its label.
pub(super) fn parse<'a>(line: &'a str, features: &mut Vec<Feature>) -> Result<&'a str> {
    let mut words = words(line);
    let label = words.next().unwrap_or_default();
    for word in words.filter(|word| !word.starts_with("qid:")) {
        let Some((index, value)) = word.split_once(':') else {
            bail!("{} is not of the form index:value", quote(word));
        };
        let Some(key) = index.parse().ok().filter(|&key| key != BIAS_KEY) else {
            bail!(
                "the index in {} is not a whole number from 0 to 2^64 - 2",
                quote(word)
            );
        };
        let Some(value) = value.parse::<f32>().ok().filter(|value| value.is_finite()) else {
            bail!("the value in {} is not a finite number", quote(word));
        };
        features.push(Feature { key, value });
    }
    features.sort_unstable_by_key(|feature| feature.key);
    if let Some(pair) = features.windows(2).find(|pair| pair[0].key == pair[1].key) {
        bail!("index {} appears twice", pair[0].key);
    }
    features.retain(|feature| feature.value != 0.0);
    Ok(label)
}

fn words(line: &str) -> impl Iterator<Item = &str> {
    line.split_once('#')
        .map_or(line, |(data, _)| data)
        .split_whitespace()
}
