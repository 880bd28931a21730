//! Small values that a thread keeps, to use again in place of allocating.

use std::cell::RefCell;
use std::thread::LocalKey;

/// Values are often made by one thread and dropped by another, which has no use for them. So a thread keeps
/// only as many as it has lacked.
pub(crate) struct Spares<T>(RefCell<Shelf<T>>);

struct Shelf<T> {
    values: Vec<T>,
    room: usize,
    most: usize,
}

impl<T> Spares<T> {
    pub(crate) const fn at_most(most: usize) -> Self {
        Self(RefCell::new(Shelf {
            values: Vec::new(),
            room: 0,
            most,
        }))
    }

    #[inline]
    pub(crate) fn take(key: &'static LocalKey<Self>) -> Option<T> {
        let take = |spares: &Self| {
            let shelf = &mut *spares.0.borrow_mut();
            let spare = shelf.values.pop();
            if spare.is_none() {
                shelf.room = shelf.most.min(shelf.room + 1);
            }
            spare
        };
        key.try_with(take).ok().flatten()
    }

    /// Takes `value` if there is room for it.
    #[inline]
    pub(crate) fn offer(key: &'static LocalKey<Self>, value: &mut Option<T>) {
        // It fails only in a thread that is ending.
        let _ = key.try_with(|spares| {
            let shelf = &mut *spares.0.borrow_mut();
            if shelf.values.len() < shelf.room {
                shelf.values.extend(value.take());
            }
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    thread_local! {
        static SPARES: Spares<usize> = const { Spares::at_most(8) };
    }

    /// Offers many, and says how many were taken.
    fn flood() -> usize {
        let offers = (0..100).map(Some).map(|mut value| {
            Spares::offer(&SPARES, &mut value);
            value
        });
        offers.filter(Option::is_none).count()
    }

    #[test]
    fn a_thread_keeps_as_many_as_it_has_lacked_up_to_the_most() {
        let take = |count| (0..count).filter_map(|_| Spares::take(&SPARES)).count();
        assert_eq!(flood(), 0);
        assert_eq!((take(3), flood()), (0, 3));
        assert_eq!((take(3), flood()), (3, 3));
        assert_eq!((take(50), flood()), (3, 8));
    }
}
