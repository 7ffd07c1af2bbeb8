//! Non-blocking reads of whole values.

use bytemuck::Pod;

use super::global::Global;
use super::pending::{Pending, ReadValues};
use super::value::access::Readable;
use crate::context::Queue;
use crate::error::Result;
use crate::transfer::{Direction, Target};

type Decoder<T> = Box<dyn FnOnce(&ReadValues) -> T + Send + Sync>;

/// What [`Queue::enqueue_read`] takes: a reference to a global, or a `Vec` or a tuple of such sets.
pub trait ReadSet<'a> {
    /// A global's value, a `Vec` for a global that is a slice, or a `Vec` or a tuple of those.
    type Values: 'static;

    #[doc(hidden)]
    fn add_targets(self, targets: &mut Vec<&'a Target>) -> Decoder<Self::Values>;
}

impl<'a, T: Pod, A: Readable> ReadSet<'a> for &'a Global<T, A> {
    type Values = T;

    fn add_targets(self, targets: &mut Vec<&'a Target>) -> Decoder<T> {
        let index = targets.len();
        targets.push(&self.target);
        Box::new(move |values| bytemuck::pod_read_unaligned(values.get(index)))
    }
}

impl<'a, E: Pod, A: Readable> ReadSet<'a> for &'a Global<[E], A> {
    type Values = Vec<E>;

    fn add_targets(self, targets: &mut Vec<&'a Target>) -> Decoder<Vec<E>> {
        let index = targets.len();
        targets.push(&self.target);
        Box::new(move |values| {
            if size_of::<E>() == 0 {
                Vec::new()
            } else {
                bytemuck::pod_collect_to_vec(values.get(index))
            }
        })
    }
}

impl<'a, S: ReadSet<'a>> ReadSet<'a> for Vec<S> {
    type Values = Vec<S::Values>;

    fn add_targets(self, targets: &mut Vec<&'a Target>) -> Decoder<Self::Values> {
        let decoders: Vec<_> = self.into_iter().map(|set| set.add_targets(targets)).collect();
        Box::new(|values| decoders.into_iter().map(|decode| decode(values)).collect())
    }
}

macro_rules! impl_read_set_for_tuples {
    ($last:ident) => {};
    ($first:ident $($set:ident)*) => {
        #[allow(non_snake_case)]
        impl<'a, $first: ReadSet<'a>, $($set: ReadSet<'a>),*> ReadSet<'a> for ($first, $($set),*) {
            type Values = ($first::Values, $($set::Values),*);

            fn add_targets(self, targets: &mut Vec<&'a Target>) -> Decoder<Self::Values> {
                let ($first, $($set),*) = self;
                let ($first, $($set),*) = ($first.add_targets(targets), $($set.add_targets(targets)),*);
                Box::new(|values| ($first(values), $($set(values)),*))
            }
        }
        impl_read_set_for_tuples!($($set)*);
    };
}
impl_read_set_for_tuples!(A B C D E F G H);

impl Queue {
    /// Enqueues one read of the whole values of `globals`. Await the result, or wait for it.
    ///
    /// ```standalone_crate
    /// # use device_global::{device_global, host};
    /// device_global! { static STEP: u32 = 7; static ENERGY: [f32; 2]; }
    /// # let context = host::attach(&host::NativeContext::new(1))?;
    /// # let queue = context.create_queue(0)?;
    /// let pending = queue.enqueue_read((&STEP, &ENERGY))?;
    /// assert_eq!(pending.wait()?, (7, [0.0; 2]));
    /// # Ok::<(), device_global::Error>(())
    /// ```
    pub fn enqueue_read<'a, S: ReadSet<'a>>(&self, globals: S) -> Result<Pending<S::Values>> {
        let mut targets = Vec::new();
        let decode = globals.add_targets(&mut targets);
        let spans = targets.iter().map(|target| target.exact_span(Direction::Read, target.size()));
        Pending::read_spans(self, &spans.collect::<Result<Vec<_>>>()?, |values| decode(&values))
    }
}

impl<T: ?Sized, A> Global<T, A> {
    /// [`Queue::enqueue_read`] of this global.
    pub fn enqueue_read<'a>(
        &'a self,
        queue: &Queue,
    ) -> Result<Pending<<&'a Self as ReadSet<'a>>::Values>>
    where
        &'a Self: ReadSet<'a>,
    {
        queue.enqueue_read(self)
    }
}
