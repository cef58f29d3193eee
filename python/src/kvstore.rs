//! The native half of `sparsewire.KVStore`, which has the documentation and sorts out lists.

use numpy::PyArray1;
use pyo3::prelude::*;
use pyo3::types::PyString;
use sparsewire::kvstore::{Key, KvStore, StoreType, Value};
use sparsewire_transport::fork::Origin;

use crate::array::{Input, Output};
use crate::client::Client;
use crate::error::{Failure, Result, check_origin};
use crate::future::{Future, Pending};
use crate::{settings, wait};

type Pairs<'py, T> = Vec<(Bound<'py, PyAny>, T)>;

fn key_of(object: &Bound<'_, PyAny>) -> Result<Key> {
    if object.is_instance_of::<PyString>() {
        return Ok(Key::Str(object.extract()?));
    }
    let wrong = |_| Failure::wrong_type("a key", "a 64-bit integer or a string", object);
    object.extract().map(Key::Int).map_err(wrong)
}

/// A key-value store.
#[pyclass(frozen, module = "sparsewire._native")]
pub struct Store {
    inner: KvStore,
    origin: Origin,
    /// Keeps the connection open.
    _client: Option<Py<Client>>,
}

impl Store {
    fn run<T: Send>(
        &self,
        py: Python<'_>,
        priority: i32,
        work: impl FnOnce(&KvStore) -> sparsewire::Result<T> + Send,
    ) -> Result<T> {
        check_origin(self.origin, "store")?;
        Ok(py.detach(|| work(&self.inner.with_priority(priority)))?)
    }

    fn shape_of(&self, key: &Key) -> Result<Vec<usize>> {
        check_origin(self.origin, "store")?;
        Ok(self.inner.shape(key.clone())?)
    }

    /// The shape of the rows that `ids` select.
    fn shape_of_rows(&self, key: &Key, ids: &Input<'_, u64>) -> Result<Vec<usize>> {
        Ok([
            ids.shape(),
            self.shape_of(key)?.get(1..).unwrap_or_default(),
        ]
        .concat())
    }
}

#[pymethods]
impl Store {
    /// `connect` is called for a client, unless the store is local.
    #[new]
    fn new(store_type: &str, connect: &Bound<'_, PyAny>) -> Result<Self> {
        let (inner, client) = match store_type.parse()? {
            StoreType::Local => (KvStore::create(store_type)?, None),
            store_type => {
                let given = connect.call0()?;
                let wrong = |_| Failure::wrong_type("client", "a sparsewire.Client", &given);
                let client = given.cast::<Client>().map_err(wrong)?;
                let store = KvStore::with_client(store_type, client.get().inner.clone())?;
                (store, Some(client.clone().unbind()))
            }
        };
        Ok(Self {
            inner,
            origin: Origin::current(),
            _client: client,
        })
    }

    fn shape(&self, key: &Bound<'_, PyAny>) -> Result<Vec<usize>> {
        self.shape_of(&key_of(key)?)
    }

