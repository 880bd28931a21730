//! Markdown tables, and the numbers in them.

use std::fmt;

/// A table whose first column is text and whose others are aligned to the right.
pub(crate) struct Table(Vec<Vec<String>>);

impl Table {
    pub(crate) fn new(headings: impl IntoIterator<Item = impl ToString>) -> Self {
        Self(vec![headings.into_iter().map(|h| h.to_string()).collect()])
    }

    /// Adds a row with one cell for each heading.
    pub(crate) fn push(&mut self, cells: Vec<String>) {
        assert_eq!(cells.len(), self.0[0].len());
        self.0.push(cells);
    }
}

impl fmt::Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let width = |column: usize| {
            let widths = self.0.iter().map(|row| row[column].chars().count());
            widths.fold(3, usize::max)
        };
        let rule = (0..self.0[0].len()).map(|column| match column {
            0 => "-".repeat(width(0)),
            _ => "-".repeat(width(column) - 1) + ":",
        });
        let rule = rule.collect();
        for row in [&self.0[0], &rule].into_iter().chain(&self.0[1..]) {
            write!(f, "| {:<1$} |", row[0], width(0))?;
            for (column, cell) in row.iter().enumerate().skip(1) {
                write!(f, " {cell:>0$} |", width(column))?;
            }
            writeln!(f)?;
        }
        Ok(())
    }
}

/// Two decimals under 10, one under 100, and from there whole numbers with their thousands marked.
pub(crate) fn number(value: f64) -> String {
    match value {
        ..10.0 => format!("{value:.2}"),
        10.0..100.0 => format!("{value:.1}"),
        _ => whole(value.round() as u64),
    }
}

pub(crate) fn whole(value: u64) -> String {
    match value {
        ..1000 => value.to_string(),
        _ => format!("{},{:03}", whole(value / 1000), value % 1000),
    }
}

/// A size in the largest unit that divides it.
pub(crate) fn size(bytes: usize) -> String {
    let unit = (bytes.trailing_zeros() as usize / 10).min(3);
    format!(
        "{} {}",
        bytes >> (10 * unit),
        ["B", "KiB", "MiB", "GiB"][unit]
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn columns_line_up() {
        let mut table = Table::new(["", "p50 (µs)"]);
        table.push(vec!["tarpc".into(), "41".into()]);
        let expected = "|       | p50 (µs) |\n| ----- | -------: |\n| tarpc |       41 |\n";
        assert_eq!(table.to_string(), expected);
    }

    #[test]
    fn numbers_and_sizes_read_easily() {
        let numbers = [0.876, 41.26, 730.4, 4_005_060.0].map(number);
        assert_eq!(numbers, ["0.88", "41.3", "730", "4,005,060"]);
        let sizes = [8, 4096, 5000, 1536 << 10, 256 << 20].map(size);
        assert_eq!(sizes, ["8 B", "4 KiB", "5000 B", "1536 KiB", "256 MiB"]);
    }
}
