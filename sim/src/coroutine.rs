//! Runs blocking programs in turns on one thread, each on a stack of its own.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::ptr;

use corosensei::stack::DefaultStack;
use corosensei::{CoroutineResult, Yielder};

const STACK_BYTES: usize = 512 << 10;

thread_local! {
    /// That of the coroutine that is running, or null.
    static RUNNING: Cell<*const Yielder<(), ()>> = const { Cell::new(ptr::null()) };
}

/// Dropping one that is suspended unwinds its stack.
pub(crate) struct Coroutine(corosensei::Coroutine<(), (), ()>);

struct ClearOnExit;

impl Drop for ClearOnExit {
    fn drop(&mut self) {
        RUNNING.set(ptr::null());
    }
}

impl Coroutine {
    pub fn new(program: impl FnOnce() + 'static) -> Self {
        let stack = DefaultStack::new(STACK_BYTES).expect("there is memory for a stack");
        Self(corosensei::Coroutine::with_stack(stack, |yielder, ()| {
            let _clear = ClearOnExit;
            RUNNING.set(yielder);
            program();
        }))
    }

    /// Runs it until it suspends or ends. Returns whether it has ended.
    pub fn resume(&mut self) -> bool {
        matches!(self.0.resume(()), CoroutineResult::Return(()))
    }
}

/// Returns to whoever resumed the running coroutine, until that is resumed again.
pub(crate) fn suspend() {
    let yielder = RUNNING.replace(ptr::null());
    assert!(!yielder.is_null(), "only a process can wait");
    // SAFETY: the pointer is set only when a coroutine starts or is resumed, and is cleared before it
    // suspends, returns or has unwound. So it is that of the running one, whose yielder outlives its
    // program.
    unsafe { &*yielder }.suspend(());
    RUNNING.set(yielder);
}
