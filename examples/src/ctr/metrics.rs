//! How good predictions are. A prediction is a logit: the log of the odds of a click.

/// The area under the ROC curve: the chance that a click scores above a non-click, a tie counting
/// half. `None` unless there are both.
///
/// ```
/// let auc = sparsewire_examples::ctr::metrics::auc(&[0.1, 0.4, 0.35, 0.8], &[false, false, true, true]);
/// assert_eq!(auc, Some(0.75));
/// ```
pub fn auc(logits: &[f32], labels: &[bool]) -> Option<f64> {
    assert_eq!(logits.len(), labels.len());
    let mut ranked: Vec<_> = logits.iter().zip(labels).collect();
    ranked.sort_unstable_by(|a, b| a.0.total_cmp(b.0));
    let (mut clicks, mut others, mut wins) = (0.0, 0.0, 0.0);
    for tied in ranked.chunk_by(|a, b| a.0 == b.0) {
        let tied_clicks = tied.iter().filter(|(_, clicked)| **clicked).count() as f64;
        let tied_others = tied.len() as f64 - tied_clicks;
        wins += tied_clicks * (others + tied_others / 2.0);
        clicks += tied_clicks;
        others += tied_others;
    }
    (clicks * others > 0.0).then(|| wins / (clicks * others))
}

/// The mean of minus the natural log of the probability given to what happened.
pub fn log_loss(logits: &[f32], labels: &[bool]) -> f64 {
    assert_eq!(logits.len(), labels.len());
    let losses = logits.iter().zip(labels).map(|(&logit, &clicked)| {
        let against = f64::from(if clicked { -logit } else { logit });
        against.max(0.0) + (-against.abs()).exp().ln_1p()
    });
    losses.sum::<f64>() / labels.len() as f64
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn auc_equals_counting_pairs_when_scores_tie() {
        let mut rng = fastrand::Rng::with_seed(3);
        let scores: Vec<f32> = (0..300)
            .map(|_| [-1.0, -0.0, 0.0, 2.5][rng.usize(..4)])
            .collect();
        let labels: Vec<bool> = scores
            .iter()
            .map(|score| rng.f32() < 0.3 + score / 8.0)
            .collect();
        let with = |label| {
            scores
                .iter()
                .zip(&labels)
                .filter(move |(_, l)| **l == label)
        };
        let pairs: Vec<f64> = with(true)
            .flat_map(|(click, _)| with(false).map(move |(other, _)| click.partial_cmp(other)))
            .map(|order| (f64::from(order.unwrap() as i8) + 1.0) / 2.0)
            .collect();
        assert_eq!(
            auc(&scores, &labels),
            Some(pairs.iter().sum::<f64>() / pairs.len() as f64)
        );
    }

    #[test]
    fn auc_needs_both_labels() {
        assert_eq!(auc(&[1.0, 1.0], &[true, false]), Some(0.5));
        assert_eq!(auc(&[1.0, 2.0], &[true, true]), None);
        assert_eq!(auc(&[], &[]), None);
    }

    #[test]
    fn log_loss_has_its_known_values_and_does_not_overflow() {
        let logits = [0.9f32, 0.1, 0.2, 0.65].map(|p| (p / (1.0 - p)).ln());
        assert!((log_loss(&logits, &[true, false, false, true]) - 0.216_161_87).abs() < 1e-6);
        assert_eq!(log_loss(&[0.0], &[true]), std::f64::consts::LN_2);
        assert_eq!(log_loss(&[1000.0, 1000.0], &[true, false]), 500.0);
    }
}
