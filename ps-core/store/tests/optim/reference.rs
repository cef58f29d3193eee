//! Agreement with figures recorded from PyTorch, MindSpore, MXNet and PaddlePaddle.

#[path = "../reference/mod.rs"]
mod recorded;

use recorded::File;
use serde::Deserialize;
use serde_json::Value;
use sparsewire_store::optim::{Registry, Schedule};

fn check(file: File) {
    for case in &file.cases {
        let optimizer = case.optimizer.clone().unwrap();
        let rule = Registry::default().rule(&optimizer).unwrap();
        assert_eq!(
            rule.steps_untouched_rows(),
            case.updates == "all",
            "{optimizer}"
        );
        let mut table = file.initial.clone();
        let dim = table[0].len();
        let mut states = vec![vec![f32::NAN; rule.state_len(dim)]; table.len()];
        states.iter_mut().for_each(|state| rule.init_state(state));
        for ((push, after), count) in file.pushes.iter().zip(&case.after).zip(1..) {
            let step = rule.begin(if rule.counts_steps() { count } else { 0 }, 1.0);
            for (key, (row, state)) in table.iter_mut().zip(&mut states).enumerate() {
                let mut sum = vec![0.0; dim];
                for (_, grad) in push
                    .keys
                    .iter()
                    .zip(&push.grads)
                    .filter(|(k, _)| **k == key)
                {
                    sum.iter_mut().zip(grad).for_each(|(sum, g)| *sum += g);
                }
                if push.keys.contains(&key) || rule.steps_untouched_rows() {
                    rule.update(&step, row, state, &sum);
                }
                for (got, want) in row.iter().zip(&after[key]) {
                    let close = (got - want).abs() <= 1e-5;
                    assert!(
                        close,
                        "{optimizer}, push {count}, row {key}: {got}, not {want}"
                    );
                }
            }
        }
    }
}

#[test]
fn optimizers_match_pytorch() {
    check(recorded::pytorch());
}

#[test]
fn optimizers_match_mindspore() {
    check(recorded::mindspore());
}

#[test]
fn optimizers_given_in_mxnet_names_match_mxnet() {
    check(recorded::mxnet());
}

#[test]
fn schedules_match_paddle() {
    let file: Value = serde_json::from_str(include_str!("../reference/paddle.json")).unwrap();
    let cases = file["cases"].as_array().unwrap();
    assert_eq!(cases.len(), 7);
    for case in cases {
        let params = &case["params"];
        let number = |key: &str| params[key].as_f64().unwrap();
        let steps = |key: &str| params[key].as_u64().unwrap();
        let name = case["name"].as_str().unwrap();
        let schedule = match name.trim_start_matches("paddle.optimizer.lr.") {
            "ExponentialDecay" => Schedule::exponential(number("gamma")),
            "NaturalExpDecay" => Schedule::natural_exp(number("gamma")),
            "InverseTimeDecay" => Schedule::inverse_time(number("gamma")),
            "NoamDecay" => Schedule::noam(steps("d_model"), steps("warmup_steps")),
            "PiecewiseDecay" => Schedule::piecewise(
                &Vec::deserialize(&params["boundaries"]).unwrap(),
                &Vec::deserialize(&params["values"]).unwrap(),
            ),
            "PolynomialDecay" => {
                Schedule::polynomial(steps("decay_steps"), number("end_lr"), number("power"))
            }
            "CosineAnnealingDecay" => Schedule::cosine(steps("T_max"), number("eta_min")),
            other => panic!("{other}"),
        };
        let multiplier = Registry::default().schedule(&schedule).unwrap();
        let rates: [f64; 20] = Deserialize::deserialize(&case["rate_at_step"]).unwrap();
        for (step, want) in (0..).zip(rates) {
            assert!(
                (multiplier(step) - want).abs() < 1e-12,
                "{schedule} at step {step}"
            );
        }
    }
}
