//! Passing the workers' output on, in whole lines that begin with the rank.

use std::{io::Write, time::Duration};

use tokio::{
    io::{AsyncRead, AsyncReadExt},
    sync::watch,
    task::{JoinSet, spawn_blocking},
    time,
};

/// A line that grows past this is broken, so that memory stays bounded.
const LONGEST_LINE: usize = 64 << 10;
/// How long after the group's end a pipe is still read. Only a daemon keeps one open so long.
const LINGER: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct Output {
    relays: JoinSet<()>,
    ended: watch::Sender<bool>,
}

impl Output {
    pub(super) fn relay<W: Write + 'static>(
        &mut self,
        rank: u32,
        mut pipe: impl AsyncRead + Unpin + Send + 'static,
        destination: fn() -> W,
    ) {
        let mut ended = self.ended.subscribe();
        self.relays.spawn(async move {
            let (prefix, mut pending) = (format!("[{rank}] "), Vec::new());
            let mut abandoned = std::pin::pin!(async {
                let _ = ended.wait_for(|&ended| ended).await;
                time::sleep(LINGER).await;
            });
            loop {
                pending.reserve(LONGEST_LINE);
                let read = tokio::select! {
                    // What is in the pipe goes first, however late a slow reader has made us.
                    biased;
                    read = pipe.read_buf(&mut pending) => read.unwrap_or(0),
                    () = &mut abandoned => 0,
                };
                let lines = take_lines(&prefix, &mut pending, read == 0);
                // One call holds the stream's lock throughout, so that lines never mix.
                let written = spawn_blocking(move || destination().write_all(&lines)).await;
                // When our reader has gone, closing the pipe tells the worker in the usual way.
                if read == 0 || !matches!(written, Ok(Ok(()))) {
                    return;
                }
            }
        });
    }

    /// Passes on what the workers, which have all ended, left in their pipes.
    pub(super) async fn finish(self) {
        self.ended.send_replace(true);
        self.relays.join_all().await;
    }
}

/// Takes the complete lines out of `pending`, or `all` of it, and puts `prefix` before each.
fn take_lines(prefix: &str, pending: &mut Vec<u8>, all: bool) -> Vec<u8> {
    let (mut lines, mut taken) = (Vec::new(), 0);
    for line in pending.split_inclusive(|&byte| byte == b'\n') {
        let text = line.strip_suffix(b"\n");
        if text.is_some() || all || line.len() >= LONGEST_LINE {
            lines.extend([prefix.as_bytes(), text.unwrap_or(line), b"\n"].concat());
            taken += line.len();
        }
    }
    pending.drain(..taken);
    lines
}
