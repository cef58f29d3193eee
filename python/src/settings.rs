//! Settings and descriptions on their way between Python and Rust. They travel as JSON.

use pyo3::prelude::*;
use serde::Serialize;
use serde::de::DeserializeOwned;
use sparsewire::{CheckpointOptions, Dtype, Init, Mode, Optimizer, Reduce, Schedule, TableOptions};
use sparsewire_transport::Config;

use crate::error::{Failure, Result};
use crate::wait;

fn to_json(value: &impl Serialize) -> Result<String> {
    serde_json::to_string(value).map_err(|error| Failure::new("Error", error.to_string()))
}

fn from_json<T: DeserializeOwned>(text: &str) -> Result<T> {
    serde_json::from_str(text).map_err(|error| Failure::invalid(format!("{text}: {error}")))
}

/// Plain Python data: dictionaries, lists, numbers and strings.
pub fn to_python<'py>(py: Python<'py>, value: &impl Serialize) -> Result<Bound<'py, PyAny>> {
    Ok(py
        .import("json")?
        .call_method1("loads", (to_json(value)?,))?)
}

/// Reads an instance of the class in `sparsewire.optim` that is called `class`.
pub fn read<T: DeserializeOwned>(object: &Bound<'_, PyAny>, name: &str, class: &str) -> Result<T> {
    let base = object.py().import("sparsewire.optim")?.getattr(class)?;
    if !object.is_instance(&base)? {
        return Err(Failure::wrong_type(
            name,
            &format!("a sparsewire.{class}"),
            object,
        ));
    }
    from_json(&object.getattr("_json")?.extract::<String>()?)
}

pub fn optimizer(object: &Bound<'_, PyAny>) -> Result<Optimizer> {
    read(object, "optimizer", "Optimizer")
}

pub fn optimizer_to_python(py: Python<'_>, optimizer: Option<Optimizer>) -> Result<Py<PyAny>> {
    let Some(optimizer) = optimizer else {
        return Ok(py.None());
    };
    let class = py.import("sparsewire.optim")?.getattr("Optimizer")?;
    Ok(class
        .call_method1("_from_json", (to_json(&optimizer)?,))?
        .unbind())
}

/// Validates the JSON of an optimizer, a schedule or an initializer, and returns its normal form.
#[pyfunction]
pub fn check_setting(family: &str, text: &str) -> Result<String> {
    let (checked, json) = match family {
        "Optimizer" => from_json(text).map(|it: Optimizer| (it.validate(), to_json(&it))),
        "Schedule" => from_json(text).map(|it: Schedule| (it.validate(), to_json(&it))),
        _ => from_json(text).map(|it: Init| (it.validate(), to_json(&it))),
    }?;
    checked.map_err(sparsewire::Error::from)?;
    json
}

/// The JSON of an optimizer that is described in MXNet's terms.
#[pyfunction]
pub fn parse_mxnet(text: &str) -> Result<String> {
    to_json(&Optimizer::from_mxnet(text).map_err(sparsewire::Error::from)?)
}

/// The value that `given` names among `choices`.
pub fn choice<T: Copy>(name: &str, given: &str, choices: &[(&str, T)]) -> Result<T> {
    let found = choices.iter().find(|(known, _)| *known == given);
    found.map(|&(_, value)| value).ok_or_else(|| {
        let known: Vec<_> = choices.iter().map(|(known, _)| known).collect();
        Failure::invalid(format!("{name} must be one of {known:?}, not {given:?}"))
    })
}

/// An integer argument that cannot be negative.
pub fn unsigned<T: TryFrom<i128>>(name: &str, value: i128) -> Result<T> {
    let problem = if value < 0 {
        "cannot be negative"
    } else {
        "is too large"
    };
    T::try_from(value).map_err(|_| Failure::invalid(format!("{name} {problem}: {value}")))
}

pub fn table_options(
    optimizer: Option<&Bound<'_, PyAny>>,
    init: Option<&Bound<'_, PyAny>>,
    mode: &str,
    reduce: &str,
    scheduled: bool,
) -> Result<TableOptions> {
    let modes = [("async", Mode::Async), ("sync", Mode::Sync)];
    let reductions = [("mean", Reduce::Mean), ("sum", Reduce::Sum)];
    let mut options = TableOptions::default()
        .mode(choice("mode", mode, &modes)?)
        .reduce(choice("reduce", reduce, &reductions)?)
        .scheduled(scheduled);
    options.optimizer = optimizer.map(self::optimizer).transpose()?;
    if let Some(init) = init {
        options.init = read(init, "init", "Initializer")?;
    }
    Ok(options)
}

/// A type by its name, or as NumPy or PyTorch has it. `None` is float32.
pub fn dtype(given: Option<&Bound<'_, PyAny>>) -> Result<Dtype> {
    let Some(given) = given else {
        return Ok(Dtype::Float32);
    };
    let name = given
        .getattr("__name__")
        .unwrap_or(given.clone())
        .str()?
        .to_string();
    (name.trim_start_matches("torch.").parse()).map_err(Failure::invalid)
}

pub fn checkpoint_options(
    tables: Option<&Bound<'_, PyAny>>,
    progress: Option<Py<PyAny>>,
) -> Result<CheckpointOptions> {
    let mut options = CheckpointOptions::default();
    if let Some(tables) = tables {
        let wrong = |_| Failure::wrong_type("tables", "a list of names", tables);
        options = options.tables(tables.extract::<Vec<String>>().map_err(wrong)?);
    }
    if let Some(progress) = progress {
        // An exception interrupts the operation's next wait.
        options = options.progress(move |done, total| {
            _ = wait::call_back(|py| Ok(progress.call1(py, (done, total)).map(drop)?));
        });
    }
    Ok(options)
}

/// A comma-separated string, or a sequence of strings.
pub fn names(object: &Bound<'_, PyAny>, name: &str) -> Result<Vec<String>> {
    if let Ok(text) = object.extract::<String>() {
        return Ok(text.split(',').map(|part| part.trim().to_owned()).collect());
    }
    let wrong = |_| Failure::wrong_type(name, "a string or a list of strings", object);
    object.extract().map_err(wrong)
}

/// The transport's settings from the environment, changed by the arguments that are given.
/// It also starts the log that `SPARSEWIRE_LOG` sets.
pub fn transport_config(
    transport: Option<&Bound<'_, PyAny>>,
    token: Option<String>,
    timeout: Option<f64>,
) -> Result<Config> {
    sparsewire_server::cli::start_logging().map_err(|error| Failure::invalid(error.to_string()))?;
    let mut config = Config::from_env()?;
    if let Some(transport) = transport {
        config = config.transports(&names(transport, "transport")?.join(","))?;
    }
    if let Some(token) = token {
        config = config.token(token);
    }
    if let Some(timeout) = timeout {
        config = config.timeout(deadline("timeout", timeout)?);
    }
    Ok(config)
}

/// A time-out for waits on a peer, which always have one.
pub fn deadline(name: &str, seconds: f64) -> Result<std::time::Duration> {
    if !(seconds > 0.0 && seconds <= 1e9) {
        let message = format!("{name} must be above 0 and at most 1e9 seconds, not {seconds}");
        return Err(Failure::invalid(message));
    }
    wait::seconds(name, seconds)
}
