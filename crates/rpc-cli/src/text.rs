//! Printing tables, with workers' words kept as text.

use comfy_table::presets::NOTHING;

/// `text` with its control characters escaped, so that it cannot move a cursor or start a line.
pub(crate) fn plain(text: &str) -> String {
    let is_kept = |c: char| "\"'\\".contains(c);
    let escape = |c: char| match is_kept(c) {
        true => c.to_string(),
        false => c.escape_debug().to_string(),
    };
    text.chars().map(escape).collect()
}

/// Aligned columns under their `heads`, and an empty line. With no rows, nothing.
pub(crate) fn table<const N: usize>(
    heads: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> String {
    let mut table = comfy_table::Table::new();
    table
        .load_style(NOTHING)
        .set_header(heads.map(str::to_uppercase));
    table.add_rows(rows.into_iter().map(|row| row.map(|cell| plain(&cell))));
    table
        .column_iter_mut()
        .for_each(|column| _ = column.set_padding((0, 2)));
    match table.is_empty() {
        true => String::new(),
        false => table.trim_fmt() + "\n\n",
    }
}

/// With three digits, or in whole seconds from 100 on.
pub(crate) fn time(seconds: f64) -> String {
    let (number, unit) = match seconds {
        ..1e-3 => (seconds * 1e6, "µs"),
        ..1.0 => (seconds * 1e3, "ms"),
        _ => (seconds, "s"),
    };
    let decimals = usize::from(number < 100.0) + usize::from(number < 10.0);
    format!("{number:.decimals$} {unit}")
}
