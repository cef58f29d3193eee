//! One optimizer step of many rows. A common rule takes it in a loop that has the arithmetic inside.

use std::marker::PhantomData;

use crate::chunks::Shape;
use crate::records::{Edit, Shaped};
use crate::rows::lend;
use crate::{Counters, Dtype, Layout, Reservation, Rounding, RowMut, Rows};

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

/// What a step notes in each of its rows.
#[derive(Clone, Copy, Debug, Default)]
pub struct Stamp {
    /// For [`Counters::last_step`].
    pub step: u32,
    /// For [`Counters::written_us`].
    pub written_us: u64,
}

impl Stamp {
    /// Notes a write.
    #[inline(always)]
    pub fn put(self, counters: &mut Counters) {
        // Writes of two threads may reach a row in another order than they were dated in.
        (counters.last_step, counters.written_us) =
            (self.step, self.written_us.max(counters.written_us));
    }
}

/// An optimizer step of reserved keys, for a [rule](crate::optim::UpdateRule) to take.
pub struct RowSteps<'a> {
    rows: &'a Rows,
    keys: &'a [u64],
    reservation: &'a mut Reservation,
    inputs: Inputs<'a>,
}

struct Inputs<'a> {
    layout: Layout,
    names: &'a [u64],
    gradients: Gradients<'a>,
    stamp: Stamp,
    create: &'a mut dyn FnMut(usize, RowMut<'_>),
    /// The row in hand, if it is not stored as `f32`.
    values: Vec<f32>,
}

impl Rows {
    /// The step of reserved `keys`, which counts a push in each row. A row is rounded stochastically, by that
    /// count and by its one of `names`. `create` is given the place of each absent key, and fills its row first.
    pub fn steps<'a>(
        &'a self,
        (keys, names): (&'a [u64], &'a [u64]),
        reservation: &'a mut Reservation,
        gradients: Gradients<'a>,
        stamp: Stamp,
        create: &'a mut dyn FnMut(usize, RowMut<'_>),
    ) -> RowSteps<'a> {
        let inputs = Inputs {
            layout: self.layout(),
            names,
            gradients,
            stamp,
            create,
            values: Vec::new(),
        };
        RowSteps {
            rows: self,
            keys,
            reservation,
            inputs,
        }
    }
}

/// A rule's rows of one dimension.
pub(crate) trait Lengths {
    const DIM: usize;

    fn state_len() -> usize;
}

/// The shape of such rows, whose weights take 16 bits each if `HALVES` is their number, and 32 if it is 0.
struct Fixed<L, const IS_ARRAY: bool, const HALVES: usize>(PhantomData<L>);

impl<L, const IS_ARRAY: bool, const HALVES: usize> Copy for Fixed<L, IS_ARRAY, HALVES> {}

impl<L, const IS_ARRAY: bool, const HALVES: usize> Clone for Fixed<L, IS_ARRAY, HALVES> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<L: Lengths, const IS_ARRAY: bool, const HALVES: usize> Shaped for Fixed<L, IS_ARRAY, HALVES> {
    #[inline(always)]
    fn shape(self) -> Shape {
        Shape::new(L::DIM - HALVES / 2, L::state_len(), IS_ARRAY)
    }
}

struct Stepping<'a, 'u, F, const HALVES: usize> {
    inputs: Inputs<'a>,
    /// It does as `update` does.
    inlined: F,
    update: RowUpdate<'u>,
}

#[inline(always)]
fn count(stamp: Stamp, counters: &mut Counters) -> u64 {
    counters.pushes = counters.pushes.saturating_add(1);
    stamp.put(counters);
    counters.pushes.into()
}

impl Inputs<'_> {
    /// Steps any row.
    fn take(&mut self, i: usize, row: RowMut<'_>, update: RowUpdate<'_>) {
        lend(self.layout, &mut self.values, row, |row| {
            let RowMut {
                weights,
                state,
                counters,
                is_new,
            } = row;
            if is_new {
                (self.create)(
                    i,
                    RowMut {
                        weights,
                        state,
                        counters,
                        is_new,
                    },
                );
                self.layout.dtype.round(weights);
            }
            let pushes = count(self.stamp, counters);
            update(weights, state, self.gradients.row(i, weights.len()));
            Rounding::stochastic(self.names[i], pushes)
        });
    }
}

impl<F: Fn(&mut [f32], &mut [f32], &[f32]) + Copy, const HALVES: usize> Edit
    for Stepping<'_, '_, F, HALVES>
{
    #[inline(always)]
    fn usual(&mut self, i: usize, row: RowMut<'_>) {
        let Inputs {
            layout,
            names,
            gradients,
            stamp,
            ..
        } = self.inputs;
        let pushes = count(stamp, row.counters);
        if HALVES == 0 {
            return (self.inlined)(row.weights, row.state, gradients.row(i, row.weights.len()));
        }
        let mut values = [0.0; HALVES];
        layout.dtype.decode_halves(row.weights, &mut values);
        (self.inlined)(&mut values, row.state, gradients.row(i, HALVES));
        (layout.dtype).encode_halves(&values, row.weights, Rounding::stochastic(names[i], pushes));
    }

    fn any(&mut self, i: usize, row: RowMut<'_>) {
        self.inputs.take(i, row, self.update);
    }
}

impl RowSteps<'_> {
    pub(crate) fn layout(&self) -> Layout {
        self.inputs.layout
    }

    /// Takes the step with a call for each row.
    pub(crate) fn one_by_one(mut self, update: RowUpdate<'_>) {
        let shape = &self.rows.shape();
        if self.layout().dtype == Dtype::Float32 {
            return self.take::<0>((shape, shape), update, update);
        }
        (self.rows).update_words(self.keys, self.reservation, &mut |i, row| {
            self.inputs.take(i, row, update)
        });
    }

    /// Takes the step in a loop that has `inlined` in it, which does as `update` does.
    #[inline(always)]
    pub(crate) fn in_one_loop<L: Lengths, const HALVES: usize>(
        self,
        inlined: impl Fn(&mut [f32], &mut [f32], &[f32]) + Copy,
        update: RowUpdate<'_>,
    ) {
        let shaped = (
            Fixed::<L, false, HALVES>(PhantomData),
            Fixed::<L, true, HALVES>(PhantomData),
        );
        self.take::<HALVES>(shaped, inlined, update);
    }

    #[inline(always)]
    fn take<const HALVES: usize>(
        self,
        shaped: (impl Shaped, impl Shaped),
        inlined: impl Fn(&mut [f32], &mut [f32], &[f32]) + Copy,
        update: RowUpdate<'_>,
    ) {
        let Self {
            rows,
            keys,
            reservation,
            inputs,
        } = self;
        let mut stepping = Stepping::<_, HALVES> {
            inputs,
            inlined,
            update,
        };
        rows.update_shaped(shaped, keys, reservation, &mut stepping);
    }
}
