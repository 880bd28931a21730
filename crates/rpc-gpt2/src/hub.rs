//! Fetches GPT-2 from Hugging Face into the user's cache, with a progress bar.

use anyhow::{Context, Result};
use hf_hub::HFClient;
use hf_hub::progress::{DownloadEvent, Progress, ProgressEvent, ProgressHandler};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use tokio::runtime::Runtime;

use crate::files::Files;

const OWNER: &str = "openai-community";
const MODEL: &str = "gpt2";

/// Files that are in the cache already are not fetched again.
pub(crate) fn download() -> Result<Files> {
    let runtime = Runtime::new()?;
    let _inside = runtime.enter();
    let repository = HFClient::new()?.model(OWNER, MODEL);
    let style = ProgressStyle::with_template("{msg:17} {wide_bar} {bytes}/{total_bytes}, {eta}")?;
    Files::locate(|name| {
        let bar = ProgressBar::no_length().with_style(style.clone());
        let bar = bar.with_message(name.to_owned());
        let bar = Bar(bar.with_finish(ProgressFinish::Abandon));
        let request = repository.download_file().filename(name);
        let path = runtime.block_on(request.progress(Progress::new(bar)).send());
        path.with_context(|| {
            format!("cannot fetch {name} of {OWNER}/{MODEL}; --model names a folder to use instead")
        })
    })
}

struct Bar(ProgressBar);

impl ProgressHandler for Bar {
    fn on_progress(&self, event: &ProgressEvent) {
        let ProgressEvent::Download(event) = event else {
            return;
        };
        match event {
            DownloadEvent::Start { total_bytes, .. } => self.0.set_length(*total_bytes),
            DownloadEvent::Progress { files } => {
                if let Some(file) = files.last() {
                    self.0.set_position(file.bytes_completed);
                }
            }
            DownloadEvent::AggregateProgress {
                bytes_completed, ..
            } => self.0.set_position(*bytes_completed),
            DownloadEvent::Complete => self.0.finish_and_clear(),
        }
    }
}
