//! The threads that run a stage's handlers. One is always free, up to a limit, so that a slow
//! handler holds up no other call.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use crate::endpoint::Endpoint;
use crate::error::guard;
use crate::tensor::check_name;
use crate::wire::{Frame, Op};
use crate::{CallbackError, Error, ErrorKind, Result, Tensors, lock};

/// A spare thread ends after this long without a call.
const RETIRE: Duration = Duration::from_secs(30);

pub(super) type Handler = Arc<dyn Fn(Tensors) -> Result<Tensors, CallbackError> + Send + Sync>;

pub(super) struct Workers {
    pub handlers: Mutex<BTreeMap<String, Handler>>,
    endpoint: Arc<Endpoint>,
    max_threads: usize,
    count: Mutex<Count>,
}

#[derive(Default)]
struct Count {
    threads: usize,
    busy: usize,
}

impl Workers {
    pub fn start(endpoint: Arc<Endpoint>, max_threads: usize) -> Result<Arc<Self>> {
        let workers = Arc::new(Self {
            handlers: Mutex::default(),
            endpoint,
            max_threads,
            count: Mutex::default(),
        });
        workers.keep_one_free(&mut lock(&workers.count))?;
        Ok(workers)
    }

    fn keep_one_free(self: &Arc<Self>, count: &mut Count) -> Result<()> {
        if count.busy == count.threads && count.threads < self.max_threads {
            let workers = self.clone();
            crate::spawn("sw-handler", move || workers.work())?;
            count.threads += 1;
        }
        Ok(())
    }

    fn work(self: &Arc<Self>) {
        loop {
            match self.endpoint.call(Frame::new(Op::Work, []), RETIRE) {
                Ok(call) => self.answer(call),
                Err(error) => {
                    let mut count = lock(&self.count);
                    if error.kind() != ErrorKind::TimedOut || count.threads > count.busy + 1 {
                        count.threads -= 1;
                        return;
                    }
                }
            }
        }
    }

    fn answer(self: &Arc<Self>, call: Frame) {
        let mut count = lock(&self.count);
        count.busy += 1;
        if let Err(error) = self.keep_one_free(&mut count) {
            tracing::warn!(%error, "a stage's calls must wait for each other");
        }
        drop(count);
        let number = call.args[3];
        let mut finish = match self.run(call) {
            Ok(results) => Frame::done().tensors(results),
            Err(error) => Frame::from(&error),
        };
        (finish.op, finish.args[3]) = (Op::Finish, number);
        lock(&self.count).busy -= 1;
        // It fails only if the stage has shut down, and then the caller has been told.
        let _ = self.endpoint.call(finish, RETIRE);
    }

    fn run(&self, call: Frame) -> Result<Tensors> {
        let mut names = call.text.split('\0');
        let name = names.next().unwrap_or_default();
        check_name("a handler", name)?;
        let handlers = lock(&self.handlers);
        let Some(handler) = handlers.get(name).cloned() else {
            let known: Vec<_> = handlers.keys().collect();
            return Err(Error::new(
                ErrorKind::NotFound,
                format!("no handler is named {name:?}: there are {known:?}"),
            ));
        };
        drop(handlers);
        let results = guard(format_args!("handler {name:?}"), || handler(call.tensors))?;
        if call.args[0] != 0 {
            return Ok(results);
        }
        results
            .select(names)
            .map_err(|error| error.context(format_args!("the results of handler {name:?}")))
    }
}
