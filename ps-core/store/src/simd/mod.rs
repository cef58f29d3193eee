//! Vectors of `f32` behind one trait, and the run-time choice among them.
//!
//! A [`Kernel`] is written once, for any [`Lanes`]. Each operation is one correctly rounded IEEE
//! operation (no FMA, no approximate reciprocal), so every width gives the bits of plain `f32`.
//! The vector types are private: code gets one only through [`Isa::run`], after the CPU was asked.
//! [`tuned`] makes the same choice for code that has no vectors of its own.
#![allow(unsafe_code)]

use std::ops::{Add, Div, Mul, Sub};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// Defines a vector type from one expression an operation.
macro_rules! lanes {
    (
        $name:ident($register:ty), width $width:literal, half $half:ty;
        splat $splat:path, load $load:path, store $store:path, sqrt $sqrt:path;
        $($trait:ident $method:ident $intrinsic:path),*;
        |$a:ident, $b:ident, $yes:ident, $no:ident|
        max $max:expr, min $min:expr, abs $abs:expr, or $or:expr,
        is_zero $is_zero:expr, if_greater $if_greater:expr
    ) => {
        #[derive(Clone, Copy)]
        struct $name($register);

        $(impl std::ops::$trait for $name {
            type Output = Self;
            lanes!(@safe $method(self, other: Self) -> Self { Self($intrinsic(self.0, other.0)) });
        })*

        impl Lanes for $name {
            const WIDTH: usize = $width;
            type Half = $half;

            #[inline(always)]
            unsafe fn load(from: *const f32) -> Self {
                // SAFETY: the caller vouches for the memory, and `Isa` for the instructions.
                Self(unsafe { $load(from) })
            }

            #[inline(always)]
            unsafe fn store(self, to: *mut f32) {
                // SAFETY: the caller vouches for the memory, and `Isa` for the instructions.
                unsafe { $store(to, self.0) }
            }

            lanes!(@safe splat(value: f32) -> Self { Self($splat(value)) });
            lanes!(@safe sqrt(self) -> Self { Self($sqrt(self.0)) });
            lanes!(@safe abs(self) -> Self { let $a = self.0; Self($abs) });
            lanes!(@safe is_zero(self) -> bool { let $a = self.0; $is_zero });
            lanes!(@safe at_least(self, other: Self) -> Self {
                let ($a, $b) = (self.0, other.0);
                Self($max)
            });
            lanes!(@safe at_most(self, other: Self) -> Self {
                let ($a, $b) = (self.0, other.0);
                Self($min)
            });
            lanes!(@safe or(self, other: Self) -> Self {
                let ($a, $b) = (self.0, other.0);
                Self($or)
            });
            lanes!(@safe if_greater(self, other: Self, yes: Self, no: Self) -> Self {
                let ($a, $b, $yes, $no) = (self.0, other.0, yes.0, no.0);
                Self($if_greater)
            });
        }
    };
    (@safe $method:ident($($argument:tt)*) -> $output:ty { $($body:tt)* }) => {
        #[inline(always)]
        fn $method($($argument)*) -> $output {
            // SAFETY: these instructions touch registers only, and the type is reached only
            // through an `Isa` that was found on this CPU.
            unsafe { $($body)* }
        }
    };
}

#[cfg_attr(target_arch = "x86_64", path = "x86.rs")]
#[cfg_attr(target_arch = "aarch64", path = "neon.rs")]
mod arch;

pub(crate) use self::arch::Float16Unit;

/// The most lanes that any vector has.
pub(crate) const MAX_WIDTH: usize = 16;

