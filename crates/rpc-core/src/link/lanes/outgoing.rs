//! The transfers that wait for a lane, and the loop that writes their pieces.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::io;
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use bytes::Buf;
use parking_lot::Mutex;
use tokio::io::{AsyncWrite, AsyncWriteExt};
use tokio::sync::Notify;

use super::PieceHead;
use crate::memory;
use crate::wire::Attachment;

/// Transfers above this size have a queue of their own, so that lesser ones need not wait for them.
const LONG: usize = 8 << 20;

#[derive(Default)]
pub(super) struct Outgoing {
    queues: Mutex<Queues>,
    work: Notify,
    bytes: AtomicUsize,
}

#[derive(Default)]
struct Queues {
    /// The short transfers and the long ones, which take turns piece by piece.
    by_size: [VecDeque<Transfer>; 2],
    turn: usize,
}

struct Transfer {
    number: u64,
    attachments: Vec<Attachment>,
    pieces: Vec<(usize, Range<usize>)>,
    /// How many pieces have been given to a lane. Never all, while the transfer is queued.
    taken: usize,
}

impl Outgoing {
    pub(super) fn push(&self, number: u64, attachments: Vec<Attachment>) {
        let bytes: usize = attachments.iter().map(Attachment::len).sum();
        let pieces = memory::cut(attachments.iter().map(Attachment::len)).collect();
        self.bytes.fetch_add(bytes, Relaxed);
        let transfer = Transfer {
            number,
            attachments,
            pieces,
            taken: 0,
        };
        self.queues.lock().by_size[usize::from(bytes > LONG)].push_back(transfer);
        self.work.notify_waiters();
    }

    pub(super) fn withdraw(&self, number: u64) -> bool {
        let found = self.queues.lock().by_size.iter_mut().find_map(|queue| {
            queue.remove(
                queue
                    .binary_search_by_key(&number, |transfer| transfer.number)
                    .ok()?,
            )
        });
        let Some(transfer) = found else { return false };
        let unsent = transfer.pieces[transfer.taken..]
            .iter()
            .map(|(_, range)| range.len());
        self.bytes.fetch_sub(unsent.sum(), Relaxed);
        true
    }

    pub(super) fn clear(&self) {
        let queues = std::mem::take(&mut *self.queues.lock());
        drop(queues);
    }

    #[inline]
    pub(super) fn backlog(&self) -> usize {
        self.bytes.load(Relaxed)
    }

    fn next_piece(&self) -> Option<(PieceHead, Attachment, Range<usize>)> {
        let Queues { by_size, turn } = &mut *self.queues.lock();
        *turn ^= usize::from(!by_size[*turn ^ 1].is_empty());
        let transfer = by_size[*turn].front_mut()?;
        let (attachment, range) = transfer.pieces[transfer.taken].clone();
        let head = [transfer.number, transfer.taken as u64, range.len() as u64];
        let attachment = transfer.attachments[attachment].clone();
        transfer.taken += 1;
        self.bytes.fetch_sub(range.len(), Relaxed);
        if transfer.taken == transfer.pieces.len() {
            by_size[*turn].pop_front();
        }
        Some((head, attachment, range))
    }

    pub(super) async fn write_to(
        &self,
        mut lane: impl AsyncWrite + Unpin,
    ) -> io::Result<Infallible> {
        loop {
            // Made before the look, so that it hears of any transfer pushed after it.
            let work = self.work.notified();
            let Some((head, attachment, range)) = self.next_piece() else {
                work.await;
                continue;
            };
            let head: &[u8] = bytemuck::bytes_of(&head);
            lane.write_all_buf(&mut head.chain(&attachment.bytes()[range]))
                .await?;
            lane.flush().await?;
            // Lets the lane read too: one task drives both directions.
            tokio::task::yield_now().await;
        }
    }
}
