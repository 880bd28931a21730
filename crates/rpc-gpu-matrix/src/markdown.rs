//! Markdown tables whose columns line up.

use tabled::builder::Builder;
use tabled::settings::Style;

pub(crate) fn table(headings: &[&str], rows: impl IntoIterator<Item = Vec<String>>) -> String {
    let mut builder = Builder::from_iter(rows);
    builder.insert_record(0, headings.iter().copied());
    format!("{}\n", builder.build().with(Style::markdown()))
}