/// Some `f32`s that are worked on together.
pub(crate) trait Lanes:
    Copy + Add<Output = Self> + Sub<Output = Self> + Mul<Output = Self> + Div<Output = Self>
{
    const WIDTH: usize;
    /// The next narrower type, for the end of a slice. Three halvings at most lead to `f32`.
    type Half: Lanes;

    /// # Safety
    /// `WIDTH` floats must be readable at `from`.
    unsafe fn load(from: *const f32) -> Self;
    /// # Safety
    /// `WIDTH` floats must be writable at `to`.
    unsafe fn store(self, to: *mut f32);

    fn splat(value: f32) -> Self;
    fn sqrt(self) -> Self;
    fn abs(self) -> Self;
    /// `self` where it is greater, else `other`: also for equal zeros and NaN.
    fn at_least(self, other: Self) -> Self;
    /// `self` where it is less, else `other`.
    fn at_most(self, other: Self) -> Self;
    /// The bitwise or.
    fn or(self, other: Self) -> Self;
    /// Whether every lane is zero.
    fn is_zero(self) -> bool;
    /// `yes` where `self > other`, else `no`.
    fn if_greater(self, other: Self, yes: Self, no: Self) -> Self;

    /// The first `WIDTH` floats of `from`.
    #[inline(always)]
    fn read(from: &[f32]) -> Self {
        assert!(from.len() >= Self::WIDTH);
        // SAFETY: the length was just checked.
        unsafe { Self::load(from.as_ptr()) }
    }

    /// Overwrites the first `WIDTH` floats of `to`.
    #[inline(always)]
    fn write(self, to: &mut [f32]) {
        assert!(to.len() >= Self::WIDTH);
        // SAFETY: the length was just checked.
        unsafe { self.store(to.as_mut_ptr()) }
    }

    /// Applies a function that has no instruction, lane by lane.
    #[inline(always)]
    fn each(self, function: impl Fn(f32) -> f32) -> Self {
        const { assert!(Self::WIDTH <= MAX_WIDTH) };
        let mut values = [0.0; MAX_WIDTH];
        // SAFETY: the array has room for the widest vector.
        unsafe { self.store(values.as_mut_ptr()) };
        for value in &mut values[..Self::WIDTH] {
            *value = function(*value);
        }
        Self::read(&values)
    }
}

impl Lanes for f32 {
    const WIDTH: usize = 1;
    type Half = f32;

    #[inline(always)]
    unsafe fn load(from: *const f32) -> Self {
        // SAFETY: the caller vouches for the memory.
        unsafe { *from }
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut f32) {
        // SAFETY: the caller vouches for the memory.
        unsafe { *to = self }
    }

    #[inline(always)]
    fn splat(value: f32) -> Self {
        value
    }

    #[inline(always)]
    fn sqrt(self) -> Self {
        f32::sqrt(self)
    }

    #[inline(always)]
    fn abs(self) -> Self {
        f32::abs(self)
    }

    #[inline(always)]
    fn at_least(self, other: Self) -> Self {
        if self > other { self } else { other }
    }

    #[inline(always)]
    fn at_most(self, other: Self) -> Self {
        if self < other { self } else { other }
    }

    #[inline(always)]
    fn or(self, other: Self) -> Self {
        f32::from_bits(self.to_bits() | other.to_bits())
    }

    #[inline(always)]
    fn is_zero(self) -> bool {
        self == 0.0
    }

    #[inline(always)]
    fn if_greater(self, other: Self, yes: Self, no: Self) -> Self {
        if self > other { yes } else { no }
    }
}

/// Work on slices, for any width. The arguments stay apart so that they travel in registers.
/// Implementations, and all that they call, must be `#[inline(always)]`: only code that lands
/// inside [`Isa::run`]'s callee is compiled with the wider instructions.
pub(crate) trait Kernel<A, B, C>: Sized {
    type Output;

    fn run<V: Lanes>(self, a: A, b: B, c: C) -> Self::Output;
}

/// An instruction set that this CPU has.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Isa(arch::Level);

impl Isa {
    #[inline]
    pub(crate) fn best() -> Self {
        // An index into the levels, and 0 until the CPU is asked. No thread waits for another to
        // ask, as a forked child would for ever.
        static BEST: AtomicUsize = AtomicUsize::new(0);
        #[cold]
        fn ask() -> usize {
            let best = arch::LEVELS.iter().rposition(|level| level.is_present());
            best.inspect(|&best| BEST.store(best, Relaxed)).unwrap_or(0)
        }
        Self(match BEST.load(Relaxed) {
            0 => arch::LEVELS[ask()],
            best => arch::LEVELS[best],
        })
    }

    /// This architecture's sets from scalar to widest, with the name of each that the CPU lacks.
    #[cfg(test)]
    pub(crate) fn all() -> impl Iterator<Item = Result<Self, String>> {
        let checked = |level: arch::Level| {
            level
                .is_present()
                .then_some(Self(level))
                .ok_or(format!("{level:?}"))
        };
        arch::LEVELS.into_iter().map(checked)
    }

