//! The transfers that have been announced, and the loop that reads their pieces into place.

use std::convert::Infallible;
use std::io;

use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use tokio::io::{AsyncRead, AsyncReadExt};
use tokio::sync::{oneshot, watch};

use super::PieceHead;
use crate::device::Storage;
use crate::link::Attachments;
use crate::memory::{Buffer, Piece, Pieces};
use crate::wire::Malformed;

pub(super) struct Incoming {
    /// `None` once the link is closed.
    transfers: Mutex<Option<FxHashMap<u64, Transfer>>>,
    /// Those that a failed lane cut short. They go with the link: any sooner, it would look like a withdrawal.
    cut_short: Mutex<Vec<Transfer>>,
    /// The number of the latest announced transfer.
    announced: watch::Sender<u64>,
}

struct Transfer {
    pieces: Pieces,
    done: oneshot::Sender<Vec<Storage>>,
}

impl Default for Incoming {
    fn default() -> Self {
        Self {
            transfers: Mutex::new(Some(FxHashMap::default())),
            cut_short: Mutex::default(),
            announced: watch::Sender::new(0),
        }
    }
}

impl Incoming {
    pub(super) fn expect(&self, number: u64, lengths: &[usize]) -> Attachments {
        let (done, coming) = oneshot::channel();
        match lengths.iter().map(|&len| Buffer::scratch(len)).collect() {
            Ok(buffers) if let Some(transfers) = &mut *self.transfers.lock() => {
                let pieces = Pieces::new(buffers);
                transfers.insert(number, Transfer { pieces, done });
            }
            Ok(_) => {}
            // The transfer stays unknown, and its pieces are read and dropped.
            Err(_) => drop(done.send(Vec::new())),
        }
        self.announced.send_replace(number);
        Attachments::Coming(coming)
    }

    pub(super) fn abandon(&self, number: u64) {
        self.remove(number);
    }

    pub(super) fn close(&self) {
        self.transfers.lock().take();
        self.cut_short.lock().clear();
    }

    fn remove(&self, number: u64) -> Option<Transfer> {
        self.transfers.lock().as_mut()?.remove(&number)
    }

    /// `None` if the transfer is no longer wanted.
    fn claim(&self, [number, index, len]: PieceHead) -> io::Result<Option<Piece>> {
        let mut transfers = self.transfers.lock();
        let Some(transfer) = transfers.as_mut().and_then(|all| all.get_mut(&number)) else {
            return Ok(None);
        };
        match transfer.pieces.take(index as usize) {
            Some(piece) if piece.len() as u64 == len => Ok(Some(piece)),
            _ => {
                transfers.take();
                Err(io::Error::other(Malformed("a piece fits no transfer")))
            }
        }
    }

    pub(super) async fn read_from(
        &self,
        mut lane: impl AsyncRead + Unpin,
    ) -> io::Result<Infallible> {
        let mut announced = self.announced.subscribe();
        loop {
            let mut head = PieceHead::default();
            lane.read_exact(bytemuck::bytes_of_mut(&mut head)).await?;
            let [number, _, len] = head;
            // A piece can overtake its announcement, which takes another connection.
            announced
                .wait_for(|&latest| latest >= number)
                .await
                .map_err(io::Error::other)?;
            let Some(mut piece) = self.claim(head)? else {
                tokio::io::copy(&mut (&mut lane).take(len), &mut tokio::io::sink()).await?;
                continue;
            };
            if let Err(error) = lane.read_exact(piece.bytes()).await {
                // First, or another lane's last piece would pass the transfer off as whole.
                self.cut_short.lock().extend(self.remove(number));
                return Err(error);
            }
            // After a withdrawal this may be the last piece of unfinished buffers. The transfer has
            // then left the table, so they are never delivered.
            if let Some(buffers) = piece.finish()
                && let Some(transfer) = self.remove(number)
            {
                // Nobody waits for it only if the agent is stopping.
                let _ = transfer
                    .done
                    .send(buffers.into_iter().map(Storage::host).collect());
            }
        }
    }
}
