//! Optimizer figures recorded from PyTorch, MindSpore and MXNet.
//!
//! A file has a table, five pushes with duplicate keys, and for each case the whole table after
//! each push. Each file names the version of its framework.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::Value;
use sparsewire_store::optim::Optimizer;

#[derive(Deserialize)]
pub struct File {
    pub initial: Vec<Vec<f32>>,
    pub pushes: Vec<Push>,
    pub cases: Vec<Case>,
}

#[derive(Deserialize)]
pub struct Push {
    pub keys: Vec<usize>,
    pub grads: Vec<Vec<f32>>,
}

#[derive(Deserialize)]
pub struct Case {
    pub name: String,
    pub updates: String,
    pub params: BTreeMap<String, Value>,
    /// The same optimizer in this crate's terms.
    #[serde(skip)]
    pub optimizer: Option<Optimizer>,
    pub after: Vec<Vec<Vec<f32>>>,
}

fn load(json: &str, cases: usize, translate: fn(&Case) -> Optimizer) -> File {
    let mut file: File = serde_json::from_str(json).unwrap();
    assert_eq!(file.cases.len(), cases);
    for case in &mut file.cases {
        assert_eq!(case.after.len(), file.pushes.len());
        case.optimizer = Some(translate(case));
    }
    file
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

pub fn pytorch() -> File {
    load(include_str!("torch.json"), 10, |case| {
        let name = case
            .name
            .trim_start_matches("torch.optim.")
            .replace("Sparse", "lazy_");
        with_params(Optimizer::custom(name.to_lowercase()), case)
    })
}

pub fn mindspore() -> File {
    load(include_str!("mindspore.json"), 5, |case| {
        let optimizer = match case.name.as_str() {
            "mindspore.ops.FusedSparseAdam" => Optimizer::adam(1.0).correct_eps(false),
            "mindspore.ops.FusedSparseLazyAdam" => Optimizer::lazy_adam(1.0),
            "mindspore.ops.FusedSparseFtrl" => Optimizer::ftrl(1.0),
            "mindspore.nn.Momentum" => Optimizer::sgd(1.0),
            other => panic!("{other}"),
        };
        with_params(optimizer, case)
    })
}

/// These go through MXNet's `name=value` lines.
pub fn mxnet() -> File {
    load(include_str!("mxnet.json"), 6, |case| {
        let mut text = case.name.replace("mxnet.optimizer.", "opt_type=");
        text.extend(
            case.params
                .iter()
                .map(|(key, value)| format!("\n{key}={value}")),
        );
        Optimizer::from_mxnet(&text).unwrap()
    })
}