    #[inline(always)]
    pub(crate) fn run<K: Kernel<A, B, C>, A, B, C>(self, kernel: K, a: A, b: B, c: C) -> K::Output {
        // SAFETY: an `Isa` is made only for a level that the CPU has.
        unsafe { arch::run(self.0, kernel, a, b, c) }
    }
}

/// Runs plain code as compiled for the best [`Isa`], which has faster shifts and copies too.
/// As in a [`Kernel`], `work` and what it calls must be `#[inline(always)]`.
#[inline(always)]
pub(crate) fn tuned<R>(work: impl FnOnce() -> R) -> R {
    struct Plain<F>(F);

    impl<R, F: FnOnce() -> R> Kernel<(), (), ()> for Plain<F> {
        type Output = R;

        #[inline(always)]
        fn run<V: Lanes>(self, (): (), (): (), (): ()) -> R {
            self.0()
        }
    }

    Isa::best().run(Plain(work), (), (), ())
}

/// A function of one column: it changes `M` values, given `N` more.
pub(crate) trait Columnwise<const M: usize, const N: usize> {
    fn apply<V: Lanes>(&self, changed: &mut [V; M], given: [V; N]);
}

/// Applies `function` to every column of slices that must be equally long.
#[inline(always)]
pub(crate) fn zip<V: Lanes, const M: usize, const N: usize>(
    function: &impl Columnwise<M, N>,
    changed: [&mut [f32]; M],
    given: [&[f32]; N],
) {
    let len = changed[0].len();
    let mut columns = Columns {
        changed: [std::ptr::null_mut(); M],
        given: [std::ptr::null(); N],
    };
    for (pointer, slice) in columns.changed.iter_mut().zip(changed) {
        assert!(slice.len() == len, "slices differ in length");
        *pointer = slice.as_mut_ptr();
    }
    for (pointer, slice) in columns.given.iter_mut().zip(given) {
        assert!(slice.len() == len, "slices differ in length");
        *pointer = slice.as_ptr();
    }
    let mut at = 0;
    // SAFETY: every pointer is to `len` floats borrowed for this call, `at` never passes `len`,
    // and each `apply` follows a check that its width is left.
    unsafe {
        while len - at >= V::WIDTH {
            at = columns.apply::<V>(function, at);
        }
        if V::WIDTH == 1 || at == len {
            return;
        }
        if V::Half::WIDTH > 1 && len - at >= V::Half::WIDTH {
            at = columns.apply::<V::Half>(function, at);
        }
        if <V::Half as Lanes>::Half::WIDTH > 1 && len - at >= <V::Half as Lanes>::Half::WIDTH {
            at = columns.apply::<<V::Half as Lanes>::Half>(function, at);
        }
        // At most three are left. Saying so keeps the compiler from vectorising this loop again.
        for _ in 0..3 {
            if at == len {
                break;
            }
            at = columns.apply::<f32>(function, at);
        }
    }
}

struct Columns<const M: usize, const N: usize> {
    changed: [*mut f32; M],
    given: [*const f32; N],
}

impl<const M: usize, const N: usize> Columns<M, N> {
    /// Handles the columns from `at`, and returns the next.
    ///
    /// # Safety
    /// Every pointer must be valid for `at + V::WIDTH` floats.
    #[inline(always)]
    unsafe fn apply<V: Lanes>(&self, function: &impl Columnwise<M, N>, at: usize) -> usize {
        let (mut changed, mut given) = ([V::splat(0.0); M], [V::splat(0.0); N]);
        // SAFETY: the caller vouches for these columns.
        unsafe {
            for (value, pointer) in changed.iter_mut().zip(&self.changed) {
                *value = V::load(pointer.add(at));
            }
            for (value, pointer) in given.iter_mut().zip(&self.given) {
                *value = V::load(pointer.add(at));
            }
            function.apply(&mut changed, given);
            for (value, pointer) in changed.iter().zip(&self.changed) {
                value.store(pointer.add(at));
            }
        }
        at.wrapping_add(V::WIDTH)
    }
}
