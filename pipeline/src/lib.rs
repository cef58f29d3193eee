//! Named tensors between threads and processes, over shared memory, RDMA or TCP.
//!
//! A message is a list of [`Tensors`]. A [`Queue`] carries messages from producers to consumers. A
//! [`Stage`] is one part of a model that is split among processes, and a [`StageClient`] calls it.
//!
//! ```
//! use sparsewire_pipeline::{Config, FOREVER, Queue, Tensor, Tensors};
//!
//! let config = Config::default();
//! let queue = Queue::builder(4).listen("127.0.0.1:0", &config).build()?;
//!
//! // Usually in another process:
//! let loader = Queue::connect(queue.address().unwrap(), &config)?;
//! let x = Tensor::from_slice("x", &[2], &[1.0f32, 2.0])?;
//! loader.push(&Tensors::new([x])?, config.get_timeout())?;
//! loader.close()?;
//!
//! while let Some(item) = queue.pop(FOREVER)? {
//!     assert_eq!(item.get("x")?.values::<f32>()?, [1.0, 2.0]);
//! }
//! # Ok::<(), sparsewire_pipeline::Error>(())
//! ```

mod endpoint;
mod error;
mod host;
mod queue;
mod remote;
mod stage;
mod tensor;
mod wait;
mod wire;

pub use bytes::Bytes;
pub use error::{CallbackError, Error, ErrorKind, Result};
pub use queue::{Queue, QueueBuilder, Status};
pub use sparsewire_transport::Config;
pub use stage::{MicroBatch, Stage, StageBuilder, StageClient};
pub use tensor::{DType, Element, Tensor, Tensors};
pub use wait::{FOREVER, interruptible};

/// Locks a mutex. No caller's code runs under this crate's locks, so poison says nothing new.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex
        .lock()
        .unwrap_or_else(std::sync::PoisonError::into_inner)
}

fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> Result<std::thread::JoinHandle<()>> {
    let thread = std::thread::Builder::new().name(name.into()).spawn(work);
    thread.map_err(|cause| Error::new(ErrorKind::Io, format!("cannot start a thread: {cause}")))
}
