//! Agreement with figures recorded from PyTorch, MindSpore, MXNet and PaddlePaddle.
//!
//! An optimizer file has a table, five pushes with duplicate keys, and for each case the whole
//! table after each push. Each file names the version of its framework.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::Value;
use sparsewire::optim::{Optimizer, Registry, Schedule};

#[derive(Deserialize)]
struct File {
    initial: Vec<Vec<f32>>,
    pushes: Vec<Push>,
    cases: Vec<Case>,
}

#[derive(Deserialize)]
struct Push {
    keys: Vec<usize>,
    grads: Vec<Vec<f32>>,
}

#[derive(Deserialize)]
struct Case {
    name: String,
    updates: String,
    params: BTreeMap<String, Value>,
    after: Vec<Vec<Vec<f32>>>,
}

fn check(json: &str, cases: usize, translate: fn(&Case) -> Optimizer) {
    let file: File = serde_json::from_str(json).unwrap();
    assert_eq!(file.cases.len(), cases);
    for case in &file.cases {
        let optimizer = translate(case);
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
        assert_eq!(case.after.len(), file.pushes.len());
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

fn with_params(optimizer: Optimizer, case: &Case) -> Optimizer {
    case.params
        .iter()
        .fold(optimizer, |optimizer, (key, value)| {
            match (key.as_str(), value) {
                ("betas", _) => {
                    optimizer.betas(value[0].as_f64().unwrap(), value[1].as_f64().unwrap())
                }
                ("initial_accumulator_value" | "initial_accum", _) => {
                    optimizer.initial_accumulator(value.as_f64().unwrap())
                }
                (_, Value::Bool(flag)) => optimizer.param(key, *flag),
                _ => optimizer.param(key, value.as_f64().unwrap()),
            }
        })
}

#[test]
fn optimizers_match_pytorch() {
    check(include_str!("../reference/torch.json"), 10, |case| {
        let name = case
            .name
            .trim_start_matches("torch.optim.")
            .replace("Sparse", "lazy_");
        with_params(Optimizer::custom(name.to_lowercase()), case)
    });
}

#[test]
fn optimizers_match_mindspore() {
    check(include_str!("../reference/mindspore.json"), 5, |case| {
        let optimizer = match case.name.as_str() {
            "mindspore.ops.FusedSparseAdam" => Optimizer::adam(1.0).correct_eps(false),
            "mindspore.ops.FusedSparseLazyAdam" => Optimizer::lazy_adam(1.0),
            "mindspore.ops.FusedSparseFtrl" => Optimizer::ftrl(1.0),
            "mindspore.nn.Momentum" => Optimizer::sgd(1.0),
            other => panic!("{other}"),
        };
        with_params(optimizer, case)
    });
}

#[test]
fn optimizers_given_in_mxnet_names_match_mxnet() {
    check(include_str!("../reference/mxnet.json"), 6, |case| {
        let mut text = case.name.replace("mxnet.optimizer.", "opt_type=");
        text.extend(
            case.params
                .iter()
                .map(|(key, value)| format!("\n{key}={value}")),
        );
        Optimizer::from_mxnet(&text).unwrap()
    });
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
