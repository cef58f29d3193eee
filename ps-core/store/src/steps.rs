//! One optimizer step of many rows. A common rule takes it in a loop that has the arithmetic inside.

use std::marker::PhantomData;

use crate::chunks::Shape;
use crate::records::{Edit, Shaped};
use crate::{Reservation, RowMut, Rows};

/// A gradient for each of some keys.
#[derive(Clone, Copy, Debug)]
pub struct Gradients<'a> {
    /// Rows of the table's dimension.
    pub values: &'a [f32],
    /// The row of `values` for each key, if not its own index.
    pub positions: Option<&'a [u32]>,
}

impl<'a> Gradients<'a> {
    /// The row for key `i`, which has `len` values.
    #[inline(always)]
    pub fn row(self, i: usize, len: usize) -> &'a [f32] {
        let position = self.positions.map_or(i, |positions| positions[i] as usize);
        &self.values[position * len..][..len]
    }
}

/// Steps a row's weights and state by a gradient.
pub(crate) type RowUpdate<'a> = &'a dyn Fn(&mut [f32], &mut [f32], &[f32]);

/// The rows of a step, from [`Rows::steps`].
pub struct RowSteps<'a> {
    pub(crate) rows: &'a Rows,
    pub(crate) keys: &'a [u64],
    pub(crate) reservation: &'a mut Reservation,
    pub(crate) gradients: Gradients<'a>,
    pub(crate) stamp: u32,
    pub(crate) create: &'a mut dyn FnMut(usize, RowMut<'_>),
}

/// A rule's rows of one dimension.
pub(crate) trait Lengths {
    const DIM: usize;

    fn state_len() -> usize;
}

/// The shape of such rows.
struct Fixed<L, const IS_ARRAY: bool>(PhantomData<L>);

impl<L, const IS_ARRAY: bool> Copy for Fixed<L, IS_ARRAY> {}

impl<L, const IS_ARRAY: bool> Clone for Fixed<L, IS_ARRAY> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<L: Lengths, const IS_ARRAY: bool> Shaped for Fixed<L, IS_ARRAY> {
    #[inline(always)]
    fn shape(self) -> Shape {
        Shape::new(L::DIM, L::state_len(), IS_ARRAY)
    }
}

struct Stepping<'a, F> {
    gradients: Gradients<'a>,
    stamp: u32,
    create: &'a mut dyn FnMut(usize, RowMut<'_>),
    /// It does as `update` does.
    inlined: F,
    update: RowUpdate<'a>,
}

impl<F: Fn(&mut [f32], &mut [f32], &[f32])> Stepping<'_, F> {
    #[inline(always)]
    fn take(&self, i: usize, row: RowMut<'_>, update: impl Fn(&mut [f32], &mut [f32], &[f32])) {
        row.counters.pushes = row.counters.pushes.saturating_add(1);
        row.counters.last_step = self.stamp;
        update(
            row.weights,
            row.state,
            self.gradients.row(i, row.weights.len()),
        );
    }
}

impl<F: Fn(&mut [f32], &mut [f32], &[f32]) + Copy> Edit for Stepping<'_, F> {
    #[inline(always)]
    fn usual(&mut self, i: usize, row: RowMut<'_>) {
        self.take(i, row, self.inlined);
    }

    fn any(&mut self, i: usize, row: RowMut<'_>) {
        if row.is_new {
            (self.create)(
                i,
                RowMut {
                    weights: row.weights,
                    state: row.state,
                    counters: row.counters,
                    is_new: true,
                },
            );
        }
        self.take(i, row, self.update);
    }
}

impl RowSteps<'_> {
    pub(crate) fn dim(&self) -> usize {
        self.rows.layout().dim
    }

    /// Takes the step with a call for each row.
    pub(crate) fn one_by_one(self, update: RowUpdate<'_>) {
        let shape = &self.rows.shape();
        self.take((shape, shape), update, update);
    }

    /// Takes the step in a loop that has `inlined` in it, which does as `update` does.
    #[inline(always)]
    pub(crate) fn in_one_loop<L: Lengths>(
        self,
        inlined: impl Fn(&mut [f32], &mut [f32], &[f32]) + Copy,
        update: RowUpdate<'_>,
    ) {
        self.take(
            (
                Fixed::<L, false>(PhantomData),
                Fixed::<L, true>(PhantomData),
            ),
            inlined,
            update,
        );
    }

    #[inline(always)]
    fn take(
        self,
        shaped: (impl Shaped, impl Shaped),
        inlined: impl Fn(&mut [f32], &mut [f32], &[f32]) + Copy,
        update: RowUpdate<'_>,
    ) {
        let Self {
            rows,
            keys,
            reservation,
            gradients,
            stamp,
            create,
        } = self;
        rows.update_shaped(
            shaped,
            keys,
            reservation,
            &mut Stepping {
                gradients,
                stamp,
                create,
                inlined,
                update,
            },
        );
    }
}
