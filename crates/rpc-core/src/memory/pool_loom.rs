//! Checks with loom that no order of users and keepers has the pool share, discard or keep pages wrongly.

use std::time::Duration;

use loom::sync::Mutex;
use loom::thread;

use super::{Keeper, Pool, lock};
use crate::clock::Moment;
use crate::memory::Buffer;

loom::lazy_static! {
    pub(super) static ref POOL: Mutex<Pool> = Mutex::new(Pool::EMPTY);
}

const LEN: usize = 64 << 10;

fn is_all(buffer: &Buffer, byte: u8) -> bool {
    buffer.as_slice() == vec![byte; LEN]
}

/// Holds one buffer while it takes another, so that other threads can come between.
fn use_buffers(mark: u8) {
    let take = || {
        let mut buffer = Buffer::zeros(LEN).unwrap();
        assert!(is_all(&buffer, 0), "it shows another's bytes");
        buffer.as_mut_slice().fill(mark);
        buffer
    };
    for buffer in [take(), take()] {
        assert!(is_all(&buffer, mark), "it was shared or discarded");
    }
}

#[test]
fn buffers_stay_whole_while_the_pool_ages_and_loses_its_last_keeper() {
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(2);
    model.check(|| {
        let keeper = Keeper::new();
        let users = [1, 2].map(|mark| thread::spawn(move || use_buffers(mark)));
        for minutes in [1, 2] {
            keeper.age(Moment(0) + Duration::from_mins(minutes));
        }
        drop(keeper);
        users.into_iter().for_each(|user| user.join().unwrap());
        assert!(lock().regions.is_empty(), "pages are kept for nobody");
    });
}