    fn init<'py>(
        &self,
        py: Python<'py>,
        pairs: Pairs<'py, Bound<'py, PyAny>>,
        row_sparse: bool,
    ) -> Result<()> {
        let read = |(key, value): &(_, _)| Ok((key_of(key)?, Input::<f32>::new(value, "value")?));
        let inputs = pairs.iter().map(read).collect::<Result<Vec<_>>>()?;
        let make = if row_sparse {
            Value::row_sparse
        } else {
            Value::dense
        };
        let values = inputs
            .iter()
            .map(|(key, it)| (key.clone(), make(it.shape(), it.values())));
        let values: Vec<_> = values.collect();
        self.run(py, 0, |store| store.init_many(&values))
    }

    fn push<'py>(
        &self,
        py: Python<'py>,
        pairs: Pairs<'py, Bound<'py, PyAny>>,
        priority: i32,
    ) -> Result<()> {
        let read = |(key, grad): &(_, _)| {
            let (key, grad) = (key_of(key)?, Input::<f32>::new(grad, "value")?);
            grad.expect_shape(&format!("a value for {key}"), &self.shape_of(&key)?, None)?;
            Ok((key, grad))
        };
        let inputs = pairs.iter().map(read).collect::<Result<Vec<_>>>()?;
        let grads: Vec<_> = inputs
            .iter()
            .map(|(key, it)| (key.clone(), it.values()))
            .collect();
        self.run(py, priority, |store| store.push_many(&grads))
    }

    fn push_rows(
        &self,
        key: &Bound<'_, PyAny>,
        row_ids: &Bound<'_, PyAny>,
        grads: &Bound<'_, PyAny>,
        priority: i32,
    ) -> Result<()> {
        let (py, key) = (key.py(), key_of(key)?);
        let (ids, grads) = (Input::new(row_ids, "row_ids")?, Input::new(grads, "grads")?);
        grads.expect_shape("grads", &self.shape_of_rows(&key, &ids)?, None)?;
        let (ids, grads) = (ids.values(), grads.values());
        self.run(py, priority, |store| store.push_rows(key, ids, grads))
    }

    fn pull<'py>(
        &self,
        py: Python<'py>,
        pairs: Pairs<'py, Option<Bound<'py, PyAny>>>,
        priority: i32,
    ) -> Result<Vec<Bound<'py, PyAny>>> {
        let mut outs: Vec<(Key, Output<'py>)> = Vec::new();
        for (key, out) in &pairs {
            let (key, in_use) = (key_of(key)?, outs.iter().map(|(_, out)| out.span()));
            let out = Output::new(py, out.as_ref(), &self.shape_of(&key)?, None, in_use)?;
            outs.push((key, out));
        }
        let values = outs
            .iter_mut()
            .map(|(key, out)| (key.clone(), out.values()));
        let mut values: Vec<_> = values.collect();
        self.run(py, priority, |store| match &mut values[..] {
            [(key, out)] => store.pull(key.clone(), out),
            all => store.pull_many(all),
        })?;
        Ok(outs.into_iter().map(|(_, out)| out.into_object()).collect())
    }

    fn pull_async(this: &Bound<'_, Self>, key: &Bound<'_, PyAny>, priority: i32) -> Result<Future> {
        let key = key_of(key)?;
        let shape = this.get().shape_of(&key)?;
        let pull = this
            .get()
            .run(this.py(), priority, |store| store.pull_async(key))?;
        Ok(Future::new(this, Pending::Value(pull, shape)))
    }

    fn pull_rows<'py>(
        &self,
        key: &Bound<'py, PyAny>,
        row_ids: &Bound<'py, PyAny>,
        out: Option<&Bound<'py, PyAny>>,
        priority: i32,
    ) -> Result<Bound<'py, PyAny>> {
        let (py, key, ids) = (key.py(), key_of(key)?, Input::new(row_ids, "row_ids")?);
        let mut out = Output::new(
            py,
            out,
            &self.shape_of_rows(&key, &ids)?,
            None,
            [ids.span()],
        )?;
        let (ids, rows) = (ids.values(), out.values());
        self.run(py, priority, |store| store.row_sparse_pull(key, ids, rows))?;
        Ok(out.into_object())
    }

    fn set_optimizer(&self, optimizer: &Bound<'_, PyAny>) -> Result<()> {
        let (py, optimizer) = (optimizer.py(), settings::optimizer(optimizer)?);
        self.run(py, 0, |store| store.set_optimizer(&optimizer))
    }

    /// `updater` gets copies of the gradient and the value, and returns the new value.
    fn set_updater(&self, py: Python<'_>, updater: Py<PyAny>) -> Result<()> {
        let call =
            move |py: Python<'_>, key: &Key, grad: &[f32], value: &mut [f32]| -> Result<()> {
                let (grad, old) = (
                    PyArray1::from_slice(py, grad),
                    PyArray1::from_slice(py, value),
                );
                let new = match key {
                    Key::Int(number) => updater.bind(py).call1((number, grad, old)),
                    Key::Str(name) => updater.bind(py).call1((name, grad, old)),
                };
                let new = Input::<f32>::new(&new?, "the new value")?;
                new.expect_shape("a new value", &[value.len()], None)?;
                value.copy_from_slice(new.values());
                Ok(())
            };
        self.run(py, 0, |store| {
            store.set_updater(move |key, grad, value| {
                wait::call_back(|py| call(py, key, grad, value))
            })
        })
    }

    fn barrier(&self, py: Python<'_>) -> Result<()> {
        self.run(py, 0, KvStore::barrier)
    }

    fn flush(&self, py: Python<'_>) -> Result<()> {
        self.run(py, 0, KvStore::flush)
    }

    fn send_command(&self, py: Python<'_>, head: i32, body: &str) -> Result<Vec<String>> {
        self.run(py, 0, |store| store.send_command(head, body))
    }
}
